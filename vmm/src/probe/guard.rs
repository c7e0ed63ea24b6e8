//! Guarded text: the guest runs a read-only shadow copy, and its own RAM keeps what it believes to be there.

use std::ops::Range;

use crate::arch::layout::PAGE;
use crate::memory::Ram;
use crate::vcpu::pieces;
use crate::{Error, Paused, PhysAddr, VirtAddr, Vm};

/// Whole pages that follow each other in virtual memory and in physical.
#[derive(Clone, Copy)]
struct Run {
    start: VirtAddr,
    physical: PhysAddr,
    len: u64,
}

pub struct Guard {
    believed: Ram,
    /// As large as RAM, but only its guarded pages are ever touched.
    shadow: Ram,
    /// By virtual address.
    runs: Vec<Run>,
}

impl Guard {
    pub fn new(vm: &Vm) -> Result<Self, Error> {
        let shadow = Ram::at(&Vec::from_iter(vm.ram.ranges()))?;
        Ok(Self { believed: vm.ram.clone(), shadow, runs: Vec::new() })
    }

    /// Maps these pages read-only, so that every guest write to them exits to the VMM. If that fails, nothing changes.
    ///
    /// KVM cannot change a slot in place, and a vCPU that ran in the gap would fault: hence `Paused`.
    pub fn add(&mut self, vm: &Vm, paused: &Paused<'_>, pages: &[(VirtAddr, PhysAddr)]) -> Result<(), Error> {
        let is_free = |&(start, physical): &(VirtAddr, PhysAddr)| {
            vm.slots().is_plain(physical) && vm.ram.is_guests(physical) && self.physical(start).is_none()
        };
        if !pages.iter().all(is_free) {
            return Err(Error::TextOutsideRam);
        }
        let before = self.runs.clone();
        for run in pages.chunk_by(|last, next| (last.0 + PAGE, last.1 + PAGE) == *next) {
            self.runs.push(Run { start: run[0].0, physical: run[0].1, len: run.len() as u64 * PAGE });
            self.copy(self.runs[self.runs.len() - 1]);
        }
        self.runs.sort_by_key(|run| run.start);
        self.map(vm, paused).or_else(|error| {
            self.runs = before;
            self.map(vm, paused).and(Err(error))
        })
    }

    /// Gives the guest back the runs that start in `text`.
    pub fn remove(&mut self, vm: &Vm, paused: &Paused<'_>, text: &Range<VirtAddr>) -> Result<(), Error> {
        self.runs.retain(|run| !(text.start.0 & !(PAGE - 1)..text.end.0).contains(&run.start.0));
        self.map(vm, paused)
    }

    /// Lets the guest run and write its own copy, until [`Self::resume`].
    pub fn suspend(&self, vm: &Vm, _: &Paused<'_>) -> Result<(), Error> {
        vm.slots().overlay(&vm.fd, &vm.ram, &self.shadow, Vec::new())
    }

    /// The shadow starts again as a copy.
    pub fn resume(&self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        self.runs.iter().for_each(|&run| self.copy(run));
        self.map(vm, paused)
    }

    fn map(&self, vm: &Vm, _: &Paused<'_>) -> Result<(), Error> {
        let ranges = self.runs.iter().map(|run| run.physical.0..run.physical.0 + run.len);
        vm.slots().overlay(&vm.fd, &vm.ram, &self.shadow, ranges.collect())
    }

    fn copy(&self, run: Run) {
        let mut page = [0; PAGE as usize];
        for address in (0..run.len).step_by(page.len()).map(|offset| run.physical + offset) {
            self.believed.read(address, &mut page);
            self.shadow.write(address, &page);
        }
    }

    pub fn physical(&self, address: VirtAddr) -> Option<PhysAddr> {
        let run = &self.runs[self.runs.partition_point(|run| run.start <= address).checked_sub(1)?];
        Some(address.0 - run.start.0).filter(|&offset| offset < run.len).map(|offset| run.physical + offset)
    }

    /// The address that guarded text is meant to run at.
    pub fn linked(&self, address: PhysAddr) -> Option<VirtAddr> {
        let offset = |run: &Run| Some(address.0.wrapping_sub(run.physical.0)).filter(|&offset| offset < run.len);
        self.runs.iter().find_map(|run| Some(run.start + offset(run)?))
    }

    /// The bytes that the guest put at `address`.
    pub fn believed(&self, address: VirtAddr, into: &mut [u8]) -> Option<()> {
        pieces(address, into.len()).try_for_each(|(at, part)| self.believed.read(self.physical(at)?, &mut into[part]))
    }

    fn write(&self, ram: &Ram, address: VirtAddr, bytes: &[u8]) {
        pieces(address, bytes.len()).try_for_each(|(at, part)| ram.write(self.physical(at)?, &bytes[part]));
    }

    /// Changes what runs, and not what the guest believes. A running vCPU could fetch half of the change.
    pub fn patch(&self, _: &Paused<'_>, address: VirtAddr, bytes: &[u8]) {
        self.write(&self.shadow, address, bytes);
    }

    /// Changes the guest's own copy, which is what runs while the guard is suspended.
    pub fn patch_believed(&self, _: &Paused<'_>, address: VirtAddr, bytes: &[u8]) {
        self.write(&self.believed, address, bytes);
    }

    /// Carries out a write of the guest's. Making that safe for its other CPUs is its own business.
    pub fn land(&self, address: PhysAddr, bytes: &[u8]) {
        self.believed.write(address, bytes);
        self.shadow.write(address, bytes);
    }
}
