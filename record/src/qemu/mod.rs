//! The tracer's [`Target`](guestgraph_tracer::Target) for a guest that runs in QEMU, with our plugin inside.
//!
//! `target` carries out what the tracer decides, with the `probes` that the plugin holds. `rings` turns the plugin's records into
//! hits as often as `pace` says, and `vcpu` shows the tracer a vCPU that has stopped.

mod pace;
mod probes;
mod rings;
mod target;
mod vcpu;

use std::sync::{Arc, Mutex};

use guestgraph_guest::Memory;
use guestgraph_plugin::{AddressSpace, Cpu};
use guestgraph_qemu::{Program, Vm};
use guestgraph_rootfs::find_program;

pub use self::probes::TRIPWIRE;
pub use self::target::QemuTarget;
pub use self::vcpu::QemuVcpu;
use crate::Error;
use crate::paths::cache_directory;
use crate::sync::lock;

/// Finds a QEMU for `cpu` that is new enough: the installed one, or else the one that `scripts/setup` has unpacked.
pub fn find_program_for(cpu: Cpu) -> Result<Program, Error> {
    Ok(Program::find(cpu, find_program, cache_directory().map(|cache| cache.join("qemu")).as_deref())?)
}

/// The kernel's address space, as a vCPU has last shown it. A booting kernel changes its tables.
#[derive(Clone)]
pub struct KernelSpace {
    vm: Arc<Vm>,
    latest: Arc<Mutex<AddressSpace>>,
}

impl KernelSpace {
    pub fn new(vm: Arc<Vm>, space: AddressSpace) -> Self {
        Self { vm, latest: Arc::new(Mutex::new(space)) }
    }

    pub fn get(&self) -> AddressSpace {
        *lock(&self.latest)
    }

    pub fn set(&self, space: AddressSpace) {
        *lock(&self.latest) = space;
    }
}

impl Memory for KernelSpace {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.get().read(self.vm.ram(), address, into)
    }
}
