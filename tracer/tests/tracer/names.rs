//! The names of tasks and functions, and the patterns that select nothing.

use guestgraph_guest::testing::FakeTask;

use crate::script::{ENGINES, Engine, Start};

#[test]
fn inline_probes_see_renames_even_before_the_first_root() {
    let mut guest = Start::new(Engine::Inline).roots("a").events("sched_process_fork").boot();
    guest.tracepoint("sched_process_fork", &[]);
    assert!(guest.exit_probe("__set_task_comm").is_some());
}

#[test]
fn kernel_thread_has_its_whole_name_even_once_that_is_freed() {
    for engine in ENGINES {
        let (sh, kthread) = (FakeTask::new(1, "sh"), FakeTask::new(2, "rcu_tasks_trace"));
        let mut guest = Start::new(engine).only("a").boot();
        guest.switch_to(&kthread).memory().write_kthread(&kthread, "rcu_tasks_trace_kthread");
        guest.leaf("a").tracer.summary();
        guest.switch_to(&sh).leaf("a").switch_to(&kthread).leaf("a");
        // This one's name is only the start of another's.
        guest.switch_to(&FakeTask::new(3, "rcu_tasks_trace")).leaf("a");
        let comms = ["rcu_tasks_trace_kthread", "sh", "rcu_tasks_trace_kthread", "rcu_tasks_trace"];
        assert_eq!(guest.finish().column("comm"), comms, "{engine:?}");
    }
}

#[test]
fn event_at_a_return_has_its_own_tasks_name_after_another_has_run() {
    for engine in ENGINES {
        let mut guest = Start::new(engine).roots("a").events("sys_exit").boot();
        guest.mkdir(&[], 0, |guest| {
            guest.switch_to(&FakeTask::new(2, "cat")).mkdir(&[], 0, |_| ()).switch_to(&FakeTask::new(1, "sh"));
        });
        assert_eq!(guest.finish().column("comm"), ["cat", "sh"], "{engine:?}");
    }
}

#[test]
fn name_selects_the_function_and_its_clones() {
    for (pattern, expected) in
        [("get", "get get.part.0"), ("get.part.0", "get.part.0"), ("get#1", "get"), ("put", "put.isra.0")]
    {
        let mut start = Start::new(Engine::Inline).roots(pattern);
        start.kernel = start.kernel.function("get").function("get.part.0").function("put.isra.0");
        let mut guest = start.boot();
        guest.run("get get.part.0 put.isra.0 a");
        assert_eq!(guest.finish().timeline.join(" "), expected);
    }
}

#[test]
fn arguments_after_a_structure_are_found_in_registers_and_on_the_stack() {
    for engine in ENGINES {
        let mut start = Start::new(engine).only("by_value");
        start.kernel = start.kernel.function("by_value");
        start.settings.values.arguments = true;
        let mut guest = start.boot();
        for word in 1..=3 {
            guest.memory().write_word(FakeTask::new(1, "sh").slot(0) + 8 * word, 0x10 + word);
        }
        guest.arguments = [1, 2, 3, 4, 5, 6];
        guest.leaf("by_value");
        let expected = r#""args":{"pair":"{0x1, 0x2}","triple":"{0x11, 0x12, 0x13}","last":"3"}"#;
        let jsonl = guest.finish().jsonl();
        assert!(jsonl.contains(expected), "{engine:?} {jsonl}");
    }
}

#[test]
fn patterns_that_selected_nothing_are_named_with_a_likely_cause() {
    let roots = "a b *[dm-mod] absent[dm_mod] *[nbd] c[ext4]";
    let mut guest = Start::new(Engine::Inline).roots(roots).events("sched_process_fork").boot();
    guest.load_module(0, "dm_mod", &["dm_open"], &[]);
    guest.run("a dm_open");
    let messages = guest.tracer.misses();
    let starts = [
        "'absent[dm_mod]' never matched: dm_mod was loaded, but has no such function",
        "'*[nbd]' never matched: no module nbd was loaded, only 'dm_mod'",
        "'c[ext4]' never matched: ext4 may be built into this kernel, where a function has no module; try 'c'",
        "no call of 'b' was recorded",
        "no event 'sched_process_fork' occurred",
    ];
    assert!(
        messages.len() == starts.len()
            && messages.iter().zip(starts).all(|(message, start)| message.starts_with(start)),
        "{messages:#?}"
    );
    assert_eq!(guest.finish().timeline, ["a", "dm_open [dm_mod]"]);
}
