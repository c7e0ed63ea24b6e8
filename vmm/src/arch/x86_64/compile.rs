//! Compiles fetch programs into routines that trampolines call.
//!
//! While a routine runs, `%rbp` points to a [frame](frame) with the guest's registers, and `%rdi` to the place in the ring
//! for the next word. `%rax`, `%rcx` and `%rdx` are scratch.

use std::sync::Arc;

use guestgraph_fetch::{self as fetch, Comparison, Input, Instruction, Operator, Program, Source};
use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::window::LOAD_SIZES;
use crate::inline::format::{UNIT_SIZE, WORDS_PER_UNIT};

/// The general registers, by the numbers that instructions encode them with.
pub const GENERAL: [AsmRegister64; 16] = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
/// The numbers of the registers that hold a function's arguments.
pub const ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];
/// The numbers of the registers that stand for a program's.
const PROGRAM_REGISTERS: [u8; fetch::REGISTERS as usize] = [6, 8, 9, 10, 11, 3];

/// The offsets of the words that a trampoline keeps on the stack for its routines.
pub mod frame {
    /// The value of [`guestgraph_fetch::Input::Slot`].
    pub const SLOT: i32 = 0;
    /// The commit word for the last unit, which counts the units that the routines have reserved.
    pub const LAST_COMMIT: i32 = 8;
    /// Two words for the last translation.
    pub const TRANSLATION: i32 = 16;
    const REGISTERS: i32 = 32;
    pub const SIZE: i32 = REGISTERS + 16 * 8;

    /// The place for the general register with this number. Only those that are needed are saved.
    pub fn register(number: u8) -> i32 {
        REGISTERS + 8 * i32::from(number)
    }
}

/// The addresses of the routines that compiled programs call.
#[derive(Clone, Debug, Default)]
pub struct Runtime {
    /// Commits the unit that `%rdi` has reached the end of, and points it to a new one.
    pub next_unit: u64,
    /// Does the same where there is no unit to commit.
    pub first_unit: u64,
    /// The routine for each of [`LOAD_SIZES`], or none if there is no window.
    pub loads: Vec<u64>,
}

/// The numbers of the general registers whose values at the probe `program` reads.
pub fn registers_read(program: &Program) -> impl Iterator<Item = u8> {
    program.inputs().filter_map(register_of)
}

/// The numbers of the general registers that stand for those of `program`.
pub fn registers_written(program: &Program) -> impl Iterator<Item = u8> {
    program.registers().map(|register| PROGRAM_REGISTERS[usize::from(register.0)])
}

/// The number of the general register that holds `input`, if one does.
pub fn register_of(input: Input) -> Option<u8> {
    match input {
        Input::Argument(index) => Some(ARGUMENTS[usize::from(index)]),
        Input::Result => Some(0),
        Input::Register(number) => Some(number),
        Input::ReturnAddress | Input::Slot | Input::Stack(_) | Input::PerCpu(_) => None,
    }
}

/// How many of a recipe's first `programs` go into the trampoline itself. They are short and have no branches, so it is known which
/// of their words start a unit. Most values are read by such programs.
pub fn count_inlined(programs: &[Arc<Program>]) -> usize {
    const MAX_INSTRUCTIONS: usize = 8;
    programs
        .iter()
        .take_while(|program| program.label_count() == 0 && program.instructions().len() <= MAX_INSTRUCTIONS)
        .count()
}

/// Adds those programs to a trampoline that has just reserved their first unit.
pub fn inline(code: &mut CodeAssembler, programs: &[Arc<Program>], runtime: &Runtime) -> Result<(), IcedError> {
    let mut compiler = Compiler { code, labels: Vec::new(), runtime, emitted: Some(0) };
    programs.iter().try_for_each(|program| compiler.program(program))
}

/// Returns the routine for `program`, which must be placed at `address`. A program that has loads needs a window.
pub fn compile(program: &Program, runtime: &Runtime, address: u64) -> Vec<u8> {
    let assemble = || {
        let mut code = CodeAssembler::new(64)?;
        let labels = (0..program.label_count()).map(|_| code.create_label()).collect();
        Compiler { code: &mut code, labels, runtime, emitted: None }.program(program)?;
        code.ret()?;
        code.int3()?;
        code.assemble(address)
    };
    assemble().expect("these instructions exist, whatever their operands")
}

fn general(register: fetch::Register) -> AsmRegister64 {
    GENERAL[usize::from(PROGRAM_REGISTERS[usize::from(register.0)])]
}

struct Compiler<'a> {
    code: &'a mut CodeAssembler,
    labels: Vec<CodeLabel>,
    runtime: &'a Runtime,
    /// How many words have been emitted at this point, if that is always the same.
    emitted: Option<usize>,
}

impl Compiler<'_> {
    fn program(&mut self, program: &Program) -> Result<(), IcedError> {
        match *program.instructions() {
            // The last word need not pass through a register of the program's.
            [ref rest @ .., Instruction::Load { to, base, offset, size }, Instruction::Emit(source)]
                if source == to.into() =>
            {
                rest.iter().try_for_each(|&instruction| self.instruction(instruction))?;
                self.make_room()?;
                self.load(base, offset, size)?;
                self.code.stosq()
            }
            ref all => all.iter().try_for_each(|&instruction| self.instruction(instruction)),
        }
    }

    /// Makes sure that `%rdi` points to room for a word.
    fn make_room(&mut self) -> Result<(), IcedError> {
        if let Some(emitted) = &mut self.emitted {
            let is_full = *emitted > 0 && emitted.is_multiple_of(WORDS_PER_UNIT);
            *emitted += 1;
            return if is_full { self.code.call(self.runtime.next_unit) } else { Ok(()) };
        }
        let mut has_room = self.code.create_label();
        self.code.test(dil, UNIT_SIZE - 1)?;
        self.code.jnz(has_room)?;
        self.code.call(self.runtime.next_unit)?;
        self.code.set_label(&mut has_room)
    }

    /// Loads into `%rax`.
    fn load(&mut self, base: Source, offset: i32, size: u8) -> Result<(), IcedError> {
        if let Source::Register(base) = base {
            self.code.lea(rax, general(base) + offset)?;
        } else {
            self.set(rax, base)?;
            self.code.add(rax, offset)?;
        }
        let index = LOAD_SIZES.iter().position(|&known| known == size).expect("a load has one of these sizes");
        self.code.call(self.runtime.loads[index])
    }

    fn set(&mut self, to: AsmRegister64, source: Source) -> Result<(), IcedError> {
        let mut read_stack = |offset: i32| {
            self.code.mov(to, rbp + frame::SLOT)?;
            self.code.mov(to, to + offset)
        };
        match source {
            Source::Input(Input::Stack(offset)) => read_stack(offset),
            Source::Input(Input::ReturnAddress) => read_stack(0),
            Source::Input(Input::Slot) => self.code.mov(to, rbp + frame::SLOT),
            Source::Input(Input::PerCpu(offset)) => self.code.mov(to, ptr(i64::from(offset)).gs()),
            Source::Input(input) => {
                self.code.mov(to, rbp + frame::register(register_of(input).expect("the other inputs are registers")))
            }
            Source::Register(register) => self.code.mov(to, general(register)),
            Source::Constant(number) => self.code.mov(to, number),
        }
    }

    /// Returns the register that holds `source`, which is `%rcx` unless the source is a register already.
    fn in_register(&mut self, source: Source) -> Result<AsmRegister64, IcedError> {
        match source {
            Source::Register(register) => Ok(general(register)),
            _ => self.set(rcx, source).map(|()| rcx),
        }
    }

    fn apply(&mut self, operator: Operator, to: AsmRegister64, source: Source) -> Result<(), IcedError> {
        let right = match operator {
            Operator::ShiftLeft | Operator::ShiftRight | Operator::ShiftRightSigned => {
                self.set(rcx, source).map(|()| rcx)?
            }
            _ => self.in_register(source)?,
        };
        match operator {
            Operator::Add => self.code.add(to, right),
            Operator::Subtract => self.code.sub(to, right),
            Operator::Multiply => self.code.imul_2(to, right),
            Operator::And => self.code.and(to, right),
            Operator::Or => self.code.or(to, right),
            Operator::Xor => self.code.xor(to, right),
            Operator::ShiftLeft => self.code.shl(to, cl),
            Operator::ShiftRight => self.code.shr(to, cl),
            Operator::ShiftRightSigned => self.code.sar(to, cl),
            Operator::Equal | Operator::Below | Operator::Less => {
                self.code.cmp(to, right)?;
                match operator {
                    Operator::Equal => self.code.sete(al)?,
                    Operator::Below => self.code.setb(al)?,
                    _ => self.code.setl(al)?,
                }
                self.code.movzx(to, al)
            }
        }
    }

    fn instruction(&mut self, instruction: Instruction) -> Result<(), IcedError> {
        match instruction {
            Instruction::Set(to, source) => self.set(general(to), source),
            Instruction::Apply(operator, to, source) => self.apply(operator, general(to), source),
            Instruction::Load { to, base, offset, size } => {
                self.load(base, offset, size)?;
                self.code.mov(general(to), rax)
            }
            Instruction::Emit(source) => {
                self.make_room()?;
                self.set(rax, source)?;
                self.code.stosq()
            }
            Instruction::Branch(comparison, left, right, to) => {
                let right = self.in_register(right)?;
                let to = self.labels[to.0 as usize];
                self.code.cmp(general(left), right)?;
                match comparison {
                    Comparison::Equal => self.code.je(to),
                    Comparison::NotEqual => self.code.jne(to),
                    Comparison::Below => self.code.jb(to),
                    Comparison::NotBelow => self.code.jae(to),
                }
            }
            Instruction::Jump(to) => self.code.jmp(self.labels[to.0 as usize]),
            Instruction::Place(label) => {
                // An instruction can have only one label, so each gets an empty one of its own.
                self.code.set_label(&mut self.labels[label.0 as usize])?;
                self.code.zero_bytes()
            }
        }
    }
}
