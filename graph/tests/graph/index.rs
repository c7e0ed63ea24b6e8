//! However a trace is divided into streams, segments and spans, and among threads, every view gives the same bytes.

use std::num::{NonZeroU32, NonZeroUsize};

use guestgraph_graph::export::{self, perfetto, trace_dat};
use guestgraph_graph::info::Info;
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::report::{self, Format, Sort};
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::value::{Schema, SchemaId, Value};
use guestgraph_graph::warnings::Warning;
use guestgraph_graph::{
    Architecture, Comm, Ending, Error, FileStore, Handover, Header, Identity, Kind, Location, MemoryFile, Nanos,
    Origin, Record, Selection, Spacing, Summary, Symbol, SymbolId, TaskId, Trace, Writer, jsonl, replay, walk,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::repeatable;

const FUNCTIONS: [&str; 4] = ["f", "g", "h", "printk"];
const CPUS: usize = 3;
const TASKS: usize = 5;

const NO_CHECKPOINTS: Spacing = Spacing { records: usize::MAX, size_ratio: 0 };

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
struct Step {
    cpu: usize,
    /// The nanoseconds since the step before, and those that the tracer has taken.
    elapsed: u64,
    cost: u64,
    action: Action,
}

fn step() -> impl Strategy<Value = Step> {
    let rarely = |value| prop::option::weighted(0.2, value);
    let origin = select(&[Origin::Probe, Origin::Probe, Origin::Probe, Origin::Branch]);
    let action = prop_oneof![
        30 => (0..FUNCTIONS.len() as u32, prop::bool::weighted(0.1), origin, rarely(0..2u64))
            .prop_map(|(function, irq, origin, argument)| Action::Enter { function, irq, origin, argument }),
        28 => (select(&[Ending::Returned, Ending::Returned, Ending::Returned, Ending::Inferred]), rarely(0..2u64))
            .prop_map(|(ending, result)| Action::Leave { ending, result }),
        8 => (0..TASKS).prop_map(Action::Switch),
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
                result.into_iter().for_each(|word| self.push(step, Kind::Result(word)));
                self.push(step, Kind::Leave(ending));
            }
            Action::Switch(next) if !self.running.contains(&next) => self.switch(step, next),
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
fn write(steps: &[Step], spacing: Spacing) -> Vec<u8> {
    let (file, header) = (MemoryFile::default(), Header { cpus: CPUS as u16, ..Header::default() });
    let mut writer =
        Writer::with_store(FileStore::with_spacing(file.clone(), spacing), &header, &Architecture::X86_64).unwrap();
    let is_divided = spacing.records != NO_CHECKPOINTS.records;
    if is_divided {
        writer.set_time_unit(NonZeroU32::new(10).unwrap());
    }
    FUNCTIONS.iter().for_each(|&name| _ = writer.define(Symbol { name: name.into(), ..Symbol::default() }));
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

fn open(bytes: Vec<u8>, threads: usize) -> Trace {
    let mut trace = Trace::from_bytes(bytes).unwrap();
    trace.set_threads(NonZeroUsize::new(threads).unwrap());
    trace
}

fn replay_of(trace: &Trace, selection: &Selection) -> String {
    let mut out = Vec::new();
    let style = replay::Style { callers: true, log: true, split_time: true, ..replay::Style::default() };
    replay::write(trace, selection, style, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn report_of(trace: &Trace, selection: &Selection, by_task: bool) -> String {
    let mut out = Vec::new();
    report::functions(trace, selection, Sort::Total, by_task).unwrap().write(Format::Json, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// Returns the output of every view.
fn views(trace: &Trace, selection: &Selection) -> Vec<String> {
    let mut texts =
        vec![replay_of(trace, selection), report_of(trace, selection, false), report_of(trace, selection, true)];
    // This is the quick way, and the one that a consumer of a live trace has.
    let (mut quick, mut ordinary) = (Vec::new(), Vec::new());
    replay::write(trace, selection, replay::Style::default(), &mut quick).unwrap();
    walk(trace, selection, &mut replay::Replay::new(replay::Style::default(), &mut ordinary)).unwrap();
    assert_eq!(String::from_utf8(quick).unwrap(), String::from_utf8(ordinary).unwrap());

    let perfetto =
        |trace: &_, selection: &_, out: &mut dyn std::io::Write| perfetto::write(trace, selection, out).map(drop);
    for export in [jsonl::write, export::folded, trace_dat::write, perfetto] {
        let mut out = Vec::new();
        export(trace, selection, &mut out).unwrap();
        texts.push(out.escape_ascii().to_string());
    }
    let info = Info::from_index(trace, true).unwrap();
    texts.push(format!("{:?}", (info.counts, info.warnings, info.log, info.damaged, Warning::all(trace).unwrap())));
    texts.push(serde_json::to_string(&Stacks::of(trace).unwrap()).unwrap());
    texts
}

fn selection() -> impl Strategy<Value = Selection> {
    let sometimes = || prop::bool::weighted(0.2);
    let range = (0..400_000u64, 1..60_000u64).prop_map(|(start, len)| Nanos(start)..Nanos(start + len));
    let later = (prop::option::of(range), prop::option::weighted(0.25, 1..30usize), sometimes(), sometimes());
    (later, [(); 8].map(|()| sometimes())).prop_map(|((range, last, fold, is_slow), flags)| {
        let [no_irqs, raw_time, no_sleep_time, no_irq_time, by_comm, by_cpu, by_root, by_depth] = flags;
        Selection {
            range,
            last,
            fold,
            min_duration: Nanos(if is_slow { 9000 } else { 0 }),
            no_irqs,
            raw_time,
            no_sleep_time,
            no_irq_time,
            comms: Vec::from_iter(by_comm.then(|| "sh".into())),
            cpus: Vec::from_iter(by_cpu.then_some(1)),
            roots: Vec::from_iter(by_root.then(|| Pattern::new("g"))),
            max_depth: by_depth.then_some(2),
            ..Selection::default()
        }
    })
}

proptest! {
    #![proptest_config(repeatable(600))]

    #[test]
    fn views_of_a_divided_trace_equal_those_of_one_serial_pass(
        steps in vec(step(), 100..400),
        selection in selection(),
        records in prop_oneof![Just(1), 1..80usize],
        threads in 1..5usize,
        has_index: bool,
    ) {
        let mut bytes = write(&steps, Spacing { records, size_ratio: 0 });
        if !has_index {
            bytes.pop();
        }
        let (divided, whole) = (open(bytes, threads), open(write(&steps, NO_CHECKPOINTS), 1));
        for (found, expected) in views(&divided, &selection).iter().zip(views(&whole, &selection)) {
            prop_assert_eq!(found, &expected);
        }
    }
}

/// Returns the steps of a task that blocks in `h` until near the end, while another makes this many calls in `f`. Every `period`
/// of those differ from the ones before.
fn long_run(calls: u32, period: u32) -> Vec<Step> {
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

const CLOSE_CHECKPOINTS: Spacing = Spacing { records: 1, size_ratio: 0 };

/// Returns the share of the file that a view has read, with each pass counted.
fn share_read<T>(bytes: &[u8], view: impl Fn(&Trace) -> T) -> f64 {
    let trace = open(bytes.into(), 1);
    view(&trace);
    trace.progress().bytes() as f64 / bytes.len() as f64
}

#[test]
fn views_of_a_part_read_only_that_part() {
    let steps = long_run(800_000, 3);
    let (bytes, whole) = (write(&steps, CLOSE_CHECKPOINTS), open(write(&steps, NO_CHECKPOINTS), 1));
    let range = Selection { range: Some(Nanos(50_000_000)..Nanos(50_010_000)), ..Selection::default() };
    let last = Selection { last: Some(100), fold: true, ..Selection::default() };
    for (selection, max_share) in [(range, 0.02), (last, 0.25)] {
        let expected = replay_of(&whole, &selection);
        assert!(expected.contains("sh-101"), "the blocked task's call is shown");
        let share = share_read(&bytes, |trace| assert_eq!(replay_of(trace, &selection), expected));
        assert!(share < max_share, "{share}");
    }
    assert!(share_read(&bytes, |trace| Stacks::of(trace).unwrap()) < 0.02);
    assert!(
        share_read(&bytes, |trace| assert_eq!(Info::from_index(trace, false).unwrap().counts.calls, 800_002)) < 0.02
    );
}

#[test]
fn last_calls_count_all_of_a_loop_that_began_long_before() {
    let trace = open(write(&long_run(200_000, 150_000), CLOSE_CHECKPOINTS), 1);
    let text = replay_of(&trace, &Selection { last: Some(2), fold: true, ..Selection::default() });
    assert!(text.contains("/* 150000 times */") && text.contains("/* 50000 times */"), "{text}");
}

#[test]
fn damage_gives_the_same_report_on_any_number_of_threads() {
    let whole = write(&long_run(20_000, 3), CLOSE_CHECKPOINTS);
    let intact = report_of(&open(whole.clone(), 1), &Selection::default(), false);
    for (kind, loses_calls) in [(b"GGCG", true), (b"GGCC", false), (b"GGCI", false)] {
        let mut bytes = whole.clone();
        let starts = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(kind)));
        bytes[starts[starts.len() / 2] + 25] ^= 1;
        let [serial, parallel] =
            [1, 4].map(|threads| report_of(&open(bytes.clone(), threads), &Selection::default(), false));
        assert_eq!((&parallel, serial != intact), (&serial, loses_calls));
        assert_eq!(Info::of(&open(bytes, 1), false).unwrap().damaged.len(), 1);
    }
}

#[test]
fn truncated_file_still_has_the_use_of_its_checkpoints() {
    let steps = long_run(200_000, 3);
    let mut bytes = write(&steps, CLOSE_CHECKPOINTS);
    bytes.truncate(bytes.len() * 3 / 4);
    let trace = open(bytes.clone(), 2);
    let calls = Info::of(&trace, false).unwrap().counts.calls;
    assert!(trace.summary().is_none() && (100_000..200_000).contains(&calls));
    assert!(report_of(&trace, &Selection::default(), false).starts_with(&format!("{{\"calls\":{calls},")));
    let open_calls = |trace: &Trace| {
        Vec::from_iter(Stacks::of(trace).unwrap().0.iter().map(|stack| stack.frames[0].function.clone()))
    };
    assert!(share_read(&bytes, |trace| assert_eq!(open_calls(trace), ["h", "f"])) < 0.02);
}

/// Returns `bytes` up to its last checkpoint, with the one before that changed, and its checksums made right again.
fn with_changed_checkpoint(bytes: &[u8], changes: &[(Index, u8)]) -> Option<Vec<u8>> {
    const HEAD_LEN: usize = 20;
    let starts = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"GGCC")));
    let &[start, last] = starts.last_chunk()?;
    let end = start + HEAD_LEN + u32::from_le_bytes(*bytes[start + 4..].first_chunk()?) as usize;
    let mut body = zstd::decode_all(&bytes[start + HEAD_LEN..end]).unwrap();
    changes.iter().for_each(|(index, byte)| *index.get_mut(&mut body) = *byte);

    let stored = zstd::encode_all(&body[..], 1).unwrap();
    let fields = [stored.len() as u32, body.len() as u32, crc32fast::hash(&stored)].map(u32::to_le_bytes);
    let head = [b"GGCC", fields.as_flattened()].concat();
    Some([&bytes[..start], &head, &crc32fast::hash(&head).to_le_bytes(), &stored, &bytes[end..last]].concat())
}

proptest! {
    #![proptest_config(repeatable(1500))]

    #[test]
    fn false_checkpoint_gives_a_result_or_an_error_that_names_damage(
        steps in vec(step(), 100..200),
        selection in selection(),
        changes in vec((any::<Index>(), prop_oneof![0..4u8, any::<u8>()]), 1..3),
    ) {
        let bytes = with_changed_checkpoint(&write(&steps, CLOSE_CHECKPOINTS), &changes);
        prop_assume!(bytes.is_some());
        let (trace, out) = (&open(bytes.unwrap(), 2), &mut std::io::sink());
        for result in [
            replay::write(trace, &selection, replay::Style::default(), out),
            jsonl::write(trace, &selection, out),
            report::functions(trace, &selection, Sort::Total, false).map(drop),
            Stacks::of(trace).map(drop),
            Info::from_index(trace, true).map(drop),
        ] {
            prop_assert!(matches!(result, Ok(()) | Err(Error::Damaged { .. })), "{result:?}");
        }
    }
}
