//! Turns addresses and functions into the trace's symbols. The trace gets only the symbols that it uses.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use guestgraph_graph::builder::{Position, Sink};
use guestgraph_graph::value::Value;
use guestgraph_graph::{Kind, Location, Record, Symbol, SymbolId};
use guestgraph_guest::FunctionId;
use guestgraph_guest::btf::{Parameter, Prototype, Type};
use guestgraph_values::{Data, Reader};
use rustc_hash::FxHashMap;

use crate::capture::Capture;
use crate::code::{Code, stored_signature};
use crate::output::Output;
use crate::recipes::Recipes;
use crate::target::{Hit, HostSymbols};

/// A kernel has fewer call sites than this, so further return addresses are a guest's inventions.
const MAX_CACHED_CALLERS: usize = 1 << 20;

/// What an exit has fetched for the calls that end there.
#[derive(Clone, Copy)]
pub struct ExitExtras {
    pub site: Option<u64>,
    /// Whether [`Symbolizer::data`] holds what it has read.
    pub has_data: bool,
}

/// What one thread has looked up so far.
#[derive(Default)]
pub struct Lookups {
    /// The symbol of each function, indexed by [`FunctionId`].
    function_symbols: Vec<Option<SymbolId>>,
    /// The [`argument_order`] of each function that needs one.
    argument_orders: FxHashMap<FunctionId, Vec<Range<usize>>>,
    /// The location of each return address.
    callers: FxHashMap<u64, Location>,
}

/// An [`Output`] that can name the guest's code and knows each call's values, as the graph's builder needs it to.
pub struct Symbolizer<'k> {
    pub output: Output,
    /// These three are shared with forks, for as long as there are any.
    code: Arc<Code<'k>>,
    capture: Arc<Capture<'k>>,
    /// The symbol of each function that has one in the trace.
    defined: Arc<Mutex<FxHashMap<FunctionId, SymbolId>>>,
    /// What the latest hit has read, if that was worth parsing.
    pub data: Data,
    /// This is set while the builder handles an exit that has fetched more than a result.
    pub exit_extras: Option<ExitExtras>,
    lookups: Lookups,
    host: Option<Box<dyn HostSymbols>>,
    /// The symbol of each host function that has one in the trace, by the function's start.
    host_function_symbols: FxHashMap<u64, SymbolId>,
}

/// Says which of a call's fetched words make up each word that the trace stores, in the order that a
/// [`guestgraph_graph::value::Signature`] describes. Those are two for an integer that is wider than the guest's registers.
/// Returns `None` if the fetched words can be stored as they are.
fn argument_order(prototype: &Prototype) -> Option<Vec<Range<usize>>> {
    let single = |index: usize| index..index + 1;
    let (mut order, mut further) = (Vec::new(), Vec::new());
    for Parameter { kind, words, .. } in &prototype.parameters {
        if matches!(kind, Type::Struct(_) | Type::Unreadable) {
            // A parameter that has no words still takes a place, whose contents mean nothing.
            order.push(single(if words.is_empty() { 0 } else { words.start }));
            further.extend(words.clone().skip(1).map(single));
        } else {
            order.push(words.clone());
        }
    }
    order.extend(further);
    (!order.iter().cloned().eq((0..order.len()).map(single))).then_some(order)
}

/// Gives access to what the main recorder shares with its lanes.
pub fn unshared<T>(shared: &mut Arc<T>) -> &mut T {
    Arc::get_mut(shared).expect("no lane outlives its drain")
}

impl<'k> Symbolizer<'k> {
    pub fn new(output: Output, code: Code<'k>, capture: Capture<'k>) -> Self {
        Self {
            output,
            code: code.into(),
            capture: capture.into(),
            defined: Arc::default(),
            data: Data::default(),
            exit_extras: None,
            lookups: Lookups::default(),
            host: None,
            host_function_symbols: FxHashMap::default(),
        }
    }

    /// Returns a symbolizer for another thread. Nothing that the two share may change until that has been taken apart.
    pub fn fork(&self, output: Output, lookups: Lookups) -> Self {
        Self {
            output,
            code: self.code.clone(),
            capture: self.capture.clone(),
            defined: self.defined.clone(),
            data: Data::default(),
            exit_extras: None,
            lookups,
            host: None,
            host_function_symbols: FxHashMap::default(),
        }
    }

    pub fn into_parts(self) -> (Output, Lookups) {
        (self.output, self.lookups)
    }

    #[inline(always)]
    pub fn code(&self) -> &Code<'k> {
        &self.code
    }

    pub fn capture(&self) -> &Capture<'k> {
        &self.capture
    }

    pub fn capture_mut(&mut self) -> &mut Capture<'k> {
        self.code_and_capture().1
    }

    pub fn code_and_capture(&mut self) -> (&Code<'k>, &mut Capture<'k>) {
        (&self.code, unshared(&mut self.capture))
    }

    /// Lets modules be added or removed, after which an address may mean another function.
    pub fn code_mut(&mut self) -> &mut Code<'k> {
        self.lookups.callers.clear();
        unshared(&mut self.code)
    }

    /// Parses what a hit has read.
    #[inline]
    pub fn parse(&mut self, recipes: &Recipes, hit: &Hit<'_>) {
        self.capture.reads.parse(&recipes.get(hit.recipe).reads, hit.emitted, &mut self.data);
    }

    /// Returns the values of the hit that was parsed last.
    pub fn read_values<T: FromIterator<Value>>(&self, readers: &[Reader]) -> T {
        readers.iter().map(|reader| reader.value(&self.data, &|address| self.code.symbol_at(address))).collect()
    }

    /// Makes [`Self::locate_in_host`] give names. The symbols are read only once.
    pub fn load_host_symbols(&mut self, read: impl FnOnce() -> Box<dyn HostSymbols>) {
        self.host.get_or_insert_with(read);
    }

    /// Locates the address of one of the guest's instructions.
    pub fn locate(&mut self, address: u64) -> Location {
        self.locate_in_function_at(address, address)
    }

    /// Locates an address that follows an instruction, in the function that holds that instruction. A call that never
    /// returns can be its function's last instruction, so its return address can lie in the next function.
    pub fn locate_after_instruction(&mut self, address: u64) -> Location {
        self.locate_in_function_at(address.wrapping_sub(1), address)
    }

    fn locate_in_function_at(&mut self, inside: u64, address: u64) -> Location {
        let Some(function) = self.code.function_at(inside) else {
            return Location { symbol: None, offset: address };
        };
        let offset = address.wrapping_sub(function.extent.start);
        let id = function.id;
        Location { symbol: Some(self.function(id.0)), offset }
    }

    /// Locates an address in the host's own code.
    pub fn locate_in_host(&mut self, address: u64) -> Location {
        if let Some(host) = &self.host
            && let Some(start) = host.function_start(address)
        {
            let define = || self.output.writer().define(host.symbol(start));
            let symbol = *self.host_function_symbols.entry(start).or_insert_with(define);
            return Location { symbol: Some(symbol), offset: address - start };
        }
        Location { symbol: None, offset: address }
    }

    #[cold]
    fn define_function(&mut self, function: FunctionId) -> SymbolId {
        let settings = self.capture.settings;
        let prototype = if settings.arguments || settings.results { self.code.prototype(function) } else { None };
        if let Some(order) = prototype.as_ref().and_then(argument_order) {
            self.lookups.argument_orders.insert(function, order);
        }
        let define = || {
            let mut symbol =
                Symbol { signature: prototype.map(stored_signature), ..self.code.untyped_symbol(function) };
            if let Some(plan) = self.capture.plan(function) {
                symbol.values.clone_from(&plan.values.columns);
                symbol.syscall.clone_from(&plan.values.syscall);
            }
            self.output.writer().define(symbol)
        };
        let symbol =
            *self.defined.lock().unwrap_or_else(PoisonError::into_inner).entry(function).or_insert_with(define);

        let symbols = &mut self.lookups.function_symbols;
        symbols.resize(symbols.len().max(function.index() + 1), None);
        symbols[function.index()] = Some(symbol);
        symbol
    }

    #[inline(never)]
    fn add_exit_extras(&mut self, function: FunctionId, at: &Position, extras: ExitExtras) {
        if let Some(site) = extras.site {
            let location = self.locate(site);
            self.output.push(at.record(Kind::ExitSite(location)));
        }
        let capture = &self.capture;
        let Some(plan) = capture.plan(function).filter(|_| extras.has_data) else { return };
        if !plan.values.at_return.is_empty() {
            self.output.push(at.record(Kind::ReturnValues(self.read_values(&plan.values.at_return))));
        }
        // A system call is shown with its result, whether or not those of other calls are recorded.
        let returns = capture.syscall_returns.filter(|_| plan.values.syscall.is_some() && at.result.is_none());
        if let Some(result) = returns.and_then(|returns| self.data.number(returns.result)) {
            self.output.push(at.record(Kind::Result(result)));
        }
    }

    #[cold]
    fn look_up_caller(&mut self, return_address: u64) -> Location {
        if self.lookups.callers.len() >= MAX_CACHED_CALLERS {
            self.lookups.callers.clear();
        }
        let location = self.locate_after_instruction(return_address);
        self.lookups.callers.insert(return_address, location);
        location
    }
}

impl Sink for Symbolizer<'_> {
    #[inline(always)]
    fn function(&mut self, site: u32) -> SymbolId {
        match self.lookups.function_symbols.get(site as usize) {
            Some(&Some(symbol)) => symbol,
            _ => self.define_function(FunctionId(site)),
        }
    }

    #[inline(always)]
    fn caller(&mut self, return_address: u64) -> Location {
        match self.lookups.callers.get(&return_address) {
            Some(&location) => location,
            None => self.look_up_caller(return_address),
        }
    }

    fn arguments(&mut self, site: u32, words: &[u64]) -> Arc<[u64]> {
        match self.lookups.argument_orders.get(&FunctionId(site)) {
            Some(order) => {
                let join =
                    |halves: &[u64]| halves.iter().copied().reduce(|high, low| high << 32 | u64::from(low as u32));
                order.iter().map_while(|indices| join(words.get(indices.clone())?)).collect()
            }
            None => words.into(),
        }
    }

    fn values(&mut self, site: u32) -> Option<Arc<[Value]>> {
        let readers = &self.capture.plan(FunctionId(site))?.values.at_entry;
        (!readers.is_empty()).then(|| self.read_values(readers))
    }

    #[inline(always)]
    fn returns(&mut self, site: u32, at: &Position) {
        if let Some(extras) = self.exit_extras {
            self.add_exit_extras(FunctionId(site), at, extras);
        }
    }

    #[inline(always)]
    fn push(&mut self, record: Record) {
        self.output.push(record);
    }
}
