//! What a kernel supports, and why it does not support the rest.

mod missing;
mod report;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::missing::Missing;
pub(crate) use self::missing::{UNKNOWN_RELEASE, enable};
pub use self::report::{Capability, Finding};
use crate::arch::Architecture;
use crate::btf::Btf;
use crate::events::{Syscalls, Tracepoints, find_syscall_exits};
use crate::hooks::Hooks;
use crate::image::Vmlinux;
use crate::inferred::Inferred;
use crate::printk::Log;
use crate::sites::{ProbePoints, SiteFinder};
use crate::symbols::SymbolTable;
use crate::{Error, Exits, HookKind, Image, Kernel, Probing, Types, linux, tasks};

/// Each part of a kernel that a tracer can do without: either what was found, or the reason why nothing was.
///
/// [`Kernel`]'s accessors read from this value, so they cannot disagree with [`Self::check`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capabilities {
    pub(crate) architecture: Architecture,
    pub(crate) probing: Probing,
    recording: Result<(), Missing>,
    function_count: Result<usize, Missing>,
    site_count: Result<SiteCount, Missing>,
    // An emulator sees every return, and needs neither of these two.
    pub(crate) exits: Result<Option<Exits>, Missing>,
    pub(crate) spare_text: Result<Option<u64>, Missing>,
    pub(crate) boot_start: Result<u64, Missing>,
    pub(crate) before_init: Result<u64, Missing>,
    pub(crate) before_module: Result<u64, Missing>,
    pub(crate) btf: Result<Btf, Missing>,
    pub(crate) tasks: tasks::Layout,
    pub(crate) modules: Result<(), Missing>,
    pub(crate) log: Result<Log, Missing>,
    pub(crate) hooks: Hooks,
    pub(crate) tracepoints: Result<Tracepoints, Missing>,
    pub(crate) syscalls: Result<Syscalls, Missing>,
}

/// The numbers of entry sites outside init text.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct SiteCount {
    mcount: usize,
    added: usize,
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

    /// Also returns the places for probes, less what the capabilities have taken of them.
    pub(crate) fn find(finder: &SiteFinder<'_>, all_functions: bool, btf: Result<Btf, Missing>) -> (Self, ProbePoints) {
        let model = finder.arch.data_model();
        // With CONFIG_DEBUG_INFO_REDUCED, DWARF has prototypes but hardly any structures.
        let usable = btf.as_ref().map_err(Missing::clone).and_then(|btf| match btf.size("task_struct") {
            Err(error) if finder.is_linux => {
                Err(error.into_missing("build the kernel without CONFIG_DEBUG_INFO_REDUCED"))
            }
            _ => Ok(btf),
        });
        let usable = usable.map_err(|missing| Inferred::find(finder, missing));
        let types = usable.as_ref().map_or_else(|inferred| inferred as &dyn Types, |&btf| btf);
        let tasks = tasks::Layout::read(finder, types, usable.is_err());
        let tracepoints = Tracepoints::find(finder, types);
        let mut points = ProbePoints::find(finder, all_functions, || {
            let of_tracepoints = tracepoints.iter().flat_map(|tracepoints| tracepoints.probes.instructions());
            of_tracepoints.chain(find_syscall_exits(finder).into_iter().flatten().map(|site| site.extent())).collect()
        });

        let site_count = match points.sites.iter().filter(|site| finder.text.contains(&site.address)).count() {
            0 => Err(Missing::new("the kernel has no mcount sites", enable("CONFIG_FUNCTION_TRACER=y"))),
            count => Ok(SiteCount { mcount: points.mcount_sites, added: count - points.mcount_sites }),
        };
        let (tracepoints, syscalls) = match &site_count {
            Err(missing) => (Err(missing.clone()), Err(missing.clone())),
            Ok(_) => (tracepoints, Syscalls::find(finder, &points.sites, &tasks, types)),
        };
        let hooks = std::mem::take(&mut points.hooks);
        // The guest takes a static branch that it finds changed for a bug of its own, or else overwrites it.
        let tracepoints = match (tracepoints, hooks.why_missing(HookKind::JumpLabel)) {
            (Ok(tracepoints), Some(missing)) if tracepoints.has_jump_labels() => Err(missing.clone()),
            (tracepoints, _) => tracepoints,
        };
        let (exits, spare_text) = match finder.probing {
            Probing::Patched => (
                points.exits.take().map(Some).ok_or_else(no_exits),
                points.spare_text.map(Some).ok_or_else(no_spare_text),
            ),
            Probing::Emulated => (Ok(None), Ok(None)),
        };
        let capabilities = Self {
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
            modules: check_modules(&hooks),
            log: Log::read(model, finder.symbols, types),
            hooks,
            tracepoints,
            syscalls,
            btf,
        };
        (capabilities, points)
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

fn no_exits() -> Missing {
    let config = "CONFIG_MITIGATION_RETHUNK=y (CONFIG_RETHUNK=y before Linux 6.9)";
    Missing::new("the kernel's returns have no room for a probe, and its page tables cannot be found", enable(config))
}

fn no_spare_text() -> Missing {
    let reason = "the kernel has no padding between its functions for a return probe";
    Missing::new(reason, enable("CONFIG_FUNCTION_ALIGNMENT_16B=y (-falign-functions=16)"))
}

/// A module can be traced only if its loading and its freeing can be followed.
fn check_modules(hooks: &Hooks) -> Result<(), Missing> {
    use HookKind::{ModuleFinalize, ModuleFree, ModuleFreeInit, ModuleInit, TextFree};
    let needed = [ModuleFinalize, ModuleInit, ModuleFreeInit, ModuleFree, TextFree];
    needed.into_iter().find_map(|kind| hooks.why_missing(kind)).cloned().map_or(Ok(()), Err)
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
