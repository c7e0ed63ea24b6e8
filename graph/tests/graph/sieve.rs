//! A sieve keeps the outermost calls that qualify, whole and with their own times, and ends a trace at its trigger.

use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use guestgraph_graph::sieve::{Action, Actor, Findings, Keep, MAX_SNAPSHOTS, Sieve, Trigger};
use guestgraph_graph::{Architecture, End, FileStore, Header, Kind, Nanos, Spacing, Summary, TaskId};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::Value;

use crate::runs::{Step, step, write, write_through};
use crate::{Guest, Saved, repeatable};

const SPACING: Spacing = Spacing { records: 20, size_ratio: 0 };

/// Reports the time of each snapshot, and `None` for a stop.
struct Reporter(Sender<Option<u64>>);

impl Actor for Reporter {
    fn stop(&mut self) {
        self.0.send(None).unwrap();
    }

    fn snapshot(&mut self, summary: &Summary) {
        self.0.send(Some(summary.end_ns)).unwrap();
    }
}

fn sift(steps: &[Step], keep: Keep, triggers: Vec<Trigger>) -> (Saved, Findings, Vec<Option<u64>>) {
    let (findings, (reporter, actions)) = (Arc::<Mutex<Findings>>::default(), channel());
    let bytes = write_through(steps, SPACING, |file, header| {
        Sieve::new(
            file,
            Reporter(reporter),
            &Header { wakers: true, ..header.clone() },
            keep,
            triggers,
            findings.clone(),
        )
    });
    let found = findings.lock().unwrap().clone();
    (Saved { bytes }, found, actions.try_iter().collect())
}

/// Returns each outermost call followed by the calls inside it, task by task.
fn subtrees(saved: &Saved) -> Vec<Vec<Value>> {
    let mut by_task = BTreeMap::<_, Vec<Vec<Value>>>::new();
    for call in saved.calls().into_iter().filter(|object| object["type"] == "call") {
        let subtrees = by_task.entry(call["task"].as_u64()).or_default();
        subtrees.extend((call["depth"] == 0).then(Vec::new));
        subtrees.last_mut().unwrap().push(call);
    }
    by_task.into_values().flatten().collect()
}

fn keep(min_duration: u64, errors_only: bool, by_name: bool) -> Keep {
    let mut keep = Keep::default();
    (keep.min_duration, keep.errors_only) = (Nanos(min_duration), errors_only);
    keep.comms.extend(by_name.then(|| "s?".into()));
    keep
}

proptest! {
    #![proptest_config(repeatable(300))]

    #[test]
    fn kept_calls_are_those_of_the_whole_trace_that_qualify(
        steps in vec(step(), 100..500),
        min_duration in prop_oneof![Just(0), 1..60_000u64],
        errors_only: bool,
        by_name: bool,
    ) {
        let (kept, findings, _) = sift(&steps, keep(min_duration, errors_only, by_name), Vec::new());
        let mut expected = subtrees(&Saved { bytes: write(&steps, SPACING) });
        expected.retain(|calls| {
            calls[0]["dur_ns"].as_u64().unwrap() >= min_duration
                && (!errors_only || calls[0]["ret"] == "-EPERM")
                && (!by_name || calls[0]["comm"] == "sh")
        });
        prop_assert_eq!(findings.counts.calls, expected.concat().len() as u64);
        prop_assert_eq!(subtrees(&kept), expected);
    }

    #[test]
    fn trace_ends_at_the_first_call_that_meets_its_trigger(steps in vec(step(), 100..500), is_held_back: bool) {
        let trigger = Trigger::parse("g: retval == -EPERM", Action::Stop).unwrap();
        let (cut, findings, actions) = sift(&steps, keep(if is_held_back { u64::MAX } else { 0 }, false, false), vec![trigger]);

        let raw = guestgraph_graph::Selection { raw_time: true, ..Default::default() };
        let times = |call: &Value| ["start_ns", "dur_ns"].map(|field| call[field].as_u64().unwrap());
        let calls_of = |saved: &Saved| {
            let mut calls = Vec::from_iter(saved.selected(&raw).into_iter().filter(|object| object["type"] == "call"));
            calls.sort_by_key(times);
            calls
        };
        let all = calls_of(&Saved { bytes: write(&steps, SPACING) });
        let failed = all.iter().filter(|call| call["fn"] == "g" && call["ret"] == "-EPERM");
        let Some(first) = failed.min_by_key(|call| times(call).iter().sum::<u64>()) else {
            prop_assert!(actions.is_empty() && findings.summary.is_none() && findings.firings == [0]);
            return Ok(());
        };
        let (summary, end) = (cut.open().summary().unwrap().clone(), times(first).iter().sum::<u64>());
        prop_assert_eq!((summary.end, summary.end_ns, actions), (End::Trigger, end, vec![None]));
        prop_assert_eq!(summary.trigger.unwrap().start_ns, times(first)[0]);
        let calls = calls_of(&cut);
        prop_assert!(calls.contains(first));
        if is_held_back {
            prop_assert_eq!(calls.iter().filter(|call| call["depth"] == 0).count(), 1);
        } else {
            prop_assert!(calls.iter().map(|call| times(call)[0]).eq(all.iter().map(|call| times(call)[0]).filter(|&start| start <= end)));
        }
    }

    #[test]
    fn snapshots_are_limited_and_leave_the_trace_as_it_would_be(steps in vec(step(), 100..500)) {
        let (sifted, findings, actions) = sift(&steps, Keep::default(), vec![Trigger::parse("test:event", Action::Snapshot).unwrap()]);
        let whole = Saved { bytes: write(&steps, SPACING) }.calls();
        let events = whole.iter().filter(|object| object["type"] == "event").count() as u64;
        prop_assert_eq!((findings.firings[0], actions.iter().flatten().count() as u64), (events, events.min(MAX_SNAPSHOTS)));
        prop_assert_eq!(sifted.calls(), whole);
    }
}

#[test]
fn command_is_known_by_descent_even_if_its_pids_are_used_again() {
    let mut keep = Keep::default();
    keep.only_command = true;
    let header = Header::default();
    let mut guest = Guest::with_store(None, &Architecture::X86_64, header.clone(), |file| {
        Sieve::new(FileStore::new(file), Reporter(channel().0), &header, keep, Vec::new(), Arc::default())
    });
    // Each is a parent, the new task's number and pid, and the one call that it makes.
    for (parent, task, pid, function) in [
        (0, 1, 70, "command"),
        (9, 2, 71, "helper"),
        (1, 3, 72, "child"),
        (3, 4, 73, "grandchild"),
        (2, 5, 72, "stranger"),
    ] {
        let at = guestgraph_graph::builder::Position { task: TaskId(parent), ..guest.at(0) };
        guest.builder.add_record(&at, None, Kind::NewTask(pid), &mut guest.sink);
        (guest.task, guest.pid) = (task, Some(pid));
        guest.leaf(function, 100);
    }
    assert_eq!(guest.finish().outline(), "command child grandchild");
}
