//! A trace's calls, merged by the path that led to them.

use std::io;

use rustc_hash::FxHashMap;

use crate::{Call, Close, Error, Nanos, Note, Selection, Symbols, TaskId, Trace, Visitor, walk};

/// Functions by name: a module that was loaded twice has two symbols for each of its own.
#[derive(Default)]
pub struct Names {
    pub names: Vec<String>,
    numbers: FxHashMap<String, usize>,
    /// By symbol.
    pub of_symbol: Vec<usize>,
}

impl Names {
    pub fn of(symbols: &Symbols, name: impl Fn(&crate::Symbol) -> String) -> Self {
        let mut names = Self::default();
        names.of_symbol = symbols.iter().map(|symbol| names.number(name(symbol))).collect();
        names
    }

    pub fn number(&mut self, name: String) -> usize {
        *self.numbers.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.names.len() - 1
        })
    }
}

#[derive(Default)]
pub struct Node {
    /// `None` for a root, which is no call.
    pub parent: Option<usize>,
    pub name: usize,
    pub calls: u64,
    pub total: u64,
    pub self_time: u64,
}

/// Each node comes after its parent.
pub struct Tree {
    pub nodes: Vec<Node>,
    pub names: Names,
}

struct Builder<F> {
    tree: Tree,
    children: FxHashMap<(Option<usize>, usize), usize>,
    /// Each task's innermost node.
    tasks: FxHashMap<TaskId, usize>,
    root_name: F,
}

impl<F> Builder<F> {
    fn child(&mut self, parent: Option<usize>, name: usize) -> usize {
        *self.children.entry((parent, name)).or_insert_with(|| {
            self.tree.nodes.push(Node { parent, name, ..Node::default() });
            self.tree.nodes.len() - 1
        })
    }
}

impl<F: Fn(&Call) -> String> Visitor for Builder<F> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let parent = self.tasks.get(&call.task).copied().filter(|_| call.depth > 0).unwrap_or_else(|| {
            let name = self.tree.names.number((self.root_name)(call));
            self.child(None, name)
        });
        let node = self.child(Some(parent), self.tree.names.of_symbol[call.function.0 as usize]);
        self.tasks.insert(call.task, node);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(innermost) = self.tasks.get_mut(&call.task) else { return Ok(()) };
        let node = &mut self.tree.nodes[*innermost];
        node.calls += 1;
        node.total = node.total.saturating_add(close.duration.0);
        node.self_time = node.self_time.saturating_add(close.self_time.0);
        *innermost = node.parent.unwrap_or(*innermost);
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::TaskExit(task) = note {
            self.tasks.remove(&task);
        }
        Ok(())
    }
}

impl Tree {
    /// `root_name` names the root that an outermost call goes under.
    pub fn of(
        trace: &Trace,
        selection: &Selection,
        names: Names,
        root_name: impl Fn(&Call) -> String,
    ) -> Result<Self, Error> {
        let (children, tasks) = Default::default();
        let mut builder = Builder { tree: Self { nodes: Vec::new(), names }, children, tasks, root_name };
        walk(trace, selection, &mut builder).map(|()| builder.tree)
    }

    /// With a root for each name of a task.
    pub fn by_task_name(trace: &Trace, selection: &Selection) -> Result<Self, Error> {
        let name = |call: &Call| {
            call.identity.map_or_else(|| crate::text::task_name(call.task, None), |it| it.comm.to_text().into())
        };
        Self::of(trace, selection, Names::of(trace.symbols(), crate::Symbol::full_name), name)
    }

    pub fn name(&self, node: usize) -> &str {
        &self.names.names[self.nodes[node].name]
    }

    /// From the root down to `node`.
    pub fn path(&self, node: usize) -> Vec<&str> {
        let upwards = std::iter::successors(Some(node), |&node| self.nodes[node].parent);
        let mut path: Vec<&str> = upwards.map(|node| self.name(node)).collect();
        path.reverse();
        path
    }

    /// The calls of each function, and from each to each. An outermost call has no caller.
    pub fn counts(&self) -> std::collections::BTreeMap<(Option<&str>, &str), u64> {
        let mut counts = std::collections::BTreeMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let Some(parent) = node.parent else { continue };
            let caller = self.nodes[parent].parent.map(|_| self.name(parent));
            [None]
                .into_iter()
                .chain(caller.map(Some))
                .for_each(|from| *counts.entry((from, self.name(index))).or_default() += node.calls);
        }
        counts
    }
}
