//! Programs, and how to put one together.

use serde::{Deserialize, Serialize};

use crate::{Input, Operand, Operator, UNREADABLE};

/// How many registers a program has.
pub const REGISTERS: u8 = 6;

/// One of a program's registers, counted from 0. A program must set a register before it reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Register(pub u8);

/// A place in a program that it can jump to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label(pub u32);

/// Where an instruction takes a word from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Source {
    Register(Register),
    Constant(u64),
    Input(Input),
}

impl From<Register> for Source {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<u64> for Source {
    fn from(number: u64) -> Self {
        Self::Constant(number)
    }
}

/// The condition of a branch. Words are compared as unsigned numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Comparison {
    Equal,
    NotEqual,
    Below,
    NotBelow,
}

/// One step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Instruction {
    /// Sets the register.
    Set(Register, Source),
    /// Applies the operator to the register and the source, and leaves the result in the register.
    Apply(Operator, Register, Source),
    /// Reads an unsigned integer from the guest's memory, or else gives [`UNREADABLE`].
    Load {
        /// The register that gets the integer.
        to: Register,
        /// The word that `offset` is added to in order to get the address.
        base: Source,
        /// The offset.
        offset: i32,
        /// The integer's size in bytes: 1, 2, 4 or 8.
        size: u8,
    },
    /// Appends a word to the output.
    Emit(Source),
    /// Jumps if the comparison of the register with the source holds.
    Branch(Comparison, Register, Source, Label),
    /// Jumps.
    Jump(Label),
    /// Does nothing, and is where jumps to the label arrive.
    Place(Label),
}

/// A list of instructions. Whoever builds one has to bound its loops.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    instructions: Vec<Instruction>,
    /// The index of each label's instruction.
    places: Vec<usize>,
}

impl Program {
    /// The instructions in order.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The number of labels, which count from 0.
    pub fn label_count(&self) -> usize {
        self.places.len()
    }

    /// The index of the instruction that places `label`.
    pub(crate) fn place_of(&self, label: Label) -> usize {
        self.places[label.0 as usize]
    }

    /// Every input that the program reads, once for each use.
    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.instructions.iter().filter_map(|instruction| match *instruction {
            Instruction::Set(_, Source::Input(input))
            | Instruction::Apply(_, _, Source::Input(input))
            | Instruction::Load { base: Source::Input(input), .. }
            | Instruction::Emit(Source::Input(input))
            | Instruction::Branch(_, _, Source::Input(input), _) => Some(input),
            _ => None,
        })
    }

    /// Every register that the program sets, once for each time.
    pub fn registers(&self) -> impl Iterator<Item = Register> {
        self.instructions.iter().filter_map(|instruction| match *instruction {
            Instruction::Set(register, _) | Instruction::Load { to: register, .. } => Some(register),
            _ => None,
        })
    }

    /// Says whether the program follows a pointer.
    pub fn has_loads(&self) -> bool {
        self.instructions.iter().any(|instruction| matches!(instruction, Instruction::Load { .. }))
    }
}

/// Puts a [`Program`] together for a kernel that KASLR has moved.
pub struct Builder {
    program: Program,
    slide: u64,
}

impl Builder {
    /// Starts an empty program.
    pub fn new(slide: u64) -> Self {
        Self { program: Program::default(), slide }
    }

    /// Makes a label, which must be placed once.
    pub fn label(&mut self) -> Label {
        self.program.places.push(usize::MAX);
        Label(self.program.places.len() as u32 - 1)
    }

    /// Places `label` before the next instruction.
    pub fn place(&mut self, label: Label) {
        self.program.places[label.0 as usize] = self.program.instructions.len();
        self.push(Instruction::Place(label));
    }

    fn push(&mut self, instruction: Instruction) {
        self.program.instructions.push(instruction);
    }

    /// Adds an [`Instruction::Set`].
    pub fn set(&mut self, register: Register, source: impl Into<Source>) {
        self.push(Instruction::Set(register, source.into()));
    }

    /// Adds an [`Instruction::Apply`].
    pub fn apply(&mut self, operator: Operator, register: Register, source: impl Into<Source>) {
        self.push(Instruction::Apply(operator, register, source.into()));
    }

    /// Adds an [`Instruction::Load`]. The offset may be negative, and may be of any size.
    pub fn load(&mut self, to: Register, base: impl Into<Source>, offset: u64, size: u8) {
        match i32::try_from(offset.cast_signed()) {
            Ok(offset) => self.push(Instruction::Load { to, base: base.into(), offset, size }),
            Err(_) => {
                self.set(to, base);
                self.apply(Operator::Add, to, offset);
                self.push(Instruction::Load { to, base: to.into(), offset: 0, size });
            }
        }
    }

    /// Adds an [`Instruction::Emit`].
    pub fn emit(&mut self, source: impl Into<Source>) {
        self.push(Instruction::Emit(source.into()));
    }

    /// Adds an [`Instruction::Branch`].
    pub fn branch(&mut self, left: Register, comparison: Comparison, right: impl Into<Source>, to: Label) {
        self.push(Instruction::Branch(comparison, left, right.into(), to));
    }

    /// Adds an [`Instruction::Jump`].
    pub fn jump(&mut self, to: Label) {
        self.push(Instruction::Jump(to));
    }

    /// Puts the value of `operand` in `register`. This overwrites the registers after that one, and gives
    /// [`UNREADABLE`] if those are too few.
    pub fn compute(&mut self, register: Register, operand: &Operand) {
        let source = self.source_of(register, operand);
        if source != register.into() {
            self.set(register, source);
        }
    }

    /// Returns where the value of `operand` is. If it has to be computed, that is done as in [`Self::compute`].
    pub fn source_of(&mut self, register: Register, operand: &Operand) -> Source {
        let operand = operand.slid(self.slide);
        if register.0.saturating_add(operand.registers()) > REGISTERS {
            return UNREADABLE.into();
        }
        self.lower(register, &operand)
    }

    fn lower(&mut self, register: Register, operand: &Operand) -> Source {
        match operand {
            Operand::Constant(number) => return Source::Constant(*number),
            Operand::Input(input) => return Source::Input(*input),
            Operand::Linked(_) | Operand::LinkedPerCpu(_) => unreachable!("the operand has been slid"),
            Operand::Load(address, size) => {
                let (base, offset) = address.split_offset();
                let base = self.lower(register, base);
                self.load(register, base, offset, *size);
            }
            Operand::Binary(operator, left, right) => {
                let left = self.lower(register, left);
                if left != register.into() {
                    self.set(register, left);
                }
                let right = self.lower(Register(register.0 + 1), right);
                self.apply(*operator, register, right);
            }
        }
        register.into()
    }

    /// Returns the program. Panics if a label has not been placed.
    pub fn finish(self) -> Program {
        assert!(!self.program.places.contains(&usize::MAX), "every label is placed");
        self.program
    }
}
