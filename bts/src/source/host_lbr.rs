//! Samples of the host's last-branch record on the vCPU's thread.

use perf_event_open_sys::bindings as perf;

use super::{Context, Feed};
use crate::decode::branch_stack;
use crate::perf::{Event, attributes};
use crate::{Branch, Cause, Error, Occasion, Record, Source};

/// About one sample in each VM exit that reaches the VMM. It is prime, so that it falls in step with no loop.
const CYCLES_PER_SAMPLE: u64 = 20_011;
const SAMPLE_TYPE: u64 = perf::PERF_SAMPLE_BRANCH_STACK as u64;
/// No CPU's stack is deeper.
const DEPTH_LIMIT: usize = 64;

pub struct HostLbr {
    event: Event,
    /// What is left of the current sample, newest first.
    sample: Vec<Branch>,
    /// Where the ring ended when it was fetched from. Reading takes cycles, and so makes more samples.
    end: u64,
}

impl HostLbr {
    pub fn open(context: Context<'_>, bytes: usize) -> Result<Self, Error> {
        let mut attributes = attributes(perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CPU_CYCLES.into());
        attributes.sample_period = CYCLES_PER_SAMPLE;
        attributes.sample_type = SAMPLE_TYPE;
        attributes.branch_sample_type = perf::PERF_SAMPLE_BRANCH_ANY.into();
        // A sample that is taken in the guest would come with the host's branches all the same.
        attributes.set_exclude_guest(1);
        let event = Event::open(Source::HostLbr, attributes, context.vcpu.thread(), bytes, 0)?;
        Ok(Self { event, sample: Vec::with_capacity(DEPTH_LIMIT), end: 0 })
    }
}

impl Feed for HostLbr {
    fn set_active(&mut self, _: Context<'_>, active: bool) {
        self.event.set_enabled(active);
    }

    fn fetch(&mut self, _: Context<'_>, _: Occasion) {
        self.end = self.event.rings.head();
    }

    fn next(&mut self, context: Context<'_>) -> Option<Record> {
        if let Some(branch) = self.sample.pop() {
            return Some(Record::Branch(branch));
        }
        loop {
            match self.event.rings.next(self.end)? {
                (perf::PERF_RECORD_SAMPLE, body) => {
                    let branches = branch_stack(SAMPLE_TYPE, body).into_iter().flatten();
                    let used = branches.filter(|branch| (branch.from, branch.to) != (0, 0)).take(DEPTH_LIMIT);
                    self.sample.extend(used.map(|branch| Branch { time: context.now(), ..branch }));
                    // The branches since the sample before.
                    return Some(Cause::Wrap.into());
                }
                // It counts samples, and not their branches.
                (perf::PERF_RECORD_LOST, _) => return Some(Cause::Overflow.into()),
                _ => {}
            }
        }
    }
}
