//! Measures the time and the memory that each view takes for a trace of 100 M calls in 20,000 tasks.

use crate::guests::RECORD;
use crate::samples::{Samples, print_row};
use crate::workdir::Workdir;

const TASKS: u32 = 20_000;
/// With its fork and its exit, a task then makes about 5,000 calls.
const SYSCALLS_PER_TASK: u32 = 12;
const RUNS: usize = 5;

/// Every view and export. `OTHER` stands for the same trace.
const VIEWS: [&str; 19] = [
    "info --verify",
    "stacks",
    "replay",
    "replay --fold",
    "replay --last 100",
    "replay -t 1ms",
    "report",
    "report --by-task",
    "report --callers kmem_cache_free",
    "report --diff OTHER",
    "report --patches",
    "dump --format jsonl",
    "dump --format branches",
    "dump --format perfetto",
    "dump --format trace-dat",
    "dump --format folded",
    "dump --format flamegraph",
    "dump --format dot",
    "dump --format flamegraph --diff OTHER",
];

/// Compares the views that use the index with `report`.
fn time_seeks(workdir: &Workdir, trace: &str) {
    let milliseconds = |view: &str| workdir.time(&format!("$G {view} {trace}")).seconds * 1e3;
    let runs_of = |view| Samples::from_iter((0..RUNS).map(|_| milliseconds(view)));
    let report = runs_of("report");
    for view in ["info", "stacks", "replay --last 100"] {
        print_row(&format!("`{view}`, {trace}"), "ms", &runs_of(view), "`report`", &report);
    }

    let info = workdir.info(trace);
    let began = info.recording_began_ns.unwrap();
    let ranges = (1..20).map(|step| {
        let start = began + (info.end_ns - began) * step / 20;
        milliseconds(&format!("replay -r {start}ns~{}ns", start + 1_000_000))
    });
    print_row(&format!("`replay -r` of 1 ms, in 19 places, {trace}"), "ms", &ranges.collect(), "`report`", &report);

    let why = Vec::from_iter((0..RUNS).map(|_| workdir.time(&format!("$G why {trace} __x64_sys_wait4"))));
    print_row(
        &format!("`why`, {trace}"),
        "ms",
        &why.iter().map(|run| run.seconds * 1e3).collect(),
        "`report`",
        &report,
    );
    println!("| peak memory of `why`, {trace} | {:.0} MB | | |", why[0].peak_megabytes);
    crate::viewer::against_report(workdir, trace, &report);
}

/// Records the tasks a few at a time on one vCPU, and then all at once on two, and reads each trace with every view.
pub fn views(workdir: &Workdir) {
    workdir.shell("gcc -O2 -Wall -Wextra -Werror -static crowd.c -o crowd");
    let traces = [(20, 1), (TASKS, 2)].map(|(at_once, cpus)| {
        let (trace, command) = (format!("{at_once}-at-once"), format!("./crowd {TASKS} {at_once} {SYSCALLS_PER_TASK}"));
        workdir
            .shell(&format!("$G {RECORD} --host qemu --cpus {cpus} --memory 4G --copy crowd -o {trace} -- {command}"));
        let info = workdir.info(&trace);
        println!(
            "| {trace} | {:.1} M calls in {} tasks | {:.0} MB | |",
            info.calls / 1e6,
            info.tasks,
            info.bytes / 1e6
        );
        time_seeks(workdir, &trace);
        trace
    });
    for view in VIEWS {
        let [few, all] = traces
            .each_ref()
            .map(|trace| workdir.time(&format!("$G {} {trace}", view.replace("OTHER", trace))).peak_megabytes);
        println!("| peak memory of `{view}` | {}: {few:.0} MB | {}: {all:.0} MB | |", traces[0], traces[1]);
    }
}
