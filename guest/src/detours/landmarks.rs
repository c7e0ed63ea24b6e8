//! The places in a kernel's or a module's text that a detour has to respect, as its tables, its data and its code name them.

use std::ops::Range;

use crate::arch::{Code, Flow};
use crate::{Arch, DataModel, Functions, linux};

const DISTANCE_SIZE: usize = size_of::<i32>();
/// The sizes that an entry of the table of alternatives has had, each with the offset of the length of its instructions.
const ALTERNATIVE_LAYOUTS: [(usize, usize); 3] = [(14, 12), (12, 10), (13, 10)];

/// A table whose entries hold distances from themselves to places in the text.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
}

impl Table<'_> {
    /// Gives each entry with the addresses that its first `N` distances lead to.
    fn entries<const N: usize>(&self, model: DataModel, size: usize) -> impl Iterator<Item = ([u64; N], &[u8])> {
        self.bytes.chunks_exact(size).enumerate().filter_map(move |(index, entry)| {
            let start = self.address.wrapping_add((index * size) as u64);
            Some((model.relative_table(start, entry.get(..N * DISTANCE_SIZE)?).try_into().ok()?, entry))
        })
    }
}

pub struct Landmarks<'a> {
    arch: &'a dyn Arch,
    functions: &'a Functions,
    /// Whether the kernel rewrites the calls and the jumps that lead to an address.
    pub(super) is_patched_target: &'a dyn Fn(u64) -> bool,
    /// The bytes that have to stay where they are.
    fixed: Vec<Range<u64>>,
    /// The places inside functions that something other than their own jumps can lead to.
    targets: Vec<u64>,
    /// The exit sites that are there already.
    exit_sites: Vec<u64>,
}

impl<'a> Landmarks<'a> {
    pub fn new(arch: &'a dyn Arch, functions: &'a Functions, is_patched_target: &'a dyn Fn(u64) -> bool) -> Self {
        Self { arch, functions, is_patched_target, fixed: Vec::new(), targets: Vec::new(), exit_sites: Vec::new() }
    }

    /// Keeps the instructions that overlap `range` in place.
    pub fn fix(&mut self, range: Range<u64>) {
        self.fixed.push(range);
    }

    fn fix_instruction_at(&mut self, address: u64) {
        self.fix(address..address.saturating_add(1));
    }

    pub fn fix_site(&mut self, address: u64) {
        self.fix(address..address.saturating_add(self.arch.site_len()));
    }

    pub fn add_exit_site(&mut self, address: u64) {
        self.exit_sites.push(address);
    }

    /// Takes the section with this name into account, if it is a table of places that the kernel patches or looks up.
    pub fn add_table(&mut self, name: &str, table: Table<'_>) {
        let model = self.arch.data_model();
        match name {
            linux::EXCEPTION_SECTION | linux::JUMP_SECTION => {
                let size = if name == linux::JUMP_SECTION {
                    linux::jump_entry_size(model)
                } else {
                    linux::EXCEPTION_ENTRY_SIZE
                };
                for ([instruction, target], _) in table.entries(model, size) {
                    self.fix_instruction_at(instruction);
                    self.targets.push(target);
                }
            }
            linux::STATIC_CALL_SECTION => {
                for ([site], _) in table.entries(model, 2 * DISTANCE_SIZE) {
                    self.fix_site(site);
                    // A tail call of nothing is a return, and the kernel may make it a jump again.
                    self.add_exit_site(site);
                }
            }
            linux::RETURN_SECTION => {
                table.entries(model, DISTANCE_SIZE).for_each(|([site], _)| self.add_exit_site(site))
            }
            linux::ALTERNATIVE_SECTION => self.add_alternatives(table),
            _ if linux::is_table_of_patched_bytes(name) => {
                table.entries(model, DISTANCE_SIZE).for_each(|([place], _)| self.fix_instruction_at(place));
            }
            _ => {}
        }
    }

    /// With any other size of entry, nearly all the distances would lead out of the text.
    fn add_alternatives(&mut self, table: Table<'_>) {
        let model = self.arch.data_model();
        let count_in_text = |&(size, _): &(usize, usize)| {
            table.entries(model, size).filter(|&([place], _)| self.functions.at(place).is_some()).count()
        };
        let Some((size, len_offset)) = ALTERNATIVE_LAYOUTS.into_iter().max_by_key(count_in_text) else { return };
        for ([place], entry) in table.entries(model, size) {
            self.fix(place..place.saturating_add(entry[len_offset].into()));
        }
    }

    /// Notes the pointers in `data` that lead into a function, as those of a `switch` do.
    pub fn add_data(&mut self, data: &[u8], text: &Range<u64>) {
        for word in self.arch.data_model().words(data).filter(|word| text.contains(word)) {
            self.add_reference(word);
        }
    }

    /// Notes the jumps by which `code` enters a function elsewhere than at its start, and the labels whose addresses it takes.
    /// `owner` is the function that it is the cold part of.
    pub fn add_code(&mut self, code: Code<'_>, owner: Option<&str>) {
        let extent = code.address..code.address + code.bytes.len() as u64;
        for instruction in self.arch.instructions(code) {
            match instruction.flow {
                Flow::Jump(target) | Flow::Branch(target) if extent.contains(&target) => {}
                Flow::Jump(target) | Flow::Branch(target) if owner.is_some() && self.name_at(target) == owner => {
                    self.targets.push(target);
                }
                flow => {
                    flow.target().or(instruction.constant).into_iter().for_each(|target| self.add_reference(target))
                }
            }
        }
    }

    fn name_at(&self, address: u64) -> Option<&'a str> {
        Some(self.functions[self.functions.at(address)?].name())
    }

    fn add_reference(&mut self, address: u64) {
        if self.functions.at(address).is_some_and(|function| self.functions[function].extent().start != address) {
            self.targets.push(address);
        }
    }

    /// This has to come after the last addition, and before a detour is planned.
    pub fn sort(&mut self) {
        self.fixed.sort_unstable_by_key(|range| range.start);
        self.targets.sort_unstable();
        self.exit_sites.sort_unstable();
    }

    pub(super) fn is_exit_site(&self, address: u64) -> bool {
        self.exit_sites.binary_search(&address).is_ok()
    }

    pub(super) fn targets_in(&self, extent: &Range<u64>) -> &[u64] {
        let [first, end] =
            [extent.start, extent.end].map(|bound| self.targets.partition_point(|&target| target < bound));
        &self.targets[first..end]
    }

    pub(super) fn fixed_in(&self, extent: &Range<u64>) -> impl Iterator<Item = &Range<u64>> {
        let [first, end] =
            [extent.start, extent.end].map(|bound| self.fixed.partition_point(|range| range.start < bound));
        self.fixed[first..end].iter()
    }
}
