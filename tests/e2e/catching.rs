//! `record` keeps only the calls that qualify, and acts on its triggers.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::{Desk, on_both_hosts};
use crate::kernels::{debian, on_every_kernel};

const FAULT: &str = "vfs_write:retval==-EFAULT";

/// The program goes on for far longer than a test waits, unless the trigger ends the run.
fn one_failing_call_among_100000_is_the_last_in_the_trace(kernel: &str, engine: &str) {
    let desk = Desk::new();
    desk.compile("rare", "rare_fault", "-static");
    let options = format!("--engine {engine} -l vfs_write --stop-on {FAULT} -- ./rare 2000000000 100000");
    desk.record(kernel, &options).exits(0).says("stopped on").says("recorded 100000 calls");
    let (calls, info) = (desk.calls(), desk.ended("trigger"));
    let (last, others) = calls.split_last().unwrap();
    assert_eq!((last.ret.as_deref(), others.len()), (Some("-EFAULT"), 99_999));
    assert!(others.iter().all(|call| call.ret.as_deref() == Some("1")));
    assert_eq!(info["trigger"]["start_ns"], last.start_ns);
}
on_every_kernel!(one_failing_call_among_100000_is_the_last_in_the_trace);

fn trigger_ends_a_run_that_has_no_end_and_a_ring_keeps_what_led_up(host: &str) {
    let desk = Desk::new();
    for engine in ["inline", "breakpoint"] {
        desk.record(
            "builtin:forever",
            &format!("--host {host} --engine {engine} -g hanoi --ring 4K --stop-on move_disc"),
        )
        .exits(0);
        let info = desk.ended("trigger");
        let calls = desk.calls();
        assert_eq!(calls.iter().filter(|call| call.name == "move_disc" && !call.open).count(), 1, "{info}");
        assert!(calls.iter().any(|call| call.name == "hanoi" && call.open));
    }
}
on_both_hosts!(trigger_ends_a_run_that_has_no_end_and_a_ring_keeps_what_led_up, slow when emulated);

#[test]
fn only_the_failing_system_call_is_kept_and_it_is_whole() {
    let desk = Desk::new();
    desk.compile("rare", "rare_fault", "-static");
    desk.record(&debian("6.12"), "--host qemu --errors=efault -- ./rare").exits(3);
    let calls = desk.calls();
    assert_eq!(calls.iter().filter(|call| call.depth == 0).count(), 1);
    assert!(calls.iter().any(|call| call.name == "rw_verify_area" && call.ret.as_deref() == Some("0")));
    assert_eq!(desk.ended("exit")["calls"], calls.len());
    assert_eq!(desk.run("replay --errors=EFAULT").exits(0).stdout.matches("<== -EFAULT starts here").count(), 1);
    desk.run("replay --errors=ENOSPC").exits(0).says("no call passes the filters");
    desk.run("replay --errors=EFALT").exits(2).says("'EFALT' is not an error");
}

#[test]
fn snapshots_end_at_their_calls_and_the_run_goes_on() {
    let desk = Desk::new();
    desk.compile("rare", "rare_fault", "-static");
    let triggers =
        format!("--snapshot-on vfs_write:file->f_pos==10&&comm==rare --snapshot-on {FAULT} --stop-on vfs_rmdir");
    let finished = desk.record(&debian("6.12"), &format!("--host qemu -g vfs_write -D 1 {triggers} -- ./rare 300 200"));
    finished.exits(3).says("saved a snapshot in guestgraph.trace.2").says("the trigger 'vfs_rmdir' never fired");
    let counts = ["guestgraph.trace.1", "guestgraph.trace.2", "guestgraph.trace"]
        .map(|file| desk.json(&format!("info --json {file}")));
    assert_eq!(counts.each_ref().map(|info| info["calls"].as_u64().unwrap()), [11, 200, 300]);
    assert_eq!(counts.each_ref().map(|info| &info["end"]), ["trigger", "trigger", "exit"]);
}

#[test]
fn tasks_are_chosen_by_descent_or_by_name_and_an_event_can_stop_the_run() {
    let (desk, kernel) = (Desk::new(), debian("6.12"));
    desk.compile("causes", "causes", "-static");
    let names = |options: &str| {
        desk.record(&kernel, &format!("--host qemu -D 1 {options} -- ./causes")).exits(0);
        Vec::from_iter(BTreeSet::from_iter(desk.calls().into_iter().filter_map(|call| call.comm))).join(" ")
    };
    assert_eq!(names("--only-cmd"), "causes hog holder init middle source");
    assert_eq!(names("--comm hol*,source --stop-on sched_process_exit:comm==source"), "holder source");
    desk.ended("trigger");
    let last = desk.dump::<Value>("jsonl --comm source").pop().unwrap();
    assert_eq!(last["event"], "sched:sched_process_exit");
}

#[test]
fn trigger_that_cannot_work_is_refused_before_the_boot() {
    let (desk, kernel) = (Desk::new(), debian("6.12"));
    for (options, cause) in [
        ("--stop-on vfs_wirte", "did you mean vfs_write?"),
        ("--stop-on vfs_write:cuont>1", "did you mean count?"),
        ("--stop-on vfs_write:retval==-EFALT", "no error is named EFALT"),
        ("--snapshot-on sched_switch:duration>1s", "an event has no duration"),
        ("--stop-on sched:nothing", "no event matches"),
        ("--engine none --stop-on vfs_write", "a trigger needs probes"),
        ("--only-cmd", "give one after `--`"),
    ] {
        desk.record(&kernel, &format!("--host qemu {options}")).exits(2).says(cause);
    }
    desk.record(&kernel, "--host qemu --snapshot-on vfs_write -o /dev/null -- true")
        .exits(2)
        .says("must be a file too");
    assert!(!desk.path("guestgraph.trace").exists());
}
