//! The layout of `replay`, and what each selection keeps.

use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::replay::Style;
use guestgraph_graph::{Error, Nanos, Selection};

use crate::{Guest, Saved};

/// `sh` is interrupted, sleeps while `cat` runs, and wakes on another CPU.
pub fn sample() -> Saved {
    let mut guest = Guest::new();
    guest.enter("read", 100, 1);
    guest.leaf("check", 90);
    guest.irq = true;
    guest.leaf("tick", 50);
    guest.irq = false;
    guest.enter("schedule", 90, 2);
    guest.task = 2;
    guest.comm = b"cat";
    guest.enter("write", 100, 3);
    guest.time += 150_000;
    guest.leaf("check", 90);
    guest.task = 1;
    guest.comm = b"sh";
    guest.cpu = 1;
    guest.exit(90);
    guest.leaf("copy", 90);
    guest.exit(100);
    guest.finish()
}

#[test]
fn replay_has_function_graphs_layout() {
    let expected = "\
# tracer: function_graph
#
# CPU  TASK/PID         DURATION                  FUNCTION CALLS
# |     |    |           |   |                     |   |   |   |
 0)     sh-101     |               |  read() {
 0)     sh-101     |   1.000 us    |    check();
 0)     sh-101     |   ==========> |
 0)     sh-101     |   1.000 us    |    tick();
 0)     sh-101     |   <========== |
 0)     sh-101     |               |    schedule() {
 ------------------------------------------
 0)     sh-101     =>    cat-102
 ------------------------------------------

 0)    cat-102     |               |  write() {
 0)    cat-102     |   1.000 us    |    check();
 1)     sh-101     | ! 154.000 us  |    } /* schedule */
 1)     sh-101     |   1.000 us    |    copy();
 1)     sh-101     | ! 162.000 us  |  } /* read */
# the trace ends here; the durations below run to its end
 0)    cat-102     | ! 157.000 us  |  } /* write: still open */
";
    assert_eq!(sample().replay(Style::default()), expected);
}

#[test]
fn overhead_marks_and_digits_are_ftraces() {
    let columns = [
        (10_000, "  10.000 us   "),
        (10_001, "+ 10.001 us   "),
        (100_001, "! 100.001 us  "),
        (1_000_001, "# 1000.001 us "),
        (12_345_678, "* 12345.67 us "),
        (123_456_789, "@ 123456.7 us "),
        (1_234_567_890, "$ 1234567 us  "),
    ];
    let mut guest = Guest::new();
    for (nanos, _) in columns {
        guest.enter("f", 100, 1);
        guest.time += nanos - 1000;
        guest.exit(100);
    }
    let text = guest.finish().replay(Style::default());
    let found: Vec<_> = text.lines().skip(4).map(|line| &line.split('|').nth(1).unwrap()[1..]).collect();
    assert_eq!(found, columns.map(|(_, column)| column));
}

#[test]
fn callers_and_colour_are_options() {
    assert!(sample().replay(Style { callers: true, ..Style::default() }).contains("|    schedule() { /* <-0x2 */\n"));
    assert!(sample().replay(Style { colour: true, ..Style::default() }).contains("\x1b[35mtick\x1b[0m();"));
}

#[test]
fn hostile_task_name_stays_text() {
    let mut guest = Guest::new();
    guest.comm = b"\x1b[2J\n\"\xff";
    guest.leaf("f", 100);
    let saved = guest.finish();
    let text = saved.replay(Style::default());
    assert_eq!((text.lines().count(), text.contains('\x1b')), (5, false));
    assert_eq!(saved.calls()[0]["comm"], "\x1b[2J\n\"\u{fffd}");
}

#[test]
fn each_selection_keeps_its_calls_at_their_new_depth() {
    let all = Selection::default;
    let saved = sample();
    for (selection, expected) in [
        (all(), "read .check .tick .schedule .copy write+ .check"),
        (Selection { no_irqs: true, ..all() }, "read .check .schedule .copy write+ .check"),
        (Selection { pids: vec![102], ..all() }, "write+ .check"),
        (Selection { comms: vec!["s?".into()], ..all() }, "read .check .tick .schedule .copy"),
        (Selection { cpus: vec![1], ..all() }, "copy"),
        (Selection { min_duration: Nanos(154_000), ..all() }, "read .schedule write+"),
        (Selection { min_duration: Nanos(160_000), ..all() }, "read"),
        (Selection { max_depth: Some(1), ..all() }, "read write+"),
        (
            Selection { roots: vec![Pattern::new("sch*"), Pattern::new("write_alias")], ..all() },
            "schedule write+ .check",
        ),
    ] {
        assert_eq!(saved.outline_of(&selection), expected, "{selection:?}");
    }
}

#[test]
fn self_time_does_not_depend_on_the_selection() {
    let calls = sample().selected(&Selection { max_depth: Some(1), ..Selection::default() });
    assert_eq!((&calls[0]["dur_ns"], &calls[0]["self_ns"]), (&162_000.into(), &5000.into()));
}

#[test]
fn root_that_is_not_in_the_trace_is_an_error_with_a_suggestion() {
    let selection = Selection { roots: vec![Pattern::new("raed")], ..Selection::default() };
    let error = selection.check(&sample().open()).unwrap_err();
    assert!(matches!(error, Error::NoMatch { .. }));
    let causes = "it may have been inlined, filtered out while recording, or never called";
    assert_eq!(error.to_string(), format!("no function in this trace matches 'raed' (did you mean read?); {causes}"));
}

#[test]
fn calls_with_very_many_callees_keep_their_place_and_duration() {
    let sizes = [4094, 4095, 4096, 4097, 10_000];
    let mut guest = Guest::new();
    let mut expected = Vec::new();
    guest.enter("outer", 100, 1);
    for size in sizes {
        guest.enter("inner", 90, 2);
        for _ in 0..size {
            guest.leaf("leaf", 80);
        }
        guest.exit(90);
        expected.push(("inner", 2000 * size + 1000));
        expected.extend((0..size).map(|_| ("leaf", 1000)));
    }
    expected.insert(0, ("outer", guest.time));
    let calls = guest.finish().calls();
    let found = calls.iter().map(|call| (call["fn"].as_str().unwrap(), call["dur_ns"].as_u64().unwrap()));
    assert!(found.eq(expected));
}
