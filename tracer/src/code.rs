//! The guest's functions as it runs: those of the kernel, and those of the modules that are loaded now.

use std::ops::{Range, RangeInclusive};

use guestgraph_graph::Symbol;
use guestgraph_graph::value::{Signature, Type};
use guestgraph_guest::btf::{self, Prototype, Prototypes};
use guestgraph_guest::loaded::Module;
use guestgraph_guest::{Function, FunctionId, Kernel, SpecialCode};

/// A module that is loaded. The ids of its functions go on from the kernel's, and are never used again.
pub struct LoadedModule {
    /// The address of its `struct module`.
    pub address: u64,
    pub module: Module,
    pub first_function: FunctionId,
    /// The prototypes of its functions, if values are recorded and it has BTF.
    pub prototypes: Option<Prototypes>,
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
    function: &'a Function,
    module: Option<&'a LoadedModule>,
}

pub struct Code<'k> {
    pub kernel: &'k Kernel,
    /// How far KASLR has moved the kernel from its link address.
    pub slide: u64,
    /// Oldest first.
    pub modules: Vec<LoadedModule>,
    /// The prototypes of the kernel's functions, if values are recorded and it has BTF.
    prototypes: Option<Prototypes>,
    /// These two spans of link addresses rule out most return addresses without a search.
    interrupt_text_span: Range<u64>,
    return_hook_span: RangeInclusive<u64>,
}

impl<'k> Code<'k> {
    pub fn new(kernel: &'k Kernel, slide: u64, needs_prototypes: bool) -> Self {
        let hooks = kernel.return_hooks().iter().copied();
        Self {
            kernel,
            slide,
            modules: Vec::new(),
            prototypes: if needs_prototypes { kernel.prototypes() } else { None },
            interrupt_text_span: kernel.irq_span(),
            return_hook_span: hooks.clone().min().unwrap_or(u64::MAX)..=hooks.max().unwrap_or(0),
        }
    }

    pub fn has_prototypes(&self) -> bool {
        self.prototypes.is_some()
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
    fn function(&self, id: FunctionId) -> Option<RunningFunction<'_>> {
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

    /// Returns a function's prototype, if values are recorded and BTF describes the function.
    pub fn prototype(&self, id: FunctionId) -> Option<Prototype> {
        let found = self.function(id)?;
        found.module.map_or(&self.prototypes, |loaded| &loaded.prototypes).as_ref()?.of_function(found.function)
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
            signature: None,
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
