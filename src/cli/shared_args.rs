//! The options that `record` shares with `demo`, `ctl filter` and the guest's `trace`.

use std::path::PathBuf;
use std::time::Duration;

use guestgraph::{Branches, Engine, Filter, HostChoice, Options};

use super::values::{self, SourceChoice};

/// The options of both `record` and `ctl filter`.
#[derive(clap::Args)]
pub struct PatternArgs {
    /// Record only these functions and what they call
    #[arg(short, long, value_name = "GLOB", value_parser = values::patterns)]
    graph: Vec<Vec<String>>,
    /// Record only these functions
    #[arg(short = 'l', long, value_name = "GLOB", value_parser = values::patterns)]
    only: Vec<Vec<String>>,
    /// Hide these functions, but keep what they call
    #[arg(short = 'n', long, value_name = "GLOB", value_parser = values::patterns)]
    hide: Vec<Vec<String>>,
}

impl From<PatternArgs> for Filter {
    fn from(patterns: PatternArgs) -> Self {
        let mut filter = Self::default();
        filter.roots = patterns.graph.concat();
        filter.only = patterns.only.concat();
        filter.hidden = patterns.hide.concat();
        filter
    }
}

/// The options of both `record` and the guest's `trace`.
#[derive(clap::Args)]
pub struct SelectionArgs {
    #[command(flatten)]
    patterns: PatternArgs,
    /// Keep only calls whose depth is less than N
    #[arg(short = 'D', long, value_name = "N")]
    depth: Option<usize>,
    /// Record the kernel's events too, such as sched:sched_switch or 'irq:*'
    #[arg(short, long, value_name = "EVENT", value_parser = values::patterns)]
    event: Vec<Vec<String>>,
}

impl SelectionArgs {
    pub fn into_filter_and_events(self) -> (Filter, Vec<String>) {
        let mut filter = Filter::from(self.patterns);
        filter.depth = self.depth;
        (filter, self.event.concat())
    }
}

/// The options of both `record` and `demo`.
#[derive(clap::Args)]
pub struct TracingArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Record each call's arguments, with the strings, paths and so on that they point to
    #[arg(long)]
    args: bool,
    /// Record each call's result
    #[arg(long)]
    retval: bool,
    /// Read these at each call or event that matches, such as 'vfs_write:file->f_inode->i_size'
    #[arg(long, value_name = "GLOB:EXPR[,EXPR..]")]
    fetch: Vec<String>,
    /// The vmlinux or the unpacked debug package that has the kernel's DWARF, for source lines
    #[arg(long, value_name = "FILE")]
    debug_info: Option<PathBuf>,
    /// Record no source lines, even if the kernel's DWARF is at hand
    #[arg(long, conflicts_with = "debug_info")]
    no_lines: bool,
    /// Also trace the functions that have no mcount site, such as those in lib/. A kernel with no sites needs no such option
    #[arg(long)]
    all_functions: bool,
    /// How calls are observed
    #[arg(long, value_enum, default_value_t)]
    engine: Engine,
    /// How many bytes may wait in each vCPU's ring under the inline engine, or in QEMU [default: the ring's size]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    inline_buffer: Option<u64>,
    /// Attach branch tracers. auto takes the first of pt, lbr and step that works; bts and host-lbr trace the host, not the guest
    #[arg(long, value_name = "SOURCE", value_parser = values::source())]
    branches: Option<SourceChoice>,
    /// Attach the branch tracers only to these vCPUs [default: all]
    #[arg(long, value_name = "LIST", value_parser = values::vcpus, requires = "branches")]
    branch_vcpu: Vec<Vec<u16>>,
    /// The size of each branch tracer's buffer [default: 4M]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    branch_buffer: Option<u64>,
    /// The number of vCPUs, from 1 to 8 [default: 1, or 2 for the built-in kernel]
    #[arg(long, value_name = "N")]
    cpus: Option<u16>,
    /// End the run this long after the guest's first instruction
    #[arg(long, value_name = "TIME", value_parser = values::timeout)]
    timeout: Option<Duration>,
    /// Where the guest runs
    #[arg(long, value_enum, default_value_t)]
    host: HostChoice,
    /// The kernel that the emulated host boots [default: one from scripts/setup, else the guest's, else this machine's]
    #[arg(long, value_name = "FILE")]
    host_kernel: Option<PathBuf>,
    /// Show the guest's kernel log
    #[arg(short, long)]
    verbose: bool,
    /// Do not confine the VMM with seccomp
    #[arg(long)]
    no_seccomp: bool,
}

impl TracingArgs {
    /// Returns the options for recording `kernel` in this way.
    pub fn into_options(self, kernel: PathBuf) -> Options {
        let mut options = Options::new(kernel);
        (options.filter, options.events) = self.selection.into_filter_and_events();
        options.args = self.args;
        options.retval = self.retval;
        options.fetch = self.fetch;
        options.debug_info = self.debug_info;
        options.no_lines = self.no_lines;
        options.all_functions = self.all_functions;
        options.engine = self.engine;
        options.inline_buffer = self.inline_buffer.map(|bytes| bytes as usize);
        if let Some(SourceChoice(source)) = self.branches {
            let mut branches = Branches::default();
            branches.source = source;
            branches.vcpus = self.branch_vcpu.concat();
            options.branches = Some(branches);
        }
        if let Some(bytes) = self.branch_buffer {
            options.branch_buffer = bytes as usize;
        }
        options.cpus = self.cpus;
        options.timeout = self.timeout;
        options.host = self.host;
        options.host_kernel = self.host_kernel;
        options.verbose = self.verbose;
        options.confine = !self.no_seccomp;
        options
    }
}
