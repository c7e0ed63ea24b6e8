//! What a checkpoint and the index hold. The order of these fields is part of the trace's format.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::trace::codec::CallSite;
use crate::{Comm, Ending, Identity, Origin};

/// A stretch of one task's time, with the parts that a view may subtract. All are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    pub elapsed: u64,
    /// What the tracer took, while the task was on a CPU.
    pub cost: u64,
    pub off_cpu: u64,
}

impl Spent {
    #[inline(always)]
    pub fn add(&mut self, other: &Self) {
        self.elapsed = self.elapsed.wrapping_add(other.elapsed);
        self.cost = self.cost.wrapping_add(other.cost);
        self.off_cpu = self.off_cpu.wrapping_add(other.off_cpu);
    }

    /// Says whether the parts fit in the whole.
    fn is_possible(&self) -> bool {
        self.cost.checked_add(self.off_cpu).is_some_and(|parts| parts <= self.elapsed)
    }

    /// Says whether `part` could be a part of this.
    fn holds(&self, part: &Self) -> bool {
        let rest = || {
            Some(Self {
                elapsed: self.elapsed.checked_sub(part.elapsed)?,
                cost: self.cost.checked_sub(part.cost)?,
                off_cpu: self.off_cpu.checked_sub(part.off_cpu)?,
            })
        };
        part.is_possible() && rest().is_some_and(|rest| rest.is_possible())
    }
}

/// Where a call's time has gone, apart from that in a callee which is still open.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Times {
    pub own: Spent,
    /// The time in callees that have ended.
    pub callees: Spent,
    /// The part of that which was in interrupts.
    pub interrupts: Spent,
}

impl Times {
    #[inline(always)]
    pub fn total(&self) -> Spent {
        let mut total = self.own;
        total.add(&self.callees);
        total
    }

    pub fn add(&mut self, other: &Self) {
        self.own.add(&other.own);
        self.callees.add(&other.callees);
        self.interrupts.add(&other.interrupts);
    }

    /// Takes in a callee that has ended.
    #[inline(always)]
    pub fn add_callee(&mut self, callee: &Self, is_in_interrupt: bool) {
        let total = callee.total();
        self.callees.add(&total);
        self.interrupts.add(if is_in_interrupt { &total } else { &callee.interrupts });
    }

    /// Returns the time that has elapsed, unless the figures contradict each other.
    pub fn checked_elapsed(&self) -> Option<u64> {
        let is_possible = self.own.is_possible() && self.callees.holds(&self.interrupts);
        self.own.elapsed.checked_add(self.callees.elapsed).filter(|_| is_possible)
    }
}

/// A task's pid and name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(u32, ByteBuf)", into = "(u32, ByteBuf)")]
pub struct Name(pub Identity);

impl From<(u32, ByteBuf)> for Name {
    fn from((pid, comm): (u32, ByteBuf)) -> Self {
        Self(Identity { pid, comm: Comm::full(&comm) })
    }
}

impl From<Name> for (u32, ByteBuf) {
    fn from(Name(identity): Name) -> Self {
        (identity.pid, identity.comm.as_bytes().to_vec().into())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Callee {
    /// A probed call from the call site with this number.
    Numbered(u32),
    Probed(CallSite),
    FromBranch(CallSite),
}

impl Callee {
    /// Looks the call up among a trace's `sites`.
    pub fn resolve(self, sites: &[CallSite]) -> Option<(CallSite, Origin)> {
        Some(match self {
            Self::Numbered(number) => (*sites.get(number as usize)?, Origin::Probe),
            Self::Probed(site) => (site, Origin::Probe),
            Self::FromBranch(site) => (site, Origin::Branch),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenCall {
    pub callee: Callee,
    pub irq: bool,
    /// The vCPU, the real time and the task's name at the entry.
    pub cpu: u16,
    pub start: u64,
    pub name: Option<Name>,
    /// The operations that gave its arguments and values.
    #[serde(with = "serde_bytes")]
    pub operations: Box<[u8]>,
    pub times: Times,
    /// The number of the span that it began in.
    pub span: u32,
}

/// All that a reader has to know of a task in order to go on with its next record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskState {
    pub name: Option<Name>,
    /// The vCPU that it was last seen on, and the time of its last timed record.
    pub cpu: u16,
    pub time: u64,
    pub is_off_cpu: bool,
    /// Outermost first.
    pub calls: Vec<OpenCall>,
}

/// The end of a call that began in an earlier span.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndedCall {
    pub task: u32,
    /// How many calls were open around it.
    pub depth: usize,
    /// The number of the span that it began in.
    pub span: u32,
    #[serde(with = "EndingDef")]
    pub ending: Ending,
    /// The vCPU, the real time and the task's name at the end.
    pub cpu: u16,
    pub time: u64,
    pub name: Option<Name>,
    /// The operations that gave its result, its values and its exit site.
    #[serde(with = "serde_bytes")]
    pub operations: Box<[u8]>,
    pub times: Times,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ending")]
enum EndingDef {
    Returned,
    Inferred,
    TaskExited,
    Open,
}

/// Describes the records between a checkpoint and the one before it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    /// The offset and the number of the checkpoint's chunk.
    pub offset: u64,
    pub chunk_number: u64,
    /// Whether the checkpoint has every task, and not only those that have records in the span.
    pub is_complete: bool,
    /// The number of calls, and the latest time of any record, from the start of the trace up to the checkpoint.
    pub calls: u64,
    pub latest_time: u64,
    /// The number of calls that are open at the checkpoint.
    pub open_calls: u64,
    /// The earliest time of a record in the span.
    pub earliest_time: u64,
    /// The lowest [`EndedCall::span`] in the checkpoint, or else the number of this span.
    pub oldest_ended: u32,
    /// Whether the span has a line of the log or a warning.
    pub has_log: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub span: Span,
    /// Each task's number and its encoded [`TaskState`], which is empty if the task has exited.
    pub tasks: Vec<(u32, ByteBuf)>,
    /// In the order of their records.
    pub ended: Vec<EndedCall>,
}

/// The numbers of each kind of record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    pub irq_calls: u64,
    pub branch_calls: u64,
    pub returns: u64,
    pub inferred: u64,
    pub events: u64,
    pub gaps: u64,
    pub lost: u64,
    pub branches: u64,
    pub branch_gaps: u64,
    /// The number of each source that has a branch or a gap.
    pub branch_sources: BTreeSet<u8>,
    pub warnings: u64,
    /// The tasks that have made a call.
    pub tasks: u64,
}

impl Totals {
    pub fn open_calls(&self) -> u64 {
        self.calls.saturating_sub(self.returns).saturating_sub(self.inferred)
    }

    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.irq_calls += other.irq_calls;
        self.branch_calls += other.branch_calls;
        self.returns += other.returns;
        self.inferred += other.inferred;
        self.events += other.events;
        self.gaps += other.gaps;
        self.lost += other.lost;
        self.branches += other.branches;
        self.branch_gaps += other.branch_gaps;
        self.branch_sources.extend(&other.branch_sources);
        self.warnings += other.warnings;
        self.tasks += other.tasks;
    }
}
