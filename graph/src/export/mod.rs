//! A trace in the formats of other tools. No export holds the trace's calls in memory.
//!
//! [`folded`], [`flamegraph`] and [`dot`] build a [`CallTree`] and render it. [`write_folded`], [`write_flamegraph`] and
//! [`write_dot`] are their rendering halves.

pub mod perfetto;
mod scheduler;
pub mod trace_dat;

use std::io::{self, BufWriter, Write};

use serde_json::json;

use crate::text::printable;
use crate::tree::{CallCount, CallTree};
use crate::{Error, Selection, Trace};

/// Writes the selected calls as folded stacks. See [`write_folded`].
pub fn folded(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    Ok(write_folded(&CallTree::by_task_name(trace, selection)?, out)?)
}

/// Writes the selected calls as a flame graph, titled with the command or else the kernel. See [`write_flamegraph`].
pub fn flamegraph(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let command = trace.header().command.join(" ");
    let title = if command.is_empty() { &trace.header().kernel } else { &command };
    Ok(write_flamegraph(&CallTree::by_task_name(trace, selection)?, title, out)?)
}

/// Writes the call graph of the selected calls for Graphviz. See [`write_dot`].
pub fn dot(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    Ok(write_dot(&CallTree::by_task_name(trace, selection)?.call_counts(), out)?)
}

/// Writes one line for each path, as `flamegraph.pl` reads them: the root's name, the functions, and the self time in ns.
pub fn write_folded(tree: &CallTree, out: &mut dyn Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    for node in tree.nodes().iter().filter(|node| node.parent.is_some()) {
        // The format has no way to quote its separator.
        let names: Vec<String> = tree.path(node).into_iter().map(|name| printable(name).replace(';', ":")).collect();
        writeln!(out, "{} {}", names.join(";"), node.self_time.0)?;
    }
    out.flush()
}

/// Writes a flame graph as one self-contained HTML page.
pub fn write_flamegraph(tree: &CallTree, title: &str, out: &mut dyn Write) -> io::Result<()> {
    let names: Vec<_> = tree.names().iter().map(|name| printable(name)).collect();
    let nodes: Vec<_> =
        tree.nodes().iter().map(|node| (node.parent, node.name, node.calls, node.self_time.0)).collect();
    let data = json!({ "title": printable(title), "names": names, "nodes": nodes }).to_string();
    // With no `<` in it, the data cannot end the script element that holds it.
    let data = data.replace('<', "\\u003c");
    out.write_all(include_str!("flamegraph.html").replace("DATA", &data).as_bytes())
}

/// Writes rows from [`CallTree::call_counts`] for Graphviz, with the number of calls on each node and edge.
pub fn write_dot(counts: &[CallCount], out: &mut dyn Write) -> io::Result<()> {
    let escape = |name: &str| printable(name).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    let mut out = BufWriter::new(out);
    writeln!(out, "digraph calls {{\n  rankdir=LR;\n  node [shape=box, fontname=monospace];")?;
    for CallCount { caller, function, calls } in counts {
        let function = escape(function);
        match caller {
            None => writeln!(out, "  \"{function}\" [label=\"{function}\\n{calls}\"];")?,
            Some(caller) => writeln!(out, "  \"{}\" -> \"{function}\" [label=\"{calls}\"];", escape(caller))?,
        }
    }
    writeln!(out, "}}")?;
    out.flush()
}
