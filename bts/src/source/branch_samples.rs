//! The source `host-lbr`: perf's samples of the host's branch stack, on the vCPU's thread.

use perf_event_open_sys::bindings as perf;
use rustix::thread::CpuSet;

use super::{Context, Driver};
use crate::perf::{Event, Pmu, RingSizes, branch_stack, disabled_attributes};
use crate::{Branch, Cause, Error, Occasion, Record, Source};

/// This gives about one sample in each VM exit that reaches the VMM. It is prime, so that no loop keeps step with it.
const CYCLES_PER_SAMPLE: u64 = 20_011;
const SAMPLE_TYPE: u64 = perf::PERF_SAMPLE_BRANCH_STACK as u64;
/// No CPU's branch stack has more entries.
const MAX_DEPTH: usize = 64;

pub struct BranchSamples {
    event: Event,
    /// The branches of the current sample that have not been returned yet, newest first.
    sample: Vec<Branch>,
    /// The ring's head at the last fetch. Reading stops there, because reading takes cycles and so makes more samples.
    fetched_head: u64,
}

/// On a hybrid Intel CPU an event counts on one kind of core, and the generic ones on the performance cores. On the others the
/// samples would stop with no gap to show it.
fn refuse_efficiency_cores() -> Result<(), Error> {
    let Some(efficiency_cores) = Pmu::find("cpu_atom").and_then(|pmu| pmu.read("cpus")) else { return Ok(()) };
    let allowed = rustix::thread::sched_getaffinity(None).map_err(|cause| Error::lacking(Source::HostLbr, cause))?;
    if !cpus_in(&efficiency_cores).take_while(|&cpu| cpu < CpuSet::MAX_CPU).any(|cpu| allowed.is_set(cpu)) {
        return Ok(());
    }
    let reason = "this CPU has efficiency cores, on which it would record nothing";
    Err(Error::unavailable(
        Source::HostLbr,
        reason,
        "run guestgraph under `taskset -c $(cat /sys/devices/cpu_core/cpus)`",
    ))
}

/// Reads a list such as `0-3,8`.
fn cpus_in(list: &str) -> impl Iterator<Item = usize> {
    let ranges = list.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
    ranges.filter_map(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?)).flatten()
}

impl BranchSamples {
    pub fn open(context: Context<'_>, ring_bytes: usize) -> Result<Self, Error> {
        refuse_efficiency_cores()?;
        let mut attributes = disabled_attributes(perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CPU_CYCLES.into());
        attributes.sample_period = CYCLES_PER_SAMPLE;
        attributes.sample_type = SAMPLE_TYPE;
        attributes.branch_sample_type = perf::PERF_SAMPLE_BRANCH_ANY.into();
        // Even a sample that was taken in the guest would hold the host's branches.
        attributes.set_exclude_guest(1);
        let sizes = RingSizes { data: ring_bytes, aux: None };
        let event = Event::open(Source::HostLbr, attributes, context.vcpu.thread(), sizes)?;
        Ok(Self { event, sample: Vec::with_capacity(MAX_DEPTH), fetched_head: 0 })
    }
}

impl Driver for BranchSamples {
    fn set_active(&mut self, _: Context<'_>, active: bool) {
        self.event.set_enabled(active);
    }

    fn fetch(&mut self, _: Context<'_>, _: Occasion) {
        self.fetched_head = self.event.rings.head();
    }

    fn next_record(&mut self, context: Context<'_>) -> Option<Record> {
        if let Some(branch) = self.sample.pop() {
            return Some(Record::Branch(branch));
        }
        loop {
            let record = self.event.rings.next_record(self.fetched_head)?;
            match record.kind {
                perf::PERF_RECORD_SAMPLE => {
                    if let Some(entries) = branch_stack(SAMPLE_TYPE, record.body) {
                        let used = entries.filter(|branch| branch.from != 0 || branch.to != 0).take(MAX_DEPTH);
                        self.sample.extend(used.map(|branch| Branch { time: context.now(), ..branch }));
                    }
                    // The branches between the previous sample and this one are missing.
                    return Some(Cause::Wrap.into());
                }
                // The record counts samples and not branches, so the size of the gap is unknown.
                perf::PERF_RECORD_LOST => return Some(Cause::Overflow.into()),
                _ => {}
            }
        }
    }
}
