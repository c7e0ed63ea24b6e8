//! The arm64 code for each operation.

use super::{Arithmetic, Operation, Place};

const ACCUMULATOR: u32 = 0;
const SCRATCH: u32 = 9;
const LINK: u32 = 30;
const SP: u32 = 31;

const MOVZ: u32 = 0xd280_0000;
const MOVK_16: u32 = 0xf2a0_0000;
const ADD_IMMEDIATE: u32 = 0x9100_0000;
const SUB_IMMEDIATE: u32 = 0xd100_0000;
const LDRB: u32 = 0x3940_0000;
const STRB: u32 = 0x3900_0000;
const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
const CBZ: u32 = 0xb400_0000;
const RET: u32 = 0xd65f_03c0;
/// `cmp` is a subtraction into the zero register.
const CMP: u32 = 0xeb00_001f;
const CSET_EQ: u32 = 0x9a9f_17e0;
const CSET_LT: u32 = 0x9a9f_a7e0;
const CSET_LO: u32 = 0x9a9f_27e0;

/// Encodes a load or a store of `size` bytes, given the form for one byte.
fn access(opcode: u32, size: u64, register: u32, base: u32, offset: u32) -> u32 {
    opcode | size.ilog2() << 30 | (offset / size as u32) << 10 | base << 5 | register
}

fn add_immediate(opcode: u32, to: u32, amount: u32) -> u32 {
    opcode | amount << 10 | SP << 5 | to
}

fn constant(value: u32) -> Vec<u32> {
    vec![MOVZ | (value & 0xffff) << 5, MOVK_16 | (value >> 16) << 5]
}

fn arithmetic(operation: Arithmetic) -> Vec<u32> {
    let operands = ACCUMULATOR << 16 | SCRATCH << 5;
    let opcode = match operation {
        Arithmetic::Add => 0x8b00_0000,
        Arithmetic::Subtract => 0xcb00_0000,
        Arithmetic::Multiply => 0x9b00_7c00,
        Arithmetic::Divide { is_signed } => 0x9ac0_0800 | u32::from(is_signed) << 10,
        Arithmetic::And => 0x8a00_0000,
        Arithmetic::Or => 0xaa00_0000,
        Arithmetic::Xor => 0xca00_0000,
        Arithmetic::ShiftLeft => 0x9ac0_2000,
        Arithmetic::ShiftRight { is_signed: false } => 0x9ac0_2400,
        Arithmetic::ShiftRight { is_signed: true } => 0x9ac0_2800,
        Arithmetic::Equal => return vec![CMP | operands, CSET_EQ],
        Arithmetic::Less { is_signed } => return vec![CMP | operands, if is_signed { CSET_LT } else { CSET_LO }],
    };
    vec![opcode | operands]
}

pub fn encode(operation: Operation, place: &Place<'_>) -> Vec<u32> {
    let restore = |register, offset| access(LDRB, 8, register, SP, offset);
    let save = |register, offset| access(STRB, 8, register, SP, offset);
    let distance = |label, bits: u32| place.distance(0, label) >> 2 & ((1 << bits) - 1);
    match operation {
        Operation::Constant(value) => constant(value),
        Operation::CodeAddress(label) => constant(place.address_of(label)),
        Operation::FrameAddress(offset) => vec![add_immediate(ADD_IMMEDIATE, ACCUMULATOR, offset)],
        Operation::Load(size) => vec![access(LDRB, size, ACCUMULATOR, ACCUMULATOR, 0)],
        Operation::Store(size, offset) => vec![restore(SCRATCH, offset), access(STRB, size, ACCUMULATOR, SCRATCH, 0)],
        Operation::Apply(operation, offset) => [vec![restore(SCRATCH, offset)], arithmetic(operation)].concat(),
        Operation::Save(index, offset) => vec![save(index, offset)],
        Operation::Restore(index, offset) => vec![restore(index, offset)],
        Operation::Place(_) => Vec::new(),
        Operation::Jump(label) => vec![B | distance(label, 26)],
        Operation::JumpIfZero(label) => vec![CBZ | distance(label, 19) << 5 | ACCUMULATOR],
        Operation::Call(label) => vec![BL | distance(label, 26)],
        Operation::Enter(size) => vec![add_immediate(SUB_IMMEDIATE, SP, size), save(LINK, size - 8)],
        Operation::Return(size) => vec![restore(LINK, size - 8), add_immediate(ADD_IMMEDIATE, SP, size), RET],
        Operation::Instruction(word) => vec![word],
    }
}
