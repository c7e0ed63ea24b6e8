//! The graph as text, in the layout of ftrace's function_graph tracer.

mod layout;
mod printer;
mod view;

use std::io::Write;
use std::path::Path;

pub use self::view::Replay;
use crate::lines::SourceTree;
use crate::walk::walk_plain;
use crate::{Error, Selection, Trace};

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
    /// Begin each line with its real time, in seconds.
    pub timestamps: bool,
    /// Say how much of each duration was spent blocked, runnable and in interrupts. Without wake-ups, the first two are one figure.
    pub split_time: bool,
    /// Give the source line at which each call was made, and that at which it returned.
    pub lines: bool,
}

/// Writes the selected calls of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, style: Style, out: &mut dyn Write) -> Result<(), Error> {
    write_with_source(trace, selection, style, None, out)
}

/// Does what [`write()`] does. With [`Style::lines`], the line at which an error starts is read from the source tree in
/// `directory`, and not from where [`SourceTree::new`] would look by itself.
pub fn write_with_source(
    trace: &Trace,
    selection: &Selection,
    style: Style,
    directory: Option<&Path>,
    out: &mut dyn Write,
) -> Result<(), Error> {
    let mut view = Replay::new(style, out);
    view.source = Some(SourceTree::new(trace.symbols(), directory));
    view.delays = style.split_time.then(|| trace.delays().cloned()).flatten();
    if trace.summary().is_some_and(|summary| summary.probe_cost_ns > 0) && !selection.raw_time {
        view.printer().heading_line("# durations are less the tracer's own cost, as measured in this run");
    }
    let walked = walk_plain(trace, selection, &mut view);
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
