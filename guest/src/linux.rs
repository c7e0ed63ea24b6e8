//! Linux's conventions: the names, and the words on its console, that mean something to a tracer.

use serde::{Deserialize, Serialize};

pub(crate) const ENTRY_TEXT: (&str, &str) = ("__entry_text_start", "__entry_text_end");
/// Text that runs with the user's page tables or `%gs`, or that the kernel checks byte for byte when it patches it.
pub(crate) const NEVER_PROBED: &[(&str, &str)] = &[
    ENTRY_TEXT,
    ("__noinstr_text_start", "__noinstr_text_end"),
    ("__static_call_text_start", "__static_call_text_end"),
    ("__indirect_thunk_start", "__indirect_thunk_end"),
];

/// Text whose functions are interrupt handling from their first instruction.
pub(crate) const IRQ_TEXT: &[(&str, &str)] =
    &[("__irqentry_text_start", "__irqentry_text_end"), ("__softirqentry_text_start", "__softirqentry_text_end")];

/// Functions that are called just before the first user process starts, best first.
pub(crate) const BEFORE_INIT: &[&str] = &["run_init_process", "rcu_end_inkernel_boot", "kernel_execve"];

/// A task's last traceable call. It is made with preemption off, so the task's next context switch is its last.
pub const TASK_DEATH: &str = "do_task_dead";
/// A new task's first.
pub const TASK_BIRTH: &str = "schedule_tail";
/// What a task calls first each time that it is switched to. The compiler may add a suffix.
pub const TASK_RESUMES: &str = "finish_task_switch";
pub(crate) const CONTEXT_SWITCH: &[&str] = &["__switch_to_asm", "__switch_to"];
/// What an mcount site calls until it is made a NOP.
pub(crate) const MCOUNT: &[&str] = &["__fentry__", "mcount"];
/// After these a task has another name.
pub const TASK_RENAMERS: &[&str] = &["__set_task_comm", "set_task_comm"];
/// The kernel's first C function that does not run at its physical address.
pub(crate) const FIRST_FUNCTION: &str = "start_kernel";
/// A CPU that is starting up calls these at their physical addresses, from where no trampoline is in reach. The same
/// goes for the text before the first mcount site.
pub(crate) const START_UP: &[&str] = &["verify_cpu", "sev_verify_cbit"];
/// What the guest's own tracers put in place of return addresses.
pub(crate) const RETURN_HOOKS: &[&str] = &["return_to_handler", "arch_rethook_trampoline", "__kretprobe_trampoline"];

pub(crate) fn is_return_thunk(name: &str) -> bool {
    name.ends_with("_return_thunk")
        || name.ends_with("_untrain_ret")
        || name.ends_with("_safe_ret")
        || matches!(name, "__x86_return_skl" | "__ret")
}

/// Retpolines, and the trampolines of static calls.
pub(crate) fn is_dispatcher(name: &str) -> bool {
    name.starts_with("__x86_indirect_") || name.starts_with("__SCT__")
}

/// The C entry points of interrupts and NMIs. They have no sites, and call traced functions before they raise
/// `preempt_count` and after they lower it.
pub(crate) fn is_irq_entry(name: &str) -> bool {
    name.starts_with("sysvec_")
        || name.starts_with("fred_sysvec_")
        || matches!(name, "common_interrupt" | "spurious_interrupt" | "exc_nmi" | "default_do_nmi")
}

/// The parameters that guestgraph boots Linux with, ahead of the user's.
///
/// - `panic=-1` resets at once after a panic, which ends the run.
/// - `tsc=reliable` keeps the kernel from checking its TSC against the clock that tracing slows.
/// - `8250.nr_uarts=1` skips probes for hardware that is not there, at a VM exit each.
pub const CMDLINE: &str = "console=ttyS0 panic=-1 tsc=reliable 8250.nr_uarts=1";
/// The same, for a machine with no disk.
pub const NO_PCI: &str = "pci=off";

/// Whether a console line announces a panic.
pub fn announces_panic(line: &str) -> bool {
    line.contains("Kernel panic - not syncing")
}

/// Whether it is the last line of a panic that is not going to restart the machine.
pub fn gives_up(line: &str) -> bool {
    line.contains("---[ end Kernel panic")
}

/// Whether it says that the initramfs has failed, and takes `panic=-1` to mean that it should reboot.
pub fn initramfs_gives_up(line: &str) -> bool {
    line.contains(INITRAMFS_GIVES_UP)
}

const INITRAMFS_GIVES_UP: &str = "Rebooting automatically due to panic= boot argument";

/// Whether a console line announces an orderly reboot.
pub fn announces_reboot(line: &str) -> bool {
    line.ends_with("reboot: Restarting system")
}

/// What to do about a failed boot, if this console line gives its cause.
pub fn advice(line: &str) -> Option<&'static str> {
    const MEMORY: &str = "the guest ran out of memory; give it more with -m";
    let known = [
        ("Out of memory", MEMORY),
        ("System is deadlocked on memory", MEMORY),
        ("Initramfs unpacking failed: write error", MEMORY),
        (INITRAMFS_GIVES_UP, "the initramfs gave up, for the reason on its console; check --disk and --append root="),
        (
            "Unable to mount root fs",
            "the guest has no root: give it `-- CMD`, or an --initrd, with --disk and --append root=/dev/vda",
        ),
    ];
    known.into_iter().find(|(words, _)| line.contains(words)).map(|(_, advice)| advice)
}

/// The `Linux version ...` string. Every Linux image has it, whatever symbols it lacks, so it also shows where KASLR
/// has put the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Banner {
    address: u64,
    text: String,
}

impl Banner {
    pub(crate) const PREFIX: &str = "Linux version ";
    /// KASLR moves the kernel by whole large pages, within the gigabyte that is set aside for it.
    const SLIDE_STEP: usize = 2 << 20;
    const SLIDE_LIMIT: u64 = 1 << 30;

    pub(crate) fn parse(address: u64, bytes: &[u8]) -> Option<Self> {
        let text = bytes.iter().take(128).take_while(|byte| matches!(byte, b' '..=b'~')).map(|&byte| char::from(byte));
        let text: String = text.collect();
        text[Self::PREFIX.len()..].starts_with(|c: char| c.is_ascii_digit()).then_some(Self { address, text })
    }

    pub(crate) fn release(&self) -> String {
        self.text[Self::PREFIX.len()..].split(' ').next().unwrap_or_default().into()
    }

    /// How far the running kernel is from its link address. `read` fills a buffer from its virtual memory.
    pub fn find_slide(&self, mut read: impl FnMut(u64, &mut [u8]) -> bool) -> Option<u64> {
        let mut found = vec![0; self.text.len()];
        (0..Self::SLIDE_LIMIT)
            .step_by(Self::SLIDE_STEP)
            .find(|&slide| read(self.address.wrapping_add(slide), &mut found) && found == self.text.as_bytes())
    }
}
