//! The names that a trace refers to.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::Architecture;
use crate::lines::{Lines, LinesBody};
use crate::trace::CallSite;
use crate::value::{Column, Schema, SchemaId, Signature, Syscall};

const PAGE_SIZE: u64 = 4096;

/// The function of a call site that was in a damaged chunk, while the trace is being opened.
const LOST: SymbolId = SymbolId(u32::MAX);

/// An index into a trace's [`Symbols`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SymbolId(pub u32);

/// A function of the guest, or of the host for a host-side branch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symbol {
    /// The name that the guest's own tools show.
    pub name: String,
    /// Other names for the same address, which patterns match too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The module that holds the function, or `None` for the core kernel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// If several functions of the kernel or of the module have this name, the position of this one among them. It
    /// counts from 1 in the order of their addresses, as livepatch's `sympos` does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sympos: Option<u32>,
    /// The function's address in the running guest.
    pub address: u64,
    /// The source file that defines the function, if the trace has lines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The function's prototype, if values were recorded and the guest describes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
    /// What each call has besides its raw arguments and result. [`Symbols::values`] puts them together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Column>,
    /// The system call that the function serves, if its arguments were recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub syscall: Option<Syscall>,
}

impl Symbol {
    /// Iterates over the name, and then the aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    /// Returns `name`, or `name [module]` for a function in a module.
    pub fn full_name(&self) -> String {
        self.with_module(&self.name)
    }

    /// Returns [`Self::full_name`], with `#N` after the name if the function has a [`Self::sympos`].
    pub fn numbered_name(&self) -> String {
        match self.sympos {
            Some(sympos) => self.with_module(&format!("{}#{sympos}", self.name)),
            None => self.full_name(),
        }
    }

    /// Returns whether the function's result is that of a system call. Not every kernel's callers of those return it in turn.
    pub(crate) fn is_system_call(&self) -> bool {
        const PREFIXES: [&str; 7] =
            ["sys_", "compat_sys_", "__se_sys_", "__x64_sys_", "__ia32_sys_", "__arm64_sys_", "__powerpc_sys_"];
        self.syscall.is_some() || PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn with_module(&self, name: &str) -> String {
        match &self.module {
            Some(module) => format!("{name} [{module}]"),
            None => name.into(),
        }
    }
}

/// A code address, relative to a symbol where one covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    /// The function that holds the address.
    pub symbol: Option<SymbolId>,
    /// The distance from the symbol, or the whole address if there is none.
    pub offset: u64,
}

/// Every symbol that a trace uses, in order of first use. Clones are cheap.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    list: Arc<Vec<Symbol>>,
    schemas: Arc<Vec<Schema>>,
    call_sites: Arc<Vec<CallSite>>,
    lines: Option<Arc<Lines>>,
    /// For each full name that has a sympos: that number, or `None` if the list has more than one of those functions.
    sole_sympos: Arc<FxHashMap<String, Option<u32>>>,
    /// Whether the numbers count only the functions in this trace, because the recorder gave none.
    has_derived_sympos: bool,
    architecture: Architecture,
}

impl Symbols {
    /// Adds `symbols`, numbered from `first`. Ids that this skips were in a damaged chunk, and get a placeholder.
    pub(crate) fn define_from(&mut self, first: usize, symbols: Vec<Symbol>) {
        let all = Arc::make_mut(&mut self.list);
        all.resize_with(first, || Symbol { name: "<lost symbol>".into(), ..Symbol::default() });
        all.extend(symbols);
        self.find_shared_names(first);
    }

    /// Does the same for the schemas of events.
    pub(crate) fn define_schemas_from(&mut self, first: usize, schemas: Vec<Schema>) {
        let all = Arc::make_mut(&mut self.schemas);
        all.resize_with(first, Schema::lost);
        all.extend(schemas);
    }

    /// Does the same for call sites, and for any symbols that those refer to and that were in a damaged chunk. The placeholders have a
    /// symbol only after [`Self::name_lost_call_sites`].
    pub(crate) fn define_call_sites_from(&mut self, first: usize, sites: Vec<CallSite>) {
        let needed = sites.iter().map(CallSite::symbols_needed).max().unwrap_or(0);
        if needed > self.len() {
            self.define_from(needed, Vec::new());
        }
        let all = Arc::make_mut(&mut self.call_sites);
        all.resize(first, CallSite { function: LOST, caller: Location { symbol: None, offset: 0 } });
        all.extend(sites);
    }

    /// Gives the placeholders among the call sites a symbol, once no more symbols will be defined.
    pub(crate) fn name_lost_call_sites(&mut self) {
        if self.call_sites.iter().any(|site| site.function == LOST) {
            let placeholder = SymbolId(self.len() as u32);
            self.define_from(self.len() + 1, Vec::new());
            let lost = Arc::make_mut(&mut self.call_sites).iter_mut().filter(|site| site.function == LOST);
            lost.for_each(|site| site.function = placeholder);
        }
    }

    pub(crate) fn call_sites(&self) -> &Arc<Vec<CallSite>> {
        &self.call_sites
    }

    /// Returns the schema of each event that the trace holds, indexed by [`SchemaId`].
    pub fn schemas(&self) -> &[Schema] {
        &self.schemas
    }

    pub(crate) fn schema(&self, id: SchemaId) -> Option<&Schema> {
        self.schemas.get(id.0 as usize)
    }

    pub(crate) fn add_lines(&mut self, body: LinesBody) {
        Arc::make_mut(self.lines.get_or_insert_default()).add(body);
    }

    pub(crate) fn lines(&self) -> Option<&Lines> {
        self.lines.as_deref()
    }

    fn find_shared_names(&mut self, first: usize) {
        for symbol in self.list[first..].iter().filter(|symbol| symbol.sympos.is_some()) {
            let sole = Arc::make_mut(&mut self.sole_sympos).entry(symbol.full_name()).or_insert(symbol.sympos);
            if *sole != symbol.sympos {
                *sole = None;
            }
        }
    }

    /// Numbers the functions that share a name in a trace of release 0.1.0, which recorded no sympos.
    pub(crate) fn derive_sympos(&mut self) {
        // A module that is loaded twice has its functions at other addresses, but at the same offsets in their pages.
        let place = |symbol: &Symbol| if symbol.module.is_some() { symbol.address % PAGE_SIZE } else { symbol.address };
        let mut places = FxHashMap::<String, Vec<u64>>::default();
        for symbol in self.iter().filter(|symbol| symbol.sympos.is_none()) {
            places.entry(symbol.full_name()).or_default().push(place(symbol));
        }
        places.retain(|_, places| {
            places.sort_unstable();
            places.dedup();
            places.len() > 1
        });
        if places.is_empty() {
            return;
        }
        for symbol in Arc::make_mut(&mut self.list).iter_mut().filter(|symbol| symbol.sympos.is_none()) {
            let index = places.get(&symbol.full_name()).and_then(|places| places.binary_search(&place(symbol)).ok());
            symbol.sympos = index.map(|index| index as u32 + 1);
        }
        self.has_derived_sympos = true;
        self.find_shared_names(0);
    }

    /// Returns the [`Symbol::sympos`] of a function if it means the same in every trace of that kernel.
    pub(crate) fn recorded_sympos(&self, id: SymbolId) -> Option<u32> {
        self[id].sympos.filter(|_| !self.has_derived_sympos)
    }

    /// Returns the function's name without its module, and with `#N` if the trace has another function of that name.
    pub(crate) fn distinct_name(&self, id: SymbolId) -> Cow<'_, str> {
        let symbol = &self[id];
        match symbol.sympos {
            Some(sympos) if self.sole_sympos.get(&symbol.full_name()) == Some(&None) => {
                format!("{}#{sympos}", symbol.name).into()
            }
            _ => symbol.name.as_str().into(),
        }
    }

    /// Returns the name that the views show: [`Symbol::full_name`], or [`Symbol::numbered_name`] if the trace has
    /// another function of that name.
    pub fn label(&self, id: SymbolId) -> String {
        self[id].with_module(&self.distinct_name(id))
    }

    /// Iterates over the ids of the symbols, in order.
    pub fn ids(&self) -> impl Iterator<Item = SymbolId> + use<> {
        (0..self.len() as u32).map(SymbolId)
    }

    pub(crate) fn set_architecture(&mut self, architecture: Architecture) {
        self.architecture = architecture;
    }

    /// Returns the architecture of the guest that the symbols belong to.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    /// Iterates over the symbols in the order of their ids.
    pub fn iter(&self) -> std::slice::Iter<'_, Symbol> {
        self.list.iter()
    }

    /// Returns the address that `location` stands for.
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

    /// Does what [`Self::show`] does, and tells functions of one name apart as [`Self::label`] does.
    pub(crate) fn show_distinct(&self, location: Location) -> String {
        match location.symbol {
            Some(id) => format!("{}+{:#x}", self.distinct_name(id), location.offset),
            None => self.show(location).to_string(),
        }
    }
}

impl std::ops::Index<SymbolId> for Symbols {
    type Output = Symbol;

    fn index(&self, id: SymbolId) -> &Symbol {
        &self.list[id.0 as usize]
    }
}
