//! The PowerPC code for each operation, in either word size.

use super::{Arithmetic, Operation, Place};

const SP: u32 = 1;
/// The other argument registers follow this one.
const ACCUMULATOR: u32 = 3;
const SCRATCH: u32 = 11;

const ADDI: u32 = 14 << 26;
const ORI: u32 = 24 << 26;
const ORIS: u32 = 25 << 26;
const CMPI: u32 = 11 << 26;
/// The primary opcode of the instructions that have three registers and an extended opcode.
const X_FORM: u32 = 31 << 26;
const CMP: u32 = 0;
const CMPL: u32 = 32;
const B: u32 = 18 << 26;
const BL: u32 = B | 1;
const BLR: u32 = 0x4e80_0020;
const MFLR_SCRATCH: u32 = 0x7d68_02a6;
const MTLR_SCRATCH: u32 = 0x7d68_03a6;
// Each of these skips the next instruction.
const SKIP_IF_EQUAL: u32 = 0x4182_0008;
const SKIP_IF_NOT_EQUAL: u32 = 0x4082_0008;
const SKIP_IF_LESS: u32 = 0x4180_0008;

fn d_form(opcode: u32, register: u32, base: u32, immediate: u32) -> u32 {
    opcode | register << 21 | base << 16 | immediate & 0xffff
}

fn x_form(extended: u32, first: u32, second: u32, third: u32) -> u32 {
    X_FORM | first << 21 | second << 16 | third << 11 | extended << 1
}

fn load(size: u64, register: u32, base: u32, offset: u32) -> u32 {
    // These are lbz, lhz, lwz and ld.
    d_form([34, 40, 32, 58][size.ilog2() as usize] << 26, register, base, offset)
}

fn store(size: u64, register: u32, base: u32, offset: u32) -> u32 {
    d_form([38, 44, 36, 62][size.ilog2() as usize] << 26, register, base, offset)
}

fn set(value: u32) -> u32 {
    d_form(ADDI, ACCUMULATOR, 0, value)
}

fn constant(value: u32) -> Vec<u32> {
    vec![set(0), d_form(ORIS, ACCUMULATOR, ACCUMULATOR, value >> 16), d_form(ORI, ACCUMULATOR, ACCUMULATOR, value)]
}

fn arithmetic(operation: Arithmetic, is_wide: bool) -> Vec<u32> {
    let by_width = |word, doubleword| if is_wide { doubleword } else { word };
    let numeric = |extended| vec![x_form(extended, ACCUMULATOR, SCRATCH, ACCUMULATOR)];
    // A logical instruction has its result in the second field.
    let logical = |extended| vec![x_form(extended, SCRATCH, ACCUMULATOR, ACCUMULATOR)];
    let compare = |extended, skip| vec![x_form(extended, is_wide.into(), SCRATCH, ACCUMULATOR), set(1), skip, set(0)];
    match operation {
        Arithmetic::Add => numeric(266),
        // `subf` subtracts its first operand from its second.
        Arithmetic::Subtract => vec![x_form(40, ACCUMULATOR, ACCUMULATOR, SCRATCH)],
        Arithmetic::Multiply => numeric(by_width(235, 233)),
        Arithmetic::Divide { is_signed: true } => numeric(by_width(491, 489)),
        Arithmetic::Divide { is_signed: false } => numeric(by_width(459, 457)),
        Arithmetic::And => logical(28),
        Arithmetic::Or => logical(444),
        Arithmetic::Xor => logical(316),
        Arithmetic::ShiftLeft => logical(by_width(24, 27)),
        Arithmetic::ShiftRight { is_signed: true } => logical(by_width(792, 794)),
        Arithmetic::ShiftRight { is_signed: false } => logical(by_width(536, 539)),
        Arithmetic::Equal => compare(CMP, SKIP_IF_EQUAL),
        Arithmetic::Less { is_signed } => compare(if is_signed { CMP } else { CMPL }, SKIP_IF_LESS),
    }
}

pub fn encode(operation: Operation, place: &Place<'_>) -> Vec<u32> {
    let word = place.word_size;
    let is_wide = word == 8;
    let branch = |opcode, index, label| opcode | place.distance(index, label) & 0x03ff_fffc;
    let link_slot = |size| size - word as u32;
    match operation {
        Operation::Constant(value) => constant(value),
        Operation::CodeAddress(label) => constant(place.address_of(label)),
        Operation::FrameAddress(offset) => vec![d_form(ADDI, ACCUMULATOR, SP, offset)],
        Operation::Load(size) => vec![load(size, ACCUMULATOR, ACCUMULATOR, 0)],
        Operation::Store(size, offset) => vec![load(word, SCRATCH, SP, offset), store(size, ACCUMULATOR, SCRATCH, 0)],
        Operation::Apply(operation, offset) => {
            [vec![load(word, SCRATCH, SP, offset)], arithmetic(operation, is_wide)].concat()
        }
        Operation::Save(index, offset) => vec![store(word, ACCUMULATOR + index, SP, offset)],
        Operation::Restore(index, offset) => vec![load(word, ACCUMULATOR + index, SP, offset)],
        Operation::Place(_) => Vec::new(),
        Operation::Jump(label) => vec![branch(B, 0, label)],
        Operation::JumpIfZero(label) => {
            vec![d_form(CMPI, is_wide.into(), ACCUMULATOR, 0), SKIP_IF_NOT_EQUAL, branch(B, 2, label)]
        }
        Operation::Call(label) => vec![branch(BL, 0, label)],
        Operation::Enter(size) => {
            vec![d_form(ADDI, SP, SP, size.wrapping_neg()), MFLR_SCRATCH, store(word, SCRATCH, SP, link_slot(size))]
        }
        Operation::Return(size) => {
            vec![load(word, SCRATCH, SP, link_slot(size)), MTLR_SCRATCH, d_form(ADDI, SP, SP, size), BLR]
        }
        Operation::Instruction(word) => vec![word],
    }
}
