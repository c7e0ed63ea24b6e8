use std::time::Duration;

use crate::buffer::Store;
use crate::{Buffer, Counts, Record, Source, Tracers};

/// One tracer on one vCPU. Dropping it releases it, and with the last handle goes the source.
///
/// Any thread may use it, and it can still be read once the machine has stopped.
pub struct Handle {
    pub(crate) tracers: Tracers,
    pub(crate) id: u64,
    pub(crate) source: Source,
}

impl Handle {
    fn store<T>(&self, with: impl FnOnce(&mut Store) -> T) -> T {
        with(&mut self.tracers.lock().seat(self.id).store)
    }

    /// Where its records come from.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Stops recording. What the hardware still holds is put in the buffer first.
    pub fn pause(&self) {
        self.tracers.set_paused(self.id, true);
    }

    /// Records again, after a gap.
    pub fn resume(&self) {
        self.tracers.set_paused(self.id, false);
    }

    /// Whether it is paused.
    pub fn is_paused(&self) -> bool {
        self.tracers.lock().seat(self.id).paused
    }

    /// Takes out, oldest first, as many records as are in the buffer now. Recording goes on meanwhile.
    pub fn read(&self) -> impl Iterator<Item = Record> {
        std::iter::from_fn(|| self.store(Store::pop)).take(self.store(|store| store.len()))
    }

    /// Waits for the buffer to reach its threshold, and says whether it has.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.tracers.await_threshold(self.id, timeout)
    }

    /// Empties the buffer, and zeroes the counts.
    pub fn reset(&self) {
        self.store(Store::reset);
    }

    /// What it has recorded and lost.
    pub fn counts(&self) -> Counts {
        self.store(|store| store.counts)
    }

    /// Detaches, and gives back the buffer with what was unread.
    pub fn release(self) -> Buffer {
        self.tracers.release(self.id).expect("a handle is released once")
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.tracers.release(self.id);
    }
}
