use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::Filter;
use guestgraph::control::{Control, Status, TracerState};
use guestgraph::graph::text::printable;

use super::record::Patterns;
use super::say;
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
        /// Where its records come from; auto joins a running source, or else picks the best
        #[arg(long, default_value = "auto", value_parser = values::source())]
        source: SourceChoice,
        #[command(flatten)]
        on: Vcpu,
    },
    /// Release branch tracers
    Detach {
        /// Only this one
        #[arg(long)]
        id: Option<u64>,
        #[command(flatten)]
        on: Vcpu,
    },
    /// Stop recording; the guest runs on
    Pause(Whose),
    /// Record again
    Resume(Whose),
    /// Replace the filter; with no pattern, clear it
    Filter {
        /// Add to the filter instead
        #[arg(long)]
        append: bool,
        #[command(flatten)]
        patterns: Patterns,
    },
    /// Show what is being recorded
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Let go a guest that --hold has stopped
    Go,
    /// Save the window of --ring as a trace; the guest runs on
    Snapshot {
        /// The trace; one that is there already is kept as FILE.old
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// End the run, and wait for its trace
    Stop,
}

#[derive(clap::Args)]
struct Vcpu {
    /// Only on this vCPU [default: all]
    #[arg(long, value_name = "N")]
    vcpu: Option<u16>,
}

#[derive(clap::Args)]
struct Whose {
    #[command(flatten)]
    on: Vcpu,
    /// Only this task
    #[arg(long)]
    pid: Option<u32>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (control, mut out) = (Control::connect(args.socket), io::stdout());
    match args.verb {
        Verb::Attach { source: SourceChoice(source), on } => {
            let tracers = control.attach(source, on.vcpu)?;
            if let Some(tracer) = tracers.first().filter(|_| source.is_none()) {
                say(format_args!("--source auto picked {}", tracer.source));
            }
            tracers.iter().try_for_each(|tracer| writeln!(out, "{}", tracer.id))?;
        }
        Verb::Detach { id, on } => control.detach(on.vcpu, id)?,
        Verb::Pause(whose) => control.pause(whose.on.vcpu, whose.pid)?,
        Verb::Resume(whose) => control.resume(whose.on.vcpu, whose.pid)?,
        Verb::Filter { append: true, patterns } => control.extend_filter(Filter::from(patterns))?,
        Verb::Filter { append: false, patterns } => control.set_filter(Filter::from(patterns))?,
        Verb::Status { json: true } => writeln!(out, "{}", serde_json::to_string_pretty(&control.status()?)?)?,
        Verb::Status { json: false } => show(&control.status()?, &mut out)?,
        Verb::Go => control.go()?,
        Verb::Snapshot { output } => control.snapshot(&output)?,
        Verb::Stop => control.stop()?,
    }
    Ok(())
}

fn show(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let filter = if status.filter.is_empty() { "none".into() } else { status.filter.join(" ") };
    writeln!(out, "guest   {}", if status.held { "held" } else { "running" })?;
    writeln!(out, "filter  {}\ncalls   {}", printable(&filter), status.calls)?;
    for vcpu in &status.vcpus {
        let pids: String = vcpu.paused_pids.iter().map(|pid| format!(", pid {pid} paused")).collect();
        writeln!(out, "vCPU {}  {}{pids}", vcpu.vcpu, if vcpu.paused { "paused" } else { "recording" })?;
        for tracer in &vcpu.tracers {
            let state = if tracer.state == TracerState::Running { "running" } else { "paused" };
            let (id, source, records, lost) = (tracer.id, tracer.source, tracer.records, tracer.lost);
            writeln!(out, "        tracer {id}: {source}, {state}, {records} records, {lost} lost")?;
        }
    }
    Ok(())
}
