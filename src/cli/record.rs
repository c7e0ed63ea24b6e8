use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use guestgraph::consumers::Topic;
use guestgraph::control::{Control, Socket};
use guestgraph::graph::replay::{Replay, Style};
use guestgraph::script::Script;
use guestgraph::{Branches, Copied, Disk, Engine, Filter, HostChoice, Options, Recording, Streams, TraceFile};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::progress::Beside;
use super::values::SourceChoice;
use super::{DEFAULT_TRACE, outcome, pager, progress, say, terminal, values};

#[derive(clap::Args)]
pub struct Args {
    /// A bzImage, an ELF vmlinux, or builtin[:SCENARIO]
    #[arg(short, long)]
    kernel: PathBuf,
    /// The guest's own initramfs
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// More kernel parameters
    #[arg(long, value_name = "PARAMETERS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// The guest's memory [default: 512M, or more if its files need it]
    #[arg(short, long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<u64>,
    /// A raw disk image, as /dev/vda and onwards
    #[arg(long, value_name = "FILE[:ro]", value_parser = values::disk())]
    disk: Vec<Disk>,
    /// Copy a file or directory into the guest, to the same absolute path or to DST
    #[arg(long, value_name = "SRC[:DST]", value_parser = values::copied())]
    copy: Vec<Copied>,
    /// The trace; one that is there already is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_TRACE)]
    output: PathBuf,
    #[command(flatten)]
    tracing: Tracing,
    /// Record from start_kernel on
    #[arg(long)]
    boot: bool,
    /// Keep only the newest part of the trace, of this size
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    ring: Option<u64>,
    /// Print the graph as it is recorded
    #[arg(long)]
    live: bool,
    /// Run this rhai script over the calls and events as they are recorded
    #[arg(long, value_name = "FILE")]
    script: Vec<PathBuf>,
    /// Take `guestgraph ctl` on this Unix socket, which appears when recording begins
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    /// Stop the guest where recording begins, until `ctl go`
    #[arg(long)]
    hold: bool,
    /// A program of this host's to run in the guest; recording lasts while it runs
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// The options that `ctl filter` takes too.
#[derive(clap::Args)]
pub struct Patterns {
    /// Record only these functions and what they call
    #[arg(short, long, value_name = "GLOB", value_delimiter = ',')]
    graph: Vec<String>,
    /// Record only these functions
    #[arg(short = 'l', long, value_name = "GLOB", value_delimiter = ',')]
    only: Vec<String>,
    /// Hide these functions, but keep what they call
    #[arg(short = 'n', long, value_name = "GLOB", value_delimiter = ',')]
    hide: Vec<String>,
}

impl From<Patterns> for Filter {
    fn from(patterns: Patterns) -> Self {
        let mut filter = Self::default();
        (filter.roots, filter.only, filter.hidden) = (patterns.graph, patterns.only, patterns.hide);
        filter
    }
}

/// The options that `demo` takes too.
#[derive(clap::Args)]
pub struct Tracing {
    #[command(flatten)]
    patterns: Patterns,
    /// Keep only calls whose depth is less than N
    #[arg(short = 'D', long, value_name = "N")]
    depth: Option<usize>,
    /// Record the kernel's events too, such as sched:sched_switch or 'irq:*'
    #[arg(short, long, value_name = "EVENT", value_delimiter = ',')]
    event: Vec<String>,
    /// Record each call's arguments
    #[arg(long)]
    args: bool,
    /// Record each call's result
    #[arg(long)]
    retval: bool,
    /// How calls are observed
    #[arg(long, value_enum, default_value_t)]
    engine: Engine,
    /// How much may wait in each vCPU's ring, under the inline engine [default: all that it holds]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    inline_buffer: Option<u64>,
    /// Attach branch tracers; auto tries pt, lbr and step, and bts and host-lbr see the host's side
    #[arg(long, value_name = "SOURCE", value_parser = values::source())]
    branches: Option<SourceChoice>,
    /// Attach them to these vCPUs [default: all]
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
    /// The emulated host's own kernel [default: one from scripts/setup, else the guest's]
    #[arg(long, value_name = "FILE")]
    host_kernel: Option<PathBuf>,
    /// Show the guest's kernel log
    #[arg(short, long)]
    verbose: bool,
    /// Do not confine the VMM with seccomp
    #[arg(long)]
    no_seccomp: bool,
}

impl Tracing {
    pub fn options(self, kernel: PathBuf) -> Options {
        let mut options = Options::new(kernel);
        options.filter = self.patterns.into();
        options.filter.depth = self.depth;
        options.branches = self.branches.map(|SourceChoice(source)| {
            let mut branches = Branches::default();
            (branches.source, branches.vcpus) = (source, self.branch_vcpu.concat());
            branches
        });
        (options.events, options.args, options.retval) = (self.event, self.args, self.retval);
        options.inline_buffer = self.inline_buffer.map(|bytes| bytes as usize);
        options.branch_buffer = self.branch_buffer.map_or(options.branch_buffer, |bytes| bytes as usize);
        (options.engine, options.cpus, options.timeout) = (self.engine, self.cpus, self.timeout);
        (options.host, options.host_kernel, options.verbose) = (self.host, self.host_kernel, self.verbose);
        options.confine = !self.no_seccomp;
        options
    }
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let mut options = args.tracing.options(args.kernel);
    (options.initrd, options.append, options.memory) = (args.initrd, args.append, args.memory);
    (options.copies, options.command) = (args.copy, args.command);
    (options.disks, options.boot, options.ring) = (args.disk, args.boot, args.ring.map(|bytes| bytes as usize));
    (options.control, options.hold) = (args.control.is_some().then(Control::new), args.hold);

    let mut consumers = Vec::new();
    let scripts =
        args.script.iter().map(|path| Script::load(path, Beside(io::stdout()))).collect::<Result<Vec<_>, _>>()?;
    for script in &scripts {
        let consumer = options.consumers.add(script.clone());
        script.topics().into_iter().try_for_each(|topic| consumer.subscribe(topic))?;
        consumers.push(consumer);
    }
    if args.live {
        let style = Style { colour: pager::colour(clap::ColorChoice::Auto), ..Style::default() };
        let consumer = options.consumers.add(Replay::new(style, Beside(io::stdout())));
        consumer.subscribe(Topic::Everything)?;
        consumers.push(consumer);
    }

    let (recording, mut streams) = prepare(&options, Streams::to_file(TraceFile::new(&args.output)?))?;
    let socket =
        args.control.zip(options.control.clone()).map(|(path, control)| Socket::serve(&path, control)).transpose()?;
    (streams.stdout, streams.stderr) = (Box::new(Beside(io::stdout())), Box::new(Beside(io::stderr())));
    let console = options.command.is_empty();
    let (stdin, restore_terminal) = terminal::input(console);
    streams.stdin = stdin;
    let shown = progress::show(recording.progress());
    let outcome = recording.run(streams);
    drop((shown, restore_terminal));

    socket.map(Socket::close).transpose()?;
    let outcome = outcome?;
    // A consumer's failure does not cost the recording, or change how the run ended.
    let ends = consumers.into_iter().map(|consumer| consumer.finish()).chain(scripts.iter().map(Script::end));
    ends.filter_map(Result::err).filter(|error| error.kind() != io::ErrorKind::BrokenPipe).for_each(say);
    outcome::report(&outcome, &args.output, (console || options.verbose) && outcome.console_had_log);
    // No time passed for a guest that never started, and no trace was written.
    if outcome.summary.end_ns > 0 {
        let mut what = format!("{} calls", outcome.calls);
        if outcome.events > 0 {
            what += &format!(" and {} events", outcome.events);
        }
        if outcome.branches + outcome.branch_gaps > 0 {
            what += &format!(" and {} branches, with {} gaps,", outcome.branches, outcome.branch_gaps);
        }
        let kept = if options.ring.is_some() { "; the newest are" } else { "" };
        say(format_args!("recorded {what}{kept} in {}", args.output.display()));
    }
    Ok(outcome.exit_status())
}

/// Says each line that it is given.
struct Notices;

impl Write for Notices {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        String::from_utf8_lossy(lines).lines().for_each(say);
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Checks everything that can be checked, and has Ctrl-C and its kin end the run in good order.
pub fn prepare(options: &Options, mut streams: Streams) -> anyhow::Result<(Recording, Streams)> {
    let recording = Recording::prepare(options)?;
    streams.notices = Box::new(Notices);
    if let Some(notice) = recording.notice() {
        say(notice);
    }
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, streams.interrupt.clone())?;
    }
    // A limit on the size of files is then an error like a full disk.
    signal_hook::flag::register(SIGXFSZ, std::sync::Arc::default())?;
    Ok((recording, streams))
}
