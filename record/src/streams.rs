//! The inputs and outputs of a run.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::backlog::Backlog;
use crate::services::Channels;
use crate::{Terminal, TraceFile};

/// Where a trace is written.
pub(crate) enum Destination {
    Stream(Box<dyn Write + Send>),
    /// A regular file, which a flight recorder can replace while the run lasts.
    File(TraceFile),
}

/// The inputs and outputs that a run is connected to.
///
/// The outputs are written on a thread of their own. One that is slow makes the guest wait, but it delays neither the
/// trace nor the end of the guest. [`Recording::run`](crate::Recording::run) returns once they have taken everything.
pub struct Streams {
    /// Nothing is written to the trace unless the machine gets as far as starting.
    pub(crate) trace: Destination,
    /// Receives the command's standard output, or the guest's console if there is no command.
    pub stdout: Box<dyn Write + Send>,
    /// Receives the command's standard error.
    pub stderr: Box<dyn Write + Send>,
    /// Receives guestgraph's own remarks while the run starts, a whole line at a time.
    pub notices: Box<dyn Write + Send>,
    /// Supplies the command's standard input, or what is typed on the console. It is read on a thread of its own,
    /// which ends when its first read after the run returns.
    pub stdin: Box<dyn Read + Send>,
    /// Setting this flag ends the run, as Ctrl-C does.
    pub interrupt: Arc<AtomicBool>,
    /// The command's terminal, if [`Options::terminal`](crate::Options::terminal) gives it one.
    pub terminal: Terminal,
    /// Setting this flag ends the run too, for a trigger. Outputs are still given their time.
    pub(crate) halt: Arc<AtomicBool>,
    pub(crate) backlog: Backlog,
    pub(crate) channels: Channels,
}

impl Streams {
    /// Returns streams that write the trace to `trace`, discard the guest's output, and give it no input.
    pub fn new(trace: impl Write + Send + 'static) -> Self {
        Self {
            trace: Destination::Stream(Box::new(trace)),
            stdout: Box::new(io::sink()),
            stderr: Box::new(io::sink()),
            notices: Box::new(io::sink()),
            stdin: Box::new(io::empty()),
            interrupt: Arc::default(),
            terminal: Terminal::default(),
            halt: Arc::default(),
            backlog: Backlog::default(),
            channels: Channels::default(),
        }
    }

    /// Like [`Self::new`], but writes the trace to a file, which is kept up to date even with
    /// [`Options::ring`](crate::Options::ring).
    pub fn to_file(file: TraceFile) -> Self {
        if file.can_be_replaced() {
            Self { trace: Destination::File(file), ..Self::new(io::sink()) }
        } else {
            Self::new(file)
        }
    }

    /// Takes the trace's destination out of these streams.
    pub(crate) fn take_trace(&mut self) -> Destination {
        std::mem::replace(&mut self.trace, Destination::Stream(Box::new(io::sink())))
    }
}
