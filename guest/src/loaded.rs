//! A module as the running kernel holds it, just before its init is called.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::arch::{self, Flow, SITE_LEN};
use crate::btf::Btf;
use crate::memory::{Memory, Read};
use crate::symbols::{Symbol, SymbolTable};
use crate::{Functions, Kernel, Plumbing, Site, plumbing};

// The largest modules that distributions ship are well within these.
const MOST_TEXT: u64 = 64 << 20;
const MOST_SYMBOLS: u64 = 1 << 19;
const MOST_TYPES: u64 = 16 << 20;
const LONGEST_NAME: u64 = 512;
const MODULE_NAME: u64 = 56;
/// An `Elf64_Sym`.
const SYMBOL: u64 = 24;
/// By bit.
const TAINTS: &str = "PFSRMBUDAWCIOELKXTN";

/// Where things are in a `struct module`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleLayout {
    name: u64,
    taints: u64,
    /// The base and the size of its text, and of its init text.
    text: [(u64, u64); 2],
    /// Each is a pointer and a count.
    sites: (u64, u64),
    types: Option<(u64, u64)>,
    /// This points at the two after it.
    kallsyms: u64,
    symbols: (u64, u64),
    strings: u64,
}

/// A loaded module. Its addresses are those that it runs at.
pub struct Module {
    /// Its name.
    pub name: String,
    /// Its text, and the init text that is freed once it has started. Either may be empty.
    pub text: [Range<u64>; 2],
    /// Its functions.
    pub functions: Functions,
    /// What each is, if not a real function.
    pub plumbing: Vec<Option<Plumbing>>,
    /// Its mcount sites.
    pub sites: Vec<Site>,
    /// Its exit sites, and whether each is a return, and not a jump into text that is never probed.
    pub exits: Vec<(u64, bool)>,
}

impl ModuleLayout {
    pub(crate) fn read(btf: &Btf) -> Option<Self> {
        let (field, table) = (|path| btf.offset("module", path), |path| btf.offset("mod_kallsyms", path));
        let part = |constant, layout: &str| {
            let since_6_4 = || {
                let start = field("mem")? + btf.constant(constant)? * btf.size("module_memory")?;
                Some((start + btf.offset("module_memory", "base")?, start + btf.offset("module_memory", "size")?))
            };
            let within = |name: &str| btf.offset("module", &format!("{layout}.{name}"));
            since_6_4().or_else(|| within("base").zip(within("text_size")))
        };
        Some(Self {
            name: field("name")?,
            taints: field("taints")?,
            text: [part("MOD_TEXT", "core_layout")?, part("MOD_INIT_TEXT", "init_layout")?],
            sites: (field("ftrace_callsites")?, field("num_ftrace_callsites")?),
            types: field("btf_data").zip(field("btf_data_size")),
            kallsyms: field("kallsyms")?,
            symbols: (table("symtab")?, table("num_symtab")?),
            strings: table("strtab")?,
        })
    }

    /// The name of the module at `module`.
    pub fn name(&self, memory: &impl Memory, module: u64) -> String {
        memory.string(module.wrapping_add(self.name), MODULE_NAME)
    }

    /// Its taints, as letters.
    pub fn taints(&self, memory: &impl Memory, module: u64) -> String {
        let bits = memory.word(module, self.taints).unwrap_or(0);
        TAINTS.char_indices().filter(|(bit, _)| bits >> bit & 1 != 0).map(|(_, letter)| letter).collect()
    }

    /// Its BTF, which is there only until it is ready.
    pub fn types(&self, memory: &impl Memory, module: u64) -> Option<Vec<u8>> {
        let (pointer, size) = self.types?;
        memory.block(memory.word(module, pointer)?, memory.half(module, size)?, MOST_TYPES)
    }

    fn symbols(&self, memory: &impl Memory, module: u64, text: &[Range<u64>]) -> Option<SymbolTable> {
        let table = memory.word(module, self.kallsyms)?;
        let (count, strings) = (memory.half(table, self.symbols.1)?, memory.word(table, self.strings)?);
        let entries = memory.block(memory.word(table, self.symbols.0)?, count * SYMBOL, MOST_SYMBOLS * SYMBOL)?;
        let symbol = |entry: &[[u8; 8]; 3]| {
            let address = Some(u64::from_le_bytes(entry[1])).filter(|it| text.iter().any(|text| text.contains(it)))?;
            let name = memory.string(strings.wrapping_add(u64::from_le_bytes(entry[0]) & 0xffff_ffff), LONGEST_NAME);
            (!name.is_empty() && !name.starts_with('.')).then_some(Symbol { address, name })
        };
        let mut symbols: Vec<Symbol> = entries.as_chunks().0.as_chunks().0.iter().filter_map(symbol).collect();
        symbols.sort_by_key(|symbol| symbol.address);
        Some(SymbolTable(symbols))
    }

    /// Reads the module at `module`. `returns` are from [`return_sites`], and `kernel` has moved by `slide`.
    pub fn module(
        &self,
        memory: &impl Memory,
        module: u64,
        returns: &[u64],
        (kernel, slide): (&Kernel, u64),
    ) -> Option<Module> {
        let extent = |(base, size): (u64, u64)| {
            let (start, size) = (memory.word(module, base)?, memory.half(module, size).filter(|&it| it <= MOST_TEXT)?);
            Some(start..start.checked_add(size)?)
        };
        let text = [extent(self.text[0])?, extent(self.text[1])?];
        let symbols = self.symbols(memory, module, &text)?;
        let functions = Functions::new(&symbols, &text);
        let plumbing = plumbing::classify(&symbols, &functions);
        let site = |address: u64| {
            let function = functions.at(address).filter(|&id| functions[id].extent().end - address >= SITE_LEN)?;
            (plumbing[function.index()] != Some(Plumbing::Dispatcher)).then_some(Site { address, function })
        };

        let table = memory.block(
            memory.word(module, self.sites.0)?,
            8 * memory.half(module, self.sites.1)?,
            8 * MOST_SYMBOLS,
        )?;
        let mut sites: Vec<Site> = table.as_chunks().0.iter().filter_map(|&it| site(u64::from_le_bytes(it))).collect();
        sites.sort_by_key(|site| site.address);
        sites.dedup_by_key(|site| site.function);

        let mut exits: Vec<(u64, bool)> = returns.iter().map(|&address| (address, true)).collect();
        for (_, function) in functions.iter() {
            let extent = function.extent();
            arch::flows(
                &memory.block(extent.start, extent.end - extent.start, MOST_TEXT)?,
                extent.start,
                |at, flow| {
                    exits.extend(
                        matches!(flow, Flow::Jump(to) if kernel.is_never_probed(to.wrapping_sub(slide)))
                            .then_some((at, false)),
                    );
                },
            );
        }
        exits.retain(|&(address, _)| {
            site(address).is_some() && sites.binary_search_by_key(&address, |it| it.address).is_err()
        });
        exits.sort_by_key(|&(address, is_return)| (address, !is_return));
        exits.dedup_by(|next, last| next.0 - last.0 < SITE_LEN);
        Some(Module { name: self.name(memory, module), text, functions, plumbing, sites, exits })
    }
}

/// The addresses in the table of return sites from `start` to `end`.
pub fn return_sites(memory: &impl Memory, start: u64, end: u64) -> Vec<u64> {
    arch::relative_table(start, &memory.block(start, end.wrapping_sub(start), 8 * MOST_SYMBOLS).unwrap_or_default())
}
