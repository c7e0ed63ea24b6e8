//! A machine that QEMU emulates, with guestgraph's plugin inside.
//!
//! It has the parts that `guestgraph-vmm` has: a [`Machine`] runs the guest and reports to a [`Monitor`], and a [`Vm`] is the
//! handle for any thread. Like that crate, this one knows addresses and bytes, and never a symbol.

mod board;
mod machine;
mod process;
mod program;
mod vm;

pub use machine::{Boot, Disk, Machine, Monitor, Stop};
pub use process::{Launch, Process, end_of_log};
pub use program::Program;
pub use vm::{Paused, Vm};

/// Why a machine could not be made, or could not go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No QEMU that has the name is new enough.
    #[error("{name} {}", found.as_ref().map_or("is not installed".into(), |found| format!("is version {found}, whose plugins cannot probe a guest")))]
    NoQemu {
        /// The program's name.
        name: &'static str,
        /// The version of one that is installed.
        found: Option<String>,
    },
    /// A request to the host's kernel failed.
    #[error("cannot {what}: {cause}")]
    System {
        /// What was tried.
        what: &'static str,
        /// What the kernel said.
        cause: std::io::Error,
    },
    /// QEMU has ended with a failure. The text has the end of its messages.
    #[error("QEMU failed{0}")]
    Failed(String),
    /// The guest's kernel has not been found in its memory, so it cannot be probed.
    #[error("cannot probe the kernel: it has not been seen to start")]
    KernelNotFound,
}

/// Ignores poisoning: a panic on any of a machine's threads stops the machine, and is passed on when that is joined.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
