//! A kernel's functions, by address and by name.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::symbols::SymbolTable;

/// An index into [`Functions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FunctionId(pub u32);

impl FunctionId {
    /// A number below [`Functions::count`], for tables with a row per function.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The code from one text symbol to the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Function {
    extent: Range<u64>,
    names: Vec<String>,
    sympos: Option<u32>,
    file: Option<String>,
}

/// The source files of a kernel's or a module's functions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourceFiles(HashMap<(String, Option<u32>), String>);

impl<'a> FromIterator<(&'a Function, String)> for SourceFiles {
    fn from_iter<T: IntoIterator<Item = (&'a Function, String)>>(files: T) -> Self {
        let entries = |(function, file): (&'a Function, String)| {
            function.names.iter().map(move |name| ((name.clone(), function.sympos), file.clone()))
        };
        Self(files.into_iter().flat_map(entries).collect())
    }
}

impl SourceFiles {
    /// The file of each function, in no order.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(String::as_str)
    }
}

impl Function {
    /// The addresses that the function occupies.
    pub fn extent(&self) -> Range<u64> {
        self.extent.clone()
    }

    /// The name that the kernel's own tools show.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// Every name for the function's address, with [`Self::name`] first.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// If other functions have the same name, the position of this one among them, from 1 and in address order.
    pub fn sympos(&self) -> Option<u32> {
        self.sympos
    }

    /// The source file that defines the function, if that has been looked up.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }
}

/// Every function of a kernel, in address order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Functions(Vec<Function>);

impl Functions {
    /// Makes a function of each address in `text` that has a symbol.
    pub(crate) fn new(symbols: &SymbolTable, text: &[Range<u64>]) -> Self {
        let mut functions = Vec::new();
        let mut groups = symbols.0.chunk_by(|symbol, next| symbol.address == next.address).peekable();
        while let Some(group) = groups.next() {
            let start = group[0].address;
            let Some(text) = text.iter().find(|text| text.contains(&start)) else { continue };
            let end = groups.peek().map_or(text.end, |next| next[0].address.min(text.end));
            // The compiler gives such names to the padding before a function.
            let is_padding = |name: &str| name.starts_with("__pfx_") || name.starts_with("__cfi_");
            if !group.iter().any(|symbol| is_padding(&symbol.name)) {
                let names = group.iter().map(|symbol| symbol.name.clone()).collect();
                functions.push(Function { extent: start..end, names, sympos: None, file: None });
            }
        }
        let mut functions = Self(functions);
        functions.number_namesakes();
        functions
    }

    fn number_namesakes(&mut self) {
        let mut counts = HashMap::<&str, u32>::with_capacity(self.0.len());
        let mut positions = Vec::with_capacity(self.0.len());
        for function in &self.0 {
            let count = counts.entry(function.name()).or_default();
            *count += 1;
            positions.push(*count);
        }
        let is_shared: Vec<bool> = self.0.iter().map(|function| counts[function.name()] > 1).collect();
        for ((function, position), is_shared) in self.0.iter_mut().zip(positions).zip(is_shared) {
            function.sympos = is_shared.then_some(position);
        }
    }

    pub(crate) fn set_files(&mut self, files: &SourceFiles) {
        for function in &mut self.0 {
            function.file = files.0.get(&(function.name().into(), function.sympos)).cloned();
        }
    }

    /// The number of functions.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Every function with its id, in address order.
    pub fn iter(&self) -> impl Iterator<Item = (FunctionId, &Function)> + Clone {
        (0..).map(FunctionId).zip(&self.0)
    }

    /// The function that holds `address`.
    pub fn at(&self, address: u64) -> Option<FunctionId> {
        let index = self.0.partition_point(|function| function.extent.start <= address).checked_sub(1)?;
        self.0[index].extent.contains(&address).then_some(FunctionId(index as u32))
    }

    /// Whether a function starts exactly at `address`.
    pub(crate) fn starts_at(&self, address: u64) -> bool {
        self.0.binary_search_by_key(&address, |function| function.extent.start).is_ok()
    }

    /// The first function that has this name.
    pub fn named(&self, name: &str) -> Option<FunctionId> {
        self.iter()
            .find(|(_, function)| function.names.iter().any(|known| crate::linux::is_symbol_of(known, name)))
            .map(|(id, _)| id)
    }
}

impl std::ops::Index<FunctionId> for Functions {
    type Output = Function;

    fn index(&self, id: FunctionId) -> &Function {
        &self.0[id.index()]
    }
}
