//! Sets of calls, and counts for calls, by [`Call::index`]. They take room only for the parts of a trace that they have any in.

use std::io;

use rustc_hash::FxHashMap;

use crate::{Call, Visitor};

/// The indices of one block differ only in this many bits.
const BLOCK_BITS: u32 = u16::BITS;

const WORDS_PER_BLOCK: usize = (1 << BLOCK_BITS) / u64::BITS as usize;

#[inline(always)]
fn split(index: u64) -> (usize, u16) {
    ((index >> BLOCK_BITS) as usize, index as u16)
}

fn grow_to<T: Default>(blocks: &mut Vec<T>, block: usize) -> &mut T {
    blocks.resize_with(blocks.len().max(block + 1), T::default);
    &mut blocks[block]
}

/// A bitmap.
#[derive(Default)]
pub struct CallSet(Vec<Option<Box<[u64; WORDS_PER_BLOCK]>>>);

impl CallSet {
    pub fn insert(&mut self, index: u64) {
        let (block, offset) = split(index);
        let words = grow_to(&mut self.0, block).get_or_insert_with(|| Box::new([0; WORDS_PER_BLOCK]));
        words[usize::from(offset / 64)] |= 1 << (offset % 64);
    }

    pub fn contains(&self, index: u64) -> bool {
        let (block, offset) = split(index);
        matches!(self.0.get(block), Some(Some(words)) if words[usize::from(offset / 64)] & (1 << (offset % 64)) != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Collects the calls that a walk shows.
impl Visitor for CallSet {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.insert(call.index);
        Ok(())
    }
}

/// A count of 1 takes one bit, and a greater one four bytes more, unless it is huge.
#[derive(Default)]
pub struct CallCounts {
    counted: CallSet,
    /// For each block, the offsets and the counts.
    small: Vec<Vec<(u16, u16)>>,
    large: FxHashMap<u64, u64>,
}

impl CallCounts {
    /// Gives a call its one count, which is not 0. [`Self::sort`] must follow the last of these.
    pub fn insert(&mut self, index: u64, count: u64) {
        self.counted.insert(index);
        let (block, offset) = split(index);
        match u16::try_from(count) {
            Ok(1) => {}
            Ok(count) => grow_to(&mut self.small, block).push((offset, count)),
            Err(_) => _ = self.large.insert(index, count),
        }
    }

    pub fn sort(&mut self) {
        self.small.iter_mut().for_each(|counts| counts.sort_unstable());
    }

    /// Returns 0 for a call that has been given none.
    pub fn get(&self, index: u64) -> u64 {
        if !self.counted.contains(index) {
            return 0;
        }
        let (block, offset) = split(index);
        let small = self.small.get(block).map_or(&[][..], Vec::as_slice);
        match small.binary_search_by_key(&offset, |&(offset, _)| offset) {
            Ok(position) => small[position].1.into(),
            Err(_) => self.large.get(&index).copied().unwrap_or(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_of_every_size_come_back_whatever_their_order() {
        let given = [(1 << 33, 65_536), (70_000, 2), (69_000, 65_535), (3, 1), (65_535, 7)];
        let mut counts = CallCounts::default();
        given.iter().for_each(|&(index, count)| counts.insert(index, count));
        counts.sort();
        assert_eq!(given.map(|(index, _)| (index, counts.get(index))), given);
        assert_eq!([0, 4, 65_536 + 3, 1 << 40].map(|index| counts.get(index)), [0; 4]);
    }
}
