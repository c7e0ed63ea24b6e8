//! Measures what it takes to rebuild a call graph, and to read one.

use std::fs::File;

use guestgraph_graph::builder::{Builder, Entry, Position, Sink, Stack};
use guestgraph_graph::{Header, Location, Nanos, Origin, Record, Summary, Symbol, SymbolId, TaskId, Writer};

use crate::guests::{FULL_TRACE, record_everything};
use crate::samples::{Samples, print_row};
use crate::workdir::{Usage, Workdir};

/// The argument that makes this program run [`build_trace`], which is timed as a process of its own.
pub const BUILD_COMMAND: &str = "build";
const BUILT_TRACE: &str = "built.trace";
const RUNS: usize = 3;
const FUNCTIONS: u64 = 2000;
const CALLS_PER_TASK: u64 = 5000;
const MAX_DEPTH: u64 = 32;
/// The stack slot of a task's outermost call.
const TOP_SLOT: u64 = 1000;

/// Compares the speed of two views with that of uftrace's, on as many calls.
pub fn against_uftrace(workdir: &Workdir) {
    if !workdir.contains(FULL_TRACE) {
        record_everything(workdir);
    }
    let calls = workdir.info(FULL_TRACE).calls;
    workdir
        .shell(&format!("gcc -Wall -Wextra -Werror -pg calls.c -o calls; uftrace record --no-libcall ./calls {calls}"));
    let millions = calls / 1e6;
    for view in ["replay", "report"] {
        let mut ours = Samples::default();
        let mut theirs = Samples::default();
        for _ in 0..RUNS {
            ours.push(millions / workdir.time(&format!("$G {view} {FULL_TRACE}")).seconds);
            theirs.push(millions / workdir.time(&format!("uftrace {view} --no-pager")).seconds);
        }
        print_row(&format!("`{view}` of {millions:.1} M calls"), "M calls/s", &ours, "uftrace", &theirs);
    }
}

/// Writes a builder's records to a trace in which each site is a function.
struct TraceSink(Writer);

impl Sink for TraceSink {
    fn function(&mut self, site: u32) -> SymbolId {
        SymbolId(site)
    }

    fn caller(&mut self, offset: u64) -> Location {
        Location { symbol: Some(SymbolId(0)), offset }
    }

    fn push(&mut self, record: Record) {
        self.0.push(record);
    }
}

/// Steps Knuth's linear congruential generator, whose high bits are the random ones.
fn next_random(state: u64) -> u64 {
    state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407)
}

/// Rebuilds a fixed series of random entries and exits into [`BUILT_TRACE`].
pub fn build_trace(calls: u64) {
    let mut sink = TraceSink(Writer::new(File::create(BUILT_TRACE).unwrap(), &Header::default()).unwrap());
    for number in 0..FUNCTIONS {
        sink.0.define(Symbol { name: format!("f{number}"), ..Symbol::default() });
    }
    let mut builder = Builder::new(None);
    let mut at = Position { time: Nanos(0), cpu: 0, task: TaskId(1), stack: Stack::Own, slot: 0, result: None };
    let mut random = 1;
    let mut depth = 0;
    let mut entered = 0;
    while entered < calls {
        random = next_random(random);
        at.time.0 += random >> 56;
        at.slot = TOP_SLOT - depth;
        // The deeper the stack is, the likelier an exit is.
        if (random >> 33) % MAX_DEPTH < depth {
            builder.exit(&Position { slot: at.slot + 1, ..at }, &mut sink);
            depth -= 1;
            continue;
        }
        let entry = Entry {
            at,
            site: ((random >> 40) % FUNCTIONS) as u32,
            return_address: depth,
            identity: None,
            irq: false,
            root: true,
            shown: true,
            alone: false,
            origin: Origin::Probe,
            arguments: None,
            has_values: false,
        };
        builder.enter(&entry, &mut sink);
        depth += 1;
        entered += 1;
        if entered % CALLS_PER_TASK == 0 {
            builder.end_task(&at, &mut sink);
            at.task.0 += 1;
            depth = 0;
        }
    }
    sink.0.finish(&Summary { end_ns: at.time.0, ..Summary::default() }).unwrap();
}

/// What the runs of one command took.
#[derive(Default)]
struct Cost {
    nanos_per_call: Samples,
    peak_megabytes: Samples,
}

impl Cost {
    fn add(&mut self, usage: Usage, calls: u32) {
        self.nanos_per_call.push(usage.seconds * 1e9 / f64::from(calls));
        self.peak_megabytes.push(usage.peak_megabytes);
    }
}

/// What it took to make a trace of one size, and to read it.
#[derive(Default)]
struct TraceCosts {
    build: Cost,
    report: Cost,
}

fn build_and_report(workdir: &Workdir, calls: u32) -> TraceCosts {
    let this_program = std::env::current_exe().unwrap();
    let mut costs = TraceCosts::default();
    for _ in 0..RUNS {
        costs.build.add(workdir.time(&format!("'{}' {BUILD_COMMAND} {calls}", this_program.display())), calls);
        costs.report.add(workdir.time(&format!("$G report {BUILT_TRACE}")), calls);
    }
    assert_eq!(workdir.info(BUILT_TRACE).calls, f64::from(calls));
    costs
}

fn print_scaling(what: &str, large: &Cost, small: &Cost) {
    print_row(&format!("{what} 100 M calls, time"), "ns a call", &large.nanos_per_call, "10 M", &small.nanos_per_call);
    print_row(&format!("{what} 100 M calls, peak memory"), "MB", &large.peak_megabytes, "10 M", &small.peak_megabytes);
}

/// Shows how time and memory grow with the size of a trace.
pub fn rebuild(workdir: &Workdir) {
    let small = build_and_report(workdir, 10_000_000);
    let large = build_and_report(workdir, 100_000_000);
    print_scaling("rebuilding and writing", &large.build, &small.build);
    print_scaling("`report` of", &large.report, &small.report);
}
