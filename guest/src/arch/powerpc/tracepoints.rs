//! Finds the sites of tracepoints in PowerPC code that has static calls, and says what its instructions do to the registers.

use guestgraph_fetch::{Input, Operand, Operator};

use super::instruction::{self, LEN, opcode, transfer};
use crate::arch::tracking::{InstructionSet, State, Tracker, site_at};
use crate::arch::{Code, Transfer, sign_extend};
use crate::events::{Probes, Targets};
use crate::{DataModel, Memory, MemoryReader};

/// The bits of an `or` that sets no condition, other than those for its registers.
const OR: u32 = 0x7c00_0378;

/// The number of that special-purpose register.
const LINK_REGISTER: usize = 8;

pub const INSTRUCTIONS: InstructionSet = InstructionSet {
    arguments: 3..=10,
    stack_pointer: 1,
    transfer,
    is_indirect_call: |word| instruction::is_call(word) && transfer(0, word).is_none(),
    is_return: |word| word == instruction::BLR,
    execute,
};

/// Such a site calls the tracepoint's trampoline.
pub fn find(model: DataModel, memory: &dyn Memory, function: Code<'_>, targets: &Targets, probes: &mut Probes) {
    let reader = MemoryReader::new(memory, model);
    let instructions = || function.fixed_width_instructions(model);
    let mut calls = Vec::new();
    for (address, word) in instructions().filter(|_| !targets.by_trampoline.is_empty()) {
        if let Some(Transfer::Call(target) | Transfer::Jump(target)) = transfer(address, word) {
            let tracepoint = targets.by_trampoline.get(&through_stub(&reader, target).unwrap_or(target));
            calls.extend(tracepoint.map(|&tracepoint| (address, tracepoint)));
        }
    }

    let tracker = Tracker { instructions: &INSTRUCTIONS, model, function, is_running: targets.linked.is_empty() };
    let mut unreached = calls.clone();
    for (address, word) in instructions().filter(|_| !calls.is_empty()) {
        let Some(Transfer::Branch(target)) = transfer(address, word) else { continue };
        for (end, words) in [address + LEN, target].into_iter().filter_map(|start| tracker.follow_to_callback(start)) {
            unreached.retain(|&(call, _)| call != end);
            probes.sites.extend(
                calls
                    .iter()
                    .find(|&&(call, _)| call == end)
                    .map(|&(_, tracepoint)| site_at(address, tracepoint, words)),
            );
        }
    }
    probes.unreached.extend(unreached.into_iter().map(|(_, tracepoint)| tracepoint));
}

/// A 32-bit module reaches a distant function through `lis r12, HIGH; addi r12, r12, LOW`. Returns that address.
fn through_stub(reader: &MemoryReader<'_, dyn Memory + '_>, stub: u64) -> Option<u64> {
    let (high, low) = (reader.read_u32(stub)?, reader.read_u32(stub + LEN)?);
    (high >> 16 == 0x3d80 && low >> 16 == 0x398c)
        .then(|| (high << 16).wrapping_add_signed(sign_extend(low, 16) as i32).into())
}

fn execute(state: &mut State, _: u64, word: u32) {
    let [first, second, third, fourth, fifth] = [21, 16, 11, 6, 1].map(|shift| (word >> shift & 31) as usize);
    // Only additions of a constant, loads and copies are sure to leave the condition register alone.
    let equality = state.equality.clone();
    state.equality.take_if(|_| !(matches!(opcode(word), 14 | 32 | 58) || word & 0xfc00_07ff == OR));
    let outcome_in = |holder| equality.clone().filter(|&(known, _)| known == holder).map(|(_, outcome)| outcome);
    let register = |number: usize| state.registers[number].clone();
    let base = || if second == 0 { Some(Operand::Constant(0)) } else { register(second) };
    let (signed, unsigned) = (sign_extend(word, 16).cast_unsigned(), u64::from(word & 0xffff));
    let at = |offset| base().map(|base| base.plus(offset));
    let load = |offset, size| state.load(at(offset), size);
    let with = |operator, right: u64| Some(register(first)?.with(operator, right));
    let both = |left, operator, right| Some(register(left)?.with(operator, register(right)?));
    let (written, value) = match (opcode(word), word >> 1 & 0x3ff) {
        (14, _) => (first, at(signed)),
        (15, _) => (first, at(signed << 16)),
        (24, _) => (second, with(Operator::Or, unsigned)),
        (26, _) => (second, with(Operator::Xor, unsigned)),
        (28, _) => (second, with(Operator::And, unsigned)),
        (32, _) => (first, load(signed, 4)),
        (34, _) => (first, load(signed, 1)),
        (40, _) => (first, load(signed, 2)),
        (42, _) => (first, load(signed, 2).map(|value| value.sign_extended(2))),
        (58, _) if word & 3 == 0 => (first, load(signed, 8)),
        // A count of a word's leading zeros, divided by 32, says whether the word is zero.
        (31, 26) => {
            let is_zero = register(first).map(|value| value.zero_extended(4).with(Operator::Equal, 0));
            state.set(second, None);
            return state.equality = is_zero.map(|outcome| (Some(second), outcome));
        }
        (21, _) if [third, fourth, fifth] == [27, 5, 31] && outcome_in(Some(first)).is_some() => {
            (second, outcome_in(Some(first)))
        }
        // These are `cmpwi` on the first field of the condition register, and an `isel` on its bit for equality.
        (11, _) if first == 0 => {
            let is_equal =
                register(second).map(|value| value.zero_extended(4).with(Operator::Equal, u64::from(signed as u32)));
            return state.equality = is_equal.map(|outcome| (None, outcome));
        }
        (31, 79) => (first, (|| Some(outcome_in(None)?.select(base()?, register(third)?)))()),
        // `rlwinm` rotates a word, and keeps the bits from one position to another, which count from the top.
        (21, _) if fourth <= fifth => {
            let mask = u64::from(u32::MAX >> fourth & u32::MAX << (31 - fifth));
            let doubled = register(first).map(|value| value.zero_extended(4).with(Operator::Multiply, 1 << 32 | 1));
            (second, doubled.map(|value| value.with(Operator::ShiftRight, 32 - third as u64).with(Operator::And, mask)))
        }
        (31, 444) if first == third => (second, register(first)),
        (31, 444) => (second, both(first, Operator::Or, third)),
        (31, 28) => (second, both(first, Operator::And, third)),
        (31, 266) => (first, both(second, Operator::Add, third)),
        (31, 40) => (first, both(third, Operator::Subtract, second)),
        (31, 986) => (second, register(first).map(|value| value.sign_extended(4))),
        // `rldicl` does the same with a doubleword. Where it rotates, it is followed only if it drops what comes round.
        (30, _) if word >> 2 & 7 == 0 => {
            let (rotation, cleared) = (third | (fifth & 1) << 5, fourth | (word & 32) as usize);
            let shifted = with(Operator::ShiftRight, (64 - rotation as u64) % 64)
                .filter(|_| rotation == 0 || rotation + cleared >= 64);
            (second, shifted.map(|value| value.with(Operator::And, u64::MAX >> cleared)))
        }
        (58, _) if word & 3 == 2 => (first, load(signed - 2, 4).map(|value| value.sign_extended(4))),
        // These are comparisons and `mtspr`, and then the stores that leave their base as it is.
        (10 | 11, _) | (31, 0 | 32 | 467) => return,
        (36 | 38 | 44, _) => return state.store(at(signed)),
        (62, _) if word & 3 == 0 => return state.store(at(signed)),
        // These are `stwu` and `stdu`.
        (37, _) | (62, _) if opcode(word) == 37 || word & 3 == 1 => {
            let address = at(if opcode(word) == 37 { signed } else { signed - 1 });
            state.store(address.clone());
            (second, address)
        }
        (31, 339) if (second, third) == (LINK_REGISTER, 0) => (first, Some(Input::ReturnAddress.into())),
        (47, _) => return state.store(None),
        // A conditional return may end the path here.
        (19, 16) => return state.registers.fill(None),
        // `lmw` loads many registers.
        (46, _) => return state.registers[first..].fill(None),
        (primary, extended) => {
            let may_store = primary >= 32 || (primary == 31 && extended & 0x1c == 0x14);
            if may_store {
                state.store(None);
            }
            state.set(first, None);
            (second, None)
        }
    };
    state.set(written, value);
}
