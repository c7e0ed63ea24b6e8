//! From calls to lines: what folds into one, and where banners and arrows go.

use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::Style;
use super::columns::{self, Line, Paint, Word};
use crate::branch::{Seen, Source};
use crate::branch_list::describe;
use crate::text::printable;
use crate::value::error_name;
use crate::{Branch, Call, Close, Ending, Identity, Nanos, Note, Origin, SymbolId, Symbols, TaskId, Visitor};

#[derive(Default)]
struct Task {
    cpu: u16,
    depth: usize,
    /// Calls shallower than this were entered before the task's last banner, so their closing braces are named.
    parted_below: usize,
    in_irq: bool,
    identity: Option<Identity>,
}

#[derive(Default)]
struct Cpu {
    /// The task that its last line showed, by its id and its place, and the column for it.
    running: Option<(TaskId, usize, Option<Identity>)>,
    label: Word,
    /// An entry not yet printed: if the next step is the matching exit, the two fold.
    held: Option<Held>,
}

/// A whole call is slow to move about, and is seldom needed.
struct Held {
    index: u64,
    task: TaskId,
    function: SymbolId,
    depth: usize,
    irq: bool,
    /// Unless its line is just its name, under the label that its vCPU has.
    whole: Option<Box<Call>>,
}

/// The view that [`super::write`] uses, for a trace that is still being recorded.
pub struct Replay<W> {
    style: Style,
    symbols: Symbols,
    names: Vec<Word>,
    pub(super) line: Line<W>,
    cpus: Vec<Cpu>,
    tasks: Vec<Task>,
    places: FxHashMap<TaskId, usize>,
    free_places: Vec<usize>,
    /// Whether the trace has ended, and only its open calls are left to list.
    ended: bool,
}

/// Whose line it is, and where.
#[derive(Clone, Copy)]
struct Owner<'a> {
    cpu: u16,
    task: TaskId,
    identity: &'a Option<Identity>,
    irq: bool,
    depth: usize,
}

impl<'a> Owner<'a> {
    #[inline(always)]
    fn of(call: &'a Call) -> Self {
        Self { cpu: call.cpu, task: call.task, identity: &call.identity, irq: call.irq, depth: call.depth }
    }
}

fn name_paint(irq: bool) -> Paint {
    if irq { Paint::Interrupt } else { Paint::Plain }
}

impl<W: Write> Replay<W> {
    /// Starts with the heading.
    pub fn new(style: Style, out: W) -> Self {
        let (symbols, names, cpus, tasks, places, free_places, ended) = Default::default();
        let mut line = Line::new(out, style.colour);
        line.heading();
        Self { style, symbols, names, line, cpus, tasks, places, free_places, ended }
    }

    #[inline(always)]
    fn cpu(&mut self, cpu: u16) -> &mut Cpu {
        if self.cpus.len() <= cpu.into() {
            self.cpus.resize_with(usize::from(cpu) + 1, Cpu::default);
        }
        &mut self.cpus[usize::from(cpu)]
    }

    fn place(&mut self, task: TaskId) -> usize {
        *self.places.entry(task).or_insert_with(|| {
            self.free_places.pop().unwrap_or_else(|| {
                self.tasks.push(Task::default());
                self.tasks.len() - 1
            })
        })
    }

    /// Prints the held entries that `due` picks, as opening braces.
    #[inline(always)]
    fn release(&mut self, due: impl Fn(u16, TaskId) -> bool) -> io::Result<()> {
        for cpu in 0..self.cpus.len() as u16 {
            let Cpu { held, running, .. } = &mut self.cpus[usize::from(cpu)];
            let Some(entry) = held.as_mut().filter(|entry| due(cpu, entry.task)) else { continue };
            let (function, depth, irq, whole) = (entry.function, entry.depth, entry.irq, entry.whole.take());
            *held = None;
            if let Some(call) = whole {
                self.begin(Owner::of(&call), None, depth + 1)?;
                self.function(&call, " {");
            } else if let Some((_, place, _)) = *running {
                self.begin_at(place, (cpu, irq, depth), None, depth + 1)?;
                self.line.word(name_paint(irq), &self.names[function.0 as usize]);
                self.line.put(Paint::Plain, "() {");
            }
            self.line.end()?;
        }
        Ok(())
    }

    /// The place of the owner's task, if its vCPU's column is right for it as it is.
    #[inline(always)]
    fn labelled(&mut self, owner: Owner<'_>) -> Option<usize> {
        let (task, place, identity) = self.cpu(owner.cpu).running.as_ref()?;
        (*task == owner.task && identity == owner.identity).then_some(*place)
    }

    /// The vCPU's column is for another task now, or for another name.
    #[inline(never)]
    fn relabel(&mut self, cpu: u16, task: TaskId, &identity: &Option<Identity>) -> io::Result<usize> {
        let (place, label) = (self.place(task), columns::task_label(task, identity));
        self.tasks[place].identity = identity;
        let before = self.cpu(cpu).running.replace((task, place, identity));
        let last_label = std::mem::replace(&mut self.cpu(cpu).label, label.clone().into());
        if before.is_some_and(|before| before.0 != task) {
            self.tasks[place].parted_below = self.tasks[place].depth;
            if !self.ended {
                self.line.banner(cpu, &last_label, &label)?;
            }
        }
        Ok(place)
    }

    /// Starts a line, after any banner and interrupt arrow. The task is then `depth_after` deep. Gives its place.
    #[inline(always)]
    fn begin(&mut self, owner: Owner<'_>, duration: Option<Nanos>, depth_after: usize) -> io::Result<usize> {
        let place = self.labelled(owner).map_or_else(|| self.relabel(owner.cpu, owner.task, owner.identity), Ok)?;
        self.begin_at(place, (owner.cpu, owner.irq, owner.depth), duration, depth_after).map(|()| place)
    }

    #[inline(always)]
    fn begin_at(
        &mut self,
        place: usize,
        (cpu, irq, depth): (u16, bool, usize),
        duration: Option<Nanos>,
        depth_after: usize,
    ) -> io::Result<()> {
        let (task, label) = (&mut self.tasks[place], &self.cpus[usize::from(cpu)].label);
        if task.cpu != cpu {
            task.parted_below = task.depth;
        }
        if task.in_irq != irq && !self.ended {
            self.line.arrow(cpu, label, irq)?;
        }
        (task.cpu, task.depth, task.in_irq) = (cpu, depth_after, irq);
        self.line.begin(cpu, label, duration, depth);
        Ok(())
    }

    #[inline(always)]
    fn function(&mut self, call: &Call, tail: &str) {
        self.line.word(name_paint(call.irq), &self.names[call.function.0 as usize]);
        if let Some(words) = &call.arguments {
            let arguments =
                self.symbols[call.function].show_arguments(words).map(|(name, value)| format!("{name}={value}"));
            self.line.put(Paint::Plain, &format!("({})", printable(&Vec::from_iter(arguments).join(", "))));
        } else {
            self.line.put(Paint::Plain, "()");
        }
        self.line.put(Paint::Plain, tail);
        if call.origin == Origin::Branch {
            self.line.comment(Paint::Faint, "source: branch");
        }
        if self.style.callers {
            let caller = self.symbols.show(call.caller).to_string();
            self.line.comment(Paint::Faint, &format!("<-{}", printable(&caller)));
        }
    }

    /// The remarks that only a call's end can give.
    #[inline(never)]
    fn outcome(&mut self, call: &Call, close: &Close) {
        let symbol = &self.symbols[call.function];
        let error = close.result.and_then(|word| symbol.error(word));
        if let Some(result) = close.result.and_then(|word| symbol.show_result(word)) {
            let paint = if error.is_some() { Paint::Warning } else { Paint::Faint };
            self.line.comment(paint, &format!("= {}", printable(&result)));
        }
        if let Some(name) = error.filter(|_| close.starts_error).and_then(error_name) {
            self.line.comment(Paint::Warning, &format!("<== {name} starts here"));
        }
        if close.repeats > 0 {
            self.line.comment(Paint::Slow, &format!("{} times", close.repeats + 1));
        }
        for (time, what) in [(close.asleep, "asleep"), (close.interrupted, "in interrupts")] {
            if self.style.split_time && time.0 > 0 {
                self.line.comment(Paint::Faint, &format!("{:.3} us {what}", time.0 as f64 / 1e3));
            }
        }
        if close.overruns > 0 {
            self.line.comment(Paint::Warning, &format!("overruns: {} calls past the depth limit", close.overruns));
        }
    }

    /// A comment on a line of its own, inside `owner.depth` calls.
    fn inside(&mut self, owner: Owner<'_>, paint: Paint, text: &str) -> io::Result<()> {
        self.release(|cpu, task| cpu == owner.cpu || task == owner.task)?;
        self.begin(owner, None, owner.depth)?;
        self.line.put(paint, &format!("/* {text} */"));
        self.line.end()
    }
}

impl<W: Write> Visitor for Replay<W> {
    fn symbols(&mut self, symbols: &Symbols) {
        self.names.extend(
            symbols.iter().skip(self.names.len()).map(|symbol| printable(&symbol.full_name()).into_owned().into()),
        );
        self.symbols = symbols.clone();
    }

    #[inline]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.release(|cpu, task| cpu == call.cpu || task == call.task)?;
        let is_bare = call.arguments.is_none() && call.origin == Origin::Probe && !self.style.callers;
        let whole = (!is_bare || self.labelled(Owner::of(call)).is_none()).then(|| Box::new(call.clone()));
        let Call { index, task, function, depth, irq, .. } = *call;
        self.cpu(call.cpu).held = Some(Held { index, task, function, depth, irq, whole });
        Ok(())
    }

    #[inline]
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let caveat = match close.ending {
            Ending::Returned => None,
            Ending::Inferred => Some("return inferred"),
            Ending::TaskExited => Some("never returned, the task exited"),
            Ending::Open => Some("still open"),
        };
        if close.ending == Ending::Open && !self.ended {
            self.release(|_, _| true)?;
            self.line.remark("the trace ends here; the durations below run to its end")?;
            self.ended = true;
        }
        let plain = caveat.is_none() && close.overruns == 0;
        let held = &mut self.cpu(close.cpu).held;
        if plain && held.as_ref().is_some_and(|held| held.index == call.index) {
            *held = None;
            self.begin(Owner::of(call), Some(close.duration), call.depth)?;
            self.function(call, ";");
        } else {
            self.release(|cpu, task| cpu == close.cpu || task == call.task)?;
            let owner = Owner { cpu: close.cpu, identity: &close.identity, ..Owner::of(call) };
            let place = self.begin(owner, Some(close.duration), call.depth)?;
            self.line.put(Paint::Plain, "}");
            let (task, name) = (&mut self.tasks[place], &self.names[call.function.0 as usize].text);
            let parted = call.depth < task.parted_below;
            task.parted_below = task.parted_below.min(call.depth);
            match caveat {
                Some(caveat) => self.line.comment(Paint::Warning, &format!("{name}: {caveat}")),
                None if parted => self.line.comment(Paint::Faint, name),
                None => {}
            }
        }
        if close.result.is_some() || close.repeats + close.overruns > 0 || self.style.split_time {
            self.outcome(call, close);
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
        let text = describe(&self.symbols, branch);
        let Some(call) = inside else {
            if spoils_graph {
                self.release(|cpu, _| cpu == branch.cpu)?;
                self.line.remark(&format!("CPU:{} {text}", branch.cpu))?;
            }
            return Ok(());
        };
        self.release(|_, task| task == call.task)?;
        let place = self.place(call.task);
        let identity = self.tasks[place].identity;
        let owner = Owner { cpu: branch.cpu, identity: &identity, depth: call.depth + 1, ..Owner::of(call) };
        self.inside(owner, if is_gap { Paint::Warning } else { Paint::Faint }, &text)
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let remark = match note {
            Note::Log(line) if self.style.log => printable(line).into(),
            Note::Change(words) => printable(words).into(),
            Note::Gap(words) => format!("gap: {}", printable(words)),
            Note::Lost(cpu) => format!("CPU:{cpu} [LOST 1 EVENTS]"),
            Note::Damaged(offset) => format!("gap: the chunk at byte {offset} is damaged, and is skipped"),
            Note::Event(at, event) => {
                self.release(|_, task| task == at.task)?;
                let place = self.place(at.task);
                let irq = self.tasks[place].in_irq && at.depth > 0;
                let owner = Owner { cpu: at.cpu, task: at.task, identity: &at.identity, irq, depth: at.depth };
                return self.inside(owner, Paint::Task, &printable(&event.line()));
            }
            Note::TaskExit(task) => {
                // Its vCPU keeps its id, which is never used again, for the next banner.
                let place = self.places.remove(&task);
                place.into_iter().for_each(|place| self.tasks[place] = Task::default());
                self.free_places.extend(place);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.release(|_, _| true)?;
        self.line.remark(&remark)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.release(|_, _| true).and_then(|()| self.line.flush())
    }
}
