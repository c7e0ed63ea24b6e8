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
        assert!(read(&saved, &bytes).is_err(), "bit {bit}");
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
