//! Finds the places in a kernel's or a module's text at which tracepoints fire, and the branches that lead there.

use std::collections::HashMap;
use std::ops::Range;

use guestgraph_fetch::{Input, Operand};
use serde::{Deserialize, Serialize};

use super::{InnerSite, Layout, Tracepoint};
use crate::arch::Code;
use crate::btf::MAX_STACK_WORDS;
use crate::{Arch, Memory, MemoryReader, linux};

const MAX_JUMP_TABLE_SIZE: u64 = 16 << 20;
/// The low bits of a jump table entry's key are flags. The first says that the site is a jump while the key is off.
const JUMPS_WHEN_OFF: u64 = 1;
const KEY_FLAGS: u64 = 3;

/// A place at which a tracepoint fires.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracepointSite {
    /// The instruction that loads or tests the tracepoint's callbacks, or else the entry of its iterator.
    pub site: InnerSite,
    /// The [`Tracepoint::address`].
    pub tracepoint: u64,
    /// How to compute there each word of the callback's arguments, in the order of [`crate::btf::Parameter::words`]. A word
    /// is `None` or is left out if that cannot be told.
    pub words: Vec<Option<Operand>>,
}

/// An instruction that depends on a static key, and what it has to be for the key to seem on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    /// The instruction's address.
    pub address: u64,
    /// The key, which is among the [`Tracepoint::keys`] of one tracepoint or of several.
    pub key: u64,
    /// The instruction that takes its place, which has the same length.
    pub replacement: Vec<u8>,
}

/// All that it takes to see tracepoints fire in some text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probes {
    /// The sites, in address order.
    pub sites: Vec<TracepointSite>,
    /// The switches, in address order.
    pub switches: Vec<Switch>,
    /// The [`Tracepoint::address`] for each site that was found, and that has no place for a probe.
    pub unreached: Vec<u64>,
}

impl Probes {
    /// The bytes of each instruction that one of the probes is on.
    pub(crate) fn instructions(&self) -> impl Iterator<Item = Range<u64>> {
        let switches =
            self.switches.iter().map(|switch| switch.address..switch.address + switch.replacement.len() as u64);
        self.sites.iter().map(|site| site.site.extent()).chain(switches)
    }
}

/// A static branch of a tracepoint that has no static call.
#[derive(Clone, Copy)]
pub struct TracepointBranch {
    /// The [`Tracepoint::address`].
    pub tracepoint: u64,
    /// The function that calls each of its callbacks.
    pub iterator: u64,
    /// Where the code goes on while the tracepoint is on, and while it is off.
    pub when_on: u64,
    pub when_off: u64,
    /// Whether these are the addresses that the code runs at, which KASLR will not move.
    pub is_running: bool,
}

/// The addresses by which code refers to tracepoints.
pub struct Targets {
    /// The address of each tracepoint, by that of its pointer to its callbacks.
    pub by_callbacks: HashMap<u64, u64>,
    /// The same by that of the trampoline of its static call.
    pub by_trampoline: HashMap<u64, u64>,
    /// For each key, the address of a positive number.
    pub keys: HashMap<u64, u64>,
    /// Whether code reads the keys, and is not patched by them.
    pub are_keys_read: bool,
    /// This holds every address in the two maps.
    pub span: Range<u64>,
    /// The addresses that KASLR will move. There are none in the code of a module that has been loaded.
    pub linked: Range<u64>,
    /// The address of each iterator, with that of its tracepoint if every site calls it.
    iterators: HashMap<u64, Option<u64>>,
    /// The addresses of each tracepoint that has no static call and of its iterator, by that of its own key.
    without_static_call: HashMap<u64, (u64, u64)>,
}

impl Targets {
    pub fn new<'a>(layout: &Layout, tracepoints: impl Iterator<Item = &'a Tracepoint>, linked: Range<u64>) -> Self {
        let ([mut by_callbacks, mut by_trampoline, mut keys], mut iterators) =
            ([(); 3].map(|()| HashMap::new()), HashMap::new());
        let mut without_static_call = HashMap::new();
        for tracepoint in tracepoints.filter(|tracepoint| tracepoint.can_be_probed()) {
            if tracepoint.trampoline.is_none() {
                without_static_call.insert(tracepoint.keys[0], (tracepoint.address, tracepoint.iterator));
            }
            by_callbacks.insert(tracepoint.address.wrapping_add(layout.callbacks), tracepoint.address);
            keys.extend(tracepoint.keys.iter().map(|&key| (key, tracepoint.name_address)));
            by_trampoline.extend(tracepoint.trampoline.map(|trampoline| (trampoline, tracepoint.address)));
            iterators.insert(tracepoint.iterator, tracepoint.trampoline.is_none().then_some(tracepoint.address));
        }
        let are_keys_read = !layout.has_jump_labels;
        let addresses = || by_callbacks.keys().chain(keys.keys().filter(|_| are_keys_read)).copied();
        let span = addresses().min().unwrap_or(0)..addresses().max().map_or(0, |last| last.saturating_add(1));
        Self { by_callbacks, by_trampoline, keys, are_keys_read, span, linked, iterators, without_static_call }
    }
}

/// The site at the entry of a tracepoint's `iterator`.
fn iterator_site(arch: &dyn Arch, iterator: Code<'_>, tracepoint: u64) -> TracepointSite {
    // Such a probe counts from the stack pointer, and not from the frame's slot.
    let slot = arch.slot_after_call(0) as i32;
    let on_stack = (0..MAX_STACK_WORDS).map(|index| Input::Stack(slot + arch.stack_argument_offset(index)));
    let words = (0..arch.argument_count() as u8).map(Input::Argument).chain(on_stack).map(|input| Some(input.into()));
    let site = InnerSite { address: arch.entry_point(iterator), len: arch.site_len() as u8 };
    TracepointSite { site, tracepoint, words: words.collect() }
}

/// Finds the probes for `targets` in `functions`, which are in address order. `jump_table` lists their static branches.
pub fn find_probes<'a>(
    arch: &dyn Arch,
    memory: &impl Memory,
    targets: &Targets,
    functions: impl Iterator<Item = Code<'a>>,
    jump_table: Range<u64>,
) -> Probes {
    let mut probes = Probes::default();
    let functions = Vec::from_iter(functions);
    for &function in &functions {
        match targets.iterators.get(&function.address) {
            Some(&tracepoint) => {
                probes.sites.extend(tracepoint.map(|tracepoint| iterator_site(arch, function, tracepoint)))
            }
            None => arch.find_tracepoints(memory, function, targets, &mut probes),
        }
    }

    // An entry has the distances from its own fields to the site, to the site's target and to the key.
    let model = arch.data_model();
    let len = jump_table.end.wrapping_sub(jump_table.start);
    let table = MemoryReader::new(memory, model).read_block(jump_table.start, len, MAX_JUMP_TABLE_SIZE);
    let entry_size = linux::jump_entry_size(model);
    for (index, entry) in table.unwrap_or_default().chunks_exact(entry_size).enumerate() {
        let start = jump_table.start.wrapping_add((index * entry_size) as u64);
        let (distances, key_distance) = entry.split_at(2 * size_of::<i32>());
        let key_field = start.wrapping_add(distances.len() as u64);
        let key = model.truncate(key_field.wrapping_add(model.read_word(key_distance, 0).unwrap_or(0)));
        if targets.keys.contains_key(&(key & !KEY_FLAGS))
            && let [address, target] = model.relative_table(start, distances)[..]
            && let Some(replacement) =
                arch.static_branch(memory, address, (key & JUMPS_WHEN_OFF == 0).then_some(target))
        {
            if let Some(&(tracepoint, iterator)) = targets.without_static_call.get(&(key & !KEY_FLAGS))
                && let Some(&function) = functions[..functions.partition_point(|code| code.address <= address)].last()
            {
                let next = address + replacement.len() as u64;
                let (when_on, when_off) = if key & JUMPS_WHEN_OFF == 0 { (target, next) } else { (next, target) };
                let branch =
                    TracepointBranch { tracepoint, iterator, when_on, when_off, is_running: targets.linked.is_empty() };
                arch.find_inlined_iterator(function, branch, &mut probes);
            }
            probes.switches.push(Switch { address, key: key & !KEY_FLAGS, replacement });
        }
    }
    probes.sites.sort_by_key(|site| site.site.address);
    probes.switches.sort_by_key(|switch| switch.address);
    probes.switches.dedup_by(|next, previous| next.address - previous.address < previous.replacement.len() as u64);
    probes
}
