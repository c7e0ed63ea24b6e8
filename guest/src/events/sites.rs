//! Finds the places in a kernel's or a module's text at which tracepoints fire, and the branches that lead there.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use guestgraph_fetch::Operand;
use serde::{Deserialize, Serialize};

use super::{InnerSite, Layout, Tracepoint};
use crate::arch::Code;
use crate::{Arch, Memory, MemoryReader, linux};

const MAX_JUMP_TABLE_SIZE: u64 = 16 << 20;
/// The low bits of a jump table entry's key are flags. The first says that the site is a jump while the key is off.
const JUMPS_WHEN_OFF: u64 = 1;
const KEY_FLAGS: u64 = 3;

/// A place at which a tracepoint fires.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracepointSite {
    /// The instruction that loads the tracepoint's callbacks.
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
}

/// The addresses by which code refers to tracepoints.
pub struct Targets {
    /// The address of each tracepoint, by that of its pointer to its callbacks.
    pub by_callbacks: HashMap<u64, u64>,
    /// For each key, the address of a positive number.
    pub keys: HashMap<u64, u64>,
    /// Whether code reads the keys, and is not patched by them.
    pub are_keys_read: bool,
    /// This holds every address in the two maps.
    pub span: Range<u64>,
    /// The addresses that KASLR will move. There are none in the code of a module that has been loaded.
    pub linked: Range<u64>,
    iterators: HashSet<u64>,
}

impl Targets {
    pub fn new<'a>(layout: &Layout, tracepoints: impl Iterator<Item = &'a Tracepoint>, linked: Range<u64>) -> Self {
        let (mut by_callbacks, mut keys, mut iterators) = (HashMap::new(), HashMap::new(), HashSet::new());
        for tracepoint in tracepoints.filter(|tracepoint| tracepoint.can_be_probed()) {
            by_callbacks.insert(tracepoint.address.wrapping_add(layout.callbacks), tracepoint.address);
            keys.extend(tracepoint.keys.iter().map(|&key| (key, tracepoint.name_address)));
            iterators.insert(tracepoint.iterator);
        }
        let are_keys_read = !layout.has_jump_labels;
        let addresses = || by_callbacks.keys().chain(keys.keys().filter(|_| are_keys_read)).copied();
        let span = addresses().min().unwrap_or(0)..addresses().max().map_or(0, |last| last.saturating_add(1));
        Self { by_callbacks, keys, are_keys_read, span, linked, iterators }
    }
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
    for function in functions.filter(|function| !targets.iterators.contains(&function.address)) {
        arch.find_tracepoints(function, targets, &mut probes);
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
            probes.switches.push(Switch { address, key: key & !KEY_FLAGS, replacement });
        }
    }
    probes.switches.sort_by_key(|switch| switch.address);
    probes.switches.dedup_by(|next, previous| next.address - previous.address < previous.replacement.len() as u64);
    probes
}
