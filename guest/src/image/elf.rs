//! A kernel as an ELF file: its segments, sections and symbol table.

use std::ops::Range;

use memchr::memmem;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Architecture, LittleEndian as LE, Object, ObjectKind, ObjectSection, ObjectSymbol, SymbolKind, elf};

use crate::Error;
use crate::linux::Banner;
use crate::symbols::{Symbol, SymbolTable};

/// Kernels are linked in the upper half of the address space, and programs in the lower.
const UPPER_HALF: u64 = 1 << 63;
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

pub struct Segment<'a> {
    pub address: u64,
    pub physical: Range<u64>,
    pub bytes: &'a [u8],
    pub executable: bool,
}

pub struct Vmlinux<'a> {
    file: ElfFile64<'a, LE>,
    pub segments: Vec<Segment<'a>>,
}

impl<'a> Vmlinux<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self, Error> {
        match object::File::parse(data).map_err(Error::damaged)?.architecture() {
            Architecture::X86_64 => {}
            Architecture::I386 | Architecture::X86_64_X32 => return Err(Error::Architecture("32-bit x86".into())),
            Architecture::Aarch64 => return Err(Error::Architecture("arm64".into())),
            other => return Err(Error::Architecture(format!("{other:?}").to_lowercase())),
        }
        let file = ElfFile64::<LE>::parse(data).map_err(Error::damaged)?;
        if file.kind() == ObjectKind::Relocatable {
            return Err(Error::NotAKernel("an object file or a module"));
        }
        let mut segments = Vec::new();
        for header in file.elf_program_headers().iter().filter(|header| header.p_type(LE) == elf::PT_LOAD) {
            let bytes = header.data(LE, data).map_err(|()| Error::damaged("the file ends inside a segment"))?;
            let (address, physical) = (header.p_vaddr(LE), header.p_paddr(LE));
            let size = header.p_memsz(LE).max(bytes.len() as u64);
            if address.max(physical).checked_add(size).is_none() {
                return Err(Error::damaged("a segment runs past the end of memory"));
            }
            let executable = header.p_flags(LE).contains(elf::PF_X);
            segments.push(Segment { address, physical: physical..physical + size, bytes, executable });
        }
        if !segments.iter().any(|segment| segment.executable && segment.address >= UPPER_HALF) {
            return Err(Error::NotAKernel("a user-space program or library"));
        }
        Ok(Self { file, segments })
    }

    fn segment_at(&self, address: u64) -> Option<(&Segment<'a>, u64)> {
        self.segments.iter().find_map(|segment| {
            let offset = address.checked_sub(segment.address)?;
            (offset < segment.bytes.len() as u64).then_some((segment, offset))
        })
    }

    /// The bytes from `address` to the end of its segment; empty if the file has none there.
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        self.segment_at(address).map_or(&[], |(segment, offset)| &segment.bytes[offset as usize..])
    }

    /// The bytes in `range`, as far as the file has them.
    pub fn bytes(&self, range: Range<u64>) -> &'a [u8] {
        let bytes = self.bytes_from(range.start);
        &bytes[..bytes.len().min(range.end.saturating_sub(range.start) as usize)]
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.segment_at(address).is_some_and(|(segment, _)| segment.executable)
    }

    /// Where a boot loader puts the byte that is linked at `address`.
    pub fn physical(&self, address: u64) -> Option<u64> {
        self.segment_at(address).map(|(segment, offset)| segment.physical.start + offset)
    }

    pub fn physical_end(&self) -> u64 {
        self.segments.iter().map(|segment| segment.physical.end).max().unwrap_or(0)
    }

    /// A section's address and contents.
    pub fn section(&self, name: &str) -> Option<(u64, &'a [u8])> {
        let section = self.file.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    pub fn has_pvh_entry(&self) -> bool {
        let notes =
            self.file.elf_program_headers().iter().filter_map(|header| header.notes(LE, self.file.data()).ok()?);
        notes
            .flatten()
            .map_while(Result::ok)
            .any(|note| note.name() == b"Xen" && note.n_type(LE).0 == XEN_ELFNOTE_PHYS32_ENTRY)
    }

    pub fn banner(&self) -> Option<Banner> {
        self.segments.iter().find_map(|segment| {
            memmem::find_iter(segment.bytes, Banner::PREFIX)
                .find_map(|offset| Banner::parse(segment.address + offset as u64, &segment.bytes[offset..]))
        })
    }

    /// The symbol table, with the names of one address in the order that Linux's kallsyms would give them.
    pub fn symbols(&self) -> SymbolTable {
        let mut symbols: Vec<_> = (self.file.symbols())
            .filter(|symbol| !symbol.is_undefined() && !matches!(symbol.kind(), SymbolKind::File | SymbolKind::Section))
            .filter_map(|symbol| Some((symbol.address(), symbol.is_weak(), symbol.name().ok()?)))
            .filter(|(_, _, name)| !name.is_empty() && !name.starts_with(".L"))
            .collect();
        symbols.sort_unstable_by_key(|&(address, weak, name)| {
            let marks_a_section = name.starts_with("__")
                && (["__start_", "__stop_", "__end_"].iter().any(|start| name.starts_with(start))
                    || ["_start", "_end"].iter().any(|end| name.ends_with(end)));
            (address, weak, marks_a_section, name.len() - name.trim_start_matches('_').len(), name)
        });
        SymbolTable(symbols.into_iter().map(|(address, _, name)| Symbol { address, name: name.into() }).collect())
    }
}
