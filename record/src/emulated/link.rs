//! The messages on the link between the outer process and the inner one.
//!
//! Each is a little-endian `u32` length followed by postcard. Both ends are the same binary, so there is no version.

use std::io::{self, Read, Write};
use std::time::Duration;

use guestgraph_graph::Chunk;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::logging::LogEvent;
use crate::Outcome;
use crate::control::protocol::{Answer, Request};
use crate::error::Failure;

/// No message is nearly this long, so a greater length means that the stream is corrupt.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const LENGTH_BYTES: usize = size_of::<u32>();

/// One of the outputs of a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Stream {
    Trace,
    Stdout,
    Stderr,
    Notices,
}

impl Stream {
    pub const COUNT: usize = 4;
}

/// A message from the inner process.
#[derive(Serialize, Deserialize)]
pub enum FromInner {
    /// The emulated host has booted.
    Ready,
    Chunk(Chunk),
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Asks for up to this many bytes. Input is sent only on demand, so it never holds up [`FromOuter::Interrupt`].
    WantInput(usize),
    /// The command's terminal has been opened.
    TerminalIsOpen,
    /// Answers the latest [`FromOuter::Request`].
    Answer(#[serde(with = "as_json")] Answer),
    Log(LogEvent),
    /// The run has ended. This is the last message.
    Done(#[serde(with = "as_json")] Result<Box<Outcome>, Failure>),
}

/// A message from the outer process.
#[derive(Serialize, Deserialize)]
pub enum FromOuter {
    /// Answers [`FromInner::WantInput`]. It is empty at the end of the input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Nothing more can be written to this stream.
    Closed(Stream),
    Interrupt,
    /// Whether so much output is unread that the guest has to wait.
    BacklogIsFull(bool),
    Request(Request),
    /// The size of the command's terminal, as [`Terminal::packed_size`](crate::Terminal::packed_size) gives it.
    WindowSize(u32),
    /// Answers [`FromInner::Ready`] with the time since 1970, because QEMU's clock has only whole seconds.
    Time(Duration),
    /// This message says nothing. It is sent for the interrupt that its arrival raises in the emulated host.
    Heartbeat,
}

/// Carries a value that holds a trace's header or summary. Those leave fields out, which postcard cannot read back.
pub(crate) mod as_json {
    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::Error as _;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(value).map_err(S::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// Sends `message` in a single write.
pub fn send(mut port: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; LENGTH_BYTES]).map_err(io::Error::other)?;
    let length = (frame.len() - LENGTH_BYTES) as u32;
    frame[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    port.write_all(&frame)
}

/// Waits for the next message.
pub fn receive<T: DeserializeOwned>(mut port: impl Read) -> io::Result<T> {
    let mut length = [0; LENGTH_BYTES];
    port.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length];
    port.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
