//! Accounts for all of one call's duration, and follows each of its waits to whoever ended it.
//!
//! ```no_run
//! use guestgraph_graph::pattern::Pattern;
//! use guestgraph_graph::why::Explanation;
//! use guestgraph_graph::{Selection, Trace};
//!
//! let trace = Trace::open("guestgraph.trace".as_ref())?;
//! let slowest = Explanation::of(&trace, &Selection::default(), &[Pattern::new("vfs_fsync")], None)?;
//! print!("{slowest}");
//! # Ok::<(), guestgraph_graph::Error>(())
//! ```
//!
//! The names in an explanation come from the guest, and are not escaped. Its `Display` escapes them.

mod chain;
mod render;
mod target;
mod timeline;

use serde::Serialize;

use self::chain::Chains;
pub(crate) use self::target::find_call;
use self::timeline::Timeline;
use crate::pattern::Pattern;
use crate::{Call, Close, Ending, Error, Identity, Nanos, Selection, TaskId, Trace};

/// A task, as it was called at the time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Who {
    /// Its [`TaskId`].
    pub task: u32,
    /// Its pid, where known.
    pub pid: Option<u32>,
    /// Its name, where known.
    pub comm: Option<String>,
}

impl Who {
    fn new(task: TaskId, identity: Option<Identity>) -> Self {
        let comm = identity.map(|identity| identity.comm.to_text().into());
        Self { task: task.0, pid: identity.map(|identity| identity.pid), comm }
    }
}

/// Where one call's time went. Its running time, its time in interrupts and its time off the CPU sum to its duration.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The function.
    #[serde(rename = "fn")]
    pub function: String,
    /// The task that called it.
    #[serde(flatten)]
    pub who: Who,
    /// The real time of its entry.
    pub start_ns: u64,
    /// Its duration, less the tracer's own cost.
    pub dur_ns: u64,
    /// The part of that in which the task ran its own code.
    pub running_ns: u64,
    /// The part that was spent in recorded interrupts.
    pub irq_ns: u64,
    /// The part in which other tasks had the CPU.
    pub off_cpu_ns: u64,
    /// The part of `off_cpu_ns` in which the task waited only for a CPU. This and the next are `None` if the trace has no wake-ups.
    pub runnable_ns: Option<u64>,
    /// The rest of `off_cpu_ns`, in which it waited to be woken.
    pub blocked_ns: Option<u64>,
    /// The time from the call's entry to the start of a flight recorder's window. Any waits that ended in it count as running time.
    pub before_window_ns: u64,
    /// Whether the call had not returned when the trace ended.
    pub open: bool,
    /// The number of calls that it was chosen from.
    pub candidates: u64,
    /// The few functions whose self times have the most of `running_ns`.
    pub running_in: Vec<SelfTime>,
    /// Each time that the task left its CPU, longest first.
    pub waits: Vec<Wait>,
}

/// The time that one function ran for, without its callees.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTime {
    /// The function.
    #[serde(rename = "fn")]
    pub function: String,
    /// The time.
    pub self_ns: u64,
}

/// One time that a task was off its CPU. For a waker, this is only the part in which the task that it woke was waiting.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Wait {
    /// The real time at which it began.
    pub start_ns: u64,
    /// How long it lasted.
    pub dur_ns: u64,
    /// The part of that up to the wake-up. This and the next are `None` if the trace has no wake-ups.
    pub blocked_ns: Option<u64>,
    /// The rest, which is all of it if the task was preempted.
    pub runnable_ns: Option<u64>,
    /// The task's open calls, innermost first. There are none if it was in no recorded call.
    pub stack: Vec<String>,
    /// Who ended the blocked part.
    pub waker: Option<Waker>,
    /// The tasks that had the CPU in the runnable part, longest first.
    pub ran_instead: Vec<Rival>,
}

/// A task or an interrupt that woke a task.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Waker {
    /// The task. For an interrupt, this is the task that it came in.
    #[serde(flatten)]
    pub who: Who,
    /// Whether it is a hard or soft interrupt.
    pub irq: bool,
    /// The real time of the wake-up.
    pub time_ns: u64,
    /// Its open calls then, innermost first. Those of an interrupt end with the interrupt's own.
    pub stack: Vec<String>,
    /// Its own waits meanwhile, longest first. An interrupt has none.
    pub waits: Vec<Wait>,
}

/// A task that ran while another was runnable.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Rival {
    /// The task.
    #[serde(flatten)]
    pub who: Who,
    /// How long it ran.
    pub dur_ns: u64,
}

impl Explanation {
    /// Explains the slowest of the calls that `functions` match, or the one that is open at the real time `at`. Of `selection`, only
    /// the choice of tasks and vCPUs counts.
    pub fn of(trace: &Trace, selection: &Selection, functions: &[Pattern], at: Option<Nanos>) -> Result<Self, Error> {
        let found = find_call(trace, selection, functions, at)?;
        Ok(Self { candidates: found.candidates, ..Self::of_call(trace, &found.call, &found.close)? })
    }

    /// Explains a call from a walk of `trace` that has kept the default for its times.
    pub fn of_call(trace: &Trace, call: &Call, close: &Close) -> Result<Self, Error> {
        let timeline = Timeline::around(trace, call, close)?;
        let waits = Chains::new(trace, &timeline).waits(call.task, call.real_start..close.real_end);
        let (dur_ns, off_cpu_ns, irq_ns) = (close.duration.0, close.asleep.0, close.interrupted.0);
        let runnable = waits.iter().filter_map(|wait| wait.runnable_ns).fold(0, u64::saturating_add);
        let runnable_ns = trace.header().wakeups.then_some(runnable.min(off_cpu_ns));
        let window_began = trace.summary().and_then(|summary| summary.window_began_ns).unwrap_or(0);
        Ok(Self {
            function: trace.symbols().label(call.function),
            who: Who::new(call.task, close.identity),
            start_ns: call.real_start.0,
            dur_ns,
            running_ns: dur_ns.saturating_sub(off_cpu_ns).saturating_sub(irq_ns),
            irq_ns,
            off_cpu_ns,
            runnable_ns,
            blocked_ns: runnable_ns.map(|runnable| off_cpu_ns - runnable),
            before_window_ns: window_began.saturating_sub(call.real_start.0),
            open: close.ending == Ending::Open,
            candidates: 1,
            running_in: timeline.busiest_functions(trace.symbols()),
            waits,
        })
    }
}
