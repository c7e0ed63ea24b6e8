//! The names that a trace refers to.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An index into a trace's [`Symbols`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SymbolId(pub u32);

/// A function of the guest, or of the host for a host-side branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
}

/// A code address, relative to a symbol where one covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The function that holds the address.
    pub symbol: Option<SymbolId>,
    /// The distance from the symbol, or the whole address if there is none.
    pub offset: u64,
}

/// Every symbol that a trace uses, in order of first use.
#[derive(Debug, Default)]
pub struct Symbols(pub(crate) Vec<Symbol>);

impl Symbols {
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
