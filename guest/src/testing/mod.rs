//! A synthetic Linux for tests that need no VM.
//!
//! [`KernelBuilder`] assembles code, symbols and BTF, and hands them to the same readers as a real image goes through.
//! [`FakeMemory`] lays out tasks, modules and the log in the way that the BTF describes.
//!
//! The functions here panic when they are asked for something that the kernel does not have.

mod builder;
mod events;
mod inferences;
mod memory;
mod module;
#[cfg(test)]
mod tests;
pub(crate) mod types;

pub use self::builder::KernelBuilder;
pub use self::events::{MKDIR, SYSCALL_DISPATCHER, SYSCALL_FUNCTION};
pub use self::inferences::{Inference, inferences};
pub use self::memory::{FakeMemory, FakeTask, HARDIRQ_COUNT, irq_stack_top, per_cpu_base};
pub use self::module::FakeModule;
pub use self::types::sample;
use crate::arch::Architecture;
use crate::arch::x86_64::testing as assembler;
use crate::{FunctionId, HookKind, HookSite, Kernel};

const ARCHITECTURE: Architecture = Architecture::X86_64;

/// Every combination of byte order and word size.
#[cfg(test)]
pub(crate) const DATA_MODELS: [crate::DataModel; 4] = {
    use crate::{ByteOrder, DataModel};
    [
        DataModel { byte_order: ByteOrder::Little, word_size: 8 },
        DataModel { byte_order: ByteOrder::Little, word_size: 4 },
        DataModel { byte_order: ByteOrder::Big, word_size: 8 },
        DataModel { byte_order: ByteOrder::Big, word_size: 4 },
    ]
};

/// The id of the function `name`.
pub fn function_id(kernel: &Kernel, name: &str) -> FunctionId {
    kernel.functions().named(name).unwrap_or_else(|| panic!("the kernel has no function {name}"))
}

/// The link address of the function `name`, which is that of its mcount site too.
pub fn entry_site(kernel: &Kernel, name: &str) -> u64 {
    kernel.functions()[function_id(kernel, name)].extent().start
}

/// The link address of the instruction that leaves the function `name`.
pub fn exit_site(kernel: &Kernel, name: &str) -> u64 {
    entry_site(kernel, name) + assembler::EXIT_OFFSET
}

/// A link address in the function `name` that follows a call instruction.
pub fn return_address_in(kernel: &Kernel, name: &str) -> u64 {
    entry_site(kernel, name) + assembler::RETURN_ADDRESS_OFFSET
}

/// The link addresses of the static branch of the tracepoint `name`, which has no system, and of the code that it leads to.
pub fn tracepoint_sites(kernel: &Kernel, name: &str) -> (u64, u64) {
    let branch = entry_site(kernel, &events::function_of(name));
    (branch, branch + assembler::TRACEPOINT_OFFSET)
}

/// The link address of the instruction that every system call passes as it ends.
pub fn syscall_exit_site(kernel: &Kernel) -> u64 {
    exit_site(kernel, crate::linux::SYSCALL_EXIT[0])
}

/// The site of the first hook of this kind.
pub fn hook_site(kernel: &Kernel, kind: HookKind) -> HookSite {
    let hook = kernel.found_hooks().iter().find(|hook| hook.kind == kind);
    hook.unwrap_or_else(|| panic!("the kernel has no hook {kind:?}")).site
}
