//! The branch stack in a perf sample.

use guestgraph_graph::Nanos;
use perf_event_open_sys::bindings as perf;

use crate::Branch;

/// The fields that come before the branch stack and are one word each.
const WORDS_BEFORE: u32 = perf::PERF_SAMPLE_IDENTIFIER
    | perf::PERF_SAMPLE_IP
    | perf::PERF_SAMPLE_TID
    | perf::PERF_SAMPLE_TIME
    | perf::PERF_SAMPLE_ADDR
    | perf::PERF_SAMPLE_ID
    | perf::PERF_SAMPLE_STREAM_ID
    | perf::PERF_SAMPLE_CPU
    | perf::PERF_SAMPLE_PERIOD;
/// Those that come before it and vary in size.
const VARIABLE_BEFORE: u32 = perf::PERF_SAMPLE_READ | perf::PERF_SAMPLE_CALLCHAIN | perf::PERF_SAMPLE_RAW;

/// The entries in the `body` of a `PERF_RECORD_SAMPLE`, newest first, and unused ones too. They have no time.
///
/// `None` if the body is cut short, or `sample_type` has no branch stack or puts a field of variable size before it.
pub fn branch_stack(sample_type: u64, body: &[u8]) -> Option<impl Iterator<Item = Branch>> {
    let has = |fields: u32| sample_type & u64::from(fields);
    (has(perf::PERF_SAMPLE_BRANCH_STACK) != 0 && has(VARIABLE_BEFORE) == 0).then_some(())?;
    let (count, entries) = body.as_chunks::<8>().0.get(has(WORDS_BEFORE).count_ones() as usize..)?.split_first()?;
    let entries = entries.as_chunks::<3>().0.get(..u64::from_le_bytes(*count) as usize)?;
    Some(entries.iter().map(|entry| {
        let [from, to, flags] = entry.map(u64::from_le_bytes);
        Branch { mispredicted: flags & 1 != 0, cycles: (flags >> 4) as u16, ..Branch::new(from, to, Nanos(0)) }
    }))
}
