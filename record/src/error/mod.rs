//! The error of every operation in this crate.

mod cause;
mod wire;

use std::io;
use std::path::PathBuf;

use guestgraph_rootfs::command;
use guestgraph_tracer::ControlError;
use guestgraph_wording::reword;

pub use self::cause::{CommandError, CommandErrorKind, KernelError, KernelErrorKind, MachineError, MachineErrorKind};
pub(crate) use self::wire::Failure;

/// Why a recording could not start, or could not go on.
///
/// A failure has the same variant and message on the native host, on the emulated host and through a control socket.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options contradict each other or are out of range, or a pattern matches nothing.
    #[error("{0}")]
    Usage(String),
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The kernel cannot be booted or traced.
    #[error("{} {cause}", path.display())]
    Kernel {
        /// The kernel's path, as it was given.
        path: PathBuf,
        /// What is wrong with the kernel.
        cause: KernelError,
    },
    /// The guest has too little memory to boot.
    #[error(
        "{} MiB is too little memory for this kernel and its files; use {} {}M or more",
        given >> 20,
        reword("`Options::memory` of"),
        needed >> 20
    )]
    TooLittleMemory {
        /// The memory that it was given, in bytes.
        given: u64,
        /// The least memory that it needs, in bytes.
        needed: u64,
    },
    /// The command cannot be run in the guest.
    #[error(transparent)]
    Command(CommandError),
    /// Something that the run needs is missing from the host or the guest.
    #[error("{reason}; {fix}")]
    Lacking {
        /// What is missing.
        reason: String,
        /// How to get it.
        fix: String,
    },
    /// The virtual machine failed.
    #[error(transparent)]
    Machine(MachineError),
    /// The emulated host itself failed. A failure of the recording inside it keeps its own variant.
    #[error("{0}")]
    Emulated(String),
    /// A branch tracer could not be attached.
    #[error(transparent)]
    Branches(guestgraph_bts::Error),
    /// A run could not do what its controller asked.
    #[error("{0}")]
    Control(String),
    /// A script has a mistake. The message starts with its file and line.
    #[error("{0}")]
    Script(String),
    /// The trace could not be written.
    #[error("cannot write the trace: {0}")]
    Trace(io::Error),
}

impl Error {
    /// Returns the status that the `guestgraph` command exits with for this error.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Command(CommandError { kind: CommandErrorKind::NotFound, .. }) => 127,
            _ => 125,
        }
    }

    pub(crate) fn lacking(reason: impl ToString, fix: impl ToString) -> Self {
        Self::Lacking { reason: reason.to_string(), fix: fix.to_string() }
    }

    pub(crate) fn kernel(path: impl Into<PathBuf>, cause: guestgraph_guest::Error) -> Self {
        Self::Kernel { path: path.into(), cause: cause.into() }
    }

    pub(crate) fn lbr_needs_breakpoints() -> Self {
        Self::lacking(
            "lbr is read at each breakpoint hit, and this engine has none",
            reword("use `Engine::Breakpoint`, or step"),
        )
    }

    /// The inline engine was asked for by name, and `reason` rules it out.
    pub(crate) fn inline_unavailable(reason: &str) -> Self {
        Self::lacking(format!("the inline engine cannot work here: {reason}"), reword("use `Engine::Breakpoint`"))
    }

    /// Splits the message into what is wrong and, if that is known, how to put it right.
    pub(crate) fn into_reason_and_fix(self) -> (String, Option<String>) {
        match self {
            Self::Lacking { reason, fix } => (reason, Some(fix)),
            other => (other.to_string(), None),
        }
    }
}

impl From<command::Error> for Error {
    fn from(error: command::Error) -> Self {
        Self::Command(error.into())
    }
}

impl From<guestgraph_tracer::Error> for Error {
    fn from(error: guestgraph_tracer::Error) -> Self {
        match error {
            guestgraph_tracer::Error::Usage(message) => Self::Usage(message),
            guestgraph_tracer::Error::Control(message) => Self::Control(message),
            guestgraph_tracer::Error::Lacking { reason, fix } => Self::Lacking { reason, fix },
        }
    }
}

impl<E: Into<Self>> From<ControlError<E, guestgraph_bts::Error>> for Error {
    fn from(error: ControlError<E, guestgraph_bts::Error>) -> Self {
        match error {
            ControlError::Refused(error) => error.into(),
            ControlError::Target(error) => error.into(),
            ControlError::Attach(error) => error.into(),
        }
    }
}

impl From<guestgraph_bts::Error> for Error {
    fn from(error: guestgraph_bts::Error) -> Self {
        match error {
            guestgraph_bts::Error::Unavailable { reason, fix } => Self::Lacking { reason, fix },
            other => Self::Branches(other),
        }
    }
}

impl From<guestgraph_qemu::Error> for Error {
    fn from(error: guestgraph_qemu::Error) -> Self {
        match error {
            guestgraph_qemu::Error::NoQemu { .. } => {
                Self::lacking(error, "install QEMU 9.2 or later, or run scripts/setup")
            }
            _ => Self::Machine(error.into()),
        }
    }
}

impl From<guestgraph_vmm::Error> for Error {
    fn from(error: guestgraph_vmm::Error) -> Self {
        use guestgraph_vmm::Error::{NoInline, NoKvm, NoPermission, Stuck, Unusable};
        let fix = match error {
            NoKvm(_) => {
                reword("turn on virtualisation and `modprobe kvm_intel` or `kvm_amd`, or use `HostChoice::Emulated`")
            }
            NoPermission(_) => {
                reword("run `sudo usermod -aG kvm $USER` and log in again, or use `HostChoice::Emulated`")
            }
            Unusable { .. } => reword("use `HostChoice::Emulated`"),
            Stuck { .. } => {
                reword("either the guest has crashed, or this KVM cannot run it: try `HostChoice::Emulated`")
            }
            NoInline(reason) => return Self::inline_unavailable(&reason),
            _ => return Self::Machine(error.into()),
        };
        Self::lacking(error, fix)
    }
}
