//! What a trace is made of.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::branch::{Seen, Source};
use crate::{Location, SymbolId};

/// Real time on the host: an instant counted from the guest's first instruction, or a span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

impl Nanos {
    /// The span from `earlier` to this instant; zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }
}

impl From<Duration> for Nanos {
    fn from(span: Duration) -> Self {
        Self(span.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

/// Names one task for the whole trace. Pids and kernel stacks are reused, so neither can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// A task's name as the guest holds it: any bytes, padded with NULs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Comm([u8; Self::LEN]);

impl Comm {
    /// Linux's `TASK_COMM_LEN`.
    pub const LEN: usize = 16;

    /// Takes `bytes` up to the first NUL.
    pub fn new(bytes: &[u8]) -> Self {
        let mut name = [0; Self::LEN];
        name.iter_mut().zip(bytes.iter().take_while(|&&byte| byte != 0)).for_each(|(to, from)| *to = *from);
        Self(name)
    }

    /// The name without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.iter().position(|&byte| byte == 0).unwrap_or(Self::LEN)]
    }

    /// The name, with U+FFFD for what is not UTF-8.
    pub fn to_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.as_bytes())
    }
}

/// What the guest calls a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The thread's id.
    pub pid: u32,
    /// Its name.
    pub comm: Comm,
}

/// How a call was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// By a probe at its mcount site.
    Probe,
    /// In a branch tracer's records.
    Branch,
}

/// How a call came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its return was seen.
    Returned,
    /// No return was seen: a later event shows that its frame is gone, or the branches that would show it are missing.
    Inferred,
    /// Its task exited inside it.
    TaskExited,
    /// It had not returned when the trace ended.
    Open,
}

/// The value of an event's field.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Field {
    /// A number.
    Number(i64),
    /// Text, which may be the guest's.
    Text(String),
}

/// One of the kernel's events, named and shown as its own tracepoint would be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Such as `sched:sched_switch`.
    pub name: String,
    /// By name.
    pub fields: Vec<(String, Field)>,
    /// The fields as ftrace prints them.
    pub text: String,
}

impl Event {
    /// The name without its system, and the text.
    pub fn line(&self) -> String {
        format!("{}: {}", self.name.rsplit(':').next().unwrap_or_default(), self.text)
    }
}

/// A write of the guest's to its own text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patch {
    /// Where.
    pub target: Location,
    /// What.
    pub bytes: Vec<u8>,
    /// The code that wrote it, or that asked one of the kernel's patching functions to.
    pub writer: Location,
}

/// One step of a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// When it happened.
    pub time: Nanos,
    /// What the tracer has cost its vCPU since the last record there that [`Kind::is_timed`].
    pub cost: Nanos,
    /// On which vCPU.
    pub cpu: u16,
    /// In which task; 0 for none, or for one that has made no recorded call.
    pub task: TaskId,
    /// What happened.
    pub kind: Kind,
}

impl Record {
    /// With no cost.
    #[inline]
    pub fn new(time: Nanos, cpu: u16, task: TaskId, kind: Kind) -> Self {
        Self { time, cost: Nanos(0), cpu, task, kind }
    }
}

/// What a [`Record`] says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A call begins, inside the task's innermost open call.
    Enter {
        /// The function called.
        function: SymbolId,
        /// Its return address.
        caller: Location,
        /// Whether it runs inside a hard or soft interrupt or an NMI.
        irq: bool,
        /// How it was seen.
        origin: Origin,
    },
    /// The task's innermost open call ends.
    Leave(Ending),
    /// The task has this pid and name from here on.
    Name(Identity),
    /// The task is gone, and has no open calls.
    TaskExit,
    /// A call past the depth limit was left out.
    Overrun,
    /// A probe was hit, but its event could not be recorded.
    Lost,
    /// A line of the guest's log.
    Log(Box<str>),
    /// A branch, or a gap in the branches.
    Branch(Source, Seen),
    /// What is recorded changes from here on, as these words say.
    Change(Box<str>),
    /// For a while from here on, some calls cannot be seen, as these words say.
    Gap(Box<str>),
    /// The task, which is inside a call, leaves its CPU.
    Off,
    /// It has one again.
    On,
    /// The registers of the arguments of the task's next call.
    Arguments(Arc<[u64]>),
    /// That of the result of the call that the task leaves next.
    Result(u64),
    /// An event.
    Event(Box<Event>),
    /// The guest wrote to its text.
    Patch(Box<Patch>),
}

impl Kind {
    /// Whether it is a point on its task's corrected time line, and so carries a [`Record::cost`].
    #[inline(always)]
    pub fn is_timed(&self) -> bool {
        matches!(self, Self::Enter { .. } | Self::Leave(_) | Self::Off | Self::On | Self::Event(_) | Self::Patch(_))
    }
}
