//! Joins the branch tracers to the VMM's vCPUs.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use guestgraph_bts as bts;
use guestgraph_guest::Kernel;
use guestgraph_vmm::probe::Replacement;
use guestgraph_vmm::{PhysAddr, VcpuHandle, VirtAddr, Vm};

use super::Placement;
use crate::sync::lock;

/// The running kernel's text. It is read without page tables, since those of a user process may not map it.
#[derive(Clone)]
pub struct GuestText {
    extent: Range<u64>,
    physical: PhysAddr,
    /// The trap that swapped return addresses point at, which reads as a return.
    return_stub: Option<u64>,
    return_instruction: &'static [u8],
    /// The instructions that run in place of the guest's own, by their addresses.
    pub replacements: Arc<Mutex<BTreeMap<u64, Replacement>>>,
}

impl GuestText {
    pub fn new(kernel: &Kernel, placement: Placement, has_probes: bool) -> Self {
        let running = |address: u64| address.wrapping_add(placement.slide);
        Self {
            extent: running(kernel.text().start)..running(kernel.text().end),
            physical: placement.text,
            return_stub: kernel.spare_text().filter(|_| has_probes).map(running),
            return_instruction: kernel.arch().return_instruction(),
            replacements: Arc::default(),
        }
    }
}

/// One of the machine's vCPUs, as the branch sources see it.
pub struct GuestVcpu {
    pub vm: Arc<Vm>,
    pub index: u16,
    pub text: GuestText,
}

impl GuestVcpu {
    pub fn handle(&self) -> VcpuHandle<'_> {
        self.vm.vcpu(self.index)
    }
}

impl bts::Code for GuestVcpu {
    fn read(&self, address: u64, into: &mut [u8]) -> usize {
        let len = self.read_original(address, into);
        for (&start, replacement) in lock(&self.text.replacements).range(address..address.saturating_add(len as u64)) {
            let overlap = into[(start - address) as usize..len].iter_mut();
            overlap.zip(replacement.bytes()).for_each(|(byte, &value)| *byte = value);
        }
        len
    }
}

impl GuestVcpu {
    fn read_original(&self, address: u64, into: &mut [u8]) -> usize {
        let text = &self.text;
        if text.return_stub == Some(address) {
            for (byte, &value) in into.iter_mut().zip(text.return_instruction.iter().cycle()) {
                *byte = value;
            }
            into.len()
        } else if text.extent.contains(&address) {
            self.vm.read(text.physical + (address - text.extent.start), into).map_or(0, |()| into.len())
        } else {
            self.handle().read(VirtAddr(address), into)
        }
    }
}

impl bts::Vcpu for GuestVcpu {
    fn thread(&self) -> i32 {
        self.handle().thread_id().unwrap_or(-1)
    }

    fn while_stopped(&self, job: &mut dyn FnMut()) {
        self.handle().while_stopped(job);
    }

    fn wake(&self) {
        self.handle().wake();
    }

    fn set_stepping(&self, on: bool) -> io::Result<()> {
        self.handle().set_stepping(on).map_err(io::Error::other)
    }
}
