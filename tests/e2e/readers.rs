//! A recording outlives a hangup under `nohup`, and ends on time although its reader has stalled.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::harness::{BINARY, Desk, Running, on_both_hosts, wait_for};
use crate::kernels::debian;

fn recorded_calls(desk: &Desk) -> u64 {
    let info = serde_json::from_str::<serde_json::Value>(&desk.run("info --json").stdout);
    info.map_or(0, |info| info["calls"].as_u64().unwrap())
}

#[test]
fn nohup_protects_a_recording() {
    let desk = Desk::new();
    let mut command = Command::new("nohup");
    command.current_dir(desk.path("")).args([
        BINARY,
        "record",
        "-k",
        "builtin:forever",
        "--timeout",
        "900",
        "--control",
        "socket",
    ]);
    let recorder = desk.controlled(&mut command);
    recorder.signal(Signal::HUP);
    let before = recorded_calls(&desk);
    // A run that the signal had ended would write one more chunk at most, and then its summary.
    for round in 0..2 {
        let seen = recorded_calls(&desk).max(before + round);
        wait_for("more calls", || (recorded_calls(&desk) > seen || desk.info()["truncated"] == false).then_some(()));
    }
    desk.ctl("stop");
    recorder.finish().exits(0);
    desk.ended("stopped");
}

/// Starts a recorder whose standard output is a pipe that nothing reads yet.
fn start_unread(recorder: &mut Command) -> Running {
    Running::with(recorder, |command| command.stdout(Stdio::piped()))
}

/// Waits until the guest has stopped making calls, and the file has all that it made. Returns their number.
fn await_stall(desk: &Desk) -> u64 {
    wait_for("the control socket", || desk.path("socket").exists().then_some(()));
    let made = || desk.json("ctl socket status --json")["calls"].as_u64().unwrap();
    wait_for("the guest to wait for its reader", || {
        let before = made();
        (before > 10_000 && recorded_calls(desk) == before && made() == before).then_some(before)
    })
}

fn stalled_reader_holds_back_neither_the_trace_nor_a_signal(host: &str) {
    let desk = Desk::new();
    let recorder =
        start_unread(&mut desk.recorder("builtin:forever", &format!("--host {host} --live --control socket")));
    let calls = await_stall(&desk);
    recorder.signal(Signal::TERM);
    recorder.finish().exits(130).says("the rest of that output is lost");
    assert!(desk.ended("interrupted")["calls"].as_u64().unwrap() >= calls);
}
on_both_hosts!(stalled_reader_holds_back_neither_the_trace_nor_a_signal, slow when emulated);

#[test]
fn slow_reader_gets_every_call_in_the_end() {
    let desk = Desk::new();
    let mut recorder =
        start_unread(&mut desk.recorder("builtin:forever", "--live --control socket -l hanoi,move_disc"));
    let calls = await_stall(&desk);
    let mut pipe = recorder.child.stdout.take().unwrap();
    let reader = std::thread::spawn(move || std::io::read_to_string(&mut pipe).unwrap());
    wait_for("the guest to go on", || (recorded_calls(&desk) > calls).then_some(()));
    desk.ctl("stop");
    recorder.finish().exits(0);
    let printed = reader.join().unwrap();
    assert_eq!(
        desk.ended("stopped")["calls"],
        printed.matches("hanoi()").count() + printed.matches("move_disc()").count()
    );
}

#[test]
fn time_limit_ends_a_run_whose_trace_goes_to_a_stalled_pipe() {
    let desk = Desk::new();
    desk.shell("mkfifo fifo");
    // Nothing ever opens the other end.
    desk.record("builtin:forever", "--timeout 1 -o fifo").exits(125).says("the reader was not reading");

    let recorder = Running::start(&mut desk.recorder("builtin:pattern", "-o fifo"));
    let mut trace = Vec::new();
    File::open(desk.path("fifo")).unwrap().read_to_end(&mut trace).unwrap();
    recorder.finish().exits(0);
    desk.write("guestgraph.trace", trace);
    desk.ended("poweroff");
}

#[test]
#[ignore = "slow: scripts/test --slow runs it"]
fn time_limit_ends_a_command_whose_output_is_not_read() {
    let desk = Desk::new();
    let recorder = start_unread(&mut desk.recorder(&debian("6.12"), "--timeout 60 -l vfs_write -- yes"));
    recorder.finish().exits(124).says("the rest of that output is lost");
    assert_ne!(desk.ended("timeout")["calls"], 0);
}
