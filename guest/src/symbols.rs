//! A kernel's symbols, whether they come from its ELF symbol table or from kallsyms.

use std::collections::HashSet;
use std::ops::Range;

use crate::Arch;

#[derive(Debug, PartialEq, Eq)]
pub struct Symbol {
    pub address: u64,
    pub name: String,
}

/// The names of the symbols that the linker puts at the two ends of a section.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub start: &'static str,
    pub end: &'static str,
}

/// Symbols in address order. Of several names for one address, the first is the one that the kernel itself shows.
pub struct SymbolTable(pub Vec<Symbol>);

/// Whether the assembler made the symbol for its own use: a local label, or a mark between code and data.
pub fn is_assembler_symbol(name: &str) -> bool {
    name.starts_with(".L") || name.starts_with('$')
}

impl SymbolTable {
    /// Takes a module's symbols, in any order.
    pub fn of_module(mut symbols: Vec<Symbol>, arch: &dyn Arch) -> Self {
        symbols.sort_by_key(|symbol| symbol.address);
        let Self(mut symbols) = Self(symbols).without_descriptors(arch);
        symbols.retain(|Symbol { name, .. }| !name.is_empty() && !name.starts_with('.') && !is_assembler_symbol(name));
        Self(symbols)
    }

    /// Where a function's name is that of its descriptor, gives it to the code instead, whose symbol has a dot before that name.
    pub fn without_descriptors(mut self, arch: &dyn Arch) -> Self {
        if !arch.has_function_descriptors() {
            return self;
        }
        let names: HashSet<&str> = self.0.iter().map(|symbol| symbol.name.as_str()).collect();
        let functions: HashSet<String> =
            names.iter().filter_map(|name| names.get(name.strip_prefix('.')?)).map(|&name| name.into()).collect();
        self.0.retain(|symbol| !functions.contains(&symbol.name));
        for Symbol { name, .. } in &mut self.0 {
            if name.strip_prefix('.').is_some_and(|name| functions.contains(name)) {
                name.remove(0);
            }
        }
        self
    }

    /// Adds those of `recovered` whose names the table lacks.
    pub fn add_missing(&mut self, recovered: Vec<Symbol>) {
        for symbol in recovered {
            if self.address(&symbol.name).is_none() {
                self.0.insert(self.0.partition_point(|known| known.address <= symbol.address), symbol);
            }
        }
    }

    /// The addresses from a symbol to the next.
    pub fn extent(&self, name: &str) -> Option<Range<u64>> {
        let start = self.address(name)?;
        Some(start..self.0.iter().map(|symbol| symbol.address).find(|&address| address > start).unwrap_or(start))
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.0.iter().find(|symbol| crate::linux::is_symbol_of(&symbol.name, name)).map(|symbol| symbol.address)
    }

    /// The addresses between two symbols. Returns `None` if either is missing, or if nothing lies between them.
    pub fn range(&self, bounds: Bounds) -> Option<Range<u64>> {
        let range = self.address(bounds.start)?..self.address(bounds.end)?;
        (!range.is_empty()).then_some(range)
    }
}
