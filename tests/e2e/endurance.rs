//! Many damaged traces, many killed recorders, and one very long recording.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use guestgraph::graph::Trace;
use rustix::process::Signal;

use crate::graph::Call;
use crate::harness::{Desk, Running, THUNKS, run, wait_for};

/// Gives the same numbers on every run, by Marsaglia's xorshift.
struct Seeded(u64);

impl Seeded {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 as usize % limit
    }
}

fn chunk_starts(trace: &[u8]) -> Vec<usize> {
    const FILE_HEADER_BYTES: usize = 12;
    const CHUNK_HEADER_BYTES: usize = 20;
    let next =
        |&at: &usize| Some(at + CHUNK_HEADER_BYTES + u32::from_le_bytes(*trace.get(at + 4..)?.first_chunk()?) as usize);
    std::iter::successors(Some(FILE_HEADER_BYTES), next).collect()
}

/// Damages `trace` as disks, copies and editors do.
fn damage(trace: &[u8], random: &mut Seeded) -> Vec<u8> {
    let mut bytes = trace.to_vec();
    let start = random.below(bytes.len());
    let span = start..bytes.len().min(start + 1 + random.below(8192));
    let starts = chunk_starts(trace);
    let index = random.below(starts.len() - 1);
    let chunk = starts[index]..starts[index + 1];
    match random.below(8) {
        0 => bytes[start] ^= 1 << random.below(8),
        1 => bytes.truncate(start),
        2 => bytes[span].fill(0),
        3 => bytes[span].fill_with(|| random.below(256) as u8),
        4 => _ = bytes.drain(span),
        5 => _ = bytes.splice(start..start, trace[span].iter().copied()),
        6 => _ = bytes.drain(chunk),
        _ => _ = bytes.splice(chunk.start..chunk.start, trace[chunk].iter().copied()),
    }
    bytes
}

/// What a call is known by, whatever has happened to the calls around it.
fn entry(call: &Call) -> (String, String, u32, u16) {
    (call.name.clone(), call.caller.clone(), call.task, call.cpu)
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn thousand_damaged_traces_are_each_reported_or_read_rightly() {
    let desk = Desk::new();
    let recorder =
        desk.controlled(&mut desk.recorder("builtin:forever", "--control socket --args -l hanoi,move_disc,schedule"));
    wait_for("a trace of many chunks", || {
        (fs::read(desk.path("guestgraph.trace")).unwrap().windows(4).filter(|bytes| bytes == b"GGCG").count() > 8)
            .then_some(())
    });
    desk.ctl("stop");
    recorder.finish().exits(0);
    let whole = fs::read(desk.path("guestgraph.trace")).unwrap();
    let dump = || desk.run("dump --raw-time");
    let calls = |text: &str| Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Call>(line).unwrap()));
    let expected = dump().exits(0).stdout;
    let true_calls: HashSet<_> = calls(&expected).iter().map(|call| (entry(call), call.start_ns)).collect();

    let mut random = Seeded(1);
    for case in 0..1000 {
        desk.write("guestgraph.trace", damage(&whole, &mut random));
        let found = dump();
        assert!(matches!(found.status, Some(0 | 125)), "case {case}: {}", found.stderr);
        assert!(!found.stderr.is_empty() || found.stdout == expected, "case {case} is misread in silence");
        for call in calls(&found.stdout)
            .iter()
            .filter(|call| !format!("{}{}", call.name, call.caller).contains("<lost symbol>"))
        {
            assert!(
                true_calls.contains(&(entry(call), call.start_ns)),
                "case {case} has a call that never was: {call:?}"
            );
        }
        let view = ["replay", "report", "stacks", "info", "dump --format perfetto"][case % 5];
        let finished = desk.run(view);
        assert!(matches!(finished.status, Some(0 | 125)), "case {case}, {view}: {}", finished.stderr);
    }
}

/// Returns the status file of each live process whose working directory is the desk.
fn processes_in(desk: &Desk) -> Vec<String> {
    let directory = desk.path("").canonicalize().unwrap();
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let ours = processes.filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd == directory));
    ours.filter_map(|process| fs::read_to_string(process.join("status")).ok()).collect()
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn two_hundred_killed_recorders_leave_a_readable_trace_and_no_process() {
    let desk = Desk::new();
    desk.record("builtin:pattern", "-o earlier").exits(0);
    let earlier = fs::read(desk.path("earlier")).unwrap();
    let mut random = Seeded(2);
    let mut traces_with_calls = 0;
    for case in 0..200 {
        desk.shell("rm -f guestgraph.trace*; cp earlier guestgraph.trace");
        let (options, longest_ms) = match case % 10 {
            0 => ("--host emulated --control socket", 12_000),
            1..4 => ("--ring 4K --control socket", 1500),
            4 => ("--live", 1500),
            // Some kills must come while the run is still starting.
            5 | 6 => ("--control socket", 60),
            _ => ("", 1500),
        };
        let recorder = Running::start(desk.recorder("builtin:forever", options).env("TMPDIR", desk.path("")));
        std::thread::sleep(Duration::from_micros(random.below(longest_ms * 1000) as u64));
        recorder.signal(Signal::KILL);
        assert_eq!(recorder.finish().status, None, "case {case}");
        wait_for("the recorder's processes to go", || processes_in(&desk).is_empty().then_some(()));
        let names = desk.shell("ls -A");
        assert!(
            names.lines().all(|name| ["earlier", "guestgraph.trace", "guestgraph.trace.old"].contains(&name)),
            "case {case}: {names}"
        );

        let holds_earlier = |name| fs::read(desk.path(name)).is_ok_and(|bytes| bytes == earlier);
        assert!(holds_earlier("guestgraph.trace") || holds_earlier("guestgraph.trace.old"), "case {case}");
        if holds_earlier("guestgraph.trace") {
            continue;
        }
        if Trace::open(&desk.path("guestgraph.trace")).is_err() {
            // The kill came before the header was whole.
            assert!(fs::read(desk.path("guestgraph.trace")).unwrap_or_default().len() < 1000, "case {case}");
            desk.run("replay").exits(125);
            continue;
        }
        desk.run("replay").exits(0).says("truncated");
        let info = desk.info();
        assert_eq!(
            (&info["truncated"], &info["damaged"], &info["lost"]),
            (&true.into(), &serde_json::json!([]), &0.into())
        );
        crate::graph::assert_times_nest(&desk.calls());
        traces_with_calls += usize::from(info["calls"] != 0);
    }
    println!("{traces_with_calls} of the traces had calls");
}

/// Returns the memory that the processes in the desk have in use, in KiB.
fn resident_kib(desk: &Desk) -> u64 {
    let of = |status: &String| {
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
    };
    processes_in(desk).iter().filter_map(of).sum()
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn billion_calls_are_recorded_with_none_lost_in_flat_memory() {
    const CALLS: u64 = 1_000_000_000;
    let desk = Desk::new();
    desk.build_variant("kernel", "billion_calls", THUNKS);
    // The host is emulated because a KVM with no hardware behind it would take a day. The guest's time limit ends a hang.
    let options = "--host emulated --timeout 2h --cpus 1 --append scenario=variant --engine inline -l do_nothing";
    let mut recorder = Running::start(&mut desk.recorder("kernel", options));
    let mut samples = Vec::new();
    while recorder.child.try_wait().unwrap().is_none() {
        samples.push((desk.path("guestgraph.trace").metadata().map_or(0, |file| file.len()), resident_kib(&desk)));
        std::thread::sleep(Duration::from_millis(500));
    }
    recorder.finish().exits(0);
    let info: serde_json::Value = serde_json::from_str(&run(&mut desk.command("info --json")).exits(0).stdout).unwrap();
    assert_eq!(info["calls"], CALLS);
    assert_eq!([&info["lost"], &info["gaps"], &info["inferred"], &info["open"], &info["spoiled"]], [0; 5]);

    // The samples are placed by how much of the trace had been written, not by time.
    let bytes = info["bytes"].as_u64().unwrap();
    let peak_until =
        |written| samples.iter().filter(|sample| sample.0 <= written).map(|sample| sample.1).max().unwrap();
    let (early, overall) = (peak_until(bytes / 10), peak_until(bytes));
    println!("{bytes} bytes; at most {early} KiB in the first tenth, and {overall} KiB in all");
    assert!(overall < early + (32 << 10));
}
