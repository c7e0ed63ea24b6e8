//! Trace files, through every view.

use std::io::{Write, sink};
use std::os::fd::AsRawFd;

use guestgraph_graph::export::{self, perfetto, trace_dat};
use guestgraph_graph::info::Info;
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::stacks::Stacks;
use guestgraph_graph::{Chunk, FileStore, Nanos, Selection, Store, Trace, branch_list, jsonl, replay, report};

pub fn files() -> Vec<Vec<u8>> {
    let all = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces/v1")).unwrap();
    let mut paths =
        Vec::from_iter(all.map(|entry| entry.unwrap().path()).filter(|it| it.extension().unwrap() == "trace"));
    paths.sort();
    paths.into_iter().map(|path| std::fs::read(path).unwrap()).collect()
}

/// The same files, as [`chunks`] takes them.
pub fn unpacked() -> Vec<Vec<u8>> {
    let unpack = |file: Vec<u8>| {
        let (mut rest, mut chunks) = (&file[12..], Vec::new());
        while let Some(head) = rest.split_off(..20) {
            let stored = rest.split_off(..u32::from_le_bytes(head.as_chunks().0[1]) as usize).unwrap();
            chunks.push((head[3], zstd::decode_all(stored).unwrap()));
        }
        postcard::to_stdvec(&chunks).unwrap()
    };
    files().into_iter().map(unpack).collect()
}

/// Takes chunks that are not yet packed, so that changes to them get past the checksums.
pub fn chunks(bytes: &[u8]) -> bool {
    let mut packed = Vec::new();
    let mut store = FileStore::new(&mut packed);
    postcard::from_bytes::<Vec<Chunk>>(bytes).into_iter().flatten().for_each(|chunk| _ = store.put(chunk));
    file(&packed)
}

pub fn file(bytes: &[u8]) -> bool {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(trace) = Trace::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()) else { return false };
    let (all, out) = (Selection::default(), &mut sink());
    let choosy = Selection { errors_only: true, fold: true, last: Some(9), no_irq_time: true, ..Selection::default() };
    let timed =
        Selection { min_duration: Nanos(9), range: Some(Nanos(1)..Nanos(1 << 34)), no_sleep_time: true, ..all.clone() };
    let style = replay::Style { colour: true, callers: true, log: true, branches: true, split_time: true };
    for selection in [&all, &choosy, &timed] {
        _ = replay::write(&trace, selection, style, out);
    }
    let views =
        [jsonl::write, branch_list::write_json, trace_dat::write, export::folded, export::flamegraph, export::dot];
    views.into_iter().for_each(|view| _ = view(&trace, &all, out));
    _ = (perfetto::write(&trace, &all, out), branch_list::write_last(&trace, &all, 5, out));
    let tables = [
        report::functions(&trace, &all, report::Sort::P99, true),
        report::callers(&trace, &all, &Pattern::new("*a*")),
        report::diff(&trace, &trace, &timed),
        report::patches(&trace, &all),
    ];
    tables.into_iter().flatten().for_each(|table| _ = table.write(report::Format::Text, out));
    _ = Stacks::of(&trace).map(|stacks| stacks.to_string());
    Info::of(&trace, true).is_ok_and(|info| !info.to_string().is_empty())
}
