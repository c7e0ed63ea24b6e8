//! Detours, which give sites to code that has no room for them.
//!
//! The copies are in an area of their own, which is guarded like any other text, so a probe in one is like any other probe. A
//! detour is *installed* when its springboards are in the shadow text. That happens as the first of its probes is armed. It then
//! stays, unless the guest reads or writes those bytes in order to patch them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::guard::Guard;
use super::{Kind, ProbeId};
use crate::arch::detour::{self, Copied};
use crate::arch::interrupted::{self, Holder};
use crate::arch::layout::{Area, DETOURS, LARGE_PAGE};
use crate::arch::trap::SITE_LEN;
use crate::{AddressSpace, Error, Paused, VirtAddr, Vm, area};

/// The area has this much room besides that for the first text, which is the kernel's.
const ROOM_FOR_MORE: u64 = 12 << 20;

/// The instructions that one function runs out of line.
#[derive(Clone, Debug)]
pub struct Detour {
    /// The instructions, in address order.
    pub moved: Vec<MovedInstruction>,
    /// The jumps that lead to them.
    pub springboards: Vec<Springboard>,
    /// Whether an entry site comes before the first instruction.
    pub has_entry: bool,
    /// Whether the site of a hook follows that.
    pub has_hook: bool,
}

/// An instruction of a [`Detour`].
#[derive(Clone, Copy, Debug)]
pub struct MovedInstruction {
    /// Its address in the function.
    pub address: VirtAddr,
    /// Its length in bytes.
    pub len: u8,
    /// The number that the disassembler gives its form. A detour is not installed over any other instruction.
    pub opcode: u16,
    /// Whether its copy is an exit site. It is then a return, or whatever an exit site may hold.
    pub is_exit: bool,
}

impl MovedInstruction {
    pub(crate) fn end(self) -> VirtAddr {
        self.address + u64::from(self.len)
    }
}

/// A jump that takes the place of the moved instruction at `address`.
#[derive(Clone, Copy, Debug)]
pub struct Springboard {
    /// The instruction's address.
    pub address: VirtAddr,
    /// If there is room only for a short jump, the unused bytes nearby from which a long one goes on.
    pub island: Option<VirtAddr>,
}

/// The instruction of the guest's own that some code of a detour stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Its address.
    pub address: VirtAddr,
    /// Its length, if it is a call. Its copy only jumps.
    pub call_len: Option<u8>,
}

pub type DetourId = u32;

struct Placement {
    plan: Detour,
    /// The address of the copy.
    start: VirtAddr,
    probes: Vec<ProbeId>,
    is_installed: bool,
}

impl Placement {
    /// The bytes of the function that are moved, or that an island is in.
    fn extents(&self) -> impl Iterator<Item = Range<VirtAddr>> + Clone {
        let islands = self.plan.springboards.iter().filter_map(|springboard| springboard.island);
        // A springboard can run on into padding.
        let springboards = self.plan.springboards.iter().filter(|jump| jump.island.is_none()).map(|jump| jump.address);
        let jumps = islands.chain(springboards).map(|start| start..start + SITE_LEN);
        self.plan.moved.iter().map(|moved| moved.address..moved.end()).chain(jumps)
    }
}

#[derive(Default)]
pub struct Detours {
    /// The part of the area that is still unused, once it has been mapped. Copies are never freed, because a preempted task
    /// may be in any of them.
    free: Option<Range<VirtAddr>>,
    /// In the order of their copies.
    all: Vec<Placement>,
    /// Those whose text is still there, by their lowest address in it.
    by_address: BTreeMap<VirtAddr, DetourId>,
    /// Where interrupted code will go on, as of the pause with this number.
    interrupted: Option<(u64, Vec<(VirtAddr, Holder)>)>,
}

impl Detours {
    pub fn add(
        &mut self,
        vm: &Vm,
        paused: &Paused<'_>,
        guard: &mut Guard,
        space: &AddressSpace,
        plans: Vec<Detour>,
    ) -> Result<(), Error> {
        let needed: u64 = plans.iter().map(detour::max_len).sum();
        let free = match &mut self.free {
            Some(free) => free,
            unmapped => unmapped.insert(map_area(vm, paused, guard, space, needed + ROOM_FOR_MORE)?),
        };
        if needed > free.end.0 - free.start.0 {
            return Err(Error::NoDetours("their area is full"));
        }
        self.all.reserve(plans.len());
        for plan in plans {
            let start = free.start;
            free.start = start + detour::max_len(&plan);
            let placement = Placement { plan, start, probes: Vec::new(), is_installed: false };
            self.by_address
                .extend(placement.extents().map(|extent| extent.start).min().zip(Some(self.all.len() as DetourId)));
            self.all.push(placement);
        }
        Ok(())
    }

    /// Forgets the detours of text that is no longer guarded.
    pub fn remove(&mut self, text: &Range<VirtAddr>) {
        for (_, id) in self.by_address.extract_if(text.clone(), |_, _| true) {
            let placement = &mut self.all[id as usize];
            placement.is_installed = false;
            placement.probes.clear();
        }
    }

    /// The detours whose text is still there.
    pub fn ids(&self) -> Vec<DetourId> {
        self.by_address.values().copied().collect()
    }

    /// The detours that have moved or covered any of `bytes`.
    pub fn overlapping(&self, bytes: Range<VirtAddr>) -> impl Iterator<Item = DetourId> {
        // No two functions overlap, and the bytes are too few to reach past the start of more than one.
        let nearest = self.by_address.range(..bytes.end).rev().take(2).map(|(_, &id)| id);
        nearest.filter(move |&id| {
            self.all[id as usize].extents().any(|own| own.start < bytes.end && bytes.start < own.end)
        })
    }

    fn at(&self, address: VirtAddr) -> Option<(DetourId, &Placement)> {
        self.overlapping(address..address + 1).next().map(|id| (id, &self.all[id as usize]))
    }

    /// If a detour has a site of this kind for the instruction at `address`, returns it.
    pub fn site(&self, address: VirtAddr, kind: Kind) -> Option<(DetourId, VirtAddr)> {
        let (id, Placement { plan, start, .. }) = self.at(address)?;
        let is_first = plan.moved.first()?.address == address;
        let site = match kind {
            Kind::Entry if plan.has_entry && is_first => *start,
            Kind::Hook { .. } if plan.has_hook && is_first => *start + SITE_LEN,
            Kind::Exit => {
                let placed = detour::place(plan, *start).find(|placed| placed.original.address == address)?;
                placed.original.is_exit.then_some(placed.address)?
            }
            _ => return None,
        };
        Some((id, site))
    }

    pub fn add_probe(&mut self, id: DetourId, probe: ProbeId) {
        self.all[id as usize].probes.push(probe);
    }

    pub fn probes(&self, id: DetourId) -> &[ProbeId] {
        &self.all[id as usize].probes
    }

    /// The jumps that the detour has in the text now.
    pub fn springboards(&self, id: DetourId) -> Vec<(VirtAddr, Vec<u8>)> {
        let Placement { plan, start, is_installed, .. } = &self.all[id as usize];
        is_installed.then(|| detour::springboards(plan, *start)).flatten().unwrap_or_default()
    }

    pub fn is_installed(&self, id: DetourId) -> bool {
        self.all[id as usize].is_installed
    }

    /// Returns `None`, and changes nothing, if the guest has other instructions there than were planned for.
    pub fn install(&mut self, vm: &Vm, paused: &Paused<'_>, guard: &Guard, id: DetourId) -> Option<()> {
        let Placement { plan, start, is_installed, .. } = &mut self.all[id as usize];
        let copy = detour::assemble(plan, *start, vm.cpus, |address, into| guard.read_original(address, into))?;
        let jumps = detour::springboards(plan, *start)?;
        guard.patch_original(paused, *start, &copy);
        guard.patch_shadow(paused, *start, &copy);
        jumps.iter().for_each(|(address, jump)| guard.patch_shadow(paused, *address, jump));
        *is_installed = true;

        self.interrupted.take_if(|(number, _)| *number != paused.number());
        let (_, interrupted) = self.interrupted.get_or_insert_with(|| (paused.number(), interrupted::find(vm, paused)));
        let first =
            interrupted.partition_point(|&(address, _)| Some(address) < plan.moved.first().map(|moved| moved.address));
        let is_inside =
            |&&(address, _): &&(VirtAddr, Holder)| plan.moved.last().is_some_and(|last| address <= last.address);
        for &(address, holder) in interrupted[first..].iter().take_while(is_inside) {
            let has_springboard = plan.springboards.iter().any(|springboard| springboard.address == address);
            if let Some(copy) = detour::landing(plan, *start, address).filter(|_| !has_springboard) {
                holder.redirect(vm, paused, copy);
            }
        }
        Some(())
    }

    /// Takes the springboards out. Code that is in the copy runs on, and comes back to instructions that are as they were.
    pub fn uninstall(&mut self, paused: &Paused<'_>, guard: &Guard, id: DetourId) {
        for (address, mut bytes) in self.springboards(id) {
            if guard.read_original(address, &mut bytes).is_some() {
                guard.patch_shadow(paused, address, &bytes);
            }
        }
        self.all[id as usize].is_installed = false;
    }

    /// Where a vCPU that is about to run the instruction at `address` really goes, if an installed detour has moved that.
    pub fn landing(&self, address: VirtAddr) -> Option<VirtAddr> {
        let (_, placement) = self.at(address).filter(|(_, placement)| placement.is_installed)?;
        let own = placement.plan.springboards.iter().find(|jump| jump.island == Some(address)).map(|jump| jump.address);
        detour::landing(&placement.plan, placement.start, own.unwrap_or(address))
    }

    /// The instruction that the code at `address` stands for, if that is in a copy or is an island. A jump back to the function
    /// stands for the instruction that it leads to.
    pub fn origin(&self, address: VirtAddr) -> Option<Origin> {
        let plain = |address| Some(Origin { address, call_len: None });
        if !(self.all.first()?.start..self.free.as_ref()?.start).contains(&address) {
            let (_, placement) = self.at(address).filter(|(_, placement)| placement.is_installed)?;
            return plain(placement.plan.springboards.iter().find(|jump| jump.island == Some(address))?.address);
        }
        let Placement { plan, start, .. } =
            &self.all[self.all.partition_point(|placement| placement.start <= address) - 1];
        match detour::place(plan, *start).take_while(|placed| placed.address <= address).last() {
            None => plain(plan.moved.first()?.address),
            Some(placed) if placed.jump_back == Some(address) => plain(placed.original.end()),
            Some(placed) => {
                let call_len = (Copied::of(placed.original) == Copied::Call).then_some(placed.original.len);
                Some(Origin { address: placed.original.address, call_len })
            }
        }
    }
}

/// Maps and guards an area of up to `len` bytes for the copies, and returns its addresses.
fn map_area(
    vm: &Vm,
    paused: &Paused<'_>,
    guard: &mut Guard,
    space: &AddressSpace,
    len: u64,
) -> Result<Range<VirtAddr>, Error> {
    let len = len.next_multiple_of(LARGE_PAGE).min(DETOURS.len);
    let wanted = Area { start: DETOURS.start + DETOURS.len - len, len, ..DETOURS };
    let no_room = Error::NoDetours("the top of the guest's address space has no room for them");
    let (area, mappings) = area::plan_code(&vm.ram, space.tables, wanted).ok_or(no_room)?;
    guard.add_area(vm, paused, area)?;
    mappings.iter().for_each(|mapping| mapping.write(&vm.ram));
    Ok(VirtAddr(area.start)..VirtAddr(area.start + len))
}
