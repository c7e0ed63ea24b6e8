//! Linux's conventions on every architecture: the symbols and the console messages that mean something to a tracer.

use serde::{Deserialize, Serialize};

use crate::arch::Architecture;
use crate::symbols::Bounds;
use crate::{DataModel, reword};

pub(crate) const TEXT: Bounds = Bounds { start: "_stext", end: "_etext" };
pub(crate) const INIT_TEXT: Bounds = Bounds { start: "_sinittext", end: "_einittext" };
pub(crate) const ENTRY_TEXT: Bounds = Bounds { start: "__entry_text_start", end: "__entry_text_end" };
pub(crate) const MCOUNT_TABLE: Bounds = Bounds { start: "__start_mcount_loc", end: "__stop_mcount_loc" };

pub(crate) const EVENT_TABLE: Bounds = Bounds { start: "__start_ftrace_events", end: "__stop_ftrace_events" };
pub(crate) const JUMP_TABLE: Bounds = Bounds { start: "__start___jump_table", end: "__stop___jump_table" };
pub(crate) const SYSCALL_METADATA: Bounds =
    Bounds { start: "__start_syscalls_metadata", end: "__stop_syscalls_metadata" };
// The sections of a kernel or of a module that list places in its text.
pub(crate) const ALTERNATIVE_SECTION: &str = ".altinstructions";
pub(crate) const EXCEPTION_SECTION: &str = "__ex_table";
pub(crate) const JUMP_SECTION: &str = "__jump_table";
pub(crate) const MCOUNT_SECTIONS: [&str; 2] = ["__mcount_loc", "__patchable_function_entries"];
pub(crate) const RETURN_SECTION: &str = ".return_sites";
pub(crate) const STATIC_CALL_SECTION: &str = ".static_call_sites";
/// The kernel's own linker script merges these two into other sections.
pub(crate) const TABLES_WITHOUT_SECTIONS: [(Bounds, &str); 2] = [
    (JUMP_TABLE, JUMP_SECTION),
    (Bounds { start: "__start_static_call_sites", end: "__stop_static_call_sites" }, STATIC_CALL_SECTION),
];
pub(crate) const EVENT_SECTION: &str = "_ftrace_events";

/// Whether each entry of this section is the distance to a byte that the kernel patches: in an indirect branch, or in
/// a constant that is known only as it boots.
pub(crate) fn is_table_of_patched_bytes(section: &str) -> bool {
    section == ".retpoline_sites" || section.starts_with("runtime_")
}

/// Whether the compiler's instrumentation calls this function, as it may in every basic block or for every access.
pub(crate) fn is_instrumentation(name: &str) -> bool {
    const PREFIXES: [&str; 6] = ["__sanitizer_cov_", "__asan_", "__hwasan_", "__kasan_check_", "__msan_", "__tsan_"];
    const HELPERS: [&str; 4] = ["check_kcov_mode", "write_comp_data", "kasan_check_range", "check_region_inline"];
    PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || HELPERS.contains(&name)
}

/// Whether the symbol `known` is for what the source calls `name`. With ThinLTO, clang adds a suffix to a static symbol that
/// another file has come to use.
pub(crate) fn is_symbol_of(known: &str, name: &str) -> bool {
    known.strip_prefix(name).is_some_and(|suffix| suffix.is_empty() || suffix.starts_with(".llvm."))
}

/// A kernel's code and data end within this many bytes of the start of its text.
pub(crate) const MAX_IMAGE_SIZE: u64 = 512 << 20;

/// An entry of the exception table has the distances to an instruction and to its fixup, and 32 bits of data.
pub(crate) const EXCEPTION_ENTRY_SIZE: usize = 3 * size_of::<i32>();

/// The size of a `struct jump_entry`, which has the 32-bit distances to a static branch and to its target, and then a word.
pub(crate) fn jump_entry_size(model: DataModel) -> usize {
    2 * size_of::<i32>() + model.word_size
}

/// Text that runs before the kernel's page tables and per-CPU base are in place, or that the kernel checks byte for
/// byte when it patches it.
pub(crate) const NEVER_PROBED: &[Bounds] = &[
    ENTRY_TEXT,
    Bounds { start: "__noinstr_text_start", end: "__noinstr_text_end" },
    Bounds { start: "__static_call_text_start", end: "__static_call_text_end" },
    Bounds { start: "__indirect_thunk_start", end: "__indirect_thunk_end" },
];

/// Text whose functions handle interrupts from their first instruction.
pub(crate) const IRQ_TEXT: &[Bounds] = &[
    Bounds { start: "__irqentry_text_start", end: "__irqentry_text_end" },
    Bounds { start: "__softirqentry_text_start", end: "__softirqentry_text_end" },
];

/// The functions that begin and end an interrupt or an exception.
pub(crate) const IRQ_ENTER_AND_EXIT: [&str; 2] = ["irqentry_enter", "irqentry_exit"];

/// Whether those call this function to tell lockdep or RCU of it, or to preempt the kernel. They may also do a task's own work.
pub(crate) fn is_irq_bookkeeping(name: &str) -> bool {
    ["_hardirqs_", "rcu_irq_", "irqentry_exit_cond_resched"].iter().any(|part| name.contains(part))
}

/// The first task's stack, under its current name and under its older one.
pub(crate) const INIT_STACK: &[Bounds] = &[
    Bounds { start: "__start_init_stack", end: "__end_init_stack" },
    Bounds { start: "__start_init_task", end: "__end_init_task" },
];

/// The kernel's first C function that does not run at its physical address.
pub const FIRST_FUNCTION: &str = "start_kernel";
/// Functions that are called just before the first user process starts, best first.
pub(crate) const BEFORE_INIT: &[&str] = &["run_init_process", "rcu_end_inkernel_boot", "kernel_execve"];
/// The function with which loading a module first does something that a tracer has to see, and else a later one.
pub(crate) const BEFORE_MODULE: &[&str] = &["module_finalize", "do_init_module"];
/// The code whose address the guest's own tracers put in place of return addresses.
pub(crate) const RETURN_HOOKS: &[&str] =
    &["return_to_handler", "arch_rethook_trampoline", "__kretprobe_trampoline", "kretprobe_trampoline"];
pub(crate) const FIRST_TASK: &str = "init_task";
/// The pointer to the log's ring buffer.
pub(crate) const LOG_POINTER: &str = "prb";
/// The assembly in which a new task starts. It had the second name until a C function took that.
pub(crate) const TASK_START: [&str; 2] = ["ret_from_fork_asm", "ret_from_fork"];
/// A function of the releases whose `preempt_count` also counts how often interrupts have been disabled.
pub(crate) const COUNTED_IRQ_ENABLE: &str = "_local_interrupt_enable";
pub(crate) const JUMP_LABEL_LOCK: &str = "jump_label_mutex";

/// A function that is built only with `CONFIG_DEBUG_INFO_BTF`.
pub(crate) const BTF_INIT: &str = "btf_vmlinux_init";
/// The function with which ftrace disables the sites of overridden weak functions, in the kernels where it does.
pub(crate) const WEAK_SITE_CHECK: &str = "ftrace_check_work_func";
/// The compiler adds this to a function's name for the part that it has moved out of line.
pub(crate) const COLD_SUFFIX: &str = ".cold";

/// The functions that turn on the static key in their argument.
pub(crate) const KEY_ENABLERS: &[&str] = &["static_key_slow_inc", "static_key_enable"];
/// The registration functions that a tracepoint can do without. The events of system calls have probes of their own, and those
/// of `mmap_lock` only lose the path of their cgroup.
pub(crate) const NEEDLESS_REGISTRATIONS: &[&str] = &["syscall_regfunc", "trace_mmap_lock_reg"];
/// The function that is called at the end of a system call if the task is traced or audited, unless it is inlined.
pub(crate) const SYSCALL_EXIT_WORK: &str = "syscall_exit_work";
/// The functions that it is then inlined in, innermost first.
pub(crate) const SYSCALL_EXIT: &[&str] = &["syscall_exit_to_user_mode_prepare", "syscall_exit_to_user_mode"];
/// Where those are inlined too, this is still called from each copy, to fire the kernel's own tracepoint.
pub(crate) const SYSCALL_EXIT_TRACE: &str = "trace_syscall_exit";

/// Whether `mask` is `SYSCALL_WORK_EXIT`. Of the first five `SYSCALL_WORK_*` bits, it has the tracepoint's, ptrace's and audit's. The
/// mask for the start of a system call has those of seccomp and of emulation too.
pub(crate) fn is_syscall_exit_work(mask: u64) -> bool {
    mask & 0b11111 == 0b10110
}

/// The system call that stands for every number which has none.
pub(crate) const UNKNOWN_SYSCALL: &str = "ni_syscall";
/// The kernel's own tables of the names of `gfp_t` and of `vm_flags_t`.
pub(crate) const GFP_NAMES: &str = "gfpflag_names";
pub(crate) const VM_FLAG_NAMES: &str = "vmaflag_names";

/// A task's last traceable call. It is made with preemption off, so the task's next context switch is its last.
pub const TASK_DEATH: &str = "do_task_dead";
/// A new task's first traceable call.
pub const TASK_BIRTH: &str = "schedule_tail";
/// The function that a task calls first each time that it is switched to. The compiler may add a suffix to its name.
pub const TASK_RESUMES: &str = "finish_task_switch";
/// The functions that change a task's name. The compiler may have inlined the first in the last.
pub const TASK_RENAMERS: &[&str] = &["__set_task_comm", "set_task_comm", "begin_new_exec"];
/// The bit in a task's `flags` that marks a kernel thread.
pub(crate) const PF_KTHREAD: u32 = 0x0020_0000;

/// The module name in the symbol of an initcall, such as `__initcall__kmod_ext4__1055_7400_ext4_init_fs6`.
pub(crate) fn initcall_module(symbol: &str) -> Option<&str> {
    Some(symbol.strip_prefix("__initcall__kmod_")?.split_once("__")?.0)
}

/// A SysRq key, and the words in the log that say that its work is done.
#[derive(Clone, Copy)]
pub struct SysRq {
    /// The key that follows a break on the serial console.
    pub key: u8,
    /// The end of the log line.
    pub done: &'static str,
}

/// These write all dirty data to the disks, and then make each file system read-only and so clean.
pub const SYNC_AND_REMOUNT: [SysRq; 2] =
    [SysRq { key: b's', done: "Emergency Sync complete" }, SysRq { key: b'u', done: "Emergency Remount complete" }];

/// The boot parameter that keeps all but errors off the console. A panic or an oops is printed whole all the same.
pub const QUIET: &str = "quiet";

/// The boot parameter that skips the self-tests of cryptographic algorithms.
pub const NO_CRYPTO_TESTS: &str = "cryptomgr.notests";

/// The boot parameter that skips the scan for PCI devices, for a machine that has none.
pub const NO_PCI: &str = "pci=off";

/// Whether a console line announces a panic.
pub fn announces_panic(line: &str) -> bool {
    line.contains("Kernel panic - not syncing")
}

/// Whether a console line is the last of a panic that is not going to restart the machine.
pub fn ends_panic(line: &str) -> bool {
    line.contains("---[ end Kernel panic")
}

/// Whether a console line says that the initramfs has failed, and that it takes `panic=-1` as an order to reboot.
pub fn announces_initramfs_failure(line: &str) -> bool {
    line.contains("Rebooting automatically due to panic= boot argument")
}

/// Whether a console line announces an orderly reboot.
pub fn announces_reboot(line: &str) -> bool {
    line.ends_with("reboot: Restarting system")
}

/// Whether a console line announces that kexec is about to start another kernel.
pub fn announces_kexec(line: &str) -> bool {
    line.ends_with("kexec_core: Starting new kernel")
}

/// Whether a console line is the one with which a kernel's log begins.
pub fn is_banner(line: &str) -> bool {
    line.contains(Banner::PREFIX)
}

/// What to do about a failed boot, if this console line gives its cause.
pub fn advice(line: &str) -> Option<&'static str> {
    const OUT_OF_MEMORY: [&str; 3] =
        ["Out of memory", "System is deadlocked on memory", "Initramfs unpacking failed: write error"];
    if OUT_OF_MEMORY.iter().any(|words| line.contains(words)) {
        Some(reword("the guest ran out of memory; give it more with `Options::memory`"))
    } else if announces_initramfs_failure(line) {
        Some(reword(
            "the initramfs gave up, for the reason on its console; check `Options::disks` and `Options::append` root=",
        ))
    } else if line.contains("Unable to mount root fs") {
        Some(reword(
            "the guest has no root: give it `Options::command`, or an `Options::initrd`, with `Options::disks` and \
             `Options::append` root=/dev/vda",
        ))
    } else {
        None
    }
}

/// The `Linux version ...` string. Every Linux image has it, whatever symbols it lacks, so it also shows where KASLR
/// has put the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Banner {
    architecture: Architecture,
    address: u64,
    text: String,
}

impl Banner {
    pub(crate) const PREFIX: &str = "Linux version ";
    const MAX_LEN: usize = 128;

    /// Parses `bytes`, which start with [`Self::PREFIX`]. Returns `None` if no version follows, as in a format string.
    pub(crate) fn parse(architecture: Architecture, address: u64, bytes: &[u8]) -> Option<Self> {
        let printable = bytes.iter().take(Self::MAX_LEN).take_while(|byte| matches!(byte, b' '..=b'~'));
        let text: String = printable.map(|&byte| char::from(byte)).collect();
        let has_version = text[Self::PREFIX.len()..].starts_with(|first: char| first.is_ascii_digit());
        has_version.then_some(Self { architecture, address, text })
    }

    pub(crate) fn release(&self) -> String {
        self.text[Self::PREFIX.len()..].split(' ').next().unwrap_or_default().into()
    }

    /// Finds how far the running kernel is from its link address. `read` fills a buffer from the kernel's virtual
    /// memory, and says whether it could.
    pub fn find_slide(&self, mut read: impl FnMut(u64, &mut [u8]) -> bool) -> Option<u64> {
        self.architecture.get().possible_slides().into_iter().find(|&slide| self.is_at(slide, &mut read))
    }

    /// Says whether the running kernel is this far from its link address.
    pub fn is_at(&self, slide: u64, read: impl FnOnce(u64, &mut [u8]) -> bool) -> bool {
        let mut found = vec![0; self.text.len()];
        read(self.address.wrapping_add(slide), &mut found) && found == self.text.as_bytes()
    }
}
