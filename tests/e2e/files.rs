//! Trace files from earlier releases, and files that are damaged or truncated.

use guestgraph_graph::{
    Ending, Header, Kind, Location, MemoryFile, Nanos, Origin, Record, Summary, Symbol, TaskId, Writer,
};
use serde_json::Value;

use crate::harness::{BINARY, Desk, source, wait_for};

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each `NAME.trace` comes with the JSON that its release printed for it. Later releases may add fields, but not change any.
#[test]
fn traces_of_every_format_open_whole() {
    let desk = Desk::new();
    desk.shell(&format!("cp '{}'/*/* .", source("tests/traces")));
    for (name, version) in [("branches", 1), ("linux", 1), ("window", 1), ("values", 2), ("streams", 3)] {
        let mut found = vec![desk.json(&format!("info --json -v {name}.trace"))];
        for format in ["jsonl", "branches"] {
            found.extend(parse_lines(&desk.run(&format!("dump --format {format} {name}.trace")).exits(0).stdout));
        }
        found.push(desk.json(&format!("report --patches --format json {name}.trace")));
        if version >= 3 {
            // These start from checkpoints.
            found.extend(parse_lines(&desk.run(&format!("dump -r 900us~950us {name}.trace")).exits(0).stdout));
            found.push(desk.json(&format!("report --format json {name}.trace")));
        }
        let expected = parse_lines(&desk.shell(&format!("gzip -dc {name}.jsonl.gz")));
        assert_eq!((found.len(), &found[0]["format_version"]), (expected.len(), &version.into()));
        for (found, expected) in found.iter().zip(&expected) {
            for (field, value) in expected.as_object().unwrap() {
                assert_eq!(&found[field], value, "{name} {field}");
            }
        }
    }
}

#[test]
fn damage_and_a_newer_format_are_reported() {
    let desk = Desk::new();
    let whole = std::fs::read(source("tests/traces/v1/linux.trace")).unwrap();
    let chunk = (0..whole.len()).rfind(|&at| whole[at..].starts_with(b"GGCR")).unwrap();
    let mut damaged = whole.clone();
    damaged[chunk + 25] ^= 0xff;
    let mut newer = whole;
    // The format version follows the eight bytes of the magic number.
    newer[8] = guestgraph::graph::FORMAT_VERSION as u8 + 1;
    desk.write("damaged", damaged);
    desk.write("newer", newer);
    for view in ["replay", "report", "dump", "stacks"] {
        desk.run(&format!("{view} damaged")).exits(0).says(&format!("the chunk at byte {chunk} fails its checksum"));
        desk.run(&format!("{view} newer")).exits(125).says("newer than this guestgraph");
    }
}

/// Returns a trace of this many calls, whose times do not compress.
fn trace_of_calls(calls: u64) -> Vec<u8> {
    let file = MemoryFile::default();
    let mut writer = Writer::new(file.clone(), &Header::default()).unwrap();
    let function = writer.define(Symbol { name: "f".into(), ..Symbol::default() });
    let caller = Location { symbol: Some(function), offset: 0 };
    let mut time = Nanos(0);
    for number in 0..calls {
        for kind in [Kind::Enter { function, caller, irq: false, origin: Origin::Probe }, Kind::Leave(Ending::Returned)]
        {
            time.0 += (time.0 ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 50;
            writer.push(Record { time, cost: Nanos(0), cpu: 0, task: TaskId(1), kind });
        }
    }
    writer.finish(&Summary { end_ns: time.0, ..Summary::default() }).unwrap();
    file.to_vec()
}

#[test]
fn info_on_a_large_trace_says_that_it_has_not_looked_for_damage() {
    let desk = Desk::new();
    let mut bytes = trace_of_calls(1_500_000);
    let segment = (bytes.len() / 2..).find(|&at| bytes[at..].starts_with(b"GGCG")).unwrap();
    bytes[segment + 25] ^= 0xff;
    desk.write("guestgraph.trace", bytes);

    let quick = desk.info();
    assert!(quick["unverified"] == true && quick["calls"] == 1_500_000, "{quick}");
    assert!(desk.run("info").exits(0).stdout.contains("have not been checked for damage"));
    let verified = desk.json("info --json --verify");
    assert!(verified["unverified"].is_null() && verified["damaged"][0]["offset"] == segment, "{verified}");
    assert!(verified["calls"].as_u64().unwrap() < 1_500_000, "{verified}");
}

#[test]
fn disk_that_fills_and_pipe_that_closes_leave_a_truncated_trace() {
    let desk = Desk::new();
    let record = format!("'{BINARY}' record -k builtin:forever --timeout 400");
    for line in [
        format!("ulimit -f 100; {record}"),
        format!("{record} -o /dev/fd/3 3>&1 >/dev/null | head -c 50000 >guestgraph.trace"),
    ] {
        let output = desk.shell(&format!("rm -f guestgraph.trace; ({line} || true) 2>&1"));
        assert!(output.contains("cannot write the trace"), "{output}");
        let info = desk.info();
        assert!(info["truncated"] == true && info["calls"].as_u64().unwrap() > 0, "{info}");
    }
}

fn assert_killed_recorder_leaves_only_its_trace(options: &str) {
    let desk = Desk::new();
    let mut recorder = desk.recorder("builtin:forever", &format!("{options} --control socket"));
    let recorder = desk.controlled(recorder.env("TMPDIR", desk.path("")));
    wait_for("calls in the file", || (desk.info()["calls"] != 0).then_some(()));
    drop(recorder);
    wait_for("the socket to go", || (desk.shell("ls -A") == "guestgraph.trace\n").then_some(()));
    let info = desk.info();
    assert!(info["truncated"] == true && info["calls"] != 0, "{info}");
}

#[test]
fn killed_recorder_leaves_no_file_but_its_trace() {
    assert_killed_recorder_leaves_only_its_trace("--host native");
    assert_killed_recorder_leaves_only_its_trace("--ring 8K");
}

#[test]
fn killed_recorder_with_an_emulated_host_leaves_no_file_but_its_trace() {
    assert_killed_recorder_leaves_only_its_trace("--host emulated");
}
