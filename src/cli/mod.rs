//! The command line: one file for each subcommand, and a few for what they share.

mod catching;
mod ctl;
mod demo;
mod doctor;
mod dump;
mod environment;
mod generate;
mod info;
mod list;
mod logging;
mod misses;
mod outcome;
mod outlet;
mod pager;
mod progress;
mod record;
mod replay;
mod report;
mod shared_args;
mod shell;
mod source;
mod stacks;
mod terminal;
mod tty;
mod tui;
mod values;
mod vocabulary;
mod why;

use std::fmt::Display;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use guestgraph::graph;

use self::outlet::Stream;
use self::progress::SharedTerminal;
pub use self::vocabulary::FLAGS;

const DEFAULT_TRACE: &str = "guestgraph.trace";
const EXIT_USAGE: u8 = 2;
const EXIT_FAILURE: u8 = 125;

/// Records an unmodified kernel's function graph from outside its VM.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace the built-in kernel, and print its graph
    #[command(after_help = "Example: guestgraph demo -g walk_path")]
    Demo(demo::Args),
    /// Check what this machine and a kernel can do, and say how to fix what they cannot
    #[command(after_help = "Example: guestgraph doctor -k vmlinuz --json")]
    Doctor(doctor::Args),
    /// List a kernel's traceable functions
    #[command(after_help = "Example: guestgraph list -k vmlinuz 'vfs_*'")]
    List(list::Args),
    /// Boot a kernel, and record its calls
    #[command(after_help = "Example: guestgraph record -k vmlinuz -g __x64_sys_mkdir -- mkdir /x")]
    Record(Box<record::Args>),
    /// Boot a kernel into your own shell, where `trace CMD` records a command
    #[command(after_help = "Example: guestgraph shell -k vmlinuz\nThen, in the guest: trace -g vfs_mkdir mkdir /tmp/x")]
    Shell(Box<shell::Args>),
    /// Control a run that was started with --control
    #[command(after_help = "Example: guestgraph ctl run.sock attach --source step --vcpu 1")]
    Ctl(ctl::Args),
    /// Print a trace as a function graph
    #[command(after_help = "Example: guestgraph replay --no-irqs --comm mkdir -D 3")]
    Replay(replay::Args),
    /// Summarise a trace by function or by call path, or compare it with another
    #[command(after_help = "Example: guestgraph report --sort self --top 20")]
    Report(report::Args),
    /// Say where the time of one call went, and whom it waited for
    #[command(
        after_help = "Example: guestgraph why vfs_fsync",
        override_usage = "guestgraph why [OPTIONS] [FILE] <FUNCTION>"
    )]
    Why(why::Args),
    /// Browse a trace in the terminal
    #[command(after_help = "Example: guestgraph tui\nThere, ? lists the keys.")]
    Tui(tui::Args),
    /// Show the calls that were open in every vCPU and task when a trace ended
    #[command(after_help = "Example: guestgraph stacks panic.trace")]
    Stacks(stacks::Args),
    /// Export a trace in another format
    #[command(after_help = "Example: guestgraph dump --format jsonl -o calls.jsonl")]
    Dump(dump::Args),
    /// Describe a trace
    #[command(after_help = "Example: guestgraph info --json")]
    Info(info::Args),
    /// Print completions for a shell
    #[command(
        after_help = "Example: guestgraph completions bash >~/.local/share/bash-completion/completions/guestgraph"
    )]
    Completions(generate::Completions),
    /// Print the man page
    #[command(after_help = "Example: guestgraph man | man -l -")]
    Man,
}

/// Prints a message of guestgraph's own, on stderr.
fn say(message: impl Display) {
    // Stderr may be closed, which is no reason to stop.
    _ = SharedTerminal(Stream::Stderr)
        .write_all(progress::with_line_ends(format!("guestgraph: {message}\n")).as_bytes());
}

/// Runs the command line, and returns its exit status.
pub fn main() -> u8 {
    match run(Cli::parse().command) {
        Ok(status) => status,
        Err(error) if is_closed_output(&error) => 0,
        Err(error) => {
            say(&error);
            exit_status(&error)
        }
    }
}

fn run(command: Command) -> anyhow::Result<u8> {
    logging::init()?;
    tracing::debug!(version = env!("CARGO_PKG_VERSION"), "guestgraph has started");
    match command {
        // These exit with a status that depends on how the guest ended.
        Command::Demo(args) => return demo::run(args),
        Command::Record(args) => return record::run(*args),
        Command::Shell(args) => return shell::run(*args),
        Command::Doctor(args) => return doctor::run(&args),
        Command::List(args) => list::run(&args)?,
        Command::Ctl(args) => ctl::run(args)?,
        Command::Replay(args) => replay::run(&args)?,
        Command::Report(args) => report::run(&args)?,
        Command::Why(args) => why::run(&args)?,
        Command::Tui(args) => tui::run(&args)?,
        Command::Stacks(args) => stacks::run(&args)?,
        Command::Dump(args) => dump::run(&args)?,
        Command::Info(args) => info::run(&args)?,
        Command::Completions(args) => generate::completions(&args, Cli::command())?,
        Command::Man => generate::man(Cli::command())?,
    }
    Ok(0)
}

/// Returns whether `error` only means that the reader has had enough, as with `replay | head` or a pager that is quit.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref() {
        Some(graph::Error::Output(cause)) => Some(cause),
        _ => error.downcast_ref::<io::Error>(),
    };
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

fn exit_status(error: &anyhow::Error) -> u8 {
    if let Some(error) = error.downcast_ref::<guestgraph::Error>() {
        error.exit_status()
    } else if let Some(graph::Error::NoMatch { .. } | graph::Error::NoCall { .. }) = error.downcast_ref() {
        EXIT_USAGE
    } else {
        EXIT_FAILURE
    }
}
