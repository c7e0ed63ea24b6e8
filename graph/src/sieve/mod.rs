//! Decides, as a trace is recorded, which outermost calls it keeps and where it ends.
//!
//! A [`Sieve`] is a store, so it sees the records of all vCPUs merged by time, and can cut them at any one.
//!
//! - `judge` looks at the calls and events: which tasks count, which calls have failed, and which triggers fire.
//! - `hold` keeps back the records of each outermost call until that is decided.
//! - `output` makes segments of what is let through.

mod condition;
mod hold;
mod judge;
mod output;
mod syntax;
mod trigger;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::hold::Hold;
pub use self::hold::MAX_HELD_BYTES;
use self::judge::Judge;
pub use self::output::Counts;
use self::output::{Output, Step};
pub use self::trigger::{Action, Trigger};
use crate::trace::{Content, Segment};
use crate::walk::Stepper;
use crate::{Chunk, End, Header, Kind, Nanos, Record, Store, Summary, Symbols, TaskId, TriggerHit};

/// Further triggers for snapshots are only counted, so that one which fires all the time does not fill the disk.
pub const MAX_SNAPSHOTS: u64 = 16;

/// Which outermost calls a recording keeps. One is kept, with all that it calls, if it passes every test that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Keep {
    /// It took at least this long.
    pub min_duration: Nanos,
    /// It, or a system call inside it, failed.
    pub errors_only: bool,
    /// With [`Self::errors_only`], it failed with one of these errors, such as 2 for `ENOENT`.
    pub error_numbers: Vec<u16>,
    /// It was entered by a task that one of these globs names.
    pub comms: Vec<String>,
    /// It was entered by the guest's command, or by a task that descends from that.
    pub only_command: bool,
}

impl Keep {
    /// Returns whether no test is set.
    pub fn keeps_everything(&self) -> bool {
        !self.holds_back() && self.comms.is_empty() && !self.only_command
    }

    /// Returns whether a call can be undecided after its entry.
    pub fn holds_back(&self) -> bool {
        self.min_duration > Nanos(0) || self.errors_only
    }
}

/// What a [`Sieve`] has done so far.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// What it has let through.
    pub counts: Counts,
    /// The number of calls that were kept while still undecided, for lack of room.
    pub kept_undecided: u64,
    /// How often each trigger has fired.
    pub firings: Vec<u64>,
    /// The summary that the trace has ended with, if a trigger has ended it.
    pub summary: Option<Summary>,
}

/// Carries out the actions of triggers.
pub trait Actor: Send {
    /// Ends the run. The trace has ended already.
    fn stop(&mut self);
    /// Saves the newest part of what the sieve has let through, as a trace that ends with `summary`.
    fn snapshot(&mut self, summary: &Summary);
}

/// A store that passes on only the calls that are to be kept, and only up to a trigger that stops the run.
pub struct Sieve<S, A> {
    store: S,
    actor: A,
    symbols: Symbols,
    walk: Stepper,
    judge: Judge,
    /// This is `None` if every call is kept.
    hold: Option<Hold>,
    output: Output,
    first_call: Option<Nanos>,
    snapshots: u64,
    /// The trigger that has ended the trace, and the time at which it did.
    stop: Option<(TriggerHit, Nanos)>,
    findings: Arc<Mutex<Findings>>,
}

impl<S: Store, A: Actor> Sieve<S, A> {
    /// Makes a sieve for the trace that has this `header`. It keeps `findings` up to date.
    pub fn new(
        store: S,
        actor: A,
        header: &Header,
        keep: Keep,
        triggers: Vec<Trigger>,
        findings: Arc<Mutex<Findings>>,
    ) -> Self {
        let sieve = Self {
            store,
            actor,
            symbols: Symbols::default(),
            walk: Stepper::default(),
            hold: (!keep.keeps_everything()).then(|| Hold::new(keep.clone(), header.wakers)),
            judge: Judge::new(keep, triggers),
            output: Output::default(),
            first_call: None,
            snapshots: 0,
            stop: None,
            findings,
        };
        sieve.findings().firings = vec![0; sieve.judge.triggers().len()];
        sieve
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.take_chunks().into_iter().try_for_each(|chunk| self.store.put(chunk))
    }

    /// Returns whether the segment can be passed on as it is, which takes less room than its records do in one stream.
    fn sift(&mut self, segment: &Segment) -> io::Result<bool> {
        self.output.set_time_unit(segment.streams.first().map_or(1, |stream| stream.time_unit));
        let mut is_whole = self.hold.is_none();
        let symbols = self.symbols.clone();
        segment.for_each_record(&symbols, |record, encoding| {
            let step = Step::new(&record, encoding);
            is_whole &= !self.take(record, step)?;
            Ok(self.stop.is_none())
        })?;
        Ok(is_whole)
    }

    /// Takes one record. Returns whether the trace has been cut after it.
    fn take(&mut self, record: Record, step: Step) -> io::Result<bool> {
        let Record { time, task, .. } = record;
        if self.first_call.is_none() && matches!(record.kind, Kind::Enter { .. }) {
            self.first_call = Some(time);
        }
        let woken = self.judge.note_record(&record);
        self.walk.step(record, &mut self.judge)?;

        let fired = self.judge.take_fired();
        let fired_for = |action| fired.iter().find(|(index, _)| self.judge.triggers()[*index].action == action);
        let stop = fired_for(Action::Stop).map(|(_, hit)| hit.clone());
        let snapshot =
            fired_for(Action::Snapshot).map(|(_, hit)| hit.clone()).filter(|_| self.snapshots < MAX_SNAPSHOTS);
        let is_cut = stop.is_some() || snapshot.is_some();

        match &mut self.hold {
            None => self.output.push(step),
            Some(hold) => {
                if stop.is_some() {
                    hold.end(time, |other| other == task, &mut self.output);
                }
                let standing = self.judge.standing(task, self.walk.elapsed_in_calls(), is_cut);
                hold.take(step, standing, &mut self.output);
                woken.into_iter().for_each(|woken| hold.note_wakeup(woken, time, &mut self.output));
            }
        }

        fired.iter().for_each(|&(index, _)| self.findings().firings[index] += 1);
        if is_cut {
            self.flush()?;
        }
        if let Some(hit) = snapshot {
            self.snapshots += 1;
            let recording_began_ns = self.first_call.map(|time| time.0);
            self.actor.snapshot(&ended_by(hit, time, Summary { recording_began_ns, ..Summary::default() }));
        }
        if let Some(hit) = stop {
            self.stop = Some((hit, time));
            self.actor.stop();
        }
        Ok(is_cut)
    }

    fn finish(&mut self, mut summary: Summary) -> io::Result<()> {
        if let Some((hit, time)) = self.stop.clone() {
            summary = ended_by(hit, time, summary);
            self.findings().summary = Some(summary.clone());
        } else if let Some(hold) = &mut self.hold {
            // The calls that a kernel has died in will never be decided, and are the ones to look at.
            let has_died = matches!(summary.end, End::Panic | End::Crash);
            let is_running = |task: TaskId| summary.vcpus.iter().any(|vcpu| vcpu.task == Some(task.0));
            hold.end(Nanos(summary.end_ns), |task| has_died && is_running(task), &mut self.output);
        }
        self.flush()?;
        self.store.put(Chunk::summary(&summary))
    }
}

/// Takes out of `summary` what happened only after the trigger.
fn ended_by(hit: TriggerHit, time: Nanos, summary: Summary) -> Summary {
    let (end, trigger) = (End::Trigger, Some(hit));
    Summary { end, trigger, end_ns: time.0, after_kexec: None, exit_status: None, vcpus: Vec::new(), ..summary }
}

impl<S: Store, A: Actor> Store for Sieve<S, A> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        match chunk.content() {
            Content::Summary(summary) => self.finish(*summary)?,
            _ if self.stop.is_some() => {}
            Content::Records(body) => {
                let segment = Segment::unpack(body).ok_or_else(|| io::Error::other("a segment is malformed"))?;
                if self.sift(&segment)? {
                    self.output.discard();
                    self.store.put(chunk)?;
                } else {
                    self.flush()?;
                }
            }
            Content::Symbols | Content::Other => {
                self.symbols.add(&chunk);
                self.walk.update_symbols(&self.symbols, &mut self.judge);
                self.store.put(chunk)?;
            }
        }
        let mut findings = self.findings();
        findings.counts = self.output.counts;
        findings.kept_undecided = self.hold.as_ref().map_or(0, Hold::kept_undecided);
        Ok(())
    }
}
