//! Functions that share a name, tasks whose names are long or change, and names that select nothing.

use guestgraph_graph::misses::{self, Miss};
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::replay::Style;
use guestgraph_graph::report::{self, Sort};
use guestgraph_graph::{Comm, Nanos, Selection, Symbol, export, stacks};

use crate::views::sample;
use crate::{Guest, Saved};

/// Calls two functions named `show`, each of which has a callee of its own. The second is still open at the end.
fn namesakes(sympos: [Option<u32>; 2], first_calls: usize) -> Saved {
    let mut guest = Guest::new();
    for ((key, address), sympos) in [("first", 0x1000), ("second", 0x2000)].into_iter().zip(sympos) {
        let id = guest.sink.writer.define(Symbol { name: "show".into(), address, sympos, ..Symbol::default() });
        guest.sink.ids.insert(key.into(), id);
    }
    for _ in 0..first_calls {
        guest.enter("first", 100, 1);
        guest.leaf("cpus", 90);
        guest.exit(100);
    }
    guest.enter("second", 100, 1);
    guest.leaf("consoles", 90);
    guest.finish()
}

#[test]
fn functions_of_one_name_stay_apart_in_every_view() {
    // Release 0.1.0 recorded no sympos.
    for (sympos, [first, second]) in [([Some(2), Some(5)], ["show#2", "show#5"]), ([None; 2], ["show#1", "show#2"])] {
        let saved = namesakes(sympos, 2);
        let (trace, all) = (saved.open(), Selection::default());
        let rows = report::function_rows(&trace, &all, Sort::Name, false).unwrap();
        let rows = Vec::from_iter(rows.iter().map(|row| (&*row.function, &*row.label, row.calls)));
        assert_eq!(rows[2..], [("show", first, 2), ("show", second, 1)]);

        let paths = report::caller_rows(&trace, &all, &Pattern::new("c*")).unwrap();
        assert_eq!([&paths[0].path[1..], &paths[1].path[1..]], [[first, "cpus"], [second, "consoles"]]);
        for write in [export::folded, export::dot, export::flamegraph, export::trace_dat::write] {
            let mut out = Vec::new();
            write(&trace, &all, &mut out).unwrap();
            let text = String::from_utf8_lossy(&out);
            assert!(text.contains(first) && text.contains(second), "{text}");
        }
        assert!(saved.replay(Style::default()).contains(&format!("{second}() {{")));
        assert!(stacks::Stacks::of(&trace).unwrap().to_string().contains(second));
        assert_ne!(saved.calls()[0]["sympos"], saved.calls()[4]["sympos"]);

        let only = |pattern| saved.outline_of(&Selection { roots: vec![Pattern::new(pattern)], ..all.clone() });
        assert_eq!(only(second), "show+ .consoles");
        assert_eq!(only("show"), saved.outline());
    }
}

#[test]
fn diff_keeps_functions_of_one_name_apart_only_if_their_numbers_mean_the_same() {
    let changed = |sympos| {
        let rows = report::diff_rows(&namesakes(sympos, 1).open(), &namesakes(sympos, 3).open(), &Selection::default());
        Vec::from_iter(rows.unwrap().into_iter().filter(|row| row.caller.is_none()).map(|row| row.function))
    };
    assert_eq!(changed([Some(2), Some(5)]), ["show#2", "cpus"]);
    assert_eq!(changed([None; 2]), ["show", "cpus"]);
}

#[test]
fn renamed_task_has_a_row_under_each_of_its_names() {
    let mut guest = Guest::new();
    guest.leaf("fsync", 100);
    guest.comm = b"kworker/u8:12";
    guest.leaf("fsync", 100);
    guest.leaf("fsync", 100);
    let saved = guest.finish();
    let rows = report::function_rows(&saved.open(), &Selection::default(), Sort::Calls, true).unwrap();
    let rows = Vec::from_iter(rows.iter().map(|row| (row.identity.unwrap().comm.to_text().into_owned(), row.calls)));
    assert_eq!(rows, [("sh".into(), 1), ("kworker/u8:12".into(), 2)]);
    assert!(saved.replay(Style::default()).contains(" kworker/u8:12-101 |"));
}

#[test]
fn task_is_named_by_its_whole_name_or_by_what_linux_keeps_of_it() {
    let cut = Comm::new(b"a-rather-long-p");
    for pattern in
        ["a-rather-long-program-name", "a-rather-long-prog*", "a-rather-long-p", "a-r*", "?-rather-long-program"]
    {
        assert!(cut.is_named_by(pattern), "{pattern}");
    }
    for pattern in ["a-rather-long", "a-rather-long-story", "*program-name"] {
        assert!(!cut.is_named_by(pattern), "{pattern}");
    }
    assert!(!Comm::new(b"short").is_named_by("short-but-then-much-longer"));
    assert!(Comm::new(&"überprüfungslauf".as_bytes()[..15]).is_named_by("überprüfungslauf"));
    assert!(Comm::new(&"äöüäöüäöü".as_bytes()[..15]).is_named_by("äöüäöüäöü"));

    let kthread = Comm::full(b"rcu_tasks_trace_kthread");
    assert!(kthread.is_named_by("rcu_tasks_trace_kthread") && kthread.is_named_by("rcu_tasks_trace"));
    assert!(!kthread.is_named_by("rcu_tasks_trace_other"));
}

#[test]
fn each_part_of_a_selection_that_selects_nothing_is_found() {
    let trace = sample().open();
    let find = |selection, function: &str, event: &str| {
        let functions = Vec::from_iter(function.split_terminator(' ').map(Pattern::new));
        let events = Vec::from_iter(event.split_terminator(' ').map(String::from));
        misses::find(&trace, &selection, &functions, &events).unwrap().misses
    };
    let comms = |list: [&str; 2]| Selection { comms: list.map(String::from).into(), ..Selection::default() };
    assert_eq!(find(comms(["sh", "c*"]), "copy", ""), []);
    assert_eq!(find(comms(["sh", "ls"]), "", ""), [Miss::Comm("ls".into())]);
    assert_eq!(
        find(Selection { pids: vec![101, 7], cpus: vec![1, 3], ..Selection::default() }, "", ""),
        [Miss::Pids(vec![7]), Miss::Cpu(3)]
    );
    assert_eq!(
        find(Selection { range: Some(Nanos(1 << 40)..Nanos(u64::MAX)), ..Selection::default() }, "", ""),
        [Miss::Range]
    );
    assert_eq!(find(Selection { pids: vec![102], cpus: vec![1], ..Selection::default() }, "", ""), [Miss::EveryCall]);
    assert_eq!(
        find(comms(["cat", "cat"]), "write copy", "sched:*"),
        [Miss::Function(Pattern::new("copy")), Miss::Event("sched:*".into())]
    );
}

#[test]
fn relay_is_hidden_unless_it_is_asked_for() {
    let mut guest = Guest::new();
    for (task, pid, comm, function) in
        [(1, 1, "swapper/0", "boot"), (1, 1, "guestgraph-init", "relay"), (2, 70, "guestgraph-init", "namesake")]
    {
        (guest.task, guest.pid, guest.comm) = (task, Some(pid), comm.as_bytes());
        guest.leaf(function, 0x100);
    }
    let saved = guest.finish();
    let shown = |selection| saved.outline_of(&selection);
    assert_eq!(shown(Selection::default()), "boot namesake");
    assert_eq!(shown(Selection { with_relay: true, ..Selection::default() }), "boot relay namesake");
    assert_eq!(shown(Selection { pids: vec![1], ..Selection::default() }), "boot relay");
    assert_eq!(shown(Selection { comms: vec!["guestgraph*".into()], ..Selection::default() }), "relay namesake");
    assert_eq!(guestgraph_graph::info::Info::of(&saved.open(), false).unwrap().counts.calls, 3);
}
