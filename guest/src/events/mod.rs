//! The kernel's events, made from what a probe can read at a function's entry. Its tracepoints play no part.

mod catalogue;

use serde::{Deserialize, Serialize};

pub(crate) use self::catalogue::sources;
use crate::memory::{Memory, Read};
use crate::{FunctionId, HookSite};

/// By vector.
const SOFTIRQS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];
const LONGEST_PATH: u64 = 4096;
const LONGEST_NAME: u64 = 64;
/// The event that loading a module gives. It comes from a hook, and has no [`Source`].
pub const MODULE_LOAD: &str = "module:module_load";

/// Where a word is read from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetch {
    /// The argument that it starts from, or else the current task.
    pub argument: Option<u8>,
    /// Each in turn is added to the value, and the word there is read.
    pub offsets: Vec<i32>,
}

/// Where a probe has to be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// At a function's mcount site.
    Site(FunctionId),
    /// In one that has none.
    Hook(HookSite),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    Switch,
    /// It gives no event, but says whether the switch that may follow is a preemption.
    Schedule,
    Waking,
    /// Whether the function is called for tasks that are awake too.
    Wakeup(bool),
    Fork,
    Exec,
    Exit,
    IrqEntry,
    IrqExit,
    Raise,
    Softirq(u8),
    Syscall,
}

/// One probe that gives events. An event may have several.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    kind: Kind,
    /// Where it is.
    pub place: Place,
    /// What it has to read there.
    pub fetches: Vec<Fetch>,
}

/// The value of a field.
#[derive(Clone, Debug)]
pub enum Value {
    /// A number.
    Number(i64),
    /// Text.
    Text(String),
}

/// An event that has happened.
pub struct Occurrence {
    /// With its system, as the kernel names it.
    pub name: &'static str,
    /// By name.
    pub fields: Vec<(&'static str, Value)>,
    /// As ftrace prints them.
    pub text: String,
}

impl Occurrence {
    /// One whose text is `name=value` for each field.
    fn plain(name: &'static str, fields: Vec<(&'static str, Value)>) -> Self {
        Self { name, text: pairs(&fields), fields }
    }

    /// A module has been loaded.
    pub fn module_load(name: String, taints: String) -> Self {
        let text = format!("{name} {taints}");
        Self { name: MODULE_LOAD, fields: vec![("name", Value::Text(name)), ("taints", Value::Text(taints))], text }
    }

    fn softirq(name: &'static str, vector: u64) -> Option<Self> {
        let action = *SOFTIRQS.get(vector as u32 as usize)?;
        let fields = vec![("vec", int(vector)), ("action", Value::Text(action.into()))];
        Some(Self { name, fields, text: format!("vec={} [action={action}]", vector as u32) })
    }
}

fn pairs(fields: &[(&str, Value)]) -> String {
    let pair = |(name, value): &(&str, Value)| match value {
        Value::Number(cpu) if *name == "target_cpu" => format!("{name}={cpu:03}"),
        Value::Number(number) => format!("{name}={number}"),
        Value::Text(text) => format!("{name}={text}"),
    };
    Vec::from_iter(fields.iter().map(pair)).join(" ")
}

fn int(word: u64) -> Value {
    Value::Number((word as i32).into())
}

/// A task's name, pid and priority under these names, from the first four of `words`.
fn task(names: &[&'static str], words: &[u64]) -> Vec<(&'static str, Value)> {
    let comm = [words[0], words[1]].map(u64::to_le_bytes);
    let comm = comm.as_flattened().split(|&byte| byte == 0).next().unwrap_or_default();
    let values = [Value::Text(String::from_utf8_lossy(comm).into()), int(words[2]), int(words[3])];
    names.iter().copied().zip(values).collect()
}

/// The letter for a task that has just been switched out.
fn state_letter(state: u32, exit_state: u32, is_queued: bool, preempts: bool) -> &'static str {
    const REPORTED: u32 = 0x7f;
    const IDLE: u32 = 0x402;
    /// Waiting for a lock on a real-time kernel, and frozen.
    const AS_UNINTERRUPTIBLE: u32 = 0x9000;
    match ((state | exit_state) & REPORTED).checked_ilog2() {
        Some(_) if is_queued => "R+",
        _ if state & IDLE == IDLE => "I",
        _ if state & AS_UNINTERRUPTIBLE != 0 => "D",
        Some(bit) => ["S", "D", "T", "t", "X", "Z", "P"][bit as usize],
        None if preempts => "R+",
        None => "R",
    }
}

impl Source {
    /// The event at the function's entry, and that at its return if there is one.
    pub fn names(&self) -> (&'static str, Option<&'static str>) {
        match self.kind {
            Kind::Switch | Kind::Schedule => ("sched:sched_switch", None),
            Kind::Waking => ("sched:sched_waking", None),
            Kind::Wakeup(_) => ("sched:sched_wakeup", None),
            Kind::Fork => ("sched:sched_process_fork", None),
            Kind::Exec => ("sched:sched_process_exec", None),
            Kind::Exit => ("sched:sched_process_exit", None),
            Kind::IrqEntry => ("irq:irq_handler_entry", None),
            Kind::IrqExit => ("irq:irq_handler_exit", None),
            Kind::Raise => ("irq:softirq_raise", None),
            Kind::Softirq(_) => ("irq:softirq_entry", Some("irq:softirq_exit")),
            Kind::Syscall => ("raw_syscalls:sys_enter", Some("raw_syscalls:sys_exit")),
        }
    }

    /// Whether it reads memory that is soon gone, so that the guest has to wait for it.
    pub fn needs_stop(&self) -> bool {
        self.kind == Kind::Exec
    }

    /// If its event belongs to the task that has just been switched from: that one's address, pid and name.
    pub fn previous_task(&self, words: &[u64]) -> Option<(u64, u32, [u8; 16])> {
        let comm = || (u128::from(words[1]) << 64 | u128::from(words[0])).to_le_bytes();
        (self.kind == Kind::Switch).then(|| (words[12], words[2] as u32, comm()))
    }

    /// Whether its CPU's next context switch is a preemption, if this is the source that says.
    pub fn preempts(&self, words: &[u64]) -> Option<bool> {
        (self.kind == Kind::Schedule).then(|| words[0] as u8 != 0)
    }

    /// The event at the entry, if there is one this time. `words` are what [`Self::fetches`] gave, and `preempts` is
    /// the CPU's latest answer from [`Self::preempts`].
    pub fn at_entry(&self, words: &[u64], preempts: bool, memory: &impl Memory) -> Option<Occurrence> {
        let name = self.names().0;
        let fields = match self.kind {
            Kind::Switch => {
                let is_queued = words[10] as u32 != 0 && words[11] as u8 == 0;
                let mut fields = task(&["prev_comm", "prev_pid", "prev_prio"], words);
                fields.push((
                    "prev_state",
                    Value::Text(state_letter(words[8] as u32, words[9] as u32, is_queued, preempts).into()),
                ));
                fields.extend(task(&["next_comm", "next_pid", "next_prio"], &words[4..]));
                let text = format!("{} ==> {}", pairs(&fields[..4]), pairs(&fields[4..]));
                return Some(Occurrence { name, fields, text });
            }
            Kind::Schedule => return None,
            Kind::Waking if words[5] as u32 & words[6] as u32 == 0 => return None,
            Kind::Wakeup(true) if words[5] as u32 == 0 => return None,
            Kind::Waking | Kind::Wakeup(_) => {
                [task(&["comm", "pid", "prio"], words), vec![("target_cpu", int(words[4]))]].concat()
            }
            Kind::Fork => [task(&["comm", "pid"], words), task(&["child_comm", "child_pid"], &words[4..])].concat(),
            Kind::Exec => {
                let filename = Value::Text(memory.string(words[0], LONGEST_PATH));
                vec![("filename", filename), ("pid", int(words[1])), ("old_pid", int(words[1]))]
            }
            Kind::Exit => task(&["comm", "pid", "prio"], words),
            Kind::IrqEntry => {
                vec![("irq", int(words[0])), ("name", Value::Text(memory.string(words[1], LONGEST_NAME)))]
            }
            Kind::IrqExit => {
                vec![
                    ("irq", int(words[0])),
                    ("ret", Value::Text(if words[1] as u32 == 0 { "unhandled" } else { "handled" }.into())),
                ]
            }
            Kind::Raise => return Occurrence::softirq(name, words[0]),
            Kind::Softirq(vector) => return Occurrence::softirq(name, vector.into()),
            Kind::Syscall => {
                let names = ["arg0", "arg1", "arg2", "arg3", "arg4", "arg5"];
                let arguments = names.into_iter().zip(words[1..].iter().map(|it| Value::Number(it.cast_signed())));
                let list = Vec::from_iter(words[1..].iter().map(|word| format!("{word:x}"))).join(", ");
                let fields = [("id", int(words[0]))].into_iter().chain(arguments).collect();
                return Some(Occurrence { name, fields, text: format!("NR {} ({list})", words[0] as i32) });
            }
        };
        Some(Occurrence::plain(name, fields))
    }

    /// The event at the return. `first` is the first word that the entry fetched. `None` if it needs the result.
    pub fn at_return(&self, first: u64, result: Option<u64>) -> Option<Occurrence> {
        match (self.kind, self.names().1?) {
            (Kind::Softirq(vector), name) => Occurrence::softirq(name, vector.into()),
            (_, name) => {
                let result = result?;
                let fields = vec![("id", int(first)), ("ret", Value::Number(result.cast_signed()))];
                Some(Occurrence { name, fields, text: format!("NR {} = {}", first as i32, result.cast_signed()) })
            }
        }
    }
}
