//! Everything that is read from an image before it boots.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::image::Vmlinux;
use crate::linux::{self, Banner};
use crate::sites::Finder;
use crate::symbols::SymbolTable;
use crate::{Error, Exits, FunctionId, Functions, Image, Plumbing, Prologue, Site, arch, kallsyms, plumbing, tasks};

/// What a tracer needs to know about a kernel. It holds none of the image's bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    banner: Option<Banner>,
    text: Range<u64>,
    text_physical: u64,
    functions: Functions,
    plumbing: Vec<Option<Plumbing>>,
    /// Those in `text` come first.
    sites: Vec<Site>,
    prologue: Prologue,
    exits: Option<Exits>,
    spare_text: Option<u64>,
    before_init: Option<u64>,
    irq_text: Vec<Range<u64>>,
    tasks: tasks::Layout,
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
        let functions = Functions::new(&symbols, &Vec::from_iter([text.clone()].into_iter().chain(init_text)));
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
        let exits = finder.exits();
        let before_init = linux::BEFORE_INIT.iter().find_map(|name| {
            let extent = functions[functions.named(name)?].extent();
            arch::first_plain_instruction(vmlinux.bytes(extent.clone()), extent.start)
        });
        let irq_entries = functions.iter().filter(|(_, function)| linux::is_irq_entry(function.name()));
        let irq_sections = linux::IRQ_TEXT.iter().filter_map(|(start, end)| symbols.between(start, end));
        Ok(Self {
            banner: vmlinux.banner(),
            text_physical: vmlinux.physical(text.start).unwrap_or_default(),
            text,
            sites,
            prologue,
            spare_text: exits.is_none().then(|| finder.spare_text()).flatten(),
            exits,
            before_init,
            irq_text: irq_entries.map(|(_, entry)| entry.extent()).chain(irq_sections).collect(),
            tasks: tasks::Layout::read(&vmlinux, &symbols, &functions),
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

    /// For a kernel with no exit sites, five bytes of text that never run.
    pub fn spare_text(&self) -> Option<u64> {
        self.spare_text
    }

    /// An instruction that runs just before the first user process starts, and that boot does not patch.
    pub fn before_init(&self) -> Option<u64> {
        self.before_init
    }

    /// Whether `address` is in code that only an interrupt, a soft interrupt or an NMI runs.
    pub fn is_irq_text(&self, address: u64) -> bool {
        self.irq_text.iter().any(|range| range.contains(&address))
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
