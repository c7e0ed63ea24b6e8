//! A kernel's symbols, from wherever they were found.

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub struct Symbol {
    pub address: u64,
    pub name: String,
}

/// Sorted by address. Of several names for one address, the first is the one that the kernel itself shows.
pub struct SymbolTable(pub Vec<Symbol>);

impl SymbolTable {
    pub fn address(&self, name: &str) -> Option<u64> {
        self.0.iter().find(|symbol| symbol.name == name).map(|symbol| symbol.address)
    }

    pub fn between(&self, start: &str, end: &str) -> Option<Range<u64>> {
        Some(self.address(start)?..self.address(end)?).filter(|range| !range.is_empty())
    }
}
