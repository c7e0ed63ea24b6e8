//! Little-endian arm64, with the kernel at EL1.

use super::{Branch, Flow, Layout, Target, low_bits, sign_extend};
use crate::Ram;

const SP: u8 = 31;
// `SP_EL0` comes next, and holds the current task.
const TPIDR: u8 = 33;
pub const TTBR0: u8 = 34;
pub const TTBR1: u8 = 35;
pub const TCR: u8 = 36;
pub const ELR: u8 = 37;
const LINK: u8 = 30;

pub const LAYOUT: Layout = Layout {
    general_count: 31,
    special: &["sp", "SP_EL0", "TPIDR_EL1", "TTBR0_EL1", "TTBR1_EL1", "TCR_EL1", "ELR_EL1", "pc"],
    stack_pointer: SP,
    link: Some(LINK),
    arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
    result: 0,
    per_cpu_base: Some(TPIDR),
};

/// This is `movz xzr, #0x6767`.
pub const REQUEST: u64 = 0xd28c_ecff;

/// This bit of an address chooses between the kernel's tables and a process's. A signature leaves it alone.
const HALF_BIT: u32 = 55;
/// A signature takes the bits from here up, on a kernel with addresses of 48 bits. The kernel's text is in the top 2^48 bytes
/// of a larger space too.
const SIGNATURE_START: u32 = 48;

const ADDRESS_BITS: u64 = 0x0000_ffff_ffff_fffe;
const VALID: u64 = 1;
/// Above the last level, an entry without this bit maps a block.
const TABLE: u64 = 2;

#[inline(always)]
pub fn without_signature(address: u64) -> u64 {
    if address >> HALF_BIT & 1 == 1 { address | u64::MAX << SIGNATURE_START } else { address }
}

pub fn decode(address: u64, instruction: u32) -> Option<Branch> {
    let relative = |field: u32, bits| Target::Address(address.wrapping_add(sign_extend(field.into(), bits) << 2));
    let register = (instruction >> 5 & 31) as u8;
    match instruction {
        _ if instruction >> 26 == 0b00_0101 => Branch::new(Flow::Jump, relative(instruction, 26)),
        _ if instruction >> 26 == 0b10_0101 => Branch::new(Flow::Call, relative(instruction, 26)),
        // These are `b.cond`, `cbz` and `cbnz`, and then `tbz` and `tbnz`.
        _ if instruction >> 24 == 0x54 || instruction >> 25 & 0x3f == 0x1a => {
            Branch::new(Flow::Conditional, relative(instruction >> 5, 19))
        }
        _ if instruction >> 25 & 0x3f == 0x1b => Branch::new(Flow::Conditional, relative(instruction >> 5, 14)),
        // These are `retaa` and `retab`.
        0xd65f_0bff | 0xd65f_0fff => Branch::new(Flow::Return, Target::Register(LINK)),
        // Each of the rest includes the forms that authenticate their target.
        _ => match instruction & 0xfeff_f000 {
            0xd61f_0000 => Branch::new(Flow::Jump, Target::Register(register)),
            0xd63f_0000 if register == LINK => Branch::new(Flow::Call, Target::Unknown),
            0xd63f_0000 => Branch::new(Flow::Call, Target::Register(register)),
            0xd65f_0000 => Branch::new(Flow::Return, Target::Register(register)),
            0xd69f_0000 => Branch::new(Flow::InterruptReturn, Target::Register(ELR)),
            // This is `svc`, `hvc` or `smc`.
            _ if instruction >> 21 == 0x6a0 => Branch::new(Flow::Interrupt, Target::Unknown),
            _ => None,
        },
    }
}

pub fn translate(ram: &Ram, roots: [u64; 2], control: u64, address: u64) -> Option<u64> {
    let half = (address >> HALF_BIT & 1) as usize;
    // Each half has its size and its size of page in TCR, and the two encode the second differently.
    let fields = control >> (16 * half);
    let mut bits = 64 - low_bits(fields, 6).clamp(12, 39) as u32;
    let page_bits = [[12, 16, 14, 12], [12, 14, 12, 16]][half][low_bits(fields >> 14, 2) as usize];
    // The top byte may hold a tag.
    if sign_extend(address, bits + 1) != sign_extend(address, HALF_BIT + 1) {
        return None;
    }

    let mut table = roots[half] & ADDRESS_BITS;
    loop {
        let index_bits = (bits - page_bits - 1) % (page_bits - 3) + 1;
        bits -= index_bits;
        let entry: u64 = ram.physical(table + 8 * low_bits(address >> bits, index_bits))?;
        if entry & VALID == 0 {
            return None;
        }
        table = (entry & ADDRESS_BITS) >> page_bits << page_bits;
        if bits == page_bits || entry & TABLE == 0 {
            return Some(table >> bits << bits | low_bits(address, bits));
        }
    }
}
