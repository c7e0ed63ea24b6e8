//! x86-64.

mod accesses;
mod arguments;
pub(crate) mod bzimage;
mod code;
mod evaluate;
mod listing;
pub(super) mod tasks;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod testing;
mod tracepoints;
mod variables;

use super::{
    Arch, ArgumentPlace, ArgumentShape, Callee, Code, Conventions, Instruction, SavedRegisters, SyscallConventions,
    SyscallExit, Transfer,
};
use crate::events::{InnerSite, Probes, Targets};
use crate::image::Vmlinux;
use crate::inferred::Access;
use crate::sites::{EntrySites, SiteFinder};
use crate::symbols::{Symbol, SymbolTable};
use crate::tasks::TaskVariables;
use crate::{ByteOrder, DataModel, HookSite, Memory, MemoryReader, Probing, Prologue, Site, Types};

const DATA_MODEL: DataModel = DataModel { byte_order: ByteOrder::Little, word_size: 8 };
/// KASLR moves the kernel by whole large pages, within the gigabyte that is set aside for it.
const SLIDE_STEP: usize = 2 << 20;
const SLIDE_LIMIT: u64 = 1 << 30;

/// - `panic=-1` resets the machine at once after a panic, which ends the run.
/// - `tsc=reliable` keeps the kernel from checking its TSC against the clock that tracing slows.
/// - `8250.nr_uarts=1` skips probes for hardware that is not there, each of which costs a VM exit.
const BOOT_PARAMETERS: &str = "console=ttyS0 panic=-1 tsc=reliable 8250.nr_uarts=1";

const PER_CPU_BASE: &str = "this_cpu_off";
const FIRST_SAVED_REGISTERS: &str = "__top_init_kernel_stack";

const CONVENTIONS: Conventions = Conventions {
    boot_parameters: BOOT_PARAMETERS,
    console: (4, 64),
    requirements: &[],
    mcount: &["__fentry__", "mcount"],
    context_switch: &["__switch_to_asm", "__switch_to"],
    cpu_start_up: &["verify_cpu", "sev_verify_cbit"],
    page_tables: "init_top_pgt",
    direct_map: Some("page_offset_base"),
    per_cpu_base: Some(PER_CPU_BASE),
    syscalls: SyscallConventions {
        prefix: "__x64_sys_",
        is_prefix_shared: false,
        compat_prefixes: &["__ia32_sys_", "__ia32_compat_sys_"],
        other_prefixes: &["__x64_compat_sys_", "__x32_compat_sys_"],
        tables: &["sys_call_table"],
        dispatchers: &["do_syscall_64", "x64_sys_call"],
        compat_dispatchers: &[
            "do_int80_emulation",
            "do_int80_syscall_32",
            "__do_fast_syscall_32",
            "do_fast_syscall_32",
        ],
        register_names: &[
            "r15", "r14", "r13", "r12", "bp", "bx", "r11", "r10", "r9", "r8", "ax", "cx", "dx", "si", "di", "orig_ax",
            "ip", "cs", "flags", "sp", "ss",
        ],
        saved_registers: SavedRegisters::OnStack(FIRST_SAVED_REGISTERS),
        compat_flag: Some(("thread_info.status", 2)),
        exit: SyscallExit::BeforeWork,
        number: ("orig_ax", 0),
        result: Some(("ax", 0)),
        arguments: [("di", 0), ("si", 0), ("dx", 0), ("r10", 0), ("r8", 0), ("r9", 0)],
        compat_arguments: Some([("bx", 0), ("cx", 0), ("dx", 0), ("si", 0), ("di", 0), ("bp", 0)]),
    },
    is_return_thunk,
    is_dispatcher,
    is_stub: |_| false,
    must_stay_whole,
    is_irq_entry,
};

fn is_return_thunk(name: &str) -> bool {
    name.ends_with("_return_thunk")
        || name.ends_with("_untrain_ret")
        || name.ends_with("_safe_ret")
        || matches!(name, "__x86_return_skl" | "__ret")
}

fn is_dispatcher(name: &str) -> bool {
    name.starts_with("__x86_indirect_") || name.starts_with("__SCT__")
}

fn must_stay_whole(name: &str) -> bool {
    const START_OF_CPU: [&str; 7] =
        ["__pi_", "startup_", "secondary_startup_", "common_startup_", "start_cpu0", "soft_restart_cpu", "pvh_start_"];
    const KEXEC_AND_HIBERNATION: [&str; 6] =
        ["relocate_kernel", "identity_mapped", "virtual_mapped", "swap_pages", "restore_image", "core_restore_code"];
    // ftrace copies these to make its trampolines, and has labels all through them.
    const FTRACE: [&str; 5] =
        ["ftrace_call", "ftrace_regs_call", "ftrace_graph_call", "ftrace_epilogue", "ftrace_stub"];
    START_OF_CPU.iter().chain(&FTRACE).any(|prefix| name.starts_with(prefix))
        || KEXEC_AND_HIBERNATION.contains(&name)
        || crate::linux::RETURN_HOOKS.contains(&name)
}

fn is_irq_entry(name: &str) -> bool {
    name.starts_with("sysvec_")
        || name.starts_with("fred_sysvec_")
        || matches!(name, "common_interrupt" | "spurious_interrupt" | "exc_nmi" | "default_do_nmi")
}

pub struct X86_64;

impl Arch for X86_64 {
    fn name(&self) -> &'static str {
        "x86_64"
    }

    fn usual_probing(&self) -> Probing {
        Probing::Patched
    }

    fn data_model(&self) -> DataModel {
        DATA_MODEL
    }

    fn site_len(&self) -> u64 {
        code::SITE_LEN
    }

    fn argument_registers(&self) -> &'static [&'static str] {
        &["rdi", "rsi", "rdx", "rcx", "r8", "r9"]
    }

    fn locate_arguments(&self, arguments: &[ArgumentShape], result: ArgumentShape) -> Vec<Option<ArgumentPlace>> {
        arguments::locate(arguments, result.size, self.argument_count())
    }

    fn entry_point(&self, function: Code<'_>) -> u64 {
        function.address + code::fentry_offset(function.bytes)
    }

    fn has_link_register(&self) -> bool {
        false
    }

    fn slot_after_call(&self, stack_pointer: u64) -> u64 {
        stack_pointer
    }

    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool {
        let start = return_address.wrapping_sub(code::MAX_CALL_LEN as u64);
        MemoryReader::new(memory, DATA_MODEL).read_array(start).is_some_and(|before| code::ends_with_call(&before))
    }

    fn return_instruction(&self) -> &'static [u8] {
        &[code::RET]
    }

    fn conventions(&self) -> &'static Conventions {
        &CONVENTIONS
    }

    fn relative_relocation(&self) -> Option<u64> {
        None
    }

    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites {
        let mut addresses = finder.mcount_table().unwrap_or_else(|| finder.calls_to_mcount());
        addresses.retain(|&address| code::is_mcount_site(finder.vmlinux.bytes_from(address)));
        let mut sites = finder.sites_at(addresses);

        let is_fentry = |site: &Site| site.address == self.entry_point(finder.code(site.function));
        // The linker keeps the code of an overridden weak function and drops its symbol, so its site seems to be a
        // later one in the function before it. Both branches drop such sites.
        if 2 * sites.iter().filter(|site| is_fentry(site)).count() >= sites.len() {
            sites.retain(is_fentry);
            EntrySites { sites, prologue: Prologue::Fentry }
        } else {
            sites.dedup_by_key(|site| site.function);
            EntrySites { sites, prologue: Prologue::Classic }
        }
    }

    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
        code::for_each_transfer(function, visit);
    }

    fn instructions(&self, function: Code<'_>) -> Vec<Instruction> {
        listing::instructions(function)
    }

    fn accesses(&self, function: Code<'_>, arguments: &[u64]) -> Vec<Access> {
        accesses::accesses(function, arguments)
    }

    fn recover_symbols(&self, vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Vec<Symbol> {
        if symbols.address(crate::linux::FIRST_TASK).is_some() {
            Vec::new()
        } else {
            variables::recover(vmlinux, symbols)
        }
    }

    fn task_variables(&self, finder: &SiteFinder<'_>, _: &dyn Types) -> TaskVariables {
        tasks::variables(finder)
    }

    fn possible_slides(&self) -> Vec<u64> {
        (0..SLIDE_LIMIT).step_by(SLIDE_STEP).collect()
    }

    fn hook_site(&self, function: Code<'_>, callee: &dyn Fn(u64) -> Callee) -> Option<HookSite> {
        code::hook_site(function, callee)
    }

    fn first_unpatched_instruction(&self, function: Code<'_>) -> Option<u64> {
        code::first_unpatched_instruction(function)
    }

    fn find_tracepoints(&self, _: &dyn Memory, function: Code<'_>, targets: &Targets, probes: &mut Probes) {
        tracepoints::find(function, targets, probes);
    }

    fn static_branch(&self, memory: &dyn Memory, address: u64, target: Option<u64>) -> Option<Vec<u8>> {
        tracepoints::static_branch(memory, address, target)
    }

    fn sole_argument(&self, function: Code<'_>, is_wanted: &dyn Fn(u64) -> bool) -> Option<u64> {
        tracepoints::sole_argument(function, is_wanted)
    }

    fn first_per_cpu_load(&self, function: Code<'_>) -> Option<InnerSite> {
        tracepoints::first_per_cpu_load(function)
    }

    fn guards_of_calls(&self, function: Code<'_>, callees: &[u64]) -> Vec<Option<InnerSite>> {
        tracepoints::guards_of_calls(function, callees)
    }

    fn guards_by_mask(
        &self,
        function: Code<'_>,
        callees: &[u64],
        is_wanted: fn(u64) -> bool,
    ) -> Vec<Option<InnerSite>> {
        tracepoints::guards_by_mask(function, callees, is_wanted)
    }

    fn dead_padding(&self, function: Code<'_>) -> Option<u64> {
        code::dead_padding(function)
    }
}
