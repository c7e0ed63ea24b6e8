//! The hardware sources with no hardware: their real code against a simulated PMU, and their decoders against libipt.

use std::fmt::Write;

use guestgraph_bts::decode::{Flow, Stitcher};
use guestgraph_bts::{self as bts, Cause, Record};

use crate::graph::{Branch, outline};
use crate::harness::{Desk, Finished, run};
use crate::listing::Code;

const TEXT: u64 = 0xffff_ffff_8020_0000;

/// The branches of a stepped run on one vCPU, from where it reaches its link address.
fn stepped(desk: &Desk, scenario: &str) -> Vec<Branch> {
    desk.record(&format!("builtin:{scenario}"), "--cpus 1 --engine none --branches step").exits(0);
    desk.branches().split_off(1)
}

/// What a CPU does for each instruction from `start` up to and including `branch`: its address, and a letter for
/// plain, direct, conditional and taken or not, or indirect.
fn instructions(code: &Code, start: u64, branch: &Branch) -> Vec<(u64, char)> {
    let (from, _) = branch.ends();
    let passed = code.instructions.range(start.min(from)..from);
    let passed = passed.map(|(&address, it)| (address, if it.mnemonic.starts_with('j') { 'n' } else { 'p' }));
    let last = match &*branch.kind {
        "interrupt" => None,
        "conditional" => Some('t'),
        _ => Some(if code.instructions[&from].target.is_some() { 'd' } else { 'i' }),
    };
    passed.chain(last.map(|letter| (from, letter))).collect()
}

/// A desk whose recorder finds a PMU, for the scenario `pattern`.
struct Simulated(Desk);

impl Simulated {
    fn new() -> Self {
        let desk = Desk::new();
        desk.compile("fake_pmu", "-shared -fPIC -lipt -o fake_pmu.so");
        let (code, mut path, mut start) = (Code::of_builtin(&desk), String::new(), u64::MAX);
        for branch in stepped(&desk, "pattern") {
            instructions(&code, start, &branch).iter().for_each(|(at, kind)| _ = writeln!(path, "{at:x} {kind}"));
            start = branch.ends().1;
        }
        desk.write("path", format!("{path}{start:x} p\n"));
        desk.write("intel_pt/type", "8\n");
        desk.write("intel_pt/caps/mtc_periods", "249\n");
        desk.write("intel_pt/tsc_art_ratio", "216:2\n");
        desk.write("intel_bts/type", "9\n");
        Self(desk)
    }

    fn run(&self, words: &str) -> Finished {
        run(self.0.command(words).env("LD_PRELOAD", self.0.path("fake_pmu.so"))).exits(0)
    }

    /// Gives the graph, and the PMU's log.
    fn record(&self, source: &str) -> (String, String) {
        let machine = "-k builtin:pattern --cpus 1 --host native --timeout 400";
        self.run(&format!("record {machine} -g scenario_pattern --branches {source}"));
        self.0.ended("poweroff");
        (outline(&self.0.calls()), self.0.shell("cat pmu.log"))
    }

    /// The same run, stepped.
    fn truth(&self) -> (String, Vec<(u64, u64)>) {
        self.0.record("builtin:pattern", "--cpus 1 -g scenario_pattern --branches step").exits(0);
        (outline(&self.0.calls()), self.0.branches().iter().map(Branch::ends).collect())
    }
}

#[test]
fn simulated_pt_gives_the_stepped_branches_and_graph() {
    let pmu = Simulated::new();
    let (graph, branches) = pmu.truth();
    let (found, log) = pmu.record("pt");
    assert_eq!(found, graph);
    // Timestamps, no return compression, and the shortest period of at least 8 that the PMU has. First for a trial.
    let event = "open type=8 config=0xce00 sample=0 branches=0 exclude=u disabled=1 cpu=-1\nclose disabled\n";
    assert_eq!(log.replace("wrmsr 0x345 0x6\n", ""), event.repeat(2));
    let all: Vec<_> = pmu.0.branches().iter().map(Branch::ends).collect();
    assert!(all.windows(branches.len()).any(|window| window == branches));
}

#[test]
fn simulated_lbr_gives_the_stepped_graph_but_for_its_wraps() {
    let pmu = Simulated::new();
    let (graph, _) = pmu.truth();
    let (found, log) = pmu.record("lbr");
    // The loops over the long component overwrite the record, and with it the calls that they are in.
    let long = "..walk_path ...lib_strcspn ...lookup_name ....lib_hash ...walk_path";
    assert_eq!(found, graph.replace(long, "..walk_path ...lookup_name ...walk_path"));
    assert_ne!(found, graph);
    assert!(pmu.0.run("replay --branches").stdout.contains("/* branches missing (wrap) */"));
    // The format is given before the first run, and nothing claims the hardware for another thread than the vCPU's.
    let writes: Vec<&str> = log.lines().collect();
    assert_eq!(writes[..3], ["wrmsr 0x345 0x6", "wrmsr 0x1d9 0x1", "wrmsr 0x1c8 0x2"]);
    assert!(!log.contains("wrong thread"), "{log}");
}

#[test]
fn simulated_lbr_can_be_attached_and_detached_after_launch() {
    let pmu = Simulated::new();
    let options = "--cpus 1 --host native -g zigzag --control socket --hold";
    let mut recorder = pmu.0.recorder("builtin:pattern", options);
    for (verbs, graph) in [
        (&["attach --source lbr", "go"][..], "zigzag .lib_zig .lib_zag .lib_zig .lib_zag .do_nothing"),
        (&["attach --source lbr", "detach", "go"], "zigzag .do_nothing"),
    ] {
        let running = pmu.0.controlled(recorder.env("LD_PRELOAD", pmu.0.path("fake_pmu.so")));
        verbs.iter().for_each(|verb| _ = pmu.0.ctl(verb));
        running.finish().exits(0);
        assert_eq!(outline(&pmu.0.calls()), graph);
        assert!(!pmu.0.shell("cat pmu.log").contains("wrong thread"));
    }
}

#[test]
fn simulated_host_sources_are_labelled_and_go_under_the_call_that_exited() {
    let pmu = Simulated::new();
    for (source, attributes, gap) in [
        ("bts", "type=9 config=0 sample=0 branches=0 exclude= ", "overflow"),
        ("host-lbr", "type=0 config=0 sample=0x800 branches=0x8 exclude=g ", "wrap"),
    ] {
        let (graph, log) = pmu.record(source);
        assert!(graph.starts_with("scenario_pattern .zigzag ..do_nothing .square_next"), "{graph}");
        assert_eq!(log.matches(&format!("open {attributes}disabled=1 cpu=-1\nclose disabled\n")).count(), 2, "{log}");
        let (gaps, branches): (Vec<_>, Vec<_>) = pmu.0.branches().into_iter().partition(|it| it.gap.is_some());
        assert!(!gaps.is_empty() && gaps.iter().all(|it| it.gap.as_deref() == Some(gap)));
        assert_eq!(pmu.0.info()["vm_exits"], branches.len());
        assert!(branches.iter().all(|it| it.side == "host" && it.from_sym.as_ref().unwrap().ends_with("getpid+0x1")));

        let text = pmu.0.run("replay --branches -g move_disc").exits(0).stdout;
        let lines: Vec<&str> = text.lines().filter(|line| line.contains("getppid+0x0") || line.contains('{')).collect();
        assert!(lines.len() == 9 && lines[0].ends_with("move_disc() {") && lines[1].contains("/* host: "), "{text}");
    }
}

#[test]
fn simulated_pmu_is_picked_by_auto() {
    let pmu = Simulated::new();
    pmu.run("record -k builtin:pattern --cpus 1 --host native -g zigzag --branches auto").says("auto picked pt");
    pmu.0.shell("rm -r intel_pt");
    pmu.run("record -k builtin:pattern --cpus 1 --host native -g zigzag --branches auto").says("auto picked lbr");
}

struct Text(Vec<u8>);

impl bts::Code for Text {
    fn read(&self, address: u64, into: &mut [u8]) -> usize {
        let bytes = self.0.get(address.wrapping_sub(TEXT) as usize..).unwrap_or_default();
        into.iter_mut().zip(bytes).map(|(to, from)| *to = *from).count()
    }
}

#[test]
fn pt_with_exits_and_overflows_decodes_as_libipt_decodes_it() {
    const LOST: usize = 20;
    let desk = Desk::new();
    desk.compile("libipt", "-lipt -o libipt");
    let (code, branches) = (Code::of_builtin(&desk), stepped(&desk, "calls"));
    desk.shell("objcopy -O binary -j .text builtin.elf text");
    // The scenario turns a NOP into a jump, and a decoder has one text. So the stream starts after that.
    let branches = &branches[branches.iter().position(|it| it.to_sym.as_deref() == Some("raise_nmi+0x0")).unwrap()..];

    let (mut start, mut index, mut expected) = (branches[0].ends().1, 1, Vec::new());
    let (mut script, mut next_loss) = (format!("s {start:x}\n"), 300);
    while let Some(branch) = branches.get(index) {
        let ((from, to), steps) = (branch.ends(), instructions(&code, start, branch));
        for &(address, kind) in &steps {
            // Exits fall before instructions of every kind.
            if (address as usize + index).is_multiple_of(23) {
                _ = writeln!(script, "x {address:x}");
            }
            _ = match kind {
                'n' | 't' => writeln!(script, "c {}", u8::from(kind == 't')),
                'i' => writeln!(script, "t {to:x}"),
                _ => Ok(()),
            };
        }
        if branch.kind == "interrupt" {
            _ = writeln!(script, "f {from:x}\nt {to:x}");
        }
        expected.push(Ok((from, to)));
        if index >= next_loss && index + 300 < branches.len() && branch.kind == "return" {
            (index, next_loss) = (index + LOST, index + 300);
            _ = writeln!(script, "o {:x}", branches[index].ends().1);
            expected.push(Err(Cause::Overflow));
        } else if index % 500 == 0 && branch.kind == "return" {
            _ = writeln!(script, "s {to:x}");
        }
        (start, index) = (branches[index].ends().1, index + 1);
    }
    desk.write("script", format!("{script}e {start:x}\n"));
    let reference = desk.shell(&format!("./libipt text {TEXT:x} stream <script"));

    let (text, stream) = (Text(std::fs::read(desk.path("text")).unwrap()), std::fs::read(desk.path("stream")).unwrap());
    let (mut flow, mut bytes) = (Flow::new(None), &stream[..]);
    let ends = |record| match record {
        Record::Branch(branch) => Ok((branch.from, branch.to)),
        Record::Gap(gap) => Err(gap.cause),
    };
    let found: Vec<_> = std::iter::from_fn(|| flow.next(&mut bytes, &text)).map(ends).collect();
    assert!(found == expected && found.iter().filter(|it| it.is_err()).count() >= 5);
    assert!(branches.iter().any(|branch| branch.kind == "interrupt"));

    let as_printed = |(index, record): (usize, &Result<(u64, u64), Cause>)| match record {
        Ok((from, _)) if found.get(index + 1).is_some_and(Result::is_err) => format!("{from:x} 0"),
        Ok((from, to)) => format!("{from:x} {to:x}"),
        Err(cause) => cause.name().into(),
    };
    let (ours, theirs): (Vec<_>, Vec<_>) =
        (found.iter().enumerate().map(as_printed).collect(), reference.lines().collect());
    assert_eq!(ours.iter().zip(&theirs).enumerate().find(|(_, (ours, theirs))| ours != theirs), None);
    assert_eq!(ours.len(), theirs.len());
}

#[test]
fn windows_of_a_stepped_run_stitch_back_together_with_their_wraps_marked() {
    let branches: Vec<(u64, u64)> = stepped(&Desk::new(), "pattern").iter().map(Branch::ends).collect();
    for depth in [16, 32] {
        let (mut stitcher, mut registers, mut top) = (Stitcher::default(), vec![(0, 0); depth], 0);
        let (mut rest, mut wraps) = (&branches[..], 0);
        for length in (0..depth + 9).map(|step| step * 7 % (depth + 9)).cycle() {
            let Some(window) = rest.split_off(..length) else { break };
            let before = registers.clone();
            for &branch in window {
                top = (top + 1) % depth;
                registers[top] = branch;
            }
            stitcher.load(top, &registers);
            // A loop can rewrite the entries that would show a wrap with the same branches.
            let shows =
                (1..=depth - length % depth).any(|it| before[(top + it) % depth] != registers[(top + it) % depth]);
            let (mark, kept) = if shows { (Some(Err(Cause::Wrap)), depth) } else { (None, length % depth) };
            assert!(length >= depth || !shows);
            wraps += usize::from(shows);
            let expected = mark.into_iter().chain(window[length - kept..].iter().map(|&branch| Ok(branch)));
            assert_eq!(Vec::from_iter(&mut stitcher), Vec::from_iter(expected));
        }
        assert!(wraps >= 3);
    }
}
