//! The inner process: pid 1 of the emulated host, which loads KVM and runs the plan on it.

use std::convert::Infallible;
use std::error::Error;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;
use std::{fs, thread};

use rustix::mount::{MountFlags, mount};
use rustix::system::RebootCommand;
use rustix::time::{ClockId, clock_settime};
use tracing::debug;

use super::link::{FromInner, FromOuter, Stream};
use super::logging::Forwarder;
use super::port::{Port, PortReader, PortWriter, open_channel};
use super::{LOG_LEVEL_PATH, MODULES_PATH, PLAN_PATH, injection};
use crate::backlog::Backlog;
use crate::control::Control;
use crate::control::protocol::Request;
use crate::error::Failure;
use crate::native::NativeHost;
use crate::plan::Plan;
use crate::services::Channels;
use crate::{Streams, Terminal};

/// The environment variable that tells pid 1 that it is in the emulated host.
pub const MARK: &str = "GUESTGRAPH_EMULATED_HOST";

static SERVED: AtomicBool = AtomicBool::new(false);

/// Fails unless this program calls [`serve_emulated_host`], without which it cannot do what `purpose` says.
pub fn check_is_served(purpose: &str) -> Result<(), crate::Error> {
    if SERVED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let fix = "call guestgraph::serve_emulated_host() at the start of its main";
    Err(crate::Error::lacking(format!("this program cannot {purpose}"), fix))
}

/// Makes the emulated host and the host's folders available. Call this at the start of `main`, before a `tracing`
/// subscriber is installed.
///
/// The calling program is run again as the emulated host's init, and as the server of each folder. There this function
/// takes over and never returns; anywhere else it returns at once.
pub fn serve_emulated_host() {
    guestgraph_shares::serve_if_asked();
    SERVED.store(true, Ordering::Relaxed);
    if std::process::id() == 1 && std::env::var_os(MARK).is_some() {
        let Err(error) = run_as_init();
        // A reboot ends QEMU, and the outer process then shows the end of this console. So does an exit, by a panic.
        eprintln!("guestgraph: {error}");
        _ = rustix::system::reboot(RebootCommand::Restart);
        std::process::exit(1);
    }
}

fn run_as_init() -> Result<Infallible, Box<dyn Error>> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::empty(), None)?;
    load_modules()?;
    let port = Arc::new(Port::open()?);
    let plan = read_plan()?;
    // This write waits until the other end is connected. Before that, a read would find the end of the file.
    let asked_at = Instant::now();
    port.send(&FromInner::Ready)?;
    if let FromOuter::Time(since_epoch) = port.receive()? {
        // Counting the whole round trip keeps this clock from being behind that of the host's files.
        clock_settime(ClockId::Realtime, (since_epoch + asked_at.elapsed()).try_into()?)?;
    }
    forward_log_events(port.clone())?;
    debug!(release = ?rustix::system::uname().release(), "running inside the emulated host");

    let writer = |stream| PortWriter { port: port.clone(), stream };
    let workaround = injection::exit_after_each();
    if let Err(error) = &workaround {
        let notice = format!(
            "the emulated host's kernel cannot run BPF on KVM's tracepoints ({error}), \
             so QEMU may give the guest an interrupt twice\n"
        );
        writer(Stream::Notices).write_all(notice.as_bytes())?;
    }

    let (input_sender, input) = channel();
    let channels =
        (0..plan.shares.len() + usize::from(plan.has_questions)).map(open_channel).collect::<Result<_, _>>()?;
    let streams = Streams {
        channels: Channels::from_list(channels, plan.shares.len()),
        stdout: Box::new(writer(Stream::Stdout)),
        stderr: Box::new(writer(Stream::Stderr)),
        notices: Box::new(writer(Stream::Notices)),
        stdin: Box::new(PortReader { port: port.clone(), input }),
        ..Streams::new(io::sink())
    };
    streams.terminal.on_open({
        let port = port.clone();
        // If the link has failed, the run fails at its next write.
        move || _ = port.send(&FromInner::TerminalIsOpen)
    });
    let control = Control::new();
    let inbox = control.take_inbox()?;
    // A request can take a while, and input and Ctrl-C must not wait for it, so requests have a thread of their own.
    let (request_sender, requests) = channel();
    thread::spawn({
        let port = port.clone();
        move || answer_requests(&port, &control, requests)
    });
    thread::spawn({
        let port = port.clone();
        let interrupt = streams.interrupt.clone();
        let backlog = streams.backlog.clone();
        let terminal = streams.terminal.clone();
        move || dispatch_incoming(&port, &input_sender, &request_sender, &interrupt, &backlog, &terminal)
    });

    let inbox = plan.has_control.then_some(&inbox);
    let result = NativeHost::open().and_then(|host| host.run(&plan, writer(Stream::Trace), streams, inbox));
    port.send(&FromInner::Done(result.map(Box::new).map_err(Failure::from)))?;
    // The outer process ends QEMU once it has read everything.
    loop {
        thread::park();
    }
}

fn load_modules() -> Result<(), Box<dyn Error>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(MODULES_PATH)? {
        paths.push(entry?.path());
    }
    paths.sort();
    for path in paths {
        rustix::system::init_module(&fs::read(&path)?, c"")
            .map_err(|error| format!("cannot load {}: {error}", path.display()))?;
    }
    Ok(())
}

/// Reads the plan, and points its disks at the devices that QEMU has made of them.
fn read_plan() -> Result<Plan, Box<dyn Error>> {
    let mut plan: Plan = postcard::from_bytes(&fs::read(PLAN_PATH)?)?;
    for (disk, letter) in plan.disks.iter_mut().zip('a'..) {
        disk.path = format!("/dev/vd{letter}").into();
    }
    Ok(plan)
}

fn forward_log_events(port: Arc<Port>) -> Result<(), Box<dyn Error>> {
    let max_level = fs::read_to_string(LOG_LEVEL_PATH)?.parse()?;
    let forwarder = Forwarder::new(max_level, move |event| {
        // If the link has failed, the run fails at its next write.
        _ = port.send(&FromInner::Log(event));
    });
    // This fails if the program has installed a subscriber of its own already. The run can do without the log.
    _ = tracing::subscriber::set_global_default(forwarder);
    Ok(())
}

/// Passes each request to the session and sends back its answer, until the run ends.
fn answer_requests(port: &Port, control: &Control, requests: Receiver<Request>) {
    for request in requests {
        let Ok(Some(answer)) = control.send(request) else { return };
        if port.send(&FromInner::Answer(answer)).is_err() {
            return;
        }
    }
}

/// Hands each message from the outer process to the thread that it is for. That thread may have ended with the run.
fn dispatch_incoming(
    port: &Port,
    input: &Sender<Vec<u8>>,
    requests: &Sender<Request>,
    interrupt: &AtomicBool,
    backlog: &Backlog,
    terminal: &Terminal,
) {
    for message in port.incoming() {
        match message {
            FromOuter::Input(bytes) => {
                input.send(bytes).ok();
            }
            FromOuter::Request(request) => {
                requests.send(request).ok();
            }
            FromOuter::Closed(stream) => port.close(stream),
            FromOuter::Interrupt => interrupt.store(true, Ordering::Relaxed),
            FromOuter::BacklogIsFull(is_full) => backlog.set_full(is_full),
            FromOuter::WindowSize(size) => terminal.set_packed_size(size),
            FromOuter::Time(_) | FromOuter::Heartbeat => {}
        }
    }
}
