//! Where probes go: the entries of traceable functions, and the places that their returns go through.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::arch::{self, Flow};
use crate::image::Vmlinux;
use crate::symbols::SymbolTable;
use crate::{FunctionId, Functions, HookSite, Plumbing, linux};

/// Where a function's mcount site is, relative to its prologue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prologue {
    /// `-pg -mfentry`: before it. The return address is at `(%rsp)`, with frame pointers or without.
    Fentry,
    /// `-pg`: after it. The return address is at `8(%rbp)`.
    Classic,
}

/// Five bytes that a probe can replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// Where they are.
    pub address: u64,
    /// The function that holds them.
    pub function: FunctionId,
}

/// A kernel's exit sites, and the jumps that decide which of them a call can leave through.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exits {
    sites: Vec<Site>,
    /// Sorted: the addresses of those that are not returns, but jumps into text that is never probed.
    last_jumps: Vec<u64>,
    /// Sorted. A jump to `None` is indirect, and could go anywhere.
    jumps: Vec<(FunctionId, Option<FunctionId>)>,
}

impl Exits {
    /// All of them, in address order.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// Whether the function's result is in its register at the site there.
    pub fn is_return(&self, address: u64) -> bool {
        self.last_jumps.binary_search(&address).is_err()
    }

    /// The sites that calls of `functions` can leave through: their own, and those of all that they can tail-call.
    /// A function that is not the kernel's adds none.
    pub fn reachable_from(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Site> {
        self.follow(functions, true)
    }

    /// The same, but for what only an indirect jump leads to.
    pub fn directly_reachable_from(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Site> {
        self.follow(functions, false)
    }

    fn follow(&self, functions: impl IntoIterator<Item = FunctionId>, indirect_too: bool) -> Vec<Site> {
        let mut pending: Vec<FunctionId> = functions.into_iter().collect();
        let mut reached = std::collections::HashSet::new();
        while let Some(function) = pending.pop() {
            if !reached.insert(function) {
                continue;
            }
            let first = self.jumps.partition_point(|&(from, _)| from < function);
            for &(_, to) in self.jumps[first..].iter().take_while(|&&(from, _)| from == function) {
                match to {
                    Some(to) => pending.push(to),
                    None if indirect_too => return self.sites.clone(),
                    None => {}
                }
            }
        }
        self.sites.iter().filter(|site| reached.contains(&site.function)).copied().collect()
    }
}

/// The parts of an image that sites are found in.
pub(crate) struct Finder<'a> {
    pub vmlinux: &'a Vmlinux<'a>,
    pub symbols: &'a SymbolTable,
    pub functions: &'a Functions,
    pub plumbing: &'a [Option<Plumbing>],
    /// The text that stays after boot.
    pub text: Range<u64>,
}

/// What a jump to a function means.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Ordinary,
    /// It is a return.
    ReturnThunk,
    /// It goes on to a function that is chosen at run time.
    Dispatch,
    /// It is never probed, so the jump is the last that is seen of the call.
    OffLimits,
}

impl Finder<'_> {
    pub fn code(&self, function: FunctionId) -> (&[u8], u64) {
        let extent = self.functions[function].extent();
        (self.vmlinux.bytes(extent.clone()), extent.start)
    }

    pub fn hook_site(&self, function: FunctionId) -> Option<HookSite> {
        let (code, start) = self.code(function);
        let leads_to = |address, test: &dyn Fn(FunctionId) -> bool| self.functions.at(address).is_some_and(test);
        let is_mcount = |id: FunctionId| self.functions[id].names().iter().any(|name| linux::MCOUNT.contains(&&**name));
        let is_patched =
            |to| leads_to(to, &|id| is_mcount(id) || self.plumbing[id.index()] == Some(Plumbing::Dispatcher));
        let first = code.get(arch::fentry_offset(code) as usize..)?;
        let mut has_site = arch::is_mcount_site(first);
        arch::flows(first.get(..arch::SITE_LEN as usize)?, start + arch::fentry_offset(code), |_, flow| {
            has_site &= !matches!(flow, Flow::Call(to) if !leads_to(to, &is_mcount));
        });
        arch::hook_site(code, start, has_site, is_patched)
    }

    fn site(&self, address: u64) -> Option<Site> {
        let function = self.functions.at(address)?;
        (address + arch::SITE_LEN <= self.functions[function].extent().end).then_some(Site { address, function })
    }

    fn in_text(&self) -> impl Iterator<Item = FunctionId> {
        self.functions.iter().filter(|(_, function)| self.text.contains(&function.extent().start)).map(|(id, _)| id)
    }

    /// Every mcount site, init text included, in address order.
    pub fn entries(&self) -> (Vec<Site>, Prologue) {
        let table = self.symbols.between("__start_mcount_loc", "__stop_mcount_loc").map(|at| self.vmlinux.bytes(at));
        let mut addresses: Vec<u64> = match table.or_else(|| Some(self.vmlinux.section("__mcount_loc")?.1)) {
            Some(table) => table.as_chunks().0.iter().map(|&address| u64::from_le_bytes(address)).collect(),
            None => self.calls_to_mcount(),
        };
        addresses.sort_unstable();
        addresses.dedup();
        let mut sites: Vec<Site> = (addresses.into_iter())
            .filter(|&address| arch::is_mcount_site(self.vmlinux.bytes_from(address)))
            .filter_map(|address| self.site(address))
            .collect();

        let is_fentry = |site: &Site| {
            let (code, start) = self.code(site.function);
            site.address == start + arch::fentry_offset(code)
        };
        // The linker keeps the code of an overridden weak function and drops its symbol, so its site seems to be a
        // later one in the function before.
        if 2 * sites.iter().filter(|site| is_fentry(site)).count() >= sites.len() {
            sites.retain(is_fentry);
            (sites, Prologue::Fentry)
        } else {
            sites.dedup_by_key(|site| site.function);
            (sites, Prologue::Classic)
        }
    }

    fn calls_to_mcount(&self) -> Vec<u64> {
        let stubs: Vec<u64> = linux::MCOUNT.iter().filter_map(|name| self.symbols.address(name)).collect();
        let mut calls = Vec::new();
        for (function, _) in self.functions.iter().filter(|_| !stubs.is_empty()) {
            let (code, start) = self.code(function);
            arch::flows(code, start, |at, flow| {
                calls.extend(matches!(flow, Flow::Call(target) if stubs.contains(&target)).then_some(at));
            });
        }
        calls
    }

    /// The text that no probe may be in. `first_site` is the lowest mcount site.
    pub fn off_limits(&self, first_site: Option<&Site>) -> Vec<Range<u64>> {
        let sections = linux::NEVER_PROBED.iter().filter_map(|(start, end)| self.symbols.between(start, end));
        let start_up = linux::START_UP.iter().filter_map(|name| self.functions.named(name));
        let head =
            first_site.filter(|_| self.vmlinux.banner().is_some()).map(|site| self.functions[site.function].extent());
        sections
            .chain(start_up.map(|id| self.functions[id].extent()))
            .chain(head.map(|first| self.text.start..first.start))
            .collect()
    }

    fn targets(&self, off_limits: &[Range<u64>]) -> Vec<Target> {
        let classify = |plumbing: Option<Plumbing>, address: u64| {
            if plumbing == Some(Plumbing::ReturnThunk) {
                Target::ReturnThunk
            } else if plumbing == Some(Plumbing::Dispatcher) {
                Target::Dispatch
            } else if off_limits.iter().any(|range| range.contains(&address)) {
                Target::OffLimits
            } else {
                Target::Ordinary
            }
        };
        self.functions
            .iter()
            .map(|(id, function)| classify(self.plumbing[id.index()], function.extent().start))
            .collect()
    }

    /// `None` if the kernel's returns are plain one-byte `ret`s, which have no room for a probe.
    pub fn exits(&self, off_limits: &[Range<u64>]) -> Option<Exits> {
        let targets = self.targets(off_limits);
        let mut returns = self.listed_returns();
        let (mut last_jumps, mut jumps) = (Vec::new(), self.jumps_to_cold_parts());
        for from in
            self.functions.iter().map(|(id, _)| id).filter(|function| targets[function.index()] == Target::Ordinary)
        {
            let ((code, start), extent) = (self.code(from), self.functions[from].extent());
            arch::flows(code, start, |at, flow| {
                let address = match flow {
                    Flow::Jump(address) | Flow::Branch(address) if !extent.contains(&address) => address,
                    Flow::FallThrough => extent.end,
                    Flow::Indirect => return jumps.push((from, None)),
                    _ => return,
                };
                let Some(to) = self.functions.at(address) else { return };
                match (targets[to.index()], flow) {
                    (Target::Ordinary, _) => jumps.push((from, Some(to))),
                    (Target::Dispatch, _) => jumps.push((from, None)),
                    // The table lacks those in the few files that objtool is kept from.
                    (Target::ReturnThunk, Flow::Jump(_)) => returns.push(at),
                    (Target::OffLimits, Flow::Jump(_)) => last_jumps.push(at),
                    _ => {}
                }
            });
        }
        if returns.is_empty() {
            return None;
        }
        let sites = returns.into_iter().chain(last_jumps.iter().copied()).filter_map(|address| self.site(address));
        let mut sites: Vec<Site> = sites.filter(|site| targets[site.function.index()] == Target::Ordinary).collect();
        sites.sort_unstable_by_key(|site| site.address);
        sites.dedup();
        jumps.sort_unstable();
        jumps.dedup();
        Some(Exits { sites, last_jumps, jumps })
    }

    fn listed_returns(&self) -> Vec<u64> {
        let (address, table) = self.vmlinux.section(".return_sites").unwrap_or_default();
        arch::relative_table(address, table)
    }

    /// A static key can reach `f.cold` with no jump that the image shows.
    fn jumps_to_cold_parts(&self) -> Vec<(FunctionId, Option<FunctionId>)> {
        let mut cold = BTreeMap::<&str, Vec<FunctionId>>::new();
        for (id, function) in self.functions.iter() {
            if let Some((name, _)) = function.name().split_once(".cold") {
                cold.entry(name).or_default().push(id);
            }
        }
        let parts = |(id, function): (FunctionId, &crate::Function)| {
            cold.get(function.name()).into_iter().flatten().map(move |&part| (id, Some(part)))
        };
        self.functions.iter().flat_map(parts).collect()
    }

    /// Five bytes of text that never run, for the trap that swapped return addresses point at.
    pub fn spare_text(&self, off_limits: &[Range<u64>]) -> Option<u64> {
        let targets = self.targets(off_limits);
        self.in_text().filter(|function| targets[function.index()] == Target::Ordinary).find_map(|function| {
            let (code, start) = self.code(function);
            arch::dead_padding(code, start)
        })
    }
}
