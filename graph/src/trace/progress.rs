//! Counters that say how far the reading of a trace has got.

use std::sync::atomic::{AtomicU64, Ordering};

/// Counters that any thread can read while a view is at work. Some views make several passes over their trace.
#[derive(Debug, Default)]
pub struct ReadProgress {
    bytes: AtomicU64,
    bytes_before_pass: AtomicU64,
}

impl ReadProgress {
    /// Returns how many bytes of the file have been read in all passes together.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Returns how many have been read in the latest pass.
    pub fn bytes_in_pass(&self) -> u64 {
        self.bytes().saturating_sub(self.bytes_before_pass.load(Ordering::Relaxed))
    }

    pub(crate) fn begin_pass(&self) {
        self.bytes_before_pass.store(self.bytes(), Ordering::Relaxed);
    }

    pub(super) fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }
}
