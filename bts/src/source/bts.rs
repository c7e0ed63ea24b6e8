//! Intel's Branch Trace Store on the vCPU's thread. VM entry turns it off, so it sees only the host's side.

use guestgraph_graph::Nanos;

use super::{Context, Feed};
use crate::perf::{AuxEvent, Pmu, attributes};
use crate::{Branch, Cause, Error, Occasion, Record, Source};

/// From, to, and flags.
const RECORD: usize = 24;

pub struct Bts {
    event: AuxEvent,
    /// How much of the event's current chunk has been given out.
    done: usize,
    fetched: Nanos,
    /// Reading a record takes branches, so the hardware stays off until the last one has been read.
    reading: bool,
}

impl Bts {
    pub fn open(context: Context<'_>, bytes: usize) -> Result<Self, Error> {
        let reason = "the host has no intel_bts PMU, which takes an Intel CPU and a host without page-table isolation";
        let pmu = Pmu::find("intel_bts").ok_or_else(|| Error::lacking(Source::Bts, reason))?;
        let event = AuxEvent::open(Source::Bts, attributes(pmu.number, 0), context.vcpu.thread(), bytes)?;
        Ok(Self { event, done: 0, fetched: Nanos(0), reading: false })
    }
}

impl Feed for Bts {
    fn set_active(&mut self, _: Context<'_>, active: bool) {
        self.event.set_enabled(active);
    }

    fn fetch(&mut self, context: Context<'_>, _: Occasion) {
        self.event.set_enabled(false);
        self.event.fetch(false);
        (self.fetched, self.reading) = (context.now(), true);
    }

    fn next(&mut self, _: Context<'_>) -> Option<Record> {
        while let Some((chunk, lost_after)) = self.event.chunks.first() {
            let Some(record) = chunk[self.done..].first_chunk::<RECORD>() else {
                self.done = 0;
                self.event.chunks.drop_first();
                if lost_after {
                    return Some(Cause::Overflow.into());
                }
                continue;
            };
            self.done += RECORD;
            let word = |index: usize| u64::from_le_bytes(record.as_chunks().0[index]);
            // Zeros pad the end of a page.
            if (word(0), word(1)) != (0, 0) {
                return Some(Record::Branch(Branch::new(word(0), word(1), self.fetched)));
            }
        }
        if std::mem::take(&mut self.reading) {
            self.event.set_enabled(true);
        }
        None
    }
}
