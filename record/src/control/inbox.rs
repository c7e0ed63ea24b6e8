//! The channel between a [`Control`](super::Control) and a run in the same process.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use guestgraph_bts::Tracers;
use guestgraph_graph::{Summary, Window};
use guestgraph_wording::reword;
use tracing::debug;

use super::protocol::{Answer, Request};
use crate::sync::lock;
use crate::{Error, TraceFile};

/// What a run finds in its [`Inbox`].
pub(crate) enum Message {
    /// A request, and the channel for its answer.
    Ask(Request, Sender<Answer>),
    /// Asks for the tracers of the vCPU with this number, so that the sender can request a handle of its own.
    Tracers(u16, Sender<Result<Tracers, Error>>),
    /// The run has ended. [`Inbox::serve`] returns at this message, and does not pass it on.
    Over,
}

/// The state that the controller's end and the run's end share.
pub(super) struct Channel {
    sender: Sender<Message>,
    /// `None` once a run has taken it.
    receiver: Mutex<Option<Receiver<Message>>>,
    /// Set once the trace is finished, or once it is clear that there will be none.
    finished: OnceLock<()>,
    /// The run's flight recorder, if it has one, and the run's inputs.
    window: OnceLock<(Window, Vec<PathBuf>)>,
}

impl Channel {
    pub fn new() -> Self {
        let (sender, receiver) = channel();
        Self { sender, receiver: Mutex::new(Some(receiver)), finished: OnceLock::new(), window: OnceLock::new() }
    }

    /// Returns the run's end, unless a run has taken it already.
    pub fn take_inbox(self: &Arc<Self>) -> Option<Inbox> {
        let receiver = lock(&self.receiver).take()?;
        Some(Inbox { receiver: Mutex::new(receiver), channel: self.clone() })
    }

    /// Sends the message that `message` makes, and waits for the reply. Returns `None` if the run ends first.
    pub fn round_trip<T>(&self, message: impl FnOnce(Sender<T>) -> Message) -> Option<T> {
        let (reply_to, replies) = channel();
        self.sender.send(message(reply_to)).ok()?;
        replies.recv().ok()
    }

    pub fn wait_until_finished(&self) {
        self.finished.wait();
    }

    /// Saves the flight recorder's window as a trace that ends with `summary`.
    pub fn save_snapshot(&self, path: &Path, summary: &Summary) -> Result<(), Error> {
        let Some((window, inputs)) = self.window.get() else {
            let message = reword("a snapshot saves the window of `Options::ring`, and this run has none");
            return Err(Error::Usage(message.into()));
        };
        let mut file = TraceFile::new(path)?;
        file.protect(inputs)?;
        window.save(file, summary).map_err(Error::Trace)
    }
}

/// A run's end of a [`Control`](super::Control). Dropping it tells the other end that the run is over.
pub(crate) struct Inbox {
    receiver: Mutex<Receiver<Message>>,
    channel: Arc<Channel>,
}

impl Inbox {
    /// Passes each message to `handle`, until [`Self::close`] is called.
    pub fn serve(&self, mut handle: impl FnMut(Message)) {
        for message in lock(&self.receiver).iter() {
            match &message {
                Message::Ask(request, _) => debug!(?request, "received a control request"),
                Message::Tracers(vcpu, _) => debug!(vcpu, "received a request for a branch tracer's handle"),
                Message::Over => return,
            }
            handle(message);
        }
    }

    /// Lets the controller save snapshots of the flight recorder's `window`, anywhere but over the run's `inputs`.
    pub fn allow_snapshots_of(&self, window: Window, inputs: Vec<PathBuf>) {
        self.channel.window.get_or_init(|| (window, inputs));
    }

    /// Makes [`Self::serve`] return, once it has handled the messages that are waiting.
    pub fn close(&self) {
        self.channel.sender.send(Message::Over).expect("this inbox holds the receiver");
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.channel.finished.get_or_init(|| ());
    }
}
