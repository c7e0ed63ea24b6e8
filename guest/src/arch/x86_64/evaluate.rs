//! Works out what a tracepoint's arguments would be, by following its code from the load of its callbacks to their call.
//!
//! Compilers leave a few moves there, and sometimes the arithmetic of an argument. Each register is tracked as an operand over
//! the registers at the load. A value that an unknown instruction touches becomes unknown, so it is never wrong.

use std::ops::Range;

use guestgraph_fetch::{Input, Operand, Operator, REGISTERS};
use iced_x86::{ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::code::decode;
use crate::arch::Code;
use crate::btf::MAX_STACK_WORDS;

const MAX_INSTRUCTIONS: usize = 128;
/// An operand with more nodes than this is taken to be unknown.
const MAX_OPERAND_SIZE: usize = 96;
const WORD: u8 = 8;
/// The offset of `data` in `struct tracepoint_func`, which is a callback's first argument.
const CALLBACK_DATA: u64 = 8;
pub const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
pub const OTHER_SCRATCH: [Register; 3] = [Register::RAX, Register::R10, Register::R11];

/// The two values that the flags compare, and their size in bytes.
#[derive(Clone)]
struct Comparison {
    left: Operand,
    right: Operand,
    size: u8,
}

struct Store {
    address: Operand,
    size: u8,
    value: Option<Operand>,
}

struct State<'a> {
    registers: [Option<Operand>; 16],
    flags: Option<Comparison>,
    stores: Vec<Store>,
    /// Whether anything but a push has written to memory.
    has_other_stores: bool,
    linked: &'a Range<u64>,
}

/// Returns the words of the arguments for the load at `address` in `function`. Constants in `linked` are link addresses.
pub fn callback_arguments(function: Code<'_>, address: u64, linked: &Range<u64>) -> Vec<Option<Operand>> {
    let mut state = State {
        registers: std::array::from_fn(|number| Some(Input::Register(number as u8).into())),
        flags: None,
        stores: Vec::new(),
        has_other_stores: false,
        linked,
    };
    state.registers[Register::RSP.number()] = Some(Input::Slot.into());
    state.follow(function, address).unwrap_or_default()
}

impl State<'_> {
    fn follow(&mut self, function: Code<'_>, address: u64) -> Option<Vec<Option<Operand>>> {
        let decode_at = |address: u64| Some(decode(function.skip(address.checked_sub(function.address)?)?).decode());
        let mut instruction = decode_at(address)?;
        let callbacks = self.read(&instruction, 1)?;
        let data = Some(callbacks.clone().plus(CALLBACK_DATA).load(WORD));
        for _ in 0..MAX_INSTRUCTIONS {
            let mut next = instruction.next_ip();
            let has_data = self.registers[Register::RDI.number()] == data;
            match instruction.flow_control() {
                FlowControl::Next => self.execute(&instruction),
                FlowControl::Call if has_data => return Some(self.arguments()),
                FlowControl::Call => {
                    self.flags = None;
                    ARGUMENTS
                        .iter()
                        .chain(&OTHER_SCRATCH)
                        .for_each(|register| self.registers[register.number()] = None);
                }
                FlowControl::UnconditionalBranch => next = instruction.near_branch_target(),
                // The one branch that can be followed is that which finds the callbacks to be there.
                FlowControl::ConditionalBranch => {
                    let Comparison { left, right, .. } = self.flags.as_ref()?;
                    match (*left == callbacks && *right == Operand::Constant(0), instruction.mnemonic()) {
                        (true, Mnemonic::Je) => {}
                        (true, Mnemonic::Jne) => next = instruction.near_branch_target(),
                        _ => return None,
                    }
                }
                _ => return None,
            }
            instruction = decode_at(next)?;
        }
        None
    }

    fn arguments(&self) -> Vec<Option<Operand>> {
        let stack_pointer = self.register(Register::RSP);
        let on_stack = (0..MAX_STACK_WORDS as u64).map_while(|index| {
            let address = stack_pointer.clone()?.plus(index * u64::from(WORD));
            let store = self.stores.iter().rfind(|store| store.address == address)?;
            Some(store.value.clone().map(|value| value.zero_extended(store.size)))
        });
        // The guest does not get to those other stores, so a pointer to the stack may lead to something unfinished.
        let is_usable =
            |word: &Operand| word.registers() < REGISTERS && !(self.has_other_stores && word.uses(Input::Slot));
        let words = ARGUMENTS.iter().map(|&register| self.register(register)).chain(on_stack);
        words.map(|word| word.filter(is_usable)).collect()
    }

    fn register(&self, register: Register) -> Option<Operand> {
        if !register.is_gpr() {
            return None;
        }
        let whole = self.registers[register.full_register().number()].clone()?;
        let is_high_byte = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
        let shifted = if is_high_byte { whole.with(Operator::ShiftRight, 8) } else { whole };
        Some(shifted.zero_extended(register.size() as u8))
    }

    fn constant(&self, number: u64) -> Operand {
        if self.linked.contains(&number) { Operand::Linked(number) } else { Operand::Constant(number) }
    }

    fn address(&self, instruction: &Instruction) -> Option<Operand> {
        let displacement = self.constant(instruction.memory_displacement64());
        let mut address = match instruction.memory_base() {
            Register::None | Register::RIP => displacement,
            base => self.register(base)?.with(Operator::Add, displacement),
        };
        if instruction.memory_index() != Register::None {
            let scale = u64::from(instruction.memory_index_scale());
            address =
                self.register(instruction.memory_index())?.with(Operator::Multiply, scale).with(Operator::Add, address);
        }
        Some(address)
    }

    fn load(&self, instruction: &Instruction) -> Option<Operand> {
        let size = Some(instruction.memory_size().size() as u8).filter(|size| [1, 2, 4, 8].contains(size))?;
        if instruction.segment_prefix() == Register::GS {
            let is_variable = matches!(instruction.memory_base(), Register::None | Register::RIP)
                && instruction.memory_index() == Register::None;
            let offset =
                i32::try_from(instruction.memory_displacement64().cast_signed()).ok().filter(|_| is_variable)?;
            let word =
                if self.linked.is_empty() { Input::PerCpu(offset).into() } else { Operand::LinkedPerCpu(offset) };
            return Some(word.zero_extended(size));
        }
        let address = self.address(instruction)?;
        if let Some(store) = self.stores.iter().rfind(|store| store.address == address) {
            return Some(store.value.clone().filter(|_| size <= store.size)?.zero_extended(size));
        }
        Some(match address.split_offset() {
            (Operand::Input(Input::Slot), offset) => Operand::from(Input::Stack(offset as i32)).zero_extended(size),
            _ => address.load(size),
        })
    }

    fn size_of(instruction: &Instruction, index: u32) -> u8 {
        match instruction.op_kind(index) {
            OpKind::Register => instruction.op_register(index).size() as u8,
            _ => instruction.memory_size().size() as u8,
        }
    }

    fn read(&self, instruction: &Instruction, index: u32) -> Option<Operand> {
        match instruction.op_kind(index) {
            OpKind::Register => self.register(instruction.op_register(index)),
            OpKind::Memory => self.load(instruction),
            _ => instruction.try_immediate(index).ok().map(|number| self.constant(number)),
        }
    }

    /// Sets the instruction's first operand.
    fn write(&mut self, instruction: &Instruction, value: Option<Operand>) {
        let size = Self::size_of(instruction, 0);
        let value = value.filter(|value| value.size() <= MAX_OPERAND_SIZE && (1..=WORD).contains(&size));
        let register = instruction.op0_register();
        if instruction.op0_kind() == OpKind::Memory {
            self.has_other_stores = true;
            self.stores.extend(self.address(instruction).map(|address| Store { address, size, value }));
        } else if register.is_gpr() {
            let whole = &mut self.registers[register.full_register().number()];
            let value = value.map(|value| value.zero_extended(size));
            *whole = match register {
                Register::AH | Register::BH | Register::CH | Register::DH => None,
                _ if size >= 4 => value,
                // A narrow write keeps the rest of the register.
                _ => value
                    .zip(whole.take())
                    .map(|(value, rest)| value.with(Operator::Or, rest.with(Operator::And, u64::MAX << (8 * size)))),
            };
        }
    }

    /// The value of the condition, which is 1 or 0.
    fn condition(&self, code: ConditionCode) -> Option<Operand> {
        use ConditionCode as C;
        let Comparison { left, right, size } = self.flags.clone()?;
        let unsigned = |left: Operand, operator, right: Operand| {
            left.zero_extended(size).with(operator, right.zero_extended(size))
        };
        let less =
            |left: Operand, right: Operand| left.sign_extended(size).with(Operator::Less, right.sign_extended(size));
        let holds = match code {
            C::e | C::ne => unsigned(left, Operator::Equal, right),
            C::b | C::ae => unsigned(left, Operator::Below, right),
            C::a | C::be => unsigned(right, Operator::Below, left),
            C::l | C::ge => less(left, right),
            C::g | C::le => less(right, left),
            C::s | C::ns => less(left.with(Operator::Subtract, right), Operand::Constant(0)),
            _ => return None,
        };
        let is_negated = matches!(code, C::ne | C::ae | C::be | C::ge | C::le | C::ns);
        Some(if is_negated { holds.with(Operator::Xor, 1) } else { holds })
    }

    fn execute(&mut self, instruction: &Instruction) {
        let size = Self::size_of(instruction, 0);
        let (first, second) =
            (self.read(instruction, 0), self.read(instruction, 1).filter(|_| instruction.op_count() > 1));
        let both = |operator| Some(first.clone()?.with(operator, second.clone()?));
        let is_same_register =
            instruction.op1_kind() == OpKind::Register && instruction.op0_register() == instruction.op1_register();
        let compare =
            |left: Option<Operand>, right: Option<Operand>| Some(Comparison { left: left?, right: right?, size });
        let against_zero = |value: &Option<Operand>| compare(value.clone(), Some(Operand::Constant(0)));
        let shift = |value: Option<Operand>, operator| {
            Some(value?.with(operator, second.clone()?.with(Operator::And, if size == WORD { 63 } else { 31 })))
        };

        let mut flags = None;
        let result = match instruction.mnemonic() {
            Mnemonic::Nop | Mnemonic::Endbr64 => return,
            Mnemonic::Cmp => return self.flags = compare(first, second),
            Mnemonic::Test if is_same_register => return self.flags = against_zero(&first),
            Mnemonic::Test => return self.flags = against_zero(&both(Operator::And)),
            Mnemonic::Push => {
                let top = &mut self.registers[Register::RSP.number()];
                *top = top.take().map(|top| top.with(Operator::Subtract, u64::from(WORD)));
                return self.stores.extend(top.clone().map(|address| Store { address, size: WORD, value: first }));
            }
            Mnemonic::Cdqe => {
                let extended = self.register(Register::EAX).map(|value| value.sign_extended(4));
                return self.registers[Register::RAX.number()] = extended;
            }
            Mnemonic::Mov | Mnemonic::Movzx => second,
            Mnemonic::Movsx | Mnemonic::Movsxd => {
                second.map(|value| value.sign_extended(Self::size_of(instruction, 1)))
            }
            Mnemonic::Lea => self.address(instruction),
            Mnemonic::Xor | Mnemonic::Sub if is_same_register => Some(Operand::Constant(0)),
            Mnemonic::Add => both(Operator::Add),
            Mnemonic::Sub => {
                flags = compare(first.clone(), second.clone());
                both(Operator::Subtract)
            }
            mnemonic @ (Mnemonic::And | Mnemonic::Or | Mnemonic::Xor) => {
                let result = both(match mnemonic {
                    Mnemonic::And => Operator::And,
                    Mnemonic::Or => Operator::Or,
                    _ => Operator::Xor,
                });
                flags = against_zero(&result);
                result
            }
            Mnemonic::Not => first.map(|value| value.with(Operator::Xor, u64::MAX)),
            Mnemonic::Neg => first.map(|value| value.with(Operator::Multiply, u64::MAX)),
            Mnemonic::Inc => first.map(|value| value.plus(1)),
            Mnemonic::Dec => first.map(|value| value.plus(u64::MAX)),
            Mnemonic::Shl => shift(first.clone(), Operator::ShiftLeft),
            Mnemonic::Shr => shift(first.clone(), Operator::ShiftRight),
            Mnemonic::Sar => shift(first.clone().map(|value| value.sign_extended(size)), Operator::ShiftRightSigned),
            Mnemonic::Imul if instruction.op_count() == 2 => both(Operator::Multiply),
            Mnemonic::Imul if instruction.op_count() == 3 => {
                second.zip(self.read(instruction, 2)).map(|(left, right)| left.with(Operator::Multiply, right))
            }
            // What is left with a condition is `setcc`, which has one operand, and `cmovcc`.
            _ if instruction.condition_code() != ConditionCode::None => {
                let condition = self.condition(instruction.condition_code());
                match instruction.op_count() {
                    1 => condition,
                    _ => condition.zip(second.zip(first)).map(|(condition, (new, old))| condition.select(new, old)),
                }
            }
            _ => return self.forget_results_of(instruction),
        };
        if instruction.rflags_modified() != 0 {
            self.flags = flags;
        }
        self.write(instruction, result);
    }

    fn forget_results_of(&mut self, instruction: &Instruction) {
        for used in InstructionInfoFactory::new().info(instruction).used_registers() {
            if used.register().is_gpr() && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                self.registers[used.register().full_register().number()] = None;
            }
        }
        if instruction.op0_kind() == OpKind::Memory {
            self.write(instruction, None);
        }
        if instruction.rflags_modified() != 0 {
            self.flags = None;
        }
    }
}
