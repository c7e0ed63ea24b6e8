//! Plans a recording, and runs it on a host. The `guestgraph` crate exports the parts of this that are promised.
//!
//! [`Recording::prepare`] turns [`Options`] into a *plan*, and chooses a *host* for it. The native host runs the plan
//! as a *session* in this process. The emulated host starts this program inside QEMU, where it is the native host. The QEMU
//! host has the session in this process too, and the guest in QEMU. A [`control::Control`] reaches the session on each.

mod backlog;
mod backup;
mod branch_tracers;
mod catching;
pub mod consumers;
pub mod control;
mod debug_info;
mod disk;
pub mod doctor;
mod emulated;
mod error;
mod host;
mod host_symbols;
mod inputs;
mod kernel_file;
mod kvm;
mod module_files;
mod native;
mod options;
mod outcome;
mod paths;
mod plan;
mod progress;
mod qemu;
mod recording;
#[cfg(feature = "script")]
pub mod script;
pub mod selftest;
mod services;
mod session;
mod streams;
mod sync;
mod terminal;
mod trace_file;
mod trial;

/// The way from the inline engine's rings to a tracer, which tests and benchmarks take without a machine.
pub mod rings {
    pub use crate::kvm::{ProbedGuest, Rings, TaskContext, translate_recipe};
}

pub use disk::Disk;
pub use emulated::parts as emulated_host_parts;
pub use emulated::serve_emulated_host;
pub use error::{CommandError, CommandErrorKind, Error, KernelError, KernelErrorKind, MachineError, MachineErrorKind};
pub use guestgraph_rootfs::builtin::{SCENARIOS, Scenario};
pub use guestgraph_rootfs::command::{Copied, Share};
pub use guestgraph_tracer::Filter;
pub use guestgraph_vmm::MAX_CPUS;
pub use kernel_file::{
    TraceableSite, UntraceableFunction, traceable_events, traceable_functions, traceable_sites, traceable_sites_with,
    untraceable_functions,
};
pub use options::{Branches, Engine, HostChoice, Options};
pub use outcome::Outcome;
pub use progress::{Progress, Stage};
pub use recording::Recording;
pub use services::questions::{TraceCommand, TraceWords};
pub use streams::Streams;
pub use terminal::Terminal;
pub use trace_file::TraceFile;
