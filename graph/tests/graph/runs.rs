//! Makes traces of random runs, with several vCPUs and tasks, and divided in any way.

use std::num::{NonZeroU32, NonZeroUsize};

use guestgraph_graph::value::{Schema, SchemaId, Signature, Type, Value};
use guestgraph_graph::{
    Architecture, Comm, Ending, FileStore, Handover, Header, Identity, Kind, Location, MemoryFile, Nanos, Origin,
    Record, Spacing, Store, Summary, Symbol, SymbolId, TaskId, Trace, Writer,
};
use proptest::prelude::*;
use proptest::sample::select;

pub const FUNCTIONS: [&str; 4] = ["f", "g", "h", "printk"];
const CPUS: usize = 3;
const TASKS: usize = 5;

pub const NO_CHECKPOINTS: Spacing = Spacing { records: usize::MAX, size_ratio: 0 };

/// What a vCPU does next.
#[derive(Clone, Copy, Debug)]
enum Action {
    Enter {
        function: u32,
        irq: bool,
        origin: Origin,
        argument: Option<u64>,
    },
    Leave {
        ending: Ending,
        result: Option<u64>,
    },
    /// It runs the task in this place of the table, unless another vCPU does.
    Switch(usize),
    /// It wakes the task in this place, whether or not that is waiting.
    Wake(usize),
    Rename(&'static str),
    Exit,
    Event,
    Log(&'static str),
    Warning,
    Gap,
    /// These two change only how the records are stored.
    EndSegment,
    ForkOrJoin,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    cpu: usize,
    /// The nanoseconds since the step before, and those that the tracer has taken.
    elapsed: u64,
    cost: u64,
    action: Action,
}

pub fn step() -> impl Strategy<Value = Step> {
    let rarely = |value| prop::option::weighted(0.2, value);
    let origin = select(&[Origin::Probe, Origin::Probe, Origin::Probe, Origin::Branch]);
    let action = prop_oneof![
        30 => (0..FUNCTIONS.len() as u32, prop::bool::weighted(0.1), origin, rarely(0..2u64))
            .prop_map(|(function, irq, origin, argument)| Action::Enter { function, irq, origin, argument }),
        28 => (select(&[Ending::Returned, Ending::Returned, Ending::Returned, Ending::Inferred]), rarely(0..2u64))
            .prop_map(|(ending, result)| Action::Leave { ending, result }),
        8 => (0..TASKS).prop_map(Action::Switch),
        5 => (0..TASKS).prop_map(Action::Wake),
        1 => select(&["sh", "cat"]).prop_map(Action::Rename),
        1 => Just(Action::Exit),
        3 => Just(Action::Event),
        1 => select(&["hello", "[ cut here ]"]).prop_map(Action::Log),
        1 => select(&[Action::Warning, Action::Gap]),
        5 => Just(Action::EndSegment),
        3 => Just(Action::ForkOrJoin),
    ];
    let nanos = |range: std::ops::Range<u64>| prop_oneof![4 => range.clone().prop_map(|units| 10 * units), 1 => range];
    (0..CPUS, nanos(1..400), nanos(0..150), action).prop_map(|(cpu, elapsed, cost, action)| Step {
        cpu,
        elapsed,
        cost,
        action,
    })
}

#[derive(Clone, Default)]
struct Task {
    id: u32,
    /// Whether each open call is in an interrupt.
    open: Vec<bool>,
    /// The end of its records in the lane that has had it last.
    handover: Option<Handover>,
}

/// Writes the records of some steps, as a recorder would.
struct Run {
    writer: Writer,
    lanes: Vec<Writer>,
    tasks: Vec<Task>,
    running: [usize; CPUS],
    time: u64,
    tasks_so_far: u32,
}

impl Run {
    fn push(&mut self, step: &Step, kind: Kind) {
        let has_task = !matches!(kind, Kind::Log(_) | Kind::Gap(_));
        let task = TaskId(if has_task { self.tasks[self.running[step.cpu]].id } else { 0 });
        let record = Record { time: Nanos(self.time), cost: Nanos(step.cost), cpu: step.cpu as u16, task, kind };
        self.lanes.get_mut(step.cpu).unwrap_or(&mut self.writer).push(record);
    }

    fn task(&mut self, step: &Step) -> &mut Task {
        &mut self.tasks[self.running[step.cpu]]
    }

    fn start_task(&mut self, step: &Step) {
        self.tasks_so_far += 1;
        *self.task(step) = Task { id: self.tasks_so_far, ..Task::default() };
        self.rename(step, "sh");
    }

    fn rename(&mut self, step: &Step, comm: &str) {
        let identity = Identity { pid: 100 + self.task(step).id, comm: Comm::new(comm.as_bytes()) };
        self.push(step, Kind::Name(identity));
    }

    fn switch(&mut self, step: &Step, next: usize) {
        if !self.task(step).open.is_empty() {
            self.push(step, Kind::Off);
            // The scheduler's event comes just after its task has left the CPU.
            self.push(step, Kind::Occurrence(SchemaId(0), Box::new([])));
        }
        self.task(step).handover = self.lanes.get(step.cpu).map(Writer::hand_over);
        self.running[step.cpu] = next;
        if let Some((handover, lane)) = self.task(step).handover.take().zip(self.lanes.get_mut(step.cpu)) {
            lane.take_over(handover);
        }
        if !self.task(step).open.is_empty() {
            self.push(step, Kind::On);
        }
    }

    fn join(&mut self) {
        self.writer.join(std::mem::take(&mut self.lanes));
        self.tasks.iter_mut().for_each(|task| task.handover = None);
    }

    fn take(&mut self, step: &Step, is_divided: bool) {
        self.time += step.elapsed;
        if self.task(step).id == 0 {
            self.start_task(step);
        }
        match step.action {
            Action::Enter { function, irq, origin, argument } => {
                let open = &mut self.task(step).open;
                let irq = irq || open.last() == Some(&true);
                open.push(irq);
                if let Some(word) = argument {
                    self.push(step, Kind::Arguments([word].into()));
                    self.push(step, Kind::Values([Value::Number(word)].into()));
                }
                let caller = Location { symbol: Some(SymbolId(0)), offset: step.cost % 3 };
                self.push(step, Kind::Enter { function: SymbolId(function), caller, irq, origin });
            }
            Action::Leave { ending, result } if self.task(step).open.pop().is_some() => {
                result.into_iter().for_each(|word| self.push(step, Kind::Result(word.wrapping_neg())));
                self.push(step, Kind::Leave(ending));
            }
            Action::Switch(next) if !self.running.contains(&next) => self.switch(step, next),
            Action::Wake(other) => self.push(step, Kind::Wakeup(100 + self.tasks[other].id)),
            Action::Rename(comm) => self.rename(step, comm),
            Action::Exit => {
                while self.task(step).open.pop().is_some() {
                    self.push(step, Kind::Leave(Ending::TaskExited));
                }
                self.push(step, Kind::TaskExit);
                self.start_task(step);
            }
            Action::Event => self.push(step, Kind::Occurrence(SchemaId(0), Box::new([]))),
            Action::Log(line) => self.push(step, Kind::Log(line.into())),
            Action::Warning => self.push(step, Kind::Warning("WARNING: here".into())),
            Action::Gap => self.push(step, Kind::Gap("a gap".into())),
            Action::EndSegment if is_divided => {
                // Some lanes compress their own streams, and leave the others to the store.
                self.lanes.iter_mut().skip(step.cpu).for_each(Writer::compress);
                self.join();
                self.writer.flush();
            }
            Action::ForkOrJoin if is_divided && self.lanes.is_empty() => self.lanes = self.writer.fork(CPUS),
            Action::ForkOrJoin if is_divided => self.join(),
            _ => {}
        }
    }
}

/// Returns the trace of `steps`. Without checkpoints it has one stream too, whose segments end only when they are full.
pub fn write(steps: &[Step], spacing: Spacing) -> Vec<u8> {
    write_through(steps, spacing, |file, _| file)
}

/// Does the same through the store that `wrap` puts before the file.
pub fn write_through<S: Store + 'static>(
    steps: &[Step],
    spacing: Spacing,
    wrap: impl FnOnce(FileStore<MemoryFile>, &Header) -> S,
) -> Vec<u8> {
    let (file, header) = (MemoryFile::default(), Header { cpus: CPUS as u16, wakeups: true, ..Header::default() });
    let store = wrap(FileStore::with_spacing(file.clone(), spacing), &header);
    let mut writer = Writer::with_store(store, &header, &Architecture::X86_64).unwrap();
    let is_divided = spacing.records != NO_CHECKPOINTS.records;
    if is_divided {
        writer.set_time_unit(NonZeroU32::new(10).unwrap());
    }
    for name in FUNCTIONS {
        let signature = Some(Signature { parameters: vec![("x".into(), Type::Raw)], result: Type::Signed(8) });
        writer.define(Symbol { name: name.into(), signature, ..Symbol::default() });
    }
    writer.define_event(Schema::new("test:event"));

    let mut run = Run {
        writer,
        lanes: Vec::new(),
        tasks: vec![Task::default(); TASKS],
        running: [0, 1, 2],
        time: 0,
        tasks_so_far: 0,
    };
    steps.iter().for_each(|step| run.take(step, is_divided));
    run.join();
    run.writer.finish(&Summary { end_ns: run.time + 5, ..Summary::default() }).unwrap();
    file.to_vec()
}

pub fn open(bytes: Vec<u8>, threads: usize) -> Trace {
    let mut trace = Trace::from_bytes(bytes).unwrap();
    trace.set_threads(NonZeroUsize::new(threads).unwrap());
    trace
}

/// Returns the steps of a task that blocks in `h` until near the end, while another makes this many calls in `f`. Every `period`
/// of those differ from the ones before.
pub fn long_run(calls: u32, period: u32) -> Vec<Step> {
    let enter = |function| Action::Enter { function, irq: false, origin: Origin::Probe, argument: None };
    let leave = Action::Leave { ending: Ending::Returned, result: None };
    let call = |number: u32| {
        [enter(1 + number / period % 2), leave, Action::EndSegment]
            .into_iter()
            .take(2 + usize::from(number.is_multiple_of(1000)))
    };
    let actions = [enter(2), Action::Switch(3), enter(0)].into_iter().chain((0..calls).flat_map(call));
    let actions = actions.chain([Action::Switch(0), leave]);
    // The times do not compress, so that the segments take most of the file, as they do in a real one.
    let elapsed = |number: u64| 10 * (1 + (number.wrapping_mul(number).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57));
    let step = |(number, action)| match action {
        Action::EndSegment => Step { cpu: 0, elapsed: 0, cost: 0, action },
        _ => Step { cpu: 0, elapsed: elapsed(number), cost: 5, action },
    };
    (0..).zip(actions).map(step).collect()
}
