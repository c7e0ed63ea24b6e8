//! What has to be read from x86-64 machine code.

use std::ops::RangeInclusive;

use iced_x86::{
    Code as Opcode, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};

use crate::HookSite;
use crate::arch::{Callee, Code, Transfer};

/// The length of an mcount site and of a return site.
pub const SITE_LEN: u64 = 5;
/// The longest call instruction that a compiler emits.
pub const MAX_CALL_LEN: usize = 8;
pub const CALL: u8 = 0xe8;
pub const JMP: u8 = 0xe9;
pub const RET: u8 = 0xc3;
const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
pub const NOP5: &[u8] = b"\x0f\x1f\x44\x00\x00";

/// The lengths of the instructions that a hook's trap can replace.
const HOOK_LENS: RangeInclusive<usize> = 2..=7;
/// A hook is looked for among this many instructions at the start of a function.
const MAX_INSTRUCTIONS_BEFORE_HOOK: usize = 16;
const PUSH_SIZE: u8 = 8;

pub fn decode(code: Code<'_>) -> Decoder<'_> {
    Decoder::with_ip(64, code.bytes, code.address, DecoderOptions::NONE)
}

/// Whether a call instruction ends where these bytes do.
pub fn ends_with_call(bytes: &[u8; MAX_CALL_LEN]) -> bool {
    (0..bytes.len()).map(|start| &bytes[start..]).any(|bytes| {
        let instruction = decode(Code { bytes, address: 0 }).decode();
        instruction.len() == bytes.len() && (instruction.is_call_near() || instruction.is_call_near_indirect())
    })
}

/// Whether `bytes` start with what a compiler puts at an mcount site.
pub fn is_mcount_site(bytes: &[u8]) -> bool {
    bytes.starts_with(NOP5) || bytes.first() == Some(&CALL)
}

/// The offset of the site in a function that starts with `bytes`, if it was compiled with `-mfentry`.
pub fn fentry_offset(bytes: &[u8]) -> u64 {
    if bytes.starts_with(ENDBR64) { ENDBR64.len() as u64 } else { 0 }
}

pub fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

fn direct_call_target(instruction: &Instruction) -> Option<u64> {
    (instruction.code() == Opcode::Call_rel32_64).then(|| instruction.near_branch_target())
}

pub fn for_each_transfer(function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
    let mut decoder = decode(function);
    let mut instruction = Instruction::default();
    let mut falls_through = true;
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        let address = instruction.ip();
        let target = instruction.near_branch_target();
        // Clang puts a prefix before its jumps to a thunk.
        let is_site_sized = instruction.len() as u64 >= SITE_LEN;
        let flow = instruction.flow_control();
        match flow {
            FlowControl::Call
                if instruction.len() as u64 == SITE_LEN && instruction.code() == Opcode::Call_rel32_64 =>
            {
                visit(address, Transfer::Call(target))
            }
            FlowControl::UnconditionalBranch if is_site_sized => visit(address, Transfer::Jump(target)),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                visit(address, Transfer::Branch(target))
            }
            FlowControl::IndirectBranch => visit(address, Transfer::Indirect),
            _ => {}
        }
        if !is_padding(&instruction) {
            // A function that ends in a call or a trap does not come back from it.
            falls_through = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
        }
    }
    if falls_through {
        visit(function.address, Transfer::FallThrough);
    }
}

pub fn dead_padding(function: Code<'_>) -> Option<u64> {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    let last = decode(function).into_iter().filter(|instruction| !is_padding(instruction)).last()?;
    let leaves = matches!(last.flow_control(), Return | UnconditionalBranch | IndirectBranch);
    // The byte after the last instruction may be an int3 that is there to stop speculation.
    let start = last.next_ip() + 1;
    let has_room = start + SITE_LEN <= function.address + function.bytes.len() as u64;
    (leaves && has_room).then_some(start)
}

pub fn first_unpatched_instruction(function: Code<'_>) -> Option<u64> {
    let mut body = function.skip(fentry_offset(function.bytes))?;
    if is_mcount_site(body.bytes) {
        body = body.skip(SITE_LEN)?;
    }
    let is_plain =
        |instruction: Instruction| instruction.flow_control() == FlowControl::Next && !is_padding(&instruction);
    let mut instructions = decode(body).into_iter();
    let first = instructions.next()?;
    // A trap has two bytes, so it covers the instruction after a one-byte instruction too.
    let has_room = first.len() > 1 || instructions.next().is_some_and(is_plain);
    (is_plain(first) && has_room).then_some(first.ip())
}

/// Finds a push, a move or a call after the function's mcount site, which the VMM can carry out in place of the guest.
pub fn hook_site(function: Code<'_>, callee: &dyn Fn(u64) -> Callee) -> Option<HookSite> {
    let mut body = function.skip(fentry_offset(function.bytes))?;
    let after_site = body.skip(SITE_LEN)?;
    let calls_mcount = direct_call_target(&decode(body).decode()).is_none_or(|target| callee(target) == Callee::Mcount);
    if is_mcount_site(body.bytes) && calls_mcount {
        body = after_site;
    }

    let mut pushed = 0u8;
    let mut info_factory = InstructionInfoFactory::new();
    for instruction in decode(body).into_iter().take(MAX_INSTRUCTIONS_BEFORE_HOOK) {
        let is_call = direct_call_target(&instruction).is_some_and(|target| callee(target) == Callee::Ordinary);
        let is_push = instruction.code() == Opcode::Push_r64;
        if (is_register_move(&instruction) || is_call || is_push) && HOOK_LENS.contains(&instruction.len()) {
            return Some(HookSite { address: instruction.ip(), len: instruction.len() as u8, pushed });
        }
        if is_push {
            pushed = pushed.checked_add(PUSH_SIZE)?;
        } else if instruction.code() == Opcode::Sub_rm64_imm8 && instruction.op0_register() == Register::RSP {
            pushed = pushed.checked_add(instruction.immediate8())?;
        } else if instruction.flow_control() != FlowControl::Next || clobbers_frame(&mut info_factory, &instruction) {
            return None;
        }
    }
    None
}

/// Whether `instruction` sets a general register of 32 or 64 bits from another, or from a 32-bit constant.
fn is_register_move(instruction: &Instruction) -> bool {
    let has_plain_source = instruction.op1_register().is_gpr()
        || matches!(instruction.op1_kind(), OpKind::Immediate32 | OpKind::Immediate32to64);
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_register().is_gpr()
        && instruction.op0_register().size() >= 4
        && has_plain_source
}

/// Whether `instruction` changes the stack pointer or one of the first three arguments.
fn clobbers_frame(info_factory: &mut InstructionInfoFactory, instruction: &Instruction) -> bool {
    use Register::{RDI, RDX, RSI, RSP};
    let used = info_factory.info(instruction).used_registers();
    used.iter()
        .any(|used| used.access() != OpAccess::Read && matches!(used.register().full_register(), RSP | RDI | RSI | RDX))
}
