//! Turns calls into lines. A call with no callees takes one line, so each entry is held back until the next step is known.

use std::io::{self, Write};

use super::Style;
use super::layout::{Layout, LineKind, Owner, Placement, TaskIndex};
use super::printer::{Colour, Label, Printer};
use crate::branch::{Seen, Source};
use crate::branch_list::describe;
use crate::lines::SourceTree;
use crate::text::printable;
use crate::trace::{Delays, Order};
use crate::value::{error_name, join};
use crate::walk::{PlainCalls, Run};
use crate::{Branch, Call, Close, Ending, Event, Moment, Nanos, Note, Origin, SymbolId, Symbols, TaskId, Visitor};

/// An entry that has not been printed yet. If its vCPU's next step is the matching exit, the two share a line.
struct PendingEntry {
    index: u64,
    task: TaskId,
    function: SymbolId,
    depth: usize,
    irq: bool,
    form: Form,
}

enum Form {
    /// The line is just the function's name, under the label that the vCPU already has. Most lines are.
    NameOnly(TaskIndex),
    /// The line needs the whole call, which is slow to copy.
    Full(Box<Call>),
}

/// The task of a run of plain calls, and where its next entry goes.
#[derive(Clone, Copy, Default)]
struct RunState {
    task: TaskId,
    index: TaskIndex,
    placement: Placement,
}

/// The visitor behind [`write`](super::write). Use it directly for a trace that is still being recorded.
pub struct Replay<W> {
    style: Style,
    symbols: Symbols,
    /// The escaped name of each symbol.
    names: Vec<Label>,
    layout: Layout<W>,
    /// The pending entry of each vCPU.
    pending: Vec<Option<PendingEntry>>,
    /// Where the lines at which errors start are read from.
    pub(super) source: Option<SourceTree>,
    /// With these, time off the CPU is split into runnable and blocked.
    pub(super) delays: Option<Delays>,
    run: RunState,
}

fn name_colour(irq: bool) -> Colour {
    if irq { Colour::Interrupt } else { Colour::Plain }
}

impl<W: Write> Replay<W> {
    /// Makes a view that writes to `out`, starting with the heading.
    pub fn new(style: Style, out: W) -> Self {
        let mut printer = Printer::new(out, style.colour, style.timestamps);
        printer.heading();
        Self {
            style,
            symbols: Symbols::default(),
            names: Vec::new(),
            layout: Layout::new(printer),
            pending: Vec::new(),
            source: None,
            delays: None,
            run: RunState::default(),
        }
    }

    pub(super) fn printer(&mut self) -> &mut Printer<W> {
        &mut self.layout.printer
    }

    /// Returns whether the style adds nothing to the line of an entry.
    #[inline(always)]
    fn has_bare_entries(&self) -> bool {
        !(self.style.callers || self.style.lines || self.style.timestamps)
    }

    #[inline(always)]
    fn pending_on(&mut self, cpu: u16) -> &mut Option<PendingEntry> {
        let cpu = usize::from(cpu);
        if self.pending.len() <= cpu {
            self.pending.resize_with(cpu + 1, || None);
        }
        &mut self.pending[cpu]
    }

    /// Prints as opening braces the pending entries whose vCPU and task pass `is_due`.
    #[inline(always)]
    fn print_pending(&mut self, is_due: impl Fn(u16, TaskId) -> bool) -> io::Result<()> {
        for cpu in 0..self.pending.len() as u16 {
            let Some(entry) = self.pending[usize::from(cpu)].take_if(|entry| is_due(cpu, entry.task)) else { continue };
            match entry.form {
                Form::NameOnly(task) => {
                    let placement = Placement { cpu, irq: entry.irq, depth: entry.depth };
                    self.layout.begin_labelled_line(task, placement, LineKind::Open)?;
                    self.layout.printer.label(name_colour(entry.irq), &self.names[entry.function.0 as usize]);
                    self.printer().plain("() {");
                }
                Form::Full(call) => {
                    self.printer().time = call.real_start;
                    self.layout.begin_line(Owner::of(&call), LineKind::Open)?;
                    self.print_call(&call, " {");
                }
            }
            self.printer().end_line()?;
        }
        Ok(())
    }

    /// Prints a call's function and arguments, then `suffix`, and then the comments that are known at its entry.
    #[inline(always)]
    fn print_call(&mut self, call: &Call, suffix: &str) {
        let printer = &mut self.layout.printer;
        printer.label(name_colour(call.irq), &self.names[call.function.0 as usize]);
        if call.arguments.is_some() || call.values.is_some() {
            let mut values = self.symbols.values(call);
            let text = match &self.symbols[call.function].syscall {
                Some(syscall) => {
                    let fetched = syscall.split(&values).1.iter().filter(|value| !value.is_from_return);
                    let parts = [syscall.show_arguments(&values), join(fetched, ", ")];
                    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(", ")
                }
                None => {
                    values.retain(|value| !value.is_from_return);
                    join(&values, ", ")
                }
            };
            printer.plain(&format!("({})", printable(&text)));
        } else {
            printer.plain("()");
        }
        printer.plain(suffix);
        if call.origin == Origin::Branch {
            printer.comment(Colour::Faint, "source: branch");
        }
        if self.style.callers {
            let caller = self.symbols.show_distinct(call.caller);
            printer.comment(Colour::Faint, &format!("<-{}", printable(&caller)));
        }
        if self.style.lines
            && let Some(site) = self.symbols.call_site(call)
        {
            let text = if site.certain { format!("from {site}") } else { "by a tail call".into() };
            printer.comment(Colour::Faint, &text);
        }
    }

    #[inline(always)]
    fn print_closing_brace(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.print_pending(|cpu, task| cpu == close.cpu || task == call.task)?;
        let placement = Placement { cpu: close.cpu, irq: call.irq, depth: call.depth };
        let owner = Owner { task: call.task, identity: &close.identity, placement };
        self.printer().time = close.real_end;
        let task = self.layout.begin_line(owner, LineKind::Close(close.duration))?;
        let needs_name = self.layout.close_brace(task, call.depth);

        let printer = &mut self.layout.printer;
        printer.plain("}");
        let name = &self.names[call.function.0 as usize].text;
        let caveat = match close.ending {
            Ending::Returned => None,
            Ending::Inferred => Some("return inferred"),
            Ending::TaskExited => Some("never returned, the task exited"),
            Ending::Open => Some("still open"),
        };
        if let Some(caveat) = caveat {
            printer.comment(Colour::Warning, &format!("{name}: {caveat}"));
        } else if needs_name {
            printer.comment(Colour::Faint, name);
        }
        Ok(())
    }

    /// Prints the comments that are known only at a call's end.
    #[inline(never)]
    fn print_outcome(&mut self, call: &Call, close: &Close) {
        let printer = &mut self.layout.printer;
        let symbol = &self.symbols[call.function];
        let error = close.result.and_then(|word| symbol.error(word));
        let colour = if error.is_some() { Colour::Warning } else { Colour::Faint };
        let values = if symbol.values.is_empty() { Vec::new() } else { self.symbols.values(call) };
        let mut fetched = &values[..];
        if let Some(syscall) = symbol.syscall.as_ref().filter(|_| close.result.is_some()) {
            printer.comment(colour, &printable(&syscall.line(&values, close.result)));
            fetched = syscall.split(&values).1;
        } else if let Some(result) = close.result.and_then(|word| symbol.show_result(word)) {
            printer.comment(colour, &format!("= {}", printable(&result)));
        }
        if fetched.iter().any(|value| value.is_from_return) {
            printer
                .comment(Colour::Faint, &printable(&join(fetched.iter().filter(|value| value.is_from_return), ", ")));
        }
        if let Some(site) = self.symbols.return_site(call, close).filter(|_| self.style.lines) {
            printer.comment(Colour::Faint, &format!("returns at {site}"));
        }
        if close.starts_error
            && let Some(name) = error.and_then(error_name)
        {
            printer.comment(Colour::Warning, &format!("<== {name} starts here"));
        }
        if close.repeats > 0 {
            printer.comment(Colour::Highlight, &format!("{} times", close.repeats + 1));
        }
        let off_cpu = match self.delays.as_ref().map(|delays| delays.runnable(call, close)) {
            Some(runnable) => [(close.asleep.since(runnable), "blocked"), (runnable, "runnable")],
            None => [(close.asleep, "off CPU"), (Nanos(0), "")],
        };
        for (time, label) in off_cpu.into_iter().chain([(close.interrupted, "in interrupts")]) {
            if self.style.split_time && time.0 > 0 {
                printer.comment(Colour::Faint, &format!("{:.3} us {label}", time.0 as f64 / 1e3));
            }
        }
        if close.overruns > 0 {
            printer.comment(Colour::Warning, &format!("overruns: {} calls past the depth limit", close.overruns));
        }
    }

    /// Prints the source of the line that `call` returned at, if the file is at hand.
    #[cold]
    fn print_source(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some((source, site)) = self.source.as_mut().zip(self.symbols.return_site(call, close)) else {
            return Ok(());
        };
        let show = |(number, text): (u32, &str)| {
            printable(&format!("{}:{number}: {}", site.line.file, text.trim())).into_owned()
        };
        let placement = Placement { cpu: close.cpu, irq: call.irq, depth: call.depth + 1 };
        for line in Vec::from_iter(source.excerpt(site).into_iter().map(show)) {
            self.print_comment_line(
                close.real_end,
                Owner { task: call.task, identity: &close.identity, placement },
                Colour::Highlight,
                &line,
            )?;
        }
        Ok(())
    }

    /// Prints a comment on a line of its own, among a task's calls.
    fn print_comment_line(&mut self, time: Nanos, owner: Owner<'_>, colour: Colour, text: &str) -> io::Result<()> {
        self.print_pending(|cpu, task| cpu == owner.placement.cpu || task == owner.task)?;
        self.printer().time = time;
        self.layout.begin_line(owner, LineKind::Comment)?;
        self.printer().coloured(colour, &format!("/* {text} */"));
        self.printer().end_line()
    }

    fn print_event(&mut self, moment: &Moment, event: &Event) -> io::Result<()> {
        self.print_pending(|_, task| task == moment.task)?;
        let irq = self.layout.task(moment.task).in_irq && moment.depth > 0;
        let placement = Placement { cpu: moment.cpu, irq, depth: moment.depth };
        let owner = Owner { task: moment.task, identity: &moment.identity, placement };
        self.print_comment_line(moment.real_time, owner, Colour::Task, &printable(&event.line()))
    }

    /// Prints a line that concerns every vCPU.
    fn print_remark(&mut self, text: &str) -> io::Result<()> {
        self.print_pending(|_, _| true)?;
        self.printer().remark(text)
    }
}

impl<W: Write> Visitor for Replay<W> {
    fn symbols(&mut self, symbols: &Symbols) {
        for id in symbols.ids().skip(self.names.len()) {
            self.names.push(Label::new(printable(&symbols.label(id)).into()));
        }
        self.symbols = symbols.clone();
    }

    fn wants_return_sites(&self) -> bool {
        self.style.lines
    }

    fn allows_skipping(&self) -> bool {
        true
    }

    #[inline]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.print_pending(|cpu, task| cpu == call.cpu || task == call.task)?;
        let has_values = call.arguments.is_some() || call.values.is_some();
        let is_name_only = !has_values && call.origin == Origin::Probe && self.has_bare_entries();
        let form = match self.layout.if_labelled(Owner::of(call)) {
            Some(task) if is_name_only => Form::NameOnly(task),
            _ => Form::Full(Box::new(call.clone())),
        };
        let Call { index, task, function, depth, irq, .. } = *call;
        *self.pending_on(call.cpu) = Some(PendingEntry { index, task, function, depth, irq, form });
        Ok(())
    }

    #[inline]
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if close.ending == Ending::Open && !self.layout.has_ended {
            self.print_remark("the trace ends here; the durations below run to its end")?;
            self.layout.has_ended = true;
        }
        let pending = self.pending_on(close.cpu);
        let is_leaf = pending.as_ref().is_some_and(|entry| entry.index == call.index);
        if is_leaf && close.ending == Ending::Returned && close.overruns == 0 {
            *pending = None;
            self.printer().time = call.real_start;
            self.layout.begin_line(Owner::of(call), LineKind::Close(close.duration))?;
            self.print_call(call, ";");
        } else {
            self.print_closing_brace(call, close)?;
        }
        let has_values = close.result.is_some() || call.return_values.is_some();
        if has_values || close.repeats > 0 || close.overruns > 0 || self.style.split_time || self.style.lines {
            self.print_outcome(call, close);
        }
        self.printer().end_line()?;
        if close.starts_error && self.style.lines { self.print_source(call, close) } else { Ok(()) }
    }

    fn branch(&mut self, branch: &Branch, inside: Option<&Call>) -> io::Result<()> {
        let is_gap = matches!(branch.seen, Seen::Gap(_));
        // These two sources record every branch of the guest, so their gaps are gaps in the graph too. The other sources
        // are always full of gaps.
        let is_gap_in_graph = is_gap && matches!(branch.source, Source::Step | Source::Pt);
        if !self.style.branches && !is_gap_in_graph {
            return Ok(());
        }
        let text = describe(&self.symbols, branch, self.style.lines);
        let Some(call) = inside else {
            if is_gap_in_graph {
                self.print_pending(|cpu, _| cpu == branch.cpu)?;
                self.printer().remark(&format!("CPU:{} {text}", branch.cpu))?;
            }
            return Ok(());
        };
        self.print_pending(|_, task| task == call.task)?;
        let identity = self.layout.task(call.task).identity;
        let placement = Placement { cpu: branch.cpu, irq: call.irq, depth: call.depth + 1 };
        let colour = if is_gap { Colour::Warning } else { Colour::Faint };
        self.print_comment_line(branch.time, Owner { task: call.task, identity: &identity, placement }, colour, &text)
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Log(line) if self.style.log => self.print_remark(&printable(line)),
            Note::Change(text) => self.print_remark(&printable(text)),
            Note::Gap(text) => self.print_remark(&format!("gap: {}", printable(text))),
            Note::Warning(moment, title) => {
                self.print_remark(&format!("CPU:{} warning: {}", moment.cpu, printable(title)))
            }
            Note::Lost(cpu) => self.print_remark(&format!("CPU:{cpu} [LOST 1 EVENTS]")),
            Note::Damaged(offset) => {
                self.print_remark(&format!("gap: the chunk at byte {offset} is damaged, and is skipped"))
            }
            Note::Event(moment, event) => self.print_event(moment, event),
            Note::TaskExit(task) => {
                self.layout.forget_task(task);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.print_pending(|_, _| true)?;
        self.printer().flush()
    }
}

impl<W: Write> PlainCalls for Replay<W> {
    const ORDER: Order = Order::ByTime;

    #[inline]
    fn begin_run(&mut self, Run { task, identity, cpu, irq, depth }: Run<'_>) -> bool {
        let placement = Placement { cpu, irq, depth };
        let is_name_only = self.has_bare_entries() && !self.style.split_time;
        let index = self.layout.if_labelled(Owner { task, identity, placement }).filter(|_| is_name_only);
        index.inspect(|&index| self.run = RunState { task, index, placement }).is_some()
    }

    #[inline(always)]
    fn open(&mut self, function: SymbolId) -> io::Result<u32> {
        let RunState { task, index, placement: Placement { cpu, irq, depth } } = self.run;
        self.print_pending(|other, _| other == cpu)?;
        let form = Form::NameOnly(index);
        *self.pending_on(cpu) = Some(PendingEntry { index: u64::MAX, task, function, depth, irq, form });
        self.run.placement.depth += 1;
        Ok(function.0)
    }

    #[inline(always)]
    fn close(&mut self, function: u32, duration: Nanos, _: Nanos) -> io::Result<()> {
        self.run.placement.depth -= 1;
        let RunState { index: task, placement, .. } = self.run;
        let is_leaf = self.pending_on(placement.cpu).take().is_some();
        self.layout.begin_labelled_line(task, placement, LineKind::Close(duration))?;
        let name = &self.names[function as usize];
        if is_leaf {
            self.layout.printer.label(name_colour(placement.irq), name);
            self.layout.printer.plain("();");
        } else {
            self.layout.printer.plain("}");
            if self.layout.close_brace(task, placement.depth) {
                self.layout.printer.comment(Colour::Faint, &name.text);
            }
        }
        self.printer().end_line()
    }

    fn keep_open(&mut self, _: u32, call: &Call) -> io::Result<()> {
        if let Some(entry) = self.pending_on(call.cpu).as_mut().filter(|entry| entry.depth == call.depth) {
            entry.index = call.index;
        }
        Ok(())
    }
}
