//! Reads a module's file before any guest has loaded it, by laying its sections out as a loader would.

use std::ops::Range;

use object::{
    File, Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionIndex, SectionKind,
};

use crate::events::Tracepoint;
use crate::symbols::{Symbol, SymbolTable};
use crate::{Architecture, Functions, Kernel, Memory, Variables};

/// The address of the first section. Nothing that is undefined, and so at address 0, seems to be in the module.
const BASE: u64 = 0x1000_0000;
const SECTION_ALIGNMENT: u64 = 4096;
/// Each undefined symbol gets an address of its own from here on.
const UNDEFINED_BASE: u64 = 0x100_0000;
/// No module has a section as large as this.
const MAX_SECTION_SIZE: u64 = 1 << 30;

/// A module's file, in which each section that gets loaded has been given an address.
pub struct ModuleFile<'a> {
    file: File<'a>,
    architecture: Architecture,
    /// The addresses of each section, by its index. They are empty and at 0 for one that is not loaded.
    extents: Vec<Range<u64>>,
}

/// The loaded sections of a [`ModuleFile`], with their relocations applied.
struct Sections(Vec<(u64, Vec<u8>)>);

impl Memory for Sections {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let (start, bytes) = self.0.iter().rfind(|(start, _)| *start <= address)?;
        into.copy_from_slice(bytes.get((address - start) as usize..)?.get(..into.len())?);
        Some(())
    }
}

impl<'a> ModuleFile<'a> {
    /// Returns `None` unless `bytes` are a relocatable ELF file for one of the known architectures.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let file = File::parse(bytes).ok().filter(|file| file.kind() == ObjectKind::Relocatable)?;
        let mut extents = Vec::new();
        let mut next = BASE;
        for section in file.sections() {
            extents.resize(section.index().0, 0..0);
            let is_loaded = matches!(
                section.kind(),
                SectionKind::Text
                    | SectionKind::Data
                    | SectionKind::ReadOnlyData
                    | SectionKind::ReadOnlyString
                    | SectionKind::UninitializedData
            );
            if is_loaded && section.size() < MAX_SECTION_SIZE {
                extents.push(next..next + section.size());
                next = (next + section.size() + 1).next_multiple_of(SECTION_ALIGNMENT);
            }
        }
        Some(Self { architecture: Architecture::of_elf(&file).ok()?, file, extents })
    }

    /// Gives the sections of this, a module's debug file, the addresses that they have in the `module` itself.
    pub fn placed_like(mut self, module: &ModuleFile<'_>) -> Self {
        self.extents.clear();
        for section in self.file.sections() {
            let twin = section.name().ok().and_then(|name| module.file.section_by_name(name));
            self.extents.resize(section.index().0, 0..0);
            self.extents.push(twin.map_or(0..0, |twin| module.extent(twin.index())));
        }
        self
    }

    /// The ELF file.
    pub fn elf(&self) -> &File<'a> {
        &self.file
    }

    /// The addresses that a section has been given.
    pub fn extent(&self, section: SectionIndex) -> Range<u64> {
        self.extents.get(section.0).cloned().unwrap_or(0..0)
    }

    /// The address that a symbol has been given.
    pub fn address_of(&self, symbol: &object::Symbol<'_, '_>) -> u64 {
        match symbol.section_index() {
            Some(section) => self.extent(section).start.wrapping_add(symbol.address()),
            None => UNDEFINED_BASE + symbol.index().0 as u64,
        }
    }

    /// The contents of a section, unpacked and with its relocations applied.
    pub fn contents(&self, section: &object::Section<'_, '_>) -> Option<Vec<u8>> {
        let mut bytes = section.uncompressed_data().ok()?.into_owned();
        let start = self.extent(section.index()).start;
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
            let target =
                self.address_of(&self.file.symbol_by_index(symbol).ok()?).wrapping_add_signed(relocation.addend());
            let value = match relocation.kind() {
                RelocationKind::Absolute => target,
                RelocationKind::Relative | RelocationKind::PltRelative => {
                    target.wrapping_sub(start.wrapping_add(offset))
                }
                _ => continue,
            };
            let size = usize::from(relocation.size() / 8).min(size_of::<u64>());
            let field = bytes.get_mut(usize::try_from(offset).ok()?..)?.get_mut(..size)?;
            let byte_order =
                if self.file.is_little_endian() { crate::ByteOrder::Little } else { crate::ByteOrder::Big };
            byte_order.write(value, field);
        }
        Some(bytes)
    }

    /// The module's BTF section, if it has one that goes on from the kernel's own.
    pub fn btf(&self) -> Option<&'a [u8]> {
        let has_own_base = self.file.section_by_name(".BTF.base").is_some();
        self.file.section_by_name(".BTF").filter(|_| !has_own_base)?.data().ok()
    }

    /// The tracepoints that the module defines, if it is a module of `kernel`.
    pub fn tracepoints(&self, kernel: &Kernel) -> Vec<Tracepoint> {
        let (Some(tracepoints), Some(table)) =
            (kernel.tracepoints(), self.file.section_by_name(crate::linux::EVENT_SECTION))
        else {
            return Vec::new();
        };
        let data = self.file.sections().filter(|section| section.kind() != SectionKind::Text);
        let loaded = data.filter(|section| !self.extent(section.index()).is_empty());
        let sections =
            loaded.filter_map(|section| Some((self.extent(section.index()).start, self.contents(&section)?)));
        tracepoints.layout.read_table(&Sections(sections.collect()), self.extent(table.index()))
    }

    /// The module's functions and variables.
    pub fn symbols(&self) -> (Functions, Variables) {
        let mut symbols = Vec::new();
        for symbol in self.file.symbols().filter(ObjectSymbol::is_definition) {
            let (address, name) = (self.address_of(&symbol), symbol.name().unwrap_or_default());
            if address >= BASE {
                symbols.push(Symbol { address, name: name.into() });
            }
        }
        let symbols = SymbolTable::of_module(symbols, self.architecture.get());
        let text = self.file.sections().filter(|section| section.kind() == SectionKind::Text);
        let text: Vec<_> = text.map(|section| self.extent(section.index())).collect();
        (Functions::new(&symbols, &text), Variables::new(&symbols, &text))
    }
}
