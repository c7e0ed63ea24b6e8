//! A trace in the formats of other tools. None holds its calls in memory.

pub mod perfetto;
pub mod trace_dat;

use std::io::{BufWriter, Write};

use serde_json::json;

use crate::text::printable;
use crate::tree::Tree;
use crate::{Error, Selection, Trace};

/// One line for each path, as `flamegraph.pl` reads them: the task's name, the functions, and the self time in ns.
pub fn folded(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let (tree, mut out) = (Tree::by_task_name(trace, selection)?, BufWriter::new(out));
    for (index, node) in tree.nodes.iter().enumerate().filter(|(_, node)| node.parent.is_some()) {
        // The format has no way to quote its separator.
        let names = tree.path(index).into_iter().map(|name| printable(name).replace(';', ":"));
        writeln!(out, "{} {}", Vec::from_iter(names).join(";"), node.self_time)?;
    }
    Ok(out.flush()?)
}

/// A flame graph of the same, as one page that needs nothing else.
pub fn flamegraph(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let tree = Tree::by_task_name(trace, selection)?;
    let names: Vec<_> = tree.names.names.iter().map(|name| printable(name)).collect();
    let nodes: Vec<_> = tree.nodes.iter().map(|it| (it.parent, it.name, it.calls, it.self_time)).collect();
    let title =
        Some(trace.header().command.join(" ")).filter(|it| !it.is_empty()).unwrap_or(trace.header().kernel.clone());
    // With no `<` in it, nothing can end the element that holds it.
    let data =
        json!({ "title": printable(&title), "names": names, "nodes": nodes }).to_string().replace('<', "\\u003c");
    Ok(out.write_all(include_str!("flamegraph.html").replace("DATA", &data).as_bytes())?)
}

/// The call graph for Graphviz, with the number of calls on each node and edge.
pub fn dot(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let (tree, mut out) = (Tree::by_task_name(trace, selection)?, BufWriter::new(out));
    let quoted = |name: &str| printable(name).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    writeln!(out, "digraph calls {{\n  rankdir=LR;\n  node [shape=box, fontname=monospace];")?;
    for ((caller, name), calls) in tree.counts() {
        match caller {
            None => writeln!(out, "  \"{0}\" [label=\"{0}\\n{calls}\"];", quoted(name))?,
            Some(caller) => writeln!(out, "  \"{}\" -> \"{}\" [label=\"{calls}\"];", quoted(caller), quoted(name))?,
        }
    }
    writeln!(out, "}}")?;
    Ok(out.flush()?)
}
