//! PowerPC, in both word sizes and both byte orders.

mod arguments;
mod instruction;
mod tracepoints;

use super::tracking::Tracker;
use super::{
    Arch, ArgumentPlace, ArgumentShape, Code, Conventions, Requirement, SavedRegisters, SyscallConventions,
    SyscallExit, Transfer,
};
use crate::capabilities::UNKNOWN_RELEASE;
use crate::events::{Probes, Targets, TracepointBranch};
use crate::sites::{EntrySites, SiteFinder};
use crate::tasks::{CurrentTask, TaskVariables};
use crate::{ByteOrder, DataModel, Memory, MemoryReader, Prologue, Site, Types, linux};

/// `R_PPC_RELATIVE` and `R_PPC64_RELATIVE` have the same number.
const RELATIVE_RELOCATION: u64 = 22;
/// Under ELFv2, a function that needs `r2` sets it up with this many bytes of code. Most callers skip those.
const GLOBAL_ENTRY_LEN: u64 = 2 * instruction::LEN;
/// At most that code, `mflr r0` and a store of `r0` come before a site that precedes the prologue.
const MAX_SITE_OFFSET: u64 = GLOBAL_ENTRY_LEN + 2 * instruction::LEN;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Abi {
    /// The ABI of 32-bit kernels.
    SystemV,
    /// A pointer to a function leads to a descriptor, and the symbol of its code starts with a dot.
    ElfV1,
    ElfV2,
}

pub struct PowerPc {
    name: &'static str,
    abi: Abi,
    byte_order: ByteOrder,
}

pub const LITTLE_ENDIAN: PowerPc = PowerPc { name: "ppc64le", abi: Abi::ElfV2, byte_order: ByteOrder::Little };
pub const ELF_V2: PowerPc = PowerPc { name: "ppc64", abi: Abi::ElfV2, byte_order: ByteOrder::Big };
pub const ELF_V1: PowerPc = PowerPc { abi: Abi::ElfV1, ..ELF_V2 };
pub const NARROW: PowerPc = PowerPc { name: "ppc", abi: Abi::SystemV, ..ELF_V2 };

const SYSCALLS: SyscallConventions = SyscallConventions {
    prefix: "sys_",
    is_prefix_shared: true,
    compat_prefixes: &["compat_sys_"],
    other_prefixes: &[],
    tables: &["sys_call_table", "compat_sys_call_table"],
    dispatchers: &["system_call_exception"],
    saved_registers: SavedRegisters::PointedToBy("thread.regs"),
    // This is `TIF_32BIT`.
    compat_dispatchers: &[],
    register_names: &[],
    compat_flag: Some(("thread_info.flags", 1 << 20)),
    exit: SyscallExit::EntryOf("syscall_exit_prepare"),
    number: ("gpr", 0),
    result: None,
    arguments: [("orig_gpr3", 0), ("gpr", 4), ("gpr", 5), ("gpr", 6), ("gpr", 7), ("gpr", 8)],
    compat_arguments: None,
};

const CONVENTIONS: Conventions = Conventions {
    boot_parameters: "console=hvc0 panic=-1",
    console: (229, 0),
    requirements: &[
        Requirement { symbol: "pSeries_setup_arch", purpose: "QEMU's pseries machine", config: "CONFIG_PPC_PSERIES=y" },
        Requirement { symbol: "radix__early_init_mmu", purpose: "the radix MMU", config: "CONFIG_PPC_RADIX_MMU=y" },
        Requirement {
            symbol: "prom_init",
            purpose: "booting from Open Firmware",
            config: "CONFIG_PPC_OF_BOOT_TRAMPOLINE=y",
        },
    ],
    mcount: &["_mcount"],
    context_switch: &["_switch"],
    cpu_start_up: &[],
    page_tables: "process_tb",
    direct_map: None,
    per_cpu_base: None,
    syscalls: SYSCALLS,
    is_return_thunk: |name| name.starts_with("_restgpr"),
    is_dispatcher: |name| name.starts_with("__SCT__") || name.starts_with("_savegpr") || name.contains("_branch."),
    is_stub,
    must_stay_whole: |_| false,
    is_irq_entry,
};

const CONVENTIONS_32: Conventions = Conventions {
    boot_parameters: "console=ttyS0 panic=-1 nokaslr",
    console: (4, 64),
    requirements: &[Requirement {
        symbol: "qemu_e500_setup_arch",
        purpose: "QEMU's ppce500 machine",
        config: "CONFIG_PPC_85xx=y, CONFIG_PPC_E500MC=y and CONFIG_PPC_QEMU_E500=y",
    }],
    page_tables: "swapper_pg_dir",
    syscalls: SyscallConventions { compat_flag: None, ..SYSCALLS },
    ..CONVENTIONS
};

fn is_stub(name: &str) -> bool {
    const PREFIXES: &str = "exc_real_ exc_virt_ masked_ interrupt_return fast_interrupt_return fast_exception_return ret_from_ \
                            prepare_transfer_to_handler transfer_to_syscall system_call_common system_call_vectored";
    // Entry code calls the fallbacks before it has moved the stack pointer.
    const SUFFIXES: [&str; 4] = ["_common_virt", "_common_real", "_flush_fallback", "_barrier_fallback"];
    PREFIXES.split(' ').any(|prefix| name.starts_with(prefix)) || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Each of these has the compiler's own name, or that with the underscores of the macro that defines it.
fn is_irq_entry(name: &str) -> bool {
    matches!(
        name.trim_start_matches('_'),
        "timer_interrupt"
            | "do_IRQ"
            | "do_irq"
            | "doorbell_exception"
            | "performance_monitor_exception_async"
            | "replay_soft_interrupts"
    )
}

impl PowerPc {
    fn instructions(&self, code: Code<'_>) -> impl Iterator<Item = (u64, u32)> {
        code.fixed_width_instructions(self.data_model())
    }

    /// Finds the offset of `__current` in `struct paca_struct` without types, where `gettid` loads it as an argument.
    fn current_task_in_code(&self, finder: &SiteFinder<'_>) -> Option<u64> {
        /// This is `ld r3, 0(r13)`.
        const LOAD_FROM_PACA: u32 = 0xe86d_0000;
        let functions = finder.functions.iter().filter(|(_, function)| function.name().ends_with("sys_gettid"));
        let mut instructions = functions.flat_map(|(id, _)| self.instructions(finder.code(id)));
        instructions.find_map(|(_, word)| (word & 0xffff_8003 == LOAD_FROM_PACA).then_some((word & 0xffff).into()))
    }
}

impl Arch for PowerPc {
    fn name(&self) -> &'static str {
        self.name
    }

    fn data_model(&self) -> DataModel {
        DataModel { byte_order: self.byte_order, word_size: if self.abi == Abi::SystemV { 4 } else { 8 } }
    }

    fn site_len(&self) -> u64 {
        instruction::LEN
    }

    fn argument_registers(&self) -> &'static [&'static str] {
        &["r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10"]
    }

    fn locate_arguments(&self, arguments: &[ArgumentShape], result: ArgumentShape) -> Vec<Option<ArgumentPlace>> {
        arguments::locate(self.abi, arguments, result)
    }

    fn has_result_in_register(&self, result: ArgumentShape) -> bool {
        let is_split = self.byte_order == ByteOrder::Big && result.size as usize > self.data_model().word_size;
        !result.is_floating && !is_split && !arguments::is_returned_in_memory(self.abi, result)
    }

    /// Above the stack pointer are the caller's linkage words, and with 64 bits a place for each argument register.
    fn stack_argument_offset(&self, index: usize) -> i32 {
        let reserved_words = match self.abi {
            Abi::SystemV => 2,
            Abi::ElfV1 => 6 + 8,
            Abi::ElfV2 => 4 + 8,
        };
        (((1 + reserved_words + index) * self.data_model().word_size) as u32).cast_signed()
    }

    fn has_function_descriptors(&self) -> bool {
        self.abi == Abi::ElfV1
    }

    fn entry_offsets(&self) -> &'static [u64] {
        if self.abi == Abi::ElfV2 { &[0, GLOBAL_ENTRY_LEN] } else { &[0] }
    }

    fn entry_point(&self, function: Code<'_>) -> u64 {
        // These are `addis r2, r12, 0`, `lis r2, 0` and `ld r2, 0(r12)`.
        let sets_up_r2 = |(_, first): (u64, u32)| matches!(first >> 16, 0x3c4c | 0x3c40 | 0xe84c);
        let has_two_entries = self.abi == Abi::ElfV2 && self.instructions(function).next().is_some_and(sets_up_r2);
        function.address + if has_two_entries { GLOBAL_ENTRY_LEN } else { 0 }
    }

    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool {
        let before =
            MemoryReader::new(memory, self.data_model()).read_u32(return_address.wrapping_sub(instruction::LEN));
        before.is_some_and(instruction::is_call)
    }

    fn conventions(&self) -> &'static Conventions {
        if self.abi == Abi::SystemV { &CONVENTIONS_32 } else { &CONVENTIONS }
    }

    fn relative_relocation(&self) -> Option<u64> {
        Some(RELATIVE_RELOCATION)
    }

    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites {
        let mut sites = finder.sites_at(finder.mcount_table().unwrap_or_else(|| finder.calls_to_mcount()));
        let is_before_prologue =
            |site: &Site| site.address - finder.functions[site.function].extent().start <= MAX_SITE_OFFSET;
        // The linker keeps the code of an overridden weak function and drops its symbol, so its site seems to be a later one in
        // the function before it. Such a site never runs.
        if 2 * sites.iter().filter(|site| is_before_prologue(site)).count() < sites.len() {
            sites.retain(|site| {
                let mut before = self.instructions(finder.code(site.function)).take_while(|&(at, _)| at < site.address);
                !before.any(|(_, word)| instruction::ends_flow(word))
            });
            sites.dedup_by_key(|site| site.function);
            return EntrySites { sites, prologue: Prologue::Classic };
        }
        // It stays in the list if the kernel's ftrace lists it too.
        if finder.symbols.address(linux::WEAK_SITE_CHECK).is_some() {
            sites.retain(is_before_prologue);
        }
        EntrySites { sites, prologue: Prologue::Fentry }
    }

    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
        for (address, word) in self.instructions(function) {
            if let Some(transfer) = instruction::transfer(address, word) {
                visit(address, transfer);
            }
        }
    }

    /// With 32 bits the current task is in `r2`. With 64, `r13` is the per-CPU base, and points to a `struct paca_struct`.
    fn task_variables(&self, finder: &SiteFinder<'_>, types: &dyn Types) -> TaskVariables {
        if self.abi == Abi::SystemV {
            return TaskVariables::only_current(Ok(CurrentTask::Register(2)));
        }
        let offset =
            types.offset("paca_struct", "__current").or_else(|error| self.current_task_in_code(finder).ok_or(error));
        TaskVariables::only_current(
            offset.map(CurrentTask::PerCpu).map_err(|error| error.into_missing(UNKNOWN_RELEASE)),
        )
    }

    fn find_tracepoints(&self, memory: &dyn Memory, function: Code<'_>, targets: &Targets, probes: &mut Probes) {
        tracepoints::find(self.data_model(), memory, function, targets, probes);
    }

    fn find_inlined_iterator(&self, function: Code<'_>, branch: TracepointBranch, probes: &mut Probes) {
        Tracker {
            instructions: &tracepoints::INSTRUCTIONS,
            model: self.data_model(),
            function,
            is_running: branch.is_running,
        }
        .find_inlined_iterator(branch, probes);
    }

    fn static_branch(&self, _: &dyn Memory, address: u64, target: Option<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; instruction::LEN as usize];
        let word = target.map_or(Some(instruction::NOP), |target| instruction::jump(address, target))?;
        self.byte_order.write(word.into(), &mut bytes);
        Some(bytes)
    }
}
