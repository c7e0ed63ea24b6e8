//! KVM's MSR ioctls, with the list on the stack: some are made at every probe hit, where nothing may allocate.

use std::io;
use std::os::fd::AsRawFd;

use kvm_bindings::{KVMIO, kvm_msr_entry, kvm_msrs};
use kvm_ioctls::{Kvm, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::{ioctl_iow_nr, ioctl_iowr_nr};

use crate::Error;

ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);

/// Enough for the deepest last-branch record and its controls.
const MOST: usize = 68;

#[repr(C)]
struct List<const N: usize> {
    count: u32,
    padding: u32,
    entries: [kvm_msr_entry; N],
}

impl<const N: usize> List<N> {
    fn new(entries: impl Iterator<Item = (u32, u64)>) -> Self {
        let mut list = Self { count: 0, padding: 0, entries: [kvm_msr_entry::default(); N] };
        for (entry, (index, data)) in list.entries.iter_mut().zip(entries) {
            (entry.index, entry.data) = (index, data);
            list.count += 1;
        }
        list
    }

    /// KVM stops at the first MSR that it refuses, and says how many came before.
    fn submit(&mut self, fd: &impl AsRawFd, request: libc::c_ulong) -> io::Result<usize> {
        // SAFETY: this has the layout of a `kvm_msrs` with room for `count` entries, and KVM touches no more.
        usize::try_from(unsafe { ioctl_with_mut_ref(fd, request, self) }).map_err(|_| io::Error::last_os_error())
    }
}

/// An MSR that the vCPU lacks reads as 0, and so do those after it.
pub fn read_msrs<const N: usize>(vcpu: &VcpuFd, indices: [u32; N]) -> Result<[u64; N], Error> {
    let mut list = List::<N>::new(indices.into_iter().map(|index| (index, 0)));
    list.submit(vcpu, KVM_GET_MSRS()).map_err(Error::system("read a vCPU's MSRs"))?;
    Ok(list.entries.map(|entry| entry.data))
}

/// Reads up to the first MSR that the vCPU lacks, and says how many that was.
pub fn try_msrs(vcpu: &VcpuFd, indices: &[u32], values: &mut [u64]) -> usize {
    let mut list = List::<MOST>::new(indices.iter().map(|&index| (index, 0)));
    let read = list.submit(vcpu, KVM_GET_MSRS()).unwrap_or(0);
    values.iter_mut().zip(&list.entries[..read]).map(|(value, entry)| *value = entry.data).count()
}

/// What KVM can offer a guest in an MSR that describes the CPU.
pub fn read_feature_msr(kvm: &Kvm, index: u32) -> Option<u64> {
    let mut list = List::<1>::new([(index, 0)].into_iter());
    (list.submit(kvm, KVM_GET_MSRS()).ok()? == 1).then_some(list.entries[0].data)
}

/// Returns whether the vCPU took the value.
pub fn write_msr(vcpu: &VcpuFd, index: u32, value: u64) -> Result<bool, Error> {
    let written = List::<1>::new([(index, value)].into_iter()).submit(vcpu, KVM_SET_MSRS());
    Ok(written.map_err(Error::system("write a vCPU's MSR"))? == 1)
}
