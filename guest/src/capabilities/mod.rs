//! What a kernel supports, and why it does not support the rest.

mod missing;
mod report;
#[cfg(test)]
mod tests;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::missing::Missing;
pub(crate) use self::missing::{UNKNOWN_RELEASE, enable};
pub use self::report::{Capability, Finding};
use crate::arch::Architecture;
use crate::btf::Btf;
use crate::events::{Syscalls, Tracepoints};
use crate::hooks::Hooks;
use crate::image::Vmlinux;
use crate::loaded::ModuleLayout;
use crate::printk::Log;
use crate::sites::SiteFinder;
use crate::symbols::SymbolTable;
use crate::{Error, Exits, HookKind, Image, Kernel, Probing, Site, linux, tasks};

/// Each part of a kernel that a tracer can do without: either what was found, or the reason why nothing was.
///
/// [`Kernel`]'s accessors read from this value, so they cannot disagree with [`Self::check`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capabilities {
    pub(crate) architecture: Architecture,
    pub(crate) probing: Probing,
    recording: Result<(), Missing>,
    function_count: Result<usize, Missing>,
    /// The number of mcount sites outside init text.
    site_count: Result<usize, Missing>,
    // An emulator sees every return, and needs neither of these two.
    pub(crate) exits: Result<Option<Exits>, Missing>,
    pub(crate) spare_text: Result<Option<u64>, Missing>,
    pub(crate) boot_start: Result<u64, Missing>,
    pub(crate) before_init: Result<u64, Missing>,
    pub(crate) before_module: Result<u64, Missing>,
    pub(crate) btf: Result<Btf, Missing>,
    pub(crate) tasks: tasks::Layout,
    pub(crate) modules: Result<ModuleLayout, Missing>,
    pub(crate) log: Result<Log, Missing>,
    pub(crate) hooks: Hooks,
    pub(crate) tracepoints: Result<Tracepoints, Missing>,
    pub(crate) syscalls: Result<Syscalls, Missing>,
}

impl Capabilities {
    /// Examines an image. Unlike [`Kernel::read`], this accepts a kernel that has no symbols.
    pub fn of(image: &Image) -> Result<Self, Error> {
        match Kernel::read(image) {
            Ok(kernel) => Ok(kernel.into_capabilities()),
            Err(Error::NoSymbols) => Ok(Self::without_symbols(&image.vmlinux()?)),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn find(
        finder: &SiteFinder<'_>,
        sites: &[Site],
        never_probed: &[Range<u64>],
        btf: Result<Btf, Missing>,
    ) -> Self {
        let model = finder.arch.data_model();
        let site_count = match sites.iter().filter(|site| finder.text.contains(&site.address)).count() {
            0 => Err(Missing::new("the kernel has no mcount sites", enable("CONFIG_FUNCTION_TRACER=y"))),
            count => Ok(count),
        };
        let tasks = tasks::Layout::read(finder, &btf);
        let (tracepoints, syscalls) = match (&site_count, &btf) {
            (Err(missing), _) | (_, Err(missing)) => (Err(missing.clone()), Err(missing.clone())),
            (Ok(_), Ok(btf)) => (Tracepoints::find(finder, btf), Syscalls::find(finder, sites, &tasks, btf)),
        };
        let hooks = Hooks::find(finder);
        // The guest takes a static branch that it finds changed for a bug of its own, or else overwrites it.
        let tracepoints = match (tracepoints, hooks.why_missing(HookKind::JumpLabel)) {
            (Ok(tracepoints), Some(missing)) if tracepoints.has_jump_labels() => Err(missing.clone()),
            (tracepoints, _) => tracepoints,
        };
        let (exits, spare_text) = match finder.probing {
            Probing::Patched => (find_exits(finder, never_probed), find_spare_text(finder, never_probed)),
            Probing::Emulated => (Ok(None), Ok(None)),
        };
        Self {
            architecture: finder.vmlinux.architecture,
            probing: finder.probing,
            recording: check_recording(finder),
            function_count: Ok(finder.functions.count()),
            site_count,
            exits,
            spare_text,
            boot_start: start_of_first(finder, &[linux::FIRST_FUNCTION]),
            before_init: start_of_first(finder, linux::BEFORE_INIT),
            before_module: start_of_first(finder, linux::BEFORE_MODULE),
            tasks,
            modules: ModuleLayout::read(model, &btf),
            log: Log::read(model, finder.symbols, &btf),
            hooks,
            tracepoints,
            syscalls,
            btf,
        }
    }

    fn without_symbols(vmlinux: &Vmlinux<'_>) -> Self {
        let missing = Missing::new(
            "the kernel has neither a symbol table nor kallsyms",
            "give the unstripped vmlinux, or build the kernel with CONFIG_KALLSYMS=y",
        );
        Self {
            architecture: vmlinux.architecture,
            probing: vmlinux.arch().usual_probing(),
            recording: if vmlinux.arch().usual_probing() == Probing::Patched { Ok(()) } else { Err(missing.clone()) },
            function_count: Err(missing.clone()),
            site_count: Err(missing.clone()),
            exits: Err(missing.clone()),
            spare_text: Err(missing.clone()),
            boot_start: Err(missing.clone()),
            before_init: Err(missing.clone()),
            before_module: Err(missing.clone()),
            btf: Btf::read(vmlinux, &SymbolTable(Vec::new())),
            tasks: tasks::Layout::unknown(vmlinux.arch().data_model(), missing.clone()),
            modules: Err(missing.clone()),
            log: Err(missing.clone()),
            hooks: Hooks::none(&missing),
            tracepoints: Err(missing.clone()),
            syscalls: Err(missing),
        }
    }
}

fn find_exits(finder: &SiteFinder<'_>, never_probed: &[Range<u64>]) -> Result<Option<Exits>, Missing> {
    let config = "CONFIG_MITIGATION_RETHUNK=y (CONFIG_RETHUNK=y before Linux 6.9)";
    let missing = || Missing::new("the kernel's returns have no room for a probe", enable(config));
    finder.exits(never_probed).map(Some).ok_or_else(missing)
}

fn find_spare_text(finder: &SiteFinder<'_>, never_probed: &[Range<u64>]) -> Result<Option<u64>, Missing> {
    let reason = "the kernel has no padding between its functions for a return probe";
    let missing = || Missing::new(reason, enable("CONFIG_FUNCTION_ALIGNMENT_16B=y (-falign-functions=16)"));
    finder.spare_text(never_probed).map(Some).ok_or_else(missing)
}

/// Checks that the kernel can boot on an emulator's machine, and that its memory can be read there.
fn check_recording(finder: &SiteFinder<'_>) -> Result<(), Missing> {
    if finder.probing == Probing::Patched {
        return Ok(());
    }
    if !finder.is_linux {
        return Err(Missing::new("QEMU can boot only Linux for guestgraph", "run this kernel under KVM"));
    }
    let conventions = finder.arch.conventions();
    if let Some(unmet) = conventions.requirements.iter().find(|needed| finder.symbols.address(needed.symbol).is_none())
    {
        return Err(Missing::new(format!("the kernel does not support {}", unmet.purpose), enable(unmet.config)));
    }
    if conventions.requirements.is_empty() || finder.symbols.address(conventions.page_tables).is_some() {
        return start_of_first(finder, &[linux::FIRST_FUNCTION]).map(drop);
    }
    let reason = format!("the kernel has no symbol {}, which leads to its page tables", conventions.page_tables);
    Err(Missing::new(reason, "give the unstripped vmlinux, or build the kernel with CONFIG_KALLSYMS_ALL=y"))
}

/// Finds an instruction for a one-shot trap, at the start of the first of `names` that has one.
fn start_of_first(finder: &SiteFinder<'_>, names: &[&str]) -> Result<u64, Missing> {
    let mut missing = Missing::no_function(names, None);
    for name in names {
        let Some(function) = finder.functions.named(name) else { continue };
        let found = match finder.probing {
            Probing::Patched => finder.arch.first_unpatched_instruction(finder.code(function)),
            Probing::Emulated => Some(finder.entry_point(function)),
        };
        match found {
            Some(address) => return Ok(address),
            None => missing = Missing::no_probe_point(name),
        }
    }
    Err(missing)
}
