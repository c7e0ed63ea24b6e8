//! Tells the user how a run ended.

use std::path::Path;

use guestgraph::Outcome;
use guestgraph::graph::stacks::Stacks;
use guestgraph::graph::text::printable;
use guestgraph::graph::{End, Summary, Trace};
use guestgraph_graph::builder::DEPTH_LIMIT;

use super::say;

/// A guest that hangs has no message to go back to, so this much of its log is enough.
const LOG_LINES_AFTER_TIMEOUT: usize = 15;

/// Says how the run ended, unless that was as expected, and what is missing from the trace at `path`.
pub fn report(outcome: &Outcome, path: &Path, log_was_shown: bool) {
    let summary = &outcome.summary;
    let log = if log_was_shown { &[] } else { log_tail(outcome) };
    let has_failed = if let Some(second_end) = summary.after_kexec {
        let cause = if summary.end == End::Panic { "the guest kernel panicked, and" } else { "the guest" };
        let start = format!("{cause} started another kernel with kexec, which was not traced");
        match failure(second_end) {
            Some(failure) => report_failure(&format!("{start}; after that {failure}"), log),
            None if summary.end == End::Panic => report_failure(&start, log),
            None => say(format_args!("{start}; that one ended with {}", second_end.name())),
        }
        summary.end == End::Panic
    } else if summary.end == End::Timeout && summary.recording_began_ns.is_none() {
        report_failure("the time limit ran out before recording began", log);
        true
    } else {
        failure(summary.end).inspect(|failure| report_failure(failure, log)).is_some()
    };
    if has_failed {
        report_open_calls(summary, path);
    }
    if let Some(advice) = outcome.advice.as_ref().filter(|_| has_failed || summary.after_kexec.is_some()) {
        say(advice);
    }
    if summary.end == End::Interrupted {
        say("interrupted");
    }
    if let Some(trigger) = &summary.trigger {
        say(format_args!("stopped on '{}'", printable(&trigger.text)));
    }
    for path in &outcome.snapshots {
        say(format_args!("saved a snapshot in {}", path.display()));
    }
    report_omissions(outcome);
}

fn failure(end: End) -> Option<&'static str> {
    match end {
        End::Timeout => Some("the time limit ran out"),
        End::Panic => Some("the guest kernel panicked"),
        End::Crash => Some("the guest triple-faulted"),
        _ => None,
    }
}

/// Says how much was recorded to `path`. A flight recorder keeps only the newest part of that.
pub fn report_totals(outcome: &Outcome, path: &Path, is_flight_recorder: bool) {
    let mut totals = format!("{} calls", outcome.calls);
    if outcome.events > 0 {
        totals += &format!(" and {} events", outcome.events);
    }
    if outcome.branches + outcome.branch_gaps > 0 {
        totals += &format!(" and {} branches, with {} gaps,", outcome.branches, outcome.branch_gaps);
    }
    let kept = if is_flight_recorder { "; the newest are" } else { "" };
    say(format_args!("recorded {totals}{kept} in {}", path.display()));
}

/// Returns false for a run that was interrupted before its guest started. No time passed in it, and it wrote no trace.
pub fn has_trace(outcome: &Outcome) -> bool {
    outcome.summary.end_ns > 0
}

fn log_tail(outcome: &Outcome) -> &[String] {
    let log = &outcome.console_tail;
    if outcome.summary.end == End::Timeout { &log[log.len().saturating_sub(LOG_LINES_AFTER_TIMEOUT)..] } else { log }
}

fn report_failure(failure: &str, log: &[String]) {
    let mut message = failure.to_owned();
    if !log.is_empty() {
        message += "; the guest's log ends:";
    }
    for line in log {
        message += &format!("\n  {}", printable(line));
    }
    say(message);
}

/// Shows where each vCPU was when the run ended.
fn report_open_calls(summary: &Summary, path: &Path) {
    if summary.vcpus.is_empty() {
        return;
    }
    let mut stacks = read_stacks(path).unwrap_or_else(|| Stacks::without_frames(&summary.vcpus));
    stacks.0.retain(|stack| stack.vcpu.is_some());
    say(format_args!(
        "the open calls, innermost first; `guestgraph stacks` adds the other tasks':\n{}",
        stacks.to_string().trim_end()
    ));
}

/// Returns `None` if the trace cannot be read back, as when it went to a pipe.
fn read_stacks(path: &Path) -> Option<Stacks> {
    if !path.is_file() {
        return None;
    }
    let trace = Trace::open(path).ok()?;
    Stacks::of(&trace).ok()
}

/// Says what the trace lacks, and why.
fn report_omissions(outcome: &Outcome) {
    let Outcome { summary, lost, overruns, gaps, .. } = outcome;
    if let Some(reason) = &summary.engine_fallback {
        say(format_args!("went on with the breakpoint engine: {reason}"));
    }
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
    outcome.warnings.iter().for_each(say);
}
