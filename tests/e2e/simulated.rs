//! Runs the real code of the hardware branch sources against a simulated PMU, and compares it with stepped runs.

use std::fmt::Write;

use crate::branch_decoders::{Effect, executed_instructions, stepped_branches};
use crate::graph::{Branch, outline};
use crate::harness::{Desk, Finished, run};
use crate::listing::Code;

/// Returns the letter that stands for `effect` in the file `path`, which `programs/arch/x86_64/fake_pmu.c` reads.
fn letter(effect: Effect) -> char {
    match effect {
        Effect::Plain => 'p',
        Effect::NotTaken => 'n',
        Effect::Taken => 't',
        Effect::Direct => 'd',
        Effect::Indirect => 'i',
    }
}

/// A working directory in which the recorder finds a PMU. The PMU replays a stepped run of the scenario `pattern`.
struct SimulatedPmu {
    desk: Desk,
}

impl SimulatedPmu {
    fn new() -> Self {
        let desk = Desk::new();
        desk.compile("fake_pmu.so", "arch/x86_64/fake_pmu", "-shared -fPIC -lipt");
        let code = Code::of_builtin(&desk);
        let mut path = String::new();
        let mut start = u64::MAX;
        for branch in stepped_branches(&desk, "pattern") {
            for (address, effect) in executed_instructions(&code, start, &branch) {
                writeln!(path, "{address:x} {}", letter(effect)).unwrap();
            }
            start = branch.ends().1;
        }
        desk.write("path", format!("{path}{start:x} p\n"));
        desk.write("intel_pt/type", "8\n");
        desk.write("intel_pt/caps/mtc_periods", "249\n");
        desk.write("intel_pt/tsc_art_ratio", "216:2\n");
        desk.write("intel_bts/type", "9\n");
        Self { desk }
    }

    fn run(&self, words: &str) -> Finished {
        run(self.desk.command(words).env("LD_PRELOAD", self.desk.path("fake_pmu.so"))).exits(0)
    }

    /// Records with that branch source, and returns the graph's outline and the PMU's log.
    fn record(&self, source: &str) -> (String, String) {
        let machine = "-k builtin:pattern --cpus 1 --host native --timeout 400";
        self.run(&format!("record {machine} -g scenario_pattern --branches {source}"));
        self.desk.ended("poweroff");
        (outline(&self.desk.calls()), self.desk.shell("cat pmu.log"))
    }

    /// Records the same run by stepping, and returns the graph's outline and the ends of each branch.
    fn truth(&self) -> (String, Vec<(u64, u64)>) {
        self.desk.record("builtin:pattern", "--cpus 1 -g scenario_pattern --branches step").exits(0);
        (outline(&self.desk.calls()), self.desk.branches().iter().map(Branch::ends).collect())
    }
}

#[test]
fn simulated_pt_gives_the_stepped_branches_and_graph() {
    let pmu = SimulatedPmu::new();
    let (graph, branches) = pmu.truth();
    let (found, log) = pmu.record("pt");
    assert_eq!(found, graph);
    // The configuration asks for timestamps, no return compression, and the PMU's shortest period of at least 8.
    // The event is opened twice, because the first time only tests that it works.
    let event = "open type=8 config=0xce00 sample=0 branches=0 exclude=u disabled=1 cpu=-1\nclose disabled\n";
    assert_eq!(log.replace("wrmsr 0x345 0x6\n", ""), event.repeat(2));
    let all: Vec<_> = pmu.desk.branches().iter().map(Branch::ends).collect();
    assert!(all.windows(branches.len()).any(|window| window == branches));
}

#[test]
fn simulated_lbr_gives_the_stepped_graph_but_for_its_wraps() {
    let pmu = SimulatedPmu::new();
    let (graph, _) = pmu.truth();
    let (found, log) = pmu.record("lbr");
    // The loops over the path's long component wrap the LBR stack, so the calls that hold those loops are lost.
    let long = "..walk_path ...lib_strcspn ...lookup_name ....lib_hash ...walk_path";
    assert_eq!(found, graph.replace(long, "..walk_path ...lookup_name ...walk_path"));
    assert_ne!(found, graph);
    assert!(pmu.desk.run("replay --branches").stdout.contains("/* branches missing (wrap) */"));
    // The LBR format is set before the vCPU first runs, and only the vCPU's own thread claims the hardware.
    let writes: Vec<&str> = log.lines().collect();
    assert_eq!(writes[..3], ["wrmsr 0x345 0x6", "wrmsr 0x1d9 0x1", "wrmsr 0x1c8 0x2"]);
    assert!(!log.contains("wrong thread"), "{log}");
}

#[test]
fn simulated_lbr_can_be_attached_and_detached_after_launch() {
    let pmu = SimulatedPmu::new();
    let options = "--cpus 1 --host native -g zigzag --control socket --hold";
    let mut recorder = pmu.desk.recorder("builtin:pattern", options);
    for (commands, graph) in [
        (&["attach --source lbr", "go"][..], "zigzag .lib_zig .lib_zag .lib_zig .lib_zag .do_nothing"),
        (&["attach --source lbr", "detach", "go"], "zigzag .do_nothing"),
    ] {
        let running = pmu.desk.controlled(recorder.env("LD_PRELOAD", pmu.desk.path("fake_pmu.so")));
        for command in commands {
            pmu.desk.ctl(command);
        }
        running.finish().exits(0);
        assert_eq!(outline(&pmu.desk.calls()), graph);
        assert!(!pmu.desk.shell("cat pmu.log").contains("wrong thread"));
    }
}

#[test]
fn simulated_host_sources_are_labelled_and_go_under_the_call_that_exited() {
    let pmu = SimulatedPmu::new();
    for (source, attributes, gap) in [
        ("bts", "type=9 config=0 sample=0 branches=0 exclude= ", "overflow"),
        ("host-lbr", "type=0 config=0 sample=0x800 branches=0x8 exclude=g ", "wrap"),
    ] {
        let (graph, log) = pmu.record(source);
        assert!(graph.starts_with("scenario_pattern .zigzag ..do_nothing .square_next"), "{graph}");
        assert_eq!(log.matches(&format!("open {attributes}disabled=1 cpu=-1\nclose disabled\n")).count(), 2, "{log}");
        let (gaps, branches): (Vec<_>, Vec<_>) =
            pmu.desk.branches().into_iter().partition(|branch| branch.gap.is_some());
        assert!(!gaps.is_empty() && gaps.iter().all(|branch| branch.gap.as_deref() == Some(gap)));
        assert_eq!(pmu.desk.info()["vm_exits"], branches.len());
        assert!(
            branches
                .iter()
                .all(|branch| branch.side == "host" && branch.from_sym.as_ref().unwrap().ends_with("getpid+0x1"))
        );

        let text = pmu.desk.run("replay --branches -g move_disc").exits(0).stdout;
        let calls: Vec<&str> = text.split("move_disc() {").skip(1).collect();
        assert_eq!(calls.len(), 3, "{text}");
        for call in calls {
            // A call makes two VM exits. The periodic poll can take the first one's branch before the entry is known,
            // so the tracer's own tests check where that one goes.
            let host_lines = call.lines().filter(|line| line.contains("/* host: ") && line.contains("getppid+0x0"));
            assert!((1..=2).contains(&host_lines.count()), "{text}");
        }
    }
}

#[test]
fn simulated_source_that_opens_but_records_nothing_is_refused() {
    let pmu = SimulatedPmu::new();
    pmu.desk.write("blind", "");
    let with_pmu = |words| run(pmu.desk.command(words).env("LD_PRELOAD", pmu.desk.path("fake_pmu.so")));
    with_pmu("record -k builtin:pattern --cpus 1 --host native --branches bts")
        .exits(125)
        .says("gave 0 of 100 known calls");
}

#[test]
fn simulated_pmu_is_picked_by_auto() {
    let pmu = SimulatedPmu::new();
    pmu.run("record -k builtin:pattern --cpus 1 --host native -g zigzag --branches auto").says("auto picked pt");
    pmu.desk.shell("rm -r intel_pt");
    pmu.run("record -k builtin:pattern --cpus 1 --host native -g zigzag --branches auto").says("auto picked lbr");
}
