//! Runs a function on made-up arguments, down every path at once, to see which addresses it reads and writes.
//!
//! A word that is read from memory is taken to be a pointer to a place of its own, so that later accesses show what they go
//! through. Calls are skipped. A register that an unknown instruction writes becomes unknown, so no address is ever wrong.

use std::collections::{HashMap, HashSet};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::code::decode;
use super::evaluate::{ARGUMENTS, OTHER_SCRATCH};
use crate::arch::Code;
use crate::inferred::Access;

const STACK: u64 = 1 << 39;
/// Each word that is read points to a place of this size, above the stack.
const PLACE_SIZE: u64 = 1 << 40;
/// No function that is asked about has this many instructions.
const MAX_INSTRUCTIONS: usize = 2048;

#[derive(Clone)]
struct Path {
    address: u64,
    registers: [Option<u64>; 16],
    stack: HashMap<u64, Option<u64>>,
}

pub fn accesses(function: Code<'_>, arguments: &[u64]) -> Vec<Access> {
    let mut start = Path { address: function.address, registers: [None; 16], stack: HashMap::new() };
    start.registers[Register::RSP.number()] = Some(STACK);
    ARGUMENTS.iter().zip(arguments).for_each(|(register, &value)| start.registers[register.number()] = Some(value));

    let (mut pending, mut seen, mut accesses) = (vec![start], HashSet::new(), Vec::new());
    while let Some(mut path) = pending.pop() {
        let rest = path.address.checked_sub(function.address).and_then(|offset| function.skip(offset));
        let Some(rest) = rest.filter(|_| seen.len() < MAX_INSTRUCTIONS && seen.insert(path.address)) else { continue };
        let instruction = decode(rest).decode();
        path.address = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Next => path.execute(&instruction, &mut accesses),
            FlowControl::Call | FlowControl::IndirectCall => {
                // The mcount site's callee preserves every register.
                let is_site = instruction.ip() == function.address + super::code::fentry_offset(function.bytes);
                let scratch = ARGUMENTS.iter().chain(&OTHER_SCRATCH).filter(|_| !is_site);
                scratch.for_each(|register| path.registers[register.number()] = None);
            }
            FlowControl::UnconditionalBranch => path.address = instruction.near_branch_target(),
            FlowControl::ConditionalBranch => {
                pending.push(Path { address: instruction.near_branch_target(), ..path.clone() })
            }
            _ => continue,
        }
        pending.push(path);
    }
    accesses
}

fn truncate(value: u64, size: usize) -> u64 {
    value & (u64::MAX >> (64 - 8 * size.clamp(1, 8)))
}

impl Path {
    fn register(&self, register: Register) -> Option<u64> {
        let whole = if register.is_gpr() { self.registers[register.full_register().number()] } else { None };
        Some(truncate(whole?, register.size()))
    }

    fn address_of(&self, instruction: &Instruction) -> Option<u64> {
        let part = |register| {
            if matches!(register, Register::None | Register::RIP) { Some(0) } else { self.register(register) }
        };
        let index = part(instruction.memory_index())?.wrapping_mul(instruction.memory_index_scale().into());
        Some(part(instruction.memory_base())?.wrapping_add(index).wrapping_add(instruction.memory_displacement64()))
    }

    fn read(&self, instruction: &Instruction, operand: u32, accesses: &mut Vec<Access>) -> Option<u64> {
        match instruction.op_kind(operand) {
            _ if operand >= instruction.op_count() => None,
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => {
                let address = self.address_of(instruction)?;
                if let Some(&spilled) = self.stack.get(&address) {
                    return spilled;
                }
                let is_word = instruction.memory_size().size() == size_of::<u64>();
                let earlier = accesses.iter().find(|access| access.address == address && !access.is_write);
                let new_place = is_word.then_some((accesses.len() as u64 + 1) * PLACE_SIZE);
                let value = earlier.and_then(|access| access.value).or(new_place);
                accesses.push(Access { address, is_write: false, value });
                value
            }
            _ => instruction.try_immediate(operand).ok(),
        }
    }

    fn execute(&mut self, instruction: &Instruction, accesses: &mut Vec<Access>) {
        let stack_pointer = &mut self.registers[Register::RSP.number()];
        let pushed = instruction.stack_pointer_increment();
        *stack_pointer = stack_pointer.map(|top| top.wrapping_add_signed(pushed.into()));
        let mnemonic = instruction.mnemonic();
        if matches!(mnemonic, Mnemonic::Nop | Mnemonic::Push) {
            return;
        }
        let mut read =
            |operand| if mnemonic == Mnemonic::Lea { None } else { self.read(instruction, operand, accesses) };
        let [first, second, third] =
            [0, 1, 2].map(|operand| read(operand).filter(|_| operand > 0 || mnemonic != Mnemonic::Mov));
        let both = |operator: fn(u64, u64) -> u64| Some(operator(first?, second?));
        let is_same_register =
            instruction.op1_kind() == OpKind::Register && instruction.op0_register() == instruction.op1_register();
        let result = match mnemonic {
            Mnemonic::Mov | Mnemonic::Movzx => second,
            Mnemonic::Movsxd => second.map(|value| i64::from(value as i32).cast_unsigned()),
            Mnemonic::Lea => self.address_of(instruction),
            Mnemonic::Xor if is_same_register => Some(0),
            Mnemonic::Add => both(u64::wrapping_add),
            Mnemonic::Sub => both(u64::wrapping_sub),
            Mnemonic::Shl => both(|value, bits| value.wrapping_shl(bits as u32)),
            Mnemonic::Dec => first.map(|value| value.wrapping_sub(1)),
            Mnemonic::Not => first.map(|value| !value),
            Mnemonic::Imul if third.is_some() => second.zip(third).map(|(left, right)| left.wrapping_mul(right)),
            _ => None,
        };

        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let is_written = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let target = instruction.op0_register();
        if let Some(address) = self.address_of(instruction)
            && instruction.op0_kind() == OpKind::Memory
            && is_written(info.op0_access())
        {
            accesses.push(Access { address, is_write: true, value: second });
            self.stack.extend((address.abs_diff(STACK) < STACK / 2).then_some((address, result)));
        }
        for used in info.used_registers().iter().filter(|used| used.register().is_gpr() && is_written(used.access())) {
            let whole = used.register().full_register();
            if whole == target.full_register() {
                self.registers[whole.number()] =
                    result.filter(|_| target.size() >= 4).map(|value| truncate(value, target.size()));
            } else if whole != Register::RSP {
                self.registers[whole.number()] = None;
            }
        }
    }
}
