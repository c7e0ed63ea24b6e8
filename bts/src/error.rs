use crate::{Buffer, Source};

/// Why a tracer could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The vCPU has one source at a time.
    #[error("{wanted} clashes with {running}, which is tracing this vCPU; detach that first")]
    Clash {
        /// The source that was asked for.
        wanted: Source,
        /// The one that has the vCPU.
        running: Source,
    },
    /// The host lacks the source, or will not give it.
    #[error("{reason}; {fix}")]
    Unavailable {
        /// What was tried, and what came of it.
        reason: String,
        /// What to do, or to use instead.
        fix: String,
    },
    /// A threshold that the buffer could never reach, or one of zero.
    #[error("a threshold of {threshold} records does not fit a buffer of {capacity}")]
    Threshold {
        /// The one given.
        threshold: usize,
        /// The buffer's capacity.
        capacity: usize,
    },
}

impl Error {
    /// The host lacks `source`, for this `reason`. The fix names the alternative.
    pub fn lacking(source: Source, reason: impl std::fmt::Display) -> Self {
        let fix = match source {
            Source::Step => "use --host emulated, or a host with Linux 5.15 or later",
            Source::Bts => "host-lbr samples the same side, and step records the guest's branches on any host",
            _ => "step records the guest's branches on any host",
        };
        Self::Unavailable { reason: format!("{source} is not available: {reason}"), fix: fix.into() }
    }
}

/// A request that failed, with the buffer that came with it.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    /// Why.
    pub error: Error,
    /// The caller's buffer, untouched.
    pub buffer: Buffer,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}
