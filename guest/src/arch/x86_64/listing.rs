//! Says of each instruction of a function where it leads, and whether it would do the same at another address.

use iced_x86::{Code as Opcode, FlowControl, Mnemonic, OpKind, Register};

use super::code::{SITE_LEN, decode, is_padding};
use crate::arch::{Code, Flow, Instruction};

/// A static branch that is off is a NOP of one of these lengths.
const STATIC_BRANCH_LENS: [usize; 2] = [2, SITE_LEN as usize];

pub fn instructions(function: Code<'_>) -> Vec<Instruction> {
    let mut listing: Vec<Instruction> = Vec::with_capacity(function.bytes.len() / 3);
    let mut decoder = decode(function);
    let mut decoded = iced_x86::Instruction::default();
    let mut start_of_type_check = None;
    while decoder.can_decode() {
        decoder.decode_out(&mut decoded);
        // No interrupt may come between `sti` and the `hlt` or the like that follows it.
        if let Some(previous) = listing.last_mut().filter(|previous| previous.opcode == Opcode::Sti as u16) {
            previous.can_move = can_move(&decoded);
        }
        listing.push(Instruction {
            address: decoded.ip(),
            len: decoded.len() as u8,
            opcode: decoded.code() as u16,
            flow: flow(&decoded),
            constant: constant(&decoded),
            can_move: can_move(&decoded),
            is_padding: is_padding(&decoded),
        });
        // kCFI's check of an indirect call is a `mov` to `%r10d`, an `add`, a `je` and a `ud2`. The kernel rewrites it.
        match decoded.code() {
            Opcode::Mov_r32_imm32 if decoded.op0_register() == Register::R10D => {
                start_of_type_check = Some(listing.len() - 1);
            }
            Opcode::Add_r32_rm32 | Opcode::Je_rel8_64 => {}
            Opcode::Ud2 if let Some(start) = start_of_type_check.take() => {
                listing[start..].iter_mut().for_each(|instruction| instruction.can_move = false);
            }
            _ => start_of_type_check = None,
        }
    }
    listing
}

fn flow(instruction: &iced_x86::Instruction) -> Flow {
    let target = instruction.near_branch_target();
    match instruction.flow_control() {
        _ if instruction.is_invalid() => Flow::Invalid,
        FlowControl::Call if instruction.is_call_near() => Flow::Call(target),
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::ConditionalBranch => Flow::Branch(target),
        FlowControl::Return if instruction.code() == Opcode::Retnq => Flow::Return,
        FlowControl::Return | FlowControl::IndirectBranch => Flow::Elsewhere,
        // The kernel goes on after the trap of a warning.
        _ => Flow::Next,
    }
}

/// The constant that the instruction puts in a register or in memory, if that could be an address in the kernel.
fn constant(instruction: &iced_x86::Instruction) -> Option<u64> {
    if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
        return Some(instruction.memory_displacement64());
    }
    let operand =
        instruction.op_kinds().position(|kind| matches!(kind, OpKind::Immediate32to64 | OpKind::Immediate64))?;
    Some(instruction.immediate(operand as u32)).filter(|value| value.cast_signed() < 0)
}

fn can_move(instruction: &iced_x86::Instruction) -> bool {
    use FlowControl::{Call, ConditionalBranch, IndirectBranch, Next, Return, UnconditionalBranch};

    let is_plain = match instruction.flow_control() {
        Next => match instruction.mnemonic() {
            Mnemonic::Nop => !STATIC_BRANCH_LENS.contains(&instruction.len()),
            mnemonic => !matches!(mnemonic, Mnemonic::Endbr64 | Mnemonic::Pause | Mnemonic::Monitor | Mnemonic::Mwait),
        },
        Call => instruction.code() == Opcode::Call_rel32_64,
        UnconditionalBranch => instruction.is_jmp_short_or_near(),
        ConditionalBranch => instruction.is_jcc_short_or_near(),
        IndirectBranch => instruction.is_jmp_near_indirect(),
        Return => instruction.code() == Opcode::Retnq,
        _ => false,
    };
    let only_masks_interrupts = matches!(instruction.mnemonic(), Mnemonic::Cli | Mnemonic::Sti);
    is_plain && (!instruction.is_privileged() || only_masks_interrupts) && !instruction.is_string_instruction()
}
