//! Works out a tracepoint's arguments in the code of a CPU whose instructions all have 32 bits.
//!
//! A site tests its list of callbacks, and unless that is empty puts the arguments in place and makes a call. The probe goes on
//! that test's branch. Each register is tracked from there as an operand over the registers at the branch, and one that an
//! unknown instruction may touch becomes unknown, so it is never wrong.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use guestgraph_fetch::{Input, Operand, REGISTERS};

use super::{Code, Transfer};
use crate::DataModel;
use crate::events::{InnerSite, Probes, TracepointBranch, TracepointSite};

const LEN: u64 = 4;
const MAX_INSTRUCTIONS: usize = 64;
/// An operand with more nodes than this is taken to be unknown.
const MAX_OPERAND_SIZE: usize = 96;
/// A call may skip this many bytes of its callee, as one to a local entry point does.
const MAX_ENTRY_OFFSET: u64 = 8;

/// What has to be known of one such CPU.
pub struct InstructionSet {
    /// The registers that hold the arguments.
    pub arguments: RangeInclusive<usize>,
    pub stack_pointer: u8,
    pub transfer: fn(u64, u32) -> Option<Transfer>,
    pub is_indirect_call: fn(u32) -> bool,
    pub is_return: fn(u32) -> bool,
    /// Carries out any other instruction, which is at this address.
    pub execute: fn(&mut State, u64, u32),
}

/// The registers, as operands over those at a branch.
pub struct State {
    pub registers: [Option<Operand>; 32],
    /// The last test for equality, as 1 or 0, with the register that has its outcome unless the flags do.
    pub equality: Option<(Option<usize>, Operand)>,
    /// Where the code has stored something, with `None` for a place that is not known.
    stores: Vec<Option<Operand>>,
    word_size: u8,
    is_running: bool,
}

impl State {
    pub fn set(&mut self, register: usize, value: Option<Operand>) {
        self.equality.take_if(|(holder, _)| *holder == Some(register));
        let fitted = value
            .map(|value| if matches!(value, Operand::Input(_)) { value } else { value.zero_extended(self.word_size) });
        self.registers[register] = fitted.filter(|value| value.size() <= MAX_OPERAND_SIZE);
    }

    /// Returns an address that the code has worked out from its own.
    pub fn linked(&self, address: u64) -> Option<Operand> {
        Some(if self.is_running { Operand::Constant(address) } else { Operand::Linked(address) })
    }

    /// Notes a store of at most two words.
    pub fn store(&mut self, address: Option<Operand>) {
        self.stores.push(address);
    }

    /// The guest does not get to the stores, so what they would have written cannot be loaded.
    pub fn load(&self, address: Option<Operand>, size: u8) -> Option<Operand> {
        let address = address?;
        let (base, offset) = address.split_offset();
        let may_overlap = |stored: &Option<Operand>| {
            let is_near = |start: u64| {
                offset.wrapping_sub(start) < 2 * u64::from(self.word_size) || start.wrapping_sub(offset) < size.into()
            };
            stored.as_ref().map(Operand::split_offset).is_none_or(|(other, start)| other == base && is_near(start))
        };
        (!self.stores.iter().any(may_overlap)).then(|| address.load(size))
    }
}

/// One function, and how to read it.
pub struct Tracker<'a> {
    pub instructions: &'a InstructionSet,
    pub model: DataModel,
    pub function: Code<'a>,
    /// Whether the function is at the address that it runs at, as a loaded module's is.
    pub is_running: bool,
}

impl Tracker<'_> {
    fn word_at(&self, address: u64) -> Option<u32> {
        self.model
            .byte_order
            .read_u32(self.function.bytes, address.checked_sub(self.function.address)?.try_into().ok()?)
    }

    /// Returns the instructions that may run after the one at `address`, on the assumption that calls return.
    fn successors(&self, address: u64) -> [Option<u64>; 2] {
        let Some(word) = self.word_at(address).filter(|&word| !(self.instructions.is_return)(word)) else {
            return [None; 2];
        };
        match (self.instructions.transfer)(address, word) {
            Some(Transfer::Jump(target)) => [Some(target), None],
            Some(Transfer::Branch(target)) => [Some(address + LEN), Some(target)],
            Some(Transfer::Indirect) => [None; 2],
            _ => [Some(address + LEN), None],
        }
    }

    /// Returns what can be reached from `start` by `successors`.
    fn reach(start: u64, mut successors: impl FnMut(u64) -> [Option<u64>; 2]) -> BTreeSet<u64> {
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![start]);
        while let Some(address) = waiting.pop() {
            if reached.insert(address) {
                waiting.extend(successors(address).into_iter().flatten());
            }
        }
        reached
    }

    /// Runs the code from `start` to the first call or branch, and returns its address with the arguments there. Returns `None`
    /// unless the first of those is the second word of a list that was in a register.
    pub fn follow_to_callback(&self, start: u64) -> Option<(u64, Vec<Option<Operand>>)> {
        let InstructionSet { arguments, stack_pointer, transfer, is_indirect_call, is_return, execute } =
            self.instructions;
        let registers = std::array::from_fn(|number| Some(Input::Register(number as u8).into()));
        let mut state = State {
            registers,
            equality: None,
            stores: Vec::new(),
            word_size: self.model.word_size as u8,
            is_running: self.is_running,
        };
        let mut address = start;
        for _ in 0..MAX_INSTRUCTIONS {
            let word = self.word_at(address)?;
            match transfer(address, word) {
                Some(Transfer::Jump(target)) if self.word_at(target).is_some() => address = target,
                None if !is_indirect_call(word) && !is_return(word) => {
                    execute(&mut state, address, word);
                    address += LEN;
                }
                _ => break,
            }
        }
        let Some(Operand::Load(data, _)) = &state.registers[*arguments.start()] else { return None };
        let has_data = matches!(data.split_offset(), (Operand::Input(_), offset) if offset == state.word_size.into());
        // A pointer to the stack may lead to something that the stores would have finished.
        let is_unfinished = |word: &Operand| {
            !state.stores.is_empty() && *word.split_offset().0 == Input::Register(*stack_pointer).into()
        };
        let usable =
            |word: &Option<Operand>| word.clone().filter(|word| word.registers() < REGISTERS && !is_unfinished(word));
        has_data.then(|| (address, state.registers[arguments.clone()].iter().map(usable).collect()))
    }

    /// Adds the sites behind `branch` at which the compiler has inlined the tracepoint's iterator, as it may in the file that
    /// defines the tracepoint. Those call each callback through its pointer.
    pub fn find_inlined_iterator(&self, branch: TracepointBranch, probes: &mut Probes) {
        let TracepointBranch { tracepoint, iterator, when_on, when_off, .. } = branch;
        let is_indirect = |address| {
            let is_jump = |word| (self.instructions.transfer)(address, word) == Some(Transfer::Indirect);
            self.word_at(address).is_some_and(|word| (self.instructions.is_indirect_call)(word) || is_jump(word))
        };
        let calls_iterator = |&address: &u64| {
            let transfer = self.word_at(address).and_then(|word| (self.instructions.transfer)(address, word));
            matches!(transfer, Some(Transfer::Call(to) | Transfer::Jump(to)) if to.wrapping_sub(iterator) <= MAX_ENTRY_OFFSET)
        };

        // The site's code may come after a call that never returns.
        let usual_code =
            Self::reach(when_off, |address| self.successors(address).map(|next| next.filter(|&next| next != when_on)));
        let mut sites = Vec::new();
        let own_code = Self::reach(when_on, |address| {
            // The branch at the end of the iterator's loop looks the same as its test, and is never reached with no callbacks.
            let is_own = |next: &u64| !usual_code.contains(next) && !is_indirect(address);
            let mut next = self.successors(address).map(|next| next.filter(is_own));
            let is_branch = self.successors(address).iter().all(Option::is_some);
            for side in next.iter_mut().filter(|_| is_branch) {
                if let Some((_, words)) =
                    side.and_then(|start| self.follow_to_callback(start)).filter(|&(call, _)| is_indirect(call))
                {
                    sites.push(site_at(address, tracepoint, words));
                    *side = None;
                }
            }
            next
        });
        if own_code.iter().any(calls_iterator) {
            return;
        }
        if sites.is_empty() && own_code.into_iter().any(is_indirect) {
            probes.unreached.push(tracepoint);
        }
        for site in sites {
            // The compiler may have merged the ends of two sites.
            match probes.sites.iter().rfind(|known| known.site == site.site) {
                Some(known) if known.tracepoint != tracepoint => {
                    probes.unreached.extend([known.tracepoint, tracepoint])
                }
                Some(_) => {}
                None => probes.sites.push(site),
            }
        }
    }
}

pub fn site_at(address: u64, tracepoint: u64, words: Vec<Option<Operand>>) -> TracepointSite {
    TracepointSite { site: InnerSite { address, len: LEN as u8 }, tracepoint, words }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Architecture, ByteOrder};

    const START: u64 = 0x1000;
    const ITERATOR: u64 = 0x800;
    const TRACEPOINT: u64 = 7;

    /// The code starts with the static branch and a return, and the tracepoint's own code follows those.
    fn probes_in(architecture: Architecture, words: &[u32]) -> Probes {
        assert_eq!(architecture.get().data_model().byte_order, ByteOrder::Little);
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        let (when_on, when_off) = (START + 2 * LEN, START + LEN);
        let branch =
            TracepointBranch { tracepoint: TRACEPOINT, iterator: ITERATOR, when_on, when_off, is_running: false };
        let mut probes = Probes::default();
        architecture.get().find_inlined_iterator(Code { bytes: &bytes, address: START }, branch, &mut probes);
        probes
    }

    fn register(number: u8) -> Operand {
        Input::Register(number).into()
    }

    /// This has `first` between the test of the list in r29 and the loop, which passes r26 and r27.
    fn powerpc_site(first: u32) -> [u32; 14] {
        [
            0x6000_0000, // nop
            0x4e80_0020, // blr
            0x2c3d_0000, // cmpdi r29, 0
            0x4182_fff8, // beq to the blr
            first,
            0xe99d_0000, // ld r12, 0(r29)
            0xe87d_0008, // ld r3, 8(r29)
            0x7f44_d378, // mr r4, r26
            0x38bb_0010, // addi r5, r27, 16
            0x7d89_03a6, // mtctr r12
            0x4e80_0421, // bctrl
            0x2c29_0000, // cmpdi r9, 0
            0x4082_ffe4, // bne to the ld
            0x4e80_0020, // blr
        ]
    }

    #[test]
    fn inlined_iterator_is_probed_at_its_test_and_not_in_its_loop() {
        // This is `mulld r26, r26, r26`, which is not followed.
        let Probes { sites, unreached, .. } = probes_in(Architecture::PowerPc64Le, &powerpc_site(0x7f5a_d1d2));
        assert_eq!((sites.len(), sites[0].site.address, unreached.len()), (1, START + 3 * LEN, 0));
        assert_eq!(sites[0].words[1..3], [None, Some(register(27).plus(16))]);
    }

    #[test]
    fn inlined_iterator_that_cannot_be_followed_turns_its_event_off() {
        // This is `stdx r4, r5, r6`, which may overwrite the list.
        let Probes { sites, unreached, .. } = probes_in(Architecture::PowerPc64Le, &powerpc_site(0x7c85_312a));
        assert_eq!((sites.len(), unreached), (0, vec![TRACEPOINT]));
    }

    #[test]
    fn arm64_arguments_are_operands_over_the_registers_at_the_test() {
        let words = [
            0xd503_201f, // nop
            0xd65f_03c0, // ret
            0xb4ff_fff3, // cbz x19, to the ret
            0xa940_0265, // ldp x5, x0, [x19]
            0xaa14_03e1, // mov x1, x20
            0xb940_1aa2, // ldr w2, [x21, #24]
            0x1280_0003, // mov w3, #-1
            0xd63f_00a0, // blr x5
            0xd65f_03c0, // ret
        ];
        let sites = probes_in(Architecture::Arm64, &words).sites;
        let expected = [register(20), register(21).plus(24).load(4), 0xffff_ffff.into()].map(Some);
        assert_eq!((sites[0].site.address, &sites[0].words[1..4]), (START + 2 * LEN, &expected[..]));
    }
}
