//! However a trace is divided into streams, segments and spans, and among threads, every view gives the same bytes.

use guestgraph_graph::export::{self, perfetto, trace_dat};
use guestgraph_graph::info::Info;
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::report::{self, Format, Sort};
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::warnings::Warning;
use guestgraph_graph::{Error, Nanos, Selection, Spacing, Trace, jsonl, replay, walk};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::repeatable;
use crate::runs::{NO_CHECKPOINTS, long_run, open, step, write};

fn replay_of(trace: &Trace, selection: &Selection) -> String {
    let mut out = Vec::new();
    let style = replay::Style { callers: true, log: true, split_time: true, ..replay::Style::default() };
    replay::write(trace, selection, style, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn report_of(trace: &Trace, selection: &Selection, by_task: bool) -> String {
    let mut out = Vec::new();
    report::functions(trace, selection, Sort::Total, by_task).unwrap().write(Format::Json, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// Returns the output of every view.
fn views(trace: &Trace, selection: &Selection) -> Vec<String> {
    let mut texts =
        vec![replay_of(trace, selection), report_of(trace, selection, false), report_of(trace, selection, true)];
    // This is the quick way, and the one that a consumer of a live trace has.
    let (mut quick, mut ordinary) = (Vec::new(), Vec::new());
    replay::write(trace, selection, replay::Style::default(), &mut quick).unwrap();
    walk(trace, selection, &mut replay::Replay::new(replay::Style::default(), &mut ordinary)).unwrap();
    assert_eq!(String::from_utf8(quick).unwrap(), String::from_utf8(ordinary).unwrap());

    let perfetto =
        |trace: &_, selection: &_, out: &mut dyn std::io::Write| perfetto::write(trace, selection, out).map(drop);
    for export in [jsonl::write, export::folded, export::flamegraph, trace_dat::write, perfetto] {
        let mut out = Vec::new();
        export(trace, selection, &mut out).unwrap();
        texts.push(out.escape_ascii().to_string());
    }
    let info = Info::from_index(trace, true).unwrap();
    texts.push(format!("{:?}", (info.counts, info.warnings, info.log, info.damaged, Warning::all(trace).unwrap())));
    texts.push(serde_json::to_string(&Stacks::of(trace).unwrap()).unwrap());
    texts
}

fn selection() -> impl Strategy<Value = Selection> {
    let sometimes = || prop::bool::weighted(0.2);
    let range = (0..400_000u64, 1..60_000u64).prop_map(|(start, len)| Nanos(start)..Nanos(start + len));
    let later = (prop::option::of(range), prop::option::weighted(0.25, 1..30usize), sometimes(), sometimes());
    (later, [(); 8].map(|()| sometimes())).prop_map(|((range, last, fold, is_slow), flags)| {
        let [no_irqs, raw_time, no_sleep_time, no_irq_time, by_comm, by_cpu, by_root, by_depth] = flags;
        Selection {
            range,
            last,
            fold,
            min_duration: Nanos(if is_slow { 9000 } else { 0 }),
            no_irqs,
            raw_time,
            no_sleep_time,
            no_irq_time,
            comms: Vec::from_iter(by_comm.then(|| "sh".into())),
            cpus: Vec::from_iter(by_cpu.then_some(1)),
            roots: Vec::from_iter(by_root.then(|| Pattern::new("g"))),
            max_depth: by_depth.then_some(2),
            ..Selection::default()
        }
    })
}

proptest! {
    #![proptest_config(repeatable(600))]

    #[test]
    fn views_of_a_divided_trace_equal_those_of_one_serial_pass(
        steps in vec(step(), 100..400),
        selection in selection(),
        records in prop_oneof![Just(1), 1..80usize],
        threads in 1..5usize,
        has_index: bool,
    ) {
        let mut bytes = write(&steps, Spacing { records, size_ratio: 0 });
        if !has_index {
            bytes.pop();
        }
        let (divided, whole) = (open(bytes, threads), open(write(&steps, NO_CHECKPOINTS), 1));
        for (found, expected) in views(&divided, &selection).iter().zip(views(&whole, &selection)) {
            prop_assert_eq!(found, &expected);
        }
    }
}

const CLOSE_CHECKPOINTS: Spacing = Spacing { records: 1, size_ratio: 0 };

/// Returns the share of the file that a view has read, with each pass counted.
fn share_read<T>(bytes: &[u8], view: impl Fn(&Trace) -> T) -> f64 {
    let trace = open(bytes.into(), 1);
    view(&trace);
    trace.progress().bytes() as f64 / bytes.len() as f64
}

#[test]
fn views_of_a_part_read_only_that_part() {
    let steps = long_run(800_000, 3);
    let (bytes, whole) = (write(&steps, CLOSE_CHECKPOINTS), open(write(&steps, NO_CHECKPOINTS), 1));
    let range = Selection { range: Some(Nanos(50_000_000)..Nanos(50_010_000)), ..Selection::default() };
    let last = Selection { last: Some(100), fold: true, ..Selection::default() };
    for (selection, max_share) in [(range, 0.02), (last, 0.25)] {
        let expected = replay_of(&whole, &selection);
        assert!(expected.contains("sh-101"), "the blocked task's call is shown");
        let share = share_read(&bytes, |trace| assert_eq!(replay_of(trace, &selection), expected));
        assert!(share < max_share, "{share}");
    }
    assert!(share_read(&bytes, |trace| Stacks::of(trace).unwrap()) < 0.02);
    assert!(
        share_read(&bytes, |trace| assert_eq!(Info::from_index(trace, false).unwrap().counts.calls, 800_002)) < 0.02
    );
}

#[test]
fn last_calls_count_all_of_a_loop_that_began_long_before() {
    let trace = open(write(&long_run(200_000, 150_000), CLOSE_CHECKPOINTS), 1);
    let text = replay_of(&trace, &Selection { last: Some(2), fold: true, ..Selection::default() });
    assert!(text.contains("/* 150000 times */") && text.contains("/* 50000 times */"), "{text}");
}

#[test]
fn damage_gives_the_same_report_on_any_number_of_threads() {
    let whole = write(&long_run(20_000, 3), CLOSE_CHECKPOINTS);
    let intact = report_of(&open(whole.clone(), 1), &Selection::default(), false);
    for (kind, loses_calls) in [(b"GGCG", true), (b"GGCC", false), (b"GGCI", false)] {
        let mut bytes = whole.clone();
        let starts = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(kind)));
        bytes[starts[starts.len() / 2] + 25] ^= 1;
        let [serial, parallel] =
            [1, 4].map(|threads| report_of(&open(bytes.clone(), threads), &Selection::default(), false));
        assert_eq!((&parallel, serial != intact), (&serial, loses_calls));
        assert_eq!(Info::of(&open(bytes, 1), false).unwrap().damaged.len(), 1);
    }
}

#[test]
fn truncated_file_still_has_the_use_of_its_checkpoints() {
    let steps = long_run(200_000, 3);
    let mut bytes = write(&steps, CLOSE_CHECKPOINTS);
    bytes.truncate(bytes.len() * 3 / 4);
    let trace = open(bytes.clone(), 2);
    let calls = Info::of(&trace, false).unwrap().counts.calls;
    assert!(trace.summary().is_none() && (100_000..200_000).contains(&calls));
    assert!(report_of(&trace, &Selection::default(), false).starts_with(&format!("{{\"calls\":{calls},")));
    let open_calls = |trace: &Trace| {
        Vec::from_iter(Stacks::of(trace).unwrap().0.iter().map(|stack| stack.frames[0].function.clone()))
    };
    assert!(share_read(&bytes, |trace| assert_eq!(open_calls(trace), ["h", "f"])) < 0.02);
}

/// Returns `bytes` up to its last checkpoint, with the one before that changed, and its checksums made right again.
fn with_changed_checkpoint(bytes: &[u8], changes: &[(Index, u8)]) -> Option<Vec<u8>> {
    const HEAD_LEN: usize = 20;
    let starts = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"GGCC")));
    let &[start, last] = starts.last_chunk()?;
    let end = start + HEAD_LEN + u32::from_le_bytes(*bytes[start + 4..].first_chunk()?) as usize;
    let mut body = zstd::decode_all(&bytes[start + HEAD_LEN..end]).unwrap();
    changes.iter().for_each(|(index, byte)| *index.get_mut(&mut body) = *byte);

    let stored = zstd::encode_all(&body[..], 1).unwrap();
    let fields = [stored.len() as u32, body.len() as u32, crc32fast::hash(&stored)].map(u32::to_le_bytes);
    let head = [b"GGCC", fields.as_flattened()].concat();
    Some([&bytes[..start], &head, &crc32fast::hash(&head).to_le_bytes(), &stored, &bytes[end..last]].concat())
}

proptest! {
    #![proptest_config(repeatable(1500))]

    #[test]
    fn false_checkpoint_gives_a_result_or_an_error_that_names_damage(
        steps in vec(step(), 100..200),
        selection in selection(),
        changes in vec((any::<Index>(), prop_oneof![0..4u8, any::<u8>()]), 1..3),
    ) {
        let bytes = with_changed_checkpoint(&write(&steps, CLOSE_CHECKPOINTS), &changes);
        prop_assume!(bytes.is_some());
        let (trace, out) = (&open(bytes.unwrap(), 2), &mut std::io::sink());
        for result in [
            replay::write(trace, &selection, replay::Style::default(), out),
            jsonl::write(trace, &selection, out),
            report::functions(trace, &selection, Sort::Total, false).map(drop),
            Stacks::of(trace).map(drop),
            Info::from_index(trace, true).map(drop),
        ] {
            prop_assert!(matches!(result, Ok(()) | Err(Error::Damaged { .. })), "{result:?}");
        }
    }
}
