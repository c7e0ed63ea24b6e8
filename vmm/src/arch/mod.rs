//! Everything that is x86-64 or PC.

pub mod acpi;
pub mod boot;
pub mod cpuid;
pub mod layout;
pub mod mptable;
pub mod paging;
pub mod pvclock;
pub mod trap;

use std::time::{Duration, Instant};

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

use crate::Error;

/// The MSR that holds the base of `%gs`.
pub const MSR_GS_BASE: u32 = 0xc000_0101;
pub const MSR_TSC: u32 = 0x10;
pub const MSR_TSC_DEADLINE: u32 = 0x6e0;

/// Where the seven interrupt-stack pointers are in a TSS.
pub const TSS_IST_OFFSET: u64 = 36;

fn msrs(entries: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entries: Vec<_> = entries.map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() }).collect();
    Msrs::from_entries(&entries).expect("a few MSRs fit")
}

/// An MSR that the vCPU lacks reads as 0, and so do those after it.
pub fn read_msrs<const N: usize>(vcpu: &VcpuFd, indices: [u32; N]) -> Result<[u64; N], Error> {
    let mut msrs = msrs(indices.into_iter().map(|index| (index, 0)));
    vcpu.get_msrs(&mut msrs).map_err(Error::system("read a vCPU's MSRs"))?;
    Ok(std::array::from_fn(|index| msrs.as_slice()[index].data))
}

/// Returns whether the vCPU took the value.
pub fn write_msr(vcpu: &VcpuFd, index: u32, value: u64) -> Result<bool, Error> {
    let written = vcpu.set_msrs(&msrs([(index, value)].into_iter())).map_err(Error::system("write a vCPU's MSR"))?;
    Ok(written == 1)
}

/// Measures the frequency of this machine's time-stamp counter, in about 10 ms.
pub fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    let tsc = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several tries, the one that was not preempted between its two clocks.
    let sample = || {
        let tries = (0..8).map(|_| (tsc(), Instant::now(), tsc()));
        tries.min_by_key(|&(before, _, after)| after.wrapping_sub(before)).expect("there are tries")
    };
    let (first_tsc, first, _) = sample();
    std::thread::sleep(Duration::from_millis(10));
    let (last_tsc, last, _) = sample();
    (u128::from(last_tsc.wrapping_sub(first_tsc)) * 1_000_000 / (last - first).as_nanos()) as u64
}
