//! Groups symbols by name. A module that was loaded twice has two symbols for each of its functions.

use rustc_hash::FxHashMap;

use crate::{SymbolId, Symbols};

/// A list of distinct names, and the index in it of each symbol's name.
#[derive(Clone, Debug, Default)]
pub struct Names {
    names: Vec<String>,
    index_by_name: FxHashMap<String, usize>,
    index_by_symbol: Vec<usize>,
}

impl Names {
    /// Names each of `symbols` as the views do.
    pub fn labels(symbols: &Symbols) -> Self {
        Self::of(symbols, |id| symbols.label(id))
    }

    /// Names each of `symbols` with `name_of`.
    pub fn of(symbols: &Symbols, name_of: impl Fn(SymbolId) -> String) -> Self {
        let mut names = Self::default();
        names.index_by_symbol = symbols.ids().map(|id| names.intern(name_of(id))).collect();
        names
    }

    /// Returns the index of `name`, which is added if it is new.
    pub fn intern(&mut self, name: String) -> usize {
        *self.index_by_name.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.names.len() - 1
        })
    }

    #[inline(always)]
    pub fn index_of(&self, symbol: SymbolId) -> usize {
        self.index_by_symbol[symbol.0 as usize]
    }

    pub fn all(&self) -> &[String] {
        &self.names
    }
}
