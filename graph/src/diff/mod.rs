//! The differences between two runs, or between two kernels.
//!
//! Both call trees are merged into one, with `pairing` to say which functions are the same. `rows` sums that up by function, and the
//! flame graph draws it.

mod pairing;
mod rows;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use self::pairing::Pairing;
pub use self::rows::{Change, DiffRow, diff_rows};
use crate::names::Names;
use crate::tree::{CallTree, Node};
use crate::{Call, Error, Selection, Symbol, Trace};

/// One path in both traces.
pub(crate) struct PairedNode {
    pub parent: Option<usize>,
    pub name: usize,
    /// Of these, only the calls and the times count.
    pub sides: [Node; 2],
}

/// Both traces' calls, merged by path. A function that one kernel has inlined is a part of its caller in both.
pub(crate) struct PairedTree {
    /// Each comes after its parent.
    pub nodes: Vec<PairedNode>,
    pub names: Names,
    pairing: Pairing,
}

/// Returns the function's name in the source. A `.part` suffix stays, since a part exists beside its original function.
fn source_name(symbol: &Symbol, sympos: Option<u32>) -> String {
    let is_compiler_suffix =
        |part: &str| matches!(part, "isra" | "constprop" | "lto_priv" | "llvm") || part.parse::<u64>().is_ok();
    let parts: Vec<&str> = symbol.name.split('.').filter(|part| !is_compiler_suffix(part)).collect();
    Symbol { name: parts.join("."), module: symbol.module.clone(), sympos, ..Symbol::default() }.numbered_name()
}

/// Returns the names that several functions share, as far as their numbers mean the same in both traces.
fn shared_names(traces: [&Trace; 2]) -> BTreeSet<String> {
    let [before, after] = traces.map(Trace::header);
    if before.kernel_release != after.kernel_release {
        return BTreeSet::new();
    }
    let mut numbers = BTreeMap::<String, BTreeSet<Option<u32>>>::new();
    for symbols in traces.map(Trace::symbols) {
        for id in symbols.ids() {
            numbers.entry(symbols[id].full_name()).or_default().insert(symbols.recorded_sympos(id));
        }
    }
    numbers.retain(|_, numbers| numbers.len() > 1 && !numbers.contains(&None));
    numbers.into_keys().collect()
}

/// Returns whether the traces come from one build, in which no function can have been renamed or inlined. A kernel that is built again
/// keeps its path and its release, but KASLR alone would move all of its functions by the same distance.
fn are_of_one_build(traces: [&Trace; 2]) -> bool {
    let [before, after] = traces.map(|trace| {
        let own = trace.symbols().iter().filter(|symbol| symbol.module.is_none() && symbol.sympos.is_none());
        FxHashMap::from_iter(own.map(|symbol| (&symbol.name, symbol.address)))
    });
    let distances = before.iter().filter_map(|(name, address)| Some(after.get(name)?.wrapping_sub(*address)));
    let [first, second] = traces.map(|trace| (&trace.header().kernel, &trace.header().kernel_release));
    first == second && BTreeSet::from_iter(distances).len() <= 1
}

/// Narrows `selection` to one of the two traces, which may lack some of its functions.
fn selection_for(trace: &Trace, selection: &Selection) -> Selection {
    let mut own = selection.clone();
    for patterns in [&mut own.roots, &mut own.only, &mut own.hidden] {
        patterns.retain(|pattern| trace.symbols().iter().any(|symbol| pattern.names(symbol)));
    }
    // An empty list would select every call, and here none is wanted.
    if own.roots.is_empty() != selection.roots.is_empty() || own.only.is_empty() != selection.only.is_empty() {
        own.max_depth = Some(0);
    }
    own
}

impl PairedTree {
    /// `root_name` names the root that an outermost call goes under.
    pub fn of(traces: [&Trace; 2], selection: &Selection, root_name: fn(&Call) -> String) -> Result<Self, Error> {
        // A function that only one trace has is a difference, not a mistake.
        for pattern in selection.patterns() {
            pattern.check(traces[0].symbols()).or_else(|_| pattern.check(traces[1].symbols()))?;
        }
        let shared_names = shared_names(traces);
        let [before, after] = traces.map(|trace| {
            let names = Names::of(trace.symbols(), |id| {
                let symbol = &trace.symbols()[id];
                source_name(symbol, symbol.sympos.filter(|_| shared_names.contains(&symbol.full_name())))
            });
            CallTree::build(trace, &selection_for(trace, selection), names, root_name)
        });
        let trees = [before?, after?];
        let pairing = if are_of_one_build(traces) { Pairing::default() } else { Pairing::of(&trees) };

        let mut paired = Self { nodes: Vec::new(), names: Names::default(), pairing };
        let mut children = FxHashMap::default();
        trees.iter().enumerate().for_each(|(side, tree)| paired.add(side, tree, &mut children));
        Ok(paired)
    }

    /// `children` has the index of each node so far, by its parent and name.
    fn add(&mut self, side: usize, tree: &CallTree, children: &mut FxHashMap<(Option<usize>, usize), usize>) {
        let mut indices: Vec<usize> = Vec::with_capacity(tree.nodes().len());
        for node in tree.nodes() {
            let parent = node.parent.map(|parent| indices[parent]);
            let inlined_in = parent.filter(|_| self.pairing.inlined[side].contains_key(tree.name(node)));
            let index = inlined_in.unwrap_or_else(|| {
                let name = if parent.is_some() { self.pairing.name(side, tree.name(node)) } else { tree.name(node) };
                let name = self.names.intern(name.into());
                *children.entry((parent, name)).or_insert_with(|| {
                    self.nodes.push(PairedNode { parent, name, sides: Default::default() });
                    self.nodes.len() - 1
                })
            });
            indices.push(index);

            let sum = &mut self.nodes[index].sides[side];
            sum.self_time = sum.self_time.plus(node.self_time);
            sum.off_cpu = sum.off_cpu.plus(node.off_cpu);
            if inlined_in.is_none() {
                sum.calls += node.calls;
                sum.total = sum.total.plus(node.total);
            }
        }
    }
}
