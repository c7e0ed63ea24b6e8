//! The exported forms of the inner crates' errors.
//!
//! Each has a kind to match on and the inner error's message, so the inner crates are free to change their own types.

use guestgraph_rootfs::{command, initramfs};
use serde::{Deserialize, Serialize};

/// Why a kernel image cannot be booted or traced. The message is written to follow the file's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct KernelError {
    /// What is wrong with the image.
    pub kind: KernelErrorKind,
    message: String,
}

/// The kinds of [`KernelError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum KernelErrorKind {
    /// The file is not a kernel image.
    NotAKernel,
    /// The kernel is for an architecture that guestgraph cannot use for this.
    Architecture,
    /// The image is truncated, or its parts contradict each other.
    Damaged,
    /// The image has neither a symbol table nor kallsyms.
    NoSymbols,
    /// The kernel was not compiled for tracing, so it has no sites to probe.
    NoSites,
    /// The failure has no kind of its own. A later release may give it one.
    Other,
}

impl From<guestgraph_guest::Error> for KernelError {
    fn from(error: guestgraph_guest::Error) -> Self {
        use guestgraph_guest::Error;
        let kind = match error {
            Error::NotAKernel { .. } => KernelErrorKind::NotAKernel,
            Error::Architecture { .. } => KernelErrorKind::Architecture,
            Error::Damaged { .. } => KernelErrorKind::Damaged,
            Error::NoSymbols => KernelErrorKind::NoSymbols,
            Error::NoSites => KernelErrorKind::NoSites,
            _ => KernelErrorKind::Other,
        };
        Self { kind, message: error.to_string() }
    }
}

/// Why the command cannot be run in the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct CommandError {
    /// What is wrong with the command or its files.
    pub kind: CommandErrorKind,
    message: String,
}

/// The kinds of [`CommandError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CommandErrorKind {
    /// The program is neither on the host nor among the copied files.
    NotFound,
    /// The program exists, but is not an executable file.
    NotExecutable,
    /// A file that is to be copied into the guest cannot be read, or a folder that it is to mount.
    Unreadable,
    /// A file cannot be put at its destination in the guest.
    BadDestination,
    /// A program needs a library or an interpreter that the host does not have.
    MissingDependency,
    /// The failure has no kind of its own. A later release may give it one.
    Other,
    /// The user or the group that is to run the program is unknown.
    NoSuchUser,
    /// The program is for another CPU than the kernel is.
    WrongArchitecture,
}

impl From<command::Error> for CommandError {
    fn from(error: command::Error) -> Self {
        use command::Error;
        let kind = match error {
            Error::NotFound { .. } => CommandErrorKind::NotFound,
            Error::NotExecutable { .. } => CommandErrorKind::NotExecutable,
            Error::Initramfs(initramfs::Error::Read { .. }) | Error::Folder { .. } => CommandErrorKind::Unreadable,
            Error::Initramfs(initramfs::Error::Place { .. }) => CommandErrorKind::BadDestination,
            Error::Initramfs(initramfs::Error::Missing { .. }) | Error::NotStatic { .. } => {
                CommandErrorKind::MissingDependency
            }
            Error::WrongArchitecture { .. } => CommandErrorKind::WrongArchitecture,
            Error::NoSuchUser { .. } => CommandErrorKind::NoSuchUser,
            _ => CommandErrorKind::Other,
        };
        Self { kind, message: error.to_string() }
    }
}

/// Why the virtual machine could not be made, or could not go on.
///
/// A KVM that is missing, forbidden or unusable has a known fix, so it is [`Error::Lacking`](super::Error::Lacking).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct MachineError {
    /// What failed.
    pub kind: MachineErrorKind,
    /// The `errno` of the system call that failed, if one did.
    pub os_error: Option<i32>,
    message: String,
}

/// The kinds of [`MachineError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MachineErrorKind {
    /// A request to the host's kernel failed.
    System,
    /// The kernel, the initramfs or the kernel's command line could not be loaded into the guest.
    Load,
    /// The kernel's text is not in the guest's memory, so it cannot be probed.
    TextOutsideMemory,
    /// The failure has no kind of its own. A later release may give it one.
    Other,
}

impl From<guestgraph_qemu::Error> for MachineError {
    fn from(error: guestgraph_qemu::Error) -> Self {
        let (kind, os_error) = match &error {
            guestgraph_qemu::Error::System { cause, .. } => (MachineErrorKind::System, cause.raw_os_error()),
            guestgraph_qemu::Error::KernelNotFound => (MachineErrorKind::TextOutsideMemory, None),
            _ => (MachineErrorKind::Other, None),
        };
        Self { kind, os_error, message: error.to_string() }
    }
}

impl From<guestgraph_vmm::Error> for MachineError {
    fn from(error: guestgraph_vmm::Error) -> Self {
        use guestgraph_vmm::Error;
        let kind = match error {
            Error::System { .. } => MachineErrorKind::System,
            Error::Load { .. } => MachineErrorKind::Load,
            Error::TextOutsideRam => MachineErrorKind::TextOutsideMemory,
            _ => MachineErrorKind::Other,
        };
        let os_error = match &error {
            Error::System { cause, .. } => cause.raw_os_error(),
            _ => None,
        };
        Self { kind, os_error, message: error.to_string() }
    }
}
