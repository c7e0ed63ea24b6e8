//! Finds the tables that events need in a kernel whose kallsyms has only functions, from the code that uses each.

use std::ops::Range;

use super::{DATA_MODEL, Encoding, NOP, page_address, transfer};
use crate::arch::{Code, Transfer};
use crate::image::Vmlinux;
use crate::linux;
use crate::symbols::{Symbol, SymbolTable};

/// Whether these bytes, at this address, look like an entry of a table.
type IsEntry<'a> = dyn Fn(u64, &[u8]) -> bool + 'a;

const ADD_IMMEDIATE: Encoding = Encoding { mask: 0xffc0_0000, bits: 0x9100_0000 };
/// Fewer entries than this could look right by chance.
const MIN_ENTRIES: u64 = 16;

/// Returns each address that `function` makes with an `adrp` and an `add`.
fn addresses_in(function: Code<'_>) -> Vec<u64> {
    let (mut pages, mut addresses) = ([None; 32], Vec::new());
    for (address, word) in function.fixed_width_instructions(DATA_MODEL) {
        if let Some(page) = page_address(address, word) {
            pages[word as usize & 31] = Some(page);
        } else if ADD_IMMEDIATE.matches(word) {
            addresses.extend(pages[word as usize >> 5 & 31].map(|page| page + u64::from(word >> 10 & 0xfff)));
            pages[word as usize & 31] = None;
        }
    }
    addresses
}

/// Returns the symbols that `symbols` lacks, as far as they can be found.
pub fn recover(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Vec<Symbol> {
    let used_by = |function| {
        let extent = symbols.extent(function).unwrap_or_default();
        addresses_in(Code { address: extent.start, bytes: vmlinux.bytes(extent) })
    };
    let text = symbols.range(linux::TEXT).unwrap_or_default();
    let points_to_data = |_, entry: &[u8]| {
        DATA_MODEL.read_word(entry, 0).is_some_and(|word| word > text.end && !vmlinux.bytes_from(word).is_empty())
    };
    let is_static_branch = |address, entry: &[u8]| {
        let site = DATA_MODEL.relative_table(address, entry)[0];
        let word = DATA_MODEL.byte_order.read_u32(vmlinux.bytes_from(site), 0);
        word.is_some_and(|word| word == NOP || matches!(transfer(site, word), Some(Transfer::Jump(_))))
    };
    let tables: [(_, _, _, &IsEntry<'_>); 3] = [
        (linux::EVENT_TABLE, ["trace_event_init", "event_trace_enable"], DATA_MODEL.word_size, &points_to_data),
        (linux::SYSCALL_METADATA, ["init_ftrace_syscalls", "find_syscall_meta"], DATA_MODEL.word_size, &points_to_data),
        (
            linux::JUMP_TABLE,
            ["jump_label_init", "jump_label_text_reserved"],
            linux::jump_entry_size(DATA_MODEL),
            &is_static_branch,
        ),
    ];

    let mut found = Vec::new();
    for (bounds, functions, entry_size, is_entry) in tables {
        let is_table = |range: &Range<u64>| {
            let (bytes, len) = (vmlinux.bytes(range.clone()), range.end.saturating_sub(range.start));
            let mut entries = (range.start..).step_by(entry_size).zip(bytes.chunks(entry_size));
            len >= MIN_ENTRIES * entry_size as u64
                && bytes.len() as u64 == len
                && bytes.len() % entry_size == 0
                && entries.all(|(address, entry)| is_entry(address, entry))
        };
        let addresses = functions.map(used_by).concat();
        let ranges = addresses.iter().flat_map(|&start| addresses.iter().map(move |&end| start..end));
        if let Some(table) = ranges.filter(is_table).max_by_key(|range| range.end - range.start) {
            found.extend([(bounds.start, table.start), (bounds.end, table.end)]);
        }
    }
    if let [lock] = used_by("jump_label_lock")[..] {
        found.push((linux::JUMP_LABEL_LOCK, lock));
    }
    found.retain(|(name, _)| symbols.address(name).is_none());
    found.into_iter().map(|(name, address)| Symbol { address, name: name.into() }).collect()
}
