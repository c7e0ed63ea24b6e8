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
use crate::{Error, Exits, HookKind, Image, Kernel, Site, linux, tasks};

/// Each part of a kernel that a tracer can do without: either what was found, or the reason why nothing was.
///
/// [`Kernel`]'s accessors read from this value, so they cannot disagree with [`Self::check`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capabilities {
    pub(crate) architecture: Architecture,
    function_count: Result<usize, Missing>,
    /// The number of mcount sites outside init text.
    site_count: Result<usize, Missing>,
    pub(crate) exits: Result<Exits, Missing>,
    pub(crate) spare_text: Result<u64, Missing>,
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
        let not_recordable = Missing::not_recordable(finder.arch);
        let mut capabilities = Self {
            architecture: finder.vmlinux.architecture,
            function_count: Ok(finder.functions.count()),
            site_count,
            exits: Err(not_recordable.clone()),
            spare_text: Err(not_recordable.clone()),
            boot_start: Err(not_recordable.clone()),
            before_init: Err(not_recordable.clone()),
            before_module: Err(not_recordable.clone()),
            tasks,
            modules: ModuleLayout::read(model, &btf),
            log: Log::read(model, finder.symbols, &btf),
            hooks: Hooks::none(&not_recordable),
            tracepoints,
            syscalls,
            btf,
        };
        if finder.arch.can_record() {
            capabilities.find_probe_points(finder, never_probed);
        }
        capabilities
    }

    /// Finds the places, other than mcount sites, that a recording puts probes in.
    fn find_probe_points(&mut self, finder: &SiteFinder<'_>, never_probed: &[Range<u64>]) {
        self.exits = finder.exits(never_probed).ok_or_else(|| {
            let config = "CONFIG_MITIGATION_RETHUNK=y (CONFIG_RETHUNK=y before Linux 6.9)";
            Missing::new("the kernel's returns have no room for a probe", enable(config))
        });
        self.spare_text = finder.spare_text(never_probed).ok_or_else(|| {
            let reason = "the kernel has no padding between its functions for a return probe";
            Missing::new(reason, enable("CONFIG_FUNCTION_ALIGNMENT_16B=y (-falign-functions=16)"))
        });
        self.boot_start = start_of_first(finder, &[linux::FIRST_FUNCTION]);
        self.before_init = start_of_first(finder, linux::BEFORE_INIT);
        self.before_module = start_of_first(finder, linux::BEFORE_MODULE);
        self.hooks = Hooks::find(finder);
        // The guest takes a static branch that it finds changed for a bug of its own.
        if self.tracepoints.as_ref().is_ok_and(Tracepoints::has_jump_labels)
            && let Some(missing) = self.hooks.why_missing(HookKind::JumpLabel)
        {
            self.tracepoints = Err(missing.clone());
        }
    }

    fn without_symbols(vmlinux: &Vmlinux<'_>) -> Self {
        let missing = Missing::new(
            "the kernel has neither a symbol table nor kallsyms",
            "give the unstripped vmlinux, or build the kernel with CONFIG_KALLSYMS=y",
        );
        Self {
            architecture: vmlinux.architecture,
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

/// Finds an instruction for a one-shot trap, at the start of the first of `names` that has one.
fn start_of_first(finder: &SiteFinder<'_>, names: &[&str]) -> Result<u64, Missing> {
    let mut missing = Missing::no_function(names, None);
    for name in names {
        let Some(function) = finder.functions.named(name) else { continue };
        match finder.arch.first_unpatched_instruction(finder.code(function)) {
            Some(address) => return Ok(address),
            None => missing = Missing::no_probe_point(name),
        }
    }
    Err(missing)
}
