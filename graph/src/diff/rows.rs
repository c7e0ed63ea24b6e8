//! The rows of a report on differences.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::PairedTree;
use crate::arch::landmarks::is_scheduler;
use crate::{Error, Nanos, Selection, Trace};

/// A function whose number of calls is the same gets a row if it has this share of the differences in self time.
const MIN_SHARE: f64 = 0.01;

/// How a function or a call edge differs between two traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Change {
    /// Only the second trace has it.
    Added,
    /// Only the first trace has it.
    Removed,
    /// Both have it, with different numbers of calls.
    Changed,
    /// Both have the same number of calls, which take longer in the second.
    Slower,
    /// Both have the same number of calls, which take longer in the first.
    Faster,
    /// Nothing but its name differs much.
    Renamed,
    /// Only one trace has it, and in the other its callers call what it does. Its time counts as theirs.
    Inlined,
}

impl Change {
    /// Returns the name that the report shows.
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Changed => "changed",
            Self::Slower => "slower",
            Self::Faster => "faster",
            Self::Renamed => "renamed",
            Self::Inlined => "inlined",
        }
    }
}

/// A function or a call edge that differs between two traces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffRow {
    /// The calling function if the row is for an edge, or `None` if it is for all calls to `function`.
    pub caller: Option<String>,
    /// The function that was called, without the suffixes that the compiler added to its name.
    pub function: String,
    /// The function's name in the first trace, if that is another.
    pub old_name: Option<String>,
    /// The number of calls in the first trace.
    pub calls_before: u64,
    /// The number of calls in the second trace.
    pub calls_after: u64,
    /// The time inside those calls in the first trace.
    pub total_before: Nanos,
    /// The same in the second trace.
    pub total_after: Nanos,
    /// How many more nanoseconds of self time the second trace has. A wait counts for the function that called the scheduler.
    pub self_difference: i64,
    change: Change,
}

impl DiffRow {
    /// Returns the kind of difference.
    pub fn change(&self) -> Change {
        self.change
    }

    /// Returns how many more calls the second trace has than the first.
    pub fn difference(&self) -> i64 {
        self.calls_after.wrapping_sub(self.calls_before).cast_signed()
    }
}

/// One function's or edge's figures in one trace.
#[derive(Clone, Copy, Default)]
struct Sums {
    calls: u64,
    total: Nanos,
    self_time: Nanos,
}

/// A row's caller and function, as indices of names.
type Key = (Option<usize>, usize);

/// Returns whether time off the CPU is compared. In a trace of everything, most of that is the sleep of tasks that have nothing to do.
fn counts_waits(traces: [&Trace; 2], selection: &Selection) -> bool {
    let is_narrowed =
        |trace: &Trace| trace.header().filter.iter().any(|word| ["-g", "-l", "--comm"].contains(&word.as_str()));
    !(selection.roots.is_empty()
        && selection.only.is_empty()
        && selection.pids.is_empty()
        && selection.comms.is_empty())
        || traces.into_iter().all(is_narrowed)
}

fn sum_up(tree: &PairedTree, counts_waits: bool) -> BTreeMap<Key, [Sums; 2]> {
    let nodes = &tree.nodes;
    let mut off_cpu_inside = Vec::from_iter(nodes.iter().map(|node| node.sides.each_ref().map(|side| side.off_cpu)));
    for (index, parent) in nodes.iter().enumerate().rev().filter_map(|(index, node)| Some((index, node.parent?))) {
        off_cpu_inside[parent] = [0, 1].map(|side| off_cpu_inside[parent][side].plus(off_cpu_inside[index][side]));
    }
    let is_scheduler = Vec::from_iter(tree.names.all().iter().map(|name| is_scheduler(name)));
    let is_call = |index: &usize| nodes[*index].parent.is_some();
    let edge = |index: usize| (nodes[index].parent.filter(is_call).map(|parent| nodes[parent].name), nodes[index].name);
    let keys =
        |index: usize| [Some((None, nodes[index].name)), Some(edge(index)).filter(|(caller, _)| caller.is_some())];

    let mut sums = BTreeMap::<Key, [Sums; 2]>::new();
    for index in (0..nodes.len()).filter(is_call) {
        let path = || std::iter::successors(Some(index), |&index| nodes[index].parent.filter(is_call));
        let scheduler = path().filter(|&index| is_scheduler[nodes[index].name]).last();
        let waiter = scheduler.and_then(|outermost| nodes[outermost].parent.filter(is_call)).unwrap_or(index);
        for (kind, key) in keys(index).into_iter().enumerate().filter_map(|(kind, key)| Some((kind, key?))) {
            let is_recursive = path().skip(1).any(|outer| keys(outer)[kind] == Some(key));
            for (side, (sum, node)) in sums.entry(key).or_default().iter_mut().zip(&nodes[index].sides).enumerate() {
                let total = if counts_waits { node.total } else { node.total.since(off_cpu_inside[index][side]) };
                sum.calls += node.calls;
                sum.total = sum.total.plus(if is_recursive { Nanos(0) } else { total });
                sum.self_time = sum.self_time.plus(node.self_time.since(node.off_cpu));
            }
        }
        for key in keys(waiter).into_iter().flatten().filter(|_| counts_waits) {
            for (sum, node) in sums.entry(key).or_default().iter_mut().zip(&nodes[index].sides) {
                sum.self_time = sum.self_time.plus(node.off_cpu);
            }
        }
    }
    sums
}

/// Returns the functions and call edges whose calls differ between the two traces, and the functions whose time does.
///
/// Functions come first, with the largest difference in self time first. Edges follow, by their difference in total time. Time off the
/// CPU counts only if the selection or both recordings are narrowed to some functions or tasks.
pub fn diff_rows(before: &Trace, after: &Trace, selection: &Selection) -> Result<Vec<DiffRow>, Error> {
    let tree = PairedTree::of([before, after], selection, |_| String::new())?;
    let sums = sum_up(&tree, counts_waits([before, after], selection));
    let of_functions = sums.iter().filter(|((caller, _), _)| caller.is_none());
    let all_differences: f64 =
        of_functions.map(|(_, [old, new])| old.self_time.0.abs_diff(new.self_time.0) as f64).sum();
    let old_names = BTreeMap::from_iter(tree.pairing.renamed.iter().map(|(old, new)| (new, old)));

    let row = |caller: Option<&String>, function: &String, [old, new]: [Sums; 2], change| DiffRow {
        caller: caller.cloned(),
        function: function.clone(),
        old_name: old_names.get(function).filter(|_| caller.is_none()).map(|&name| name.clone()),
        calls_before: old.calls,
        calls_after: new.calls,
        total_before: old.total,
        total_after: new.total,
        self_difference: new.self_time.0.wrapping_sub(old.self_time.0).cast_signed(),
        change,
    };
    let names = tree.names.all();
    let mut rows = Vec::from_iter(sums.into_iter().filter_map(|((caller, function), sums @ [old, new])| {
        let is_large = old.self_time.0.abs_diff(new.self_time.0) as f64 > MIN_SHARE * all_differences;
        let change = match (old.calls, new.calls) {
            (0, 1..) => Change::Added,
            (1.., 0) => Change::Removed,
            _ if old.calls != new.calls => Change::Changed,
            _ if caller.is_some() => return None,
            _ if is_large && new.self_time > old.self_time => Change::Slower,
            _ if is_large => Change::Faster,
            _ => old_names.get(&names[function]).map(|_| Change::Renamed)?,
        };
        Some(row(caller.map(|caller| &names[caller]), &names[function], sums, change))
    }));
    for (side, inlined) in tree.pairing.inlined.iter().enumerate() {
        for (function, &calls) in inlined {
            let mut sums = [Sums::default(); 2];
            sums[side].calls = calls;
            rows.push(row(None, function, sums, Change::Inlined));
        }
    }

    rows.sort_by_cached_key(|row| {
        let is_edge = row.caller.is_some();
        let time =
            if is_edge { row.total_before.0.abs_diff(row.total_after.0) } else { row.self_difference.unsigned_abs() };
        (is_edge, Reverse(time), row.change, row.caller.clone(), row.function.clone())
    });
    Ok(rows)
}
