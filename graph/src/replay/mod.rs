//! The graph as text, in the layout of ftrace's function_graph tracer.

mod layout;
mod printer;
mod view;

use std::io::Write;

pub use self::view::Replay;
use crate::{Error, Selection, Trace, walk};

/// How the graph looks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Use ANSI colours.
    pub colour: bool,
    /// Say where each call came from.
    pub callers: bool,
    /// Show the kernel's log lines among the calls.
    pub log: bool,
    /// List the taken branches inside each call.
    pub branches: bool,
    /// Say how much of each duration was spent off the CPU and in interrupts.
    pub split_time: bool,
}

/// Writes the selected calls of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, style: Style, out: &mut dyn Write) -> Result<(), Error> {
    let mut view = Replay::new(style, out);
    if trace.summary().is_some_and(|summary| summary.probe_cost_ns > 0) && !selection.raw_time {
        view.printer().heading_line("# durations are less the tracer's own cost, as measured in this run");
    }
    let walked = walk(trace, selection, &mut view);
    // The calls before an impossible record are valid, so they are still shown.
    if matches!(walked, Ok(()) | Err(Error::Damaged { .. })) {
        match trace.summary() {
            None => view.printer().remark("the trace is truncated")?,
            Some(summary) if summary.spoiled > 0 => {
                view.printer().remark("the guest wrote to the rings: this graph may be wrong")?;
            }
            Some(_) => {}
        }
        view.printer().flush()?;
    }
    walked
}
