//! Builds the image of a synthetic kernel.

use super::assembler::{self, Exit, FUNCTION_SIZE};
use super::events::{self, EventData};
use super::memory::{CPU_NUMBER, CURRENT_TASK, IRQ_STACK_POINTER, PREEMPT_COUNT};
use super::{ARCHITECTURE, FakeMemory, types};
use crate::btf::Btf;
use crate::hooks::HOOKS;
use crate::image::Vmlinux;
use crate::symbols::{Symbol, SymbolTable};
use crate::{Kernel, MemoryReader, Probing, linux};

const TEXT: u64 = 0xffff_ffff_8100_0000;
const PAGE_SIZE: u64 = 4096;
const BANNER: &[u8] = b"Linux version 6.12.0-synthetic (guestgraph)\0";

#[derive(Clone)]
enum Ending {
    Return,
    TailCall(String),
    IndirectTailCall,
}

#[derive(Clone)]
struct FunctionSpec {
    name: String,
    has_site: bool,
    is_init: bool,
    ending: Ending,
}

/// Describes a synthetic kernel. Adding a function replaces any that has the same name.
#[derive(Clone)]
pub struct KernelBuilder {
    functions: Vec<FunctionSpec>,
    /// The contents of the `.BTF` section, if there is one.
    btf: Option<Vec<u8>>,
    has_return_sites: bool,
}

/// The kernel's memory from `TEXT` on, and its symbols.
struct Linked {
    bytes: Vec<u8>,
    symbols: SymbolTable,
    /// The addresses of the words that KASLR has to move.
    pointers: Vec<u64>,
}

impl KernelBuilder {
    /// Starts a kernel that has every capability: all the hooks and events, and the functions that mark a task's life.
    ///
    /// Hooked functions, `return_to_handler` and the interrupt entry `common_interrupt` have no mcount sites. Nor has the
    /// function `trace_NAME` that each tracepoint is in. The one system call is `mkdir`.
    pub fn linux() -> Self {
        let btf = Some(types::linux_btf(ARCHITECTURE.get().data_model().byte_order));
        let mut builder = Self { functions: Vec::new(), btf, has_return_sites: true };
        // Text before the first mcount site is never probed, so the functions that have sites come early.
        builder = builder.notrace(assembler::MCOUNT).notrace(assembler::RETURN_THUNK);
        let mut traced = vec![linux::BEFORE_INIT[0], linux::TASK_BIRTH, linux::TASK_DEATH, linux::TASK_RESUMES];
        traced.push(linux::TASK_RENAMERS[0]);
        traced.push(events::SYSCALL_FUNCTION);
        for name in traced {
            builder = builder.function(name);
        }
        let mut untraced = vec!["panic", linux::RETURN_HOOKS[0], assembler::IRQ_ENTRY];
        untraced.extend([events::SYSCALL_DISPATCHER, linux::SYSCALL_EXIT[0]]);
        untraced.extend(HOOKS.iter().map(|hook| hook.functions[0]).filter(|&name| name != "vpanic"));
        for name in untraced {
            builder = builder.notrace(name);
        }
        for event in events::tracepoints() {
            builder = builder.notrace(&events::function_of(event));
        }
        builder.init_function(linux::FIRST_FUNCTION)
    }

    fn add(self, function: FunctionSpec) -> Self {
        let mut builder = self.without(&function.name);
        builder.functions.push(function);
        builder
    }

    fn ordinary(name: &str) -> FunctionSpec {
        FunctionSpec { name: name.into(), has_site: true, is_init: false, ending: Ending::Return }
    }

    /// Adds a function that has an mcount site and returns.
    pub fn function(self, name: &str) -> Self {
        self.add(Self::ordinary(name))
    }

    /// Adds a function that has no mcount site.
    pub fn notrace(self, name: &str) -> Self {
        self.add(FunctionSpec { has_site: false, ..Self::ordinary(name) })
    }

    /// Adds a function in init text.
    pub fn init_function(self, name: &str) -> Self {
        self.add(FunctionSpec { is_init: true, ..Self::ordinary(name) })
    }

    /// Adds a function that has no return of its own, and leaves by a jump to `target`.
    pub fn tail_call(self, name: &str, target: &str) -> Self {
        self.add(FunctionSpec { ending: Ending::TailCall(target.into()), ..Self::ordinary(name) })
    }

    /// Adds a function that leaves by a jump through a register.
    pub fn indirect_tail_call(self, name: &str) -> Self {
        self.add(FunctionSpec { ending: Ending::IndirectTailCall, ..Self::ordinary(name) })
    }

    /// Removes a function.
    pub fn without(mut self, name: &str) -> Self {
        self.functions.retain(|function| function.name != name);
        self
    }

    /// Leaves out the BTF.
    pub fn without_btf(self) -> Self {
        Self { btf: None, ..self }
    }

    /// Returns the contents of the `.BTF` section, if there is one.
    pub fn btf(&self) -> Option<&[u8]> {
        self.btf.as_deref()
    }

    /// Replaces the contents of the `.BTF` section.
    pub fn with_btf(self, section: &[u8]) -> Self {
        Self { btf: Some(section.into()), ..self }
    }

    /// Cuts the BTF short.
    pub fn with_damaged_btf(mut self) -> Self {
        if let Some(btf) = &mut self.btf {
            btf.truncate(btf.len() / 2);
        }
        self
    }

    /// Makes every return a plain instruction that has no room for a probe.
    pub fn without_return_sites(self) -> Self {
        Self { has_return_sites: false, ..self }
    }

    /// Reads the kernel.
    pub fn build(&self) -> Kernel {
        let linked = self.link();
        let vmlinux = Vmlinux::raw(ARCHITECTURE, TEXT, &linked.bytes);
        let byte_order = vmlinux.arch().data_model().byte_order;
        let btf = Btf::from_section(self.btf.as_deref(), &linked.symbols, byte_order);
        Kernel::from_parts(&vmlinux, &linked.symbols, btf, crate::Reading::new(Probing::Patched))
            .expect("the synthetic image is valid")
    }

    /// The memory of the running kernel once KASLR has moved it by `slide`. It holds the image and an empty log.
    pub fn memory(&self, slide: u64) -> FakeMemory {
        let linked = self.link();
        let mut memory = FakeMemory::new(ARCHITECTURE.get().data_model());
        memory.write(TEXT + slide, &linked.bytes);
        for pointer in linked.pointers {
            let word = MemoryReader::new(&memory, memory.model).read_word(pointer + slide);
            memory.write_word(pointer + slide, word.expect("the pointer is in the image") + slide);
        }
        memory.start_log(linked.symbols.address("prb").expect("every synthetic kernel has a log") + slide);
        memory
    }

    /// Lays out text, init text and data, each on pages of its own.
    fn place_symbols(&self) -> SymbolTable {
        let mut symbols = Vec::new();
        let mut define = |name: &str, address| symbols.push(Symbol { address, name: name.into() });
        define("current_task", CURRENT_TASK);
        define("__preempt_count", PREEMPT_COUNT);
        define("cpu_number", CPU_NUMBER);
        let mut address = TEXT;
        for (bounds, is_init) in [(linux::TEXT, false), (linux::INIT_TEXT, true)] {
            let start = address;
            for function in self.functions.iter().filter(|function| function.is_init == is_init) {
                define(&function.name, address);
                address += FUNCTION_SIZE;
            }
            define(bounds.start, start);
            define(bounds.end, address);
            address = address.next_multiple_of(PAGE_SIZE);
        }
        define("prb", address);
        define("linux_banner", address + FUNCTION_SIZE);
        symbols.sort_by_key(|symbol| symbol.address);
        SymbolTable(symbols)
    }

    fn link(&self) -> Linked {
        let mut symbols = self.place_symbols();
        let address_of =
            |name: &str| symbols.address(name).unwrap_or_else(|| panic!("the kernel has no function {name}"));
        let mut bytes = vec![0; (address_of("linux_banner") - TEXT) as usize];
        bytes.extend(BANNER);
        bytes.resize(bytes.len().next_multiple_of(FUNCTION_SIZE as usize), 0);
        let data = EventData::lay_out(TEXT + bytes.len() as u64, &symbols);
        bytes.extend(&data.bytes);
        for function in &self.functions {
            let exit = match &function.ending {
                Ending::TailCall(target) => Exit::Jump(address_of(target)),
                Ending::IndirectTailCall => Exit::IndirectJump,
                Ending::Return if function.name == assembler::IRQ_ENTRY => {
                    Exit::SwitchStackAndReturn(IRQ_STACK_POINTER)
                }
                Ending::Return if function.name == linux::SYSCALL_EXIT[0] => Exit::LoadAndReturn(CURRENT_TASK),
                Ending::Return if function.name == assembler::RETURN_THUNK || !self.has_return_sites => Exit::Return,
                Ending::Return => Exit::Jump(address_of(assembler::RETURN_THUNK)),
            };
            let address = address_of(&function.name);
            let mut code = assembler::assemble(address, function.has_site.then(|| address_of(assembler::MCOUNT)), exit);
            if let Some(&callbacks) = data.callbacks.get(&function.name) {
                assembler::add_tracepoint(&mut code, address, callbacks);
            }
            bytes[(address - TEXT) as usize..][..code.len()].copy_from_slice(&code);
        }
        symbols.0.extend(data.symbols);
        symbols.0.sort_by_key(|symbol| symbol.address);
        Linked { bytes, symbols, pointers: data.pointers }
    }
}
