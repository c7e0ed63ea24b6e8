//! Everything that is read from an image before it boots.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use guestgraph_fetch::Operand;
use serde::{Deserialize, Serialize};

use crate::btf::{Btf, TypeIndex};
use crate::events::{Syscalls, Tracepoints};
use crate::image::Vmlinux;
use crate::linux::{self, Banner};
use crate::loaded::ModuleLayout;
use crate::printk::Log;
use crate::sites::{EntrySites, SiteFinder};
use crate::symbols::SymbolTable;
use crate::{
    Arch, Architecture, Capabilities, Error, Exits, FlagNames, FunctionId, Functions, Hook, Image, Missing, Probing,
    Prologue, Site, SourceFiles, SpecialCode, Variables, special_code, tasks, variables,
};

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
        Self::read_for(image, image.arch().usual_probing())
    }

    /// Does the same for a kernel that is to be probed in this way.
    pub fn read_for(image: &Image, probing: Probing) -> Result<Self, Error> {
        let vmlinux = image.vmlinux()?;
        let mut symbols = vmlinux.symbols().ok_or(Error::NoSymbols)?;
        for symbol in image.arch().recover_symbols(&vmlinux, &symbols) {
            symbols.0.insert(symbols.0.partition_point(|known| known.address <= symbol.address), symbol);
        }
        let kernel = Self::from_parts(&vmlinux, &symbols, Btf::read(&vmlinux, &symbols), probing)?;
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
        probing: Probing,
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
        let EntrySites { mut sites, prologue } = arch.entry_sites(&finder);
        if probing == Probing::Emulated {
            sites.iter_mut().for_each(|site| site.move_to(finder.entry_point(site.function), prologue));
        }
        sites.sort_by_key(|site| !text.contains(&site.address));
        let never_probed = finder.never_probed(sites.first());
        Ok(Self {
            capabilities: Capabilities::find(&finder, &sites, &never_probed, btf),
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
        let only_passes_control =
            |function| matches!(self.special_code(function), Some(SpecialCode::ReturnThunk | SpecialCode::Dispatcher));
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

    /// The mcount sites in [`Self::text`], in address order.
    pub fn sites(&self) -> &[Site] {
        &self.sites[..self.sites.partition_point(|site| self.text.contains(&site.address))]
    }

    /// The mcount sites in [`Self::init_text`], in address order.
    pub fn init_sites(&self) -> &[Site] {
        &self.sites[self.sites().len()..]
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

    /// How to read the kernel's loaded modules.
    pub fn modules(&self) -> Option<&ModuleLayout> {
        self.capabilities.modules.as_ref().ok()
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
