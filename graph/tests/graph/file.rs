//! Trace files that are cut short, damaged, or not ours.

use std::fs;

use guestgraph_graph::info::Info;
use guestgraph_graph::{Error, Trace};

use crate::{Guest, Saved};

/// Three chunks of ten calls each.
fn sample() -> Saved {
    let mut guest = Guest::new();
    for name in ["a", "b", "c"] {
        (0..10).for_each(|_| guest.leaf(name, 100));
        guest.names.writer.flush();
    }
    guest.finish()
}

fn read(saved: &Saved, bytes: &[u8]) -> Result<Info, Error> {
    fs::write(&saved.path, bytes).unwrap();
    Info::of(&Trace::open(&saved.path)?, false)
}

#[test]
fn file_cut_anywhere_opens_up_to_its_last_whole_chunk() {
    let saved = sample();
    let whole = fs::read(&saved.path).unwrap();
    let mut states: Vec<_> = (0..=whole.len())
        .map(|len| read(&saved, &whole[..len]).ok().map(|it| (it.counts.calls, it.truncated)))
        .collect();
    states.dedup();
    assert_eq!(
        states,
        [None, Some((0, true)), Some((10, true)), Some((20, true)), Some((30, true)), Some((30, false))]
    );
}

#[test]
fn no_flipped_bit_goes_unnoticed() {
    let saved = sample();
    let whole = fs::read(&saved.path).unwrap();
    for bit in 0..8 * whole.len() {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&saved, &bytes).map_or(bit < 8 * 12, |info| info.damaged.len() == 1), "bit {bit}");
    }
}

#[test]
fn damaged_chunk_is_named_and_skipped_and_the_rest_is_read_rightly() {
    let saved = sample();
    let whole = fs::read(&saved.path).unwrap();
    let starts = |kind: &[u8]| Vec::from_iter((0..whole.len()).filter(|&at| whole[at..].starts_with(kind)));
    let (records, symbols) = (starts(b"GGCR")[1], starts(b"GGCS")[1]);
    for (chunk, byte, middle) in [(records, 5, ""), (records, 30, ""), (symbols, 30, "<lost symbol> ")] {
        let mut bytes = whole.clone();
        bytes[chunk + byte] ^= 1;
        assert_eq!(read(&saved, &bytes).unwrap().damaged[0].offset, chunk as u64);
        assert_eq!(saved.outline(), ["a ", middle, "c "].map(|it| it.repeat(10)).concat().trim_end());
        assert!(saved.calls().iter().all(|call| call["comm"] == "sh" && call["dur_ns"] == 1000));
    }
}

#[test]
fn newer_format_and_other_files_are_told_apart() {
    let saved = sample();
    let mut bytes = fs::read(&saved.path).unwrap();
    bytes[8] += 1;
    assert!(matches!(read(&saved, &bytes), Err(Error::Newer { version: 2, .. })));
    assert!(matches!(read(&saved, b"# tracer: function_graph\n"), Err(Error::NotATrace(_))));
}
