//! `guestgraph record`.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use guestgraph::consumers::{Consumer, Consumers, Topic};
use guestgraph::control::{Control, Socket};
use guestgraph::graph::End;
use guestgraph::graph::replay::{Replay, Style};
use guestgraph::script::Script;
use guestgraph::{Disk, Options, Outcome, Recording, Streams, TraceFile};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::catching::CatchingArgs;
use super::environment::EnvironmentArgs;
use super::outlet::{Outlet, Stream};
use super::progress::{ProgressLine, SharedTerminal};
use super::shared_args::TracingArgs;
use super::terminal::{self, GuestInput};
use super::tty::Tty;
use super::{DEFAULT_TRACE, outcome, pager, say, values};

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot: a bzImage, an ELF vmlinux, an arm64 Image, a build tree, or builtin[:SCENARIO]
    #[arg(short, long)]
    kernel: PathBuf,
    /// The guest's own initramfs
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Add these parameters to the kernel's command line
    #[arg(long, value_name = "PARAMETERS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// The guest's memory [default: 512M, or 1G with --root, or more if its files need it]
    #[arg(short, long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<u64>,
    /// Give the guest a raw disk image; the first is /dev/vda
    #[arg(long, value_name = "FILE[:ro]", value_parser = values::disk())]
    disk: Vec<Disk>,
    #[command(flatten)]
    environment: EnvironmentArgs,
    /// Write the trace to this file; an earlier trace is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_TRACE)]
    output: PathBuf,
    #[command(flatten)]
    tracing: TracingArgs,
    /// Record from start_kernel on
    #[arg(long)]
    boot: bool,
    /// Keep only the newest SIZE of the trace
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    ring: Option<u64>,
    /// Print the graph as it is recorded
    #[arg(long)]
    live: bool,
    /// Run this rhai script over the calls and events as they are recorded
    #[arg(long, value_name = "FILE")]
    script: Vec<PathBuf>,
    /// Listen for `guestgraph ctl` on this Unix socket, which appears when recording begins
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    /// Stop the guest where recording begins, until `ctl go`
    #[arg(long)]
    hold: bool,
    #[command(flatten)]
    catching: CatchingArgs,
    /// A program on this host to run in the guest; recording lasts while it runs
    #[arg(last = true, value_name = "CMD", help_heading = "Arguments")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    run_adjusted(args, |_| {})
}

/// Records with the options that `adjust` makes of `args`.
pub fn run_adjusted(args: Args, adjust: impl FnOnce(&mut Options)) -> anyhow::Result<u8> {
    let mut options = args.tracing.into_options(args.kernel);
    options.initrd = args.initrd;
    options.append = args.append;
    options.memory = args.memory;
    options.disks = args.disk;
    args.environment.apply_to(&mut options);
    args.catching.apply_to(&mut options);
    options.command = args.command;
    options.boot = args.boot;
    options.ring = args.ring.map(|bytes| bytes as usize);
    options.hold = args.hold;
    adjust(&mut options);
    if options.terminal
        && let Some(term) = std::env::var_os("TERM")
    {
        options.env.insert(0, ("TERM".into(), term));
    }
    let control = Control::new();
    if args.control.is_some() {
        options.control = Some(control.clone());
    }
    let live_output = LiveOutput::subscribe(&options.consumers, &args.script, args.live)?;

    let mut trace_file = TraceFile::new(&args.output)?;
    trace_file.protect(&[options.inputs(), args.script].concat())?;
    let recording = Recording::prepare(&options)?;
    let has_reader =
        args.output.metadata().is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_socket());
    let mut streams = if has_reader {
        Streams::new(Outlet::new(trace_file, recording.progress()))
    } else {
        Streams::to_file(trace_file)
    };
    connect(&recording, &mut streams)?;
    let socket = args.control.map(|path| Socket::serve(&path, control)).transpose()?;
    let is_console = options.command.is_empty();
    let GuestInput { reader, raw_mode } = terminal::guest_input(is_console);
    streams.stdin = reader;
    let tty = options.terminal.then(|| Tty::connect(&mut streams)).transpose()?;
    streams.stdout = Box::new(SharedTerminal(Stream::Stdout));
    streams.stderr = Box::new(SharedTerminal(Stream::Stderr));
    Stream::Stdout.bound_by(recording.progress());
    Stream::Stderr.bound_by(recording.progress());

    let interrupt = streams.interrupt.clone();
    let progress_line = ProgressLine::of_run(recording.progress());
    let result = recording.run(streams);
    drop(progress_line);
    drop(raw_mode);
    drop(tty);

    if let Some(socket) = socket {
        socket.close()?;
    }
    let mut outcome = result?;
    live_output.finish(&outcome);
    let log_was_shown = (is_console || options.verbose) && outcome.console_had_log;
    outcome::report(&outcome, &args.output, log_was_shown);
    if outcome::has_trace(&outcome) {
        outcome::report_totals(&outcome, &args.output, options.ring.is_some());
    }
    if Stream::Stdout.has_given_up() {
        say(
            "the reader of standard output was not keeping up when the run had to end, so the rest of that output is lost",
        );
        // The guest may have finished in time, but the user has not got all that it wrote.
        if matches!(outcome.summary.end, End::Exit | End::Poweroff) {
            outcome.summary.end = if interrupt.load(Ordering::Relaxed) { End::Interrupted } else { End::Timeout };
        }
    }
    Ok(outcome.exit_status())
}

/// Sends the notices of `recording` to stderr, and makes Ctrl-C, `SIGTERM` and `SIGHUP` end it in good order.
pub fn connect(recording: &Recording, streams: &mut Streams) -> anyhow::Result<()> {
    streams.notices = Box::new(NoticeWriter);
    if let Some(notice) = recording.notice() {
        say(notice);
    }
    // `nohup` protects a process by having it ignore the signal.
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register(signal, streams.interrupt.clone())?;
    }
    // With this signal caught, a limit on the size of files is an error like a full disk.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(())
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. With no new action, the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The consumers that print while the run lasts: the scripts of `--script`, and the graph of `--live`.
struct LiveOutput {
    consumers: Vec<Consumer>,
    scripts: Vec<Script>,
}

impl LiveOutput {
    fn subscribe(registry: &Consumers, script_paths: &[PathBuf], show_graph: bool) -> anyhow::Result<Self> {
        let mut output = Self { consumers: Vec::new(), scripts: Vec::new() };
        for path in script_paths {
            let script = Script::load(path, BufWriter::new(SharedTerminal(Stream::Stdout)))?;
            let consumer = registry.add(script.clone());
            for topic in script.topics() {
                consumer.subscribe(topic)?;
            }
            output.consumers.push(consumer);
            output.scripts.push(script);
        }
        if show_graph {
            let style = Style { colour: pager::colour(clap::ColorChoice::Auto), ..Style::default() };
            let consumer = registry.add(Replay::new(style, SharedTerminal(Stream::Stdout)));
            consumer.subscribe(Topic::Everything)?;
            output.consumers.push(consumer);
        }
        Ok(output)
    }

    /// Ends each consumer. A failure is reported, but it does not change how the run ended.
    fn finish(self, outcome: &Outcome) {
        let report = |result: io::Result<()>| {
            if let Err(error) = result
                && !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::TimedOut)
            {
                say(error);
            }
        };
        for consumer in self.consumers {
            report(consumer.finish());
        }
        if outcome.events == 0 && self.scripts.iter().any(Script::takes_any_event) {
            say("a script has on_event, but no event was recorded; give on_event a pattern, or record with -e");
        }
        for script in self.scripts {
            report(script.end());
        }
    }
}

/// Prints each line that it is given as a message of guestgraph's.
struct NoticeWriter;

impl Write for NoticeWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for line in String::from_utf8_lossy(bytes).lines() {
            say(line);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
