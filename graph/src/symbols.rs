//! The names that a trace refers to.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An index into a trace's [`Symbols`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SymbolId(pub u32);

/// A function of the guest, or of the host for a host-side branch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symbol {
    /// The name that the guest's own tools show.
    pub name: String,
    /// Other names for the same address, which patterns match too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The module that holds it; `None` for the kernel proper.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// Where it was in the running guest.
    pub address: u64,
    /// Its prototype, if values were recorded and the guest describes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<crate::value::Signature>,
}

impl Symbol {
    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    /// `name`, or `name [module]`.
    pub fn full_name(&self) -> String {
        self.module.as_ref().map_or_else(|| self.name.clone(), |module| format!("{} [{module}]", self.name))
    }
}

/// A code address, relative to a symbol where one covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The function that holds the address.
    pub symbol: Option<SymbolId>,
    /// The distance from the symbol, or the whole address if there is none.
    pub offset: u64,
}

/// Every symbol that a trace uses, in order of first use. Clones are cheap.
#[derive(Clone, Debug, Default)]
pub struct Symbols(Arc<Vec<Symbol>>);

impl Symbols {
    /// Any that are missing before `first` were in a damaged chunk.
    pub(crate) fn extend_from(&mut self, first: usize, symbols: Vec<Symbol>) {
        let all = Arc::make_mut(&mut self.0);
        all.resize_with(first, || Symbol { name: "<lost symbol>".into(), ..Symbol::default() });
        all.extend(symbols);
    }

    /// The symbols, in the order of their ids.
    pub fn iter(&self) -> std::slice::Iter<'_, Symbol> {
        self.0.iter()
    }

    /// The address that `location` stands for.
    pub fn address(&self, location: Location) -> u64 {
        location.symbol.map_or(0, |id| self[id].address).wrapping_add(location.offset)
    }

    /// Shows `location` as `name+0x1f`, or as a bare address.
    pub fn show(&self, location: Location) -> impl fmt::Display {
        fmt::from_fn(move |f| match location.symbol {
            Some(id) => write!(f, "{}+{:#x}", self[id].name, location.offset),
            None => write!(f, "{:#x}", location.offset),
        })
    }
}

impl std::ops::Index<SymbolId> for Symbols {
    type Output = Symbol;

    fn index(&self, id: SymbolId) -> &Symbol {
        &self.0[id.0 as usize]
    }
}
