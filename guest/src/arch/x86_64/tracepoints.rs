//! Finds in x86-64 code the instructions that tracepoints and system calls are probed at.

use std::ops::{Range, RangeInclusive};

use iced_x86::{Code as Opcode, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits};

use super::code::{JMP, NOP5, SITE_LEN, decode};
use super::evaluate::callback_arguments;
use crate::arch::Code;
use crate::events::{InnerSite, Probes, Switch, Targets, TracepointSite};
use crate::{Memory, MemoryReader};

const SHORT_JMP: u8 = 0xeb;
const NOP2: &[u8] = b"\x66\x90";
/// The lengths of the instructions that a probe inside a function can replace.
const INNER_SITE_LENS: RangeInclusive<usize> = SITE_LEN as usize..=9;
/// An instruction can have an immediate of this many bytes after its displacement.
const MAX_IMMEDIATE_LEN: u64 = 4;
/// A call is this many instructions from the branch that guards it, at most.
const MAX_GUARDED_INSTRUCTIONS: usize = 8;

/// Whether any four bytes of `function`, taken as the distance from their end, lead into `span`. This rules out most
/// functions much faster than decoding them would.
fn may_refer_to(function: Code<'_>, span: &Range<u64>) -> bool {
    let start = span.start.wrapping_sub(MAX_IMMEDIATE_LEN);
    let len = span.end.wrapping_sub(start);
    let ends = function.address.wrapping_sub(start).wrapping_add(size_of::<i32>() as u64);
    function
        .bytes
        .array_windows()
        .zip(0..)
        .any(|(&bytes, index)| ends.wrapping_add(index).wrapping_add_signed(i32::from_le_bytes(bytes).into()) < len)
}

fn inner_site(instruction: &Instruction) -> Option<InnerSite> {
    INNER_SITE_LENS
        .contains(&instruction.len())
        .then(|| InnerSite { address: instruction.ip(), len: instruction.len() as u8 })
}

pub fn find(function: Code<'_>, targets: &Targets, probes: &mut Probes) {
    if !may_refer_to(function, &targets.span) {
        return;
    }
    let mut decoder = decode(function);
    while decoder.can_decode() {
        let instruction = decoder.decode();
        if !instruction.is_ip_rel_memory_operand() || instruction.has_segment_prefix() {
            continue;
        }
        let Some(site) = inner_site(&instruction) else { continue };
        let variable = instruction.ip_rel_memory_address();
        if let Some(&tracepoint) = targets.by_callbacks.get(&variable)
            && instruction.code() == Opcode::Mov_r64_rm64
        {
            let words = callback_arguments(function, site.address, &targets.linked);
            probes.sites.push(TracepointSite { site, tracepoint, words });
        } else if let Some(&positive) = targets.keys.get(&variable).filter(|_| targets.are_keys_read)
            && (instruction.code() == Opcode::Mov_r32_rm32 || instruction.mnemonic() == Mnemonic::Cmp)
            && let Ok(distance) = i32::try_from(positive.wrapping_sub(instruction.next_ip()).cast_signed())
        {
            // The instruction is made to read a positive number in place of the key's count.
            let start = (site.address - function.address) as usize;
            let mut replacement = function.bytes[start..][..instruction.len()].to_vec();
            let displacement = decoder.get_constant_offsets(&instruction).displacement_offset();
            replacement[displacement..][..size_of::<i32>()].copy_from_slice(&distance.to_le_bytes());
            probes.switches.push(Switch { address: site.address, key: variable, replacement });
        }
    }
}

/// Returns the jump to `target`, or else the NOP, that is as long as the static branch at `address`.
pub fn static_branch(memory: &dyn Memory, address: u64, target: Option<u64>) -> Option<Vec<u8>> {
    let start: [u8; NOP2.len()] = MemoryReader::new(memory, super::DATA_MODEL).read_array(address)?;
    let is_short = start == NOP2 || start[0] == SHORT_JMP;
    let nop = if is_short { NOP2 } else { NOP5 };
    let Some(target) = target else { return Some(nop.to_vec()) };
    let distance = target.wrapping_sub(address).wrapping_sub(nop.len() as u64).cast_signed();
    Some(if is_short {
        vec![SHORT_JMP, i8::try_from(distance).ok()?.cast_unsigned()]
    } else {
        [&[JMP], &i32::try_from(distance).ok()?.to_le_bytes()[..]].concat()
    })
}

/// Returns the constant that `function` passes to a callee that `is_wanted`, if it does nothing else.
pub fn sole_argument(function: Code<'_>, is_wanted: &dyn Fn(u64) -> bool) -> Option<u64> {
    let mut argument = None;
    let mut is_passed = false;
    for (index, instruction) in decode(function).into_iter().enumerate() {
        match instruction.flow_control() {
            FlowControl::Next
                if instruction.code() == Opcode::Mov_rm64_imm32 && instruction.op0_register() == Register::RDI =>
            {
                argument = Some(instruction.immediate(1));
            }
            FlowControl::Next
                if instruction.op0_kind() != OpKind::Memory || instruction.mnemonic() == Mnemonic::Nop => {}
            FlowControl::Call if !is_passed && is_wanted(instruction.near_branch_target()) => is_passed = true,
            // This is the mcount site.
            FlowControl::Call if index < 2 => {}
            FlowControl::Return | FlowControl::UnconditionalBranch if is_passed => return argument,
            _ => break,
        }
    }
    None
}

fn is_per_cpu_load(instruction: &Instruction) -> bool {
    instruction.code() == Opcode::Mov_r64_rm64
        && instruction.segment_prefix() == Register::GS
        && matches!(instruction.memory_base(), Register::RIP | Register::None)
}

pub fn first_per_cpu_load(function: Code<'_>) -> Option<InnerSite> {
    let is_straight =
        |instruction: &Instruction| matches!(instruction.flow_control(), FlowControl::Next | FlowControl::Call);
    inner_site(&decode(function).into_iter().take_while(is_straight).find(is_per_cpu_load)?)
}

/// For each conditional branch in `function` that decides on a call of one of `callees`, finds a site that is passed
/// whichever way the branch goes. It is `None` if there is no such site.
pub fn guards_of_calls(function: Code<'_>, callees: &[u64]) -> Vec<Option<InnerSite>> {
    if !callees.iter().any(|&callee| may_refer_to(function, &(callee..callee + 1))) {
        return Vec::new();
    }
    let instructions: Vec<Instruction> = decode(function).into_iter().collect();
    let leads_to_call = |address: u64| {
        let start = instructions.partition_point(|instruction| instruction.ip() < address);
        let mut following = instructions[start..].iter().take(MAX_GUARDED_INSTRUCTIONS);
        let transfer = following.find(|instruction| instruction.flow_control() != FlowControl::Next);
        address >= function.address && transfer.is_some_and(|transfer| callees.contains(&transfer.near_branch_target()))
    };
    guards(&instructions, |branch, _| leads_to_call(branch.near_branch_target()) || leads_to_call(branch.next_ip()))
}

/// Does the same for each branch that tests a mask which `is_wanted`, if `function` calls one of `callees` at all.
pub fn guards_by_mask(function: Code<'_>, callees: &[u64], is_wanted: fn(u64) -> bool) -> Vec<Option<InnerSite>> {
    if !callees.iter().any(|&callee| may_refer_to(function, &(callee..callee + 1))) {
        return Vec::new();
    }
    let instructions: Vec<Instruction> = decode(function).into_iter().collect();
    if !instructions.iter().any(|instruction| callees.contains(&instruction.near_branch_target())) {
        return Vec::new();
    }
    guards(&instructions, |_, before| {
        let sets_flags = |instruction: &&Instruction| instruction.rflags_modified() != RflagsBits::NONE;
        before.iter().rev().find(sets_flags).is_some_and(|test| {
            matches!(test.mnemonic(), Mnemonic::Test | Mnemonic::And) && test.try_immediate(1).is_ok_and(is_wanted)
        })
    })
}

/// Gives a site for each `je` or `jne` that `is_guard`, which is shown the straight code before the branch too.
fn guards(
    instructions: &[Instruction],
    is_guard: impl Fn(&Instruction, &[Instruction]) -> bool,
) -> Vec<Option<InnerSite>> {
    let mut sites = Vec::new();
    for straight in instructions.split_inclusive(|instruction| instruction.flow_control() != FlowControl::Next) {
        if let Some((branch, before)) = straight.split_last()
            && matches!(branch.mnemonic(), Mnemonic::Je | Mnemonic::Jne)
            && is_guard(branch, before)
        {
            let load = || before.iter().rev().find(|instruction| is_per_cpu_load(instruction));
            sites.push(inner_site(branch).or_else(|| inner_site(load()?)));
        }
    }
    sites
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guard_is_found_by_its_mask_only_in_a_function_that_makes_the_call() {
        // These are `test $0x76,%r13b; jne`, then `test $2,%r13b; jne`, and a call of the function's own start.
        let bytes = b"\x41\xf6\xc5\x76\x0f\x85\0\0\0\0\x41\xf6\xc5\x02\x0f\x85\0\0\0\0\xe8\xe7\xff\xff\xff\xc3";
        let find = |callee| guards_by_mask(Code { address: 0x1000, bytes }, &[callee], |mask| mask == 0x76);
        assert_eq!(find(0x1000), [Some(InnerSite { address: 0x1004, len: 6 })]);
        assert_eq!(find(0x1001), []);
    }
}
