//! However a run ends, the trace is finished and the exit status says how.

use rustix::process::Signal;

use crate::graph::{assert_times_nest, named};
use crate::harness::{Desk, Running, wait_for};

const HOSTS: [&str; 2] = ["--host native", "--host emulated"];

#[test]
fn the_guests_own_endings() {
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

#[test]
fn timeout_ends_an_endless_guest() {
    let desk = Desk::new();
    for host in HOSTS {
        desk.record("builtin:forever", &format!("{host} --timeout 1")).exits(124).says("time limit");
        assert!(desk.ended("timeout")["end_ns"].as_u64().unwrap() >= 1_000_000_000);
        assert_times_nest(&desk.calls());
    }
}

fn start_endless(desk: &Desk, host: &str) -> Running {
    let mut recorder = Running::start(&mut desk.recorder("builtin:forever", host));
    recorder.await_output("running");
    recorder
}

/// Waits until the growing trace holds work on both vCPUs.
fn await_work(desk: &Desk) {
    let both = |calls: &[_]| [0, 1].iter().all(|&cpu| named(calls, "hanoi").iter().any(|call| call.cpu == cpu));
    wait_for("calls on both vCPUs", || both(&desk.calls()).then_some(()));
}

#[test]
fn ctrl_c_and_its_kin_finish_the_trace() {
    for (host, signal) in
        [(HOSTS[0], Signal::INT), (HOSTS[0], Signal::TERM), (HOSTS[0], Signal::HUP), (HOSTS[1], Signal::INT)]
    {
        let desk = Desk::new();
        let recorder = start_endless(&desk, host);
        await_work(&desk);
        recorder.signal(signal);
        recorder.finish().exits(130);
        assert_eq!(desk.ended("interrupted")["inferred"], 0);
        assert!(named(&desk.calls(), "work_forever").iter().all(|call| call.open));
    }
}

#[test]
fn trace_is_streamed_so_a_killed_recorder_leaves_one_and_no_qemu() {
    for host in HOSTS {
        let desk = Desk::new();
        let recorder = start_endless(&desk, host);
        await_work(&desk);
        let children = desk.shell(&format!("grep -ls '^PPid:.{}$' /proc/[0-9]*/status || true", recorder.child.id()));
        assert_eq!(children.lines().count(), usize::from(host == HOSTS[1]));
        recorder.signal(Signal::KILL);
        recorder.finish();

        let info = desk.info();
        assert_eq!((&info["truncated"], &info["end"]), (&true.into(), &"unknown".into()));
        assert!(desk.run("replay").exits(0).says("truncated").stdout.contains("hanoi() {"));
        for status in children.lines() {
            wait_for("QEMU to die", || {
                std::fs::read_to_string(status).map_or(true, |it| it.contains("zombie")).then_some(())
            });
        }
    }
}

#[test]
fn full_disk_is_an_error_and_ends_the_run() {
    let desk = Desk::new();
    for host in HOSTS {
        desk.record("builtin:forever", &format!("{host} -o /dev/full")).exits(125).says("No space left");
    }
}
