//! Intel PT on the vCPU's thread, which goes on tracing while that is in the guest.

use super::{Context, Feed};
use crate::decode::{Flow, PtClock};
use crate::perf::{AuxEvent, Pmu, attributes};
use crate::{Branch, Cause, Error, Occasion, Record, Source, arch};
use guestgraph_graph::Nanos;

// The bits of `config` are those of the MSR RTIT_CTL. Branch tracing is on unless bit 0 is set.
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
/// With compressed returns, a decoder that has lost its place cannot find it again until the call stack has emptied.
const NO_RETURN_COMPRESSION: u64 = 1 << 11;
const MTC_PERIOD_SHIFT: u32 = 14;
/// A timing packet every 8 ticks of the crystal, which is about a third of a microsecond.
const BEST_MTC_PERIOD: u8 = 3;

pub struct Pt {
    event: AuxEvent,
    flow: Flow,
    /// How much of the event's current chunk has been decoded.
    done: usize,
    /// The time-stamp counter and the time, when the source was opened and when it was last fetched from.
    opened: (u64, Nanos),
    fetched: (u64, Nanos),
}

fn clock(pmu: &Pmu) -> Option<PtClock> {
    let periods = u16::from_str_radix(&pmu.read("caps/mtc_periods")?, 16).ok()?;
    let ratio = pmu.read("tsc_art_ratio")?;
    let (tsc_ticks, crystal_ticks) = ratio.split_once(':')?;
    Some(PtClock {
        period: (BEST_MTC_PERIOD..16).find(|period| periods >> period & 1 != 0)?,
        tsc_ticks: tsc_ticks.parse().ok()?,
        crystal_ticks: crystal_ticks.parse().ok().filter(|&ticks| ticks > 0)?,
    })
}

impl Pt {
    pub fn open(context: Context<'_>, bytes: usize) -> Result<Self, Error> {
        let pmu = Pmu::find("intel_pt").ok_or_else(|| Error::lacking(Source::Pt, "the host has no intel_pt PMU"))?;
        let clock = clock(&pmu);
        let timing = clock.map_or(0, |clock| MTC | u64::from(clock.period) << MTC_PERIOD_SHIFT);
        let mut attributes = attributes(pmu.number, TSC | NO_RETURN_COMPRESSION | timing);
        attributes.set_exclude_user(1);
        let event = AuxEvent::open(Source::Pt, attributes, context.vcpu.thread(), bytes)?;
        let now = (arch::tsc(), context.now());
        Ok(Self { event, flow: Flow::new(clock), done: 0, opened: now, fetched: now })
    }

    fn time(&self, tsc: Option<u64>) -> Nanos {
        // A packet holds the counter's low 56 bits.
        let since_opened = |tsc: u64| u128::from(tsc.wrapping_sub(self.opened.0) << 8 >> 8);
        let (ticks, span) = (since_opened(self.fetched.0).max(1), self.fetched.1.since(self.opened.1));
        let passed = tsc.map_or(ticks, since_opened).min(ticks);
        Nanos(self.opened.1.0 + (passed * u128::from(span.0) / ticks) as u64)
    }
}

impl Feed for Pt {
    fn set_active(&mut self, context: Context<'_>, active: bool) {
        context.vcpu.while_stopped(&mut || self.event.set_enabled(active));
        self.flow.forget_place();
    }

    fn fetch(&mut self, context: Context<'_>, _: Occasion) {
        // The hardware holds packets back until it is stopped, and the guest must not run meanwhile.
        context.vcpu.while_stopped(&mut || {
            self.event.set_enabled(false);
            self.event.fetch(true);
            self.event.set_enabled(true);
        });
        self.fetched = (arch::tsc(), context.now());
    }

    fn next(&mut self, context: Context<'_>) -> Option<Record> {
        loop {
            let (chunk, lost_after) = self.event.chunks.first()?;
            let mut rest = &chunk[self.done..];
            let record = self.flow.next(&mut rest, context.vcpu);
            self.done = chunk.len() - rest.len();
            match record {
                Some(Record::Branch(branch)) => {
                    return Some(Record::Branch(Branch { time: self.time(self.flow.tsc()), ..branch }));
                }
                Some(gap) => return Some(gap),
                None => self.done = 0,
            }
            self.event.chunks.drop_first();
            if lost_after {
                self.flow.forget_place();
                return Some(Cause::Overflow.into());
            }
        }
    }

    fn expect_at(&mut self, address: u64) {
        self.flow.expect_at(address);
    }
}
