//! Trace files that are truncated, damaged, or not traces at all.

use std::fs;

use guestgraph_graph::info::Info;
use guestgraph_graph::{Error, FORMAT_VERSION, Trace};

use crate::{Guest, Saved};

const VERSION_OFFSET: usize = 8;
const FIRST_CHUNK_OFFSET: usize = 12;
// The offsets, from the start of a chunk, of a byte in its head and of one in its body.
const IN_HEAD: usize = 5;
const IN_BODY: usize = 30;

/// Returns a trace with three chunks of ten calls each.
fn sample() -> Saved {
    let mut guest = Guest::new();
    for name in ["a", "b", "c"] {
        for _ in 0..10 {
            guest.leaf(name, 100);
        }
        guest.sink.writer.flush();
    }
    guest.finish()
}

/// Reads `bytes` both from a file and from memory, which must agree.
fn read(bytes: &[u8]) -> Result<Info, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let [from_file, from_memory] =
        [Trace::open(file.path()), Trace::from_bytes(bytes.to_vec())].map(|trace| Info::of(&trace?, false));
    assert_eq!(from_file.as_ref().ok().map(Info::to_string), from_memory.as_ref().ok().map(Info::to_string));
    from_file
}

#[test]
fn file_cut_anywhere_opens_up_to_its_last_whole_chunk() {
    let whole = sample().bytes;
    let mut states: Vec<_> =
        (0..=whole.len()).map(|len| read(&whole[..len]).ok().map(|info| (info.counts.calls, info.truncated))).collect();
    states.dedup();
    assert_eq!(
        states,
        [None, Some((0, true)), Some((10, true)), Some((20, true)), Some((30, true)), Some((30, false))]
    );
}

#[test]
fn no_flipped_bit_goes_unnoticed() {
    let whole = sample().bytes;
    for bit in 0..8 * whole.len() {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        match read(&bytes) {
            // Chunks are read by their kinds, so the number of an earlier version changes nothing else.
            Ok(info) if info.format_version != FORMAT_VERSION => assert_eq!(info.counts.calls, 30, "bit {bit}"),
            Ok(info) => assert_eq!(info.damaged.len(), 1, "bit {bit}"),
            Err(error) => assert!(bit / 8 < FIRST_CHUNK_OFFSET, "bit {bit}: {error}"),
        }
    }
}

#[test]
fn damaged_chunk_is_named_and_skipped_and_the_rest_is_read_correctly() {
    let whole = sample().bytes;
    let starts = |kind: &[u8]| Vec::from_iter((0..whole.len()).filter(|&at| whole[at..].starts_with(kind)));
    let records = starts(b"GGCG")[1];
    let symbols = starts(b"GGCS")[1];
    let lost = [symbols, starts(b"GGCK")[1]].map(|chunk| (chunk, IN_BODY, "<lost symbol> "));
    for (chunk, byte, middle) in [(records, IN_HEAD, ""), (records, IN_BODY, "")].into_iter().chain(lost) {
        let mut bytes = whole.clone();
        bytes[chunk + byte] ^= 1;
        assert_eq!(read(&bytes).unwrap().damaged[0].offset, chunk as u64);
        let saved = Saved { bytes };
        assert_eq!(saved.outline(), ["a ", middle, "c "].map(|name| name.repeat(10)).concat().trim_end());
        assert!(saved.calls().iter().all(|call| call["comm"] == "sh" && call["dur_ns"] == 1000));
    }
}

#[test]
fn missing_chunk_is_a_gap_and_a_repeated_one_is_read_once() {
    let whole = sample().bytes;
    let starts = Vec::from_iter((0..whole.len()).filter(|&at| whole[at..].starts_with(b"GGC")));
    // After the header, each function has a chunk of symbols, one of call sites and a segment. Each chunk has its number first.
    let (before, number, records, after) =
        (&whole[..starts[11]], &whole[starts[11]..starts[12]], &whole[starts[12]..starts[13]], &whole[starts[13]..]);
    let check = |middle: &[&[u8]], fault: &str, names: &[&str]| {
        let bytes = [before, &middle.concat(), after].concat();
        let faults = Vec::from_iter(read(&bytes).unwrap().damaged.iter().map(|damage| damage.fault));
        assert!(faults.concat().contains(fault) && faults.is_empty() == fault.is_empty(), "{faults:?}");
        let saved = Saved { bytes };
        assert_eq!(saved.outline(), String::from_iter(names.iter().map(|name| name.repeat(10))).trim_end());
        assert!(saved.calls().iter().all(|call| call["dur_ns"] == 1000));
    };
    let (all, without_b) = (&["a ", "b ", "c "], &["a ", "c "]);
    check(&[number, records], "", all);
    check(&[], "missing", without_b);
    check(&[number], "missing", without_b);
    check(&[records], "missing", without_b);
    check(&[number, records, records], "repeated", all);
    check(&[number, records, number, records], "repeated", all);
    check(&[number, records, &number[5..], records], "bad head", all);
    check(&[number, records, &whole[starts[5]..starts[13]]], "repeated", all);
}

#[test]
fn newer_format_and_other_files_are_told_apart() {
    let mut bytes = sample().bytes;
    bytes[VERSION_OFFSET] += 1;
    assert!(matches!(read(&bytes), Err(Error::Newer { version: 4, .. })));
    assert!(matches!(read(b"# tracer: function_graph\n"), Err(Error::NotATrace(_))));
}
