//! Reads a module from the running kernel's memory, just before its init function is called.

pub(crate) mod sections;

use std::collections::HashMap;
use std::ops::Range;

use self::sections::MAX_SECTION_SIZE;
pub use self::sections::Sections;
use crate::arch::{Code, Transfer};
use crate::detours::{DetourSet, Landmarks, Table, Text};
use crate::events::{Probes, Targets, Tracepoint, find_probes};
use crate::sites::AddedSites;
use crate::symbols::SymbolTable;
use crate::{
    Arch, Detour, FunctionId, Functions, Kernel, Memory, MemoryReader, Probing, Site, SpecialCode, Variables, linux,
    special_code,
};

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
    /// The entry sites, in address order.
    pub sites: Vec<Site>,
    /// The exit sites, in address order.
    pub exits: Vec<ExitSite>,
    detours: DetourSet,
    events: Range<u64>,
    jump_table: Range<u64>,
}

/// A site through which a call leaves a module's function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExitSite {
    /// The site's address.
    pub address: u64,
    /// Whether it is a return. Otherwise it is a jump into text that is never probed.
    pub is_return: bool,
}

/// A copy of the bytes of each of a module's functions, by [`FunctionId`].
struct Bodies<'a>(&'a Functions, Vec<Vec<u8>>);

impl<'a> Bodies<'a> {
    /// A function that `is_present` denies has no bytes.
    fn read(
        reader: &MemoryReader<'_, impl Memory>,
        functions: &'a Functions,
        is_present: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let read = |extent: Range<u64>| {
            let len = if is_present(extent.start) { extent.end - extent.start } else { 0 };
            reader.read_block(extent.start, len, MAX_SECTION_SIZE)
        };
        Some(Self(functions, functions.iter().map(|(_, function)| read(function.extent())).collect::<Option<_>>()?))
    }

    fn code(&self, function: FunctionId) -> Code<'_> {
        Code { address: self.0[function].extent().start, bytes: &self.1[function.index()] }
    }

    fn all(&self) -> impl Iterator<Item = Code<'_>> {
        self.0.iter().map(|(id, _)| self.code(id))
    }
}

impl Module {
    /// Reads the module that has these `sections`, in a `kernel` that KASLR has moved by `slide`. Returns `None` if a part of
    /// it is not mapped, or is too large.
    pub fn read(memory: &impl Memory, sections: &Sections, kernel: &Kernel, slide: u64) -> Option<Self> {
        let (arch, model) = (kernel.arch(), sections.model);
        let [text, init_text] = [false, true].map(|is_init| sections.text(is_init));
        if [&text, &init_text].iter().any(|text| text.end - text.start > MAX_SECTION_SIZE) {
            return None;
        }
        let code = Vec::from_iter(sections.code().map(|section| section.extent.clone()));
        let symbols = SymbolTable::of_module(sections.symbols(memory)?, arch);
        let mut functions = Functions::new(&symbols, &code);
        if let Some(files) = kernel.module_source_files().get(&sections.name) {
            functions.set_files(files);
        }
        let mut module = Self {
            name: sections.name.clone(),
            text,
            init_text,
            special_code: special_code::classify(arch, &symbols, &functions),
            functions,
            variables: Variables::new(&symbols, &code),
            sites: Vec::new(),
            exits: Vec::new(),
            detours: DetourSet::default(),
            events: sections.extent(linux::EVENT_SECTION),
            jump_table: sections.extent(linux::JUMP_SECTION),
        };

        for name in linux::MCOUNT_SECTIONS {
            let table = sections.contents(memory, name, MAX_SECTION_SIZE)?;
            let listed = model.words(&table).map(|entry| arch.listed_site(&module.functions, entry));
            module.sites.extend(Vec::from_iter(listed.filter_map(|site| module.site_at(arch, site))));
        }
        module.sites.sort_by_key(|site| site.address);
        module.sites.dedup_by_key(|site| site.function);
        match kernel.probing() {
            Probing::Emulated => module.place_for_emulator(&MemoryReader::new(memory, model), kernel)?,
            Probing::Patched => module.place_in_text(memory, sections, kernel, slide)?,
        }
        module.sites.sort_by_key(|site| site.address);
        Some(module)
    }

    fn place_for_emulator(&mut self, reader: &MemoryReader<'_, impl Memory>, kernel: &Kernel) -> Option<()> {
        if kernel.added_sites() == AddedSites::EntriesAndReturns {
            let ordinary = self.functions.iter().filter(|(id, _)| self.special_code[id.index()].is_none());
            self.sites =
                ordinary.map(|(id, function)| Site { address: function.extent().start, function: id }).collect();
        }
        for site in &mut self.sites {
            let address = self.functions[site.function].extent().start;
            let start: [u8; size_of::<u32>()] = reader.read_array(address)?;
            site.move_to(kernel.arch().entry_point(Code { bytes: &start, address }), kernel.prologue());
        }
        Some(())
    }

    fn place_in_text(&mut self, memory: &impl Memory, sections: &Sections, kernel: &Kernel, slide: u64) -> Option<()> {
        let (arch, reader) = (kernel.arch(), MemoryReader::new(memory, sections.model));
        let is_never_probed = |address: u64| kernel.is_never_probed(address.wrapping_sub(slide));
        let bodies = Bodies::read(&reader, &self.functions, |_| true)?;

        let listed = sections.contents(memory, linux::RETURN_SECTION, MAX_SECTION_SIZE)?;
        let returns = sections.model.relative_table(sections.extent(linux::RETURN_SECTION).start, &listed);
        let mut exits = Vec::from_iter(returns.into_iter().map(|address| ExitSite { address, is_return: true }));
        for code in bodies.all() {
            arch.for_each_transfer(code, &mut |address, transfer| {
                if matches!(transfer, Transfer::Jump(target) if is_never_probed(target)) {
                    exits.push(ExitSite { address, is_return: false });
                }
            });
        }
        let is_entry = |address| self.sites.binary_search_by_key(&address, |site| site.address).is_ok();
        exits.retain(|exit| self.site_at(arch, exit.address).is_some() && !is_entry(exit.address));
        exits.sort_by_key(|exit| (exit.address, !exit.is_return));
        exits.dedup_by(|next, previous| next.address - previous.address < arch.site_len());

        if kernel.added_sites() != AddedSites::None {
            let kind_in_kernel =
                |address: u64| kernel.special_code(kernel.functions().at(address.wrapping_sub(slide))?);
            let is_thunk = |address| kind_in_kernel(address).is_some_and(SpecialCode::is_thunk);
            let mut landmarks = Landmarks::new(arch, &self.functions, &is_thunk);
            self.add_landmarks(&reader, sections, &mut landmarks)?;
            let text = Text {
                arch,
                functions: &self.functions,
                special_code: &self.special_code,
                code: &|id| bodies.code(id),
                sites: &self.sites,
                needs_entries: kernel.added_sites() == AddedSites::EntriesAndReturns,
                is_never_probed: &is_never_probed,
                hooks: HashMap::new(),
            };
            self.detours = DetourSet::plan(&text, landmarks);
            self.sites.append(&mut self.detours.entries);
            exits
                .extend(self.detours.returns.drain(..).map(|site| ExitSite { address: site.address, is_return: true }));
            exits.sort_by_key(|exit| exit.address);
        }
        self.exits = exits;
        Some(())
    }

    /// Adds what the module's tables and data say. Its alternatives have been applied, so their table no longer matters.
    fn add_landmarks(
        &self,
        reader: &MemoryReader<'_, impl Memory>,
        sections: &Sections,
        landmarks: &mut Landmarks<'_>,
    ) -> Option<()> {
        let mut budget = MAX_SECTION_SIZE;
        for section in sections.all.iter().filter(|section| section.is_loaded && !section.is_code) {
            let Range { start: address, end } = section.extent;
            let bytes = reader.read_block(address, end - address, budget)?;
            budget -= end - address;
            if section.name != linux::ALTERNATIVE_SECTION {
                landmarks.add_table(&section.name, Table { address, bytes: &bytes });
            }
            [&self.text, &self.init_text].into_iter().for_each(|text| landmarks.add_data(&bytes, text));
        }
        Some(())
    }

    /// Whether `address` is in the module's text or in its init text.
    pub fn contains(&self, address: u64) -> bool {
        self.text.contains(&address) || self.init_text.contains(&address)
    }

    /// Returns the site at `address`, if a probe can go there.
    fn site_at(&self, arch: &dyn Arch, address: u64) -> Option<Site> {
        let site = Site::at(arch, &self.functions, address)?;
        (self.special_code[site.function.index()] != Some(SpecialCode::Dispatcher)).then_some(site)
    }

    /// The detours that some of the module's sites are in.
    pub fn detours(&self) -> &[Detour] {
        &self.detours.detours
    }

    /// The functions that can return without passing an exit site.
    pub fn with_unseen_returns(&self) -> &[FunctionId] {
        &self.detours.with_unseen_returns
    }

    /// Reads the tracepoints that the module defines.
    pub fn tracepoints(&self, memory: &impl Memory, kernel: &Kernel) -> Vec<Tracepoint> {
        kernel.tracepoints().map(|own| own.layout.read_table(memory, self.events.clone())).unwrap_or_default()
    }

    /// Finds the module's probes for `tracepoints`, which can be anyone's and are given by the addresses that they run at.
    pub fn tracepoint_probes<'a>(
        &self,
        memory: &impl Memory,
        kernel: &Kernel,
        tracepoints: impl Iterator<Item = &'a Tracepoint>,
    ) -> Probes {
        let reader = MemoryReader::new(memory, kernel.arch().data_model());
        let bodies = Bodies::read(&reader, &self.functions, |address| self.contains(address));
        let (Some(own), Some(bodies)) = (kernel.tracepoints(), bodies) else { return Probes::default() };
        let targets = Targets::new(&own.layout, tracepoints, 0..0);
        let mut probes = find_probes(kernel.arch(), memory, &targets, bodies.all(), self.jump_table.clone());
        probes.switches.retain(|switch| self.contains(switch.address));
        probes
    }
}
