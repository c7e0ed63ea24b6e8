//! The settings of a run.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use guestgraph_bts::Source;
use guestgraph_graph::sieve::Keep;
use serde::{Deserialize, Serialize};

use crate::consumers::Consumers;
use crate::control::Control;
use crate::{Copied, Disk, Filter, Share, TraceCommand};

/// How calls are observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Engine {
    /// Use the inline engine if the guest allows it, and otherwise breakpoints.
    #[default]
    Auto,
    /// Each site jumps to a trampoline, which writes to a ring with no VM exit.
    Inline,
    /// Each site holds a trap, so each call costs two VM exits.
    Breakpoint,
    /// Use no probes. Not one byte of the guest is changed, and only a branch tracer can see calls.
    None,
}

/// Where the guest runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum HostChoice {
    /// Use this machine's KVM, unless it is missing or too slow for the guest. Use QEMU for another architecture.
    #[default]
    Auto,
    /// Use this machine's KVM.
    Native,
    /// Use a KVM inside QEMU.
    Emulated,
    /// Have QEMU emulate the guest's CPU, with a plugin for the probes.
    Qemu,
}

/// The branch tracers that a run starts with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Branches {
    /// The source of their records. The default is the first of `pt`, `lbr` and `step` that works.
    pub source: Option<Source>,
    /// The vCPUs that get a tracer. If this is empty, they all do.
    pub vcpus: Vec<u16>,
}

/// The settings of a run: the machine, what runs in it, and what is recorded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The kernel to boot: the path of a bzImage, an arm64 Image, an ELF kernel or a build tree, or `builtin[:SCENARIO]`.
    pub kernel: PathBuf,
    /// The guest's own initramfs.
    pub initrd: Option<PathBuf>,
    /// Parameters to add to the kernel's command line.
    pub append: Vec<String>,
    /// The number of vCPUs. The default is 2 for the built-in kernel, and 1 for any other.
    pub cpus: Option<u16>,
    /// The guest's memory, in bytes. The default is 512 MiB, or 1 GiB with a [`Self::root`], or more if the guest's files need it.
    pub memory: Option<u64>,
    /// The guest's disks.
    pub disks: Vec<Disk>,
    /// A program on the host to run in the guest, followed by its arguments. Recording lasts while it runs.
    pub command: Vec<OsString>,
    /// Host files to copy into the guest for that program.
    pub copies: Vec<Copied>,
    /// A directory of the host's that is that program's root. The guest can read all of it, and change none of it: its
    /// writes are kept in memory. Without one, the guest has only the program, the copies and the shares.
    ///
    /// Like [`Self::shares`], this needs a program that calls [`serve_emulated_host`](crate::serve_emulated_host).
    pub root: Option<PathBuf>,
    /// Folders of the host's that the program sees live.
    pub shares: Vec<Share>,
    /// Directories of modules for the kernel, besides those that are found beside it, in its tree or in /lib/modules.
    pub modules: Vec<PathBuf>,
    /// The names and values of environment variables for the program.
    pub env: Vec<(OsString, OsString)>,
    /// The user that runs the program, as `USER` or `USER:GROUP` by name or number. The default is root.
    pub user: Option<String>,
    /// Whether the program has a terminal in place of pipes. All its output then goes to
    /// [`Streams::stdout`](crate::Streams::stdout).
    pub terminal: bool,
    /// If this is set, recording does not last while the program runs, but while a command runs under `trace`.
    pub trace_command: Option<TraceCommand>,
    /// Which calls to record.
    pub filter: Filter,
    /// Which of the outermost of those calls to keep. Consumers get only what is kept.
    pub keep: Keep,
    /// Triggers, each as `GLOB[:CONDITION]`, such as `vfs_write: retval == -EFAULT`. The trace ends with the first call or event that
    /// meets one, and the run just after it.
    pub stop_on: Vec<String>,
    /// Triggers at each of which the newest part of the trace is saved, under the name of its [`TraceFile`](crate::TraceFile) with
    /// `.1`, `.2` and so on. That part is the window of [`Self::ring`], or else 16 MiB.
    pub snapshot_on: Vec<String>,
    /// Whether to record each wake-up and each wait with its stack, even outside the calls that are recorded. That costs the guest as
    /// much as recording every call does. A run that records every call has wake-ups anyway.
    pub wakers: bool,
    /// Patterns that name the kernel events to record.
    pub events: Vec<String>,
    /// Whether to record each call's arguments, with the strings, paths and so on that they point to.
    pub args: bool,
    /// Whether to record each call's result.
    pub retval: bool,
    /// What else to read at calls and events, each as `GLOB:EXPR[,EXPR..]`, such as `vfs_write:file->f_inode->i_size`.
    pub fetch: Vec<String>,
    /// A vmlinux with the kernel's DWARF, or the directory of an unpacked debug package. Without one, DWARF is looked for in the
    /// kernel's own file, and then by its build id. A trace that is recorded with DWARF has source lines.
    pub debug_info: Option<PathBuf>,
    /// Whether to do without DWARF even if it is at hand.
    pub no_lines: bool,
    /// Also probes the functions that have no mcount site, by moving their first instructions out of line. In a kernel that has
    /// no sites at all, that is done anyway.
    pub all_functions: bool,
    /// Whether to record from the kernel's first C function on.
    pub boot: bool,
    /// If this is set, only that many of the newest bytes of the trace are kept. A stream gets them when the run ends.
    pub ring: Option<usize>,
    /// The consumers that receive calls and events as they are recorded.
    pub consumers: Consumers,
    /// How calls are observed.
    pub engine: Engine,
    /// How many bytes may wait in each vCPU's ring under the inline engine, or in QEMU. The default is the ring's size.
    pub inline_buffer: Option<usize>,
    /// The branch tracers to attach when recording begins.
    pub branches: Option<Branches>,
    /// The size in bytes of each branch tracer's buffer, and of the hardware's own buffer.
    pub branch_buffer: usize,
    /// A handle through which the run can be controlled while it lasts.
    pub control: Option<Control>,
    /// Whether to stop the guest where recording begins, until [`Control::go`] is called.
    pub hold: bool,
    /// Where the guest runs.
    pub host: HostChoice,
    /// The kernel that the emulated host itself boots.
    pub host_kernel: Option<PathBuf>,
    /// A time limit for the run, counted from the guest's first instruction.
    pub timeout: Option<Duration>,
    /// Whether to copy the guest's console to [`Streams::stderr`](crate::Streams::stderr) while a command runs.
    pub verbose: bool,
    /// Whether to confine the whole process with seccomp before the guest starts, as the `guestgraph` command does.
    /// That cannot be undone: afterwards the process can run no program, make no socket and create no file.
    pub confine: bool,
}

impl Options {
    /// Returns options that record everything that `kernel` does.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            initrd: None,
            append: Vec::new(),
            cpus: None,
            memory: None,
            disks: Vec::new(),
            command: Vec::new(),
            copies: Vec::new(),
            root: None,
            shares: Vec::new(),
            modules: Vec::new(),
            env: Vec::new(),
            user: None,
            terminal: false,
            trace_command: None,
            filter: Filter::default(),
            keep: Keep::default(),
            stop_on: Vec::new(),
            snapshot_on: Vec::new(),
            wakers: false,
            events: Vec::new(),
            args: false,
            retval: false,
            fetch: Vec::new(),
            debug_info: None,
            no_lines: false,
            all_functions: false,
            boot: false,
            ring: None,
            consumers: Consumers::default(),
            engine: Engine::Auto,
            inline_buffer: None,
            branches: None,
            branch_buffer: 4 << 20,
            control: None,
            hold: false,
            host: HostChoice::Auto,
            host_kernel: None,
            timeout: None,
            verbose: false,
            confine: false,
        }
    }

    /// Whether the guest has any device on its PCI bus.
    pub(crate) fn has_devices(&self) -> bool {
        !self.disks.is_empty() || !self.shares.is_empty() || self.root.is_some()
    }
}
