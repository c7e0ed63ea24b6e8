//! The breakpoint engine: a trap at each armed site, and the VMM carries out the instruction that it displaced.

mod swap;

use std::ops::Range;

use rustc_hash::FxHashMap;

use self::swap::SwappedReturns;
use crate::arch::trap::{self, Displaced, LEN};
use crate::guard::Guard;
use crate::{Error, Paused, PhysAddr, Vcpu, VirtAddr, Vm};

/// What a five-byte site is, which decides what may be found there and where the return address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A NOP or a call, before the function's prologue.
    Entry,
    /// A NOP or a call, after a prologue that has set up the frame pointer.
    EntryAfterPrologue,
    /// A return, or a jump that the function leaves by.
    Exit,
    /// Bytes that never run, for [`Breakpoints::swap_return`] to point return addresses at.
    ReturnStub,
}

/// A site's place in the table that the engine was made with.
pub type ProbeId = u32;

/// What a vCPU was doing when it hit a probe. It is already set to go on.
#[derive(Clone, Copy, Debug)]
pub enum Hit {
    /// Entering a function.
    Entry {
        /// The probe.
        probe: ProbeId,
        /// The address of the return address.
        slot: VirtAddr,
        /// Where the function will return to.
        return_address: VirtAddr,
    },
    /// Leaving one.
    Exit {
        /// The probe.
        probe: ProbeId,
        /// The address of the return address.
        slot: VirtAddr,
    },
    /// Its stack could not be read, so there is no event.
    Lost,
    /// Nothing of interest: the probe has been lifted since, or the code is running at another address.
    Stale,
}

struct Probe {
    address: VirtAddr,
    kind: Kind,
    /// Whether it should be armed, whatever the guest has done to it.
    wanted: bool,
    /// What the trap stands in for, while there is one.
    armed: Option<Displaced>,
}

/// Probes in one physically contiguous run of text, which is guarded from their creation on.
pub struct Breakpoints {
    guard: Guard,
    text: Range<VirtAddr>,
    physical: PhysAddr,
    probes: Vec<Probe>,
    by_address: FxHashMap<VirtAddr, ProbeId>,
    /// Wanted, and overwritten by the guest.
    lifted: Vec<ProbeId>,
    swapped: SwappedReturns,
}

impl Breakpoints {
    /// Guards `text`, which starts at `physical`. The `sites` must not overlap, and none is armed yet.
    pub fn new(
        vm: &Vm,
        paused: &Paused<'_>,
        text: Range<VirtAddr>,
        physical: PhysAddr,
        sites: impl Iterator<Item = (VirtAddr, Kind)>,
    ) -> Result<Self, Error> {
        let guard = Guard::new(vm, paused, physical..physical + (text.end.0 - text.start.0))?;
        let probes: Vec<_> = sites.map(|(address, kind)| Probe { address, kind, wanted: false, armed: None }).collect();
        let by_address = probes.iter().map(|probe| probe.address).zip(0..).collect();
        let stub = probes.iter().find(|probe| probe.kind == Kind::ReturnStub).map(|probe| probe.address);
        Ok(Self { guard, text, physical, probes, by_address, lifted: Vec::new(), swapped: SwappedReturns::new(stub) })
    }

    fn physical(&self, address: VirtAddr) -> PhysAddr {
        self.physical + address.0.wrapping_sub(self.text.start.0)
    }

    fn linked(&self, address: PhysAddr) -> VirtAddr {
        self.text.start + address.0.wrapping_sub(self.physical.0)
    }

    /// Puts the trap in. Returns `false`, and changes no byte, if the site holds something unexpected.
    pub fn arm(&mut self, paused: &Paused<'_>, id: ProbeId) -> bool {
        let at = self.physical(self.probes[id as usize].address);
        let probe = &mut self.probes[id as usize];
        probe.wanted = true;
        if probe.armed.is_none() {
            probe.armed = match (probe.kind, self.guard.believed(at).and_then(Displaced::decode)) {
                (Kind::Entry | Kind::EntryAfterPrologue, found @ Some(Displaced::Nop | Displaced::Call(_)))
                | (Kind::Exit, found @ Some(Displaced::Return | Displaced::Jump(_))) => found,
                (Kind::ReturnStub, _) => Some(Displaced::Nop),
                _ => return false,
            };
            self.guard.patch(paused, at, &trap::probe(probe.address));
        }
        true
    }

    /// Puts the guest's bytes back.
    pub fn disarm(&mut self, paused: &Paused<'_>, id: ProbeId) {
        self.probes[id as usize].wanted = false;
        self.lift(paused, id);
    }

    fn lift(&mut self, paused: &Paused<'_>, id: ProbeId) {
        let at = self.physical(self.probes[id as usize].address);
        if self.probes[id as usize].armed.take().is_some()
            && let Some(bytes) = self.guard.believed::<{ LEN as usize }>(at)
        {
            self.guard.patch(paused, at, &bytes);
        }
    }

    /// Whether `address` is in the guarded text.
    pub fn guards(&self, address: PhysAddr) -> bool {
        self.guard.covers(address)
    }

    /// Lands a guest write if it is to guarded text, and says how many probes had to be lifted for it.
    pub fn guest_write(&mut self, vm: &Vm, address: PhysAddr, bytes: &[u8]) -> Option<usize> {
        if !self.guards(address) {
            return None;
        }
        let before = self.lifted.len();
        let first = self.linked(address) + (LEN - 1).wrapping_neg();
        for start in (0..LEN - 1 + bytes.len() as u64).map(|offset| first + offset) {
            if let Some(&id) = self.by_address.get(&start).filter(|&&id| self.probes[id as usize].armed.is_some()) {
                self.lift(&vm.pause(), id);
                self.lifted.push(id);
            }
        }
        self.guard.land(address, bytes);
        Some(self.lifted.len() - before)
    }

    /// Arms again what the guest's writes lifted, where the bytes that it left allow. Call this once the guest has
    /// finished a patch: it reads back what it wrote.
    pub fn rearm_lifted(&mut self, vm: &Vm) {
        if !self.lifted.is_empty() {
            let (paused, mut lifted) = (vm.pause(), std::mem::take(&mut self.lifted));
            lifted.retain(|&id| self.probes[id as usize].wanted && !self.arm(&paused, id));
            self.lifted = lifted;
        }
    }

    /// The probes that are wanted, but have no trap.
    pub fn unarmed(&self) -> impl Iterator<Item = ProbeId> {
        (0..).zip(&self.probes).filter(|(_, probe)| probe.wanted && probe.armed.is_none()).map(|(id, _)| id)
    }

    /// Deals with a port write; `None` if no probe made it.
    pub fn hit(&mut self, vcpu: &mut Vcpu<'_>, port: u16) -> Option<Hit> {
        let site = trap::probe_address(port, VirtAddr(vcpu.regs.rip))?;
        // A CPU that is starting up runs some of the kernel's text at its physical address.
        let linked = if self.text.contains(&site) { site } else { self.linked(vcpu.translate(site)?) };
        let id = *self.by_address.get(&linked)?;
        let Probe { kind, armed, .. } = self.probes[id as usize];
        let Some(displaced) = armed else {
            // The guest may have a trap of its own here, which running again would only repeat.
            (self.guard.believed(self.physical(linked))? != trap::probe(linked)).then(|| vcpu.jump(site))?;
            return Some(Hit::Stale);
        };

        let (rsp, rbp) = (VirtAddr(vcpu.regs.rsp), VirtAddr(vcpu.regs.rbp));
        let hit = match kind {
            Kind::ReturnStub => {
                return Some(self.swapped.resume(vcpu).map_or(Hit::Lost, |slot| Hit::Exit { probe: id, slot }));
            }
            _ if linked != site => Hit::Stale,
            Kind::Exit => Hit::Exit { probe: id, slot: rsp },
            Kind::Entry | Kind::EntryAfterPrologue => {
                let slot = if kind == Kind::Entry { rsp } else { rbp + 8 };
                self.return_address(vcpu, slot).map_or(Hit::Lost, |return_address| Hit::Entry {
                    probe: id,
                    slot,
                    return_address,
                })
            }
        };
        if carry_out(vcpu, site, displaced).is_none() {
            // The real instruction will fault on that stack too, and the guest must see that for itself.
            self.lift(&vcpu.vm().pause(), id);
            self.lifted.push(id);
            vcpu.jump(site);
            return Some(Hit::Lost);
        }
        Some(hit)
    }

    /// Has the frame at `slot` return through the [`Kind::ReturnStub`], if there is one. Returns `false` if there is
    /// and the frame cannot.
    pub fn swap_return(&mut self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> bool {
        self.swapped.swap(vcpu, slot).is_some()
    }

    /// Where the frame at `slot` returns to; `None` if its stack is not mapped.
    pub fn return_address(&self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> Option<VirtAddr> {
        vcpu.read_word(slot).map(|found| self.swapped.real(slot, VirtAddr(found)))
    }

    /// Drops the return addresses kept for a stack that will never be returned on.
    pub fn forget_stack(&mut self, stack: Range<VirtAddr>) {
        self.swapped.forget(stack);
    }
}

/// Does what the instruction at `site` would have done; `None`, with nothing done, if the stack is not mapped.
fn carry_out(vcpu: &mut Vcpu<'_>, site: VirtAddr, displaced: Displaced) -> Option<()> {
    let (next, rsp) = (site + LEN, VirtAddr(vcpu.regs.rsp));
    let beyond = |distance: i32| VirtAddr(next.0.wrapping_add_signed(distance.into()));
    let (target, rsp) = match displaced {
        Displaced::Nop => return Some(()),
        Displaced::Jump(distance) => (beyond(distance), rsp),
        Displaced::Return => (VirtAddr(vcpu.read_word(rsp)?), rsp + 8),
        Displaced::Call(distance) => {
            let pushed = rsp + 8u64.wrapping_neg();
            vcpu.write(pushed, &next.0.to_le_bytes())?;
            (beyond(distance), pushed)
        }
    };
    vcpu.regs.rsp = rsp.0;
    vcpu.jump(target);
    Some(())
}
