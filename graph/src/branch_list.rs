//! A trace's raw branches: all of them for programs, or the last few for people.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufWriter, Write};

use serde_json::json;

use crate::branch::{Gap, Seen};
use crate::text::{printable, seconds};
use crate::{Branch, Call, Error, Location, Selection, Symbols, Trace, Visitor, walk};

struct JsonWriter<'a, W> {
    symbols: &'a Symbols,
    out: W,
}

impl<W: Write> Visitor for JsonWriter<'_, W> {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        let Self { symbols, out } = self;
        let address = |location| format!("{:#x}", symbols.address(location));
        let name = |location: Location| json!(location.symbol.map(|_| symbols.show(location).to_string()));
        write!(out, r#"{{"vcpu":{},"source":"{}","#, branch.cpu, branch.source)?;
        match branch.seen {
            Seen::Branch { transfer, from, to } => {
                let side = if branch.source.sees_guest() { "guest" } else { "host" };
                write!(out, r#""side":"{side}","from":"{}","to":"{}","#, address(from), address(to))?;
                write!(out, r#""from_sym":{},"to_sym":{},"kind":{},"#, name(from), name(to), json!(transfer))?;
                for (name, location) in [("from_site", from), ("to_site", to)] {
                    symbols.site(location).map_or(Ok(()), |site| write!(out, r#""{name}":{},"#, json!(site)))?;
                }
            }
            Seen::Gap(Gap { cause, lost }) => {
                write!(out, r#""gap":"{}","lost":{},"#, cause.name(), json!((lost > 0).then_some(lost)))?;
            }
        }
        writeln!(out, r#""time_ns":{}}}"#, branch.time.0)
    }
}

/// Writes one JSON object for each selected branch and gap.
pub fn write_json(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let mut writer = JsonWriter { symbols: trace.symbols(), out: BufWriter::new(out) };
    walk(trace, selection, &mut writer)?;
    Ok(writer.out.flush()?)
}

/// The last branches of one vCPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LastBranches {
    /// The vCPU.
    pub cpu: u16,
    /// The branches, oldest first, with the gaps before, among and after them. Of several gaps in a row, only the last
    /// is kept.
    pub branches: Vec<Branch>,
}

fn is_gap(branch: &Branch) -> bool {
    matches!(branch.seen, Seen::Gap(_))
}

#[derive(Default)]
struct Tail {
    records: VecDeque<Branch>,
    /// How many of `records` are not gaps.
    taken: usize,
}

struct TailCollector {
    max_taken: usize,
    tails: BTreeMap<u16, Tail>,
}

impl Visitor for TailCollector {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        let tail = self.tails.entry(branch.cpu).or_default();
        if is_gap(branch) {
            tail.records.pop_back_if(|last| is_gap(last));
        } else {
            tail.taken += 1;
        }
        tail.records.push_back(*branch);
        while tail.taken > self.max_taken
            && let Some(oldest) = tail.records.pop_front()
        {
            if !is_gap(&oldest) {
                tail.taken -= 1;
            }
        }
        Ok(())
    }
}

/// Returns the last `count` selected branches of each vCPU that has any branch or gap, in order of vCPU.
pub fn last_rows(trace: &Trace, selection: &Selection, count: usize) -> Result<Vec<LastBranches>, Error> {
    let mut collector = TailCollector { max_taken: count, tails: BTreeMap::new() };
    walk(trace, selection, &mut collector)?;
    Ok(collector.tails.into_iter().map(|(cpu, tail)| LastBranches { cpu, branches: tail.records.into() }).collect())
}

/// Writes rows from [`last_rows`] as text. `symbols` are those of the same trace.
pub fn write_last_rows(rows: &[LastBranches], symbols: &Symbols, out: &mut dyn Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    for LastBranches { cpu, branches } in rows {
        let taken = branches.iter().filter(|branch| !is_gap(branch)).count();
        writeln!(out, "# the last {taken} branches on vCPU {cpu}, oldest first")?;
        for branch in branches {
            writeln!(out, " {cpu}) {:>13.6} s | {}", seconds(branch.time.0), describe(symbols, branch, true))?;
        }
    }
    out.flush()
}

/// Writes the last `count` selected branches of each vCPU as text: [`last_rows`], and then [`write_last_rows`].
pub fn write_last(trace: &Trace, selection: &Selection, count: usize, out: &mut dyn Write) -> Result<(), Error> {
    Ok(write_last_rows(&last_rows(trace, selection, count)?, trace.symbols(), out)?)
}

/// Describes a branch as `f+0x12 -> g+0x0`, or says what a gap is missing. `with_lines` adds those that the trace has.
pub(crate) fn describe(symbols: &Symbols, branch: &Branch, with_lines: bool) -> String {
    let show = |location| match symbols.site(location).filter(|_| with_lines) {
        Some(site) => format!("{} ({site})", symbols.show_distinct(location)),
        None => symbols.show_distinct(location),
    };
    let side = if branch.source.sees_guest() { "" } else { "host: " };
    match branch.seen {
        Seen::Branch { from, to, .. } => printable(&format!("{side}{} -> {}", show(from), show(to))).into(),
        Seen::Gap(Gap { cause, lost: 0 }) => format!("{side}branches missing ({})", cause.name()),
        Seen::Gap(Gap { cause, lost }) => format!("{side}{lost} records missing ({})", cause.name()),
    }
}
