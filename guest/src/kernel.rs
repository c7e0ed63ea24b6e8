//! Everything that is read from an image before it boots.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::btf::Btf;
use crate::events::{self, Source};
use crate::hooks::HOOKS;
use crate::image::Vmlinux;
use crate::linux::{self, Banner};
use crate::loaded::ModuleLayout;
use crate::printk::Log;
use crate::sites::Finder;
use crate::symbols::SymbolTable;
use crate::{
    Error, Exits, FunctionId, Functions, HookSite, Image, Plumbing, Prologue, Purpose, Site, arch, kallsyms, plumbing,
    tasks,
};

/// What a tracer needs to know about a kernel. Of the image's bytes it holds only the types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    banner: Option<Banner>,
    text: Range<u64>,
    init_text: Option<Range<u64>>,
    text_physical: u64,
    never_probed: Vec<Range<u64>>,
    functions: Functions,
    plumbing: Vec<Option<Plumbing>>,
    /// Those in `text` come first.
    sites: Vec<Site>,
    prologue: Prologue,
    exits: Option<Exits>,
    spare_text: Option<u64>,
    before_init: Option<u64>,
    boot_start: Option<u64>,
    /// In order, and apart.
    irq_text: Vec<Range<u64>>,
    tasks: tasks::Layout,
    hooks: Vec<(Purpose, HookSite)>,
    return_hooks: Vec<u64>,
    page_tables: Option<u64>,
    btf: Option<Btf>,
    modules: Option<ModuleLayout>,
    log: Option<Log>,
    events: Vec<Source>,
}

impl Kernel {
    /// Reads the symbols, sites and task layout of `image`. A kernel with no sites is not an error here.
    pub fn read(image: &Image) -> Result<Self, Error> {
        let vmlinux = image.vmlinux()?;
        let symbols = symbols(&vmlinux).ok_or(Error::NoSymbols)?;
        let text_section =
            || vmlinux.section(".text").map(|(start, code)| start..start.saturating_add(code.len() as u64));
        let text = symbols.between("_stext", "_etext").or_else(text_section).filter(|text| !text.is_empty());
        let text = text.filter(|text| vmlinux.bytes(text.clone()).len() as u64 == text.end - text.start);
        let text = text.ok_or_else(|| Error::damaged("its text is not where its symbols say"))?;

        let init_text = symbols.between("_sinittext", "_einittext");
        let functions = Functions::new(&symbols, &Vec::from_iter([text.clone()].into_iter().chain(init_text.clone())));
        let plumbing = plumbing::classify(&symbols, &functions);
        let finder = Finder {
            vmlinux: &vmlinux,
            symbols: &symbols,
            functions: &functions,
            plumbing: &plumbing,
            text: text.clone(),
        };
        let (mut sites, prologue) = finder.entries();
        sites.sort_by_key(|site| !text.contains(&site.address));
        let never_probed = finder.off_limits(sites.first());
        let start_of = |name: &str| {
            let (code, start) = finder.code(functions.named(name)?);
            arch::first_plain_instruction(code, start)
        };
        let hook = |&(name, purpose): &(&str, Purpose)| Some((purpose, finder.hook_site(functions.named(name)?)?));
        let btf = vmlinux.section(".BTF").and_then(|(_, section)| Btf::parse(section));
        let irq_entries = functions.iter().filter(|(_, function)| linux::is_irq_entry(function.name()));
        let irq_sections = linux::IRQ_TEXT.iter().filter_map(|(start, end)| symbols.between(start, end));
        let mut irq_text: Vec<_> = irq_entries.map(|(_, entry)| entry.extent()).chain(irq_sections).collect();
        irq_text.sort_by_key(|range| range.start);
        irq_text.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
        Ok(Self {
            banner: vmlinux.banner(),
            text_physical: vmlinux.physical(text.start).unwrap_or_default(),
            spare_text: finder.spare_text(&never_probed),
            exits: finder.exits(&never_probed),
            before_init: linux::BEFORE_INIT.iter().find_map(|name| start_of(name)),
            boot_start: start_of(linux::FIRST_FUNCTION),
            tasks: tasks::Layout::read(&vmlinux, &symbols, &functions, btf.as_ref()),
            hooks: HOOKS.iter().filter_map(hook).collect(),
            return_hooks: linux::RETURN_HOOKS.iter().filter_map(|name| symbols.address(name)).collect(),
            page_tables: symbols.address("init_top_pgt"),
            modules: btf.as_ref().and_then(ModuleLayout::read),
            log: btf.as_ref().and_then(|btf| Log::read(btf, symbols.address("prb")?)),
            events: btf.iter().flat_map(|btf| events::sources(&finder, &sites, btf)).collect(),
            btf,
            text,
            init_text,
            never_probed,
            sites,
            prologue,
            irq_text,
            functions,
            plumbing,
        })
    }

    /// Linux's version string; `None` if this is some other kernel.
    pub fn banner(&self) -> Option<&Banner> {
        self.banner.as_ref()
    }

    /// What `uname -r` will say.
    pub fn release(&self) -> Option<String> {
        self.banner.as_ref().map(Banner::release)
    }

    /// The text that stays after boot.
    pub fn text(&self) -> Range<u64> {
        self.text.clone()
    }

    /// The text that is freed then.
    pub fn init_text(&self) -> Option<Range<u64>> {
        self.init_text.clone()
    }

    /// Whether `address` is in a real function that no probe may be in.
    pub fn is_never_probed(&self, address: u64) -> bool {
        let is_passage = |id| matches!(self.plumbing(id), Some(Plumbing::ReturnThunk | Plumbing::Dispatcher));
        self.never_probed.iter().any(|range| range.contains(&address))
            && !self.functions.at(address).is_some_and(is_passage)
    }

    /// Where a boot loader puts the start of that text, if the kernel does not move itself.
    pub fn text_physical(&self) -> u64 {
        self.text_physical
    }

    /// Its functions, those in init text included.
    pub fn functions(&self) -> &Functions {
        &self.functions
    }

    /// What one of those is, if not a real function.
    pub fn plumbing(&self, function: FunctionId) -> Option<Plumbing> {
        self.plumbing[function.index()]
    }

    /// The mcount sites in [`Self::text`], in address order.
    pub fn sites(&self) -> &[Site] {
        &self.sites[..self.sites.partition_point(|site| self.text.contains(&site.address))]
    }

    /// The mcount sites in text that is freed after boot.
    pub fn init_sites(&self) -> &[Site] {
        &self.sites[self.sites().len()..]
    }

    /// How its functions reach their sites.
    pub fn prologue(&self) -> Prologue {
        self.prologue
    }

    /// Its exit sites; `None` if its returns have no room for a probe.
    pub fn exits(&self) -> Option<&Exits> {
        self.exits.as_ref()
    }

    /// Five bytes of text that never run.
    pub fn spare_text(&self) -> Option<u64> {
        self.spare_text
    }

    /// An instruction that runs just before the first user process starts, and that boot does not patch.
    pub fn before_init(&self) -> Option<u64> {
        self.before_init
    }

    /// Whether `address` is in code that only an interrupt, a soft interrupt or an NMI runs.
    pub fn is_irq_text(&self, address: u64) -> bool {
        let index = self.irq_text.partition_point(|range| range.end <= address);
        self.irq_text.get(index).is_some_and(|range| range.contains(&address))
    }

    /// The first and the last byte of such code.
    pub fn irq_span(&self) -> (u64, u64) {
        (self.irq_text.first().map_or(1, |range| range.start), self.irq_text.last().map_or(0, |range| range.end))
    }

    /// An instruction at the start of its first C function, which nothing has patched by then.
    pub fn boot_start(&self) -> Option<u64> {
        self.boot_start
    }

    /// The hooks that it has a place for.
    pub fn hooks(&self) -> &[(Purpose, HookSite)] {
        &self.hooks
    }

    /// The addresses that its own tracers make functions return to.
    pub fn return_hooks(&self) -> &[u64] {
        &self.return_hooks
    }

    /// The root of the page tables that map all of it, from its first C function on.
    pub fn page_tables(&self) -> Option<u64> {
        self.page_tables
    }

    /// Its types.
    pub fn btf(&self) -> Option<&Btf> {
        self.btf.as_ref()
    }

    /// How to read its modules.
    pub fn modules(&self) -> Option<&ModuleLayout> {
        self.modules.as_ref()
    }

    /// How to read its log.
    pub fn log(&self) -> Option<&Log> {
        self.log.as_ref()
    }

    /// The probes that give its events.
    pub fn events(&self) -> &[Source] {
        &self.events
    }

    /// How to tell its tasks apart.
    pub fn tasks(&self) -> &tasks::Layout {
        &self.tasks
    }
}

fn symbols(vmlinux: &Vmlinux<'_>) -> Option<SymbolTable> {
    let is_code = |address| vmlinux.is_code(address);
    Some(vmlinux.symbols()).filter(|table| table.0.iter().any(|symbol| is_code(symbol.address))).or_else(|| {
        vmlinux.segments.iter().find_map(|segment| kallsyms::recover(segment.bytes, segment.address, is_code))
    })
}
