//! Everything that is read from an image before it boots.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use guestgraph_fetch::Operand;
use serde::{Deserialize, Serialize};

use crate::btf::{Btf, TypeIndex};
use crate::detours::DetourSet;
use crate::events::{Syscalls, Tracepoints};
use crate::image::Vmlinux;
use crate::linux::{self, Banner};
use crate::printk::Log;
use crate::sites::{ProbePoints, SiteFinder};
use crate::symbols::SymbolTable;
use crate::{
    AddedSites, Arch, Architecture, Capabilities, Detour, Error, Exits, FlagNames, FunctionId, Functions, Hook, Image,
    Missing, Probing, Prologue, Site, SourceFiles, SpecialCode, Unprobeable, Variables, special_code, tasks, variables,
};

/// How a kernel is to be read.
#[derive(Clone)]
pub struct Reading {
    /// How it is going to be probed.
    pub probing: Probing,
    /// Whether a kernel that has mcount sites gets entry sites in its other functions too.
    pub all_functions: bool,
    /// The types to use if the image has no BTF.
    pub types: Option<Btf>,
}

impl Reading {
    /// Asks for nothing but what the image has.
    pub fn new(probing: Probing) -> Self {
        Self { probing, all_functions: false, types: None }
    }
}

/// What a tracer needs to know about a kernel. Of the image's bytes it keeps only the BTF.
///
/// Where an accessor returns `None`, [`Self::capabilities`] says why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    banner: Option<Banner>,
    text: Range<u64>,
    init_text: Option<Range<u64>>,
    text_physical: u64,
    never_probed: Vec<Range<u64>>,
    /// These ranges are in order, and do not touch.
    irq_text: Vec<Range<u64>>,
    functions: Functions,
    special_code: Vec<Option<SpecialCode>>,
    /// The sites in `text` come first, and then those in `init_text`.
    sites: Vec<Site>,
    prologue: Prologue,
    added_sites: AddedSites,
    detours: DetourSet,
    return_hooks: Vec<u64>,
    page_tables: Option<Range<u64>>,
    jump_label_lock: Option<u64>,
    direct_map_variable: Option<u64>,
    per_cpu_base: Option<u64>,
    variables: Variables,
    /// By the module's name.
    module_source_files: BTreeMap<String, SourceFiles>,
    gfp_names: FlagNames,
    vm_flag_names: FlagNames,
    /// The module names of the built-in code that has an initcall.
    built_in_modules: BTreeSet<String>,
    capabilities: Capabilities,
}

impl Kernel {
    /// Reads the symbols, sites and types of `image`. A kernel that has no sites is not an error here.
    pub fn read(image: &Image) -> Result<Self, Error> {
        Self::read_for(image, Reading::new(image.arch().usual_probing()))
    }

    /// Does the same as `reading` says.
    pub fn read_for(image: &Image, reading: Reading) -> Result<Self, Error> {
        let vmlinux = image.vmlinux()?;
        let mut symbols = vmlinux.symbols().ok_or(Error::NoSymbols)?;
        symbols.add_missing(image.arch().recover_symbols(&vmlinux, &symbols));
        let kernel = Self::from_parts(&vmlinux, &symbols, Btf::read(&vmlinux, &symbols), reading)?;
        tracing::debug!(
            arch = kernel.arch().name(),
            release = kernel.release(),
            functions = kernel.functions.count(),
            sites = kernel.sites().len(),
            "read the kernel"
        );
        if tracing::enabled!(tracing::Level::DEBUG) {
            for finding in kernel.capabilities.findings() {
                if let Err(missing) = finding.result {
                    tracing::debug!(capability = finding.name, reason = missing.reason, "a capability is off");
                }
            }
        }
        Ok(kernel)
    }

    pub(crate) fn from_parts(
        vmlinux: &Vmlinux<'_>,
        symbols: &SymbolTable,
        btf: Result<Btf, Missing>,
        Reading { probing, all_functions, types }: Reading,
    ) -> Result<Self, Error> {
        let arch = vmlinux.arch();
        let banner = vmlinux.banner();
        let text =
            find_text(vmlinux, symbols).ok_or_else(|| Error::damaged("its text is not where its symbols say"))?;
        let init_text = symbols.range(linux::INIT_TEXT);
        let all_text = [text.clone(), init_text.clone().unwrap_or_default()];
        let functions = Functions::new(symbols, &all_text);
        let flag_names = |table| match symbols.address(table) {
            Some(address) => variables::read_flag_names(vmlinux, arch.data_model(), address),
            None => Vec::new(),
        };
        let special_code = special_code::classify(arch, symbols, &functions);
        let finder = SiteFinder {
            arch,
            vmlinux,
            symbols,
            functions: &functions,
            special_code: &special_code,
            text: text.clone(),
            init_text: init_text.clone(),
            is_linux: banner.is_some(),
            probing,
        };
        let (capabilities, points) =
            Capabilities::find(&finder, all_functions, btf.or_else(|missing| types.ok_or(missing)));
        let ProbePoints { sites, prologue, never_probed, added: added_sites, detours, .. } = points;

        Ok(Self {
            capabilities,
            irq_text: finder.irq_text(),
            text_physical: vmlinux.physical(text.start).unwrap_or_default(),
            return_hooks: linux::RETURN_HOOKS.iter().filter_map(|name| symbols.address(name)).collect(),
            page_tables: symbols.extent(arch.conventions().page_tables),
            jump_label_lock: symbols.address(linux::JUMP_LABEL_LOCK),
            direct_map_variable: arch.conventions().direct_map.and_then(|name| symbols.address(name)),
            per_cpu_base: arch.conventions().per_cpu_base.and_then(|name| symbols.address(name)),
            variables: Variables::new(symbols, &all_text),
            module_source_files: BTreeMap::new(),
            gfp_names: flag_names(linux::GFP_NAMES),
            vm_flag_names: flag_names(linux::VM_FLAG_NAMES),
            built_in_modules: symbols
                .0
                .iter()
                .filter_map(|symbol| linux::initcall_module(&symbol.name))
                .map(String::from)
                .collect(),
            banner,
            text,
            init_text,
            never_probed,
            functions,
            special_code,
            sites,
            prologue,
            added_sites,
            detours,
        })
    }

    /// The architecture that the kernel is built for.
    pub fn arch(&self) -> &'static dyn Arch {
        self.capabilities.architecture.get()
    }

    /// The same, in a form that can be compared.
    pub fn architecture(&self) -> Architecture {
        self.capabilities.architecture
    }

    /// How the kernel is to be probed.
    pub fn probing(&self) -> Probing {
        self.capabilities.probing
    }

    /// What the kernel supports, and why it does not support the rest.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    pub(crate) fn into_capabilities(self) -> Capabilities {
        self.capabilities
    }

    /// Linux's version string. Returns `None` if this is some other kernel.
    pub fn banner(&self) -> Option<&Banner> {
        self.banner.as_ref()
    }

    /// What `uname -r` will say, if this is Linux.
    pub fn release(&self) -> Option<String> {
        self.banner.as_ref().map(Banner::release)
    }

    /// The text that stays after boot.
    pub fn text(&self) -> Range<u64> {
        self.text.clone()
    }

    /// The text that is freed at the end of boot.
    pub fn init_text(&self) -> Option<Range<u64>> {
        self.init_text.clone()
    }

    /// Where a boot loader puts the start of [`Self::text`], if the kernel does not move itself.
    pub fn text_physical(&self) -> u64 {
        self.text_physical
    }

    /// Whether `address` is in code that no probe may be in, other than a return thunk or a dispatcher.
    pub fn is_never_probed(&self, address: u64) -> bool {
        let only_passes_control = |function| self.special_code(function).is_some_and(SpecialCode::is_thunk);
        self.never_probed.iter().any(|range| range.contains(&address))
            && !self.functions.at(address).is_some_and(only_passes_control)
    }

    /// Whether `address` is in code that only an interrupt, a soft interrupt or an NMI runs.
    pub fn is_irq_text(&self, address: u64) -> bool {
        let index = self.irq_text.partition_point(|range| range.end <= address);
        self.irq_text.get(index).is_some_and(|range| range.contains(&address))
    }

    /// The smallest range that holds all such code, as a quick test to make before [`Self::is_irq_text`].
    pub fn irq_span(&self) -> Range<u64> {
        match (self.irq_text.first(), self.irq_text.last()) {
            (Some(first), Some(last)) => first.start..last.end,
            _ => Range::default(),
        }
    }

    /// The kernel's functions, those in init text included.
    pub fn functions(&self) -> &Functions {
        &self.functions
    }

    /// What `function` is, if it is not an ordinary function.
    pub fn special_code(&self, function: FunctionId) -> Option<SpecialCode> {
        self.special_code[function.index()]
    }

    /// The entry sites in [`Self::text`], in address order.
    pub fn sites(&self) -> &[Site] {
        &self.sites[..self.sites.partition_point(|site| self.text.contains(&site.address))]
    }

    /// The entry sites in [`Self::init_text`], in address order.
    pub fn init_sites(&self) -> &[Site] {
        &self.sites[self.sites().len()..]
    }

    /// Which sites the kernel and its modules have besides those that the compiler has made.
    pub fn added_sites(&self) -> AddedSites {
        self.added_sites
    }

    /// The detours that those sites are in, in address order. An emulator needs none.
    pub fn detours(&self, with_init_text: bool) -> &[Detour] {
        let all = &self.detours.detours;
        &all[..all.partition_point(|detour| with_init_text || self.text.contains(&detour.moved[0].address))]
    }

    /// Says why `function` has no entry site, if it has none.
    pub fn why_unprobed(&self, function: FunctionId) -> Option<Unprobeable> {
        let start = self.functions[function].extent().start;
        let sites = if self.text.contains(&start) { self.sites() } else { self.init_sites() };
        if sites.binary_search_by_key(&function, |site| site.function).is_ok() {
            return None;
        }
        let obstacles = &self.detours.obstacles;
        Some(match (self.special_code(function), obstacles.binary_search_by_key(&function, |&(id, _)| id)) {
            (Some(SpecialCode::Instrumentation), _) => Unprobeable::Instrumentation,
            (Some(_), _) => Unprobeable::NotAFunction,
            (None, Ok(index)) => obstacles[index].1,
            _ if self.functions[function].extent().end - start < self.arch().site_len() => Unprobeable::NoRoomAtEntry,
            _ if self.is_never_probed(start) => Unprobeable::Unsafe,
            _ if self.page_tables.is_none() && self.probing() == Probing::Patched => Unprobeable::NoPageTables,
            _ => Unprobeable::NoSite,
        })
    }

    /// Where the mcount sites are in their functions.
    pub fn prologue(&self) -> Prologue {
        self.prologue
    }

    /// The exit sites. Returns `None` if the kernel's returns have no room for a probe, or with [`Probing::Emulated`] need none.
    pub fn exits(&self) -> Option<&Exits> {
        self.capabilities.exits.as_ref().ok()?.as_ref()
    }

    /// The address of [`Arch::site_len`] bytes of text that never run.
    pub fn spare_text(&self) -> Option<u64> {
        *self.capabilities.spare_text.as_ref().ok()?
    }

    /// An instruction at the start of the kernel's first C function, which nothing has patched when it runs.
    pub fn boot_start(&self) -> Option<u64> {
        self.capabilities.boot_start.as_ref().ok().copied()
    }

    /// An instruction that runs just before the first user process starts, and that boot does not patch.
    pub fn before_init(&self) -> Option<u64> {
        self.capabilities.before_init.as_ref().ok().copied()
    }

    /// An instruction that runs as a module is loaded, before the hooks for that do, and that boot does not patch.
    pub fn before_module(&self) -> Option<u64> {
        self.capabilities.before_module.as_ref().ok().copied()
    }

    /// The hooks that the kernel has a place for.
    pub fn found_hooks(&self) -> &[Hook] {
        &self.capabilities.hooks.found
    }

    /// The addresses that the kernel's own tracers make functions return to.
    pub fn return_hooks(&self) -> &[u64] {
        &self.return_hooks
    }

    /// The root of the page tables that map the whole kernel, from its first C function on, up to the next symbol. With
    /// PowerPC's radix MMU it is the pointer to the process table.
    pub fn page_tables(&self) -> Option<Range<u64>> {
        self.page_tables.clone()
    }

    /// The mutex that the kernel holds while it changes static branches. Its first word is 0 while it is free.
    pub fn jump_label_lock(&self) -> Option<u64> {
        self.jump_label_lock
    }

    /// The variable that says where the kernel maps all of RAM, if it has one.
    pub fn direct_map_variable(&self) -> Option<u64> {
        self.direct_map_variable
    }

    /// How a probe finds the address that its CPU's variables count from.
    pub fn per_cpu_base(&self) -> Option<Operand> {
        self.per_cpu_base.map(|offset| Operand::LinkedPerCpu(offset as i32))
    }

    /// The kernel's global variables. Without `CONFIG_KALLSYMS_ALL`, only a vmlinux names them.
    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// Drops [`Self::variables`], which are large and which most runs do not need.
    pub fn forget_variables(&mut self) {
        self.variables = Variables::default();
    }

    /// Gives the kernel's functions their [`crate::Function::file`].
    pub fn set_source_files(&mut self, files: &SourceFiles) {
        self.functions.set_files(files);
    }

    /// Does the same for the functions of a module, once that is loaded.
    pub fn add_module_source_files(&mut self, module: &str, files: SourceFiles) {
        self.module_source_files.insert(module.into(), files);
    }

    /// What [`Self::add_module_source_files`] has been given, by module.
    pub fn module_source_files(&self) -> &BTreeMap<String, SourceFiles> {
        &self.module_source_files
    }

    /// The kernel's names for the bits of `gfp_t`. There are none if its variables have no symbols.
    pub fn gfp_names(&self) -> &FlagNames {
        &self.gfp_names
    }

    /// The same for the bits of `vm_flags_t`.
    pub fn vm_flag_names(&self) -> &FlagNames {
        &self.vm_flag_names
    }

    /// The names that the kernel's built-in parts would have as modules, as far as its symbols tell.
    pub fn built_in_modules(&self) -> impl Iterator<Item = &str> {
        self.built_in_modules.iter().map(String::as_str)
    }

    /// The kernel's types.
    pub fn btf(&self) -> Option<&Btf> {
        self.capabilities.btf.as_ref().ok()
    }

    /// Indexes the kernel's types and the prototypes of its functions.
    pub fn type_index(&self) -> Option<TypeIndex> {
        Some(TypeIndex::new(self.btf()?.clone(), None, self.arch()))
    }

    /// Whether the kernel's modules can be followed as they load.
    pub fn can_trace_modules(&self) -> bool {
        self.capabilities.modules.is_ok()
    }

    /// A reader for the kernel's log, which starts at the first record.
    pub fn log(&self) -> Option<&Log> {
        self.capabilities.log.as_ref().ok()
    }

    /// How to tell the kernel's tasks apart.
    pub fn tasks(&self) -> &tasks::Layout {
        &self.capabilities.tasks
    }

    /// The kernel's own tracepoints.
    pub fn tracepoints(&self) -> Option<&Tracepoints> {
        self.capabilities.tracepoints.as_ref().ok()
    }

    /// The kernel's system calls.
    pub fn syscalls(&self) -> Option<&Syscalls> {
        self.capabilities.syscalls.as_ref().ok()
    }
}

/// Finds the text that stays after boot. Returns `None` unless the file holds all of it.
fn find_text(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Option<Range<u64>> {
    let text = symbols.range(linux::TEXT).or_else(|| {
        let section = vmlinux.section(".text")?;
        Some(section.address..section.address.saturating_add(section.bytes.len() as u64))
    })?;
    let is_whole = !text.is_empty() && vmlinux.bytes(text.clone()).len() as u64 == text.end - text.start;
    is_whole.then_some(text)
}
