//! The text of a kernel or of a module as its file has it, for an analysis of the ways through a function.

use std::collections::{HashMap, HashSet};

use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use crate::{Arch, Function, Functions, Image, Kernel, ModuleFile, linux};

/// What a call or a jump leads to.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// The start of a function. There is no [`Function`] for one that a module takes from elsewhere.
    Function(&'a str, Option<&'a Function>),
    /// A thunk that returns.
    Return,
    /// A thunk or a trampoline that goes on to some function.
    Unknown,
    /// The stub of an mcount site.
    Mcount,
    /// More of the same function.
    Inside,
}

/// Text, by link address or by the addresses of a [`ModuleFile`].
pub struct ObjectCode {
    /// The architecture.
    pub arch: &'static dyn Arch,
    /// The functions.
    pub functions: Functions,
    /// The start of each function that has an mcount site.
    pub probed: HashSet<u64>,
    /// Where each static branch leads while it is a jump, and where a fault in each instruction that may have one does.
    pub detours: HashMap<u64, u64>,
    /// The address and the bytes of each part.
    sections: Vec<(u64, Vec<u8>)>,
    imports: HashMap<u64, String>,
}

impl ObjectCode {
    /// Takes the text of `kernel` from its `image`.
    pub fn of_kernel(image: &Image, kernel: &Kernel) -> Option<Self> {
        let vmlinux = image.vmlinux().ok()?;
        let symbols = vmlinux.symbols()?;
        let texts = [kernel.text(), symbols.range(linux::INIT_TEXT).unwrap_or_default()];
        let sites = kernel.sites().iter().chain(kernel.init_sites());
        let mut code = Self {
            arch: kernel.arch(),
            functions: kernel.functions().clone(),
            probed: sites.map(|site| kernel.functions()[site.function].extent().start).collect(),
            detours: HashMap::new(),
            sections: texts.map(|text| (text.start, vmlinux.bytes(text).into())).into(),
            imports: HashMap::new(),
        };
        let jumps = symbols.range(linux::JUMP_TABLE).unwrap_or_default();
        code.add_detours(jumps.start, vmlinux.bytes(jumps), linux::jump_entry_size(code.arch.data_model()));
        if let Some(table) = vmlinux.section(linux::EXCEPTION_SECTION) {
            code.add_detours(table.address, table.bytes, linux::EXCEPTION_ENTRY_SIZE);
        }
        Some(code)
    }

    /// Takes the text of a module for `arch`.
    pub fn of_module(file: &ModuleFile<'_>, arch: &'static dyn Arch) -> Self {
        let load = |section| Some((file.extent(ObjectSection::index(&section)).start, file.contents(&section)?));
        let table = |name| file.elf().section_by_name(name).and_then(load).unwrap_or_default();
        let imports = file.elf().symbols().filter(ObjectSymbol::is_undefined);
        let (functions, _) = file.symbols();
        let (_, sites) = table(linux::MCOUNT_SECTIONS[0]);
        let probed = arch
            .data_model()
            .words(&sites)
            .filter_map(|site| Some(functions[functions.at(site)?].extent().start))
            .collect();
        let mut code = Self {
            arch,
            functions,
            probed,
            detours: HashMap::new(),
            sections: file
                .elf()
                .sections()
                .filter(|section| section.kind() == SectionKind::Text)
                .filter_map(load)
                .collect(),
            imports: imports
                .map(|symbol| (file.address_of(&symbol), symbol.name().unwrap_or_default().into()))
                .collect(),
        };
        let jump_entry_size = linux::jump_entry_size(arch.data_model());
        for (name, entry_size) in
            [(linux::JUMP_SECTION, jump_entry_size), (linux::EXCEPTION_SECTION, linux::EXCEPTION_ENTRY_SIZE)]
        {
            let (address, bytes) = table(name);
            code.add_detours(address, &bytes, entry_size);
        }
        code
    }

    /// Each entry of the table starts with the distances to an instruction and to its detour.
    fn add_detours(&mut self, address: u64, table: &[u8], entry_size: usize) {
        for (index, entry) in table.chunks_exact(entry_size).enumerate() {
            let start = address.wrapping_add((index * entry_size) as u64);
            if let [from, to] = self.arch.data_model().relative_table(start, &entry[..2 * size_of::<i32>()])[..] {
                self.detours.insert(from, to);
            }
        }
    }

    /// The bytes from `address` to the end of its section. They are empty if there is no text there.
    pub fn bytes_from(&self, address: u64) -> &[u8] {
        let mut parts =
            self.sections.iter().filter_map(|(start, bytes)| bytes.get(address.checked_sub(*start)? as usize..));
        parts.find(|bytes| !bytes.is_empty()).unwrap_or_default()
    }

    /// Says what is at `address`.
    pub fn target(&self, address: u64) -> Target<'_> {
        let function = self
            .functions
            .at(address)
            .map(|id| &self.functions[id])
            .filter(|function| function.extent().start == address);
        let names = match (function, self.imports.get(&address)) {
            (Some(function), _) => function.names(),
            (None, Some(name)) => std::slice::from_ref(name),
            (None, None) => return Target::Inside,
        };
        let conventions = self.arch.conventions();
        let is = |test: &dyn Fn(&str) -> bool| names.iter().any(|name| test(name));
        match () {
            () if is(&conventions.is_return_thunk) => Target::Return,
            () if is(&conventions.is_dispatcher) => Target::Unknown,
            () if is(&|name| conventions.mcount.contains(&name)) => Target::Mcount,
            () if is(&|name| name.contains(linux::COLD_SUFFIX)) => Target::Inside,
            () => Target::Function(&names[0], function),
        }
    }
}
