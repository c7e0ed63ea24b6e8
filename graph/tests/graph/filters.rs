//! Checks random combinations of filters against a naive model, on traces that have events, log lines and gaps.

use std::collections::BTreeSet;
use std::io;

use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::report::{self, Format, Sort};
use guestgraph_graph::value::{Signature, Type};
use guestgraph_graph::{
    Call, Close, Comm, Ending, Event, Header, Identity, Kind, Location, MemoryFile, Nanos, Note, Origin, Record,
    Selection, Summary, Symbol, SymbolId, TaskId, Trace, Visitor, Writer, walk,
};
use proptest::option::weighted;
use proptest::prelude::*;

use crate::repeatable;

const FUNCTIONS: [&str; 3] = ["a", "b", "c"];
const COMMS: [&str; 2] = ["sh", "cat"];
const TASKS: usize = 3;
const ENOENT: u64 = (-2_i64).cast_unsigned();

#[derive(Clone, Copy, Debug)]
enum Action {
    Enter { function: usize, irq: bool },
    Leave { fails: bool },
    Sleep,
    Rename,
    Event,
    Log,
    Gap,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    task: usize,
    cpu: u16,
    /// The time since the step before.
    delay: u64,
    action: Action,
}

fn any_step() -> impl Strategy<Value = Step> {
    let action = prop_oneof![
        8 => (0..FUNCTIONS.len(), prop::bool::weighted(0.15)).prop_map(|(function, irq)| Action::Enter { function, irq }),
        8 => any::<bool>().prop_map(|fails| Action::Leave { fails }),
        1 => Just(Action::Sleep),
        1 => Just(Action::Rename),
        3 => Just(Action::Event),
        1 => Just(Action::Log),
        1 => Just(Action::Gap),
    ];
    (0..TASKS, 0..2_u16, 1..20_u64, action).prop_map(|(task, cpu, delay, action)| Step { task, cpu, delay, action })
}

fn any_selection() -> impl Strategy<Value = Selection> {
    let rarely = || prop::bool::weighted(0.2);
    let who = (
        weighted(0.3, 0..FUNCTIONS.len()),
        weighted(0.2, 0..COMMS.len()),
        weighted(0.2, 0..TASKS as u32),
        weighted(0.2, 0..2_u16),
    );
    let when = (
        weighted(0.5, 1..300_u64),
        weighted(0.3, (0..600_u64, 1..400_u64)),
        weighted(0.3, 1..4_usize),
        weighted(0.2, 1..12_usize),
    );
    (who, when, [rarely(), rarely(), rarely(), rarely()]).prop_map(
        |(
            (root, comm, pid, cpu),
            (time, range, max_depth, last),
            [no_irqs, errors_only, no_sleep_time, no_irq_time],
        )| Selection {
            roots: root.map(|root| Pattern::new(FUNCTIONS[root])).into_iter().collect(),
            comms: comm.map(|comm| COMMS[comm].into()).into_iter().collect(),
            pids: pid.into_iter().collect(),
            cpus: cpu.into_iter().collect(),
            min_duration: Nanos(time.unwrap_or(0)),
            range: range.map(|(start, len)| Nanos(start)..Nanos(start + len)),
            max_depth,
            last,
            no_irqs,
            errors_only,
            no_sleep_time,
            no_irq_time,
            ..Selection::default()
        },
    )
}

/// Where and when a call was entered, or a note was made.
#[derive(Clone, Debug)]
struct Place {
    time: u64,
    cpu: u16,
    task: usize,
    comm: &'static str,
    /// The indices of the calls that the task has open, outermost first. A call is the last of its own.
    stack: Vec<usize>,
}

#[derive(Debug)]
struct ModelCall {
    place: Place,
    function: &'static str,
    irq: bool,
    /// This is `None` for a call that is still open at the end.
    end: Option<u64>,
    fails: bool,
    /// The parts of its duration that it spent off the CPU, and on it in interrupts.
    off_cpu: u64,
    in_irq: u64,
}

#[derive(Default)]
struct Model {
    calls: Vec<ModelCall>,
    /// Each note, and whether it is an event.
    notes: Vec<(Place, bool)>,
    end: u64,
}

#[derive(Clone, Default)]
struct ModelTask {
    stack: Vec<usize>,
    renames: usize,
    is_off_cpu: bool,
}

impl Model {
    fn pass_time(&mut self, tasks: &[ModelTask], delay: u64) {
        self.end += delay;
        for task in tasks {
            let in_irq = task.stack.last().is_some_and(|&top| self.calls[top].irq);
            for &open in &task.stack {
                self.calls[open].off_cpu += delay * u64::from(task.is_off_cpu);
                self.calls[open].in_irq += delay * u64::from(in_irq && !task.is_off_cpu);
            }
        }
    }

    /// Returns the model of `steps`, and their trace.
    fn run(steps: &[Step]) -> (Self, Trace) {
        let file = MemoryFile::default();
        let mut writer = Writer::new(file.clone(), &Header { cpus: 2, ..Header::default() }).unwrap();
        for name in FUNCTIONS {
            let signature = Some(Signature { parameters: Vec::new(), result: Type::Signed(4) });
            writer.define(Symbol { name: name.into(), signature, ..Symbol::default() });
        }
        let mut model = Self::default();
        let mut tasks = vec![ModelTask::default(); TASKS];
        for &Step { task: pid, cpu, delay, action } in steps {
            model.pass_time(&tasks, delay);
            let (task, time) = (&mut tasks[pid], model.end);
            task.renames += usize::from(matches!(action, Action::Rename));
            let comm = COMMS[(pid + task.renames) % COMMS.len()];
            let mut place = Place { time, cpu, task: pid, comm, stack: task.stack.clone() };

            let mut kinds = vec![Kind::Name(Identity { pid: pid as u32, comm: Comm::new(comm.as_bytes()) })];
            if matches!(action, Action::Enter { .. } | Action::Leave { .. }) && std::mem::take(&mut task.is_off_cpu) {
                kinds.push(Kind::On);
            }
            match action {
                Action::Enter { function, irq } => {
                    let irq = irq || task.stack.last().is_some_and(|&parent| model.calls[parent].irq);
                    let caller = Location { symbol: None, offset: 0 };
                    kinds.push(Kind::Enter { function: SymbolId(function as u32), caller, irq, origin: Origin::Probe });
                    task.stack.push(model.calls.len());
                    place.stack = task.stack.clone();
                    let function = FUNCTIONS[function];
                    model.calls.push(ModelCall {
                        place,
                        function,
                        irq,
                        end: None,
                        fails: false,
                        off_cpu: 0,
                        in_irq: 0,
                    });
                }
                Action::Leave { fails } if !task.stack.is_empty() => {
                    let call = &mut model.calls[task.stack.pop().unwrap()];
                    (call.end, call.fails) = (Some(time), fails);
                    kinds.extend([Kind::Result(if fails { ENOENT } else { 0 }), Kind::Leave(Ending::Returned)]);
                }
                Action::Sleep if !task.stack.is_empty() && !task.is_off_cpu => {
                    task.is_off_cpu = true;
                    kinds.push(Kind::Off);
                }
                Action::Event => {
                    kinds.push(Kind::Event(Box::new(Event {
                        name: "e".into(),
                        fields: Vec::new(),
                        text: String::new(),
                    })));
                    model.notes.push((place, true));
                }
                Action::Log | Action::Gap => {
                    let kind = if matches!(action, Action::Log) { Kind::Log("".into()) } else { Kind::Gap("".into()) };
                    writer.push(Record::new(Nanos(time), 0, TaskId(0), kind));
                    model.notes.push((place, false));
                }
                _ => {}
            }
            for kind in kinds {
                writer.push(Record::new(Nanos(time), cpu, TaskId(pid as u32 + 1), kind));
            }
        }
        model.pass_time(&tasks, 1);
        writer.finish(&Summary { end_ns: model.end, ..Summary::default() }).unwrap();
        (model, Trace::from_bytes(file.to_vec()).unwrap())
    }

    fn duration(&self, call: &ModelCall, selection: &Selection) -> u64 {
        call.end.unwrap_or(self.end)
            - call.place.time
            - call.off_cpu * u64::from(selection.no_sleep_time)
            - call.in_irq * u64::from(selection.no_irq_time)
    }

    /// Applies the filters that calls and events have in common.
    fn keeps(&self, place: &Place, selection: &Selection) -> bool {
        let mut functions = place.stack.iter().map(|&open| self.calls[open].function);
        let in_irq = place.stack.last().is_some_and(|&top| self.calls[top].irq);
        selection.roots.iter().all(|root| functions.any(|function| root.to_string() == function))
            && selection.comms.iter().all(|comm| comm == place.comm)
            && selection.pids.iter().all(|&pid| pid as usize == place.task)
            && selection.cpus.iter().all(|&cpu| cpu == place.cpu)
            && !(in_irq && (selection.no_irqs || selection.no_irq_time))
    }

    fn expect(&self, selection: &Selection) -> Shown {
        let (start, end) = selection.range.as_ref().map_or((0, u64::MAX), |range| (range.start.0, range.end.0));
        let mut shown = BTreeSet::new();
        for (index, call) in self.calls.iter().enumerate() {
            let depth = call.place.stack.iter().filter(|open| shown.contains(*open)).count();
            if self.keeps(&call.place, selection)
                && selection.max_depth.is_none_or(|limit| depth < limit)
                && self.duration(call, selection) >= selection.min_duration.0
                && (call.place.time < end && call.end.unwrap_or(self.end) >= start)
                && (call.fails || !selection.errors_only)
            {
                shown.insert(index);
            }
        }

        let mut notes_from = start;
        if let Some(&first) = selection.last.and_then(|count| shown.iter().nth_back(count - 1)) {
            let first_time = self.calls[first].place.time;
            let is_late =
                |index: &&usize| **index >= first || self.calls[**index].end.is_some_and(|end| end > first_time);
            let enclosing: BTreeSet<&usize> =
                shown.iter().filter(is_late).flat_map(|&late| &self.calls[late].place.stack).collect();
            shown = shown.iter().filter(|index| enclosing.contains(index)).copied().collect();
            notes_from = notes_from.max(first.checked_sub(1).map_or(0, |before| self.calls[before].place.time));
        }

        let mut expected = Shown::default();
        for &index in &shown {
            let call = &self.calls[index];
            let depth = call.place.stack.iter().filter(|open| shown.contains(*open)).count() - 1;
            expected.calls.insert((index as u64, depth, self.duration(call, selection)));
        }
        for (place, is_event) in self.notes.iter().filter(|(place, _)| (notes_from..end).contains(&place.time)) {
            if *is_event && (selection.errors_only || !self.keeps(place, selection)) {
                continue;
            }
            let encloses = |index: &&usize| {
                let call = &self.calls[**index];
                (call.place.time..call.end.unwrap_or(u64::MAX)).contains(&place.time)
                    && (!is_event || call.place.task == place.task)
            };
            expected.notes.push((place.time, shown.iter().filter(encloses).map(|&index| index as u64).collect()));
        }
        expected
    }
}

/// What a walk shows.
#[derive(Debug, Default, PartialEq)]
struct Shown {
    /// The index, depth and duration of each call.
    calls: BTreeSet<(u64, usize, u64)>,
    /// The time of each note, and the calls that it is shown inside. For an event, those are its own task's.
    notes: Vec<(u64, BTreeSet<u64>)>,
    open: BTreeSet<(TaskId, u64)>,
}

impl Visitor for Shown {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        assert!(self.open.insert((call.task, call.index)));
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        assert!(self.open.remove(&(call.task, call.index)));
        self.calls.insert((call.index, call.depth, close.duration.0));
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        let mut open = self.open.clone();
        match note {
            Note::Event(moment, _) => {
                open.retain(|&(task, _)| task == moment.task);
                assert_eq!(moment.depth, open.len());
            }
            Note::Log(_) | Note::Gap(_) => {}
            _ => return Ok(()),
        }
        self.notes.push((time.0, open.into_iter().map(|(_, index)| index).collect()));
        Ok(())
    }
}

fn show(trace: &Trace, selection: &Selection) -> Shown {
    let mut shown = Shown::default();
    walk(trace, selection, &mut shown).unwrap();
    shown
}

/// Collects the calls in which errors are said to start.
#[derive(Default)]
struct Origins(BTreeSet<u64>);

impl Visitor for Origins {
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.0.extend(close.starts_error.then_some(call.index));
        Ok(())
    }
}

proptest! {
    #![proptest_config(repeatable(1500))]

    #[test]
    fn every_combination_of_filters_shows_what_the_model_does(
        steps in prop::collection::vec(any_step(), 0..80),
        selection in any_selection(),
    ) {
        let (model, trace) = Model::run(&steps);
        let expected = model.expect(&selection);
        prop_assert_eq!(&show(&trace, &selection), &expected);

        // The total of a report is the time of the outermost calls.
        let mut json = Vec::new();
        report::functions(&trace, &selection, Sort::Total, false).unwrap().write(Format::Json, &mut json).unwrap();
        let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
        let total: u64 = expected.calls.iter().filter(|&&(_, depth, _)| depth == 0).map(|(.., duration)| duration).sum();
        prop_assert_eq!((&json["calls"], &json["total_ns"]), (&expected.calls.len().into(), &total.into()));

        // Folding leaves out calls and nothing else.
        if selection.last.is_none() {
            let folded = show(&trace, &Selection { fold: true, ..selection.clone() });
            prop_assert!(folded.calls.is_subset(&expected.calls));
            prop_assert!(folded.notes.iter().map(|(time, _)| time).eq(expected.notes.iter().map(|(time, _)| time)));
        }

        // No other filter moves the place where an error starts.
        if selection.errors_only {
            let [mut filtered, mut all] = [Origins::default(), Origins::default()];
            walk(&trace, &selection, &mut filtered).unwrap();
            walk(&trace, &Selection { errors_only: true, roots: selection.roots, ..Selection::default() }, &mut all).unwrap();
            prop_assert!(filtered.0.is_subset(&all.0));
        }
    }
}
