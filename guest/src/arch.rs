//! What has to be read from x86-64 machine code.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

use crate::HookSite;

/// The size of an mcount site and of a return site.
pub const SITE_LEN: u64 = 5;

const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
const NOP5: &[u8] = b"\x0f\x1f\x44\x00\x00";
const CALL: u8 = 0xe8;
/// A near return.
pub const RETURN: u8 = 0xc3;

/// Whether a call ends where these bytes do, so that what comes after them could be a return address.
pub fn follows_call(before: &[u8; 8]) -> bool {
    (0..before.len()).map(|start| &before[start..]).any(|code| {
        let found = decode(code, 0).decode();
        found.len() == code.len() && (found.is_call_near() || found.is_call_near_indirect())
    })
}

/// Whether `code` starts with what a compiler puts at an mcount site.
pub fn is_mcount_site(code: &[u8]) -> bool {
    code.starts_with(NOP5) || code.first() == Some(&CALL)
}

/// Where the site would be in a function that starts with `code`, if it was compiled with `-mfentry`.
pub fn fentry_offset(code: &[u8]) -> u64 {
    if code.starts_with(ENDBR64) { ENDBR64.len() as u64 } else { 0 }
}

/// A transfer of control that the disassembly found.
#[derive(Clone, Copy)]
pub enum Flow {
    /// A five-byte direct call.
    Call(u64),
    /// A five-byte unconditional jump, which a probe can replace.
    Jump(u64),
    /// Any other direct jump.
    Branch(u64),
    /// A jump through a register or memory.
    Indirect,
    /// The last instruction goes on into whatever follows.
    FallThrough,
}

fn decode(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
}

fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

fn ends_flow(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch)
}

/// Gives `visit` the address and kind of each transfer in the function `code`.
pub fn flows(code: &[u8], address: u64, mut visit: impl FnMut(u64, Flow)) {
    let (mut decoder, mut instruction) = (decode(code, address), Instruction::default());
    let mut falls_through = true;
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        let (at, target) = (instruction.ip(), instruction.near_branch_target());
        let site_sized = instruction.len() as u64 == SITE_LEN;
        let flow = instruction.flow_control();
        match flow {
            FlowControl::Call if site_sized && instruction.code() == Code::Call_rel32_64 => {
                visit(at, Flow::Call(target))
            }
            FlowControl::UnconditionalBranch if site_sized => visit(at, Flow::Jump(target)),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => visit(at, Flow::Branch(target)),
            FlowControl::IndirectBranch => visit(at, Flow::Indirect),
            _ => {}
        }
        if !is_padding(&instruction) {
            // A function that ends in a call or a trap does not come back from it.
            falls_through = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
        }
    }
    if falls_through {
        visit(address, Flow::FallThrough);
    }
}

/// The address of [`SITE_LEN`] bytes of padding after the function's last instruction, which nothing ever runs.
pub fn dead_padding(code: &[u8], address: u64) -> Option<u64> {
    let last = decode(code, address).into_iter().filter(|instruction| !is_padding(instruction)).last()?;
    // The byte after the last instruction may be an int3 that is there to stop speculation.
    let start = last.next_ip() + 1;
    (ends_flow(&last) && start + SITE_LEN <= address + code.len() as u64).then_some(start)
}

/// The first instruction that the guest neither patches nor checks as it boots, where there is one near the start.
pub fn first_plain_instruction(code: &[u8], address: u64) -> Option<u64> {
    let site = fentry_offset(code);
    let skipped = if is_mcount_site(code.get(site as usize..)?) { site + SITE_LEN } else { site };
    // A trap may cover two short instructions.
    let mut start = decode(code.get(skipped as usize..)?, address + skipped).into_iter().take(2);
    let plain = |instruction: Instruction| instruction.flow_control() == FlowControl::Next && !is_padding(&instruction);
    let first = start.next()?;
    (plain(first) && (first.len() > 1 || start.next().is_some_and(plain))).then_some(first.ip())
}

/// Where the function `code` can be hooked, after its mcount site if `has_site`. `is_patched` says whether the guest
/// rewrites calls to an address.
pub fn hook_site(code: &[u8], address: u64, has_site: bool, is_patched: impl Fn(u64) -> bool) -> Option<HookSite> {
    use Register::{RDI, RDX, RSI, RSP};
    let skipped = fentry_offset(code) + if has_site { SITE_LEN } else { 0 };
    let (mut pushed, mut info) = (0u8, InstructionInfoFactory::new());
    for instruction in decode(code.get(skipped as usize..)?, address + skipped).into_iter().take(16) {
        let is_plain_move = instruction.mnemonic() == Mnemonic::Mov
            && instruction.op0_register().size() >= 4
            && instruction.op0_register().is_gpr()
            && (instruction.op1_register().is_gpr()
                || matches!(instruction.op1_kind(), OpKind::Immediate32 | OpKind::Immediate32to64));
        let is_call = instruction.code() == Code::Call_rel32_64 && !is_patched(instruction.near_branch_target());
        let is_push = instruction.code() == Code::Push_r64;
        if (is_plain_move || is_call || is_push) && (2..=7).contains(&instruction.len()) {
            return Some(HookSite { address: instruction.ip(), len: instruction.len() as u8, pushed });
        } else if is_push {
            pushed += 8;
        } else if instruction.code() == Code::Sub_rm64_imm8 && instruction.op0_register() == RSP {
            pushed = pushed.checked_add(instruction.immediate8())?;
        } else {
            let mut written =
                info.info(&instruction).used_registers().iter().filter(|it| it.access() != OpAccess::Read);
            let spoils = written.any(|it| matches!(it.register().full_register(), RSP | RDI | RSI | RDX));
            (instruction.flow_control() == FlowControl::Next && !spoils).then_some(())?;
        }
    }
    None
}

/// The addresses in a table at `address` whose entries are 32-bit distances from themselves.
pub fn relative_table(address: u64, table: &[u8]) -> Vec<u64> {
    let entries = (0..).map(|index| address.wrapping_add(4 * index)).zip(table.as_chunks().0);
    entries.map(|(entry, &offset)| entry.wrapping_add_signed(i32::from_le_bytes(offset).into())).collect()
}

/// Finds the switch to an interrupt stack, `mov %gs:VARIABLE, %reg` and then `mov %rsp, (%reg)`, and gives VARIABLE.
pub fn irq_stack_variable(code: &[u8], address: u64) -> Option<u64> {
    let mut loaded = Vec::new();
    decode(code, address).into_iter().find_map(|instruction| {
        match instruction.code() {
            Code::Mov_r64_rm64 if instruction.segment_prefix() == Register::GS => {
                loaded.push((instruction.op0_register(), instruction.memory_displacement64()));
            }
            Code::Mov_rm64_r64
                if instruction.op0_kind() == OpKind::Memory && instruction.op1_register() == Register::RSP =>
            {
                return loaded
                    .iter()
                    .rfind(|(register, _)| *register == instruction.memory_base())
                    .map(|found| found.1);
            }
            _ => {}
        }
        None
    })
}
