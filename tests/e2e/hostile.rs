//! Guests that misbehave. Whatever happens to them, the recorder must not panic, hang or keep growing.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::graph::{assert_times_nest, named};
use crate::harness::{BINARY, Desk, Finished, NO_DETOURS, Running, THUNKS, on_both_hosts, wait_for};

/// The recorder's peak resident memory must stay below this.
const MAX_MEMORY_KIB: u64 = 200 << 10;
/// The option for a guest that may never end, which lets the test stop it.
const ENDLESS: &str = "--control socket";
/// How long such a guest may go on misbehaving after it has printed "survived". Nothing needs to happen in that time.
const EXTRA_TIME: Duration = Duration::from_secs(4);

/// Stops the recording a little after the guest has printed "survived", unless it ends by itself.
fn stop_endless_guest(desk: &Desk, recorder: &mut Running) {
    recorder.await_output("survived");
    let deadline = Instant::now() + EXTRA_TIME;
    wait_for("the guest to end", || {
        (recorder.child.try_wait().unwrap().is_some() || Instant::now() > deadline).then_some(())
    });
    // This fails if the recording has already ended.
    desk.run("ctl socket stop");
}

/// An engine, and the build of the kernel that decides how it catches returns.
struct Method {
    kernel: &'static str,
    engine: &'static str,
}

const INLINE: Method = Method { kernel: "sites", engine: "inline" };
const BREAKPOINTS: Method = Method { kernel: "sites", engine: "breakpoint" };
const SWAPPED_RETURNS: Method = Method { kernel: "swap", engine: "breakpoint" };

/// Records `variant` under each engine and with each way of catching returns.
fn misbehave(variant: &str, options: &str, check: impl Fn(&Desk, Finished, Value)) {
    misbehave_under(&[INLINE, BREAKPOINTS, SWAPPED_RETURNS], variant, options, check);
}

/// Records `variant` with each of `methods`. It checks what must hold for any guest, and then gives `check` each run
/// with its `info`.
fn misbehave_under(methods: &[Method], variant: &str, options: &str, check: impl Fn(&Desk, Finished, Value)) {
    let desk = Desk::new();
    desk.build_variant("sites", variant, THUNKS);
    desk.build_variant("swap", variant, NO_DETOURS);
    desk.write("disk", [7; 4096]);
    for &Method { kernel, engine } in methods {
        let recorder = desk.recorder(kernel, &format!("--append scenario=variant --engine {engine} {options}"));
        let mut measured = Command::new("time");
        measured.current_dir(desk.path("")).args(["-qo", "peak", "-f", "%M", BINARY]).args(recorder.get_args());
        let mut running = Running::start(&mut measured);
        if options.contains(ENDLESS) {
            stop_endless_guest(&desk, &mut running);
        }
        let finished = running.finish();
        // A KVM with no hardware behind it gives up on some instructions, and that is reported as such.
        let is_stuck = finished.status == Some(125) && finished.stderr.contains("either the guest has crashed");
        assert!(matches!(finished.status, Some(0 | 126)) || is_stuck, "{kernel} {engine}: {}", finished.stderr);
        assert!(finished.stdout.contains("survived"), "{kernel} {engine}: {}", finished.stderr);
        assert!(desk.shell("cat peak").trim().parse::<u64>().unwrap() < MAX_MEMORY_KIB);

        let info = desk.info();
        assert_eq!((&info["truncated"], &info["engine"]), (&false.into(), &engine.into()));
        assert_times_nest(&desk.calls());
        for view in ["replay", "report", "stacks"] {
            desk.run(view).exits(0);
        }
        check(&desk, finished, info);
    }
}

#[test]
fn wild_stack_pointers_lose_no_call() {
    misbehave("wild_stacks", "-l do_nothing", |desk, finished, _| {
        assert_ne!(finished.status, Some(0), "a guest with no stack cannot end normally");
        assert_eq!(named(&desk.calls(), "do_nothing").len(), 5000);
    });
}

#[test]
fn endless_recursion_is_counted_as_overruns() {
    misbehave("endless_recursion", "-l endless", |_, finished, info| {
        finished.exits(0);
        assert_eq!(info["calls"].as_u64().unwrap() + info["overruns"].as_u64().unwrap(), 5000);
    });
}

#[test]
fn too_many_tasks_leave_a_gap_with_inline_probes() {
    too_many_tasks_leave_a_gap(&[INLINE]);
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn too_many_tasks_leave_a_gap_with_breakpoints() {
    too_many_tasks_leave_a_gap(&[BREAKPOINTS, SWAPPED_RETURNS]);
}

fn too_many_tasks_leave_a_gap(methods: &[Method]) {
    misbehave_under(methods, "countless_tasks", "-l do_nothing", |_, finished, info| {
        finished.exits(0);
        assert_eq!((&info["calls"], &info["gaps"]), (&70_000.into(), &1.into()));
    });
}

#[test]
fn looping_page_tables_and_disk_requests_do_not_hang() {
    misbehave("loops", "--disk disk", |desk, finished, _| {
        assert!(finished.exits(0).stdout.contains("answered: 200\r"));
        assert_eq!(std::fs::read(desk.path("disk")).unwrap(), [7; 4096]);
    });
}

#[test]
fn writes_all_over_guarded_text_are_reported() {
    misbehave("text_writes", &format!("{ENDLESS} -l hanoi,move_disc"), |_, finished, info| {
        finished.says("overwrote a probe");
        assert!(info["text_writes"].as_u64().unwrap() > 500 && info["gaps"].as_u64().unwrap() > 0);
    });
}

#[test]
fn random_port_and_memory_accesses_are_survived() {
    misbehave("random_io", "--disk disk:ro -l move_disc", |desk, finished, _| {
        finished.exits(0);
        assert_eq!(named(&desk.calls(), "move_disc").len(), 7);
    });
}

#[test]
fn forged_traps_are_not_taken_for_calls() {
    misbehave("forged_traps", &format!("{ENDLESS} -l move_disc"), |desk, _, _| {
        assert!(desk.calls().iter().take(8).all(|call| call.calling_function() == "hanoi"));
    });
}

fn writes_to_the_rings_are_reported_as_spoiling_the_trace(host: &str) {
    let desk = Desk::new();
    desk.build_variant("kernel", "ring_writes", THUNKS);
    let variations: &[&str] = if host == "native" { &["", "--inline-buffer 2K", "--args --retval"] } else { &[""] };
    for options in variations {
        let finished =
            desk.record("kernel", &format!("--host {host} --append scenario=variant --engine inline {options}"));
        assert!(finished.exits(0).says("this trace may be wrong").stdout.contains("survived"));
        assert!(desk.info()["spoiled"].as_u64().unwrap() > 0);
        assert!(desk.run("replay").exits(0).says("may be wrong").stdout.contains("this graph may be wrong"));
    }
}
on_both_hosts!(writes_to_the_rings_are_reported_as_spoiling_the_trace);

#[test]
fn every_thread_of_a_running_recorder_is_confined() {
    let desk = Desk::new();
    let recorder = desk.controlled(&mut desk.recorder("builtin:forever", "--control socket"));
    let modes = desk.shell(&format!("cat /proc/{}/task/*/status | grep ^Seccomp: | sort -u", recorder.child.id()));
    assert_eq!(modes, "Seccomp:\t2\n");
    desk.ctl("stop");
    recorder.finish().exits(0);
}
