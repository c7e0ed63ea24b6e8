//! What is said when a run has ended.

use std::path::Path;

use guestgraph::Outcome;
use guestgraph::graph::stacks::Stacks;
use guestgraph::graph::text::printable;
use guestgraph::graph::{End, Trace};
use guestgraph_graph::builder::DEPTH_LIMIT;

use super::say;

/// A guest that hangs has no message to go back to, so this much of its log will do.
const LINES_AFTER_TIMEOUT: usize = 15;

/// Says how the run ended, unless that was as expected, and what the trace at `path` lacks.
pub fn report(outcome: &Outcome, path: &Path, console_was_shown: bool) {
    let summary = &outcome.summary;
    let (what, lines) = match summary.end {
        End::Timeout if summary.recording_began_ns.is_none() => {
            ("the time limit ran out before recording began", LINES_AFTER_TIMEOUT)
        }
        End::Timeout => ("the time limit ran out", LINES_AFTER_TIMEOUT),
        End::Panic => ("the guest kernel panicked", usize::MAX),
        End::Crash => ("the guest triple-faulted", usize::MAX),
        End::Interrupted => {
            say("interrupted");
            return shortcomings(outcome);
        }
        _ => return shortcomings(outcome),
    };
    let tail = &outcome.console_tail[outcome.console_tail.len().saturating_sub(lines)..];
    let tail: String =
        tail.iter().filter(|_| !console_was_shown).map(|line| format!("\n  {}", printable(line))).collect();
    say(format_args!("{what}{}{tail}", if tail.is_empty() { "" } else { "; the guest's log ends:" }));
    if !summary.vcpus.is_empty() {
        let trace = Some(path).filter(|path| path.is_file()).and_then(|path| Trace::open(path).ok());
        let mut stacks =
            trace.and_then(|trace| Stacks::of(&trace).ok()).unwrap_or_else(|| Stacks::without_frames(&summary.vcpus));
        stacks.0.retain(|stack| stack.vcpu.is_some());
        say(format_args!(
            "the open calls, innermost first; `guestgraph stacks` adds the other tasks':\n{}",
            stacks.to_string().trim_end()
        ));
    }
    outcome.advice.iter().for_each(say);
    shortcomings(outcome);
}

fn shortcomings(outcome: &Outcome) {
    let Outcome { summary, lost, overruns, gaps, .. } = outcome;
    summary.engine_fallback.iter().for_each(|why| say(format_args!("went on with the breakpoint engine: {why}")));
    if summary.spoiled > 0 {
        say("the guest wrote to the inline engine's rings, so this trace may be wrong; --engine breakpoint has none");
    } else if *lost > 0 {
        say(format_args!("{lost} events were lost, because the guest's stack or current task could not be read"));
    }
    if *overruns > 0 {
        say(format_args!("{overruns} calls were past the depth limit of {DEPTH_LIMIT}, and are only counted"));
    }
    if summary.probes_lifted > 0 {
        say(format_args!("the guest overwrote a probe {} times", summary.probes_lifted));
    }
    if *gaps > 0 {
        say(format_args!("calls may be missing in {gaps} gaps; replay marks each, with its cause"));
    }
    if let [first, others @ ..] = summary.unprobed.as_slice() {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        say(format_args!("could not probe {}{others}: the guest has put other code there", printable(first)));
    }
    for pattern in &summary.unmatched {
        say(format_args!("'{pattern}' never matched: no module that was loaded has such a function"));
    }
}
