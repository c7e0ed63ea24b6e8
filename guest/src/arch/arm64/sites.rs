//! Finds arm64's mcount sites.
//!
//! The compiler starts each traceable function with two NOPs, after its `bti c` if it has one. The kernel makes the
//! first a move of the link register, and the second is the site. With `CONFIG_DYNAMIC_FTRACE_WITH_CALL_OPS` two more
//! NOPs come before the function. The kernel's table holds the address of the first NOP of all.

use super::{BTI_C, DATA_MODEL, INSTRUCTION_LEN, NOP};
use crate::Prologue;
use crate::sites::{EntrySites, SiteFinder};

pub const NOP_PAIR_LEN: u64 = 2 * INSTRUCTION_LEN;
/// A shorter run of pointers to NOPs could be a table of function pointers.
const MIN_TABLE_ENTRIES: usize = 1024;

pub fn find(finder: &SiteFinder<'_>) -> EntrySites {
    let mut table = finder.mcount_table().unwrap_or_else(|| search_for_table(finder));
    table.retain(|&address| is_nop_pair(finder, address));
    if table.is_empty() {
        // A kernel that is compiled with -pg has calls instead of NOPs.
        return EntrySites { sites: finder.sites_at(finder.calls_to_mcount()), prologue: Prologue::Classic };
    }

    let before_functions = table.iter().filter(|&&address| finder.functions.starts_at(address + NOP_PAIR_LEN)).count();
    let has_call_ops = 2 * before_functions > table.len();
    let site_address = |entry: u64| {
        let mut first_nop = if has_call_ops { entry + NOP_PAIR_LEN } else { entry };
        if instruction_at(finder, first_nop) == Some(BTI_C) {
            first_nop += INSTRUCTION_LEN;
        }
        first_nop + INSTRUCTION_LEN
    };
    // The site of an overridden weak function has lost its symbol, and so counts as one more site of the function
    // before it. It is kept, because ftrace on arm64 lists it in that way too. It never runs.
    EntrySites { sites: finder.sites_at(table.into_iter().map(site_address).collect()), prologue: Prologue::Fentry }
}

fn instruction_at(finder: &SiteFinder<'_>, address: u64) -> Option<u32> {
    DATA_MODEL.byte_order.read_u32(finder.vmlinux.bytes_from(address), 0)
}

fn is_nop_pair(finder: &SiteFinder<'_>, address: u64) -> bool {
    instruction_at(finder, address) == Some(NOP) && instruction_at(finder, address + INSTRUCTION_LEN) == Some(NOP)
}

/// Finds the table where no section or symbol names it, as the longest run of pointers to pairs of NOPs. The linker
/// leaves a zero in place of each entry whose code it has discarded.
///
/// The table is init data, which comes after init text. Tables of function pointers, such as that of system calls, are
/// mostly read-only data, which comes before.
fn search_for_table(finder: &SiteFinder<'_>) -> Vec<u64> {
    let Some(init_text) = &finder.init_text else { return Vec::new() };
    let Some(start) = init_text.end.checked_next_multiple_of(DATA_MODEL.word_size as u64) else { return Vec::new() };
    let words: Vec<u64> = DATA_MODEL.words(finder.vmlinux.bytes_from(start)).collect();
    let runs = words.split(|&word| word != 0 && !is_nop_pair(finder, word));
    let entry_count = |run: &&[u64]| run.iter().filter(|&&word| word != 0).count();
    runs.max_by_key(entry_count).filter(|run| entry_count(run) >= MIN_TABLE_ENTRIES).unwrap_or_default().to_vec()
}
