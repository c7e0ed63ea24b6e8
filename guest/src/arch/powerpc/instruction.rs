//! Decodes PowerPC's branches.

use crate::arch::{Transfer, sign_extend};

pub const LEN: u64 = 4;
pub const BLR: u32 = 0x4e80_0020;
pub const NOP: u32 = 0x6000_0000;

// The primary opcodes, in an instruction's top six bits.
const OPCODE_BC: u32 = 16;
const OPCODE_B: u32 = 18;
const OPCODE_XL: u32 = 19;
// The extended opcodes of the branches to the link register and to the count register.
const EXTENDED_BCLR: u32 = 16;
const EXTENDED_BCCTR: u32 = 528;
/// A branch with this bit sets the link register.
const LINK_BIT: u32 = 1;
/// A branch with this bit has an absolute target.
const ABSOLUTE_BIT: u32 = 2;
/// The distance of an unconditional branch has this many bits.
const DISTANCE_BITS: u32 = 26;

pub fn opcode(instruction: u32) -> u32 {
    instruction >> DISTANCE_BITS
}

fn extended_opcode(instruction: u32) -> Option<u32> {
    (opcode(instruction) == OPCODE_XL).then_some(instruction >> 1 & 0x3ff)
}

pub fn is_branch(instruction: u32) -> bool {
    matches!(opcode(instruction), OPCODE_B | OPCODE_BC)
        || matches!(extended_opcode(instruction), Some(EXTENDED_BCLR | EXTENDED_BCCTR))
}

pub fn is_call(instruction: u32) -> bool {
    is_branch(instruction) && instruction & LINK_BIT != 0
}

/// Whether the instruction after this one runs only if something leads there.
pub fn ends_flow(instruction: u32) -> bool {
    instruction == BLR || matches!(transfer(0, instruction), Some(Transfer::Jump(_)))
}

pub fn transfer(address: u64, instruction: u32) -> Option<Transfer> {
    let origin = if instruction & ABSOLUTE_BIT == 0 { address } else { 0 };
    let target = |bits| origin.wrapping_add_signed(sign_extend(instruction & !(LINK_BIT | ABSOLUTE_BIT), bits));
    match (opcode(instruction), is_call(instruction)) {
        (OPCODE_B, true) => Some(Transfer::Call(target(DISTANCE_BITS))),
        (OPCODE_B, false) => Some(Transfer::Jump(target(DISTANCE_BITS))),
        (OPCODE_BC, false) => Some(Transfer::Branch(target(16))),
        (_, false) if extended_opcode(instruction) == Some(EXTENDED_BCCTR) => Some(Transfer::Indirect),
        _ => None,
    }
}

/// Encodes a jump from `address` to `target`, unless that is out of reach.
pub fn jump(address: u64, target: u64) -> Option<u32> {
    let instruction = OPCODE_B << DISTANCE_BITS | (target.wrapping_sub(address) as u32 & ((1 << DISTANCE_BITS) - 1));
    (transfer(address, instruction) == Some(Transfer::Jump(target))).then_some(instruction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_decoded() {
        assert_eq!(transfer(0x1000, 0x4bff_fff1), Some(Transfer::Call(0xff0)), "bl .-16");
        assert_eq!(transfer(0x1000, 0x4800_0100), Some(Transfer::Jump(0x1100)), "b .+256");
        assert_eq!(transfer(0x1000, 0x4182_fff8), Some(Transfer::Branch(0xff8)), "beq .-8");
        assert_eq!(transfer(0x1000, 0x4e80_0420), Some(Transfer::Indirect), "bctr");
        assert_eq!(transfer(0x1000, BLR), None);
        assert!(is_call(0x4e80_0421), "bctrl");
        assert!(!is_call(0x3860_0001), "li r3, 1");
    }

    #[test]
    fn jump_is_encoded_only_within_its_reach() {
        assert_eq!(
            [0xff0, 0x1100, 0x400_1000].map(|target| jump(0x1000, target)),
            [Some(0x4bff_fff0), Some(0x4800_0100), None]
        );
    }
}
