//! Keeps probes and the detours that they are in, in step with each other.

use std::ops::Range;

use super::detours::{DetourId, Origin};
use super::{Detour, ProbeId, Probes};
use crate::arch::interrupted;
use crate::{AddressSpace, Error, Paused, Vcpu, VirtAddr, Vm};

impl Probes {
    /// Takes the detours of text that has just been added, before the probes in it are. `space` is the kernel's.
    pub fn add_detours(
        &mut self,
        paused: &Paused<'_>,
        space: &AddressSpace,
        detours: Vec<Detour>,
    ) -> Result<(), Error> {
        self.detours.add(&self.vm, paused, &mut self.guard, space, detours)
    }

    /// Has each detour installed as soon as one of its probes is set, armed or not. The stepper keeps a vCPU's registers to
    /// itself, so a vCPU cannot be moved out of a springboard's way while it is stepped.
    pub fn expect_stepping(&mut self) {
        self.installs_early = true;
    }

    /// Takes out the detours that have no armed probe, once nothing will keep them out of the guest's way any more.
    pub fn uninstall_unused_detours(&mut self, paused: &Paused<'_>) {
        self.installs_early = false;
        for id in self.detours.ids() {
            if self.detours.probes(id).iter().all(|&probe| self.probe(probe).armed.is_none()) {
                self.uninstall(paused, id);
            }
        }
    }

    /// Installs a detour unless it is installed, and returns whether it then is.
    pub(super) fn install(&mut self, paused: &Paused<'_>, id: DetourId) -> bool {
        let is_inhibited = || self.detours.probes(id).iter().any(|&probe| self.probe(probe).inhibitions > 0);
        let is_being_patched = || {
            self.unchecked_writes.iter().any(|bytes| self.detours.overlapping(bytes.clone()).any(|other| other == id))
        };
        if self.detours.is_installed(id) {
            return true;
        }
        let is_allowed = self.suspended.is_none() && !is_inhibited() && !is_being_patched();
        is_allowed && self.detours.install(&self.vm, paused, &self.guard, id).is_some()
    }

    /// Takes a detour out with its probes, until [`Self::rearm_lifted`] finds that they can be armed. Returns how many were.
    pub(super) fn uninstall(&mut self, paused: &Paused<'_>, id: DetourId) -> usize {
        self.detours.uninstall(paused, &self.guard, id);
        let armed =
            Vec::from_iter(self.detours.probes(id).iter().copied().filter(|&probe| self.probe(probe).armed.is_some()));
        armed.iter().for_each(|&probe| self.lift(paused, probe));
        self.lifted.extend(&armed);
        armed.len()
    }

    /// Does the same for the detours that a write of the guest's is about to land in.
    pub(super) fn uninstall_overlapping(&mut self, vm: &Vm, bytes: Range<VirtAddr>) -> usize {
        let installed = Vec::from_iter(self.detours.overlapping(bytes).filter(|&id| self.detours.is_installed(id)));
        installed.into_iter().map(|id| self.uninstall(&vm.pause(), id)).sum()
    }

    /// The jumps that lead to the site of a probe, each with its address, if that is in a detour that is installed.
    pub fn springboards(&self, probe: ProbeId) -> Vec<(VirtAddr, Vec<u8>)> {
        self.probe(probe).detour.map(|id| self.detours.springboards(id)).unwrap_or_default()
    }

    /// The guest's own instruction that the code at `address` stands for, if that code is a detour's.
    pub fn origin(&self, address: VirtAddr) -> Option<Origin> {
        self.detours.origin(address)
    }

    /// If a stepped vCPU is about to run a springboard, takes it through that, and says whether it has.
    pub fn step_through_springboard(&self, vcpu: &mut Vcpu<'_>) -> bool {
        self.detours.landing(vcpu.instruction_pointer()).map(|landing| vcpu.jump(landing)).is_some()
    }

    /// Makes the `struct pt_regs` at `registers`, which will never be resumed, show the instruction that has faulted in its own
    /// place. The stack is the same there, so the guest can name it and unwind from it.
    pub fn show_fault_in_place(&self, vcpu: &Vcpu<'_>, registers: VirtAddr) {
        let field = registers + interrupted::SAVED_INSTRUCTION_POINTER;
        if let Some(origin) = vcpu.read_word(field).and_then(|address| self.origin(VirtAddr(address))) {
            vcpu.write(field, &origin.address.0.to_ne_bytes());
        }
    }
}
