//! The typed rows of the analyses, and rendering them separately.

use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::report::{self, Change, Format, Sort, Table};
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::tree::CallTree;
use guestgraph_graph::{Kind, Location, Nanos, Patch, Selection, TaskId, export};

use crate::Guest;
use crate::views::sample;

fn csv(table: &Table) -> String {
    let mut out = Vec::new();
    table.write(Format::Csv, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn function_row_counts_recursion_once_in_its_total() {
    let mut guest = Guest::new();
    guest.enter("recurse", 100, 1);
    guest.enter("recurse", 90, 2);
    guest.leaf("leaf", 80);
    guest.exit(90);
    guest.exit(100);
    let rows = report::function_rows(&guest.finish().open(), &Selection::default(), Sort::Total, false).unwrap();
    let [recurse, leaf] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!((leaf.function.as_str(), leaf.calls, leaf.task), ("leaf", 1, None));
    assert_eq!((recurse.calls, recurse.total, recurse.self_time), (2, Nanos(5000), Nanos(4000)));
    assert_eq!([recurse.average, recurse.p50, recurse.p99, recurse.max], [4000, 3000, 5000, 5000].map(Nanos));
    let buckets: Vec<_> = recurse.durations.buckets().iter().map(|bucket| (bucket.min.0, bucket.calls)).collect();
    assert_eq!(buckets, [(3000, 1), (5000, 1)]);
}

#[test]
fn rows_by_task_can_be_filtered_before_they_are_rendered() {
    let mut rows = report::function_rows(&sample().open(), &Selection::default(), Sort::Name, true).unwrap();
    rows.retain(|row| row.function == "check");
    let tasks: Vec<_> = rows.iter().map(|row| (row.task, row.identity.unwrap().pid)).collect();
    assert_eq!(tasks, [(Some(TaskId(1)), 101), (Some(TaskId(2)), 102)]);
    let expected = "calls,total_ns,self_ns,avg_ns,p50_ns,p99_ns,max_ns,task,fn\n\
                    1,1000,1000,1000,1000,1000,1000,sh-101,check\n\
                    1,1000,1000,1000,1000,1000,1000,cat-102,check\n";
    assert_eq!(csv(&Table::of_functions(&rows)), expected);
}

#[test]
fn caller_rows_are_the_paths_to_a_function() {
    let rows = report::caller_rows(&sample().open(), &Selection::default(), &Pattern::new("check")).unwrap();
    let paths: Vec<_> = rows.iter().map(|row| (row.path.join(" "), row.calls, row.total.0)).collect();
    assert_eq!(paths, [("? read check".into(), 1, 1000), ("? write check".into(), 1, 1000)]);
}

#[test]
fn diff_rows_list_functions_and_then_edges() {
    let [before, after] =
        [["same.isra.0", "old", "more"].as_slice(), &["same", "new", "more", "more"]].map(|callees| {
            let mut guest = Guest::new();
            guest.enter("outer", 100, 1);
            for name in callees {
                guest.leaf(name, 90);
            }
            guest.finish().open()
        });
    let rows = report::diff_rows(&before, &after, &Selection::default()).unwrap();
    let (functions, edges) = rows.split_at(3);
    let (slower, edges) = edges.split_first().unwrap();
    assert_eq!((slower.function.as_str(), slower.change(), slower.self_difference), ("outer", Change::Slower, 1000));
    for (rows, caller) in [(functions, None), (edges, Some("outer"))] {
        let found: Vec<_> = rows.iter().map(|row| (row.function.as_str(), row.change(), row.difference())).collect();
        assert_eq!(found, [("new", Change::Added, 1), ("old", Change::Removed, -1), ("more", Change::Changed, 1)]);
        assert!(rows.iter().all(|row| row.caller.as_deref() == caller));
    }
}

#[test]
fn patch_rows_join_adjacent_writes() {
    let mut guest = Guest::new();
    let location = |offset| Location { symbol: None, offset };
    for (target, byte) in [(0x10, 1), (0x11, 2), (0x20, 3)] {
        let patch = Patch { target: location(target), bytes: vec![byte], writer: location(0x99) };
        let at = guest.at(0);
        guest.builder.add_record(&at, None, Kind::Patch(Box::new(patch)), &mut guest.sink);
    }
    let rows = report::patch_rows(&guest.finish().open(), &Selection::default()).unwrap();
    let found: Vec<_> = rows.iter().map(|row| (row.time.0, row.target.as_str(), row.bytes.clone())).collect();
    assert_eq!(found, [(1000, "0x10", vec![1, 2]), (3000, "0x20", vec![3])]);
    assert!(csv(&Table::of_patches(&rows)).contains("\n1000,0,<task 1>,0x99,0x10,01 02\n"));
}

#[test]
fn call_tree_has_a_node_for_each_path_and_counts_each_edge() {
    let tree = CallTree::by_task_name(&sample().open(), &Selection::default()).unwrap();
    let read = tree.nodes().iter().find(|node| tree.name(node) == "read").unwrap();
    assert_eq!(tree.path(read), ["sh", "read"]);
    assert_eq!((read.calls, read.total, read.self_time), (1, Nanos(162_000), Nanos(5000)));

    let mut counts = tree.call_counts();
    counts.retain(|count| count.function == "check");
    let found: Vec<_> = counts.iter().map(|count| (count.caller.as_deref(), count.calls)).collect();
    assert_eq!(found, [(None, 2), (Some("read"), 1), (Some("write"), 1)]);
    let mut dot = Vec::new();
    export::write_dot(&counts, &mut dot).unwrap();
    assert_eq!(String::from_utf8(dot).unwrap().matches("->").count(), 2);
}

#[test]
fn stacks_hold_the_calls_that_are_still_open() {
    let Stacks(stacks) = Stacks::of(&sample().open()).unwrap();
    let [stack] = &stacks[..] else { panic!("{stacks:?}") };
    assert_eq!((stack.vcpu, stack.whereabouts.pid), (None, Some(102)));
    let frames: Vec<_> = stack.frames.iter().map(|frame| (frame.function.as_str(), frame.dur_ns)).collect();
    assert_eq!(frames, [("write", 157_000)]);
}

#[test]
fn interrupt_that_is_open_when_the_trace_ends_is_subtracted_like_any_other() {
    let mut guest = Guest::new();
    guest.enter("work", 100, 1);
    guest.irq = true;
    guest.enter("handle_irq", 90, 2);
    guest.leaf("tick", 80);
    let trace = guest.finish().open();
    let selection = Selection { no_irq_time: true, ..Selection::default() };
    let rows = report::function_rows(&trace, &selection, Sort::Total, false).unwrap();
    let totals: Vec<_> = rows.iter().map(|row| (row.function.as_str(), row.total, row.self_time)).collect();
    assert_eq!(totals, [("work", Nanos(1000), Nanos(1000))]);
}
