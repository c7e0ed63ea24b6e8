//! No output replaces an input, or a trace of which no copy is kept.

use std::fs;

use crate::harness::{Desk, source};

/// This function is never called in the built-in kernel's default scenario.
const EMPTY_RUN: &str = "-l scenario_crash";

fn read(desk: &Desk, name: &str) -> Vec<u8> {
    fs::read(desk.path(name)).unwrap()
}

#[test]
fn empty_runs_do_not_push_out_a_good_trace_and_no_run_pushes_out_another_file() {
    let desk = Desk::new();
    desk.record("builtin", "-o good").exits(0);
    let good = read(&desk, "good");
    for _ in 0..3 {
        desk.record("builtin", &format!("-o good {EMPTY_RUN}"))
            .exits(0)
            .says("no call of 'scenario_crash' was recorded");
    }
    assert_eq!(read(&desk, "good.old"), good);

    desk.write("notes", "the only copy");
    for _ in 0..3 {
        desk.record("builtin", "-o notes").exits(0);
    }
    assert_eq!(read(&desk, "notes.old"), b"the only copy");
    assert_eq!(desk.shell("LC_ALL=C ls"), "good\ngood.old\ngood.old.2\nnotes\nnotes.old\nnotes.old.2\n");
}

#[test]
fn export_does_not_replace_a_trace() {
    let desk = Desk::new();
    desk.shell(&format!(
        "cp '{}' other; cp other guestgraph.trace; ln -s other link",
        source("tests/traces/v1/linux.trace")
    ));
    for output in ["other", "link", "guestgraph.trace"] {
        desk.run(&format!("dump -o {output}")).exits(2).says("is a trace");
    }
    desk.write("export", vec![b'x'; 1 << 20]);
    desk.run("dump -o export").exits(0);
    assert_eq!(read(&desk, "export"), desk.run("dump other").exits(0).stdout.as_bytes());
}

#[test]
fn trace_does_not_replace_an_input() {
    let desk = Desk::new();
    desk.shell("truncate -s 1M disk; ln disk hard; mkdir folder; echo data >folder/file; echo 'on_end(|| 0);' >script; echo k >kernel");
    for (kernel, options) in [
        ("builtin", "--disk disk -o disk"),
        ("builtin", "--disk disk:ro -o ./hard"),
        ("builtin", "--script script -o script"),
        ("kernel", "-o kernel"),
        ("kernel", "--initrd disk -o disk"),
        ("kernel", "--copy folder -o folder/file -- true"),
        ("kernel", "-o script -- ./script"),
    ] {
        desk.record(kernel, options).exits(2).says("would overwrite the run's input");
    }
    desk.record("builtin", "-o new/").exits(125).says("names a directory");
    assert_eq!(desk.shell("LC_ALL=C ls . folder | xargs"), ".: disk folder hard kernel script folder: file\n");
}

#[test]
fn files_of_a_running_recorder_are_refused_to_every_other_output() {
    for ring in ["", "--ring 4K"] {
        let desk = Desk::new();
        desk.shell(&format!("truncate -s 1M disk; cp '{}' saved", source("tests/traces/v1/linux.trace")));
        let recorder =
            desk.controlled(&mut desk.recorder("builtin:forever", &format!("{ring} --disk disk --control socket")));
        for output in ["guestgraph.trace", "disk"] {
            desk.record("builtin", &format!("-o {output}")).exits(125).says("another run is writing it");
            assert_ne!(desk.run(&format!("dump saved -o {output}")).status, Some(0));
            assert_ne!(desk.run(&format!("ctl socket snapshot -o {output}")).status, Some(0));
        }
        desk.ctl("stop");
        recorder.finish().exits(0);
        desk.ended("stopped");
        assert_eq!(
            (read(&desk, "disk"), desk.shell("ls | xargs")),
            (vec![0; 1 << 20], "disk guestgraph.trace saved\n".into())
        );
    }
}

#[test]
fn second_of_two_recorders_that_start_together_fails_at_its_first_write() {
    use std::io::Write;
    let desk = Desk::new();
    let [mut first, mut second] = [(); 2].map(|()| guestgraph::TraceFile::new(&desk.path("trace")).unwrap());
    first.write_all(b"first").unwrap();
    assert!(second.write_all(b"second").unwrap_err().to_string().contains("another run is writing it"));
    assert_eq!((read(&desk, "trace"), desk.shell("ls")), (b"first".into(), "trace\n".into()));
}
