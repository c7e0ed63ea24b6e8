//! The crate's error.

use std::io;
use std::path::PathBuf;

/// Why a machine could not be made, or could not go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no KVM device.
    #[error("{} does not exist", .0.display())]
    NoKvm(PathBuf),
    /// The user may not open the KVM device.
    #[error("no permission to open {}", .0.display())]
    NoPermission(PathBuf),
    /// The KVM device exists, but lacks something that a machine needs.
    #[error("{} is not a usable KVM: {reason}", path.display())]
    Unusable {
        /// The device.
        path: PathBuf,
        /// What the device lacks.
        reason: String,
    },
    /// A request to the host's kernel failed.
    #[error("cannot {what}: {cause}")]
    System {
        /// What was tried.
        what: &'static str,
        /// What the kernel said.
        cause: io::Error,
    },
    /// The kernel, initramfs or command line could not be loaded.
    #[error("cannot load the guest: {0}")]
    Load(String),
    /// The text to be guarded is not in the guest's RAM.
    #[error("cannot guard the kernel's text: it is not in the guest's memory")]
    TextOutsideRam,
    /// The text to be guarded is in more pieces than KVM can map, given this many slots.
    #[error("its pages are scattered over more memory slots than the {0} that this host's KVM has")]
    TooManySlots(usize),
    /// The guest or the host does not allow the inline engine.
    #[error("{0}")]
    NoInline(String),
    /// The copies of moved instructions cannot be put into the guest.
    #[error("cannot make room for probes by moving instructions out of line: {0}")]
    NoDetours(&'static str),
    /// KVM gave up on the guest.
    #[error("KVM cannot run the guest's code at {address:#x} on vCPU {cpu} ({exit})")]
    Stuck {
        /// The vCPU.
        cpu: u16,
        /// The vCPU's instruction pointer.
        address: u64,
        /// The exit that KVM reported.
        exit: String,
    },
}

impl Error {
    /// Returns a function for `map_err` that adds what was being tried to the system's error.
    pub(crate) fn system<E: Into<io::Error>>(what: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { what, cause: cause.into() }
    }

    pub(crate) fn load(cause: impl ToString) -> Self {
        Self::Load(cause.to_string())
    }
}
