//! Keeps probes out of the way of a guest that patches its own text.

use super::{Kind, Probe, ProbeId, Probes};
use crate::arch::trap::{self, MAX_TRAP_LEN, SiteBytes};
use crate::{Error, Paused, PhysAddr, VirtAddr, Vm};

impl Probes {
    /// Lifts a probe until [`Self::uninhibit`], because the guest is about to read its site. Returns whether it was
    /// armed.
    pub fn inhibit(&mut self, paused: &Paused<'_>, id: ProbeId) -> bool {
        let probe = self.probe_mut(id);
        let was_armed = probe.armed.is_some();
        probe.inhibitions = probe.inhibitions.saturating_add(1);
        match probe.detour {
            Some(detour) => _ = self.uninstall(paused, detour),
            None => self.lift(paused, id),
        }
        was_armed
    }

    /// Undoes one [`Self::inhibit`].
    pub fn uninhibit(&mut self, paused: &Paused<'_>, id: ProbeId) {
        let probe = self.probe_mut(id);
        probe.inhibitions = probe.inhibitions.saturating_sub(1);
        let wanted = probe.wanted;
        self.set(paused, id, wanted);
    }

    /// Lifts the guard and every probe but the return stub, for a guest that is about to rewrite all its text.
    pub fn suspend(&mut self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        let Some(stub) = self.swapped.stub else { return Ok(()) };
        if self.suspended.is_some() {
            return Ok(());
        }
        let mut original = SiteBytes::default();
        self.guard.read_original(stub, &mut original);
        self.suspended = Some(original);
        let mut stub_trap = SiteBytes::default();
        trap::encode_trap(&mut stub_trap, stub, false);
        self.guard.patch_original(paused, stub, &stub_trap);
        self.detours.ids().into_iter().for_each(|detour| _ = self.uninstall(paused, detour));
        for probe in self.probes.iter_mut().filter(|probe| probe.kind != Kind::ReturnStub) {
            probe.armed = None;
        }
        self.guard.suspend(vm, paused)
    }

    /// Undoes [`Self::suspend`], and arms the probes over the bytes that the guest has left.
    pub fn resume(&mut self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        let (Some(stub), Some(original)) = (self.swapped.stub, self.suspended.take()) else { return Ok(()) };
        self.guard.patch_original(paused, stub, &original);
        self.guard.resume(vm, paused)?;
        self.lifted.clear();
        for id in 0..self.probes.len() as ProbeId {
            self.probe_mut(id).armed = None;
            self.set(paused, id, self.probe(id).wanted);
        }
        Ok(())
    }

    /// The address that `address` is meant to run at, if it is in guarded text.
    pub fn guarded_address(&self, address: PhysAddr) -> Option<VirtAddr> {
        self.guard.virtual_address(address)
    }

    /// Applies a guest's write if it is to guarded text, and returns how many probes had to be lifted for it.
    pub fn guest_write(&mut self, vm: &Vm, address: PhysAddr, bytes: &[u8]) -> Option<usize> {
        let written = self.guard.virtual_address(address)?;
        let range = written..written + bytes.len() as u64;
        if let Some(earlier) = &mut self.unchecked_writes {
            let continues = !earlier.is_empty() && earlier.end == range.start;
            *earlier = if continues { earlier.start } else { range.start }..range.end;
        }
        let mut lifted = self.uninstall_overlapping(vm, range);
        // A probe overlaps the write if it starts within it, or starts before it and is long enough to reach it.
        for bytes_before in 1 - bytes.len().cast_signed()..MAX_TRAP_LEN.cast_signed() {
            let Some(id) = self.at(VirtAddr(written.0.wrapping_sub_signed(bytes_before as i64))) else { continue };
            let probe = self.probe(id);
            if probe.armed.is_some() && bytes_before < probe.kind.len().cast_signed() {
                self.lift(&vm.pause(), id);
                self.lifted.push(id);
                lifted += 1;
            }
        }
        self.guard.apply_guest_write(address, bytes);
        Some(lifted)
    }

    /// Notes that the guest is about to write a few bytes, and to read them back. Until [`Self::rearm_lifted`], not even another
    /// vCPU gets a probe armed over them.
    pub fn expect_read_back(&mut self) {
        self.unchecked_writes = Some(VirtAddr(0)..VirtAddr(0));
    }

    /// Arms the probes that the guest's writes lifted, where the bytes that it left allow that. Call this only once the
    /// guest has finished a patch, because it reads back what it wrote.
    pub fn rearm_lifted(&mut self, vm: &Vm) {
        self.unchecked_writes = None;
        if self.lifted.is_empty() {
            return;
        }
        let paused = vm.pause();
        let mut lifted = std::mem::take(&mut self.lifted);
        lifted.sort_unstable();
        lifted.dedup();
        lifted.retain(|&id| !self.update_site(&paused, id));
        self.lifted = lifted;
    }

    /// The probes that should be armed, but whose sites hold other code.
    pub fn unarmed(&self) -> impl Iterator<Item = ProbeId> {
        let is_blocked = |probe: &Probe| probe.wanted.is_some() && probe.armed.is_none() && probe.inhibitions == 0;
        self.lifted.iter().copied().filter(move |&id| is_blocked(self.probe(id)))
    }
}
