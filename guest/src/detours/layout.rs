//! Chooses which instructions of one function to move, so that each way into them has room for a springboard.
//!
//! Moving an instruction frees its bytes. A moved instruction needs a springboard only if one that stays leads to it. So where
//! a return is hemmed in by jump targets, it helps to move the jumps too. A call comes back to its own place whether it is moved or
//! not, so a lone return after a call has to stay. It is copied as well, for the paths that go round the call.

use std::ops::Range;

use super::{Landmarks, MovedInstruction, Springboard};
use crate::arch::{Flow, Instruction};

const JUMP_LEN: u64 = 5;
const SHORT_JUMP_LEN: u64 = 2;
/// Bytes past this alignment are the next function's own padding, which the kernel patches.
const FUNCTION_ALIGNMENT: u64 = 16;

/// An instruction that has to be moved, by its index.
#[derive(Clone, Copy, PartialEq)]
pub enum Probe {
    Entry(usize),
    Return(usize),
}

impl Probe {
    fn index(self) -> usize {
        let (Self::Entry(index) | Self::Return(index)) = self;
        index
    }
}

/// Which instructions around a probe are moved with it.
#[derive(Clone, Copy)]
struct Reach {
    bytes_before: u64,
    bytes_after: u64,
    /// Whether the jumps into those bytes are moved too.
    with_jumps: bool,
    /// Whether calls and exit sites are. A moved call upsets the CPU's prediction of returns, so it is a late resort.
    with_calls: bool,
}

const fn reach(bytes_before: u64, bytes_after: u64, with_jumps: bool, with_calls: bool) -> Reach {
    Reach { bytes_before, bytes_after, with_jumps, with_calls }
}

/// These are tried in order, so that as little as possible is moved.
const ENTRY_REACHES: &[Reach] =
    &[reach(0, 5, false, false), reach(0, 5, false, true), reach(0, 16, true, false), reach(0, 128, true, true)];
const RETURN_REACHES: &[Reach] = &[
    reach(0, 1, false, false),
    reach(4, 1, false, false),
    reach(8, 8, true, false),
    reach(32, 32, true, false),
    reach(128, 128, true, true),
];

/// What the search knows of an instruction besides what the disassembler has said.
#[derive(Clone, Copy, Default)]
struct Facts {
    can_move: bool,
    /// Whether its bytes have to stay as they are, even if they are padding.
    is_fixed: bool,
    is_exit_site: bool,
    /// Whether it is a return that stays in place although it has a copy.
    is_duplicated: bool,
    /// Whether it is padding that nothing runs.
    is_dead: bool,
    /// Whether anything but the function's own direct jumps and the instruction before it can lead to it.
    is_entered_from_elsewhere: bool,
    /// The instruction of the same function that it jumps to.
    target: Option<usize>,
}

impl Facts {
    fn of(instruction: &Instruction, landmarks: &Landmarks<'_>) -> Self {
        let is_exit_site = !instruction.flow.falls_through() && landmarks.is_exit_site(instruction.address);
        let is_patched = !is_exit_site && instruction.flow.target().is_some_and(landmarks.is_patched_target);
        Self { can_move: instruction.can_move && !is_patched, is_exit_site, ..Self::default() }
    }
}

/// One function, and what has been chosen to move so far.
pub struct Body<'a> {
    instructions: &'a [Instruction],
    facts: Vec<Facts>,
    probes: Vec<Probe>,
    is_moved: Vec<bool>,
    springboards: Vec<Springboard>,
}

impl<'a> Body<'a> {
    pub fn new(instructions: &'a [Instruction], landmarks: &Landmarks<'_>) -> Self {
        let mut body = Self {
            instructions,
            facts: instructions.iter().map(|instruction| Facts::of(instruction, landmarks)).collect(),
            probes: Vec::new(),
            is_moved: vec![false; instructions.len()],
            springboards: Vec::new(),
        };
        let (Some(first), Some(last)) = (instructions.first(), instructions.last()) else { return body };
        let extent = first.address..last.end();
        for (index, instruction) in instructions.iter().enumerate() {
            if let Flow::Jump(target) | Flow::Branch(target) = instruction.flow {
                body.facts[index].target = body.target_at(target);
            }
        }
        for &target in landmarks.targets_in(&extent) {
            if let Some(index) = body.target_at(target) {
                body.facts[index].is_entered_from_elsewhere = true;
            }
        }
        landmarks.fixed_in(&extent).for_each(|range| body.fix(range));
        body.find_dead_padding();
        body
    }

    /// Returns the instruction that starts at `address`. One that is jumped into the middle of has to stay where it is.
    fn target_at(&mut self, address: u64) -> Option<usize> {
        let index = self.instructions.partition_point(|instruction| instruction.end() <= address);
        let start = self.instructions.get(index)?.address;
        if start < address {
            self.facts[index].can_move = false;
            self.facts.get_mut(index + 1)?.is_entered_from_elsewhere = true;
        }
        (start == address).then_some(index)
    }

    fn find_dead_padding(&mut self) {
        let mut is_target = vec![false; self.facts.len()];
        self.facts.iter().filter_map(|facts| facts.target).for_each(|target| is_target[target] = true);
        // This is the end of the latest instruction that runs, unless that goes on to the next.
        let mut dead_from: Option<u64> = None;
        for ((instruction, facts), is_target) in self.instructions.iter().zip(&mut self.facts).zip(is_target) {
            match dead_from {
                Some(start) if instruction.is_padding && !is_target && !facts.is_entered_from_elsewhere => {
                    facts.is_dead = !facts.is_fixed && instruction.end() <= start.next_multiple_of(FUNCTION_ALIGNMENT);
                    facts.can_move = false;
                }
                _ => dead_from = (!instruction.flow.falls_through()).then_some(instruction.end()),
            }
        }
    }

    /// Keeps the instructions that overlap `range` where they are.
    pub fn fix(&mut self, range: &Range<u64>) {
        let first = self.instructions.partition_point(|instruction| instruction.end() <= range.start);
        let end = self.instructions.partition_point(|instruction| instruction.address < range.end);
        for facts in &mut self.facts[first..end.max(first)] {
            facts.can_move = false;
            facts.is_fixed = true;
        }
        // The kernel may patch in code that goes on, where the image has a jump.
        if let Some(next) = self.facts.get_mut(end) {
            next.is_entered_from_elsewhere = true;
        }
    }

    pub fn can_move(&self, index: usize) -> bool {
        self.facts[index].can_move
    }

    pub fn is_moved(&self, index: usize) -> bool {
        self.is_moved[index]
    }

    /// Moves what `probe` needs. Returns `false`, and changes nothing, if no way is found.
    pub fn add(&mut self, probe: Probe) -> bool {
        let reaches = match probe {
            Probe::Entry(index) if self.facts[index].is_entered_from_elsewhere => return false,
            Probe::Entry(_) => ENTRY_REACHES,
            Probe::Return(_) => RETURN_REACHES,
        };
        self.probes.push(probe);
        for &reach in reaches {
            let mut is_moved = self.is_moved.clone();
            self.mark(&mut is_moved, probe.index(), reach);
            if let Some(springboards) = self.settle(&mut is_moved).filter(|_| is_moved[probe.index()]) {
                (self.is_moved, self.springboards) = (is_moved, springboards);
                return true;
            }
        }
        self.probes.pop();
        false
    }

    /// For a return that has no room for a springboard, moves as many of the jumps to it as can be moved, so that they reach a
    /// copy of it.
    pub fn duplicate_return(&mut self, index: usize) {
        self.facts[index].is_duplicated = true;
        let attempt = |&reach: &Reach| {
            let mut is_moved = self.is_moved.clone();
            self.mark(&mut is_moved, index, reach);
            let springboards = self.settle(&mut is_moved).filter(|_| is_moved[index])?;
            let jumps =
                self.facts.iter().zip(&is_moved).filter(|&(facts, &moved)| moved && facts.target == Some(index));
            Some((jumps.count(), is_moved, springboards))
        };
        // Of attempts that are equally good the last is taken, and that should be the one that moves least.
        match RETURN_REACHES.iter().rev().filter_map(attempt).max_by_key(|&(jumps, ..)| jumps) {
            Some((1.., is_moved, springboards)) => (self.is_moved, self.springboards) = (is_moved, springboards),
            _ => self.facts[index].is_duplicated = false,
        }
    }

    /// Marks the instructions within `reach` of the one with this index.
    fn mark(&self, is_moved: &mut [bool], index: usize, reach: Reach) {
        let address = self.instructions[index].address;
        let first =
            self.instructions.partition_point(|other| other.end() <= address.saturating_sub(reach.bytes_before));
        let end = self.instructions.partition_point(|other| other.address < address + reach.bytes_after);
        for (other, is_moved) in (first..end).zip(&mut is_moved[first..]) {
            let Facts { can_move, is_exit_site, .. } = self.facts[other];
            let is_late_resort = is_exit_site || matches!(self.instructions[other].flow, Flow::Call(_));
            *is_moved |= can_move && (reach.with_calls || !is_late_resort);
        }
        if reach.with_jumps {
            for (jump, facts) in self.facts.iter().enumerate() {
                if facts.can_move && facts.target.is_some_and(|target| (first..end).contains(&target)) {
                    let bytes_before = JUMP_LEN.saturating_sub(self.instructions[jump].len.into());
                    self.mark(is_moved, jump, self::reach(bytes_before, 1, false, false));
                }
            }
        }
    }

    /// Leaves instructions in place until each of the rest has the springboard that it needs. Fails if that takes a probe's.
    fn settle(&self, is_moved: &mut [bool]) -> Option<Vec<Springboard>> {
        loop {
            match self.place_springboards(is_moved, &self.find_ways_in(is_moved)?) {
                Ok(springboards) => return Some(springboards),
                Err(index) if self.probes.iter().any(|probe| probe.index() == index) => return None,
                Err(index) => is_moved[index] = false,
            }
        }
    }

    /// Says of each instruction whether the function's own text can lead to it. Fails if a loop would pass the entry's site.
    fn find_ways_in(&self, is_moved: &[bool]) -> Option<Vec<bool>> {
        let mut is_way_in = Vec::from_iter(self.facts.iter().map(|facts| facts.is_entered_from_elsewhere));
        is_way_in[0] = true;
        for (index, (instruction, facts)) in self.instructions.iter().zip(&self.facts).enumerate() {
            let stays = !is_moved[index] && !facts.is_dead;
            // A moved call still returns to where it was.
            let leads_on =
                if stays { instruction.flow.falls_through() } else { matches!(instruction.flow, Flow::Call(_)) };
            if let Some(next) = is_way_in.get_mut(index + 1) {
                *next |= leads_on;
            }
            if let Some(target) = facts.target.filter(|_| stays) {
                if self.probes.contains(&Probe::Entry(target)) {
                    return None;
                }
                is_way_in[target] = true;
            }
        }
        Some(is_way_in)
    }

    /// An error has the index of an instruction whose springboard has no room.
    fn place_springboards(&self, is_moved: &[bool], is_way_in: &[bool]) -> Result<Vec<Springboard>, usize> {
        // Each stretch of free bytes, with the instruction at its start if that needs a springboard.
        let mut stretches: Vec<(Range<u64>, Option<usize>)> = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            let needs_springboard = is_moved[index] && is_way_in[index];
            match stretches.last_mut() {
                _ if self.facts[index].is_duplicated || (!is_moved[index] && !self.facts[index].is_dead) => {}
                Some((free, _)) if free.end == instruction.address && !needs_springboard => {
                    free.end = instruction.end()
                }
                _ => stretches.push((instruction.address..instruction.end(), needs_springboard.then_some(index))),
            }
        }

        let mut springboards = Vec::new();
        let mut short = Vec::new();
        for (free, index) in &mut stretches {
            let Some(index) = *index else { continue };
            match free.end - free.start {
                JUMP_LEN.. => springboards.push(Springboard { address: free.start, island: None }),
                SHORT_JUMP_LEN.. => short.push(index),
                _ => return Err(index),
            }
            free.start = free.end.min(free.start + JUMP_LEN);
        }
        for index in short {
            let address = self.instructions[index].address;
            let is_in_reach =
                |island: u64| i8::try_from(island.wrapping_sub(address + SHORT_JUMP_LEN).cast_signed()).is_ok();
            let mut spare = stretches.iter_mut().map(|(free, _)| free);
            let free = spare.find(|free| free.end - free.start >= JUMP_LEN && is_in_reach(free.start)).ok_or(index)?;
            springboards.push(Springboard { address, island: Some(free.start) });
            free.start += JUMP_LEN;
        }
        Ok(springboards)
    }

    pub fn finish(self) -> (Vec<MovedInstruction>, Vec<Springboard>) {
        let describe = |index: usize| {
            let Instruction { address, len, opcode, flow, .. } = self.instructions[index];
            MovedInstruction { address, len, opcode, is_exit: flow == Flow::Return || self.facts[index].is_exit_site }
        };
        ((0..self.is_moved.len()).filter(|&index| self.is_moved[index]).map(describe).collect(), self.springboards)
    }
}
