//! A module's ELF sections, as the kernel's loader hands them to `module_finalize`. By then each has its final address.
//!
//! The format of those headers never changes, so a module can be read without any of the kernel's types.

use std::ops::Range;

use object::elf::{SHF_ALLOC, SHF_EXECINSTR, SHT_SYMTAB};

use crate::symbols::Symbol;
use crate::{DataModel, Memory, MemoryReader};

// The largest modules that distributions ship are well within these limits.
pub const MAX_SECTION_SIZE: u64 = 64 << 20;
const MAX_SECTIONS: u64 = 1 << 16;
const MAX_SYMBOLS: u64 = 1 << 19;
const MAX_BTF_SIZE: u64 = 16 << 20;
const MAX_INFO_SIZE: u64 = 1 << 20;
const MAX_NAME_LEN: u64 = 512;
/// Linux's `MODULE_NAME_LEN` is no more than this.
const MAX_MODULE_NAME_LEN: usize = 64;
/// The section of an ELF symbol that the module takes from elsewhere.
const UNDEFINED_SECTION: u64 = 0;
/// The loader keeps the kind of memory that a section is in, in this many top bits of its `sh_entsize`.
const MEMORY_KIND_BITS: u32 = 4;
const INT_SIZE: usize = size_of::<u32>();

/// The size of an ELF symbol, which has two words and eight more bytes.
pub fn elf_symbol_size(model: DataModel) -> usize {
    2 * model.word_size + 2 * INT_SIZE
}

/// The size of a section header, which has six words and four 32-bit fields.
pub fn section_header_size(model: DataModel) -> usize {
    6 * model.word_size + 4 * INT_SIZE
}

/// The offset of `e_shnum` in the file's header. `e_shstrndx` follows it.
pub fn section_count_offset(model: DataModel) -> u64 {
    3 * model.word_size as u64 + 36
}

#[derive(Clone)]
pub struct Section {
    pub name: String,
    pub extent: Range<u64>,
    /// Whether it is in the module's own memory, and not in the loader's copy of the file.
    pub is_loaded: bool,
    pub is_code: bool,
    /// For code, whether it is freed once the module has started.
    pub is_init: bool,
    is_symbol_table: bool,
    link: usize,
}

/// What is known of a module that is being loaded.
#[derive(Clone)]
pub struct Sections {
    pub(super) model: DataModel,
    pub(super) all: Vec<Section>,
    /// The module's name.
    pub name: String,
}

impl Sections {
    /// Reads the section headers at `headers`, of the file whose header is at `file`.
    pub fn read(memory: &impl Memory, model: DataModel, file: u64, headers: u64) -> Option<Self> {
        let reader = MemoryReader::new(memory, model);
        let count_field = file.wrapping_add(section_count_offset(model));
        let (count, names) = (reader.read_u16(count_field)?, reader.read_u16(count_field.wrapping_add(2))?);
        let size = section_header_size(model);
        let table = reader.read_block(headers, u64::from(count) * size as u64, MAX_SECTIONS * size as u64)?;

        // A header has its name and its type, then four words, then its link and its info, and then two more words.
        let word = |header: &[u8], index: usize| model.read_word(header, 2 * INT_SIZE + index * model.word_size);
        let names = word(table.chunks_exact(size).nth(names.into())?, 1)?;
        let read_section = |header: &[u8]| {
            let int = |offset| model.byte_order.read_u32(header, offset);
            let (flags, address) = (word(header, 0)?, word(header, 1)?);
            Some(Section {
                name: reader.read_string(names.wrapping_add(int(0)?.into()), MAX_NAME_LEN),
                extent: address..address.checked_add(word(header, 3)?)?,
                is_loaded: flags & SHF_ALLOC.0 != 0,
                is_code: flags & SHF_EXECINSTR.0 != 0,
                is_init: model.read_word(header, size - model.word_size)? >> (model.word_bits() - MEMORY_KIND_BITS)
                    != 0,
                is_symbol_table: int(INT_SIZE)? == SHT_SYMTAB.0,
                link: int(2 * INT_SIZE + 4 * model.word_size)? as usize,
            })
        };
        let all = table.chunks_exact(size).map(read_section).collect::<Option<_>>()?;
        let mut sections = Self { model, all, name: String::new() };
        let info = sections.contents(memory, ".modinfo", MAX_INFO_SIZE)?;
        let name = info.split(|&byte| byte == 0).find_map(|line| line.strip_prefix(b"name="))?;
        sections.name = String::from_utf8_lossy(&name[..name.len().min(MAX_MODULE_NAME_LEN)]).into();
        Some(sections)
    }

    /// The addresses of the section with this name, which are none if the module has no such section.
    pub(super) fn extent(&self, name: &str) -> Range<u64> {
        self.all.iter().find(|section| section.name == name).map_or(0..0, |section| section.extent.clone())
    }

    pub(super) fn contents(&self, memory: &impl Memory, name: &str, max_size: u64) -> Option<Vec<u8>> {
        let extent = self.extent(name);
        MemoryReader::new(memory, self.model).read_block(extent.start, extent.end - extent.start, max_size)
    }

    /// Reads the module's BTF, if it has some that goes on from the kernel's. The loader frees that before the module starts.
    pub fn btf(&self, memory: &impl Memory) -> Option<Vec<u8>> {
        self.contents(memory, ".BTF", MAX_BTF_SIZE).filter(|btf| !btf.is_empty() && self.extent(".BTF.base").is_empty())
    }

    pub(super) fn code(&self) -> impl Iterator<Item = &Section> {
        self.all.iter().filter(|section| section.is_loaded && section.is_code && !section.extent.is_empty())
    }

    /// The addresses from the first to the last byte of one kind of text.
    pub(super) fn text(&self, is_init: bool) -> Range<u64> {
        let extents = self.code().filter(|section| section.is_init == is_init).map(|section| section.extent.clone());
        extents.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end)).unwrap_or_default()
    }

    /// Reads the symbols that the module defines.
    pub(super) fn symbols(&self, memory: &impl Memory) -> Option<Vec<Symbol>> {
        let (model, reader) = (self.model, MemoryReader::new(memory, self.model));
        let table = self.all.iter().find(|section| section.is_symbol_table)?;
        let strings = self.all.get(table.link)?.extent.start;
        let (entry_size, len) = (elf_symbol_size(model), table.extent.end - table.extent.start);
        let entries = reader.read_block(table.extent.start, len, MAX_SYMBOLS * entry_size as u64)?;

        let mut symbols = Vec::new();
        for entry in entries.chunks_exact(entry_size) {
            // In both ELF classes, a symbol starts with the offset of its name, and its second word is its value.
            let name_offset = model.byte_order.read_u32(entry, 0)?;
            let address = model.read_word(entry, model.word_size)?;
            let section_field = if model.word_size == size_of::<u64>() { 6 } else { 14 };
            if address != 0 && model.byte_order.read(entry, section_field, size_of::<u16>())? != UNDEFINED_SECTION {
                let name = reader.read_string(strings.wrapping_add(name_offset.into()), MAX_NAME_LEN);
                symbols.push(Symbol { address, name });
            }
        }
        Some(symbols)
    }
}
