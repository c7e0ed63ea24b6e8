//! Finds the source lines of a trace's calls, returns and branches in DWARF.
//!
//! An instruction's line is looked up. A return's is not so simple, since a compiler gives most of a function's `return`
//! statements one epilogue, whose line is the closing brace. So `paths` follows every way through the function's code that
//! agrees with the call's [`Trail`], and `returns` picks the line that each of those ways has left by.
//!
//! The crate opens no files. It works on the bytes that it is given.

#![forbid(unsafe_code)]

mod arch;
mod body;
mod dwarf;
mod paths;
mod returns;

use guestgraph_graph::lines::Site;
use guestgraph_graph::{Location, Resolver, Symbol, Symbols, Trail};
use guestgraph_guest::{Function, ObjectCode};
use rustc_hash::FxHashMap;

use self::body::Body;
pub use self::dwarf::Dwarf;
use self::paths::{Evidence, Exit};

/// KASLR moves the kernel by a multiple of this.
const PAGE_SIZE: u64 = 4096;

/// The code of a kernel or of one module, with its DWARF.
pub struct Object {
    code: ObjectCode,
    dwarf: Dwarf,
    /// The start of each function that has each name, in order.
    by_name: FxHashMap<String, Vec<u64>>,
    /// By the function's start.
    bodies: FxHashMap<u64, Option<Body>>,
}

impl Object {
    /// Joins code and DWARF that have the same addresses.
    pub fn new(code: ObjectCode, dwarf: Dwarf) -> Self {
        let mut by_name = FxHashMap::<String, Vec<u64>>::default();
        for (_, function) in code.functions.iter() {
            function
                .names()
                .iter()
                .for_each(|name| by_name.entry(name.clone()).or_default().push(function.extent().start));
        }
        Self { code, dwarf, by_name, bodies: FxHashMap::default() }
    }

    /// Returns the DWARF.
    pub fn dwarf(&self) -> &Dwarf {
        &self.dwarf
    }

    /// Returns each function that has a source file, with that file.
    pub fn files(&self) -> impl Iterator<Item = (&Function, String)> {
        self.code
            .functions
            .iter()
            .filter_map(|(_, function)| Some((function, self.dwarf.file(function.extent().start)?)))
    }

    /// Returns the address here of a function of the running guest, unless that is in doubt.
    fn address_of(&self, symbol: &Symbol) -> Option<u64> {
        let namesakes = self.by_name.get(&symbol.name)?;
        let numbered = (1..).zip(namesakes).filter(|&(number, _)| symbol.sympos.is_none_or(|sympos| sympos == number));
        // A loader packs a module's sections, and in an order of its own.
        let is_in_one_section =
            self.code.bytes_from(namesakes[0]).len() as u64 > namesakes[namesakes.len() - 1] - namesakes[0];
        let fits = |address: u64| match symbol.module {
            Some(_) => is_in_one_section,
            None => address.abs_diff(symbol.address).is_multiple_of(PAGE_SIZE),
        };
        match Vec::from_iter(numbered.map(|(_, &address)| address).filter(|&address| fits(address)))[..] {
            [address] => Some(address),
            _ => None,
        }
    }
}

/// Says whether the filter records the calls of a function of this module, or else of the kernel.
pub type IsRecorded = Box<dyn Fn(&Function, Option<&str>) -> bool + Send>;
/// Reads the module of this name, given the kernel's DWARF.
pub type LoadModule = Box<dyn FnMut(&str, &Dwarf) -> Option<Object> + Send>;

/// The source of a kernel and of its modules.
pub struct Sources {
    kernel: Object,
    modules: FxHashMap<String, Option<Object>>,
    load_module: LoadModule,
    is_recorded: IsRecorded,
}

impl Sources {
    /// A way through a function is ruled out if it makes a call that `is_recorded`, and that the trace does not have.
    pub fn new(kernel: Object, load_module: LoadModule, is_recorded: IsRecorded) -> Self {
        Self { kernel, modules: FxHashMap::default(), load_module, is_recorded }
    }

    fn object_of(&mut self, symbol: &Symbol) -> Option<&mut Object> {
        let Some(module) = &symbol.module else { return Some(&mut self.kernel) };
        self.modules.entry(module.clone()).or_insert_with(|| (self.load_module)(module, &self.kernel.dwarf)).as_mut()
    }

    /// Whether a trace would have a call from `module`, or else from the kernel, of the function `name`.
    fn would_record(&self, object: &Object, module: Option<&str>, name: &str, own: Option<&Function>) -> bool {
        let in_kernel = || {
            let &[address] = &self.kernel.by_name.get(name)?[..] else { return None };
            Some((&self.kernel, &self.kernel.code.functions[self.kernel.code.functions.at(address)?], None))
        };
        own.map(|function| (object, function, module)).or_else(in_kernel).is_some_and(|(object, function, module)| {
            object.code.probed.contains(&function.extent().start) && (self.is_recorded)(function, module)
        })
    }
}

impl Resolver for Sources {
    fn source_root(&self) -> String {
        self.kernel.dwarf.root().into()
    }

    fn file_of(&mut self, function: &Symbol) -> Option<String> {
        let object = self.object_of(function)?;
        object.dwarf.file(object.address_of(function)?)
    }

    fn site(&mut self, function: &Symbol, offset: u64) -> Option<Site> {
        let object = self.object_of(function)?;
        let start = object.address_of(function)?;
        let address = start
            .checked_add(offset)
            .filter(|&address| object.code.functions.at(address) == object.code.functions.at(start))?;
        Site::new(&object.dwarf.lines(address))
    }

    fn return_site(&mut self, symbols: &Symbols, trail: &Trail) -> Option<Site> {
        let function = &symbols[trail.function];
        let object = self.object_of(function)?;
        let start = object.address_of(function)?;
        let Object { code, dwarf, bodies, by_name } = object;
        let cold_part = by_name.get(&format!("{}.cold", function.name)).map(Vec::as_slice).unwrap_or_default();
        bodies.entry(start).or_insert_with(|| Body::read(code, dwarf, start, cold_part));

        let module = function.module.as_deref();
        let object = module.map_or(Some(&self.kernel), |module| self.modules[module].as_ref())?;
        let body = object.bodies[&start].as_ref()?;
        let own_address = |location: Location| {
            let symbol = Some(&symbols[location.symbol?]).filter(|symbol| symbol.module == function.module)?;
            object.address_of(symbol)?.checked_add(location.offset)
        };
        let last_call = match trail.last_call {
            Some((location, outcome)) => Some((own_address(location)?, outcome)),
            None => None,
        };
        let exit = match trail.exit.map(|exit| own_address(exit).filter(|&address| body.contains(address))) {
            _ if let Some(callee) = trail.tail_callee => Exit::TailCall(Some(&symbols[callee].name)),
            Some(Some(address)) => Exit::At(address),
            Some(None) => Exit::TailCall(None),
            None => Exit::Unknown,
        };
        let would_record =
            |name: &str, own: Option<&Function>| !trail.may_miss_calls && self.would_record(object, module, name, own);
        let branches = trail.branches.iter().map(|&(from, to)| own_address(from).zip(own_address(to)));
        let evidence = Evidence {
            last_call,
            branches: branches.collect::<Option<_>>().unwrap_or_default(),
            exit,
            result: trail.result,
            would_record: &would_record,
        };
        returns::find(&object.code, &object.dwarf, body, evidence)
    }
}

/// Says whether the code of this architecture can be followed, as it must be to find the line that a function returns from.
pub fn can_follow_code_of(arch: &dyn guestgraph_guest::Arch) -> bool {
    arch.name() == guestgraph_graph::Architecture::X86_64.name()
}
