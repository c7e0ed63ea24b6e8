//! What the generated init asks of the host. `rootfs/init/request.h` is the other end.

use serde::{Deserialize, Serialize};

/// The longest buffer. An answer that replaces a question can always be this long.
pub const MAX_BUFFER_BYTES: usize = 64 << 10;

// These follow the enum in request.h.
const START: u64 = 0;
const STOP: u64 = 1;
const STDOUT: u64 = 2;
const STDERR: u64 = 3;
const STDIN: u64 = 4;
const EXIT: u64 = 5;
const MUST_END: u64 = 6;
const WINDOW_SIZE: u64 = 7;
const FIND_MODULE: u64 = 8;
const READ_MODULE: u64 = 9;
const PARSE_TRACE: u64 = 10;
const BEGIN_TRACE: u64 = 11;
const END_TRACE: u64 = 12;
const TIME: u64 = 13;
const FIRST_SHARE: u64 = 14;

/// The size of the buffer for a share's messages, which are at most a mebibyte of data with a header.
pub const MAX_SHARE_MESSAGE_BYTES: usize = (1 << 20) + 8192;

/// A buffer in init's memory.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The buffer's virtual address.
    pub address: u64,
    /// The buffer's length, which is at most 64 KiB unless it is for a share.
    pub len: usize,
}

/// One request. Init takes the answer as if it were a function's return value.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// The command is about to be executed, and has this pid.
    Start(u32),
    /// The command has exited, or must end. A positive answer makes init sync and unmount before [`Self::Exit`].
    Stop,
    /// The command wrote this to its standard output. A negative answer means that the reader has gone.
    Stdout(Buffer),
    /// The command wrote this to its standard error. A negative answer means that the reader has gone.
    Stderr(Buffer),
    /// Init wants input for the command in this buffer. The answer is the input's length: zero if there is none yet, and
    /// negative if there will be no more.
    Stdin(Buffer),
    /// All of the command's output has been sent, and this is its exit status.
    Exit(u8),
    /// Init has heard the doorbell. A positive answer makes it go on as if the command had exited.
    MustEnd,
    /// Init wants the size of the command's terminal. The answer has its rows above its 16 bits of columns.
    WindowSize,
    /// Init wants the time since 1970 at this address, as 64 bits of seconds and 64 of nanoseconds.
    Time(u64),
    /// The driver of the share with this index has a message for its server. The reply replaces that, and the answer is its length.
    Share(usize, Buffer),
    /// The guest's `modprobe` or `trace` asks what is in this buffer. The answer replaces that, and is its own length.
    Ask(Question, Buffer),
}

/// What the guest's `modprobe` and `trace` ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Which modules a name or an alias needs. The answer has the name and the parameters of each, in the order to load
    /// them in, and a NUL after each of those. It is empty for a module that is built in, and negative for an unknown one.
    FindModule,
    /// The bytes of a module. The question is an offset, a space and the module's name.
    ReadModule,
    /// How many of these words, each with a NUL after it, are the command. The answer is a [`TraceAnswer`].
    ParseTrace,
    /// Recording is to begin, as the options among those same words say. The answer is a [`TraceAnswer`].
    BeginTrace,
    /// Recording is to end. The answer is a [`TraceAnswer`], with what to tell the user.
    EndTrace,
}

/// What the guest's `trace` is to do with a text.
#[derive(Clone, Copy)]
pub enum TraceAnswer {
    /// It goes on.
    GoOn,
    /// It prints the text, and succeeds.
    Help,
    /// It prints the text as an error, and fails.
    Refusal,
}

impl TraceAnswer {
    /// Returns the bytes of the answer that has this text.
    pub fn with_text(self, text: &str) -> Vec<u8> {
        [&[self as u8], text.as_bytes()].concat()
    }
}

impl Request {
    /// The byte to type on the console once there is input after [`Self::Stdin`] was answered with zero, or to make
    /// init ask [`Self::MustEnd`] and [`Self::WindowSize`].
    pub const DOORBELL: u8 = b'\n';

    /// Decodes the three values that init passes. Returns `None` if they are not a valid request.
    pub fn decode(operation: u64, address: u64, number: u64) -> Option<Self> {
        let buffer = (number <= MAX_BUFFER_BYTES as u64).then_some(Buffer { address, len: number as usize });
        match operation {
            START => Some(Self::Start(number as u32)),
            STOP => Some(Self::Stop),
            STDOUT => Some(Self::Stdout(buffer?)),
            STDERR => Some(Self::Stderr(buffer?)),
            STDIN => Some(Self::Stdin(buffer?)),
            EXIT => Some(Self::Exit(number.try_into().ok()?)),
            MUST_END => Some(Self::MustEnd),
            WINDOW_SIZE => Some(Self::WindowSize),
            FIND_MODULE => Some(Self::Ask(Question::FindModule, buffer?)),
            READ_MODULE => Some(Self::Ask(Question::ReadModule, buffer?)),
            PARSE_TRACE => Some(Self::Ask(Question::ParseTrace, buffer?)),
            BEGIN_TRACE => Some(Self::Ask(Question::BeginTrace, buffer?)),
            END_TRACE => Some(Self::Ask(Question::EndTrace, buffer?)),
            TIME => Some(Self::Time(address)),
            FIRST_SHARE.. if number <= MAX_SHARE_MESSAGE_BYTES as u64 => {
                Some(Self::Share((operation - FIRST_SHARE) as usize, Buffer { address, len: number as usize }))
            }
            _ => None,
        }
    }
}

/// The place in init's memory where it leaves a request if it may not make one directly. It is made of 64-bit words.
pub struct Mailbox;

impl Mailbox {
    /// The address of a word that is [`Self::PENDING`] until the host clears it. The request's three values follow.
    pub const ADDRESS: u64 = 0x1000_0000;
    /// The address of the word that takes the answer.
    pub const ANSWER_ADDRESS: u64 = Self::ADDRESS + 4 * size_of::<u64>() as u64;
    /// No other process is likely to have this at that address.
    pub const PENDING: u64 = u64::from_be_bytes(*b"guestreq");
}
