//! Joins overlapping snapshots of a last-branch record into one sequence.

use crate::Cause;

/// No legacy LBR is deeper.
pub const LBR_DEPTH_LIMIT: usize = 32;

/// A FROM and a TO register, as they were read.
pub type LbrEntry = (u64, u64);

/// Yields the entries that the latest snapshot added, oldest first, after [`Cause::Wrap`] if some were overwritten.
///
/// The hardware does not say when it wraps. The sign of it is that the entries which the top of the stack has not
/// passed differ from before. So a wrap goes unseen if a loop has rewritten those with the same branches.
#[derive(Default)]
pub struct Stitcher {
    entries: [LbrEntry; LBR_DEPTH_LIMIT],
    depth: usize,
    top: usize,
    /// How many of the newest entries are still to be yielded.
    fresh: usize,
    wrapped: bool,
}

impl Stitcher {
    /// Takes a snapshot: the registers in their order, of which that at `top` is the newest.
    pub fn load(&mut self, top: usize, entries: &[LbrEntry]) {
        let depth = entries.len().min(LBR_DEPTH_LIMIT);
        let Some(top) = top.checked_rem(depth) else { return };
        let advanced = (top + depth - self.top % depth) % depth;
        let mut untouched = (1..=depth - advanced).map(|step| (top + step) % depth);
        self.wrapped = untouched.any(|index| self.entries[index] != entries[index]);
        self.fresh = if self.wrapped { depth } else { advanced };
        self.entries[..depth].copy_from_slice(&entries[..depth]);
        (self.depth, self.top) = (depth, top);
    }

    /// Yields nothing of the latest snapshot.
    pub fn skip_snapshot(&mut self) {
        (self.fresh, self.wrapped) = (0, false);
    }
}

impl Iterator for Stitcher {
    type Item = Result<LbrEntry, Cause>;

    fn next(&mut self) -> Option<Self::Item> {
        if std::mem::take(&mut self.wrapped) {
            return Some(Err(Cause::Wrap));
        }
        while self.fresh > 0 {
            self.fresh -= 1;
            let entry = self.entries[(self.top + self.depth - self.fresh) % self.depth];
            if entry != (0, 0) {
                return Some(Ok(entry));
            }
        }
        None
    }
}
