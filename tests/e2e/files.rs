//! Trace files: those of earlier releases, and those that something has happened to.

use crate::harness::{BINARY, Desk, source};

/// Each `NAME.trace` has beside it what its release made of it. Later releases may add fields, and change no value.
#[test]
fn traces_of_format_1_open_whole() {
    let desk = Desk::new();
    desk.shell(&format!("cp '{}'/* .", source("tests/traces/v1")));
    for name in ["branches", "linux", "window"] {
        let lines = |text: String| {
            Vec::from_iter(text.lines().map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap()))
        };
        let mut found = vec![desk.json(&format!("info --json -v {name}.trace"))];
        for format in ["jsonl", "branches"] {
            found.extend(lines(desk.run(&format!("dump --format {format} {name}.trace")).exits(0).stdout));
        }
        found.push(desk.json(&format!("report --patches --format json {name}.trace")));
        let expected = lines(desk.shell(&format!("gzip -dc {name}.jsonl.gz")));
        assert_eq!((found.len(), &found[0]["format_version"]), (expected.len(), &1.into()));
        for (found, expected) in found.iter().zip(&expected) {
            expected
                .as_object()
                .unwrap()
                .iter()
                .for_each(|(field, value)| assert_eq!(&found[field], value, "{name} {field}"));
        }
    }
}

#[test]
fn damage_and_a_newer_format_are_said() {
    let desk = Desk::new();
    let whole = std::fs::read(source("tests/traces/v1/linux.trace")).unwrap();
    let (mut damaged, mut newer) = (whole.clone(), whole.clone());
    let chunk = (0..whole.len()).rfind(|&at| whole[at..].starts_with(b"GGCR")).unwrap();
    (damaged[chunk + 25], newer[8]) = (!whole[chunk + 25], 2);
    desk.write("damaged", damaged);
    desk.write("newer", newer);
    for view in ["replay", "report", "dump", "stacks"] {
        desk.run(&format!("{view} damaged")).exits(0).says(&format!("the chunk at byte {chunk} fails its checksum"));
        desk.run(&format!("{view} newer")).exits(125).says("newer than this guestgraph");
    }
}

#[test]
fn disk_that_fills_and_pipe_that_closes_leave_a_truncated_trace() {
    let desk = Desk::new();
    let record = format!("'{BINARY}' record -k builtin:forever --timeout 400");
    for line in [
        format!("ulimit -f 100; {record}"),
        format!("{record} -o /dev/fd/3 3>&1 >/dev/null | head -c 50000 >guestgraph.trace"),
    ] {
        let said = desk.shell(&format!("rm -f guestgraph.trace; ({line} || true) 2>&1"));
        assert!(said.contains("cannot write the trace"), "{said}");
        let info = desk.info();
        assert!(info["truncated"] == true && info["calls"].as_u64().unwrap() > 0, "{info}");
    }
}

#[test]
fn killed_recorder_leaves_no_file_but_its_trace() {
    for options in ["--host native", "--host emulated", "--ring 8K"] {
        let desk = Desk::new();
        let mut recorder = desk.recorder("builtin:forever", &format!("{options} --control socket"));
        let recorder = desk.controlled(recorder.env("TMPDIR", desk.path("")));
        crate::harness::wait_for("calls in the file", || (desk.info()["calls"] != 0).then_some(()));
        drop(recorder);
        crate::harness::wait_for("the socket to go", || (desk.shell("ls -A") == "guestgraph.trace\n").then_some(()));
        let info = desk.info();
        assert!(info["truncated"] == true && info["calls"] != 0, "{info}");
    }
}
