//! The calls that each vCPU and task was inside when a trace ended.
//!
//! [`Stacks::of`] is the analysis. Its result renders as text through `Display`, and as JSON through `Serialize`.

use std::collections::BTreeMap;
use std::{fmt, io};

use serde::Serialize;

use crate::lines::Site;
use crate::text::{printable, short_time};
use crate::walk::walk_from_last_checkpoint;
use crate::{Architecture, Call, Close, Ending, Error, Selection, Symbols, TaskId, Trace, Visitor, Whereabouts};

/// A call that had not returned.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// The function, as `name` or `name [module]`.
    #[serde(rename = "fn")]
    pub function: String,
    /// The function's [`Symbol::sympos`](crate::Symbol::sympos).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sympos: Option<u32>,
    /// The call's return address, as `function+0x1f` or a bare address.
    pub caller: String,
    /// Where the call was made, if the trace has lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_site: Option<Site>,
    /// How long the call had lasted.
    pub dur_ns: u64,
    /// Whether the call is inside an interrupt.
    pub irq: bool,
    /// The function and its caller as the text shows them, told apart from others of their names.
    #[serde(skip)]
    text: String,
}

/// One task's open calls.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stack {
    /// The vCPU that was running the task, if any.
    pub vcpu: Option<usize>,
    /// Which task this is and, if it was running, where.
    #[serde(flatten)]
    pub whereabouts: Whereabouts,
    /// The open calls, innermost first.
    pub frames: Vec<Frame>,
    #[serde(skip)]
    architecture: Architecture,
}

/// The stack of each vCPU in order, followed by the stacks of the tasks that were not running.
#[derive(Clone, Debug, Serialize)]
pub struct Stacks(pub Vec<Stack>);

struct OpenCallCollector<'a> {
    symbols: &'a Symbols,
    stacks: BTreeMap<TaskId, Stack>,
}

impl Visitor for OpenCallCollector<'_> {
    fn wants_return_sites(&self) -> bool {
        self.symbols.has_lines()
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if close.ending == Ending::Open {
            let stack = self.stacks.entry(call.task).or_default();
            stack.whereabouts.task = Some(call.task.0);
            stack.whereabouts.pid = close.identity.map(|identity| identity.pid);
            stack.whereabouts.comm = close.identity.map(|identity| identity.comm.to_text().into());
            stack.frames.push(Frame {
                function: self.symbols[call.function].full_name(),
                caller: self.symbols.show(call.caller).to_string(),
                call_site: self.symbols.call_site(call),
                dur_ns: close.duration.0,
                irq: call.irq,
                sympos: self.symbols[call.function].sympos,
                text: format!("{} <-{}", self.symbols.label(call.function), self.symbols.show_distinct(call.caller)),
            });
        }
        Ok(())
    }
}

impl Stacks {
    /// Returns the calls that were open at the end of `trace`, which is read from its last checkpoint on.
    pub fn of(trace: &Trace) -> Result<Self, Error> {
        let mut collector = OpenCallCollector { symbols: trace.symbols(), stacks: BTreeMap::new() };
        walk_from_last_checkpoint(trace, &Selection::everything(), &mut collector)?;

        let vcpus = trace.summary().map_or(&[][..], |summary| &summary.vcpus);
        let Self(mut stacks) = Self::of_vcpus(vcpus, trace.architecture());
        for stack in &mut stacks {
            if let Some(task) = stack.whereabouts.task
                && let Some(running) = collector.stacks.remove(&TaskId(task))
            {
                stack.frames = running.frames;
            }
        }
        stacks.extend(collector.stacks.into_values());
        Ok(Self(stacks))
    }

    /// Returns a stack with no frames for each of a summary's vCPUs, for when the trace cannot be read.
    pub fn of_vcpus(vcpus: &[Whereabouts], architecture: &Architecture) -> Self {
        let stacks = vcpus.iter().enumerate().map(|(vcpu, whereabouts)| Stack {
            vcpu: Some(vcpu),
            whereabouts: whereabouts.clone(),
            frames: Vec::new(),
            architecture: architecture.clone(),
        });
        Self(stacks.collect())
    }

    /// Does what [`Self::of_vcpus`] does, for the default [`Architecture`].
    pub fn without_frames(vcpus: &[Whereabouts]) -> Self {
        Self::of_vcpus(vcpus, &Architecture::default())
    }
}

fn at(site: &Option<Site>) -> String {
    site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default()
}

/// Returns the line that says which task a stack belongs to, and where it was running.
fn heading(stack: &Stack) -> String {
    let Whereabouts { rip: program_counter, symbol, site, user_mode, task, pid, comm } = &stack.whereabouts;
    let name = match (comm, pid, task) {
        (Some(comm), Some(pid), _) => format!("{comm}-{pid}"),
        (_, _, Some(task)) => format!("<task {task}>"),
        _ => "an unknown task".into(),
    };
    let Some(vcpu) = stack.vcpu else { return format!("{name}, not running") };
    let place = match (program_counter, symbol) {
        (Some(address), Some(symbol)) => format!("{address:#x} in {symbol}{}", at(site)),
        (Some(address), None) if *user_mode => format!("{address:#x} in user mode"),
        (Some(address), None) => format!("{address:#x}"),
        (None, _) => "unknown: it is not started, or KVM has reset it".into(),
    };
    format!("vCPU {vcpu}: {name}, {} {place}", stack.architecture.program_counter_name())
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for stack in &self.0 {
            writeln!(f, "{}", printable(&heading(stack)))?;
            for Frame { text, call_site, dur_ns, irq, .. } in &stack.frames {
                let suffix = if *irq { " (in an interrupt)" } else { "" };
                let line = format!("{:>12}  {text}{}{suffix}", short_time(*dur_ns), at(call_site));
                writeln!(f, "{}", printable(&line))?;
            }
            if stack.frames.is_empty() {
                writeln!(f, "{:14}no recorded call is open", "")?;
            }
        }
        Ok(())
    }
}
