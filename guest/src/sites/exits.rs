//! The sites through which calls leave their functions.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Site, SiteFinder};
use crate::arch::Transfer;
use crate::detours::DetourSet;
use crate::{FunctionId, SpecialCode, linux};

/// A kernel's exit sites, and the tail calls that decide which of them a call can leave through.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exits {
    sites: Vec<Site>,
    /// The sorted addresses of the sites that are not returns, but jumps into text that is never probed.
    final_jumps: Vec<u64>,
    /// These are sorted too.
    tail_calls: Vec<TailCall>,
    with_unseen_returns: Vec<FunctionId>,
}

/// A jump from one function into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct TailCall {
    from: FunctionId,
    /// An indirect jump has no known target, and could go anywhere.
    to: Option<FunctionId>,
}

impl Exits {
    /// Every exit site, in address order.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// Whether the site at `address` is a return, so that the function's result is in its register there.
    pub fn is_return(&self, address: u64) -> bool {
        self.final_jumps.binary_search(&address).is_err()
    }

    /// The functions that can return without passing an exit site, by themselves or after a direct tail call.
    pub fn with_unseen_returns(&self) -> &[FunctionId] {
        &self.with_unseen_returns
    }

    /// The sites that calls of `functions` can leave through: their own, and those of all that they can tail-call.
    /// A function that is not the kernel's adds none.
    pub fn reachable_from(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Site> {
        self.follow_tail_calls(functions, true)
    }

    /// Like [`Self::reachable_from`], but leaves out the sites that only an indirect jump leads to.
    pub fn directly_reachable_from(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Site> {
        self.follow_tail_calls(functions, false)
    }

    fn follow_tail_calls(&self, functions: impl IntoIterator<Item = FunctionId>, follows_indirect: bool) -> Vec<Site> {
        let mut pending: Vec<FunctionId> = functions.into_iter().collect();
        let mut reached = HashSet::new();
        while let Some(function) = pending.pop() {
            if !reached.insert(function) {
                continue;
            }
            let first = self.tail_calls.partition_point(|call| call.from < function);
            for call in self.tail_calls[first..].iter().take_while(|call| call.from == function) {
                match call.to {
                    Some(target) => pending.push(target),
                    None if follows_indirect => return self.sites.clone(),
                    None => {}
                }
            }
        }
        self.sites.iter().filter(|site| reached.contains(&site.function)).copied().collect()
    }
}

/// Returns `functions` in order, with all those from which direct jumps lead to one of them.
fn with_tail_callers(functions: &[FunctionId], tail_calls: &[TailCall]) -> Vec<FunctionId> {
    let mut reached = BTreeSet::from_iter(functions.iter().copied());
    loop {
        let is_new =
            |call: &&TailCall| call.to.is_some_and(|to| reached.contains(&to) && !reached.contains(&call.from));
        let callers = Vec::from_iter(tail_calls.iter().filter(is_new).map(|call| call.from));
        if callers.is_empty() {
            return Vec::from_iter(reached);
        }
        reached.extend(callers);
    }
}

/// What a jump to a function means.
#[derive(Clone, Copy, PartialEq)]
enum JumpTarget {
    Ordinary,
    /// The jump is a return.
    ReturnThunk,
    /// The jump goes on to a function that is chosen at run time.
    Dispatcher,
    /// The function is never probed, so the jump is the last that is seen of the call.
    NeverProbed,
}

impl SiteFinder<'_> {
    fn jump_target(&self, function: FunctionId, never_probed: &[Range<u64>]) -> JumpTarget {
        let start = self.functions[function].extent().start;
        match self.special_code[function.index()] {
            Some(SpecialCode::ReturnThunk) => JumpTarget::ReturnThunk,
            Some(SpecialCode::Dispatcher) => JumpTarget::Dispatcher,
            _ if never_probed.iter().any(|range| range.contains(&start)) => JumpTarget::NeverProbed,
            _ => JumpTarget::Ordinary,
        }
    }

    /// Finds the exit sites, and adds the returns in `detours`. Returns `None` if no return is a site.
    pub fn exits(&self, never_probed: &[Range<u64>], detours: &DetourSet) -> Option<Exits> {
        let targets: Vec<_> = self.functions.iter().map(|(id, _)| self.jump_target(id, never_probed)).collect();
        let is_ordinary = |function: FunctionId| targets[function.index()] == JumpTarget::Ordinary;
        let mut returns = self.listed_returns();
        let mut final_jumps = Vec::new();
        let mut tail_calls = self.jumps_to_cold_parts();
        for (from, function) in self.functions.iter().filter(|&(id, _)| is_ordinary(id)) {
            let extent = function.extent();
            self.arch.for_each_transfer(self.code(from), &mut |address, transfer| {
                let target = match transfer {
                    Transfer::Jump(target) | Transfer::Branch(target) if !extent.contains(&target) => target,
                    Transfer::FallThrough => extent.end,
                    Transfer::Indirect => {
                        tail_calls.push(TailCall { from, to: None });
                        return;
                    }
                    _ => return,
                };
                let Some(to) = self.functions.at(target) else { return };
                match (targets[to.index()], transfer) {
                    (JumpTarget::Ordinary, _) => tail_calls.push(TailCall { from, to: Some(to) }),
                    (JumpTarget::Dispatcher, _) => tail_calls.push(TailCall { from, to: None }),
                    // The kernel's table lacks the returns of the few files that objtool does not process.
                    (JumpTarget::ReturnThunk, Transfer::Jump(_)) => returns.push(address),
                    (JumpTarget::NeverProbed, Transfer::Jump(_)) => final_jumps.push(address),
                    _ => {}
                }
            });
        }
        if returns.is_empty() && detours.returns.is_empty() {
            return None;
        }
        returns.extend(&final_jumps);
        let mut sites = self.sites_at(returns);
        sites.retain(|site| is_ordinary(site.function));
        sites.extend(&detours.returns);
        sites.sort_by_key(|site| site.address);
        tail_calls.sort_unstable();
        tail_calls.dedup();
        let with_unseen_returns = with_tail_callers(&detours.with_unseen_returns, &tail_calls);
        Some(Exits { sites, final_jumps, tail_calls, with_unseen_returns })
    }

    fn listed_returns(&self) -> Vec<u64> {
        match self.vmlinux.section(linux::RETURN_SECTION) {
            Some(table) => self.arch.data_model().relative_table(table.address, table.bytes),
            None => Vec::new(),
        }
    }

    /// Links each function to its cold parts, because a static key can reach one with no jump that the image shows.
    fn jumps_to_cold_parts(&self) -> Vec<TailCall> {
        let mut cold_parts = BTreeMap::<&str, Vec<FunctionId>>::new();
        for (id, function) in self.functions.iter() {
            if let Some((owner, _)) = function.name().split_once(linux::COLD_SUFFIX) {
                cold_parts.entry(owner).or_default().push(id);
            }
        }
        let mut jumps = Vec::new();
        for (from, function) in self.functions.iter() {
            if let Some(parts) = cold_parts.get(function.name()) {
                jumps.extend(parts.iter().map(|&part| TailCall { from, to: Some(part) }));
            }
        }
        jumps
    }

    /// Finds text that never runs, for the trap that swapped return addresses point to.
    pub fn spare_text(&self, never_probed: &[Range<u64>]) -> Option<u64> {
        self.functions
            .iter()
            .filter(|(_, function)| self.text.contains(&function.extent().start))
            .filter(|&(id, _)| self.jump_target(id, never_probed) == JumpTarget::Ordinary)
            .find_map(|(id, _)| self.arch.dead_padding(self.code(id)))
    }
}
