//! Everything that is x86-64 or PC.

pub mod acpi;
pub mod boot;
pub mod cpuid;
pub mod layout;
pub mod mptable;
pub mod msr;
pub mod paging;
pub mod pvclock;
pub mod trampoline;
pub mod trap;

use std::time::{Duration, Instant};

pub use self::msr::{read_msrs, write_msr};

/// The MSR that holds the base of `%gs`.
pub const MSR_GS_BASE: u32 = 0xc000_0101;
pub const MSR_TSC: u32 = 0x10;
pub const MSR_TSC_DEADLINE: u32 = 0x6e0;

/// Where the seven interrupt-stack pointers are in a TSS.
pub const TSS_IST_OFFSET: u64 = 36;

/// This machine's time-stamp counter.
pub fn tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Measures the frequency of this machine's time-stamp counter, in about 10 ms.
pub fn tsc_khz() -> u64 {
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
