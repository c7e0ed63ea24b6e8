//! Which calls a filter keeps, and how they nest.

use guestgraph_guest::testing::FakeTask;

use crate::script::{ENGINES, Engine, Start, patterns};

/// Checks that `script` gives the same calls under every engine.
#[track_caller]
fn check(describe: impl Fn(Start) -> Start, script: &str, expected: &str) {
    for engine in ENGINES {
        let mut guest = describe(Start::new(engine)).boot();
        guest.run(script);
        assert_eq!(guest.finish().tasks, [format!("sh-1: {expected}")], "{engine:?}");
    }
}

#[test]
fn with_no_filter_every_call_is_recorded() {
    check(|start| start, "a(b c(d)) e", "a(b c(d)) e");
}

#[test]
fn function_with_no_site_leaves_its_callees_to_its_caller() {
    check(|start| start, "a(notrace(b) c)", "a(b c)");
}

#[test]
fn root_keeps_its_own_subtree_each_time_and_nothing_around_it() {
    check(|start| start.roots("c"), "a(b c(d(e)) f) d c(b)", "c(d(e)) c(b)");
}

#[test]
fn root_inside_a_root_does_not_end_the_outer_subtree() {
    check(|start| start.roots("a"), "a(b(a(c)) d) e", "a(b(a(c)) d)");
}

#[test]
fn hidden_function_leaves_its_callees_to_its_caller() {
    check(|start| start.hidden("b"), "a(b(c d) e)", "a(c d e)");
}

#[test]
fn hidden_root_still_begins_a_subtree() {
    check(|start| start.roots("a").hidden("a"), "b a(c(d)) e", "c(d)");
}

#[test]
fn listed_functions_nest_across_those_that_are_left_out() {
    check(|start| start.only("a c"), "a(b(c(d))) d(c)", "a(c) c");
}

#[test]
fn depth_counts_from_the_root() {
    check(|start| start.roots("b").depth(2), "a(b(c(d(e)) f))", "b(c f)");
}

#[test]
fn standalone_call_is_recorded_anywhere_without_its_callees() {
    let describe = |mut start: Start| {
        start.spec.standalone_calls = patterns("d");
        start.roots("a")
    };
    check(describe, "b(d(e)) a(d(e))", "d a(d(e))");
}

#[test]
fn tail_call_into_an_untraced_function_still_ends_the_traced_one() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).only("jumper d").boot();
        guest.call("jumper").tail_call("c").leaf("d").ret().leaf("d");
        assert_eq!(guest.finish().tasks, ["sh-1: jumper(d) d"], "{engine:?}");
    }
}

#[test]
fn frames_that_never_return_are_closed_as_inferred() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).boot();
        guest.call("a").call("b").call("c").unwind().unwind().ret().leaf("d");
        assert_eq!(guest.finish().tasks, ["sh-1: a(b(c!inferred)!inferred) d"], "{engine:?}");
    }
}

#[test]
fn interrupt_nests_under_the_call_that_it_interrupted() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").boot();
        guest.interrupt("f").call("a").call("b").interrupt("f").ret().leaf("c").ret();
        assert_eq!(guest.finish().tasks, ["sh-1: a(b(f@irq) c)"], "{engine:?}");
    }
}

#[test]
fn subtree_belongs_to_its_task_and_not_to_its_vcpu() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").hidden("finish_task_switch").boot();
        guest.call("a").schedule(&FakeTask::new(2, "cat")).run("b(c)");
        guest.schedule(&FakeTask::new(1, "sh")).leaf("d").ret();
        assert_eq!(guest.finish().tasks, ["sh-1: a(d)"], "{engine:?}");
    }
}

#[test]
fn arguments_and_results_are_those_of_the_moment_of_the_call() {
    for engine in ENGINES {
        let mut start = Start::new(engine);
        start.settings.values.arguments = true;
        start.settings.values.results = true;
        let mut guest = start.boot();
        guest.arguments = [11, 12, 13, 14, 15, 16];
        guest.call("a");
        guest.arguments = [0; 6];
        guest.result = 77;
        guest.ret().result = 0;
        let recorded = guest.finish();
        assert_eq!(recorded.values, [(Some(vec![11, 12, 13, 14, 15, 16]), Some(77))], "{engine:?}");
    }
}

#[test]
fn inline_probes_record_calls_with_no_trap_after_the_first() {
    let mut guest = Start::new(Engine::Inline).boot();
    guest.run("a(b c(d)) a(b c(d))");
    assert_eq!(guest.trap_count, 1);
    assert_eq!(guest.finish().counts.calls, 8);
}
