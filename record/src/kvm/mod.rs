//! The tracer's [`Target`](guestgraph_tracer::Target) for a guest that runs in our own VMM.
//!
//! [`KvmTracer`] passes the machine's exits to the tracer, and measures what they cost. `target` carries out what the
//! tracer decides. The other files each translate one part of the VMM: its vCPUs, its rings and its branch tracers.

mod arch;
mod branches;
mod detours;
mod exits;
mod inline;
mod meter;
mod rings;
mod target;
mod vcpu;

use guestgraph_guest::Kernel;
use guestgraph_vmm::PhysAddr;

pub use self::exits::KvmTracer;
pub use self::inline::{InlineEngine, TaskContext, translate_recipe};
pub use self::rings::{ProbedGuest, Rings};
pub use self::target::{KvmSetup, KvmTarget};
pub use self::vcpu::KernelSpace;

/// Where a running kernel is.
#[derive(Clone, Copy)]
pub struct Placement {
    /// How far KASLR has moved it from its link address.
    pub slide: u64,
    /// The physical address of its text.
    pub text: PhysAddr,
}

impl Placement {
    /// Returns the physical address of a byte of the kernel's image, which is loaded in one piece.
    pub fn physical(self, kernel: &Kernel, link_address: u64) -> PhysAddr {
        self.text + link_address.wrapping_sub(kernel.text().start)
    }
}
