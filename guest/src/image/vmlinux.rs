//! An unpacked kernel, seen by the addresses that it is linked at.

use std::ops::Range;

use memchr::memmem;

use crate::arch::Architecture;
use crate::linux::{Banner, MAX_IMAGE_SIZE};
use crate::symbols::SymbolTable;
use crate::{Arch, Memory, kallsyms};

/// A part of the file that is loaded into memory.
pub struct Segment<'a> {
    pub address: u64,
    /// Where a boot loader puts the segment, with the zeros that follow its bytes.
    pub physical: Range<u64>,
    pub file_offset: usize,
    pub bytes: &'a [u8],
    pub is_executable: bool,
}

#[derive(Clone, Copy)]
pub struct Section<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
    pub is_code: bool,
}

pub struct Vmlinux<'a> {
    pub architecture: Architecture,
    pub segments: Vec<Segment<'a>>,
    /// A raw image has no ELF file, and therefore no sections and no symbol table.
    pub elf: Option<object::File<'a>>,
    pub has_pvh_entry: bool,
}

impl Memory for Vmlinux<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.bytes_from(address).get(..into.len())?);
        Some(())
    }
}

impl<'a> Vmlinux<'a> {
    /// Takes `bytes` as the kernel's memory from `address` on.
    pub fn raw(architecture: Architecture, address: u64, bytes: &'a [u8]) -> Self {
        let segment = Segment { address, physical: 0..bytes.len() as u64, file_offset: 0, bytes, is_executable: true };
        Self { architecture, segments: vec![segment], elf: None, has_pvh_entry: false }
    }

    pub fn arch(&self) -> &'static dyn Arch {
        self.architecture.get()
    }

    fn segment_at(&self, address: u64) -> Option<&Segment<'a>> {
        self.segments.iter().find(|segment| address.wrapping_sub(segment.address) < segment.bytes.len() as u64)
    }

    /// The bytes from `address` to the end of its segment. They are empty if the file has none there.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        self.segment_at(address).map_or(&[], |segment| &segment.bytes[(address - segment.address) as usize..])
    }

    /// The bytes in `range`, as far as the file has them.
    pub fn bytes(&self, range: Range<u64>) -> &'a [u8] {
        let bytes = self.bytes_from(range.start);
        &bytes[..bytes.len().min(range.end.saturating_sub(range.start) as usize)]
    }

    fn is_code(&self, address: u64) -> bool {
        self.segment_at(address).is_some_and(|segment| segment.is_executable)
    }

    /// Where the file holds the byte that is linked at `address`.
    pub fn file_offset(&self, address: u64) -> Option<usize> {
        self.segment_at(address).map(|segment| segment.file_offset + (address - segment.address) as usize)
    }

    /// Where a boot loader puts the byte that is linked at `address`.
    pub fn physical(&self, address: u64) -> Option<u64> {
        self.segment_at(address).map(|segment| segment.physical.start + (address - segment.address))
    }

    /// How much memory the segments need. Only on x86 are their physical addresses where they are loaded.
    pub fn footprint(&self) -> u64 {
        let extents = || self.segments.iter().map(|segment| &segment.physical);
        let start = extents().map(|extent| extent.start).min().filter(|_| self.architecture != Architecture::X86_64);
        extents().map(|extent| extent.end).max().unwrap_or(0) - start.unwrap_or(0)
    }

    pub fn section(&self, name: &str) -> Option<Section<'a>> {
        super::elf::section(self.elf.as_ref()?, name)
    }

    /// The sections that are loaded, with their names.
    pub fn sections(&self) -> impl Iterator<Item = (&'a str, Section<'a>)> {
        self.elf.iter().flat_map(super::elf::loaded_sections)
    }

    pub fn banner(&self) -> Option<Banner> {
        self.segments.iter().find_map(|segment| {
            memmem::find_iter(segment.bytes, Banner::PREFIX).find_map(|offset| {
                Banner::parse(self.architecture, segment.address + offset as u64, &segment.bytes[offset..])
            })
        })
    }

    /// The ELF symbol table if it names any code, and otherwise the kernel's own kallsyms.
    pub fn symbols(&self) -> Option<SymbolTable> {
        let is_code = |address| self.is_code(address);
        let of_elf = self.elf.as_ref().map(super::elf::symbols);
        let model = self.arch().data_model();
        let recover = |segment: &Segment<'_>| kallsyms::recover(segment.bytes, segment.address, model, is_code);
        let table = of_elf
            .filter(|table| table.0.iter().any(|symbol| is_code(symbol.address)))
            .or_else(|| self.segments.iter().find_map(recover))?;
        Some(table.without_descriptors(self.arch()))
    }

    /// The segments as they lie in memory, from the lowest on. Returns `None` if they are further apart than a kernel's are.
    pub fn flattened(&self) -> Option<Vec<u8>> {
        let start = self.segments.iter().map(|segment| segment.address).min()?;
        let mut memory = Vec::new();
        for Segment { address, bytes, .. } in &self.segments {
            let offset = Some(address - start).filter(|&offset| offset < MAX_IMAGE_SIZE)? as usize;
            memory.resize(memory.len().max(offset + bytes.len()), 0);
            memory[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Some(memory)
    }
}
