//! Fuzzes the reader of trace files, through every view.
//!
//! A view may fail on a damaged trace, so its result is ignored. It must not panic.

use std::io::{Write, sink};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use guestgraph_graph::browse::{self, Direction, Outline, Sought};
use guestgraph_graph::export::{self, perfetto, trace_dat};
use guestgraph_graph::info::Info;
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::why::Explanation;
use guestgraph_graph::{
    Chunk, FileStore, Nanos, Selection, Spacing, Store, Trace, branch_list, jsonl, misses, replay, report,
};

// docs/trace-format.md describes these.
const FILE_HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 20;
const CHUNK_KIND_OFFSET: usize = 3;
const CHUNK_LENGTH_OFFSET: usize = 4;

pub fn file_seeds() -> Vec<Vec<u8>> {
    let versions = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces")).unwrap();
    let entries = versions.flat_map(|version| version.unwrap().path().read_dir().unwrap());
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "trace"));
    paths.sort();
    paths.into_iter().map(|path| std::fs::read(path).unwrap()).collect()
}

pub fn chunk_seeds() -> Vec<Vec<u8>> {
    file_seeds().iter().map(|file| unpack(file)).collect()
}

/// Converts a trace file to the input of [`read_chunks`].
fn unpack(file: &[u8]) -> Vec<u8> {
    let mut rest = &file[FILE_HEADER_BYTES..];
    let mut chunks = Vec::new();
    while let Some(header) = rest.split_off(..CHUNK_HEADER_BYTES) {
        let kind = header[CHUNK_KIND_OFFSET];
        let length = u32::from_le_bytes(*header[CHUNK_LENGTH_OFFSET..].first_chunk().unwrap());
        let stored = rest.split_off(..length as usize).unwrap();
        // Some kinds of chunk are stored as they are.
        let body = zstd::decode_all(stored).unwrap_or_else(|_| stored.into());
        // postcard encodes this pair as it does a `Chunk`, whose fields are private.
        chunks.push((kind, body));
    }
    postcard::to_stdvec(&chunks).unwrap()
}

/// Reads a list of chunks that are not yet compressed, so that changes to them get past the checksums.
pub fn read_chunks(bytes: &[u8]) -> bool {
    let chunks: Vec<Chunk> = postcard::from_bytes(bytes).unwrap_or_default();
    let mut file = Vec::new();
    let mut store = FileStore::with_spacing(&mut file, Spacing { records: 1, size_ratio: 0 });
    for chunk in chunks {
        store.put(chunk).ok();
    }
    read_file(&file)
}

pub fn read_file(bytes: &[u8]) -> bool {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(trace) = Trace::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()) else { return false };
    run_views(&trace);
    Info::of(&trace, true).is_ok_and(|info| !info.to_string().is_empty())
}

fn run_views(trace: &Trace) {
    let out = &mut sink();
    let everything = Selection::default();
    let last_errors =
        Selection { errors_only: true, fold: true, last: Some(9), no_irq_time: true, ..Selection::default() };
    let by_time = Selection {
        min_duration: Nanos(9),
        range: Some(Nanos(1)..Nanos(1 << 34)),
        no_sleep_time: true,
        no_hard_irqs: true,
        ..Selection::default()
    };

    let style = replay::Style {
        colour: true,
        callers: true,
        log: true,
        branches: true,
        split_time: true,
        lines: true,
        timestamps: true,
    };
    for selection in [&everything, &last_errors, &by_time] {
        replay::write(trace, selection, style, out).ok();
    }
    let exports =
        [jsonl::write, branch_list::write_json, trace_dat::write, export::folded, export::flamegraph, export::dot];
    for write in exports {
        write(trace, &everything, out).ok();
    }
    perfetto::write(trace, &everything, out).ok();
    branch_list::write_last(trace, &everything, 5, out).ok();

    let tables = [
        report::functions(trace, &everything, report::Sort::P99, true),
        report::functions(trace, &everything, report::Sort::Total, false),
        report::callers(trace, &everything, &Pattern::new("*a*")),
        report::diff(trace, trace, &by_time),
        report::patches(trace, &everything),
    ];
    for table in tables.into_iter().flatten() {
        table.write(report::Format::Text, out).ok();
    }
    let named = Selection { comms: vec!["a-name-of-more-than-15-bytes".into()], ..by_time };
    misses::find(trace, &named, &[Pattern::new("a#2[m]")], &["sched:*".into()]).ok();
    Info::from_index(trace, true).ok();
    if let Ok(stacks) = Stacks::of(trace) {
        std::hint::black_box(stacks.to_string());
    }
    if let Ok(explanation) = Explanation::of(trace, &everything, &[Pattern::new("*")], None) {
        std::hint::black_box(explanation.to_string());
    }
    browse_a_little(trace);
}

fn browse_a_little(trace: &Trace) -> Option<()> {
    let mut outline = Outline::new(trace);
    let task = browse::task_rows(trace).ok()?.pop()?;
    let first = outline.browser.locate(task.first).ok()??;
    let last = outline.browser.end(first, Direction::Forward).ok()?;
    outline.fold_all(true);
    outline.step(first, Direction::Forward).ok()?;
    outline.sibling(last, Direction::Backward).ok()?;
    outline.shown(last).ok()?;
    let start = Sought::Error.start(trace, &*outline.browser.row(last).ok()?);
    browse::find(trace, &Sought::Error, start, Direction::Backward, || false).ok().map(drop)
}
