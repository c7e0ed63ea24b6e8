//! The global variables of a kernel or a module, as far as its symbols describe them.

use std::ops::Range;

use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::symbols::SymbolTable;
use crate::{ByteOrder, DataModel, Memory, MemoryReader};

const ADDRESS_SIZE: usize = size_of::<u64>();
/// A table of flag names is read up to these limits.
const MAX_FLAGS: u64 = 128;
const MAX_FLAG_NAME_LEN: u64 = 64;

/// The symbols that are not code. They are kept as bytes, which are much faster to serialise than strings are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Variables {
    /// Each name, with a NUL on either side.
    #[serde(with = "serde_bytes")]
    names: Vec<u8>,
    /// The address of each, in ascending order.
    #[serde(with = "serde_bytes")]
    addresses: Vec<u8>,
}

impl Variables {
    /// Takes the symbols that are in none of `text`.
    pub(crate) fn new(symbols: &SymbolTable, text: &[Range<u64>]) -> Self {
        let mut variables = Self { names: vec![0], addresses: Vec::new() };
        for symbol in symbols.0.iter().filter(|symbol| !text.iter().any(|text| text.contains(&symbol.address))) {
            variables.names.extend(symbol.name.bytes().filter(|&byte| byte != 0).chain([0]));
            variables.addresses.extend(symbol.address.to_le_bytes());
        }
        variables
    }

    fn address(&self, index: usize) -> Option<u64> {
        ByteOrder::Little.read(&self.addresses, index * ADDRESS_SIZE, ADDRESS_SIZE)
    }

    /// For each variable that has this name, the addresses from it to the next symbol.
    pub fn find(&self, name: &str) -> Vec<Range<u64>> {
        let locate = |position: usize| {
            let index = memchr::memchr_iter(0, &self.names[..position]).count();
            let start = self.address(index)?;
            let end = (index..).map_while(|index| self.address(index)).find(|&address| address > start);
            Some(start..end.unwrap_or(u64::MAX))
        };
        memmem::find_iter(&self.names, &format!("\0{name}\0")).filter_map(locate).collect()
    }

    /// Every name.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).filter_map(|name| str::from_utf8(name).ok())
    }
}

/// The bits and the name of each flag of one kind. A name for several bits comes before the names of those bits.
pub type FlagNames = Vec<(u64, String)>;

/// Reads the array of `struct trace_print_flags` at `address`, with which the kernel itself prints flags.
pub(crate) fn read_flag_names(memory: &impl Memory, model: DataModel, address: u64) -> FlagNames {
    let reader = MemoryReader::new(memory, model);
    let word_size = model.word_size as u64;
    let read_entry = |index: u64| {
        let entry = address.wrapping_add(index * 2 * word_size);
        let name = reader.read_word(entry.wrapping_add(word_size)).filter(|&name| name != 0)?;
        Some((reader.read_word(entry)?, reader.read_string(name, MAX_FLAG_NAME_LEN)))
    };
    (0..MAX_FLAGS).map_while(read_entry).filter(|&(bits, _)| bits != 0).collect()
}
