//! A run, worked out in full before anything boots.
//!
//! A plan holds every byte that the run needs and names no file, so it can be handed to the emulated host as it is.

use std::time::Duration;

use guestgraph_bts::Source;
use guestgraph_graph::Header;
use guestgraph_graph::builder::DEPTH_LIMIT;
use guestgraph_guest::{Kernel, command, linux};
use serde::{Deserialize, Serialize};

use crate::kernel_file::{KernelFile, read_file};
use crate::probes::{Means, Table};
use crate::{Branches, Engine, Error, Filter, MAX_CPUS, Options};

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 512 * MIB;
/// What Linux needs beyond its image and its files in order to reach a first process.
const LINUX_HEADROOM: u64 = 32 * MIB;
const BRANCH_BUFFERS: std::ops::RangeInclusive<usize> = 1 << 10..=1 << 30;

#[derive(Serialize, Deserialize)]
pub struct Tracing {
    pub kernel: Kernel,
    pub filter: Filter,
    pub means: Means,
    pub table: Table,
    /// Whether branch tracers may be attached, now or later.
    pub may_branch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub header: Header,
    #[serde(with = "serde_bytes")]
    pub image: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub initrd: Vec<u8>,
    pub memory: u64,
    pub timeout: Option<Duration>,
    pub verbose: bool,
    /// `None` if there are no probes, and can be no branch tracers.
    pub tracing: Option<Tracing>,
    pub branches: Option<Branches>,
    pub branch_buffer: usize,
    pub hold: bool,
}

impl Plan {
    /// Checks `options`, and reads all that they name. The header's host is left for the caller to choose.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let file = KernelFile::open(&options.kernel)?;
        let release = file.image.release();
        let has_command = !options.command.is_empty();
        let cpus = options.cpus.unwrap_or(if file.scenario.is_some() { 2 } else { 1 });
        check(options, cpus, release.is_some())?;

        let (probes, may_branch) = (options.engine != Engine::None, may_branch(options));
        let tracing = (probes || may_branch).then(|| tracing(&file, options)).transpose()?;
        let returns = |it: &Tracing| if it.kernel.exits().is_some() { "sites" } else { "swap" }.into();
        let initrd = initrd(options)?;
        // An archive and the files from it are in memory together, and the files may take only half of what is free.
        let needed =
            file.image.footprint() + 3 * initrd.len() as u64 + if release.is_some() { LINUX_HEADROOM } else { 0 };
        let needed = needed.next_multiple_of(MIB);
        let memory = options.memory.unwrap_or(DEFAULT_MEMORY.max(2 * needed)) / MIB * MIB;
        if memory < needed {
            return Err(Error::TooLittleMemory { given: memory, needed });
        }

        let own = [release.is_some().then_some(linux::CMDLINE), has_command.then_some(command::CMDLINE)];
        let own = own.into_iter().flatten().map(String::from).chain(file.scenario.map(|scenario| scenario.cmdline()));
        let header = Header {
            engine: if probes { "breakpoint" } else { "none" }.into(),
            returns: tracing.as_ref().filter(|_| probes).map(returns),
            host: String::new(),
            kernel: options.kernel.display().to_string(),
            kernel_release: release,
            cmdline: own.chain(options.append.iter().cloned()).collect::<Vec<_>>().join(" "),
            command: options.command.iter().map(|word| word.to_string_lossy().into()).collect(),
            filter: options.filter.words(),
            cpus,
            depth_limit: DEPTH_LIMIT,
        };
        let Options { timeout, verbose, branch_buffer, hold, .. } = *options;
        let (image, mut branches) = (file.image.into_bootable(), options.branches.clone());
        if let Some(Branches { vcpus, .. }) = &mut branches {
            vcpus.sort_unstable();
            vcpus.dedup();
        }
        Ok(Self { header, image, initrd, memory, timeout, verbose, tracing, branches, branch_buffer, hold })
    }

    pub fn has_breakpoints(&self) -> bool {
        self.tracing.as_ref().is_some_and(|tracing| tracing.means.probes)
    }

    pub fn is_live(&self) -> bool {
        self.tracing.as_ref().is_some_and(|tracing| tracing.means.live)
    }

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

fn may_branch(options: &Options) -> bool {
    options.branches.is_some() || options.control.is_some()
}

/// Whether the run starts with a tracer of the guest's branches.
fn has_guest_branches(options: &Options) -> bool {
    options.branches.as_ref().is_some_and(|branches| branches.source.is_none_or(Source::sees_guest))
}

fn check(options: &Options, cpus: u16, is_linux: bool) -> Result<(), Error> {
    let sees_calls = options.engine != Engine::None || has_guest_branches(options) || options.control.is_some();
    let fault = if !(1..=MAX_CPUS).contains(&cpus) {
        format!("--cpus must be from 1 to {MAX_CPUS}")
    } else if options.filter.depth == Some(0) {
        "-D 0 would keep no call; the outermost calls have depth 0, so -D 1 keeps just them".into()
    } else if !is_linux && (!options.command.is_empty() || options.initrd.is_some()) {
        format!("{} is not Linux, so it can run neither `-- CMD` nor an --initrd", options.kernel.display())
    } else if options.command.is_empty() && !options.copies.is_empty() {
        "--copy adds files for a command; give one after `--`".into()
    } else if !sees_calls && options.filter != Filter::default() {
        "--engine none records no calls, so -g, -l, -n and -D have nothing to filter; --branches step would".into()
    } else if options.hold && options.control.is_none() {
        "--hold waits for `guestgraph ctl go`, so it needs --control".into()
    } else if !BRANCH_BUFFERS.contains(&options.branch_buffer) {
        "--branch-buffer must be from 1K to 1G".into()
    } else if let Some(&cpu) = options.branches.iter().flat_map(|it| &it.vcpus).find(|&&cpu| cpu >= cpus) {
        return Err(Error::no_vcpu(cpu, cpus));
    } else if options.engine == Engine::None && options.branches.iter().any(|it| it.source == Some(Source::Lbr)) {
        return Err(Error::lbr_needs_breakpoints());
    } else {
        return Ok(());
    };
    Err(Error::Usage(fault))
}

fn tracing(file: &KernelFile, options: &Options) -> Result<Tracing, Error> {
    let (probes, live) = (options.engine != Engine::None, options.control.is_some());
    let kernel = if probes { file.traceable()? } else { file.symbols()? };
    if kernel.banner().is_some() && kernel.before_init().is_none() && options.command.is_empty() {
        return Err(Error::lacking("cannot tell when this kernel starts its first process", "give it `-- CMD`"));
    }
    let (filter, means) = (options.filter.clone(), Means { probes, branches: has_guest_branches(options), live });
    Ok(Tracing {
        table: Table::new(&kernel, &filter, means, &[])?,
        kernel,
        filter,
        means,
        may_branch: may_branch(options),
    })
}

/// The user's initramfs, and after it the command's. Linux unpacks one over the other.
fn initrd(options: &Options) -> Result<Vec<u8>, Error> {
    let mut initrd = options.initrd.as_deref().map(read_file).transpose()?.unwrap_or_default();
    if !options.command.is_empty() {
        let directory = std::env::current_dir().map_err(|cause| Error::Read { path: ".".into(), cause })?;
        // Linux skips zeros between archives, and an LZ4 stream needs four of them to end.
        let padding = if initrd.is_empty() { 0 } else { 4 };
        initrd.resize(initrd.len().next_multiple_of(4) + padding, 0);
        initrd.extend(command::initramfs(&options.command, &options.copies, &directory)?);
    }
    Ok(initrd)
}
