//! One run on a KVM that this process has open, from boot to the finished trace.

mod command;
mod confine;
mod console;
mod controller;
mod lifecycle;
mod monitor;
mod questions;
mod sources;
mod tripwires;
mod write_back;

use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use guestgraph_bts::Source;
use guestgraph_graph::{Architecture, End, Store, Summary, Writer};
use guestgraph_shares::{Connection, Protocol};
use guestgraph_tracer::hardware_needs_traps;
use guestgraph_vmm::inline::Costs;
use guestgraph_vmm::{self as vmm, Boot, FileServer, Host, Machine, ShareKind, Speed, Stop, Vm};
use tracing::debug;

use self::command::{CommandStreams, SharedOutput};
use self::confine::{Needs, confine};
use self::console::Console;
use self::controller::Controller;
use self::lifecycle::{Guest, Lifecycle};
use self::monitor::{Ending, Session};
use self::sources::{SourceCheck, Sources};
use crate::control::Inbox;
use crate::kvm::InlineEngine;
use crate::plan::{Plan, without_inline};
use crate::sync::lock;
use crate::{Error, Outcome, Streams};

/// The host that a session runs on.
#[derive(Clone, Copy)]
pub struct SessionHost<'a> {
    pub kvm: &'a Host,
    pub speed: Speed,
    pub check_source: SourceCheck<'a>,
}

/// Runs `plan` to its end. The trace goes to `store`, and not to the one in `streams`.
pub fn run(
    plan: &Plan,
    host: SessionHost<'_>,
    store: impl Store + 'static,
    streams: Streams,
    inbox: Option<&Inbox>,
) -> Result<Outcome, Error> {
    let Streams { trace: _, stdout, stderr, mut notices, stdin, interrupt, terminal, backlog, channels } = streams;
    let mut sources = Sources::new(plan, host.check_source);
    let launch_source = sources.choose_for_launch(&mut notices)?;
    let inline = try_inline_engine(plan, host.kvm, launch_source, &mut notices)?;
    let mut header = plan.header.clone();
    if inline.is_none() && plan.has_probes() {
        header.engine = "breakpoint".into();
    }
    debug!(engine = header.engine, cpus = header.cpus, cmdline = header.cmdline, "booting the guest");

    let (machine, writable_disks) = build_machine(plan, host.kvm, channels.shares)?;
    let vm = &machine.vm().clone();
    let (on_begin, has_begun) = channel();
    let open_trace =
        || Writer::with_store(store, &header, &Architecture::new(&plan.architecture)).map_err(Error::Trace);
    let guest = Guest { plan, vm, speed: host.speed, inline };
    let mut lifecycle = Lifecycle::new(guest, plan.may_branch().then_some(on_begin), open_trace)?;

    let (console, command);
    if plan.has_command() {
        let stderr = SharedOutput::new(stderr);
        console = if plan.verbose { Console::copying_lines_to(stderr.clone()) } else { Console::default() };
        command = Some(CommandStreams::new(vm, stdin, SharedOutput::new(stdout), stderr, terminal));
    } else {
        console = Console::interactive(vm, plan.is_linux(), stdin, stdout);
        command = None;
    }
    let session = Session {
        deadline: plan.timeout.and_then(|timeout| lifecycle.epoch().checked_add(timeout)),
        lifecycle: Mutex::new(lifecycle),
        console: Mutex::new(console),
        command,
        questions: channels.questions.map(|stream| Mutex::new(Connection::new(stream))),
        interrupt,
        ending: OnceLock::new(),
        backlog,
        throttled_at: Mutex::default(),
        has_writable_disks: plan.is_linux() && !writable_disks.is_empty(),
        has_writable_shares: plan.shares.iter().any(|share| share.is_writable),
        write_back: Mutex::default(),
        disks_are_clean: AtomicBool::new(plan.has_command()),
    };

    if plan.confine {
        let control = plan.has_control;
        confine(Needs { branches: plan.may_branch(), control, files: control || plan.has_ring })?;
    }
    let controller = Controller { session: &session, plan, vm, sources, launch_source, is_held: plan.hold };
    let stop = run_with_controller(machine, controller, has_begun, inbox);
    let flushed = writable_disks.iter().try_for_each(File::sync_data);
    let outcome = finish(session, vm, stop)?;
    flushed.map_err(|cause| {
        Error::lacking(format!("cannot flush a disk's image: {cause}"), "check it before you use it")
    })?;
    Ok(outcome)
}

/// Tries the inline engine's trampolines on this host, if the plan has that engine and `launch_source` allows it.
fn try_inline_engine(
    plan: &Plan,
    kvm: &Host,
    launch_source: Option<Source>,
    notices: &mut dyn Write,
) -> Result<Option<InlineEngine>, Error> {
    let Some(request) = plan.tracing.as_ref().and_then(|tracing| tracing.inline) else { return Ok(None) };
    let notice = match launch_source {
        Some(source) if source != Source::Step => without_inline(&hardware_needs_traps(source), false)?,
        _ => match Costs::measure(kvm) {
            Ok(costs) => {
                debug!(?costs, "measured the trampolines, in nanoseconds");
                return Ok(Some(InlineEngine {
                    costs,
                    ring_bytes: request.ring_bytes,
                    is_required: request.is_required,
                }));
            }
            Err(error) => without_inline(&error.to_string(), request.is_required)?,
        },
    };
    notify(notices, &notice);
    Ok(None)
}

/// Tells the user something in one line. The run goes on whether or not anyone is reading.
fn notify(notices: &mut dyn Write, line: &str) {
    _ = notices.write_all(format!("{line}\n").as_bytes());
}

/// A file server in another process.
struct RemoteServer(Connection);

impl FileServer for RemoteServer {
    fn answer(&mut self, request: &[u8]) -> std::io::Result<&[u8]> {
        self.0.exchange(request)
    }
}

/// Returns the machine, and the image of each disk that it may write to.
fn build_machine(plan: &Plan, kvm: &Host, servers: Vec<File>) -> Result<(Machine, Vec<File>), Error> {
    let mut disks = Vec::new();
    let mut writable_disks = Vec::new();
    for disk in &plan.disks {
        let file = disk.open()?;
        if !disk.read_only {
            writable_disks.push(file.try_clone().map_err(|cause| Error::Read { path: disk.path.clone(), cause })?);
        }
        disks.push(vmm::Disk { file, read_only: disk.read_only });
    }
    let boot = Boot {
        kernel: &plan.image,
        initrd: &plan.initrd,
        cmdline: &plan.header.cmdline,
        cpus: plan.header.cpus,
        memory: plan.memory,
    };
    let shares = plan.shares.iter().zip(servers).map(|(share, stream)| vmm::Share {
        kind: if share.protocol == Protocol::Fuse { ShareKind::VirtioFs } else { ShareKind::NineP },
        tag: share.tag.clone(),
        is_writable: share.is_writable,
        server: Box::new(RemoteServer(Connection::new(stream))),
    });
    let machine = Machine::new(kvm, &boot, disks, shares.collect())?;
    if plan.may_branch() {
        machine.enable_branch_records(kvm);
    }
    Ok((machine, writable_disks))
}

/// Runs the machine on this thread until it stops, and the controller on another from the moment that recording begins.
fn run_with_controller(
    machine: Machine,
    controller: Controller<'_, '_>,
    has_begun: Receiver<()>,
    inbox: Option<&Inbox>,
) -> Result<Stop, Error> {
    let Controller { session, vm, .. } = controller;
    thread::scope(|scope| {
        let controller = scope.spawn(move || {
            if has_begun.recv().is_err() {
                return Ok(());
            }
            let result = controller.run(inbox);
            if result.is_err() {
                vm.stop();
            }
            result
        });
        // The controller must be ended after a panic too, or the scope would wait for it for ever.
        let stop = catch_unwind(AssertUnwindSafe(|| machine.run(session)));
        lock(&session.lifecycle).cancel_beginning();
        if let Some(inbox) = inbox {
            inbox.close();
        }
        let stop = stop.unwrap_or_else(|panic| resume_unwind(panic));
        controller.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(stop?)
    })
}

/// Ends the trace, even if the run has failed.
fn finish(session: Session<'_>, vm: &Vm, stop: Result<Stop, Error>) -> Result<Outcome, Error> {
    // A share has each write at once, so only a disk can have lost any.
    let may_have_dirty_data = session.has_writable_disks && session.may_have_dirty_data(vm);
    let mut lifecycle = session.lifecycle.into_inner().unwrap_or_else(PoisonError::into_inner);
    if let Some(line) = lock(&session.console).end_line() {
        lifecycle.console_line(line);
    }
    let Ending { end, exit_status } = match (&stop, session.ending.into_inner()) {
        (Ok(_), Some(ending)) => ending,
        (Ok(Stop::PowerOff | Stop::Reset), None) => End::Poweroff.into(),
        (Ok(Stop::TripleFault), None) => End::Crash.into(),
        (Ok(Stop::Requested) | Err(_), _) => End::Unknown.into(),
    };
    let outcome = lifecycle.finish(end, exit_status);
    stop?;
    let mut outcome = outcome?;
    let Summary { end, after_kexec, .. } = outcome.summary;
    // A guest that powers itself off answers for its own disks.
    if may_have_dirty_data && after_kexec.unwrap_or(end) != End::Poweroff {
        outcome.warnings.push("the guest did not sync and unmount its disks, so its last writes may be lost".into());
    }
    Ok(outcome)
}
