//! Changes to what is recorded while the guest runs.

use guestgraph_guest::testing::FakeTask;
use guestgraph_tracer::{ControlError, Error};

use crate::script::{ENGINES, Engine, Start, filter, patterns};

#[test]
fn open_call_returns_although_the_new_filter_leaves_it_out() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).only("a").live().boot();
        guest.call("a").tracer.set_filter(filter("", "c", ""), false).unwrap();
        guest.leaf("c").ret().leaf("a").leaf("c");
        assert_eq!(guest.finish().tasks, ["sh-1: a(c) c"], "{engine:?}");
    }
}

#[test]
fn appended_patterns_join_those_in_force() {
    let mut guest = Start::new(Engine::Inline).only("a").live().boot();
    guest.tracer.set_filter(filter("", "b a", ""), true).unwrap();
    guest.run("a b c");
    assert_eq!(guest.finish().timeline, ["change: the filter is now -l a,b", "a", "b"]);
}

#[test]
fn refused_filter_changes_nothing() {
    let mut guest = Start::new(Engine::Inline).only("a").live().boot();
    let refused = guest.tracer.set_filter(filter("", "b nonesuch", ""), false);
    assert!(matches!(refused, Err(ControlError::Refused(Error::Usage(message))) if message.contains("'nonesuch'")));
    guest.run("a b");
    assert_eq!(guest.finish().timeline, ["a"]);
}

#[test]
fn hiding_everything_closes_open_calls_and_disarms_their_exits() {
    let mut guest = Start::new(Engine::Traps).live().boot();
    guest.call("a").tracer.set_filter(filter("", "", "*"), false).unwrap();
    assert_eq!([guest.entry_probe("a"), guest.exit_probe("a")], [None, None]);
    assert_eq!(guest.finish().tasks, ["sh-1: a!inferred"]);
}

#[test]
fn calls_nest_rightly_after_a_pause() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).live().boot();
        guest.call("a").tracer.set_paused(None, None, true).unwrap();
        guest.leaf("b").call("c").tracer.set_paused(None, None, false).unwrap();
        guest.leaf("d").ret().leaf("e").ret();
        assert_eq!(guest.finish().tasks, ["sh-1: a(d e)"], "{engine:?}");
    }
}

#[test]
fn pause_can_be_for_one_pid_or_one_vcpu() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).live().boot();
        guest.tracer.set_paused(None, Some(2), true).unwrap();
        guest.tracer.set_paused(None, Some(9999), true).unwrap();
        guest.tracer.set_paused(Some(1), None, true).unwrap();
        guest.leaf("a").switch_to(&FakeTask::new(2, "cat")).leaf("b");
        guest.on_cpu(1).switch_to(&FakeTask::new(3, "ls")).leaf("c");
        assert_eq!(guest.tracer.cpu_recording(0).paused_pids, [2, 9999]);
        let misses = guest.tracer.misses();
        assert!(misses.len() == 1 && misses[0].starts_with("pausing pid 9999 changed nothing"), "{misses:?}");
        assert_eq!(guest.finish().tasks, ["sh-1: a"], "{engine:?}");
    }
}

#[test]
fn consumers_topics_come_and_go_beside_the_filter() {
    let mut guest = Start::new(Engine::Inline).roots("a").live().boot();
    guest.leaf("d").tracer.set_topics(patterns("d"), Vec::new()).unwrap();
    guest.run("d(e) a").tracer.set_topics(Vec::new(), Vec::new()).unwrap();
    guest.leaf("d");
    assert_eq!(guest.finish().tasks, ["sh-1: d a"]);
}

#[test]
fn requests_for_a_missing_vcpu_or_after_the_end_are_refused() {
    let mut guest = Start::new(Engine::Traps).live().boot();
    assert_eq!(
        guest.tracer.select_cpus(Some(2)).unwrap_err().to_string(),
        "there is no vCPU 2: the guest has 2, numbered from 0"
    );
    guest.tracer.stop().unwrap();
    let refused = guest.tracer.set_filter(filter("a", "", ""), false);
    assert!(matches!(refused, Err(ControlError::Refused(Error::Control(message))) if message == "recording has ended"));
}
