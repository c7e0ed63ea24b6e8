//! Reads a trace into short strings that a test can compare.

use std::io;

use guestgraph_graph::branch::Seen;
use guestgraph_graph::{
    Branch, Call, Close, Ending, Nanos, Note, Origin, Selection, Summary, Symbols, TaskId, Trace, Visitor, jsonl,
    replay, walk,
};
use guestgraph_tracer::{Counts, KernelLog};

/// A finished run.
pub struct Recorded {
    /// The calls of each task, in the order that the tasks appear: `sh-1: a(b c(d))`.
    ///
    /// A name is followed by `@irq` for a call in an interrupt, and by `@branch` for one that a branch record showed. A
    /// call that did not return is followed by `!inferred`, `!exited` or `!open`.
    pub tasks: Vec<String>,
    /// The name of each call as it begins, and each note, in the trace's order.
    pub timeline: Vec<String>,
    /// The arguments and the result of each call, in the order that the calls end.
    pub values: Vec<(Option<Vec<u64>>, Option<u64>)>,
    pub counts: Counts,
    pub has_panicked: bool,
    trace: Trace,
}

impl Recorded {
    pub(super) fn read(trace: Trace, counts: Counts, log: &KernelLog) -> Self {
        let mut outline =
            Outline { symbols: trace.symbols(), tasks: Vec::new(), timeline: Vec::new(), values: Vec::new() };
        walk(&trace, &Selection::default(), &mut outline).unwrap();
        let tidy = |(_, text): (TaskId, String)| text.replace("()", "").replace("( ", "(");
        let Outline { tasks, timeline, values, .. } = outline;
        Self {
            tasks: tasks.into_iter().map(tidy).collect(),
            timeline,
            values,
            counts,
            has_panicked: log.has_panicked(),
            trace,
        }
    }

    pub fn summary(&self) -> &Summary {
        self.trace.summary().expect("the trace is finished")
    }

    /// Returns the name of the call that each branch is shown under, or `-` if there is none.
    pub fn branch_owners(&self) -> Vec<String> {
        let mut owners = BranchOwners { symbols: self.trace.symbols(), names: Vec::new() };
        walk(&self.trace, &Selection::default(), &mut owners).unwrap();
        owners.names
    }

    /// Returns one field of each line of [`Self::jsonl`].
    pub fn column(&self, field: &str) -> Vec<String> {
        let value = |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap()[field].to_string();
        self.jsonl().lines().map(|line| value(line).replace('"', "")).collect()
    }

    /// Returns the `values` of each line of [`Self::jsonl`] that has any.
    pub fn json_values(&self) -> Vec<serde_json::Value> {
        let values = |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap().get("values").cloned();
        self.jsonl().lines().filter_map(values).collect()
    }

    /// Returns what `replay` prints right of its columns.
    pub fn replay(&self) -> Vec<String> {
        let mut text = Vec::new();
        replay::write(&self.trace, &Selection::default(), Default::default(), &mut text).unwrap();
        let graph = |line: &str| Some(line.rsplit_once(" |  ")?.1.to_owned());
        str::from_utf8(&text).unwrap().lines().filter(|line| !line.starts_with('#')).filter_map(graph).collect()
    }

    /// Returns every field of every call, with times and costs.
    pub fn jsonl(&self) -> String {
        let mut text = Vec::new();
        jsonl::write(&self.trace, &Selection::default(), &mut text).unwrap();
        String::from_utf8(text).unwrap()
    }
}

struct BranchOwners<'a> {
    symbols: &'a Symbols,
    names: Vec<String>,
}

impl Visitor for BranchOwners<'_> {
    fn branch(&mut self, branch: &Branch, inside: Option<&Call>) -> io::Result<()> {
        if matches!(branch.seen, Seen::Branch { .. }) {
            self.names.push(inside.map_or("-".into(), |call| self.symbols[call.function].full_name()));
        }
        Ok(())
    }
}

struct Outline<'a> {
    symbols: &'a Symbols,
    tasks: Vec<(TaskId, String)>,
    timeline: Vec<String>,
    values: Vec<(Option<Vec<u64>>, Option<u64>)>,
}

impl Outline<'_> {
    fn text_of(&mut self, call: &Call) -> &mut String {
        let index = self.tasks.iter().position(|(task, _)| *task == call.task).unwrap_or(self.tasks.len());
        if index == self.tasks.len() {
            let name = call.identity.map(|identity| format!("{}-{}", identity.comm.to_text(), identity.pid));
            self.tasks.push((call.task, format!("{}:", name.unwrap_or("unnamed".into()))));
        }
        &mut self.tasks[index].1
    }
}

impl Visitor for Outline<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let name = self.symbols[call.function].full_name();
        let irq = if call.irq { "@irq" } else { "" };
        let origin = if call.origin == Origin::Branch { "@branch" } else { "" };
        *self.text_of(call) += &format!(" {name}{irq}{origin}(");
        self.timeline.push(name);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.values.push((call.arguments.as_deref().map(Vec::from), close.result));
        *self.text_of(call) += match close.ending {
            Ending::Returned => ")",
            Ending::Inferred => ")!inferred",
            Ending::TaskExited => ")!exited",
            Ending::Open => ")!open",
        };
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let line = match note {
            Note::Log(line) => format!("log: {line}"),
            Note::Change(text) => format!("change: {text}"),
            Note::Gap(reason) => format!("gap: {reason}"),
            Note::Lost(cpu) => format!("lost on vCPU {cpu}"),
            Note::Event(_, event) => format!("event: {}", event.line()),
            Note::Patch(_, patch) => {
                format!("patch: {} by {}", self.symbols.show(patch.target), self.symbols.show(patch.writer))
            }
            _ => return Ok(()),
        };
        self.timeline.push(line);
        Ok(())
    }
}
