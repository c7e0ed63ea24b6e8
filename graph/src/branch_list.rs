//! A trace's raw branches: all of them for programs, or the last few for people.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};

use serde_json::json;

use crate::branch::{Gap, Seen};
use crate::text::printable;
use crate::{Branch, Call, Error, Location, Selection, Symbols, Trace, Visitor, walk};

struct Each<F>(F);

impl<F: FnMut(&Branch) -> io::Result<()>> Visitor for Each<F> {
    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        self.0(branch)
    }
}

/// Writes one JSON object for each selected branch and gap.
pub fn write_json(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let (symbols, mut out) = (trace.symbols(), BufWriter::new(out));
    let address = |location| format!("{:#x}", symbols.address(location));
    let name = |location: Location| json!(location.symbol.map(|_| symbols.show(location).to_string()));
    let mut line = Each(|&Branch { cpu, source, time, seen }: &Branch| {
        write!(out, r#"{{"vcpu":{cpu},"source":"{source}","#)?;
        match seen {
            Seen::Branch { transfer, from, to } => {
                let side = if source.sees_guest() { "guest" } else { "host" };
                write!(out, r#""side":"{side}","from":"{}","to":"{}","#, address(from), address(to))?;
                write!(out, r#""from_sym":{},"to_sym":{},"kind":{},"#, name(from), name(to), json!(transfer))?;
            }
            Seen::Gap(Gap { cause, lost }) => {
                write!(out, r#""gap":"{}","lost":{},"#, cause.name(), json!((lost > 0).then_some(lost)))?;
            }
        }
        writeln!(out, r#""time_ns":{}}}"#, time.0)
    });
    walk(trace, selection, &mut line)?;
    Ok(out.flush()?)
}

/// Lists the last `count` selected branches of each vCPU, oldest first, with any gaps among and after them.
pub fn write_last(trace: &Trace, selection: &Selection, count: usize, out: &mut dyn Write) -> Result<(), Error> {
    let is_branch = |branch: &Branch| usize::from(matches!(branch.seen, Seen::Branch { .. }));
    let mut tails = std::collections::BTreeMap::<u16, (VecDeque<Branch>, usize)>::new();
    let mut keep = Each(|branch: &Branch| {
        let (tail, branches) = tails.entry(branch.cpu).or_default();
        // Of several gaps in a row, one tells the story.
        tail.pop_back_if(|last| is_branch(last) + is_branch(branch) == 0);
        tail.push_back(*branch);
        *branches += is_branch(branch);
        while *branches > count {
            *branches -= tail.pop_front().as_ref().map_or(1, is_branch);
        }
        Ok(())
    });
    walk(trace, selection, &mut keep)?;

    let mut out = BufWriter::new(out);
    for (cpu, (tail, branches)) in tails {
        writeln!(out, "# the last {branches} branches on vCPU {cpu}, oldest first")?;
        for branch in tail {
            writeln!(out, " {cpu}) {:>13.6} s | {}", branch.time.0 as f64 / 1e9, describe(trace.symbols(), &branch))?;
        }
    }
    Ok(out.flush()?)
}

/// `f+0x12 -> g+0x0`, or what is missing.
pub(crate) fn describe(symbols: &Symbols, branch: &Branch) -> String {
    let side = if branch.source.sees_guest() { "" } else { "host: " };
    match branch.seen {
        Seen::Branch { from, to, .. } => {
            printable(&format!("{side}{} -> {}", symbols.show(from), symbols.show(to))).into()
        }
        Seen::Gap(Gap { cause, lost: 0 }) => format!("{side}branches missing ({})", cause.name()),
        Seen::Gap(Gap { cause, lost }) => format!("{side}{lost} records missing ({})", cause.name()),
    }
}
