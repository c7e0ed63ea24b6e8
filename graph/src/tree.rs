//! The call tree: a trace's calls, merged by the path that led to them.
//!
//! [`export`](crate::export) renders it as folded stacks, as a flame graph and for Graphviz.

use std::collections::BTreeMap;
use std::io;

use rustc_hash::FxHashMap;

use crate::arch::landmarks::is_halt;
use crate::names::Names;
use crate::text::task_name;
use crate::{Call, Close, Error, Nanos, Note, Selection, TaskId, Trace, Visitor, walk};

/// All the calls that were made along one path, or a root that groups such paths.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The index of the parent in [`CallTree::nodes`]. This is `None` for a root, which stands for no call.
    pub parent: Option<usize>,
    /// The index of the node's name in [`CallTree::names`].
    pub name: usize,
    /// The number of calls.
    pub calls: u64,
    /// The sum of their durations.
    pub total: Nanos,
    /// The sum of their self times.
    pub self_time: Nanos,
    /// The part of `self_time` in which other tasks had the CPU, or in which the idle task had halted it.
    pub off_cpu: Nanos,
}

/// Names the root of a call's task by that task's name, without its pid.
pub(crate) fn task_root(call: &Call) -> String {
    match call.identity {
        Some(identity) => identity.comm.to_text().into(),
        None => task_name(call.task, None),
    }
}

/// How often a function was called, either in all or from one caller.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCount {
    /// The calling function, or `None` in the row that counts all calls to `function`.
    pub caller: Option<String>,
    /// The function that was called.
    pub function: String,
    /// The number of calls.
    pub calls: u64,
}

/// A trace's calls, merged by path.
#[derive(Clone, Debug)]
pub struct CallTree {
    nodes: Vec<Node>,
    names: Names,
}

impl CallTree {
    /// Builds the tree of the selected calls, with one root for each task name.
    pub fn by_task_name(trace: &Trace, selection: &Selection) -> Result<Self, Error> {
        Self::build(trace, selection, Names::labels(trace.symbols()), task_root)
    }

    /// Builds the tree with these names for functions. `root_name` names the root that an outermost call goes under.
    pub(crate) fn build(
        trace: &Trace,
        selection: &Selection,
        names: Names,
        root_name: impl Fn(&Call) -> String,
    ) -> Result<Self, Error> {
        let mut builder = TreeBuilder {
            tree: Self { nodes: Vec::new(), names },
            children: FxHashMap::default(),
            innermost: FxHashMap::default(),
            root_name,
            is_halt: trace.symbols().iter().map(|symbol| is_halt(&symbol.name)).collect(),
        };
        walk(trace, selection, &mut builder)?;
        Ok(builder.tree)
    }

    /// Returns the nodes in order of their first call. Each comes after its parent.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Returns the names of the functions and the roots. They come from the guest, and are not escaped.
    pub fn names(&self) -> &[String] {
        self.names.all()
    }

    /// Returns the name of one of this tree's nodes.
    pub fn name(&self, node: &Node) -> &str {
        &self.names()[node.name]
    }

    /// Returns the names from the root down to one of this tree's nodes.
    pub fn path(&self, node: &Node) -> Vec<&str> {
        let ancestors = std::iter::successors(Some(node), |node| self.parent(node));
        let mut path: Vec<&str> = ancestors.map(|node| self.name(node)).collect();
        path.reverse();
        path
    }

    pub(crate) fn parent(&self, node: &Node) -> Option<&Node> {
        node.parent.map(|index| &self.nodes[index])
    }

    /// Returns the call graph: a row for each function, and then one for each caller and callee, in order of names.
    pub fn call_counts(&self) -> Vec<CallCount> {
        let mut counts = BTreeMap::<(Option<&str>, &str), u64>::new();
        for node in &self.nodes {
            let Some(parent) = self.parent(node) else { continue };
            *counts.entry((None, self.name(node))).or_default() += node.calls;
            // The parent of an outermost call is a root, which is not a caller.
            if parent.parent.is_some() {
                *counts.entry((Some(self.name(parent)), self.name(node))).or_default() += node.calls;
            }
        }
        counts
            .into_iter()
            .map(|((caller, function), calls)| CallCount {
                caller: caller.map(String::from),
                function: function.into(),
                calls,
            })
            .collect()
    }
}

struct TreeBuilder<F> {
    tree: CallTree,
    /// The index of each node, by its parent and name.
    children: FxHashMap<(Option<usize>, usize), usize>,
    /// The node of each task's innermost open call.
    innermost: FxHashMap<TaskId, usize>,
    root_name: F,
    /// Indexed by symbol.
    is_halt: Vec<bool>,
}

impl<F> TreeBuilder<F> {
    /// Returns the index of the node with this parent and name, which is added if it is new.
    fn node(&mut self, parent: Option<usize>, name: usize) -> usize {
        *self.children.entry((parent, name)).or_insert_with(|| {
            self.tree.nodes.push(Node { parent, name, ..Node::default() });
            self.tree.nodes.len() - 1
        })
    }
}

impl<F: Fn(&Call) -> String> Visitor for TreeBuilder<F> {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let parent = match self.innermost.get(&call.task) {
            Some(&node) if call.depth > 0 => node,
            _ => {
                let name = self.tree.names.intern((self.root_name)(call));
                self.node(None, name)
            }
        };
        let node = self.node(Some(parent), self.tree.names.index_of(call.function));
        self.innermost.insert(call.task, node);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(innermost) = self.innermost.get_mut(&call.task) else { return Ok(()) };
        let node = &mut self.tree.nodes[*innermost];
        node.calls += 1;
        node.total = node.total.plus(close.duration);
        node.self_time = node.self_time.plus(close.self_time);
        let is_idle =
            self.is_halt[call.function.0 as usize] && !call.irq && call.identity.is_none_or(|task| task.pid == 0);
        node.off_cpu = node.off_cpu.plus(if is_idle { close.self_time } else { close.self_asleep });
        *innermost = node.parent.unwrap_or(*innermost);
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::TaskExit(task) = note {
            self.innermost.remove(&task);
        }
        Ok(())
    }
}
