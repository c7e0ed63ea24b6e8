//! `guestgraph ctl`.

use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::Filter;
use guestgraph::control::{Control, Status, TracerState, TracerStatus};
use guestgraph::graph::text::printable;

use super::say;
use super::shared_args::PatternArgs;
use super::values::{self, SourceChoice};

#[derive(clap::Args)]
pub struct Args {
    /// The socket that `record --control` made
    socket: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a branch tracer, and print its id
    Attach {
        /// The source of its records; auto takes the source that is running, or else the best that works
        #[arg(long, default_value = "auto", value_parser = values::source())]
        source: SourceChoice,
        #[command(flatten)]
        target: VcpuArg,
    },
    /// Release branch tracers
    Detach {
        /// Release only the tracer with this id
        #[arg(long)]
        id: Option<u64>,
        #[command(flatten)]
        target: VcpuArg,
    },
    /// Pause recording; the guest keeps running
    Pause(PauseArgs),
    /// Resume recording
    Resume(PauseArgs),
    /// Replace the filter; with no pattern, clear it
    Filter {
        /// Add to the filter instead of replacing it
        #[arg(long)]
        append: bool,
        #[command(flatten)]
        patterns: PatternArgs,
    },
    /// Show what is being recorded
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Release a guest that --hold has stopped
    Go,
    /// Save the window of --ring as a trace; the guest keeps running
    Snapshot {
        /// Write the trace to this file; an earlier trace is kept as FILE.old
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// End the run, and wait until its trace is finished
    Stop,
}

#[derive(clap::Args)]
struct VcpuArg {
    /// Apply only to this vCPU [default: all]
    #[arg(long, value_name = "N")]
    vcpu: Option<u16>,
}

#[derive(clap::Args)]
struct PauseArgs {
    #[command(flatten)]
    target: VcpuArg,
    /// Apply only to the task with this pid
    #[arg(long)]
    pid: Option<u32>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let control = Control::connect(args.socket);
    let mut out = io::stdout();
    match args.verb {
        Verb::Attach { source: SourceChoice(source), target } => {
            let tracers = control.attach(source, target.vcpu)?;
            if source.is_none()
                && let Some(tracer) = tracers.first()
            {
                say(format_args!("--source auto picked {}", tracer.source));
            }
            for tracer in tracers {
                writeln!(out, "{}", tracer.id)?;
            }
        }
        Verb::Detach { id, target } => control.detach(target.vcpu, id)?,
        Verb::Pause(PauseArgs { target, pid }) => control.pause(target.vcpu, pid)?,
        Verb::Resume(PauseArgs { target, pid }) => resume(&control, target.vcpu, pid)?,
        Verb::Filter { append: true, patterns } => control.extend_filter(Filter::from(patterns))?,
        Verb::Filter { append: false, patterns } => control.set_filter(Filter::from(patterns))?,
        Verb::Status { json: true } => writeln!(out, "{}", serde_json::to_string_pretty(&control.status()?)?)?,
        Verb::Status { json: false } => write_status(&control.status()?, &mut out)?,
        Verb::Go => control.go()?,
        Verb::Snapshot { output } => control.snapshot(&output)?,
        Verb::Stop => control.stop()?,
    }
    Ok(())
}

fn resume(control: &Control, vcpu: Option<u16>, pid: Option<u32>) -> anyhow::Result<()> {
    let vcpus = control.status()?.vcpus;
    control.resume(vcpu, pid)?;
    let mut chosen = vcpus.iter().filter(|status| vcpu.is_none_or(|vcpu| vcpu == status.vcpu));
    if let Some(pid) = pid
        && !chosen.any(|status| status.paused_pids.contains(&pid))
    {
        say(format_args!("pid {pid} was not paused, so nothing changes; `status` shows what is"));
    }
    Ok(())
}

fn write_status(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let filter = if status.filter.is_empty() { "none".into() } else { status.filter.join(" ") };
    writeln!(out, "guest   {}", if status.held { "held" } else { "running" })?;
    writeln!(out, "filter  {}", printable(&filter))?;
    writeln!(out, "calls   {}", status.calls)?;
    for vcpu in &status.vcpus {
        let pids: String = vcpu.paused_pids.iter().map(|pid| format!(", pid {pid} paused")).collect();
        writeln!(out, "vCPU {}  {}{pids}", vcpu.vcpu, if vcpu.paused { "paused" } else { "recording" })?;
        for TracerStatus { id, source, state, records, lost, .. } in &vcpu.tracers {
            let state = if *state == TracerState::Running { "running" } else { "paused" };
            writeln!(out, "        tracer {id}: {source}, {state}, {records} records, {lost} lost")?;
        }
    }
    Ok(())
}
