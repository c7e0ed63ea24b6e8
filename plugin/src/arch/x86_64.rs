//! x86-64.

use super::{Branch, Flow, Interrupted, Layout, Target, low_bits, sign_extend};
use crate::Ram;

pub const GENERAL: [&str; 16] =
    ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"];
const GS_BASE: u8 = 16;
pub const CR3: u8 = 17;
pub const CR4: u8 = 18;

pub const LAYOUT: Layout = Layout {
    general_count: GENERAL.len() as u8,
    special: &["gs_base", "cr3", "cr4", "rip"],
    stack_pointer: 4,
    link: None,
    arguments: &[7, 6, 2, 1, 8, 9],
    result: 0,
    per_cpu_base: Some(GS_BASE),
};

/// This is `nopl 0x67676767(%rax)`.
pub const REQUEST: &[u8] = b"\x0f\x1f\x80\x67\x67\x67\x67";

const CR4_LA57: u64 = 1 << 12;
const PRESENT: u64 = 1;
const LARGE_PAGE: u64 = 1 << 7;
const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;
/// The selectors of Linux's code segments: the kernel's, and those of 32-bit and 64-bit programs.
const CODE_SEGMENTS: [u64; 3] = [0x10, 0x23, 0x33];

/// QEMU has found the instruction's length, so only its opcode is left to be read.
pub fn decode(address: u64, bytes: &[u8]) -> Option<Branch> {
    let is_prefix = |byte: &&u8| matches!(byte, 0x2e | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3);
    let relative = |field: &[u8]| {
        let distance = sign_extend(super::Cpu::X86_64.integer(field), 8 * field.len() as u32);
        Target::Address(address.wrapping_add(bytes.len() as u64).wrapping_add(distance))
    };
    match &bytes[bytes.iter().take_while(is_prefix).count()..] {
        [0xc2 | 0xc3, ..] => Branch::new(Flow::Return, Target::Unknown),
        [0xe8, field @ ..] if field.len() == 4 => Branch::new(Flow::Call, relative(field)),
        [0xe9 | 0xeb, field @ ..] if matches!(field.len(), 1 | 4) => Branch::new(Flow::Jump, relative(field)),
        [0x70..=0x7f | 0xe0..=0xe3, field @ ..] | [0x0f, 0x80..=0x8f, field @ ..] if matches!(field.len(), 1 | 4) => {
            Branch::new(Flow::Conditional, relative(field))
        }
        [0xff, operand, ..] if operand >> 3 & 7 == 2 => Branch::new(Flow::Call, Target::Unknown),
        [0xff, operand, ..] if (3..=5).contains(&(operand >> 3 & 7)) => Branch::new(Flow::Jump, Target::Unknown),
        [0xca | 0xcb, ..] => Branch::new(Flow::Jump, Target::Unknown),
        [0xcc | 0xcd, ..] | [0x0f, 0x05 | 0x34] => Branch::new(Flow::Interrupt, Target::Unknown),
        [0xcf] | [0x0f, 0x07 | 0x35] => Branch::new(Flow::InterruptReturn, Target::Unknown),
        _ => None,
    }
}

/// The CPU aligns the stack to 16 bytes, and pushes five words. Some exceptions then push an error code.
pub fn interrupted(stack_pointer: u64, read_word: impl Fn(u64) -> Option<u64>) -> Option<Interrupted> {
    let [address, segment, flags, stack_pointer] =
        [0, 1, 2, 3].map(|index| read_word((stack_pointer | 8).wrapping_add(8 * index)));
    let is_frame = CODE_SEGMENTS.contains(&segment?) && flags? >> 22 == 0 && flags? & 2 != 0;
    is_frame.then_some(Interrupted { address: address?, stack_pointer: stack_pointer? })
}

/// Whether the stack shows that a return, or a call that is followed by `next`, is the last thing to have happened on the way to
/// `to`. A function's unwritten variables can hold the frame of an earlier interrupt, which [`interrupted`] would take for a new one.
pub fn has_just_branched(
    flow: Flow,
    next: u64,
    to: u64,
    stack_pointer: u64,
    read_word: impl Fn(u64) -> Option<u64>,
) -> bool {
    match flow {
        Flow::Return => read_word(stack_pointer.wrapping_sub(8)) == Some(to),
        Flow::Call => read_word(stack_pointer) == Some(next),
        _ => false,
    }
}

pub fn translate(ram: &Ram, root: u64, control: u64, address: u64) -> Option<u64> {
    let mut bits = if control & CR4_LA57 == 0 { 48 } else { 57 };
    if sign_extend(address, bits) != address {
        return None;
    }
    let mut entry = root;
    loop {
        bits -= 9;
        entry = ram.physical((entry & ADDRESS_BITS) + 8 * low_bits(address >> bits, 9))?;
        if entry & PRESENT == 0 {
            return None;
        }
        if bits == 12 || entry & LARGE_PAGE != 0 {
            return Some((entry & ADDRESS_BITS) >> bits << bits | low_bits(address, bits));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn return_onto_an_old_interrupt_frame_is_told_from_an_interrupt() {
        let (caller, handler, stack_pointer) = (0xa000, 0xb000, 8);
        let stack = [caller, 0xc000, CODE_SEGMENTS[0], 0x246, 0x30];
        let read_word = |address: u64| stack.get(address as usize / 8).copied();
        assert!(interrupted(stack_pointer, read_word).is_some());
        assert!(has_just_branched(Flow::Return, 0, caller, stack_pointer, read_word));
        assert!(!has_just_branched(Flow::Return, 0, handler, stack_pointer, read_word));
        assert!(has_just_branched(Flow::Call, 0xc000, 0xd000, stack_pointer, read_word));
        assert!(!has_just_branched(Flow::Call, 0xd000, handler, stack_pointer, read_word));
    }
}
