//! The records that a trace consists of, and the values in them.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use crate::branch::{Seen, Source};
use crate::pattern::glob;
use crate::value::{SchemaId, Value};
use crate::{Location, SymbolId};

/// Real time on the host: an instant counted from the guest's first instruction, or a span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nanos(pub u64);

impl Nanos {
    /// Returns the time from `earlier` to this instant, or zero if `earlier` is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }

    /// Adds two spans. The sum saturates, since the times in a trace are untrusted.
    #[inline(always)]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl From<Duration> for Nanos {
    fn from(span: Duration) -> Self {
        Self(span.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

/// Identifies one task for the whole trace. A pid or a kernel stack cannot do that, because both are reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// A task's name as the guest holds it, which can be any bytes but NUL.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Comm([u8; Self::FULL_LEN]);

impl PartialEq for Comm {
    /// Views compare names at every call. Most are short, and then have only NULs past their first bytes.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0[..Self::LEN] == other.0[..Self::LEN] && (self.0[Self::LEN - 1] == 0 || self.0 == other.0)
    }
}

impl Hash for Comm {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Default for Comm {
    fn default() -> Self {
        Self([0; Self::FULL_LEN])
    }
}

impl Comm {
    /// Linux's `TASK_COMM_LEN`, which counts the NUL at the end.
    pub const LEN: usize = 16;
    /// Linux keeps a kernel thread's longer name apart, and `/proc/PID/comm` shows less than this many bytes of it.
    pub const FULL_LEN: usize = 64;

    /// Makes a name from `bytes` up to the first NUL, and from at most [`Self::LEN`] of them.
    pub fn new(bytes: &[u8]) -> Self {
        Self::full(&bytes[..bytes.len().min(Self::LEN)])
    }

    /// Makes a name from `bytes` up to the first NUL, and from at most [`Self::FULL_LEN`] of them.
    pub fn full(bytes: &[u8]) -> Self {
        let mut name = Self::default();
        let len = bytes.iter().take(Self::FULL_LEN).take_while(|&&byte| byte != 0).count();
        name.0[..len].copy_from_slice(&bytes[..len]);
        name
    }

    /// Returns the name without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.iter().position(|&byte| byte == 0).unwrap_or(Self::FULL_LEN)]
    }

    /// Returns whether the name is as long as Linux lets one be, so that it may be only the start of what was meant.
    #[inline]
    pub fn may_be_cut(&self) -> bool {
        self.0[Self::LEN - 2] != 0 && self.0[Self::LEN - 1] == 0
    }

    /// Returns whether the glob `pattern` names the task, by its whole name or by the 15 bytes that Linux keeps of it.
    pub fn is_named_by(&self, pattern: &str) -> bool {
        fn cut(name: &[u8]) -> Cow<'_, str> {
            String::from_utf8_lossy(&name[..name.len().min(Comm::LEN - 1)])
        }
        let start_of_pattern = cut(pattern.as_bytes());
        glob(pattern, &self.to_text())
            || (!pattern.contains('*') && glob(pattern, &cut(self.as_bytes())))
            || (self.may_be_cut() && !start_of_pattern.contains('*') && glob(&start_of_pattern, &self.to_text()))
    }

    /// Returns the name, with U+FFFD in place of bytes that are not UTF-8.
    pub fn to_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.as_bytes())
    }
}

/// A task's pid and name in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The thread's id.
    pub pid: u32,
    /// The thread's name.
    pub comm: Comm,
}

/// How a call was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A probe at the function's entry site saw the call.
    Probe,
    /// The call was found in a branch tracer's records.
    Branch,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its return was seen.
    Returned,
    /// No return was seen: a later event shows that its frame is gone, or the branches that would show it are missing.
    Inferred,
    /// The task exited inside the call.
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
    /// Text, which may come from the guest.
    Text(String),
    /// A number that is too large for [`Self::Number`], such as a kernel address.
    Unsigned(u64),
    /// A C `bool`.
    Bool(bool),
    /// What could not be read, or is behind a pointer that is NULL.
    Null,
    /// The elements of an array.
    List(Vec<Field>),
    /// The name and value of each member of a structure.
    Record(#[serde(serialize_with = "serialize_as_map")] Vec<(String, Field)>),
}

impl Field {
    pub(crate) fn unsigned(number: u64) -> Self {
        number.try_into().map_or(Self::Unsigned(number), Self::Number)
    }
}

fn serialize_as_map<S: serde::Serializer>(members: &[(String, Field)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(members.iter().map(|(name, field)| (name, field)))
}

/// A kernel event, with the name of the kernel's own tracepoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The subsystem and the name, such as `sched:sched_switch`.
    pub name: String,
    /// The name and value of each field.
    pub fields: Vec<(String, Field)>,
    /// The fields as text.
    pub text: String,
}

impl Event {
    /// Returns the event as ftrace prints it: the name without its subsystem, and then the text.
    pub fn line(&self) -> String {
        format!("{}: {}", self.short_name(), self.text)
    }

    /// Returns the name without its subsystem, such as `sched_switch`.
    pub(crate) fn short_name(&self) -> &str {
        self.name.rsplit(':').next().unwrap_or_default()
    }
}

/// A write by the guest to its own kernel text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patch {
    /// The address that was written to.
    pub target: Location,
    /// The bytes that were written.
    pub bytes: Vec<u8>,
    /// The code that made the write, or that asked one of the kernel's patching functions to make it.
    pub writer: Location,
}

/// One of the open calls of a task, which the trace need not have as a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackFrame {
    /// The function.
    pub function: SymbolId,
    /// Whether it runs inside a hard or soft interrupt or an NMI.
    pub irq: bool,
}

/// One step of a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// When it happened.
    pub time: Nanos,
    /// The time that the tracer has taken from this vCPU since the vCPU's last timed record. See [`Kind::is_timed`].
    pub cost: Nanos,
    /// The vCPU that it happened on.
    pub cpu: u16,
    /// The task that it happened in. This is 0 for no task, and for a task that has made no recorded call.
    pub task: TaskId,
    /// What happened.
    pub kind: Kind,
}

impl Record {
    /// Makes a record whose cost is zero.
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
        /// The call's return address.
        caller: Location,
        /// Whether it runs inside a hard or soft interrupt or an NMI.
        irq: bool,
        /// How the call was seen.
        origin: Origin,
    },
    /// The task's innermost open call ends.
    Leave(Ending),
    /// The task has this pid and name from here on.
    Name(Identity),
    /// The task has exited, and has no open calls.
    TaskExit,
    /// A call past the depth limit was left out.
    Overrun,
    /// A probe was hit, but its event could not be recorded.
    Lost,
    /// A line of the guest's log.
    Log(Box<str>),
    /// A branch, or a gap in the branches.
    Branch(Source, Seen),
    /// What is being recorded changes from here on. The text says how.
    Change(Box<str>),
    /// Some calls cannot be seen for a while from here on. The text says why.
    Gap(Box<str>),
    /// The task, which is inside a call or has just had a [`Self::Stack`], leaves its CPU.
    Off,
    /// The task is back on a CPU.
    On,
    /// The raw arguments of the task's next call.
    Arguments(Arc<[u64]>),
    /// The raw result of the next call that the task leaves.
    Result(u64),
    /// What was read from memory at the entry of the task's next call.
    Values(Arc<[Value]>),
    /// What was read at the return of the next call that the task leaves.
    ReturnValues(Arc<[Value]>),
    /// The instruction through which the task leaves its next call.
    ExitSite(Location),
    /// A kernel event, and the values that its schema describes.
    Occurrence(SchemaId, Box<[Value]>),
    /// A kernel event in a trace of format 1, which was formatted as it was recorded.
    Event(Box<Event>),
    /// The guest wrote to its text.
    Patch(Box<Patch>),
    /// The task has just logged this line, with which the kernel says that something is wrong with itself.
    Warning(Box<str>),
    /// The task, or an interrupt that has come in it, wakes the task with this pid.
    Wakeup(u32),
    /// The task starts a new one with this pid. For task 0, the new one is the guest's command.
    NewTask(u32),
    /// The open calls, outermost first, at the task's next [`Self::Off`] or [`Self::Wakeup`].
    Stack(Box<[StackFrame]>),
    /// The task, which is off its CPU, has been woken. This stands in for a [`Self::Wakeup`] that is not among the records around it.
    Runnable,
}

impl Kind {
    /// Returns whether the record is a point on its task's corrected time line, and so carries a [`Record::cost`].
    #[inline(always)]
    pub fn is_timed(&self) -> bool {
        matches!(self, Self::Enter { .. } | Self::Leave(_) | Self::Off | Self::On | Self::Patch(_))
            || matches!(self, Self::Occurrence(..) | Self::Event(_) | Self::Warning(_) | Self::Wakeup(_))
    }
}
