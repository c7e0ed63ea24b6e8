//! Lays out a loaded module in a synthetic kernel's memory.

use std::ops::Range;

use object::elf::{SHF_ALLOC, SHF_EXECINSTR, SHT_SYMTAB};

use super::FakeMemory;
use super::assembler::{self, EXIT_OFFSET, Exit, FUNCTION_SIZE, RETURN_ADDRESS_OFFSET};
use crate::linux;
use crate::loaded::sections::{elf_symbol_size, section_count_offset, section_header_size};
use crate::symbols::Symbol;

const MODULE_AREA: u64 = 0xffff_ffff_c000_0000;
/// Each part of a module has this much room.
const PART_SIZE: u64 = 0x1_0000;

const INT_SIZE: u64 = size_of::<u32>() as u64;
/// Each byte of a symbol's section number, which only has to differ from 0.
const ANY_SECTION: u8 = 1;

/// The parts of a module, in the order that they have in memory. All but the last three are its sections.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Text,
    InitText,
    Info,
    Symbols,
    Strings,
    Sites,
    Returns,
    SectionNames,
    FileHeader,
    SectionHeaders,
    Structure,
}

const PART_COUNT: u64 = Part::Structure as u64 + 1;

/// A module that [`FakeMemory::load_module`] has laid out. Its addresses are those that it runs at.
pub struct FakeModule {
    /// The address of its `struct module`.
    pub address: u64,
    /// The text that stays until it is unloaded.
    pub text: Range<u64>,
    /// The text that is freed once it has started.
    pub init_text: Range<u64>,
    /// The addresses of its ELF header and of its section headers, which are the first arguments of `module_finalize`.
    pub headers: [u64; 2],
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
        let mut symbols = Vec::new();
        let text = self.write_text(part(Part::Text), functions, &mut symbols);
        let init_text = self.write_text(part(Part::InitText), init_functions, &mut symbols);

        let (word_size, symbol_size) = (self.model.word_size as u64, elf_symbol_size(self.model) as u64);
        let mut strings = Vec::new();
        for (index, symbol) in (0..).zip(&symbols) {
            let entry = part(Part::Symbols) + index * symbol_size;
            self.write(entry, &vec![ANY_SECTION; symbol_size as usize]);
            self.write_u32(entry, strings.len() as u32);
            self.write_word(entry + word_size, symbol.address);
            strings.extend(symbol.name.bytes().chain([0]));

            self.write_word(part(Part::Sites) + index * word_size, symbol.address);
            let entry = part(Part::Returns) + index * INT_SIZE;
            self.write_u32(entry, (symbol.address + EXIT_OFFSET).wrapping_sub(entry) as u32);
        }
        self.write(part(Part::Strings), &strings);
        let info = format!("license=GPL\0name={name}\0");
        self.write(part(Part::Info), info.as_bytes());

        let count = symbols.len() as u64;
        self.write_headers(
            &part,
            &[
                (Part::Text, ".text", text.end - text.start),
                (Part::InitText, ".init.text", init_text.end - init_text.start),
                (Part::Info, ".modinfo", info.len() as u64),
                (Part::Symbols, ".symtab", count * symbol_size),
                (Part::Strings, ".strtab", strings.len() as u64),
                (Part::Sites, linux::MCOUNT_SECTIONS[0], count * word_size),
                (Part::Returns, linux::RETURN_SECTION, count * INT_SIZE),
                (Part::SectionNames, ".shstrtab", 0),
            ],
        );
        let headers = [Part::FileHeader, Part::SectionHeaders].map(part);
        FakeModule { address: part(Part::Structure), text, init_text, headers, functions: symbols }
    }

    /// Describes the `sections`, each of which is given with its name and its size.
    fn write_headers(&mut self, address_of: &dyn Fn(Part) -> u64, sections: &[(Part, &str, u64)]) {
        let (word_size, header_size) = (self.model.word_size as u64, section_header_size(self.model) as u64);
        let mut names = Vec::new();
        for &(part, name, size) in sections {
            let header = address_of(Part::SectionHeaders) + part as u64 * header_size;
            let word = |index: u64| header + 2 * INT_SIZE + index * word_size;
            let is_code = matches!(part, Part::Text | Part::InitText);
            self.write(header, &vec![0; header_size as usize]);
            self.write_u32(header, names.len() as u32);
            self.write_u32(header + INT_SIZE, if part == Part::Symbols { SHT_SYMTAB.0 } else { 0 });
            self.write_word(word(0), SHF_ALLOC.0 | if is_code { SHF_EXECINSTR.0 } else { 0 });
            self.write_word(word(1), address_of(part));
            self.write_word(word(3), size);
            self.write_u32(word(4), Part::Strings as u32);
            self.write_word(
                header + header_size - word_size,
                u64::from(part == Part::InitText) << (self.model.word_bits() - 1),
            );
            names.extend(name.bytes().chain([0]));
        }
        self.write(address_of(Part::SectionNames), &names);

        let mut fields = [[0; size_of::<u16>()]; 2];
        self.model.byte_order.write(sections.len() as u64, &mut fields[0]);
        self.model.byte_order.write(Part::SectionNames as u64, &mut fields[1]);
        self.write(address_of(Part::FileHeader) + section_count_offset(self.model), fields.as_flattened());
    }

    /// Writes the functions `names` from `start` on.
    fn write_text(&mut self, start: u64, names: &[&str], symbols: &mut Vec<Symbol>) -> Range<u64> {
        let mut address = start;
        for &name in names {
            // Only the tables make these sites, so it does not matter where they branch to.
            self.write(address, &assembler::assemble(address, Some(address), Exit::Jump(address)));
            symbols.push(Symbol { address, name: name.into() });
            address += FUNCTION_SIZE;
        }
        start..address
    }
}
