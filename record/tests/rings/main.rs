//! Random programs on several vCPUs, whose rings are drained on a thread each and then on one.

// The scripted target has more than these tests need.
#[allow(dead_code)]
mod offline;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::LazyLock;

use guestgraph_graph::info::Info;
use guestgraph_graph::{Header, MemoryFile, Selection, Trace, Writer, jsonl};
use guestgraph_guest::testing::{self, FakeTask, HARDIRQ_COUNT, KernelBuilder, irq_stack_top};
use guestgraph_vmm::inline::Costs;
use guestgraph_vmm::inline::testing::Shape;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use self::offline::{Plan, Recorder};

const FUNCTIONS: [&str; 3] = ["a", "b", "c"];
const CPUS: u16 = 3;
const TASKS: usize = 6;

// The commit words of fetched words and of a context, the distances from other commit words to their slots, and a site's length.
const FETCHED: u64 = 1;
const CONTEXT: u64 = 2;
const SLOT_OFFSET: u64 = 24;
const SITE_LEN: u64 = 5;

static PLAN: LazyLock<Plan> =
    LazyLock::new(|| Plan::new(FUNCTIONS.into_iter().fold(KernelBuilder::linux(), KernelBuilder::function).build()));

#[derive(Clone, Copy, Debug)]
enum Action {
    Call(&'static str),
    Return,
    Interrupt,
    /// The vCPU switches to the task in this place of the table. With `exits`, a new task takes the place of the one that it had.
    Schedule {
        next: usize,
        exits: bool,
    },
    Drain,
}

fn program() -> impl Strategy<Value = Vec<(u16, Action)>> {
    let action = prop_oneof![
        20 => proptest::sample::select(&FUNCTIONS[..]).prop_map(Action::Call),
        18 => Just(Action::Return),
        2 => Just(Action::Interrupt),
        8 => (0..TASKS, prop::bool::weighted(0.1)).prop_map(|(next, exits)| Action::Schedule { next, exits }),
        1 => Just(Action::Drain),
    ];
    proptest::collection::vec((0..CPUS, action), 300..600)
}

/// Writes to the rings what the trampolines would, and notes what each task has called.
struct Guest {
    recorder: Recorder<'static>,
    ticks: u64,
    /// The pid and the depth of each task. Its place gives its address and its stack, which a new task takes over.
    tasks: [(u32, u64); TASKS],
    running: [usize; CPUS as usize],
    /// For each pid, the depth and the name of each call.
    calls: BTreeMap<u64, Vec<(u64, String)>>,
}

impl Guest {
    fn task(&self, cpu: u16) -> (FakeTask, u32, u64) {
        let place = self.running[usize::from(cpu)];
        let (pid, depth) = self.tasks[place];
        (FakeTask::new(place as u32, ""), pid, depth)
    }

    fn push_event(&mut self, cpu: u16, slot: u64, sample_and_site: u64, return_address: u64) {
        self.ticks += 100;
        self.recorder.push(cpu, [slot - SLOT_OFFSET, self.ticks, sample_and_site, u64::from(return_address as u32)]);
    }

    fn enter(&mut self, cpu: u16, name: &str, slot: u64, preempt_count: u32) {
        let (_, pid, depth) = self.task(cpu);
        self.calls.entry(pid.into()).or_default().push((depth, name.into()));
        let site_end = testing::entry_site(&PLAN.kernel, name) + SITE_LEN;
        self.push_event(
            cpu,
            slot,
            site_end << 32 | u64::from(preempt_count),
            testing::return_address_in(&PLAN.kernel, "a"),
        );
    }

    fn call(&mut self, cpu: u16, name: &str) {
        let (task, _, depth) = self.task(cpu);
        self.enter(cpu, name, task.slot(depth), 0);
        self.tasks[self.running[usize::from(cpu)]].1 += 1;
    }

    fn ret(&mut self, cpu: u16) {
        if let (task, _, depth @ 1..) = self.task(cpu) {
            self.push_event(cpu, task.slot(depth - 1), 0, 0);
            self.tasks[self.running[usize::from(cpu)]].1 -= 1;
        }
    }

    fn switch_to(&mut self, cpu: u16, place: usize) {
        self.running[usize::from(cpu)] = place;
        let (task, pid, _) = self.task(cpu);
        self.recorder.push(cpu, [FETCHED, task.address, pid.into(), task.stack]);
        self.recorder.push(cpu, [CONTEXT, u64::from(b't'), 0, irq_stack_top(cpu)]);
        self.call(cpu, if self.calls.contains_key(&pid.into()) { "finish_task_switch" } else { "schedule_tail" });
        self.ret(cpu);
    }

    /// With `is_honest`, no task runs on two vCPUs at once.
    fn take(&mut self, cpu: u16, action: Action, is_honest: bool) {
        match action {
            Action::Call(name) if self.task(cpu).2 < 20 => self.call(cpu, name),
            Action::Return => self.ret(cpu),
            Action::Interrupt => {
                let slot = irq_stack_top(cpu) - 64;
                self.enter(cpu, "c", slot, HARDIRQ_COUNT);
                self.push_event(cpu, slot, 0, 0);
            }
            Action::Schedule { next, exits } if !(is_honest && self.running.contains(&next)) => {
                if exits {
                    self.call(cpu, "do_task_dead");
                    let task = &mut self.tasks[self.running[usize::from(cpu)]];
                    *task = (task.0 + TASKS as u32, 0);
                }
                self.switch_to(cpu, next);
            }
            Action::Drain => self.recorder.drain(),
            _ => {}
        }
    }
}

struct Recorded {
    trace: Trace,
    calls: BTreeMap<u64, Vec<(u64, String)>>,
    parallel_drains: u64,
}

fn record(program: &[(u16, Action)], uses_threads: bool, is_honest: bool) -> Recorded {
    let file = MemoryFile::default();
    let writer = Writer::new(file.clone(), &Header { cpus: CPUS, ..Header::default() }).unwrap();
    let shape = Shape { cpus: CPUS, units: 4096, khz: 1_000_000, time_unit: NonZeroU32::new(10).unwrap() };
    let mut costs = Costs::default();
    (costs.entry, costs.exit, costs.word) = (30, 20, 1);
    let mut recorder = Recorder::new(&PLAN, shape, costs, writer);
    recorder.rings.min_units_for_threads = if uses_threads { 1 } else { u32::MAX };

    let tasks = std::array::from_fn(|place| (place as u32 + 2, 0));
    let mut guest = Guest { recorder, ticks: 1_000_000, tasks, running: [0, 1, 2], calls: BTreeMap::new() };
    (0..CPUS).for_each(|cpu| guest.switch_to(cpu, cpu.into()));
    program.iter().for_each(|&(cpu, action)| guest.take(cpu, action, is_honest));
    guest.recorder.drain();

    let Guest { recorder, calls, .. } = guest;
    let parallel_drains = recorder.rings.parallel_drains;
    let recorded_calls = recorder.finish();
    let trace = Trace::from_bytes(file.to_vec()).unwrap();
    assert_eq!(Info::of(&trace, false).expect("the recorder writes only valid traces").counts.calls, recorded_calls);
    Recorded { trace, calls, parallel_drains }
}

/// Returns each pid's calls.
fn calls_by_pid(trace: &Trace) -> BTreeMap<u64, Vec<Value>> {
    let mut out = Vec::new();
    jsonl::write(trace, &Selection::default(), &mut out).unwrap();
    let mut by_pid = BTreeMap::<_, Vec<_>>::new();
    for line in out.split_inclusive(|&byte| byte == b'\n') {
        let mut call: Value = serde_json::from_slice(line).unwrap();
        // Lanes number their new tasks in the order in which they come to them.
        call["task"].take();
        by_pid.entry(call["pid"].as_u64().unwrap()).or_default().push(call);
    }
    by_pid
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn threads_give_the_graph_of_the_program_and_the_times_of_one_thread(program in program()) {
        let [parallel, serial] = [true, false].map(|uses_threads| record(&program, uses_threads, true));
        prop_assert_eq!(serial.parallel_drains, 0);
        prop_assert!(parallel.parallel_drains > 0 || !program.iter().any(|(_, action)| matches!(action, Action::Drain)));
        prop_assert_eq!(parallel.trace.summary().unwrap().spoiled, 0);

        let calls = calls_by_pid(&parallel.trace);
        let outline = |call: &Value| (call["depth"].as_u64().unwrap(), call["fn"].as_str().unwrap().to_owned());
        let outlines = BTreeMap::from_iter(calls.iter().map(|(&pid, calls)| (pid, Vec::from_iter(calls.iter().map(outline)))));
        prop_assert_eq!(outlines, parallel.calls);
        prop_assert_eq!(calls, calls_by_pid(&serial.trace));
    }

    #[test]
    fn task_on_two_vcpus_at_once_still_gives_a_valid_trace(program in program()) {
        prop_assert!(!calls_by_pid(&record(&program, true, false).trace).is_empty());
    }
}
