//! Errors in a form that can be sent over the control socket and out of the emulated host.

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use guestgraph_bts::{self as bts, Source};
use serde::{Deserialize, Serialize};

use super::{CommandError, Error, KernelError, MachineError};

/// An [`Error`] that can be serialised. Converting it back gives the same variant, message and exit status.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// This and `message` are all that a client has to understand.
    is_usage: bool,
    pub message: String,
    /// `None` if the sender is an older release, or has no form for the error.
    #[serde(default)]
    error: Option<WireError>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { is_usage: matches!(error, Error::Usage(_)), message: error.to_string(), error: WireError::encode(error) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.error {
            Some(error) => error.decode(),
            None if failure.is_usage => Self::Usage(failure.message),
            None => Self::Control(failure.message),
        }
    }
}

/// The variants of [`Error`]. Paths are `OsString`s because serde refuses a `PathBuf` that is not UTF-8.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum WireError {
    Usage(String),
    Read { path: OsString, cause: WireIoError },
    Kernel { path: OsString, cause: KernelError },
    TooLittleMemory { given: u64, needed: u64 },
    Command(CommandError),
    Lacking { reason: String, fix: String },
    Machine(MachineError),
    Emulated(String),
    SourceClash { wanted: Source, running: Source },
    SourceUnavailable { reason: String, fix: String },
    BranchThreshold { threshold: usize, capacity: usize },
    Control(String),
    Script(String),
    Trace(WireIoError),
}

impl WireError {
    fn encode(error: Error) -> Option<Self> {
        Some(match error {
            Error::Usage(message) => Self::Usage(message),
            Error::Read { path, cause } => Self::Read { path: path.into(), cause: cause.into() },
            Error::Kernel { path, cause } => Self::Kernel { path: path.into(), cause },
            Error::TooLittleMemory { given, needed } => Self::TooLittleMemory { given, needed },
            Error::Command(cause) => Self::Command(cause),
            Error::Lacking { reason, fix } => Self::Lacking { reason, fix },
            Error::Machine(cause) => Self::Machine(cause),
            Error::Emulated(message) => Self::Emulated(message),
            Error::Branches(bts::Error::Clash { wanted, running }) => Self::SourceClash { wanted, running },
            Error::Branches(bts::Error::Unavailable { reason, fix }) => Self::SourceUnavailable { reason, fix },
            Error::Branches(bts::Error::Threshold { threshold, capacity }) => {
                Self::BranchThreshold { threshold, capacity }
            }
            Error::Branches(_) => return None,
            Error::Control(message) => Self::Control(message),
            Error::Script(message) => Self::Script(message),
            Error::Trace(cause) => Self::Trace(cause.into()),
        })
    }

    fn decode(self) -> Error {
        match self {
            Self::Usage(message) => Error::Usage(message),
            Self::Read { path, cause } => Error::Read { path: path.into(), cause: cause.into() },
            Self::Kernel { path, cause } => Error::Kernel { path: path.into(), cause },
            Self::TooLittleMemory { given, needed } => Error::TooLittleMemory { given, needed },
            Self::Command(cause) => Error::Command(cause),
            Self::Lacking { reason, fix } => Error::Lacking { reason, fix },
            Self::Machine(cause) => Error::Machine(cause),
            Self::Emulated(message) => Error::Emulated(message),
            Self::SourceClash { wanted, running } => Error::Branches(bts::Error::Clash { wanted, running }),
            Self::SourceUnavailable { reason, fix } => Error::Branches(bts::Error::Unavailable { reason, fix }),
            Self::BranchThreshold { threshold, capacity } => {
                Error::Branches(bts::Error::Threshold { threshold, capacity })
            }
            Self::Control(message) => Error::Control(message),
            Self::Script(message) => Error::Script(message),
            Self::Trace(cause) => Error::Trace(cause.into()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum WireIoError {
    /// An `errno`, which determines both the kind and the message.
    Os(i32),
    /// The kind is named as `Debug` prints it.
    Custom { kind: String, message: String },
}

impl From<io::Error> for WireIoError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::Os(errno),
            None => Self::Custom { kind: format!("{:?}", error.kind()), message: error.to_string() },
        }
    }
}

impl From<WireIoError> for io::Error {
    fn from(error: WireIoError) -> Self {
        match error {
            WireIoError::Os(errno) => Self::from_raw_os_error(errno),
            WireIoError::Custom { kind, message } => Self::new(error_kind_named(&kind), message),
        }
    }
}

/// `ErrorKind` can be neither parsed nor listed, but all of its kinds except a few are that of some `errno`.
fn error_kind_named(name: &str) -> ErrorKind {
    let with_errno = (1..=libc::EHWPOISON).map(|errno| io::Error::from_raw_os_error(errno).kind());
    let without_errno = [ErrorKind::InvalidData, ErrorKind::WriteZero, ErrorKind::UnexpectedEof];
    with_errno.chain(without_errno).find(|kind| format!("{kind:?}") == name).unwrap_or(ErrorKind::Other)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::os::unix::ffi::OsStringExt;

    use guestgraph_rootfs::command;

    use super::*;

    /// At least one error of each variant.
    fn samples() -> Vec<Error> {
        let not_utf8 = || OsString::from_vec(b"caf\xe9".to_vec());
        let errno = io::Error::from_raw_os_error;
        vec![
            Error::Usage("no traceable function matches 'x'".into()),
            Error::Read { path: not_utf8().into(), cause: errno(libc::ENOENT) },
            Error::Read { path: "huge".into(), cause: io::Error::other("it is larger than 2 GiB") },
            Error::kernel(not_utf8(), guestgraph_guest::Error::NoSymbols),
            Error::TooLittleMemory { given: 64 << 20, needed: 100 << 20 },
            command::Error::NotFound { name: not_utf8(), root: None }.into(),
            command::Error::NotExecutable("data".into()).into(),
            Error::lacking("there is no KVM", "load it"),
            guestgraph_vmm::Error::System { what: "make a vCPU", cause: errno(libc::ENOMEM) }.into(),
            Error::Emulated("the emulated host did not boot".into()),
            Error::Branches(bts::Error::Clash { wanted: Source::Pt, running: Source::Step }),
            Error::Branches(bts::Error::Unavailable { reason: "no PMU".into(), fix: "use step".into() }),
            Error::Branches(bts::Error::Threshold { threshold: 9, capacity: 8 }),
            Error::Control("the run has ended".into()),
            Error::Script("a.rhai:3: Division by zero".into()),
            Error::Trace(errno(libc::ENOSPC)),
            Error::Trace(io::Error::new(ErrorKind::StorageFull, "out.trace: No space left on device")),
            Error::Trace(io::Error::new(ErrorKind::InvalidData, "a chunk is too long")),
        ]
    }

    fn assert_all_survive(transport: impl Fn(&Failure) -> Failure) {
        for (sent, original) in samples().into_iter().zip(samples()) {
            let received = Error::from(transport(&sent.into()));
            // `Debug` shows the variant and every field.
            assert_eq!(format!("{received:?}"), format!("{original:?}"));
            assert_eq!(received.to_string(), original.to_string());
            assert_eq!(received.exit_status(), original.exit_status());
        }
    }

    #[test]
    fn every_variant_survives_the_link_from_the_emulated_host() {
        let variants: HashSet<_> = samples().iter().map(std::mem::discriminant).collect();
        assert_eq!(variants.len(), 12);
        assert_all_survive(|failure| postcard::from_bytes(&postcard::to_stdvec(failure).unwrap()).unwrap());
    }

    #[test]
    fn every_variant_survives_the_control_socket() {
        assert_all_survive(|failure| serde_json::from_str(&serde_json::to_string(failure).unwrap()).unwrap());
    }

    #[test]
    fn failure_from_an_older_release_keeps_its_message_and_exit_status() {
        let decode = |json| Error::from(serde_json::from_str::<Failure>(json).unwrap());
        assert!(matches!(decode(r#"{"is_usage":true,"message":"a"}"#), Error::Usage(message) if message == "a"));
        assert!(matches!(decode(r#"{"is_usage":false,"message":"b"}"#), Error::Control(message) if message == "b"));
    }
}
