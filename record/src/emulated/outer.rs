//! The outer process: connects the session inside the emulated host to the user's streams and controller.

use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel, sync_channel};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use guestgraph_graph::{Chunk, End, Store};
use tracing::{debug, info};

use super::link::{self, FromInner, FromOuter, Stream};
use super::qemu::Qemu;
use crate::control::protocol::Answer;
use crate::control::{Inbox, Message, not_in_this_process};
use crate::{Error, Outcome, Streams, backlog};

/// Ctrl-C and a missed deadline are noticed within this time.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The emulated host boots in a few seconds on an idle machine.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long the inner process may be silent once it should be finishing.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// On each exit from the guest, QEMU 7.2 rewrites its word of pending interrupts without a lock, and so may drop one
/// that is raised just then. If that is the one-shot timer's, no timer fires until another interrupt comes. A heartbeat
/// is such an interrupt.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Only this many messages are read ahead, so that a slow disk makes the guest wait.
const MAX_QUEUED_MESSAGES: usize = 4;
const MAX_INPUT_BYTES: usize = 64 << 10;

/// Relays between `port` and the user until the run ends. `timeout` is the run's, which the inner process enforces.
pub fn relay(
    qemu: Qemu,
    port: UnixStream,
    store: impl Store,
    mut streams: Streams,
    timeout: Option<Duration>,
    inbox: Option<&Inbox>,
) -> Result<Outcome, Error> {
    let reading_port = port.try_clone().map_err(|error| Error::Emulated(format!("cannot reach QEMU: {error}")))?;
    let incoming = spawn_reader(reading_port);
    let outbox = spawn_writer(port);
    let stdin = std::mem::replace(&mut streams.stdin, Box::new(io::empty()));
    let (ready_sender, ready) = channel();
    let (answer_sender, answers) = channel();
    let relay = Relay {
        outbox: outbox.clone(),
        store,
        streams,
        input_requests: spawn_input_feeder(stdin, outbox.clone()),
        ready: ready_sender,
        answers: answer_sender,
        timeout,
        has_booted: false,
        deadline: Some(Instant::now() + BOOT_TIMEOUT),
        trace_error: None,
    };
    thread::scope(|scope| {
        if let Some(inbox) = inbox {
            scope.spawn(move || forward_requests(inbox, &outbox, &ready, &answers));
        }
        let result = relay.run(qemu, &incoming);
        if let Some(inbox) = inbox {
            inbox.close();
        }
        result
    })
}

/// Queues messages for the inner process without blocking.
#[derive(Clone)]
struct Outbox(Sender<FromOuter>);

impl Outbox {
    fn send(&self, message: FromOuter) {
        // This fails only when QEMU has gone, which the relay learns from the other direction.
        _ = self.0.send(message);
    }
}

/// The state of the loop that handles the inner process's messages.
///
/// The threads that it sends to end only with the run, so a failure to send to them is ignored.
struct Relay<S> {
    outbox: Outbox,
    store: S,
    streams: Streams,
    input_requests: Sender<usize>,
    /// Tells the thread that forwards requests that the emulated host has booted.
    ready: Sender<()>,
    answers: Sender<Answer>,
    timeout: Option<Duration>,
    has_booted: bool,
    /// The time at which a silent emulated host counts as hung, if there is one.
    deadline: Option<Instant>,
    /// The first error in writing the trace. The inner process sees only that its stream has closed.
    trace_error: Option<io::Error>,
}

impl<S: Store> Relay<S> {
    fn run(mut self, qemu: Qemu, incoming: &Receiver<FromInner>) -> Result<Outcome, Error> {
        let mut last_heartbeat = Instant::now();
        let mut interrupt_sent = false;
        let mut backlog_is_full = false;
        let mut window_size = None;
        loop {
            let size = self.streams.terminal.packed_size();
            if self.has_booted && window_size.replace(size) != Some(size) {
                self.outbox.send(FromOuter::WindowSize(size));
            }
            if self.has_booted && self.streams.backlog.is_full() != backlog_is_full {
                backlog_is_full = !backlog_is_full;
                self.outbox.send(FromOuter::BacklogIsFull(backlog_is_full));
            }
            if self.has_booted && last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
                self.outbox.send(FromOuter::Heartbeat);
                last_heartbeat = Instant::now();
            }
            let must_end =
                [&self.streams.interrupt, &self.streams.halt].iter().any(|flag| flag.load(Ordering::Relaxed));
            if !interrupt_sent && must_end {
                debug!(has_booted = self.has_booted, "interrupting the emulated host");
                if !self.has_booted {
                    let mut outcome = Outcome::default();
                    outcome.summary.end = End::Interrupted;
                    return Ok(outcome);
                }
                self.outbox.send(FromOuter::Interrupt);
                self.deadline = Some(Instant::now() + GRACE_PERIOD);
                interrupt_sent = true;
            }
            match incoming.recv_timeout(if backlog_is_full { backlog::POLL_INTERVAL } else { POLL_INTERVAL }) {
                Ok(message) => {
                    if let Some(result) = self.handle(message) {
                        debug!("the emulated host has finished");
                        return result;
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return Err(qemu.failure("stopped before the run ended")),
                Err(RecvTimeoutError::Timeout) => {
                    if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                        return Err(qemu.failure(if self.has_booted { "stopped answering" } else { "did not boot" }));
                    }
                }
            }
        }
    }

    /// Returns the result of the run if `message` is the last.
    fn handle(&mut self, message: FromInner) -> Option<Result<Outcome, Error>> {
        match message {
            FromInner::Ready => {
                info!("the emulated host has booted");
                self.has_booted = true;
                self.outbox.send(FromOuter::Time(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
                self.ready.send(()).ok();
                self.deadline =
                    self.timeout.and_then(|timeout| Instant::now().checked_add(timeout.saturating_add(GRACE_PERIOD)));
            }
            FromInner::Chunk(chunk) => {
                self.store_chunk(chunk);
                self.extend_deadline();
            }
            FromInner::Output(stream, bytes) => {
                self.write_output(stream, &bytes);
                self.extend_deadline();
            }
            FromInner::TerminalIsOpen => self.streams.terminal.open(),
            FromInner::Log(event) => event.emit(),
            FromInner::Answer(answer) => {
                self.answers.send(answer).ok();
            }
            FromInner::WantInput(max_bytes) => {
                self.input_requests.send(max_bytes).ok();
            }
            FromInner::Done(result) => {
                return Some(match self.trace_error.take() {
                    Some(error) => Err(Error::Trace(error)),
                    None => result.map(|outcome| *outcome).map_err(Error::from),
                });
            }
        }
        None
    }

    fn store_chunk(&mut self, chunk: Chunk) {
        if self.trace_error.is_none()
            && let Err(error) = self.store.put(chunk)
        {
            debug!(%error, "cannot write the trace");
            self.outbox.send(FromOuter::Closed(Stream::Trace));
            self.trace_error = Some(error);
        }
    }

    fn write_output(&mut self, stream: Stream, bytes: &[u8]) {
        let writer = match stream {
            Stream::Stdout => &mut self.streams.stdout,
            Stream::Stderr => &mut self.streams.stderr,
            Stream::Notices | Stream::Trace => &mut self.streams.notices,
        };
        if let Err(error) = writer.write_all(bytes).and_then(|()| writer.flush()) {
            debug!(?stream, %error, "an output has closed");
            self.outbox.send(FromOuter::Closed(stream));
        }
    }

    /// Call this after a write. Time spent waiting for a slow disk is not the inner process's silence.
    fn extend_deadline(&mut self) {
        if let Some(deadline) = &mut self.deadline {
            *deadline = (*deadline).max(Instant::now() + GRACE_PERIOD);
        }
    }
}

/// Passes a controller's requests to the inner process, one at a time, once that is `ready`.
///
/// If the relay ends first, its channels close. Each request is then dropped, which tells its sender that the run is
/// over. A controller that has stopped waiting needs no reply.
fn forward_requests(inbox: &Inbox, outbox: &Outbox, ready: &Receiver<()>, answers: &Receiver<Answer>) {
    ready.recv().ok();
    inbox.serve(|message| match message {
        Message::Ask(request, reply_to) => {
            outbox.send(FromOuter::Request(request));
            if let Ok(answer) = answers.recv() {
                reply_to.send(answer).ok();
            }
        }
        Message::Tracers(_, reply_to) => {
            reply_to.send(Err(not_in_this_process())).ok();
        }
        Message::Over => {}
    });
}

/// Reads messages from `port` on a thread, which ends when QEMU does.
fn spawn_reader(port: UnixStream) -> Receiver<FromInner> {
    let (sender, messages) = sync_channel(MAX_QUEUED_MESSAGES);
    thread::spawn(move || {
        let mut reader = BufReader::new(port);
        while let Ok(message) = link::receive(&mut reader) {
            if sender.send(message).is_err() {
                break;
            }
        }
    });
    messages
}

/// Writes messages to `port` on a thread, which ends when QEMU does.
fn spawn_writer(port: UnixStream) -> Outbox {
    let (sender, messages) = channel();
    thread::spawn(move || {
        for message in messages {
            if link::send(&port, &message).is_err() {
                break;
            }
        }
    });
    Outbox(sender)
}

/// Answers each request for input on a thread, because the user may never type anything.
fn spawn_input_feeder(mut stdin: Box<dyn Read + Send>, outbox: Outbox) -> Sender<usize> {
    let (sender, requests) = channel::<usize>();
    thread::spawn(move || {
        for max_bytes in requests {
            let mut bytes = vec![0; max_bytes.min(MAX_INPUT_BYTES)];
            let length = loop {
                match stdin.read(&mut bytes) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    // To the guest, an input that fails is one that has ended.
                    result => break result.unwrap_or(0),
                }
            };
            bytes.truncate(length);
            outbox.send(FromOuter::Input(bytes));
        }
    });
    sender
}
