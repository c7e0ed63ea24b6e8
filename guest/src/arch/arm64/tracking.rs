//! What the instructions that put arguments in place do to arm64's registers.

use guestgraph_fetch::{Operand, Operator};

use super::{BLR, Encoding, page_address, transfer};
use crate::arch::sign_extend;
use crate::arch::tracking::{InstructionSet, State};

/// This is the stack pointer where it holds an address, and elsewhere zero.
const SP_OR_ZERO: usize = 31;
/// This includes the forms that authenticate their target.
const RET: Encoding = Encoding { mask: 0xffff_f000, bits: 0xd65f_0000 };

pub const INSTRUCTIONS: InstructionSet = InstructionSet {
    arguments: 0..=7,
    stack_pointer: SP_OR_ZERO as u8,
    transfer,
    is_indirect_call: |word| BLR.matches(word),
    is_return: |word| RET.matches(word),
    execute,
};

fn field(word: u32, shift: u32, bits: u32) -> u32 {
    word >> shift & ((1 << bits) - 1)
}

/// The bits of a register from 0 to `last`.
fn bits_up_to(last: u32) -> u64 {
    u64::MAX >> (63 - last)
}

fn execute(state: &mut State, address: u64, word: u32) {
    let [target, first, second] = [0, 5, 16].map(|shift| field(word, shift, 5) as usize);
    if word >> 25 & 0b101 == 0b100 {
        return access_memory(state, word);
    }
    let register =
        |number: usize| if number == SP_OR_ZERO { Some(Operand::Constant(0)) } else { state.registers[number].clone() };
    let (size, operation) = (if word >> 31 == 1 { 8 } else { 4 }, field(word, 29, 2));
    let add_or_subtract = if operation & 2 == 0 { Operator::Add } else { Operator::Subtract };
    let logical = [Operator::And, Operator::Or, Operator::Xor, Operator::And][operation as usize];
    // The second operand may be shifted left. The other kinds of shift are not followed.
    let shifted = || match field(word, 10, 6) {
        _ if field(word, 21, 3) != 0 => None,
        0 => register(second),
        amount => Some(register(second)?.with(Operator::ShiftLeft, u64::from(amount))),
    };
    let (rotation, last) = (field(word, 16, 6), field(word, 10, 6));
    let value = match field(word, 23, 6) {
        _ if let Some(page) = page_address(address, word) => state.linked(page),
        // This adds or subtracts a constant. Unless it sets the flags, it may write the stack pointer.
        0b10_0010 if target != SP_OR_ZERO || operation & 1 == 0 => {
            let amount = u64::from(field(word, 10, 12) << (12 * field(word, 22, 1)));
            let sum =
                state.registers[first].clone().map(|value| value.with(add_or_subtract, amount).zero_extended(size));
            return state.set(target, sum);
        }
        // This is a logical operation with one run of ones that fills the register's width.
        0b10_0100 if (field(word, 22, 1) == 1) == (size == 8) && last < 8 * u32::from(size) => {
            let ones = bits_up_to(last);
            let mask =
                if size == 8 { ones.rotate_right(rotation) } else { (ones as u32).rotate_right(rotation).into() };
            register(first).map(|value| value.with(logical, mask))
        }
        // These are `movn`, `movz` and `movk`.
        0b10_0101 => {
            let shift = 16 * field(word, 21, 2);
            let part = u64::from(field(word, 5, 16)) << shift;
            let kept =
                || register(target).map(|old| old.with(Operator::And, !(0xffff << shift)).with(Operator::Or, part));
            [Some((!part).into()), None, Some(part.into()), kept()][operation as usize].take()
        }
        // These are `sbfm` and `ubfm`, where they take a field out of a register.
        0b10_0110 if operation & 1 == 0 && rotation <= last => {
            let shift_right = if operation == 0 { Operator::ShiftRightSigned } else { Operator::ShiftRight };
            let at_top = register(first).map(|value| value.with(Operator::ShiftLeft, u64::from(63 - last)));
            at_top.map(|value| value.with(shift_right, u64::from(63 - last + rotation)))
        }
        // This is `mov`, and then any other operation on two registers.
        0b01_0100 if first == SP_OR_ZERO && logical == Operator::Or => shifted(),
        0b01_0100 => register(first).zip(shifted()).map(|(left, right)| left.with(logical, right)),
        0b01_0110 => register(first).zip(shifted()).map(|(left, right)| left.with(add_or_subtract, right)),
        _ => None,
    };
    // A hint or a comparison has that number for its target.
    if target != SP_OR_ZERO {
        state.set(target, value.map(|value| value.zero_extended(size)));
    }
}

fn access_memory(state: &mut State, word: u32) {
    let [target, base, second] = [0, 5, 10].map(|shift| field(word, shift, 5) as usize);
    let (scale, operation) = (word >> 30, field(word, 22, 2));
    let at = |offset: i64| state.registers[base].clone().map(|base| base.plus(offset.cast_unsigned()));
    let (address, is_load, loaded) = if word & 0x3f00_0000 == 0x3900_0000 || word & 0x3f20_0c00 == 0x3800_0000 {
        // This is one register at a fixed offset, which is scaled unless it is signed.
        let address =
            at(if word >> 24 & 1 == 1 { (field(word, 10, 12) << scale).into() } else { sign_extend(word >> 12, 9) });
        let value = state.load(address.clone(), 1 << scale).map(|value| match operation {
            2 => value.sign_extended(1 << scale),
            3 => value.sign_extended(1 << scale).zero_extended(4),
            _ => value,
        });
        (address, operation != 0, vec![(target, value)])
    } else if word & 0x7f80_0000 == 0x2900_0000 {
        // This is a pair of registers at a fixed offset.
        let size = 4 << (word >> 31);
        let [low, high] = [0, 1].map(|index| at((sign_extend(word >> 15, 7) + index) * i64::from(size)));
        (low.clone(), operation == 1, vec![(target, state.load(low, size)), (second, state.load(high, size))])
    } else {
        state.store(None);
        (None, true, [target, base, second, field(word, 16, 5) as usize].map(|register| (register, None)).into())
    };
    if !is_load {
        return state.store(address);
    }
    for (register, value) in loaded.into_iter().filter(|&(register, _)| register != SP_OR_ZERO || address.is_none()) {
        state.set(register, value);
    }
}
