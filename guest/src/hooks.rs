//! The places where a tracer needs control for its own sake, whether or not they have an mcount site.

use serde::{Deserialize, Serialize};

/// Why a function is hooked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// It writes to the text at its first argument, and has checked the result by the time that it returns.
    Poke,
    /// It compares every mcount site with what ftrace last put there, and rewrites it.
    SwitchFtrace,
    /// It copies the instructions at the address of the kprobe that its first argument starts with.
    PrepareKprobe,
    /// It copies the instructions after kprobes that were prepared before.
    OptimiseKprobes,
    /// It checks and rewrites the mcount sites of the module that is its first argument, or with NULL the kernel's.
    PrepareSites,
    /// It checks and rewrites all the kernel's sites, or all its returns and much else, while one CPU runs.
    RewriteAll,
    /// Its first two arguments are the ends of a table of return sites.
    Returns,
    /// The module that is its first argument is ready, and its init is next.
    ModuleStarts,
    /// That module's init text is about to be freed, unless the argument is NULL.
    ModuleStarted,
    /// All its text is.
    ModuleGoes,
    /// The kernel's own init text is.
    FreeInit,
    /// A line of the log is whole. Its first argument says which.
    Log,
    /// The kernel panics.
    Panic,
}

pub(crate) const HOOKS: &[(&str, Purpose)] = &[
    // The next two call this one, and may have been inlined.
    ("__text_poke", Purpose::Poke),
    ("text_poke", Purpose::Poke),
    ("text_poke_copy", Purpose::Poke),
    ("ftrace_replace_code", Purpose::SwitchFtrace),
    ("arch_prepare_kprobe", Purpose::PrepareKprobe),
    ("arch_prepare_optimized_kprobe", Purpose::PrepareKprobe),
    ("arch_optimize_kprobes", Purpose::OptimiseKprobes),
    ("ftrace_process_locs", Purpose::PrepareSites),
    // It calls the one above, which a kernel without modules has inlined.
    ("ftrace_init", Purpose::RewriteAll),
    ("alternative_instructions", Purpose::RewriteAll),
    ("apply_returns", Purpose::Returns),
    ("do_init_module", Purpose::ModuleStarts),
    ("ftrace_free_mem", Purpose::ModuleStarted),
    ("ftrace_release_mod", Purpose::ModuleGoes),
    ("free_initmem", Purpose::FreeInit),
    ("prb_final_commit", Purpose::Log),
    ("vpanic", Purpose::Panic),
    ("panic", Purpose::Panic),
];

/// Where `addr` is in a `struct kprobe`, as it has been since there were any on x86-64.
pub const KPROBE_ADDRESS: u64 = 40;

/// A push, a move or a call that a function starts with, while its first three arguments are as it got them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookSite {
    /// The instruction.
    pub address: u64,
    /// Its length, from 2 to 7.
    pub len: u8,
    /// How many bytes the function has pushed before it.
    pub pushed: u8,
}
