//! However a run ends, the trace is finished and the exit status says how.

use std::os::unix::process::CommandExt;

use rustix::process::Signal;

use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, Running, on_both_hosts, wait_for};

#[test]
fn guest_that_powers_off_reboots_panics_or_crashes_ends_the_run() {
    let desk = Desk::new();
    for (scenario, status, end, last) in [
        ("demo", 0, "poweroff", "machine_power_off"),
        ("reboot", 0, "poweroff", "machine_restart"),
        ("panic", 126, "panic", "panic"),
        ("crash", 126, "crash", "scenario_crash"),
    ] {
        desk.record(&format!("builtin:{scenario}"), "").exits(status);
        desk.ended(end);
        assert!(named(&desk.calls(), last)[0].open);
    }
}

fn timeout_ends_an_endless_guest(host: &str) {
    let desk = Desk::new();
    desk.record("builtin:forever", &format!("--host {host} --timeout 1")).exits(124).says("time limit");
    assert!(desk.ended("timeout")["end_ns"].as_u64().unwrap() >= 1_000_000_000);
    assert_times_nest(&desk.calls());
}
on_both_hosts!(timeout_ends_an_endless_guest);

/// Starts a guest that never ends, and waits until its growing trace holds work on both vCPUs.
fn start_endless_guest(desk: &Desk, host: &str) -> Running {
    let mut command = desk.recorder("builtin:forever", &format!("--host {host}"));
    // If the tests themselves run under `nohup`, the recorder would inherit its protection.
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    let command = unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut recorder = Running::start(command);
    recorder.await_output("running");
    wait_for("calls on both vCPUs", || {
        let calls = desk.calls();
        let has_work = |cpu| named(&calls, "hanoi").iter().any(|call| call.cpu == cpu);
        (has_work(0) && has_work(1)).then_some(())
    });
    recorder
}

fn signal_finishes_the_trace(host: &str) {
    // The same code handles the signals for both hosts, so one of them is enough to test the way into the emulated one.
    let signals: &[Signal] = if host == "native" { &[Signal::INT, Signal::TERM, Signal::HUP] } else { &[Signal::INT] };
    for &signal in signals {
        let desk = Desk::new();
        let recorder = start_endless_guest(&desk, host);
        recorder.signal(signal);
        recorder.finish().exits(130);
        assert_eq!(desk.ended("interrupted")["inferred"], 0);
        assert!(named(&desk.calls(), "work_forever").iter().all(|call| call.open));
    }
}
on_both_hosts!(signal_finishes_the_trace);

fn trace_is_streamed_so_a_killed_recorder_leaves_one_and_no_qemu(host: &str) {
    let desk = Desk::new();
    let recorder = start_endless_guest(&desk, host);
    let children = desk.shell(&format!("grep -ls '^PPid:.{}$' /proc/[0-9]*/status || true", recorder.child.id()));
    assert_eq!(children.lines().count(), usize::from(host == "emulated"));
    recorder.signal(Signal::KILL);
    recorder.finish();

    let info = desk.info();
    assert_eq!(info["truncated"], true);
    assert_eq!(info["end"], "unknown");
    assert!(desk.run("replay").exits(0).says("truncated").stdout.contains("hanoi() {"));
    for status_file in children.lines() {
        wait_for("QEMU to die", || match std::fs::read_to_string(status_file) {
            Ok(status) => status.contains("zombie").then_some(()),
            Err(_) => Some(()),
        });
    }
}
on_both_hosts!(trace_is_streamed_so_a_killed_recorder_leaves_one_and_no_qemu);

fn full_disk_is_an_error_and_ends_the_run(host: &str) {
    Desk::new().record("builtin:forever", &format!("--host {host} -o /dev/full")).exits(125).says("No space left");
}
on_both_hosts!(full_disk_is_an_error_and_ends_the_run);
