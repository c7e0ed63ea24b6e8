//! What every vCPU and task was inside when a trace ended.

use std::collections::BTreeMap;
use std::{fmt, io};

use serde::Serialize;

use crate::text::{printable, short_time};
use crate::{Call, Close, Ending, Error, Selection, Symbols, TaskId, Trace, Visitor, Whereabouts, walk};

/// A call that had not returned.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// The function, and its module.
    #[serde(rename = "fn")]
    pub function: String,
    /// Its return address.
    pub caller: String,
    /// How long it had lasted.
    pub dur_ns: u64,
    /// Whether it is inside an interrupt.
    pub irq: bool,
}

/// One task's open calls.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stack {
    /// The vCPU that was running it.
    pub vcpu: Option<usize>,
    /// The task, and for one that was running, where.
    #[serde(flatten)]
    pub whereabouts: Whereabouts,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

/// Those of the vCPUs in order, and then the other tasks'. It displays as `guestgraph stacks` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct Stacks(pub Vec<Stack>);

struct Open<'a>(&'a Symbols, BTreeMap<TaskId, Stack>);

impl Visitor for Open<'_> {
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if close.ending == Ending::Open {
            let (stack, caller) = (self.1.entry(call.task).or_default(), self.0.show(call.caller).to_string());
            stack.whereabouts.task = Some(call.task.0);
            (stack.whereabouts.pid, stack.whereabouts.comm) =
                close.identity.map(|it| (it.pid, it.comm.to_text().into())).unzip();
            stack.frames.push(Frame {
                function: self.0[call.function].full_name(),
                caller,
                dur_ns: close.duration.0,
                irq: call.irq,
            });
        }
        Ok(())
    }
}

impl Stacks {
    /// Reads all of `trace`.
    pub fn of(trace: &Trace) -> Result<Self, Error> {
        let mut open = Open(trace.symbols(), BTreeMap::new());
        walk(trace, &Selection::default(), &mut open)?;
        let mut stacks = Self::without_frames(trace.summary().map_or(&[], |summary| &summary.vcpus));
        for stack in &mut stacks.0 {
            stack.frames =
                stack.whereabouts.task.and_then(|task| open.1.remove(&TaskId(task))).unwrap_or_default().frames;
        }
        stacks.0.extend(open.1.into_values());
        Ok(stacks)
    }

    /// Only what a summary says.
    pub fn without_frames(vcpus: &[Whereabouts]) -> Self {
        let stack =
            |(vcpu, at): (usize, &Whereabouts)| Stack { vcpu: Some(vcpu), whereabouts: at.clone(), frames: Vec::new() };
        Self(vcpus.iter().enumerate().map(stack).collect())
    }
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Stack { vcpu, whereabouts: Whereabouts { rip, symbol, user_mode, task, pid, comm }, frames } in &self.0 {
            let numbered = task.map_or("an unknown task".into(), |task| format!("<task {task}>"));
            let name = comm.as_ref().zip(*pid).map_or(numbered, |(comm, pid)| format!("{comm}-{pid}"));
            let place = symbol
                .as_deref()
                .or(user_mode.then_some("user mode"))
                .map(|it| format!(" in {it}"))
                .unwrap_or_default();
            let heading = match (vcpu, rip) {
                (Some(vcpu), Some(rip)) => format!("vCPU {vcpu}: {name}, RIP {rip:#x}{place}"),
                (Some(vcpu), None) => {
                    format!("vCPU {vcpu}: {name}, RIP unknown: it is not started, or KVM has reset it")
                }
                (None, _) => format!("{name}, not running"),
            };
            writeln!(f, "{}", printable(&heading))?;
            for Frame { function, caller, dur_ns, irq } in frames {
                let line = format!(
                    "{:>12}  {function} <-{caller}{}",
                    short_time(*dur_ns),
                    if *irq { " (in an interrupt)" } else { "" }
                );
                writeln!(f, "{}", printable(&line))?;
            }
            if frames.is_empty() {
                writeln!(f, "{:14}no recorded call is open", "")?;
            }
        }
        Ok(())
    }
}
