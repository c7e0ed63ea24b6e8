//! Tells the user which of a view's filters and patterns select nothing, and what the trace has in their place.

use std::collections::BTreeSet;

use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::text::printable;
use guestgraph::graph::{Comm, Nanos, Selection, Trace};
use guestgraph_graph::misses::{self, Miss, Misses};

use super::say;

/// A message lists this many items, and counts the rest.
const MAX_LISTED: usize = 10;

/// The patterns that a view looks for among the selected calls and events.
#[derive(Default)]
pub struct Sought {
    pub functions: Vec<Pattern>,
    pub events: Vec<String>,
}

/// Warns of whatever selects nothing in `trace`, and nothing in `other` either if the view reads two.
pub fn warn(trace: &Trace, other: Option<&Trace>, selection: &Selection, sought: &Sought) {
    // The view itself reports a trace that cannot be read.
    let find = |trace| misses::find(trace, selection, &sought.functions, &sought.events).unwrap_or_default();
    let mut found = find(trace);
    if let Some(other) = other.filter(|_| !found.misses.is_empty()) {
        let in_other = find(other).misses;
        found.misses.retain(|miss| in_other.contains(miss));
    }
    for miss in &found.misses {
        say(printable(&describe(miss, &found, trace)));
    }
}

fn list(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let others = items.len().saturating_sub(MAX_LISTED);
    let listed = items.take(MAX_LISTED).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if others > 0 { format!("{listed} and {others} more") } else { listed }
}

fn describe(miss: &Miss, found: &Misses, trace: &Trace) -> String {
    let seconds = |time: Nanos| format!("{:.6}s", time.0 as f64 / 1e9);
    match miss {
        Miss::Function(pattern) => match pattern.check(trace.symbols()) {
            Err(error) => error.to_string(),
            Ok(()) => {
                format!("no call of '{pattern}' is selected: it was filtered out, or was only the caller of others")
            }
        },
        Miss::Event(_) if found.events.is_empty() => {
            "the script wants events, and none is selected; a trace has them only if it was recorded with -e".into()
        }
        Miss::Event(pattern) => format!("no event matches '{pattern}'; the trace has {}", list(found.events.iter())),
        Miss::Pids(_) | Miss::Comm(_) if found.comms.is_empty() => {
            "no task in this trace has a known pid or name; that takes a recorded call, and a kernel with BTF".into()
        }
        Miss::Pids(pids) => {
            format!("no task in this trace has pid {}; `report --by-task` shows the tasks", list(pids.iter()))
        }
        Miss::Comm(pattern) => describe_comm(pattern, &found.comms),
        Miss::Cpu(cpu) => format!("nothing was recorded on vCPU {cpu}"),
        Miss::Range => match &found.span {
            Some(span) => format!("-r selects nothing: the trace covers {}~{}", seconds(span.start), seconds(span.end)),
            None => "-r selects nothing, because the trace is empty".into(),
        },
        Miss::OnlyRelay => "every such call was made by guestgraph's own init; --relay shows those".into(),
        Miss::EveryCall => "no call passes the filters".into(),
    }
}

fn describe_comm(pattern: &str, comms: &BTreeSet<String>) -> String {
    let cause = if pattern.contains(' ') {
        " (a space is part of a name, and commas separate names)"
    } else if pattern.contains('*') && comms.iter().any(|comm| comm.len() == Comm::LEN - 1) {
        " (Linux keeps only the first 15 bytes of a name)"
    } else {
        ""
    };
    let suggestion = Pattern::new(pattern).suggest(comms.iter().map(String::as_str));
    format!("no task is named '{pattern}'{cause}{suggestion}; the trace has {}", list(comms.iter()))
}
