//! A trace in the formats of other tools. No export holds the trace's calls in memory.
//!
//! [`folded`], [`flamegraph`] and [`dot`] build a [`CallTree`] and render it. [`write_folded`], [`write_flamegraph`] and
//! [`write_dot`] are their rendering halves.

pub mod perfetto;
mod scheduler;
pub mod trace_dat;

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use serde::Serialize;

use crate::diff::PairedTree;
use crate::text::printable;
use crate::tree::{CallCount, CallTree, Node, task_root};
use crate::{Error, Selection, Trace};

/// Writes the selected calls as folded stacks. See [`write_folded`].
pub fn folded(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    Ok(write_folded(&CallTree::by_task_name(trace, selection)?, out)?)
}

/// Writes the selected calls as a flame graph, titled with the command or else the kernel. See [`write_flamegraph`].
pub fn flamegraph(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    Ok(write_flamegraph(&CallTree::by_task_name(trace, selection)?, &title_of(trace), out)?)
}

/// Writes a flame graph of both traces, which is coloured by the differences in self time. Functions are paired as in
/// [`diff_rows`](crate::report::diff_rows).
pub fn flamegraph_diff(before: &Trace, after: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let tree = PairedTree::of([before, after], selection, task_root)?;
    let nodes = tree.nodes.iter().map(|node| {
        let [before, after] = node.sides.each_ref().map(figures);
        (node.parent, node.name, after, before)
    });
    let [old, new] =
        [before, after].map(|trace| trace.header().kernel_release.as_ref().unwrap_or(&trace.header().kernel));
    let title = if old == new { title_of(after) } else { format!("{}: from {old} to {new}", title_of(after)) };
    Ok(write_page(&title, tree.names.all(), Vec::from_iter(nodes), out)?)
}

fn title_of(trace: &Trace) -> String {
    Some(trace.header().command.join(" "))
        .filter(|command| !command.is_empty())
        .unwrap_or(trace.header().kernel.clone())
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

/// Writes a flame graph as one self-contained HTML page. It shows time on the CPU, until its reader chooses otherwise.
pub fn write_flamegraph(tree: &CallTree, title: &str, out: &mut dyn Write) -> io::Result<()> {
    let nodes = tree.nodes().iter().map(|node| (node.parent, node.name, figures(node)));
    write_page(title, tree.names(), Vec::from_iter(nodes), out)
}

/// Returns a node's calls, and its self time on the CPU and off it.
fn figures(node: &Node) -> [u64; 3] {
    [node.calls, node.self_time.since(node.off_cpu).0, node.off_cpu.0]
}

fn write_page(title: &str, names: &[String], nodes: impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Data<'a, N> {
        title: Cow<'a, str>,
        names: Vec<Cow<'a, str>>,
        nodes: N,
    }
    let names = names.iter().map(|name| printable(name)).collect();
    let data = serde_json::to_string(&Data { title: printable(title), names, nodes })?;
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
