//! A run, worked out in full before anything boots.
//!
//! A plan holds every byte that the run needs, except those of the disks and of the host's [`Services`]. So it can be sent
//! to the emulated host as it is.

mod catching;
mod check;
pub mod drivers;
mod environment;
pub mod lines;
pub mod qemu;
mod tracing;
mod values;

use std::time::Duration;

use guestgraph_graph::Header;
use guestgraph_graph::builder::DEPTH_LIMIT;
use guestgraph_graph::sieve::Trigger;
use guestgraph_guest::{Architecture, Probing, linux};
use guestgraph_rootfs::command;
use guestgraph_tracer::filter_words;
use serde::{Deserialize, Serialize};

use self::environment::Environment;
pub use self::environment::ShareDevice;
pub use self::qemu::QemuPlan;
pub use self::tracing::{TracingPlan, without_inline};
use crate::kernel_file::{KernelFile, read_file};
use crate::services::Services;
use crate::{Branches, Disk, Engine, Error, Options};

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 512 * MIB;
/// A guest with the host's root runs compilers and the like, and keeps what they write in its memory.
const DEFAULT_MEMORY_WITH_ROOT: u64 = 1024 * MIB;
/// What Linux needs beyond its image and its files in order to reach a first process.
const LINUX_HEADROOM: u64 = 32 * MIB;
/// An archive and the files from it are in memory together, and the files may take only half of what is free.
const MEMORY_PER_INITRD_BYTE: u64 = 3;
/// Each archive in an initramfs starts at a multiple of this.
const ARCHIVE_ALIGNMENT: usize = 4;
/// An LZ4 stream needs this many zeros in order to end. Linux skips zeros between archives.
const ARCHIVE_PADDING: usize = 4;
/// The built-in kernel's scenarios show tasks that move between CPUs.
const BUILTIN_CPUS: u16 = 2;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    #[serde(with = "crate::emulated::link::as_json")]
    pub header: Header,
    pub architecture: Architecture,
    /// `None` if the guest runs in our own VMM.
    #[serde(skip)]
    pub qemu: Option<QemuPlan>,
    #[serde(with = "serde_bytes")]
    pub image: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub initrd: Vec<u8>,
    /// The guest's memory in bytes.
    pub memory: u64,
    pub disks: Vec<Disk>,
    pub shares: Vec<ShareDevice>,
    /// Whether the services answer the guest's `modprobe` and `trace`.
    pub has_questions: bool,
    /// Whether recording waits for the guest's `trace` command.
    pub has_trace_command: bool,
    /// These are started where the plan was made, before it is run.
    #[serde(skip)]
    pub services: Services,
    pub timeout: Option<Duration>,
    pub verbose: bool,
    /// `None` if there are no probes, and can be no branch tracers.
    pub tracing: Option<TracingPlan>,
    /// The branch tracers that the run starts with.
    pub branches: Option<Branches>,
    /// The size of each branch tracer's buffer in bytes.
    pub branch_buffer: usize,
    /// Whether a controller can change the run while it goes on.
    pub has_control: bool,
    pub hold: bool,
    pub confine: bool,
    /// Whether files are created while the guest runs, as a flight recorder and snapshots do.
    pub creates_files: bool,
    /// Whether consumers or triggers are waiting for the records.
    pub is_watched: bool,
    /// These are tried where the plan was made.
    #[serde(skip)]
    pub triggers: Vec<Trigger>,
    /// What the user should know about the plan, such as why the inline engine was not chosen.
    pub notices: Vec<String>,
}

impl Plan {
    /// Checks `options`, and reads every file that they name. The caller fills in the header's host.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let mut file = KernelFile::open(&options.kernel)?;
        file.probing = qemu::choose_probing(options, &file)?;
        let cpus = options.cpus.unwrap_or(if file.scenario.is_some() { BUILTIN_CPUS } else { 1 });
        check::check_options(options, cpus, file.image.release().is_some())?;

        let triggers = catching::triggers(options)?;
        let mut tracing = TracingPlan::new(&file, options, &triggers)?;
        let qemu = match &tracing {
            _ if file.probing == Probing::Patched => None,
            Some(tracing) => Some(QemuPlan::new(options, &tracing.kernel, true)?),
            None => Some(QemuPlan::new(options, &file.symbols(options)?, false)?),
        };
        let notice = match &mut tracing {
            Some(tracing) if qemu.is_none() => tracing.choose_engine(options)?,
            _ => None,
        };
        for disk in &options.disks {
            disk.open()?;
        }
        let header = trace_header(options, &file, tracing.as_ref(), cpus);
        let mut environment =
            Environment::new(options, &file, tracing.as_ref().map(|tracing| &tracing.kernel), &header.cmdline)?;
        let of_tracing = tracing.iter_mut().flat_map(|tracing| tracing.notices.drain(..));
        let notices = file
            .notice
            .take()
            .into_iter()
            .chain(notice)
            .chain(of_tracing)
            .chain(environment.notices.drain(..))
            .collect();
        let initrd = build_initrd(options, &file, &environment.archive)?;
        let memory = choose_memory(options, &file, &initrd)?;
        let (shares, services) = environment.into_services(memory);

        let mut branches = options.branches.clone();
        if let Some(Branches { vcpus, .. }) = &mut branches {
            vcpus.sort_unstable();
            vcpus.dedup();
        }
        Ok(Self {
            header,
            architecture: file.image.architecture(),
            memory,
            image: match qemu {
                Some(_) => qemu::bootable_image(file)?,
                None => file.image.into_bootable(),
            },
            qemu,
            initrd,
            disks: options.disks.clone(),
            shares,
            has_questions: services.answerer.is_some(),
            has_trace_command: options.trace_command.is_some(),
            services,
            timeout: options.timeout,
            verbose: options.verbose,
            tracing,
            branches,
            branch_buffer: options.branch_buffer,
            has_control: options.control.is_some(),
            hold: options.hold,
            confine: options.confine,
            creates_files: options.ring.is_some() || !options.snapshot_on.is_empty(),
            is_watched: !options.consumers.is_empty() || !triggers.is_empty(),
            triggers,
            notices,
        })
    }

    pub fn has_probes(&self) -> bool {
        self.tracing.as_ref().is_some_and(|tracing| tracing.settings.has_probes)
    }

    /// Says whether there are probes, and those are allowed to be breakpoints.
    pub fn may_have_breakpoints(&self) -> bool {
        let inline = self.tracing.as_ref().and_then(|tracing| tracing.inline);
        self.has_probes() && !inline.is_some_and(|request| request.is_required)
    }

    /// Says whether branch tracers may be attached, at the start or later.
    pub fn may_branch(&self) -> bool {
        self.tracing.as_ref().is_some_and(|tracing| tracing.may_branch)
    }

    pub fn is_linux(&self) -> bool {
        self.header.kernel_release.is_some()
    }

    pub fn has_command(&self) -> bool {
        !self.header.command.is_empty()
    }
}

/// Returns the guest's memory in bytes, which is a whole number of mebibytes.
fn choose_memory(options: &Options, file: &KernelFile, initrd: &[u8]) -> Result<u64, Error> {
    let mut needed = file.image.footprint() + MEMORY_PER_INITRD_BYTE * initrd.len() as u64;
    if file.image.release().is_some() {
        needed += LINUX_HEADROOM;
    }
    needed = needed.next_multiple_of(MIB);
    let default = if options.root.is_some() { DEFAULT_MEMORY_WITH_ROOT } else { DEFAULT_MEMORY };
    let given = options.memory.unwrap_or(default.max(2 * needed)) / MIB * MIB;
    if given < needed { Err(Error::TooLittleMemory { given, needed }) } else { Ok(given) }
}

/// Whether a part of the boot may be left out to save time. It stays if the user watches or records the boot, or has a kernel
/// parameter with one of `names` in it.
fn may_skip(options: &Options, names: &[&str]) -> bool {
    let is_named = |name| options.append.iter().any(|words| words.contains(name));
    !options.verbose && !options.boot && !names.iter().any(is_named)
}

/// The self-tests of the built-in cryptographic algorithms take a sixth of a distribution kernel's boot.
fn skips_crypto_tests(options: &Options) -> bool {
    may_skip(options, &["cryptomgr."])
}

/// Each byte on the console costs two VM exits, which together can take as long as the rest of the boot.
fn skips_console_messages(options: &Options) -> bool {
    may_skip(options, &["console", "earlycon", "earlyprintk"])
}

/// Returns the kernel's command line. Our parameters override the image's own, and the user's override ours.
fn kernel_cmdline(options: &Options, file: &KernelFile, tracing: Option<&TracingPlan>) -> String {
    let mut parameters: Vec<String> = Vec::new();
    parameters.extend(Some(file.image.bundled().cmdline.clone()).filter(|own| !own.is_empty()));
    if file.image.release().is_some() {
        parameters.push(file.image.arch().conventions().boot_parameters.into());
        if !options.has_devices() && file.image.architecture() == Architecture::X86_64 {
            parameters.push(linux::NO_PCI.into());
        }
        if !options.command.is_empty() {
            parameters.push(command::CMDLINE.into());
            // The trace has the whole log anyway, if that can be read from the kernel's ring.
            if skips_console_messages(options) && tracing.is_some_and(|tracing| tracing.kernel.log().is_some()) {
                parameters.push(linux::QUIET.into());
            }
            if skips_crypto_tests(options) {
                parameters.push(linux::NO_CRYPTO_TESTS.into());
            }
        }
    }
    if let Some(scenario) = file.scenario {
        parameters.push(scenario.cmdline());
    }
    parameters.extend_from_slice(&options.append);
    parameters.join(" ")
}

fn trace_header(options: &Options, file: &KernelFile, tracing: Option<&TracingPlan>, cpus: u16) -> Header {
    let probed = tracing.filter(|_| options.engine != Engine::None);
    let engine = match probed {
        Some(_) if file.probing == Probing::Emulated => "plugin",
        Some(TracingPlan { inline: Some(_), .. }) => "inline",
        Some(_) => "breakpoint",
        None => "none",
    };
    let returns = probed.map(|tracing| {
        if tracing.kernel.exits().is_some() || file.probing == Probing::Emulated { "sites" } else { "swap" }
    });
    let mut filter = filter_words(&options.filter);
    for pattern in &options.events {
        filter.extend(guestgraph_tracer::event_words(pattern));
    }
    filter.extend(options.fetch.iter().flat_map(|request| guestgraph_tracer::fetch_words(request)));
    filter.extend(catching::words(options));
    let settings = tracing.map(|tracing| tracing.settings);
    Header {
        engine: engine.into(),
        returns: returns.map(String::from),
        host: String::new(),
        kernel: options.kernel.display().to_string(),
        kernel_release: file.image.release(),
        cmdline: kernel_cmdline(options, file, tracing),
        command: options.command.iter().map(|word| word.to_string_lossy().into()).collect(),
        filter,
        args: options.args,
        retval: settings.is_some_and(|settings| settings.values.results),
        wakeups: settings.is_some_and(|settings| settings.wakeups),
        wakers: options.wakers,
        held_back: options.keep.holds_back(),
        cpus,
        depth_limit: DEPTH_LIMIT,
    }
}

/// Returns the user's initramfs, or else the image's own, followed by the command's. Linux unpacks the second over the first.
fn build_initrd(options: &Options, file: &KernelFile, for_command: &[u8]) -> Result<Vec<u8>, Error> {
    let mut initrd = match &options.initrd {
        Some(path) => read_file(path)?,
        None => file.image.bundled().initrd.clone(),
    };
    if !initrd.is_empty() && !for_command.is_empty() {
        initrd.resize(initrd.len().next_multiple_of(ARCHIVE_ALIGNMENT) + ARCHIVE_PADDING, 0);
    }
    initrd.extend_from_slice(for_command);
    Ok(initrd)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boot_is_cut_short_only_where_the_user_is_not_looking() {
        let skipped = |change: fn(&mut Options)| {
            let mut options = Options::new("vmlinuz");
            change(&mut options);
            (skips_console_messages(&options), skips_crypto_tests(&options))
        };
        assert_eq!(skipped(|options| options.append.push("nokaslr".into())), (true, true));
        assert_eq!(skipped(|options| options.append.push("nokaslr earlycon=uart8250,io,0x5fb".into())), (false, true));
        assert_eq!(skipped(|options| options.append.push("cryptomgr.panic_on_fail".into())), (true, false));
        assert_eq!(skipped(|options| options.boot = true), (false, false));
        assert_eq!(skipped(|options| options.verbose = true), (false, false));
    }
}
