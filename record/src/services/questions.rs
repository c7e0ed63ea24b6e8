//! Answers the questions of the guest's `modprobe` and `trace`. Every question is untrusted.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use guestgraph_rootfs::command::{MAX_BUFFER_BYTES, Question};
use guestgraph_rootfs::modules::{Modules, boot_parameters};
use guestgraph_shares::Connection;
use serde::{Deserialize, Serialize};
use tracing::debug;

use crate::Filter;

/// What the words after the guest's `trace` mean.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TraceWords {
    /// A command is to be recorded.
    Record {
        /// Which calls to record. If it has no patterns, those of [`Options::filter`](crate::Options::filter) apply, and
        /// the same goes for its depth.
        filter: Filter,
        /// Patterns for events to record, besides those of [`Options::events`](crate::Options::events).
        events: Vec<String>,
        /// How many of the words, counted from the end, are the command. There has to be one at least.
        command_len: usize,
    },
    /// The user wants help, which is this text.
    Help(String),
    /// The words make no sense, for this reason.
    Mistake(String),
}

type Parser = dyn Fn(&[OsString]) -> TraceWords + Send + Sync + RefUnwindSafe;

/// Gives the guest a `trace` command. Recording is then off, except while a command runs under that.
#[derive(Clone)]
pub struct TraceCommand(Arc<Parser>);

impl TraceCommand {
    /// Takes the function that reads the words after `trace`. It runs on a thread of its own, while the guest waits.
    pub fn new(parse: impl Fn(&[OsString]) -> TraceWords + Send + Sync + RefUnwindSafe + 'static) -> Self {
        Self(Arc::new(parse))
    }
}

impl fmt::Debug for TraceCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceCommand").finish_non_exhaustive()
    }
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The guest is to get these bytes.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Trace(TraceWords),
    Unknown,
}

/// Asks the [`Answerer`] at the other end of `connection`.
pub fn ask(connection: &mut Connection, question: Question, text: &[u8]) -> io::Result<Answer> {
    let request = postcard::to_stdvec(&(question, text)).map_err(io::Error::other)?;
    postcard::from_bytes(connection.exchange(&request)?).map_err(io::Error::other)
}

#[derive(Default)]
pub struct Answerer {
    modules: Modules,
    /// The kernel's command line, which may have parameters for the modules.
    cmdline: String,
    trace_command: Option<TraceCommand>,
    /// The name and contents of the modules that the guest has last been told to load, which it will read in pieces.
    unpacked: Vec<(String, Vec<u8>)>,
}

impl Answerer {
    pub fn new(modules: Modules, cmdline: String, trace_command: Option<TraceCommand>) -> Self {
        Self { modules, cmdline, trace_command, unpacked: Vec::new() }
    }

    /// Answers until the connection fails, as it does at the end of the run.
    pub fn serve(mut self, mut connection: Connection) -> io::Result<()> {
        loop {
            let (question, text) = postcard::from_bytes(connection.receive()?).map_err(io::Error::other)?;
            let answer = self.answer(question, text).unwrap_or(Answer::Unknown);
            connection.send(&postcard::to_stdvec(&answer).map_err(io::Error::other)?)?;
        }
    }

    fn answer(&mut self, question: Question, text: &[u8]) -> Option<Answer> {
        match question {
            Question::FindModule => self.find_module(str::from_utf8(text).ok()?).map(Answer::Bytes),
            Question::ReadModule => {
                let (offset, name) = str::from_utf8(text).ok()?.split_once(' ')?;
                self.read_module(name, offset.parse().ok()?).map(Answer::Bytes)
            }
            Question::ParseTrace | Question::BeginTrace => {
                let words =
                    text.split_inclusive(|&byte| byte == 0).map(|word| word.strip_suffix(b"\0").unwrap_or(word));
                let words: Vec<OsString> = words.map(|word| OsStr::from_bytes(word).into()).collect();
                Some(Answer::Trace(match self.trace_command.as_ref()?.0(&words) {
                    TraceWords::Record { command_len, .. } if !(1..=words.len()).contains(&command_len) => {
                        TraceWords::Mistake("trace: give a command\n".into())
                    }
                    parsed => parsed,
                }))
            }
            Question::EndTrace => None,
        }
    }

    fn find_module(&mut self, name: &str) -> Option<Vec<u8>> {
        let found = self.modules.to_probe(name).inspect_err(|error| debug!(?name, %error, "the guest wants a module"));
        self.unpacked = found.ok()?;
        let entries =
            self.unpacked.iter().map(|(name, _)| format!("{name}\0{}\0", boot_parameters(&self.cmdline, name)));
        Some(entries.collect::<String>().into_bytes())
    }

    fn read_module(&mut self, name: &str, offset: usize) -> Option<Vec<u8>> {
        // Another modprobe may have asked for other modules meanwhile.
        if !self.unpacked.iter().any(|(unpacked, _)| unpacked == name) {
            self.unpacked.push((name.into(), self.modules.read(name).ok()?));
        }
        let (_, module) = self.unpacked.iter().find(|(unpacked, _)| unpacked == name)?;
        let rest = module.get(offset..)?;
        Some(rest[..rest.len().min(MAX_BUFFER_BYTES)].into())
    }
}
