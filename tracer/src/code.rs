//! The guest's functions as it runs: those of the kernel, and those of the modules that are loaded now.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::OnceLock;

use guestgraph_graph::Symbol;
use guestgraph_graph::value::{Signature, Type};
use guestgraph_guest::btf::{self, Prototype, TypeIndex};
use guestgraph_guest::events::Tracepoint;
use guestgraph_guest::loaded::Module;
use guestgraph_guest::{Function, FunctionId, Kernel, SpecialCode};
use guestgraph_values::Scope;

/// A module that is loaded. The ids of its functions go on from the kernel's, and are never used again.
pub struct LoadedModule {
    /// The address of its `struct module`.
    pub address: u64,
    pub module: Module,
    pub first_function: FunctionId,
    /// The tracepoints that it defines, if the run can have events.
    pub tracepoints: Vec<Tracepoint>,
    /// Its BTF section, if it has one and the run can have values.
    pub btf: Option<Vec<u8>>,
    /// This is made from that section when it is first needed.
    pub types: OnceLock<Option<TypeIndex>>,
}

impl LoadedModule {
    /// Turns the module's own id for a function into the one that the tracer uses.
    pub fn global_id(&self, local: FunctionId) -> FunctionId {
        FunctionId(self.first_function.0 + local.0)
    }
}

/// A function of the kernel or of a module.
#[derive(Clone)]
pub struct RunningFunction<'a> {
    pub id: FunctionId,
    /// The addresses at which it runs.
    pub extent: Range<u64>,
    /// What it is, if not a real function.
    pub special_code: Option<SpecialCode>,
    pub function: &'a Function,
    pub module: Option<&'a LoadedModule>,
}

pub struct Code<'k> {
    pub kernel: &'k Kernel,
    /// How far KASLR has moved the kernel from its link address.
    pub slide: u64,
    /// Oldest first.
    pub modules: Vec<LoadedModule>,
    /// The kernel's types, which are indexed when they are first needed.
    types: OnceLock<Option<Arc<TypeIndex>>>,
    /// These two spans of link addresses rule out most return addresses without a search.
    interrupt_text_span: Range<u64>,
    return_hook_span: RangeInclusive<u64>,
}

impl<'k> Code<'k> {
    pub fn new(kernel: &'k Kernel, slide: u64) -> Self {
        let hooks = kernel.return_hooks().iter().copied();
        Self {
            kernel,
            slide,
            modules: Vec::new(),
            types: OnceLock::new(),
            interrupt_text_span: kernel.irq_span(),
            return_hook_span: hooks.clone().min().unwrap_or(u64::MAX)..=hooks.max().unwrap_or(0),
        }
    }

    fn kernel_types(&self) -> Option<&Arc<TypeIndex>> {
        self.types.get_or_init(|| self.kernel.type_index().map(Arc::new)).as_ref()
    }

    /// Returns the types that describe the functions of `module`, or without one those of the kernel.
    pub fn own_types<'a>(&'a self, module: Option<&'a LoadedModule>) -> Option<&'a TypeIndex> {
        let kernel_types = self.kernel_types()?;
        match module {
            Some(loaded) => loaded.types.get_or_init(|| kernel_types.for_module(loaded.btf.as_ref()?)).as_ref(),
            None => Some(kernel_types),
        }
    }

    /// Returns what expressions can name in `module`, or without one in the kernel.
    pub fn scope<'a>(&'a self, module: Option<&'a LoadedModule>) -> Scope<'a> {
        let types = self.own_types(module).or_else(|| self.own_types(None));
        Scope { kernel: self.kernel, types, module_variables: module.map(|loaded| &loaded.module.variables) }
    }

    /// Turns a range of the kernel's link addresses into the addresses at which it runs.
    pub fn running_range(&self, linked: Range<u64>) -> Range<u64> {
        linked.start.wrapping_add(self.slide)..linked.end.wrapping_add(self.slide)
    }

    /// Says whether `address` is one that the guest's own tracers put in place of a return address.
    #[inline(always)]
    pub fn is_guest_return_hook(&self, address: u64) -> bool {
        let linked = address.wrapping_sub(self.slide);
        self.return_hook_span.contains(&linked) && self.kernel.return_hooks().contains(&linked)
    }

    /// Says whether `address` is in code that only an interrupt runs.
    #[inline(always)]
    pub fn is_interrupt_text(&self, address: u64) -> bool {
        let linked = address.wrapping_sub(self.slide);
        self.interrupt_text_span.contains(&linked) && self.kernel.is_irq_text(linked)
    }

    /// Returns `None` for a function of a module that has been unloaded.
    pub fn function(&self, id: FunctionId) -> Option<RunningFunction<'_>> {
        if id.index() < self.kernel.functions().count() {
            let function = &self.kernel.functions()[id];
            let extent = self.running_range(function.extent());
            return Some(RunningFunction {
                id,
                extent,
                special_code: self.kernel.special_code(id),
                function,
                module: None,
            });
        }
        let loaded = self.modules.iter().rfind(|loaded| loaded.first_function.0 <= id.0)?;
        let local = FunctionId(id.0 - loaded.first_function.0);
        let special_code = *loaded.module.special_code.get(local.index())?;
        let function = &loaded.module.functions[local];
        Some(RunningFunction { id, extent: function.extent(), special_code, function, module: Some(loaded) })
    }

    pub fn function_at(&self, address: u64) -> Option<RunningFunction<'_>> {
        if let Some(id) = self.kernel.functions().at(address.wrapping_sub(self.slide)) {
            return self.function(id);
        }
        let loaded = self.modules.iter().find(|loaded| loaded.module.contains(address))?;
        self.function(loaded.global_id(loaded.module.functions.at(address)?))
    }

    pub fn special_code_at(&self, address: u64) -> Option<SpecialCode> {
        self.function_at(address)?.special_code
    }

    /// Describes an address as the kernel's own backtraces do: `function+0x1f [module]`.
    pub fn describe(&self, address: u64) -> Option<String> {
        let found = self.function_at(address)?;
        let module = found.module.map(|loaded| format!(" [{}]", loaded.module.name)).unwrap_or_default();
        Some(format!("{}+{:#x}{module}", found.function.name(), address - found.extent.start))
    }

    /// Does the same, but without the offset at the start of a function.
    pub fn symbol_at(&self, address: u64) -> Option<String> {
        Some(self.describe(address)?.replace("+0x0", ""))
    }

    /// Returns a function's prototype, if BTF describes the function.
    pub fn prototype(&self, id: FunctionId) -> Option<Prototype> {
        let found = self.function(id)?;
        self.own_types(found.module)?.of_function(found.function)
    }

    /// Describes a function as the trace stores it, but without its signature.
    pub fn untyped_symbol(&self, id: FunctionId) -> Symbol {
        let Some(found) = self.function(id) else { return Symbol { name: "<unloaded>".into(), ..Symbol::default() } };
        let names = found.function.names();
        Symbol {
            name: names[0].clone(),
            aliases: names[1..].to_vec(),
            module: found.module.map(|loaded| loaded.module.name.clone()),
            address: found.extent.start,
            sympos: found.function.sympos(),
            file: found.function.file().map(String::from),
            ..Symbol::default()
        }
    }
}

pub fn stored_signature(prototype: Prototype) -> Signature {
    let parameters = prototype.parameters.into_iter().map(|parameter| (parameter.name, stored_type(parameter.kind)));
    Signature { parameters: parameters.collect(), result: stored_type(prototype.result) }
}

fn stored_type(kind: btf::Type) -> Type {
    match kind {
        btf::Type::Void => Type::Void,
        btf::Type::Struct(bytes) => Type::Struct(bytes),
        btf::Type::Unreadable => Type::Unreadable,
        btf::Type::Bool => Type::Bool,
        btf::Type::Pointer => Type::Pointer,
        btf::Type::Signed(bytes) => Type::Signed(bytes),
        btf::Type::Unsigned(bytes) => Type::Unsigned(bytes),
        btf::Type::Enum(bytes, names) => Type::Enum(bytes, names),
    }
}
