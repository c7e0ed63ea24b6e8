//! Guests that misbehave. Whatever becomes of them, the recorder neither panics, hangs nor grows.

use std::process::Command;

use serde_json::Value;

use crate::graph::{assert_times_nest, named};
use crate::harness::{BINARY, Desk, Finished, run};
use crate::kernels::ENGINES;

const MOST_KIB: u64 = 200 << 10;

/// Runs that variant under each engine, with returns swapped too, and gives `check` the engine and each run.
fn misbehave(variant: &str, options: &str, check: impl Fn(&Desk, &str, Finished, Value)) {
    let desk = Desk::new();
    desk.build_variant("sites", variant, "-mfunction-return=thunk-extern");
    desk.build_variant("swap", variant, "");
    desk.write("disk", [7; 4096]);
    for (kernel, engine) in [("sites", ENGINES[0]), ("sites", ENGINES[1]), ("swap", ENGINES[1])] {
        let recorder = desk.recorder(kernel, &format!("--append scenario=variant --engine {engine} {options}"));
        let mut measured = Command::new("time");
        measured.current_dir(desk.path("")).args(["-qo", "peak", "-f", "%M", BINARY]).args(recorder.get_args());
        let finished = run(&mut measured);
        // A KVM with no hardware behind it gives up on some instructions, and that is reported as such.
        let is_stuck = finished.status == Some(125) && finished.stderr.contains("either the guest has crashed");
        assert!(matches!(finished.status, Some(0 | 124 | 126)) || is_stuck, "{kernel} {engine}: {}", finished.stderr);
        assert!(finished.stdout.contains("survived"), "{kernel} {engine}: {}", finished.stderr);
        assert!(desk.shell("cat peak").trim().parse::<u64>().unwrap() < MOST_KIB);

        let info = desk.info();
        assert_eq!((&info["truncated"], &info["engine"]), (&false.into(), &engine.into()));
        assert_times_nest(&desk.calls());
        for view in ["replay", "report", "stacks"] {
            desk.run(view).exits(0);
        }
        check(&desk, engine, finished, info);
    }
}

#[test]
fn wild_stack_pointers() {
    misbehave("wild_stacks", "-l do_nothing", |desk, _, finished, _| {
        assert_ne!(finished.status, Some(0), "no stack is no stack, traced or not");
        assert_eq!(named(&desk.calls(), "do_nothing").len(), 5000);
    });
}

#[test]
fn endless_recursion() {
    misbehave("endless_recursion", "-l endless", |_, _, finished, info| {
        finished.exits(0);
        assert_eq!(info["calls"].as_u64().unwrap() + info["overruns"].as_u64().unwrap(), 100_000);
    });
}

#[test]
fn more_tasks_than_there_is_room_for() {
    misbehave("countless_tasks", "-l do_nothing", |_, _, finished, info| {
        finished.exits(0);
        assert_eq!((&info["calls"], &info["gaps"]), (&70_000.into(), &1.into()));
    });
}

#[test]
fn page_tables_and_disk_requests_that_loop() {
    misbehave("loops", "--disk disk", |desk, _, finished, _| {
        assert!(finished.exits(0).stdout.contains("answered: 200\r"));
        assert_eq!(std::fs::read(desk.path("disk")).unwrap(), [7; 4096]);
    });
}

#[test]
fn writes_all_over_guarded_text() {
    misbehave("text_writes", "--timeout 5s -l hanoi,move_disc", |_, _, finished, info| {
        finished.says("overwrote a probe");
        assert!(info["text_writes"].as_u64().unwrap() > 500 && info["gaps"].as_u64().unwrap() > 0);
    });
}

#[test]
fn random_port_and_memory_accesses() {
    misbehave("random_io", "--disk disk:ro -l move_disc", |desk, _, finished, _| {
        finished.exits(0);
        assert_eq!(named(&desk.calls(), "move_disc").len(), 7);
    });
}

#[test]
fn traps_from_elsewhere_are_no_calls() {
    misbehave("forged_traps", "--timeout 5s -l move_disc", |desk, _, _, _| {
        assert!(desk.calls().iter().take(8).all(|call| call.calling_function() == "hanoi"));
    });
}

#[test]
fn writes_to_the_rings_spoil_the_trace_and_that_is_said() {
    let desk = Desk::new();
    desk.build_variant("kernel", "ring_writes", "-mfunction-return=thunk-extern");
    for options in ["", "--inline-buffer 2K", "--args --retval", "--host emulated"] {
        let finished = desk.record("kernel", &format!("--append scenario=variant --engine inline {options}"));
        assert!(finished.exits(0).says("this trace may be wrong").stdout.contains("survived"));
        assert!(desk.info()["spoiled"].as_u64().unwrap() > 0);
        assert!(desk.run("replay").exits(0).says("may be wrong").stdout.contains("this graph may be wrong"));
    }
}

#[test]
fn every_thread_of_a_running_recorder_is_confined() {
    let desk = Desk::new();
    let recorder = desk.controlled(&mut desk.recorder("builtin:forever", "--control socket"));
    let modes = desk.shell(&format!("cat /proc/{}/task/*/status | grep ^Seccomp: | sort -u", recorder.child.id()));
    assert_eq!(modes, "Seccomp:\t2\n");
    desk.ctl("stop");
    recorder.finish().exits(0);
}
