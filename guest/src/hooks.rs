//! The functions in which a tracer needs control for its own sake, whether or not they have an mcount site.

use serde::{Deserialize, Serialize};

use crate::capabilities::enable;
use crate::sites::SiteFinder;
use crate::{FunctionId, Missing, Probing, Site};

/// What a hooked function is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookKind {
    /// It writes to the text at its first argument, and checks the result before it returns.
    TextPoke,
    /// It compares every mcount site with what ftrace last put there, and rewrites the site.
    FtraceReplaceCode,
    /// It checks the static branch of the `struct jump_entry` in its first argument, and patches it or queues a patch.
    JumpLabel,
    /// It copies the instructions at the address of the `struct kprobe` that its first argument points to.
    PrepareKprobe,
    /// It copies the instructions that follow kprobes that were prepared earlier.
    OptimizeKprobes,
    /// It checks and rewrites the mcount sites of the module in its first argument, or the kernel's if that is NULL.
    FtraceProcessSites,
    /// It checks and rewrites all the kernel's sites, or all its returns and much else, while only one CPU runs.
    BootPatching,
    /// It patches the module in its third argument, whose ELF header and section headers are the first two.
    ModuleFinalize,
    /// It calls the init function of the module in its first argument, which is fully loaded.
    ModuleInit,
    /// It precedes the freeing of the init text of the module in its first argument, unless that is NULL.
    ModuleFreeInit,
    /// It precedes the freeing of all the text of the module in its first argument.
    ModuleFree,
    /// It frees the memory at its first argument, which may be a module's text. A kernel with the two hooks above needs none here.
    TextFree,
    /// It frees the kernel's own init text.
    FreeInitText,
    /// It completes the log record that its first argument has reserved.
    LogCommit,
    /// It reports a fault, with the `struct pt_regs` in its second argument. Only a kernel with detours needs a hook there.
    Oops,
    /// It panics.
    Panic,
    /// It replaces the kernel with another.
    Kexec,
}

impl HookKind {
    /// Whether the hook serves only to keep probes that are in the text out of the guest's way.
    fn guards_patched_text(self) -> bool {
        use HookKind::*;
        matches!(
            self,
            TextPoke | FtraceReplaceCode | PrepareKprobe | OptimizeKprobes | FtraceProcessSites | BootPatching | Oops
        )
    }
}

/// An instruction near the start of a function, where the first three arguments are still as the caller left them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookSite {
    /// The instruction's address.
    pub address: u64,
    /// The instruction's length in bytes.
    pub len: u8,
    /// How many bytes the function has pushed before it gets there.
    pub pushed: u8,
}

/// A hooked function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    /// What the function does.
    pub kind: HookKind,
    /// Where the probe goes.
    pub site: HookSite,
}

/// Where to look for one kind of hook.
pub(crate) struct HookSpec {
    pub kind: HookKind,
    /// The name under which its capability is reported.
    pub name: &'static str,
    /// Each of these functions that the kernel has is hooked. One is enough.
    pub functions: &'static [&'static str],
    /// The option that builds the functions, unless every Linux has them.
    config: Option<&'static str>,
}

const FTRACE: Option<&str> = Some("CONFIG_DYNAMIC_FTRACE=y");
const MODULES_AND_FTRACE: Option<&str> = Some("CONFIG_MODULES=y and CONFIG_DYNAMIC_FTRACE=y");

pub(crate) const HOOKS: &[HookSpec] = &[
    // The other two functions call the first, which may have been inlined.
    HookSpec {
        kind: HookKind::TextPoke,
        name: "text_poke",
        functions: &["__text_poke", "text_poke", "text_poke_copy"],
        config: None,
    },
    HookSpec {
        kind: HookKind::FtraceReplaceCode,
        name: "ftrace_replace_code",
        functions: &["ftrace_replace_code"],
        config: FTRACE,
    },
    // The last of these is only in older releases, which rewrite every static branch as they boot.
    HookSpec {
        kind: HookKind::JumpLabel,
        name: "jump_label",
        functions: &[
            "arch_jump_label_transform_queue",
            "arch_jump_label_transform",
            "arch_jump_label_transform_static",
        ],
        config: Some("CONFIG_JUMP_LABEL=y"),
    },
    HookSpec {
        kind: HookKind::PrepareKprobe,
        name: "prepare_kprobe",
        functions: &["arch_prepare_kprobe", "arch_prepare_optimized_kprobe"],
        config: Some("CONFIG_KPROBES=y"),
    },
    HookSpec {
        kind: HookKind::OptimizeKprobes,
        name: "optimize_kprobes",
        functions: &["arch_optimize_kprobes"],
        config: Some("CONFIG_KPROBES=y and CONFIG_OPTPROBES=y"),
    },
    HookSpec {
        kind: HookKind::FtraceProcessSites,
        name: "ftrace_process_sites",
        functions: &["ftrace_process_locs"],
        config: MODULES_AND_FTRACE,
    },
    // A kernel without modules has `ftrace_process_locs` inlined in `ftrace_init`.
    HookSpec {
        kind: HookKind::BootPatching,
        name: "boot_patching",
        functions: &["ftrace_init", "alternative_instructions"],
        config: None,
    },
    HookSpec {
        kind: HookKind::ModuleFinalize,
        name: "module_finalize",
        functions: &["module_finalize"],
        config: Some("CONFIG_MODULES=y"),
    },
    HookSpec {
        kind: HookKind::ModuleInit,
        name: "module_init",
        functions: &["do_init_module"],
        config: Some("CONFIG_MODULES=y"),
    },
    HookSpec {
        kind: HookKind::ModuleFreeInit,
        name: "module_free_init",
        functions: &["ftrace_free_mem"],
        config: FTRACE,
    },
    HookSpec {
        kind: HookKind::ModuleFree,
        name: "module_free",
        functions: &["ftrace_release_mod"],
        config: MODULES_AND_FTRACE,
    },
    HookSpec {
        kind: HookKind::TextFree,
        name: "text_free",
        functions: &["execmem_free", "module_memfree"],
        config: Some("CONFIG_MODULES=y"),
    },
    HookSpec { kind: HookKind::FreeInitText, name: "free_init_text", functions: &["free_initmem"], config: None },
    HookSpec {
        kind: HookKind::LogCommit,
        name: "log_commit",
        functions: &["prb_final_commit"],
        config: Some("CONFIG_PRINTK=y"),
    },
    HookSpec { kind: HookKind::Oops, name: "oops", functions: &["__die", "die", "die_addr"], config: None },
    HookSpec { kind: HookKind::Panic, name: "panic", functions: &["vpanic", "panic"], config: None },
    HookSpec {
        kind: HookKind::Kexec,
        name: "kexec",
        functions: &["machine_kexec"],
        config: Some("CONFIG_KEXEC_FILE=y"),
    },
];

/// The hooks that a kernel has, and the reason for each kind that it lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hooks {
    pub found: Vec<Hook>,
    missing: Vec<(HookKind, Missing)>,
}

impl Hooks {
    /// The functions that a kernel with detours has hooks in.
    pub fn functions(finder: &SiteFinder<'_>) -> impl Iterator<Item = FunctionId> {
        HOOKS.iter().filter(|spec| spec.is_needed(finder, true)).flat_map(|spec| spec.functions(finder))
    }

    /// A function that is among `moved_entries` has its hook in its detour.
    pub fn find(finder: &SiteFinder<'_>, has_detours: bool, moved_entries: &[Site]) -> Self {
        let mut hooks = Self::default();
        for spec in HOOKS.iter().filter(|spec| spec.is_needed(finder, has_detours)) {
            match spec.sites(finder, moved_entries) {
                Ok(sites) => hooks.found.extend(sites.into_iter().map(|site| Hook { kind: spec.kind, site })),
                Err(missing) => hooks.missing.push((spec.kind, missing)),
            }
        }
        hooks
    }

    /// Every kind is missing for the same reason.
    pub fn none(reason: &Missing) -> Self {
        Self { found: Vec::new(), missing: HOOKS.iter().map(|spec| (spec.kind, reason.clone())).collect() }
    }

    pub fn why_missing(&self, wanted: HookKind) -> Option<&Missing> {
        self.missing.iter().find(|(kind, _)| *kind == wanted).map(|(_, missing)| missing)
    }
}

impl HookSpec {
    fn is_needed(&self, finder: &SiteFinder<'_>, has_detours: bool) -> bool {
        let has_ftrace =
            || HOOKS.iter().any(|spec| spec.kind == HookKind::ModuleFree && spec.functions(finder).count() > 0);
        match self.kind {
            kind if kind.guards_patched_text() && finder.probing == Probing::Emulated => false,
            HookKind::Oops => has_detours,
            HookKind::TextFree => !has_ftrace(),
            HookKind::ModuleFree | HookKind::ModuleFreeInit => has_ftrace(),
            _ => true,
        }
    }

    fn functions(&self, finder: &SiteFinder<'_>) -> impl Iterator<Item = FunctionId> {
        self.functions.iter().filter_map(|name| finder.functions.named(name))
    }

    fn sites(&self, finder: &SiteFinder<'_>, moved_entries: &[Site]) -> Result<Vec<HookSite>, Missing> {
        let functions = Vec::from_iter(self.functions(finder));
        let Some(&first) = functions.first() else {
            return Err(Missing::no_function(self.functions, self.config.map(enable)));
        };
        let site = |&function: &FunctionId| match moved_entries.iter().find(|entry| entry.function == function) {
            Some(entry) => Some(HookSite { address: entry.address, len: finder.arch.site_len() as u8, pushed: 0 }),
            None => finder.hook_site(function),
        };
        let sites = Vec::from_iter(functions.iter().filter_map(site));
        if sites.is_empty() {
            return Err(Missing::no_probe_point(finder.functions[first].name()));
        }
        Ok(sites)
    }
}
