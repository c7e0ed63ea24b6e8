//! Where probes go: the entries of traceable functions, and the places that their returns go through.

mod exits;
mod points;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::exits::Exits;
pub use self::points::AddedSites;
pub(crate) use self::points::ProbePoints;
use crate::arch::{Callee, Code, Transfer};
use crate::image::Vmlinux;
use crate::symbols::SymbolTable;
use crate::{Arch, FunctionId, Functions, HookSite, SpecialCode, linux};

/// Where a function's mcount site is, relative to its prologue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prologue {
    /// The site comes before the prologue, as with `-mfentry`. The stack is as the call left it.
    Fentry,
    /// The site comes after the prologue, as with plain `-pg`. The frame pointer leads to the return address.
    Classic,
}

/// How probes get into a kernel, which decides where they can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probing {
    /// A probe takes the place of an instruction in the guest's text.
    Patched,
    /// An emulator reports instructions as they run. A probe can be on any of them, and every return is seen.
    Emulated,
}

/// Where the site comes before the prologue, it is no further than this from its function's entry point.
const MAX_SITE_DISTANCE: u64 = 8;

/// An instruction of [`Arch::site_len`] bytes that a probe can replace, or one that a [`crate::Detour`] has such a site for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// The instruction's address. With [`Probing::Emulated`], that of an mcount site is its function's entry point.
    pub address: u64,
    /// The function that holds it.
    pub function: FunctionId,
}

impl Site {
    /// Returns the site at `address`, if all its bytes are in one of `functions`.
    pub(crate) fn at(arch: &dyn Arch, functions: &Functions, address: u64) -> Option<Self> {
        let function = functions.at(address)?;
        (functions[function].extent().end - address >= arch.site_len()).then_some(Self { address, function })
    }

    /// Moves an mcount site to its function's `entry_point`, where an emulator finds the registers as the caller left them. The
    /// site of an overridden weak function only seems to be in that function, so it stays where it never runs.
    pub(crate) fn move_to(&mut self, entry_point: u64, prologue: Prologue) {
        if prologue == Prologue::Classic || self.address <= entry_point + MAX_SITE_DISTANCE {
            self.address = entry_point;
        }
    }
}

/// A kernel's mcount sites.
pub struct EntrySites {
    pub sites: Vec<Site>,
    pub prologue: Prologue,
}

/// The parts of an image that sites are found in.
pub struct SiteFinder<'a> {
    pub arch: &'static dyn Arch,
    pub vmlinux: &'a Vmlinux<'a>,
    pub symbols: &'a SymbolTable,
    pub functions: &'a Functions,
    /// The classification of each function.
    pub special_code: &'a [Option<SpecialCode>],
    /// The text that stays after boot.
    pub text: Range<u64>,
    pub init_text: Option<Range<u64>>,
    pub is_linux: bool,
    pub probing: Probing,
}

impl SiteFinder<'_> {
    pub fn code(&self, function: FunctionId) -> Code<'_> {
        let extent = self.functions[function].extent();
        Code { address: extent.start, bytes: self.vmlinux.bytes(extent) }
    }

    pub fn entry_point(&self, function: FunctionId) -> u64 {
        self.arch.entry_point(self.code(function))
    }

    /// The functions of this name, with the copies that the compiler has made of them.
    pub fn functions_from(&self, name: &str) -> impl Iterator<Item = FunctionId> {
        let is_named = move |known: &String| known.split('.').next() == Some(name);
        self.functions.iter().filter(move |(_, function)| function.names().iter().any(is_named)).map(|(id, _)| id)
    }

    pub fn hook_site(&self, function: FunctionId) -> Option<HookSite> {
        match self.probing {
            Probing::Patched => self.arch.hook_site(self.code(function), &|target| self.callee(target)),
            Probing::Emulated => Some(HookSite { address: self.entry_point(function), len: 0, pushed: 0 }),
        }
    }

    fn callee(&self, address: u64) -> Callee {
        let Some(function) = self.functions.at(address) else { return Callee::Ordinary };
        let mcount = self.arch.conventions().mcount;
        if self.functions[function].names().iter().any(|name| mcount.contains(&name.as_str())) {
            Callee::Mcount
        } else if self.special_code[function.index()] == Some(SpecialCode::Dispatcher) {
            Callee::Dispatcher
        } else {
            Callee::Ordinary
        }
    }

    /// The sites at those of `addresses` that are in a function, in address order and each once.
    pub fn sites_at(&self, mut addresses: Vec<u64>) -> Vec<Site> {
        addresses.sort_unstable();
        addresses.dedup();
        addresses.into_iter().filter_map(|address| Site::at(self.arch, self.functions, address)).collect()
    }

    /// The kernel's own table of mcount sites, if a pair of symbols or a section says where it is.
    pub fn mcount_table(&self) -> Option<Vec<u64>> {
        let table = match self.symbols.range(linux::MCOUNT_TABLE) {
            Some(range) => self.vmlinux.bytes(range),
            None => self.vmlinux.section(linux::MCOUNT_SECTIONS[0])?.bytes,
        };
        Some(self.arch.data_model().words(table).collect())
    }

    /// Finds mcount sites by disassembly, for a kernel that has no table of them.
    pub fn calls_to_mcount(&self) -> Vec<u64> {
        self.calls_to(self.arch.conventions().mcount)
    }

    /// Finds the direct calls of the functions that have these names.
    pub fn calls_to(&self, names: &[&str]) -> Vec<u64> {
        let callees: Vec<u64> = names.iter().filter_map(|name| self.symbols.address(name)).collect();
        let mut calls = Vec::new();
        if callees.is_empty() {
            return calls;
        }
        for (function, _) in self.functions.iter() {
            self.arch.for_each_transfer(self.code(function), &mut |address, transfer| {
                if matches!(transfer, Transfer::Call(target) if callees.contains(&target)) {
                    calls.push(address);
                }
            });
        }
        calls
    }

    /// The C entry points of interrupts and NMIs.
    pub fn irq_entries(&self) -> impl Iterator<Item = FunctionId> {
        let is_irq_entry = self.arch.conventions().is_irq_entry;
        self.functions.iter().filter(move |(_, function)| is_irq_entry(function.name())).map(|(id, _)| id)
    }

    /// The text that only interrupts run, as ranges that are in order and do not touch.
    pub fn irq_text(&self) -> Vec<Range<u64>> {
        let mut ranges: Vec<_> = self.irq_entries().map(|entry| self.functions[entry].extent()).collect();
        ranges.extend(linux::IRQ_TEXT.iter().filter_map(|&bounds| self.symbols.range(bounds)));
        ranges.extend(self.returns_from_irq_bookkeeping().into_iter().map(|address| address..address + 1));
        ranges.sort_by_key(|range| range.start);
        let mut merged: Vec<Range<u64>> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => merged.push(range),
            }
        }
        merged
    }

    /// Interrupts and exceptions enter and leave through the same code, so its return addresses do not say which it is. Interrupts
    /// are by far the more frequent in the kernel, so its bookkeeping counts as theirs.
    fn returns_from_irq_bookkeeping(&self) -> Vec<u64> {
        let is_bookkeeping =
            |target| self.functions.at(target).is_some_and(|id| linux::is_irq_bookkeeping(self.functions[id].name()));
        let mut addresses = Vec::new();
        for function in linux::IRQ_ENTER_AND_EXIT.iter().filter_map(|name| self.functions.named(name)) {
            self.arch.for_each_transfer(self.code(function), &mut |address, transfer| {
                if matches!(transfer, Transfer::Call(target) if is_bookkeeping(target)) {
                    addresses.push(address + self.arch.site_len());
                }
            });
        }
        addresses
    }

    /// The text that no probe may be in. `first_site` is the lowest mcount site.
    pub fn never_probed(&self, first_site: Option<&Site>) -> Vec<Range<u64>> {
        let mut ranges: Vec<_> = linux::NEVER_PROBED.iter().filter_map(|&bounds| self.symbols.range(bounds)).collect();
        let start_up = self.arch.conventions().cpu_start_up.iter().filter_map(|name| self.functions.named(name));
        ranges.extend(start_up.map(|function| self.functions[function].extent()));
        let is_instrumentation = |id: FunctionId| self.special_code[id.index()] == Some(SpecialCode::Instrumentation);
        ranges.extend(
            self.functions.iter().filter(|&(id, _)| is_instrumentation(id)).map(|(_, function)| function.extent()),
        );
        // Linux's text begins with assembly that a starting CPU runs at its physical address.
        if self.is_linux
            && let Some(site) = first_site
        {
            ranges.push(self.text.start..self.functions[site.function].extent().start);
        }
        ranges
    }
}
