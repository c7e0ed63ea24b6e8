//! Reads a kernel's ELF file, of either class and byte order.

use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{File, Object, ObjectKind, ObjectSection, ObjectSymbol, SymbolKind, elf};

use super::{Relocation, Section, Segment, Vmlinux, read_relocation};
use crate::Error;
use crate::arch::Architecture;
use crate::symbols::{Symbol, SymbolTable, is_assembler_symbol};

const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;
/// A `Rela` entry holds an address, a type and an addend.
const WORDS_PER_RELOCATION: usize = 3;

pub fn parse(data: &[u8]) -> Result<Vmlinux<'_>, Error> {
    let file = File::parse(data).map_err(Error::damaged)?;
    let architecture = Architecture::of_elf(&file)?;
    if file.kind() == ObjectKind::Relocatable {
        return Err(Error::NotAKernel("an object file or a module"));
    }
    let ProgramHeaders { segments, has_pvh_entry } = match &file {
        File::Elf32(file) => program_headers(file)?,
        File::Elf64(file) => program_headers(file)?,
        _ => return Err(Error::NotAKernel("in no format that guestgraph knows")),
    };
    let model = architecture.get().data_model();
    if !segments.iter().any(|segment| segment.is_executable && model.is_upper_half(segment.address)) {
        return Err(Error::NotAKernel("a user-space program or library"));
    }
    Ok(Vmlinux { architecture, segments, elf: Some(file), has_pvh_entry })
}

struct ProgramHeaders<'a> {
    segments: Vec<Segment<'a>>,
    has_pvh_entry: bool,
}

fn program_headers<'a, Elf: FileHeader>(file: &ElfFile<'a, Elf>) -> Result<ProgramHeaders<'a>, Error> {
    let endian = file.endian();
    let mut segments = Vec::new();
    for header in file.elf_program_headers().iter().filter(|header| header.p_type(endian) == elf::PT_LOAD) {
        let bytes = header.data(endian, file.data()).map_err(|()| Error::damaged("the file ends inside a segment"))?;
        let address: u64 = header.p_vaddr(endian).into();
        let physical: u64 = header.p_paddr(endian).into();
        let size = u64::max(header.p_memsz(endian).into(), bytes.len() as u64);
        if address.max(physical).checked_add(size).is_none() {
            return Err(Error::damaged("a segment runs past the end of memory"));
        }
        segments.push(Segment {
            address,
            physical: physical..physical + size,
            file_offset: header.p_offset(endian).into() as usize,
            bytes,
            is_executable: header.p_flags(endian).contains(elf::PF_X),
        });
    }
    let note_lists = file.elf_program_headers().iter().filter_map(|header| header.notes(endian, file.data()).ok()?);
    let mut notes = note_lists.flatten().map_while(Result::ok);
    let has_pvh_entry = notes.any(|note| note.name() == b"Xen" && note.n_type(endian).0 == XEN_ELFNOTE_PHYS32_ENTRY);
    Ok(ProgramHeaders { segments, has_pvh_entry })
}

pub fn section<'a>(file: &File<'a>, name: &str) -> Option<Section<'a>> {
    describe(&file.section_by_name(name)?)
}

pub fn loaded_sections<'a>(file: &File<'a>) -> impl Iterator<Item = (&'a str, Section<'a>)> {
    let loaded = file.sections().filter(|section| has_flag(section, elf::SHF_ALLOC));
    loaded.filter_map(|section| Some((section.name().ok()?, describe(&section)?)))
}

fn has_flag(section: &object::Section<'_, '_>, flag: elf::SectionFlags) -> bool {
    matches!(section.flags(), object::SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(flag))
}

fn describe<'a>(section: &object::Section<'a, '_>) -> Option<Section<'a>> {
    Some(Section {
        address: section.address(),
        bytes: section.data().ok()?,
        is_code: has_flag(section, elf::SHF_EXECINSTR),
    })
}

/// The pointers that the linker has left for a relocatable kernel to fill in.
pub fn relocations(vmlinux: &Vmlinux<'_>) -> Vec<Relocation> {
    let Some(relative) = vmlinux.arch().relative_relocation() else { return Vec::new() };
    let Some(table) = vmlinux.section(".rela.dyn") else { return Vec::new() };
    let model = vmlinux.arch().data_model();
    let entries = table.bytes.chunks_exact(WORDS_PER_RELOCATION * model.word_size);
    entries.filter_map(|entry| read_relocation(model, entry, relative)).collect()
}

/// Sorts symbols as Linux's kallsyms does. The fields are compared in order, so the best name for an address is first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RankedSymbol<'a> {
    address: u64,
    is_weak: bool,
    marks_a_section: bool,
    leading_underscores: usize,
    name: &'a str,
}

fn marks_a_section(name: &str) -> bool {
    let has_prefix = ["__start_", "__stop_", "__end_"].iter().any(|prefix| name.starts_with(prefix));
    let has_suffix = ["_start", "_end"].iter().any(|suffix| name.ends_with(suffix));
    name.starts_with("__") && (has_prefix || has_suffix)
}

/// The symbol table, with the names of each address in the order that kallsyms would give them.
pub fn symbols(file: &File<'_>) -> SymbolTable {
    let mut ranked = Vec::new();
    for symbol in file.symbols() {
        if symbol.is_undefined() || matches!(symbol.kind(), SymbolKind::File | SymbolKind::Section) {
            continue;
        }
        let name = symbol.name().unwrap_or_default();
        if name.is_empty() || is_assembler_symbol(name) {
            continue;
        }
        ranked.push(RankedSymbol {
            address: symbol.address(),
            is_weak: symbol.is_weak(),
            marks_a_section: marks_a_section(name),
            leading_underscores: name.len() - name.trim_start_matches('_').len(),
            name,
        });
    }
    ranked.sort_unstable();
    SymbolTable(ranked.into_iter().map(|symbol| Symbol { address: symbol.address, name: symbol.name.into() }).collect())
}
