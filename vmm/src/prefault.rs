//! Backs the guest's memory before it is timed.
//!
//! The first touch of a page is a VM exit that never reaches the VMM, so no record's cost could include it. It would show as a
//! spike in whichever call made it. Any change of a memory slot makes KVM drop its mappings, so this is done again after each.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use crate::arch::registers::unload_mmu;
use crate::{Error, Paused, Vm};

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

impl Vm {
    /// Has all of the guest's RAM faulted in whenever its slots have changed, and not only the memory for probes. That commits
    /// the host to all of it.
    pub fn prefault_all_ram(&self) {
        self.prefaults_ram.store(true, Ordering::Relaxed);
    }

    /// Gives the memory of the slots its pages, and has KVM map them if it can do so ahead of time, as it can since Linux 6.11.
    pub(crate) fn prefault(&self, paused: &Paused<'_>) -> Result<(), Error> {
        let can_map = self.fd.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0;
        let ranges = self.memory_slots().populate(self.prefaults_ram.load(Ordering::Relaxed))?;
        if can_map {
            // Deleting a slot makes a vCPU's tables obsolete. Before Linux 6.15, KVM would try forever to map into those.
            paused.with_vcpu(0, unload_mmu).map_err(Error::system("reset a vCPU's MMU"))?;
            let map_all = |vcpu: &VcpuFd| ranges.iter().try_for_each(|range| map(vcpu, range));
            paused.with_vcpu(0, map_all).map_err(Error::system("map the guest's memory ahead of time"))?;
        }
        Ok(())
    }
}

fn map(vcpu: &VcpuFd, range: &Range<u64>) -> io::Result<()> {
    let mut rest = kvm_pre_fault_memory { gpa: range.start, size: range.end - range.start, ..Default::default() };
    while rest.size > 0 {
        // SAFETY: the request takes this structure, and KVM only moves its range on.
        if unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut rest) } < 0 {
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN) => {}
                // Shadow page tables go by virtual addresses, so they cannot be filled in ahead.
                Some(libc::EOPNOTSUPP) => break,
                _ => return Err(error),
            }
        }
    }
    Ok(())
}
