//! The graph as text, in the layout of ftrace's function_graph tracer.

mod columns;

use std::io::{self, Write};

use rustc_hash::FxHashMap;

use self::columns::{Line, Paint};
use crate::branch::{Seen, Source};
use crate::branch_list::describe;
use crate::text::printable;
use crate::{
    Branch, Call, Close, Ending, Error, Identity, Nanos, Note, Origin, Selection, TaskId, Trace, Visitor, walk,
};

/// How the graph looks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Use ANSI colours.
    pub colour: bool,
    /// Say where each call came from.
    pub callers: bool,
    /// Show the kernel's log lines among the calls.
    pub log: bool,
    /// List the taken branches inside each call.
    pub branches: bool,
}

/// Writes the selected calls of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, style: Style, out: &mut dyn Write) -> Result<(), Error> {
    let names = trace.symbols().iter().map(|symbol| match &symbol.module {
        Some(module) => printable(&format!("{} [{module}]", symbol.name)).into(),
        None => printable(&symbol.name).into(),
    });
    let mut view = Replay {
        trace,
        style,
        names: names.collect(),
        line: Line::new(out, style.colour),
        held: Vec::new(),
        running: FxHashMap::default(),
        tasks: FxHashMap::default(),
        ended: false,
    };
    view.line.heading();
    let walked = walk(trace, selection, &mut view);
    // What came before a damaged chunk is good, and is still shown.
    if matches!(walked, Ok(()) | Err(Error::Damaged { .. })) {
        if trace.summary().is_none() {
            view.line.remark("the trace is truncated")?;
        }
        view.line.flush()?;
    }
    walked
}

#[derive(Default)]
struct Task {
    /// Its column, and the identity that the column was made from.
    label: Option<(Option<Identity>, String)>,
    cpu: u16,
    depth: usize,
    /// Calls shallower than this were entered before the task's last banner, so their closing braces are named.
    parted_below: usize,
    in_irq: bool,
}

struct Replay<'a> {
    trace: &'a Trace,
    style: Style,
    names: Vec<String>,
    line: Line<'a>,
    /// Entries not yet printed, at most one per vCPU: if the next step is the matching exit, the two fold.
    held: Vec<Call>,
    /// The task that each vCPU's last line showed, and its label.
    running: FxHashMap<u16, (TaskId, String)>,
    tasks: FxHashMap<TaskId, Task>,
    /// Whether the trace has ended, and only its open calls are left to list.
    ended: bool,
}

impl Replay<'_> {
    /// Prints the held entries that `due` picks, as opening braces.
    fn release(&mut self, due: impl Fn(&Call) -> bool) -> io::Result<()> {
        while let Some(index) = self.held.iter().position(&due) {
            let call = self.held.remove(index);
            self.begin(&call, call.cpu, call.identity, None, call.depth + 1)?;
            self.function(&call, "() {");
            self.line.end()?;
        }
        Ok(())
    }

    /// Starts a line about `call`, after any banner and interrupt arrow. The task is then `depth_after` deep.
    fn begin(
        &mut self,
        call: &Call,
        cpu: u16,
        identity: Option<Identity>,
        duration: Option<Nanos>,
        depth_after: usize,
    ) -> io::Result<()> {
        let task = self.tasks.entry(call.task).or_default();
        let stale = task.label.take_if(|(made_from, _)| *made_from != identity).is_some();
        let (_, label) = task.label.get_or_insert_with(|| (identity, columns::task_label(call.task, identity)));

        let (last, last_label) = self.running.entry(cpu).or_insert_with(|| (call.task, label.clone()));
        if *last != call.task && !self.ended {
            self.line.banner(cpu, last_label, label)?;
        }
        if *last != call.task || task.cpu != cpu {
            task.parted_below = task.depth;
        }
        if *last != call.task || task.cpu != cpu || stale {
            *last = call.task;
            last_label.clone_from(label);
        }
        if task.in_irq != call.irq && !self.ended {
            self.line.arrow(cpu, label, call.irq)?;
        }
        (task.cpu, task.depth, task.in_irq) = (cpu, depth_after, call.irq);
        self.line.begin(cpu, label, duration, call.depth);
        Ok(())
    }

    fn function(&mut self, call: &Call, tail: &str) {
        let paint = if call.irq { Paint::Interrupt } else { Paint::Plain };
        self.line.put(paint, &self.names[call.function.0 as usize]);
        self.line.put(Paint::Plain, tail);
        if call.origin == Origin::Branch {
            self.line.comment(Paint::Faint, "source: branch");
        }
        if self.style.callers {
            let caller = self.trace.symbols().show(call.caller).to_string();
            self.line.comment(Paint::Faint, &format!("<-{}", printable(&caller)));
        }
    }
}

impl Visitor for Replay<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.release(|held| held.cpu == call.cpu || held.task == call.task)?;
        self.held.push(*call);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let caveat = match close.ending {
            Ending::Returned => None,
            Ending::Inferred => Some("return inferred"),
            Ending::TaskExited => Some("never returned, the task exited"),
            Ending::Open => Some("still open"),
        };
        if close.ending == Ending::Open && !self.ended {
            self.release(|_| true)?;
            self.line.remark("the trace ends here; the durations below run to its end")?;
            self.ended = true;
        }
        let plain = caveat.is_none() && close.overruns == 0;
        let leaf = self.held.iter().position(|held| plain && held.index == call.index && held.cpu == close.cpu);
        if let Some(index) = leaf {
            self.held.remove(index);
            self.begin(call, call.cpu, call.identity, Some(close.duration), call.depth)?;
            self.function(call, "();");
            return self.line.end();
        }

        self.release(|held| held.cpu == close.cpu || held.task == call.task)?;
        self.begin(call, close.cpu, close.identity, Some(close.duration), call.depth)?;
        self.line.put(Paint::Plain, "}");
        let task = self.tasks.entry(call.task).or_default();
        let parted = call.depth < task.parted_below;
        task.parted_below = task.parted_below.min(call.depth);
        let name = &self.names[call.function.0 as usize];
        match caveat {
            Some(caveat) => self.line.comment(Paint::Warning, &format!("{name}: {caveat}")),
            None if parted => self.line.comment(Paint::Faint, name),
            None => {}
        }
        if close.overruns > 0 {
            let overruns = format!("overruns: {} calls past the depth limit", close.overruns);
            self.line.comment(Paint::Warning, &overruns);
        }
        self.line.end()
    }

    fn branch(&mut self, branch: &Branch, inside: Option<&Call>) -> io::Result<()> {
        let is_gap = matches!(branch.seen, Seen::Gap(_));
        // A gap in a complete record of the guest's branches is one in the graph too. The others are full of gaps.
        let spoils_graph = is_gap && matches!(branch.source, Source::Step | Source::Pt);
        if !self.style.branches && !spoils_graph {
            return Ok(());
        }
        let text = describe(self.trace.symbols(), branch);
        let Some(call) = inside else {
            if spoils_graph {
                self.release(|held| held.cpu == branch.cpu)?;
                self.line.remark(&format!("CPU:{} {text}", branch.cpu))?;
            }
            return Ok(());
        };
        self.release(|held| held.cpu == branch.cpu || held.task == call.task)?;
        let identity = self.tasks.get(&call.task).and_then(|task| task.label.as_ref()).and_then(|label| label.0);
        self.begin(&Call { depth: call.depth + 1, ..*call }, branch.cpu, identity, None, call.depth + 1)?;
        self.line.put(if is_gap { Paint::Warning } else { Paint::Faint }, &format!("/* {text} */"));
        self.line.end()
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let remark = match note {
            Note::Log(line) if self.style.log => printable(line).into(),
            Note::Log(_) => return Ok(()),
            Note::Change(words) => printable(words).into(),
            Note::Lost(cpu) => format!("CPU:{cpu} [LOST 1 EVENTS]"),
            Note::TaskExit(task) => {
                self.tasks.remove(&task);
                return Ok(());
            }
        };
        self.release(|_| true)?;
        self.line.remark(&remark)
    }
}
