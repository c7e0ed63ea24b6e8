//! One run, from boot to the finished trace. `kvm` has it on a KVM that this process has open, and `qemu` in QEMU.

mod backend;
mod command;
mod confine;
mod console;
mod controller;
pub mod kvm;
mod lifecycle;
mod monitor;
pub mod qemu;
mod questions;
mod sources;
mod write_back;

use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use guestgraph_bts::Source;
use guestgraph_graph::{Architecture, End, Header, Store, Summary, Writer};
use guestgraph_shares::Connection;

use self::backend::{Backend, Controls};
use self::command::{CommandStreams, SharedOutput};
use self::confine::{Needs, confine};
use self::console::Console;
use self::controller::Controller;
use self::lifecycle::Lifecycle;
use self::monitor::{Ending, Session};
use self::sources::Sources;
use crate::control::Inbox;
use crate::plan::Plan;
use crate::sync::lock;
use crate::{Error, Outcome, Streams};

/// Returns the image of each disk, and whether it is read-only.
fn open_disks(plan: &Plan) -> Result<Vec<(File, bool)>, Error> {
    plan.disks.iter().map(|disk| Ok((disk.open()?, disk.read_only))).collect()
}

/// A machine that is ready to run. Everything that a user could get wrong has been checked, and nothing has been written.
struct Launch<'a> {
    plan: &'a Plan,
    header: &'a Header,
    vm: Arc<dyn Controls>,
    disks: &'a [(File, bool)],
    sources: Sources<'a>,
    /// The source that the run starts with.
    launch_source: Option<Source>,
}

impl<'a> Launch<'a> {
    /// Opens the trace in `store`, and finishes it however `run_machine` ends. That returns how the guest has ended by itself.
    fn run<B: Backend<'a>>(
        self,
        backend: B,
        store: impl Store + 'static,
        streams: Streams,
        inbox: Option<&Inbox>,
        run_machine: impl FnOnce(&Session<'a, B>) -> Result<End, B::Error>,
    ) -> Result<Outcome, Error> {
        let Self { plan, header, ref vm, disks, sources, launch_source } = self;
        let Streams { stdout, stderr, stdin, interrupt, halt, terminal, backlog, channels, .. } = streams;
        let mut writable_disks =
            disks.iter().filter(|(_, is_read_only)| !is_read_only).map(|(image, _)| image).peekable();
        let (on_begin, has_begun) = channel();
        let trace = Writer::with_store(store, header, &Architecture::new(plan.architecture.get().name()))
            .map_err(Error::Trace)?;
        let mut lifecycle = Lifecycle::new(plan, backend, vm.clone(), plan.may_branch().then_some(on_begin), trace)
            .map_err(Into::into)?;

        let connect = |stream| Mutex::new(Connection::new(stream));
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
            plan,
            vm: vm.clone(),
            deadline: plan.timeout.and_then(|timeout| lifecycle.epoch().checked_add(timeout)),
            lifecycle: Mutex::new(lifecycle),
            console: Mutex::new(console),
            command,
            questions: channels.questions.map(connect),
            shares: channels.shares.into_iter().map(connect).collect(),
            interrupt,
            halt,
            ending: OnceLock::new(),
            backlog,
            throttled_at: Mutex::default(),
            has_writable_disks: plan.is_linux() && writable_disks.peek().is_some(),
            write_back: Mutex::default(),
            disks_are_clean: AtomicBool::new(plan.has_command()),
        };

        if plan.confine {
            let control = plan.has_control;
            confine(Needs { branches: plan.may_branch(), control, files: control || plan.creates_files })?;
        }
        let controller = Controller { session: &session, sources, launch_source, is_held: plan.hold };
        let stop = run_with_controller(run_machine, controller, has_begun, inbox);
        let flushed = writable_disks.try_for_each(File::sync_data);
        let outcome = finish(session, stop)?;
        flushed.map_err(|cause| {
            Error::lacking(format!("cannot flush a disk's image: {cause}"), "check it before you use it")
        })?;
        Ok(outcome)
    }
}

/// Tells the user something in one line. The run goes on whether or not anyone is reading.
fn notify(notices: &mut dyn Write, line: &str) {
    _ = notices.write_all(format!("{line}\n").as_bytes());
}

/// Runs the machine on this thread until it stops, and the controller on another from the moment that recording begins.
fn run_with_controller<'a, B: Backend<'a>>(
    run_machine: impl FnOnce(&Session<'a, B>) -> Result<End, B::Error>,
    controller: Controller<'_, 'a, B>,
    has_begun: Receiver<()>,
    inbox: Option<&Inbox>,
) -> Result<End, Error> {
    let session = controller.session;
    thread::scope(|scope| {
        let controller = scope.spawn(move || {
            if has_begun.recv().is_err() {
                return Ok(());
            }
            let result = controller.run(inbox);
            if result.is_err() {
                session.vm.stop();
            }
            result
        });
        // The controller must be ended after a panic too, or the scope would wait for it for ever.
        let stop = catch_unwind(AssertUnwindSafe(|| run_machine(session)));
        lock(&session.lifecycle).cancel_beginning();
        if let Some(inbox) = inbox {
            inbox.close();
        }
        let stop = stop.unwrap_or_else(|panic| resume_unwind(panic));
        controller.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        stop.map_err(Into::into)
    })
}

/// Ends the trace, even if the run has failed.
fn finish<'a, B: Backend<'a>>(session: Session<'a, B>, stop: Result<End, Error>) -> Result<Outcome, Error> {
    // A share has each write at once, so only a disk can have lost any.
    let may_have_dirty_data = session.has_writable_disks && session.may_have_dirty_data();
    let mut lifecycle = session.lifecycle.into_inner().unwrap_or_else(PoisonError::into_inner);
    if let Some(line) = lock(&session.console).end_line() {
        lifecycle.console_line(line);
    }
    let Ending { end, exit_status } = match (&stop, session.ending.into_inner()) {
        (Ok(_), Some(ending)) => ending,
        (Ok(end), None) => (*end).into(),
        (Err(_), _) => End::Unknown.into(),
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
