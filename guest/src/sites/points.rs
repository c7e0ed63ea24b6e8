//! Finds every place in a kernel's own text where a probe for its calls goes, with or without a detour.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{EntrySites, Exits, Probing, Prologue, Site, SiteFinder};
use crate::arch::{Code, Flow};
use crate::detours::{DetourSet, Landmarks, Table, Text};
use crate::hooks::Hooks;
use crate::{SpecialCode, linux};

/// Which sites detours add to those that the compiler has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AddedSites {
    /// The kernel's own sites are all that it has.
    None,
    /// Returns that are too short for a probe become sites.
    Returns,
    /// So do the entries of functions that have no mcount site.
    EntriesAndReturns,
}

pub struct ProbePoints {
    /// The entry sites. Those in the text that stays come first, and then those in init text.
    pub sites: Vec<Site>,
    /// How many of the former are mcount sites.
    pub mcount_sites: usize,
    pub prologue: Prologue,
    pub never_probed: Vec<Range<u64>>,
    pub added: AddedSites,
    pub detours: DetourSet,
    pub exits: Option<Exits>,
    pub spare_text: Option<u64>,
    pub hooks: Hooks,
}

impl ProbePoints {
    /// `taken` gives the instructions that the probes of events are on. With `all_functions`, a kernel that has mcount sites
    /// gets entry sites in its other functions too.
    pub fn find(finder: &SiteFinder<'_>, all_functions: bool, taken: impl FnOnce() -> Vec<Range<u64>>) -> Self {
        let EntrySites { sites, prologue } = finder.arch.entry_sites(finder);
        let needs_entries = sites.is_empty() || (all_functions && prologue == Prologue::Fentry);
        let never_probed = finder.never_probed(sites.first());
        let mut points = Self {
            mcount_sites: sites.iter().filter(|site| finder.text.contains(&site.address)).count(),
            prologue: if sites.is_empty() { Prologue::Fentry } else { prologue },
            sites,
            never_probed,
            added: if needs_entries { AddedSites::EntriesAndReturns } else { AddedSites::None },
            detours: DetourSet::default(),
            exits: None,
            spare_text: None,
            hooks: Hooks::default(),
        };
        match finder.probing {
            Probing::Emulated => points.place_for_emulator(finder),
            Probing::Patched => points.place_in_text(finder, taken),
        }
        points.hooks = Hooks::find(finder, points.added != AddedSites::None, &points.detours.entries);
        points.sites.append(&mut points.detours.entries);
        points.sites.sort_by_key(|site| (!finder.text.contains(&site.address), site.address));
        points
    }

    fn never_probes(&self, address: u64) -> bool {
        self.never_probed.iter().any(|range| range.contains(&address))
    }

    fn place_for_emulator(&mut self, finder: &SiteFinder<'_>) {
        self.sites.iter_mut().for_each(|site| site.move_to(finder.entry_point(site.function), self.prologue));
        if self.added == AddedSites::EntriesAndReturns {
            self.never_probed.extend(finder.unmovable_functions());
            let mut has_site = vec![false; finder.functions.count()];
            self.sites.iter().for_each(|site| has_site[site.function.index()] = true);
            for (id, function) in finder.functions.iter().filter(|(id, _)| !has_site[id.index()]) {
                if finder.special_code[id.index()].is_none() && !self.never_probes(function.extent().start) {
                    self.sites.push(Site { address: finder.entry_point(id), function: id });
                }
            }
        }
    }

    fn place_in_text(&mut self, finder: &SiteFinder<'_>, taken: impl FnOnce() -> Vec<Range<u64>>) {
        let can_map_detours = finder.symbols.address(finder.arch.conventions().page_tables).is_some();
        if self.added == AddedSites::None || !can_map_detours {
            self.added = AddedSites::None;
            self.exits = finder.exits(&self.never_probed, &self.detours);
            if self.exits.is_none() && can_map_detours {
                self.added = AddedSites::Returns;
            }
        }
        if self.added != AddedSites::None {
            self.never_probed.extend(finder.unmovable_functions().chain(finder.tiny_leaves()));
        }
        self.spare_text = finder.spare_text(&self.never_probed);
        if self.added != AddedSites::None {
            let stub = self.spare_text.map(|address| address..address + finder.arch.site_len());
            self.detours = self.plan_detours(finder, taken().into_iter().chain(stub));
            self.exits = finder.exits(&self.never_probed, &self.detours);
        }
    }

    fn plan_detours(&self, finder: &SiteFinder<'_>, taken: impl Iterator<Item = Range<u64>>) -> DetourSet {
        let is_thunk = |address| {
            finder
                .functions
                .at(address)
                .and_then(|id| finder.special_code[id.index()])
                .is_some_and(SpecialCode::is_thunk)
        };
        let mut landmarks = Landmarks::new(finder.arch, finder.functions, &is_thunk);
        taken.for_each(|range| landmarks.fix(range));
        for (bounds, name) in linux::TABLES_WITHOUT_SECTIONS {
            let range = finder.symbols.range(bounds).unwrap_or_default();
            landmarks.add_table(name, Table { address: range.start, bytes: finder.vmlinux.bytes(range) });
        }
        let all_text = finder.text.start..finder.init_text.as_ref().map_or(0, |text| text.end).max(finder.text.end);
        for (name, section) in finder.vmlinux.sections() {
            landmarks.add_table(name, Table { address: section.address, bytes: section.bytes });
            if !section.is_code {
                landmarks.add_data(section.bytes, &all_text);
            } else if finder.functions.at(section.address).is_none() {
                landmarks.add_code(Code { address: section.address, bytes: section.bytes }, None);
            }
        }

        let in_place = |id| finder.hook_site(id).map(|site| site.address..site.address + u64::from(site.len));
        let text = Text {
            arch: finder.arch,
            functions: finder.functions,
            special_code: finder.special_code,
            code: &|id| finder.code(id),
            sites: &self.sites,
            needs_entries: self.added == AddedSites::EntriesAndReturns,
            is_never_probed: &|address| self.never_probes(address),
            hooks: Hooks::functions(finder).map(|id| (id, in_place(id))).collect(),
        };
        DetourSet::plan(&text, landmarks)
    }
}

impl SiteFinder<'_> {
    /// The functions that are shorter than a jump, and that only return. Their callers' tail calls are exit sites instead.
    fn tiny_leaves(&self) -> impl Iterator<Item = Range<u64>> {
        let is_leaf = |code: Code<'_>| {
            let instructions = self.arch.instructions(code);
            instructions.iter().all(|instruction| matches!(instruction.flow, Flow::Next | Flow::Return))
                && instructions.iter().any(|instruction| instruction.flow == Flow::Return)
        };
        let all = self.functions.iter().map(|(id, function)| (self.code(id), function.extent()));
        all.filter(move |&(code, _)| (code.bytes.len() as u64) < self.arch.site_len() && is_leaf(code))
            .map(|(_, extent)| extent)
    }

    /// The functions that would break if a part of them ran out of line.
    fn unmovable_functions(&self) -> impl Iterator<Item = Range<u64>> {
        let must_stay_whole = self.arch.conventions().must_stay_whole;
        let task_start = linux::TASK_START.into_iter().find(|name| self.functions.named(name).is_some());
        let is_unmovable = move |name: &String| must_stay_whole(name) || task_start == Some(name);
        let all = self.functions.iter().map(|(_, function)| function);
        all.filter(move |function| function.names().iter().any(is_unmovable)).map(|function| function.extent())
    }
}
