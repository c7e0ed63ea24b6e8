//! Reads a module from the running kernel's memory, just before its init function is called.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::arch::{Code, Transfer};
use crate::capabilities::enable;
use crate::events::{Probes, Targets, Tracepoint, find_probes};
use crate::symbols::{Symbol, SymbolTable};
use crate::{
    Arch, DataModel, Functions, Kernel, Memory, MemoryReader, Missing, Probing, Site, SpecialCode, TypeError, Types,
    Variables, linux, special_code,
};

// The largest modules that distributions ship are well within these limits.
const MAX_TEXT_SIZE: u64 = 64 << 20;
const MAX_SYMBOLS: u64 = 1 << 19;
const MAX_SITE_TABLE_SIZE: u64 = 4 << 20;
const MAX_BTF_SIZE: u64 = 16 << 20;
const MAX_SYMBOL_NAME_LEN: u64 = 512;
/// The section of an ELF symbol that the module takes from elsewhere.
const UNDEFINED_SECTION: u64 = 0;
/// Linux's `MODULE_NAME_LEN` is this less the size of a word.
const MODULE_NAME_AND_WORD_SIZE: u64 = 64;

/// The offsets of a pointer and of the 32-bit length that goes with it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct ArrayMembers {
    pointer: u64,
    len: u64,
}

/// The values of such a pair of members.
struct Array {
    address: u64,
    len: u64,
}

impl ArrayMembers {
    fn find(types: &dyn Types, structure: &str, pointer: &str, len: &str) -> Result<Self, TypeError> {
        Ok(Self { pointer: types.offset(structure, pointer)?, len: types.offset(structure, len)? })
    }

    /// Finds one kind of text in `struct module`. Since Linux 6.4 it is the element `index` of the array `mem`.
    /// Before, it was in the member `old_member`.
    fn find_text(types: &dyn Types, index: &str, old_member: &str) -> Result<Self, TypeError> {
        let Ok(array) = types.offset("module", "mem") else {
            return Self::find(types, "module", &format!("{old_member}.base"), &format!("{old_member}.text_size"));
        };
        let element = array + types.constant(index)? * types.size("module_memory")?;
        let within = Self::find(types, "module_memory", "base", "size")?;
        Ok(Self { pointer: element + within.pointer, len: element + within.len })
    }

    fn read(self, reader: &MemoryReader<'_, impl Memory>, structure: u64) -> Option<Array> {
        Some(Array {
            address: reader.read_word(structure.wrapping_add(self.pointer))?,
            len: reader.read_u32(structure.wrapping_add(self.len))?.into(),
        })
    }
}

/// Where things are in a `struct module`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleLayout {
    model: DataModel,
    name: u64,
    text: ArrayMembers,
    init_text: ArrayMembers,
    mcount_sites: ArrayMembers,
    /// Only a kernel with `CONFIG_DEBUG_INFO_BTF_MODULES` has these members.
    btf: Option<ArrayMembers>,
    /// The pointer to the types that the BTF goes on from, in a module where those are not the kernel's.
    btf_base: Option<u64>,
    events: Option<ArrayMembers>,
    jump_table: Option<ArrayMembers>,
    /// The pointer to the `struct mod_kallsyms` that holds `symbols` and `strings`.
    kallsyms: u64,
    symbols: ArrayMembers,
    strings: u64,
}

/// A loaded module. Its addresses are those that it runs at.
pub struct Module {
    /// The module's name.
    pub name: String,
    /// The text that stays until the module is unloaded. It may be empty.
    pub text: Range<u64>,
    /// The text that is freed once the module has started. It may be empty.
    pub init_text: Range<u64>,
    /// The functions in both kinds of text.
    pub functions: Functions,
    /// The module's global variables.
    pub variables: Variables,
    /// For each function, what it is if it is not an ordinary one.
    pub special_code: Vec<Option<SpecialCode>>,
    /// The mcount sites, in address order.
    pub sites: Vec<Site>,
    /// The exit sites, in address order.
    pub exits: Vec<ExitSite>,
}

/// A site through which a call leaves a module's function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExitSite {
    /// The site's address.
    pub address: u64,
    /// Whether it is a return. Otherwise it is a jump into text that is never probed.
    pub is_return: bool,
}

impl Module {
    /// Whether `address` is in the module's text or in its init text.
    pub fn contains(&self, address: u64) -> bool {
        self.text.contains(&address) || self.init_text.contains(&address)
    }

    /// Returns the site at `address`, if a probe can go there.
    fn site_at(&self, arch: &dyn Arch, address: u64) -> Option<Site> {
        let site = Site::at(arch, &self.functions, address)?;
        (self.special_code[site.function.index()] != Some(SpecialCode::Dispatcher)).then_some(site)
    }

    /// Keeps those of `exits` that a probe can go on, and that do not overlap.
    fn set_exits(&mut self, arch: &dyn Arch, mut exits: Vec<ExitSite>) {
        let is_entry = |address| self.sites.binary_search_by_key(&address, |site| site.address).is_ok();
        exits.retain(|exit| self.site_at(arch, exit.address).is_some() && !is_entry(exit.address));
        exits.sort_by_key(|exit| (exit.address, !exit.is_return));
        exits.dedup_by(|next, previous| next.address - previous.address < arch.site_len());
        self.exits = exits;
    }
}

impl ModuleLayout {
    pub(crate) fn read(model: DataModel, types: &dyn Types) -> Result<Self, Missing> {
        let find = || {
            Ok(Self {
                model,
                name: types.offset("module", "name")?,
                text: ArrayMembers::find_text(types, "MOD_TEXT", "core_layout")?,
                init_text: ArrayMembers::find_text(types, "MOD_INIT_TEXT", "init_layout")?,
                mcount_sites: ArrayMembers::find(types, "module", "ftrace_callsites", "num_ftrace_callsites")?,
                btf: ArrayMembers::find(types, "module", "btf_data", "btf_data_size").ok(),
                btf_base: types.offset("module", "btf_base_data").ok(),
                events: ArrayMembers::find(types, "module", "trace_events", "num_trace_events").ok(),
                jump_table: ArrayMembers::find(types, "module", "jump_entries", "num_jump_entries").ok(),
                kallsyms: types.offset("module", "kallsyms")?,
                symbols: ArrayMembers::find(types, "mod_kallsyms", "symtab", "num_symtab")?,
                strings: types.offset("mod_kallsyms", "strtab")?,
            })
        };
        let config = "CONFIG_MODULES=y, CONFIG_KALLSYMS=y and CONFIG_DYNAMIC_FTRACE=y";
        find().map_err(|error: TypeError| error.into_missing(enable(config)))
    }

    /// Reads the name of the module whose `struct module` is at `address`.
    pub fn name(&self, memory: &impl Memory, address: u64) -> String {
        let max_len = MODULE_NAME_AND_WORD_SIZE - self.model.word_size as u64;
        MemoryReader::new(memory, self.model).read_string(address.wrapping_add(self.name), max_len)
    }

    /// Reads the tracepoints that the module defines.
    pub fn tracepoints(&self, memory: &impl Memory, address: u64, kernel: &Kernel) -> Vec<Tracepoint> {
        let table = self.table(memory, address, self.events, self.model.word_size);
        kernel.tracepoints().map(|tracepoints| tracepoints.layout.read_table(memory, table)).unwrap_or_default()
    }

    /// Finds the probes in `module` for `tracepoints`, which can be anyone's and are given by the addresses that they run at.
    pub fn tracepoint_probes<'a>(
        &self,
        memory: &impl Memory,
        address: u64,
        module: &Module,
        kernel: &Kernel,
        tracepoints: impl Iterator<Item = &'a Tracepoint>,
    ) -> Probes {
        let Some(own) = kernel.tracepoints() else { return Probes::default() };
        let reader = MemoryReader::new(memory, self.model);
        let extents = module.functions.iter().map(|(_, function)| function.extent());
        let read = |extent: Range<u64>| {
            Some((extent.start, reader.read_block(extent.start, extent.end - extent.start, MAX_TEXT_SIZE)?))
        };
        let functions: Vec<_> = extents.filter(|extent| module.contains(extent.start)).filter_map(read).collect();
        let code = functions.iter().map(|(address, bytes)| Code { bytes, address: *address });
        let jump_table = self.table(memory, address, self.jump_table, linux::jump_entry_size(self.model));
        let mut probes =
            find_probes(kernel.arch(), memory, &Targets::new(&own.layout, tracepoints, 0..0), code, jump_table);
        probes.switches.retain(|switch| module.contains(switch.address));
        probes
    }

    /// The addresses of an array that `struct module` points to, or none if it cannot be read.
    fn table(
        &self,
        memory: &impl Memory,
        address: u64,
        members: Option<ArrayMembers>,
        entry_size: usize,
    ) -> Range<u64> {
        let array = members.and_then(|members| members.read(&MemoryReader::new(memory, self.model), address));
        array.map_or(0..0, |array| array.address..array.address.wrapping_add(array.len * entry_size as u64))
    }

    /// Reads the module's BTF section, which the kernel keeps only until the module is fully loaded.
    pub fn types(&self, memory: &impl Memory, address: u64) -> Option<Vec<u8>> {
        let reader = MemoryReader::new(memory, self.model);
        if self.btf_base.is_some_and(|offset| reader.read_word(address.wrapping_add(offset)) != Some(0)) {
            return None;
        }
        let btf = self.btf?.read(&reader, address)?;
        reader.read_block(btf.address, btf.len, MAX_BTF_SIZE)
    }

    /// Reads the module whose `struct module` is at `address`. `returns` come from [`return_sites`], and KASLR has
    /// moved `kernel` by `slide`. Returns `None` if a part of the module is not mapped, or is too large.
    pub fn module(
        &self,
        memory: &impl Memory,
        address: u64,
        returns: &[u64],
        kernel: &Kernel,
        slide: u64,
    ) -> Option<Module> {
        let arch = kernel.arch();
        let reader = MemoryReader::new(memory, self.model);
        let read_range = |members: ArrayMembers| {
            let text = members.read(&reader, address).filter(|text| text.len <= MAX_TEXT_SIZE)?;
            Some(text.address..text.address.checked_add(text.len)?)
        };
        let text = read_range(self.text)?;
        let init_text = read_range(self.init_text)?;
        let all_text = [text.clone(), init_text.clone()];
        let symbols = SymbolTable::of_module(self.read_symbols(&reader, address)?, arch);
        let mut functions = Functions::new(&symbols, &all_text);
        let name = self.name(memory, address);
        if let Some(files) = kernel.module_source_files().get(&name) {
            functions.set_files(files);
        }
        let mut module = Module {
            name,
            text,
            init_text,
            special_code: special_code::classify(arch, &symbols, &functions),
            functions,
            variables: Variables::new(&symbols, &all_text),
            sites: Vec::new(),
            exits: Vec::new(),
        };

        let table = self.mcount_sites.read(&reader, address)?;
        let table = reader.read_block(table.address, table.len * self.model.word_size as u64, MAX_SITE_TABLE_SIZE)?;
        let listed = self.model.words(&table).map(|entry| arch.listed_site(&module.functions, entry));
        module.sites = listed.filter_map(|site| module.site_at(arch, site)).collect();
        module.sites.sort_by_key(|site| site.address);
        module.sites.dedup_by_key(|site| site.function);
        if kernel.probing() == Probing::Emulated {
            for site in &mut module.sites {
                let address = module.functions[site.function].extent().start;
                let start: [u8; size_of::<u32>()] = reader.read_array(address)?;
                site.move_to(arch.entry_point(Code { bytes: &start, address }), kernel.prologue());
            }
            return Some(module);
        }

        let mut exits: Vec<_> = returns.iter().map(|&address| ExitSite { address, is_return: true }).collect();
        for (_, function) in module.functions.iter() {
            let extent = function.extent();
            let bytes = reader.read_block(extent.start, extent.end - extent.start, MAX_TEXT_SIZE)?;
            arch.for_each_transfer(Code { bytes: &bytes, address: extent.start }, &mut |address, transfer| {
                if matches!(transfer, Transfer::Jump(target) if kernel.is_never_probed(target.wrapping_sub(slide))) {
                    exits.push(ExitSite { address, is_return: false });
                }
            });
        }
        module.set_exits(arch, exits);
        Some(module)
    }

    /// Reads the symbols that the module defines.
    fn read_symbols(&self, reader: &MemoryReader<'_, impl Memory>, module: u64) -> Option<Vec<Symbol>> {
        let kallsyms = reader.read_word(module.wrapping_add(self.kallsyms))?;
        let strings = reader.read_word(kallsyms.wrapping_add(self.strings))?;
        let table = self.symbols.read(reader, kallsyms)?;
        let entry_size = elf_symbol_size(self.model) as u64;
        let entries = reader.read_block(table.address, table.len * entry_size, MAX_SYMBOLS * entry_size)?;

        let mut symbols = Vec::new();
        for entry in entries.chunks_exact(entry_size as usize) {
            // In both ELF classes, a symbol starts with the offset of its name, and its second word is its value.
            let name_offset = self.model.byte_order.read_u32(entry, 0)?;
            let address = self.model.read_word(entry, self.model.word_size)?;
            let section_field = if self.model.word_size == size_of::<u64>() { 6 } else { 14 };
            if address == 0 || self.model.byte_order.read(entry, section_field, size_of::<u16>())? == UNDEFINED_SECTION
            {
                continue;
            }
            let name = reader.read_string(strings.wrapping_add(name_offset.into()), MAX_SYMBOL_NAME_LEN);
            symbols.push(Symbol { address, name });
        }
        Some(symbols)
    }
}

/// The size of an ELF symbol, which has two words and eight more bytes.
pub(crate) fn elf_symbol_size(model: DataModel) -> usize {
    2 * model.word_size + 8
}

/// Reads the addresses in a module's table of return sites. A table that cannot be read gives none.
pub fn return_sites(memory: &impl Memory, arch: &dyn Arch, table: Range<u64>) -> Vec<u64> {
    let model = arch.data_model();
    let len = table.end.wrapping_sub(table.start);
    let bytes = MemoryReader::new(memory, model).read_block(table.start, len, MAX_SITE_TABLE_SIZE);
    model.relative_table(table.start, &bytes.unwrap_or_default())
}
