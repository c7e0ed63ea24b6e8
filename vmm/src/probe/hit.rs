//! What is done with a vCPU that has stopped at a probe.

use std::ops::Range;

use super::{Armed, Form, Kind, Probe, ProbeId, Probes};
use crate::arch::trap::{self, Displaced, MAX_TRAP_LEN};
use crate::{Trap, Vcpu, VirtAddr};

impl Probes {
    /// Finds the armed probe that made `trap`. [`Self::emulate_displaced`] or [`Self::restart_site`] must follow.
    ///
    /// If the probe has been lifted since, or its code is running at another address, this lets the vCPU continue and
    /// returns `None`.
    pub fn probe_for_trap(&mut self, vcpu: &mut Vcpu<'_>, trap: Trap) -> Option<ProbeId> {
        let hook_len = |address| {
            let kind = self.probe(self.at(address)?).kind;
            kind.is_hook().then(|| kind.len())
        };
        let site = trap::find_site(trap, vcpu.instruction_pointer(), hook_len)?;
        let id = match self.at(site) {
            Some(id) => id,
            // A CPU that is starting up runs some of the kernel's text at its physical address.
            None => self.at(self.guard.virtual_address(vcpu.translate(site)?)?)?,
        };
        let Probe { address, kind, armed, .. } = *self.probe(id);
        match armed {
            Some(_) if address == site => return Some(id),
            Some(Armed { displaced, .. }) => _ = displaced.emulate(vcpu, site + kind.len() as u64),
            None => {
                // The site is run again, unless the guest has a trap of its own there, which would only repeat.
                let ours = &mut [0; MAX_TRAP_LEN][..kind.len()];
                let original = &mut [0; MAX_TRAP_LEN][..kind.len()];
                trap::encode_trap(ours, address, trap.is_hook());
                self.guard.read_original(address, original)?;
                if ours != original {
                    vcpu.jump(site);
                }
            }
        }
        None
    }

    /// The inline probe, or the jump of ours, that a stepped vCPU is about to run. It can be handled as a trap, and then
    /// is not stepped.
    pub fn inline_probe_at_step(&self, vcpu: &Vcpu<'_>) -> Option<ProbeId> {
        let id = self.at(vcpu.instruction_pointer())?;
        let Probe { kind, armed, .. } = *self.probe(id);
        let Armed { form, displaced, .. } = armed?;
        if matches!(kind, Kind::Replacement(_)) { displaced != Displaced::Nop } else { form != Form::Trap }
            .then_some(id)
    }

    /// The address of the return address of the function that the vCPU has trapped in, or else the stack pointer.
    pub fn trapped_slot(&self, vcpu: &Vcpu<'_>, id: ProbeId) -> VirtAddr {
        match self.probe(id).kind {
            Kind::Entry | Kind::Exit => vcpu.slot_at_entry(),
            Kind::Inside { .. } | Kind::Replacement(_) => vcpu.stack_pointer(),
            Kind::EntryAfterPrologue => vcpu.registers.slot_after_prologue(),
            Kind::ReturnStub => vcpu.slot_after_return(),
            Kind::Hook { pushed, .. } => vcpu.slot_at_entry() + u64::from(pushed),
        }
    }

    /// Carries out the instruction that the probe displaced. Returns `false` if the vCPU's stack does not allow that.
    pub fn emulate_displaced(&mut self, vcpu: &mut Vcpu<'_>, id: ProbeId) -> bool {
        let Probe { address, kind, armed, .. } = *self.probe(id);
        if kind == Kind::ReturnStub {
            return self.swapped.resume(vcpu).is_some();
        }
        let Some(Armed { displaced, .. }) = armed else {
            vcpu.jump(address);
            return true;
        };
        if displaced.emulate(vcpu, address + kind.len() as u64).is_some() {
            return true;
        }
        // The real instruction will fault on that stack too, and the guest must see that for itself.
        self.lift(&vcpu.vm().pause(), id);
        self.lifted.push(id);
        vcpu.jump(address);
        false
    }

    /// Makes the vCPU run the probe's site again, with whatever the site holds now.
    pub fn restart_site(&self, vcpu: &mut Vcpu<'_>, id: ProbeId) {
        vcpu.jump(self.address(id));
    }

    /// Makes the frame at `slot` return through the [`Kind::ReturnStub`]. Returns `false` if that cannot be done.
    pub fn swap_return(&mut self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> bool {
        self.swapped.swap(vcpu, slot).is_some()
    }

    /// The address that the frame at `slot` returns to, or `None` if its stack is not mapped.
    pub fn return_address(&self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> Option<VirtAddr> {
        vcpu.read_word(slot).map(|found| self.real_return_address(slot, VirtAddr(found)))
    }

    /// The address that the frame at `slot` returns to, given what its slot holds.
    #[inline]
    pub fn real_return_address(&self, slot: VirtAddr, found: VirtAddr) -> VirtAddr {
        self.swapped.real_return_address(slot, found)
    }

    /// Whether a return address is that of the [`Kind::ReturnStub`].
    pub fn is_return_stub(&self, address: VirtAddr) -> bool {
        self.swapped.stub == Some(address)
    }

    /// Drops the return addresses that were kept for a stack whose frames will never return.
    pub fn forget_stack(&mut self, stack: Range<VirtAddr>) {
        self.swapped.forget(stack);
    }
}
