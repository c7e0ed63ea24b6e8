//! The kernel's events are made from what their probes fetched, and are placed among the calls.

use guestgraph_guest::HookKind;
use guestgraph_guest::testing::FakeTask;
use serde_json::json;

use crate::script::{ENGINES, Engine, Guest, Start};

const FORK: &str = "sched_process_fork";
const USER_PAGE: u64 = 0x7f00_0000_0000;

fn fork(guest: &mut Guest) -> &mut Guest {
    let (parent, child) = (FakeTask::new(1, "sh"), FakeTask::new(2, "child"));
    guest.memory().write_task(&child);
    guest.tracepoint(FORK, &[parent.address, child.address])
}

#[test]
fn event_is_recorded_outside_any_subtree() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").events(FORK).boot();
        fork(&mut guest).leaf("a");
        let event = "event: sched_process_fork: comm=sh pid=1 child_comm=child child_pid=2";
        assert_eq!(guest.finish().timeline, [event, "a"], "{engine:?}");
    }
}

#[test]
fn event_has_its_arguments_and_what_is_fetched_from_them() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").events(FORK).fetch("sched:*fork:child->prio, arg1->pid").boot();
        fork(&mut guest);
        let (parent, child) = (json!({"comm": "sh", "pid": 1}), json!({"comm": "child", "pid": 2}));
        let expected = json!({"parent": parent, "child": child, "child->prio": 120, "arg1->pid": 1});
        assert_eq!(guest.finish().json_values(), [expected], "{engine:?}");
    }
}

#[test]
fn only_wanted_tracepoints_are_switched_on_and_an_inline_one_does_not_trap() {
    let mut guest = Start::new(Engine::Inline).events(FORK).boot();
    assert!(guest.is_switched_on(FORK) && !guest.is_switched_on("sched_process_exit"));
    let traps_before = guest.leaf("a").trap_count;
    assert_eq!(fork(&mut guest).trap_count, traps_before);
    assert_eq!(guest.finish().counts.events, 1);
}

#[test]
fn guest_sees_its_own_static_branch_while_it_checks_that() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").events(FORK).boot();
        let entry = guest.address_of("b") + (1 << 30);
        let distance = guest.address_of("trace_sched_process_fork").wrapping_sub(entry);
        guest.memory().write_u32(entry, distance as u32);
        assert!(!guest.call_hooked(HookKind::JumpLabel, &[entry]).is_switched_on(FORK), "{engine:?}");
        assert!(guest.ret().is_switched_on(FORK), "{engine:?}");
        fork(&mut guest);
        let counts = guest.finish().counts;
        assert_eq!((counts.events, counts.gaps), (1, 1), "{engine:?}: the other vCPU could have missed one");
    }
}

#[test]
fn system_call_has_a_raw_event_and_one_of_its_own_at_each_end() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").events("raw_syscalls:* syscalls:*").boot();
        guest.memory().write(USER_PAGE, b"/x\0");
        guest.mkdir(&[USER_PAGE, 0o755], -17, |guest| _ = guest.leaf("a"));
        let expected = [
            "event: sys_enter: NR 83 (7f0000000000, 1ed, 0, 0, 0, 0)",
            "event: sys_enter_mkdir: mkdir(\"/x\", 0755)",
            "a",
            "event: sys_exit: NR 83 = -17",
            "event: sys_exit_mkdir: ret=-EEXIST",
        ];
        assert_eq!(guest.finish().timeline, expected, "{engine:?}");
    }
}
