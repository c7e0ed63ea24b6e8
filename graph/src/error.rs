//! The errors of reading and showing a trace.

use std::io;
use std::path::PathBuf;

/// Why a trace could not be read or shown.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened or read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The path of the trace.
        path: PathBuf,
        /// The error from the operating system.
        cause: io::Error,
    },
    /// The file does not start like a trace.
    #[error("{} is not a guestgraph trace; `guestgraph record` writes one", .0.display())]
    NotATrace(PathBuf),
    /// A later release wrote the file.
    #[error("{} has trace format {version}, which is newer than this guestgraph; upgrade it", path.display())]
    Newer {
        /// The path of the trace.
        path: PathBuf,
        /// The format version of the file.
        version: u32,
    },
    /// A chunk fails its checksum or holds impossible records.
    #[error("{} is damaged: the chunk at byte {offset} {fault}", path.display())]
    Damaged {
        /// The path of the trace.
        path: PathBuf,
        /// The offset of the chunk in the file.
        offset: u64,
        /// What is wrong with the chunk, as a phrase that follows "the chunk".
        fault: &'static str,
    },
    /// A pattern names no function that the trace holds.
    #[error("no function in this trace matches '{pattern}'{hint}")]
    NoMatch {
        /// The pattern as typed.
        pattern: String,
        /// The likely cause, and any similar names, ready to append to a message.
        hint: String,
    },
    /// The trace knows the functions that a pattern names, but has no call of them that fits.
    #[error("this trace has no call of '{pattern}'{hint}")]
    NoCall {
        /// The pattern as typed.
        pattern: String,
        /// The rest of the message, with what the trace has instead.
        hint: String,
    },
    /// The view could not be written.
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}
