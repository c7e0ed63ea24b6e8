//! Lays out a loaded module in a synthetic kernel's memory.

use std::ops::Range;

use super::FakeMemory;
use super::assembler::{self, EXIT_OFFSET, Exit, FUNCTION_SIZE, RETURN_ADDRESS_OFFSET};
use super::types::*;
use crate::loaded::elf_symbol_size;
use crate::symbols::Symbol;

const MODULE_AREA: u64 = 0xffff_ffff_c000_0000;
/// Each part of a module has this much room.
const PART_SIZE: u64 = 0x1_0000;

/// Each byte of a symbol's section number, which only has to differ from 0.
const ANY_SECTION: u8 = 1;

/// The parts of a module, in the order that they have in memory.
#[derive(Clone, Copy)]
enum Part {
    Text,
    InitText,
    Structure,
    Kallsyms,
    Symbols,
    Strings,
    Sites,
    Returns,
}

const PART_COUNT: u64 = Part::Returns as u64 + 1;

/// A module that [`FakeMemory::load_module`] has laid out. Its addresses are those that it runs at.
pub struct FakeModule {
    /// The address of its `struct module`.
    pub address: u64,
    /// The text that stays until it is unloaded.
    pub text: Range<u64>,
    /// The text that is freed once it has started.
    pub init_text: Range<u64>,
    /// Its table of return sites, whose ends are the arguments of `apply_returns`.
    pub return_table: Range<u64>,
    functions: Vec<Symbol>,
}

impl FakeModule {
    /// The address of the function `name`, which is that of its mcount site too.
    pub fn entry_site(&self, name: &str) -> u64 {
        let function = self.functions.iter().find(|function| function.name == name);
        function.unwrap_or_else(|| panic!("the module has no function {name}")).address
    }

    /// The address of the return site of the function `name`.
    pub fn exit_site(&self, name: &str) -> u64 {
        self.entry_site(name) + EXIT_OFFSET
    }

    /// An address in the function `name` that follows a call instruction.
    pub fn return_address_in(&self, name: &str) -> u64 {
        self.entry_site(name) + RETURN_ADDRESS_OFFSET
    }
}

impl FakeMemory {
    /// Lays out a module whose functions each have an mcount site and a return site. Modules that are given the same
    /// `index` are loaded at the same addresses.
    pub fn load_module(&mut self, index: u16, name: &str, functions: &[&str], init_functions: &[&str]) -> FakeModule {
        let start = self.model.truncate(MODULE_AREA) + u64::from(index) * PART_COUNT * PART_SIZE;
        let part = |part: Part| start + part as u64 * PART_SIZE;
        let address = part(Part::Structure);
        self.write(address, &[0; MODULE_SIZE as usize]);
        self.write(address + MODULE_NAME, name.as_bytes());

        let mut symbols = Vec::new();
        let text = self.write_text(address + MODULE_MEM, part(Part::Text), functions, &mut symbols);
        let init_text =
            self.write_text(address + MODULE_MEM + MEMORY_SIZE, part(Part::InitText), init_functions, &mut symbols);
        let count = symbols.len() as u32;
        self.write_word(address + MODULE_SITES, part(Part::Sites));
        self.write_u32(address + MODULE_SITE_COUNT, count);
        self.write_word(address + MODULE_KALLSYMS, part(Part::Kallsyms));
        self.write_word(part(Part::Kallsyms) + KALLSYMS_SYMBOLS, part(Part::Symbols));
        self.write_u32(part(Part::Kallsyms) + KALLSYMS_COUNT, count);
        self.write_word(part(Part::Kallsyms) + KALLSYMS_STRINGS, part(Part::Strings));

        let word_size = self.model.word_size as u64;
        let mut strings = Vec::new();
        let mut return_table = part(Part::Returns)..part(Part::Returns);
        for (index, symbol) in (0..).zip(&symbols) {
            let entry = part(Part::Symbols) + index * elf_symbol_size(self.model) as u64;
            self.write_u32(entry, strings.len() as u32);
            self.write(
                entry + size_of::<u32>() as u64,
                &vec![ANY_SECTION; elf_symbol_size(self.model) - size_of::<u32>()],
            );
            self.write_word(entry + word_size, symbol.address);
            strings.extend(symbol.name.bytes().chain([0]));
            self.write_word(part(Part::Sites) + index * word_size, symbol.address);
            self.write_u32(return_table.end, (symbol.address + EXIT_OFFSET).wrapping_sub(return_table.end) as u32);
            return_table.end += size_of::<u32>() as u64;
        }
        self.write(part(Part::Strings), &strings);
        FakeModule { address, text, init_text, return_table, functions: symbols }
    }

    /// Writes the functions `names` from `start` on, and describes them in the `struct module_memory` at `descriptor`.
    fn write_text(&mut self, descriptor: u64, start: u64, names: &[&str], symbols: &mut Vec<Symbol>) -> Range<u64> {
        let mut address = start;
        for &name in names {
            // Only the tables make these sites, so it does not matter where they branch to.
            self.write(address, &assembler::assemble(address, Some(address), Exit::Jump(address)));
            symbols.push(Symbol { address, name: name.into() });
            address += FUNCTION_SIZE;
        }
        self.write_word(descriptor + MEMORY_BASE, start);
        self.write_u32(descriptor + MEMORY_LEN, (address - start) as u32);
        start..address
    }
}
