//! Finds the functions that have another name in the second kernel, and those that only one of the two has inlined.
//!
//! A trace knows only the functions that it has seen. So both are inferred from where the calls are, and only for functions that the other
//! trace never calls.

use std::collections::{BTreeMap, BTreeSet};

use crate::tree::CallTree;

/// Two functions that call nothing are taken for one only if their names are this alike, on Jaro and Winkler's scale.
const MIN_SIMILARITY: f64 = 0.9;

#[derive(Default)]
pub struct Pairing {
    /// The name in the second trace, by that in the first.
    pub renamed: BTreeMap<String, String>,
    /// For each trace, the number of calls of each function that the other's kernel has inlined.
    pub inlined: [BTreeMap<String, u64>; 2],
}

/// Where one function is in a trace's call graph.
#[derive(Default, PartialEq)]
struct Place<'a> {
    calls: u64,
    /// The number of calls from each caller, which is `None` for an outermost call.
    callers: BTreeMap<Option<&'a str>, u64>,
    callees: BTreeSet<&'a str>,
}

type Graph<'a> = BTreeMap<&'a str, Place<'a>>;

/// Memory allocation profiling added `_noprof` to the allocators in Linux 6.10.
fn without_suffix(name: &str) -> String {
    name.replacen("_noprof", "", 1)
}

fn stem(name: &str) -> String {
    without_suffix(name).replace(".part", "").trim_start_matches('_').into()
}

impl Pairing {
    pub fn of(trees: &[CallTree; 2]) -> Self {
        let mut pairing = Self::default();
        pairing.rename(trees, |old, new| without_suffix(old.0) == without_suffix(new.0));
        // `foo` and `__foo` are often two functions, so the name is not enough.
        pairing.rename(trees, |(old, old_place), (new, new_place)| {
            let (before, after) = (&old_place.callees, &new_place.callees);
            stem(old) == stem(new) && (before == after || !before.is_disjoint(after))
        });
        pairing.rename(trees, |(old, old_place), (new, new_place)| {
            old_place == new_place
                && (!old_place.callees.is_empty() || strsim::jaro_winkler(old, new) >= MIN_SIMILARITY)
        });
        pairing.inlined = [0, 1].map(|side| pairing.find_inlined(trees, side));
        pairing
    }

    /// Returns the name that a function of one trace has in both.
    pub fn name<'a>(&'a self, side: usize, name: &'a str) -> &'a str {
        self.renamed.get(name).filter(|_| side == 0).map_or(name, String::as_str)
    }

    fn graph<'a>(&'a self, trees: &'a [CallTree; 2], side: usize) -> Graph<'a> {
        let (tree, mut graph) = (&trees[side], Graph::new());
        for node in tree.nodes() {
            let Some(parent) = node.parent.map(|parent| &tree.nodes()[parent]) else { continue };
            let function = self.name(side, tree.name(node));
            let caller = parent.parent.map(|_| self.name(side, tree.name(parent)));
            let place = graph.entry(function).or_default();
            place.calls += node.calls;
            *place.callers.entry(caller).or_default() += node.calls;
            caller.into_iter().for_each(|caller| _ = graph.entry(caller).or_default().callees.insert(function));
        }
        graph
    }

    /// Pairs each function that is still alone with the one that it `is_same` as, if neither has any other such.
    fn rename(&mut self, trees: &[CallTree; 2], is_same: impl Fn((&str, &Place<'_>), (&str, &Place<'_>)) -> bool) {
        let graphs = [0, 1].map(|side| self.graph(trees, side));
        let [old, new] = [0, 1].map(|side| {
            let all = graphs[side].iter().map(|(&name, place)| (name, place));
            Vec::from_iter(all.filter(|(name, _)| !graphs[1 - side].contains_key(name)))
        });
        let all_pairs = old.iter().flat_map(|&old| new.iter().map(move |&new| (old, new)));
        let pairs = Vec::from_iter(all_pairs.filter(|&(old, new)| is_same(old, new)).map(|(old, new)| (old.0, new.0)));
        let is_sole =
            |&&(old, new): &&(&str, &str)| pairs.iter().filter(|other| other.0 == old || other.1 == new).count() == 1;
        let found = Vec::from_iter(pairs.iter().filter(is_sole).map(|&(old, new)| (old.to_owned(), new.to_owned())));
        self.renamed.extend(found);
    }

    /// A function of this `side` is inlined in the other if most of what it calls is there called by its caller.
    fn find_inlined(&self, trees: &[CallTree; 2], side: usize) -> BTreeMap<String, u64> {
        let (tree, own, other) = (&trees[side], self.graph(trees, side), self.graph(trees, 1 - side));
        let mut votes = BTreeMap::<&str, i128>::new();
        for node in tree.nodes().iter().filter(|node| node.parent.is_some()) {
            let function = self.name(side, tree.name(node));
            let Some(other_place) = other.get(function) else { continue };
            let ancestors = std::iter::successors(tree.parent(node), |node| tree.parent(node));
            let mut callers =
                ancestors.filter(|node| node.parent.is_some()).map(|node| self.name(side, tree.name(node))).peekable();
            let between = Vec::from_iter(std::iter::from_fn(|| callers.next_if(|caller| !other.contains_key(caller))));
            let caller = callers.next();
            let has_moved_up = other_place.callers.get(&caller) > own[function].callers.get(&caller);
            for skipped in between {
                *votes.entry(skipped).or_default() += i128::from(node.calls) * if has_moved_up { 1 } else { -1 };
            }
        }
        votes.into_iter().filter(|&(_, votes)| votes > 0).map(|(name, _)| (name.into(), own[name].calls)).collect()
    }
}
