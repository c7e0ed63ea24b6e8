//! Works out from a kernel's types what a probe has to read, and turns the words that it has read into values.
//!
//! ```text
//! parameter or expression ─▶ Term ─▶ Type, for the trace
//!                                 └▶ Reader ─▶ Reads ─▶ programs, for the probe
//!                                       ▲                   │ words
//!                              Value ◀──┴────── Data ◀──────┘
//! ```
//!
//! A [`Scope`] plans the values of a call or of an event. Each value gets a [`Reader`], which names the [`Reads`] that it
//! needs. Values share their reads, so a probe reads nothing twice. The words come from the guest, and are not trusted.

#![forbid(unsafe_code)]

mod arch;
mod calls;
mod constants;
mod describe;
mod events;
mod expression;
mod read;
mod reader;
mod request;
mod scope;
mod syscalls;

pub use calls::CallValues;
pub use events::{EventSource, EventValues, own_field_names};
pub use read::{Data, ReadId, Reads};
pub use reader::Reader;
pub use request::Request;
pub use scope::{Problem, Scope};
pub use syscalls::{SyscallReturns, syscall_number};

/// A string is read up to this many bytes, unless it is the name of a file.
pub const MAX_STRING_LEN: u32 = 256;
/// The name of a file is read up to Linux's `PATH_MAX`.
pub const MAX_FILE_NAME_LEN: u32 = 4096;
/// A buffer is read up to this many bytes, as strace does.
pub const MAX_BUFFER_LEN: u32 = 32;
/// An array is read up to this many elements.
pub const MAX_ELEMENTS: u32 = 32;
/// A structure is read up to this many numbers and strings, those of its inner structures included.
pub const MAX_MEMBERS: u32 = 64;
/// A path is followed through this many directories and mounts.
pub const MAX_PATH_STEPS: u32 = 64;

/// The size of the words that a probe computes and emits, whatever the size of the guest's own.
const WORD: u8 = 8;
