//! A diff compares time, and sees through what a compiler or a new release has done to the names of functions.

use guestgraph_graph::report::{self, DiffRow};
use guestgraph_graph::tree::CallTree;
use guestgraph_graph::{Architecture, FileStore, Header, Nanos, Selection, TaskId, Trace};

use crate::Guest;

/// Makes the trace of `script`, whose words are `f(` for an entry, `)` for a return, a number for microseconds of work, and `~N` for
/// as many off the CPU.
fn trace(kernel: &str, filter: &str, script: &str) -> Trace {
    let header = Header { kernel: kernel.into(), filter: vec![filter.into()], ..Header::default() };
    let mut guest = Guest::with_store(None, &Architecture::X86_64, header, FileStore::new);
    let mut slot = 1000;
    for word in script.split(' ') {
        if let Some(name) = word.strip_suffix('(') {
            slot -= 10;
            guest.enter(name, slot, slot);
        } else if word == ")" {
            guest.exit(slot);
            slot += 10;
        } else if let Some(micros) = word.strip_prefix('~') {
            let off = guest.next_position(0);
            guest.builder.switch_out(&off, &mut guest.sink);
            guest.time += 1000 * micros.parse::<u64>().unwrap();
            guest.builder.switch_in(
                &guestgraph_graph::builder::Position { task: TaskId(1), ..guest.next_position(0) },
                &mut guest.sink,
            );
        } else {
            guest.time += 1000 * word.parse::<u64>().unwrap();
        }
    }
    guest.finish().open()
}

/// Describes each function that differs, with the microseconds of self time that it has gained.
fn differences(before: &Trace, after: &Trace) -> Vec<String> {
    let describe = |row: DiffRow| {
        let old_name = row.old_name.as_ref().map_or(String::new(), |name| format!(" from {name}"));
        format!("{} {}{old_name} {:+}", row.change().name(), row.function, row.self_difference / 1000)
    };
    let rows = report::diff_rows(before, after, &Selection::default()).unwrap();
    rows.into_iter().filter(|row| row.caller.is_none()).map(describe).collect()
}

#[test]
fn function_that_explains_the_difference_comes_first_whatever_its_count() {
    let before = trace("k", "", "write( check( ) copy( 100 ) lock( 50 ) )");
    let after = trace("k", "", "write( check( ) check( ) check( ) copy( 900 ) lock( 10 ) )");
    assert_eq!(differences(&before, &after), ["slower copy +800", "faster lock -40", "changed check +2"]);
    let first = &report::diff_rows(&before, &after, &Selection::default()).unwrap()[0];
    assert_eq!((first.total_before, first.total_after), (Nanos(101_000), Nanos(901_000)));
}

#[test]
fn wait_counts_for_the_function_that_waits_but_only_in_a_narrowed_trace() {
    let scripts = [10, 5000].map(|micros| format!("read( msleep( schedule_timeout( schedule( ~{micros} ) ) ) )"));
    let [before, after] = scripts.each_ref().map(|script| trace("k", "-g", script));
    assert_eq!(differences(&before, &after), ["slower msleep +4990"]);
    let [before, after] = scripts.each_ref().map(|script| trace("k", "", script));
    assert!(differences(&before, &after).is_empty());
}

#[test]
fn renamed_functions_are_paired() {
    let before = trace("old", "", "f( kmalloc( 5 ) __kmalloc( ) __alloc( ) old_name( g( ) ) gone( ) )");
    let after = trace("new", "", "f( kmalloc_noprof( 25 ) __kmalloc_noprof( ) alloc( ) walk( g( ) ) fresh( ) )");
    let expected = [
        "slower kmalloc_noprof from kmalloc +20",
        "added fresh +1",
        "removed gone -1",
        "renamed __kmalloc_noprof from __kmalloc +0",
        "renamed alloc from __alloc +0",
        "renamed walk from old_name +0",
    ];
    assert_eq!(differences(&before, &after), expected);
}

#[test]
fn inlined_function_counts_as_its_caller_but_only_between_two_builds() {
    let (wrapped, flat) = ("f( outer( inner( 10 g( ) h( ) ) ) )", "f( 14 g( ) h( ) )");
    let expected = ["inlined inner +0", "inlined outer +0"];
    assert_eq!(differences(&trace("old", "", wrapped), &trace("new", "", flat)), expected);
    assert_eq!(differences(&trace("old", "", flat), &trace("new", "", wrapped)), expected);
    let same_build = differences(&trace("k", "", wrapped), &trace("k", "", flat));
    assert_eq!(same_build, ["slower f +15", "removed inner -13", "removed outer -2"]);
}

#[test]
fn tree_has_the_time_off_the_cpu_apart_and_a_halt_is_not_on_it() {
    let off_cpu = |trace: &Trace| {
        let tree = CallTree::by_task_name(trace, &Selection::default()).unwrap();
        Vec::from_iter(tree.nodes()[1..].iter().map(|node| (node.self_time.0 / 1000, node.off_cpu.0 / 1000)))
    };
    assert_eq!(off_cpu(&trace("k", "", "read( 3 schedule( ~70 ) )")), [(5, 0), (71, 70)]);

    let mut guest = Guest::new();
    guest.pid = Some(0);
    guest.enter("do_idle", 100, 1);
    guest.leaf("tick_nohz_idle_enter", 90);
    guest.exit(100);
    assert_eq!(off_cpu(&guest.finish().open()), [(2, 2), (1, 0)]);
}
