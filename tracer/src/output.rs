//! The trace as it is being written.

use std::io;
use std::time::Instant;

use guestgraph_graph::branch::Seen;
pub use guestgraph_graph::sieve::Counts;
use guestgraph_graph::{Kind, Nanos, Record, Summary, TaskId, Writer};

/// Writes records, counts them, and gives each the cost that tracing has had since the one before.
pub struct Output {
    writer: Writer,
    epoch: Instant,
    /// For each vCPU, the nanoseconds that tracing has cost it since its last timed record.
    pending_costs: Vec<u64>,
    counts: Counts,
}

impl Output {
    /// Starts the output of a guest with this many vCPUs. The trace's times count from now.
    pub fn new(writer: Writer, cpu_count: u16) -> Self {
        Self { writer, epoch: Instant::now(), pending_costs: vec![0; cpu_count.into()], counts: Counts::default() }
    }

    /// Returns the instant that the trace's times count from.
    pub fn epoch(&self) -> Instant {
        self.epoch
    }

    /// Returns the present time in the trace.
    pub fn now(&self) -> Nanos {
        self.epoch.elapsed().into()
    }

    /// Returns what has been written so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Gives access to the writer, for flushing it.
    #[inline(always)]
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Ends the trace, and waits until all of it is stored.
    pub fn finish(self, summary: &Summary) -> io::Result<()> {
        self.writer.finish(summary)
    }

    /// Returns an output for each vCPU. Those must be given to [`Self::join`] before this one is used again.
    pub(crate) fn fork(&mut self) -> Vec<Self> {
        let (epoch, costs) = (self.epoch, &self.pending_costs);
        let lane = |writer| Self { writer, epoch, pending_costs: costs.clone(), counts: Counts::default() };
        self.writer.fork(costs.len()).into_iter().map(lane).collect()
    }

    pub(crate) fn join(&mut self, lanes: Vec<Self>) {
        for (cpu, lane) in lanes.iter().enumerate() {
            self.pending_costs[cpu] = lane.pending_costs[cpu];
            self.counts.add(lane.counts);
        }
        self.writer.join(lanes.into_iter().map(|lane| lane.writer).collect());
    }

    #[inline(always)]
    pub(crate) fn charge(&mut self, cpu: u16, nanoseconds: u64) {
        self.pending_costs[usize::from(cpu)] += nanoseconds;
    }

    #[inline(always)]
    pub(crate) fn take_cost(&mut self, cpu: u16) -> u64 {
        std::mem::take(&mut self.pending_costs[usize::from(cpu)])
    }

    /// Forgets what tracing has cost so far, which lies in no call that will be recorded.
    pub(crate) fn forget_costs(&mut self) {
        self.pending_costs.fill(0);
    }

    /// Counts calls that were written straight to the writer.
    #[inline(always)]
    pub(crate) fn count_calls(&mut self, calls: u64) {
        self.counts.calls += calls;
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, mut record: Record) {
        match record.kind {
            Kind::Enter { .. } => self.counts.calls += 1,
            Kind::Occurrence(..) => self.counts.events += 1,
            Kind::Gap(_) => self.counts.gaps += 1,
            Kind::Lost => self.counts.lost += 1,
            Kind::Overrun => self.counts.overruns += 1,
            Kind::Branch(_, Seen::Branch { .. }) => self.counts.branches += 1,
            Kind::Branch(_, Seen::Gap(_)) => self.counts.branch_gaps += 1,
            _ => {}
        }
        if record.kind.is_timed() {
            record.cost = Nanos(self.take_cost(record.cpu));
        }
        self.writer.push(record);
    }

    /// Writes a record that belongs to no task, at the present time.
    pub(crate) fn push_now(&mut self, cpu: u16, kind: Kind) {
        self.push(Record::new(self.now(), cpu, TaskId(0), kind));
    }

    /// Notes in the trace that the guest's command has this pid.
    pub fn note_command(&mut self, pid: u32) {
        self.push_now(0, Kind::NewTask(pid));
    }

    /// Notes in the trace that what is recorded changes here.
    pub(crate) fn note_change(&mut self, description: &str) {
        tracing::debug!("{description}");
        self.push_now(0, Kind::Change(description.into()));
    }

    /// Notes in the trace that some calls cannot be seen for a while from here on.
    pub(crate) fn note_gap(&mut self, reason: &str) {
        tracing::debug!("{reason}");
        self.push_now(0, Kind::Gap(reason.into()));
    }

    /// Notes in the trace that a hit could not be recorded.
    pub(crate) fn note_lost_hit(&mut self, cpu: u16) {
        self.push_now(cpu, Kind::Lost);
    }
}
