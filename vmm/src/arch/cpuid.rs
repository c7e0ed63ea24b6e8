//! The CPU that the guest sees: the host's, as one package with a core per vCPU.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2, kvm_xcrs};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use super::msr::{read_feature_msr, write_msr};
use crate::{Error, MAX_CPUS};

const CORE_ID_BITS: u32 = MAX_CPUS.ilog2();

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
/// With this, Linux prefers the TSC to kvmclock, and only kvmclock can be slowed.
const INVARIANT_TSC: u32 = 1 << 8;
/// kvmclock and its stable bit, no I/O delays, paravirtual EOI, and paravirtual spinlocks. Steal time is left out
/// because KVM counts it in real time, which is not the guest's while its clock is slowed.
const KVM_FEATURES: u32 = 1 << 3 | 1 << 24 | 1 << 1 | 1 << 6 | 1 << 7;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_PERF_CAPABILITIES: u32 = 0x345;
const MSR_MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

/// Makes `vcpu` number `index` of `cpus`, and sets what firmware would.
pub fn configure(kvm: &Kvm, vcpu: &VcpuFd, index: u16, cpus: u16) -> Result<(), Error> {
    let (id, cpus) = (u32::from(index), u32::from(cpus));
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).map_err(Error::system("read the host's CPUID"))?;
    let is_topology = |leaf: &kvm_cpuid_entry2| matches!(leaf.function, 0xb | 0x1f | 0x8000_0026);
    let mut leaves: Vec<_> = supported.as_slice().iter().copied().filter(|leaf| !is_topology(leaf)).collect();
    for leaf in &mut leaves {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | cpus << 16 | id << 24;
                leaf.ecx = leaf.ecx & !VMX | HYPERVISOR;
                if kvm.check_extension(Cap::TscDeadlineTimer) {
                    leaf.ecx |= TSC_DEADLINE;
                }
                leaf.edx |= HTT;
            }
            // Caches: the third level is shared, and the others are not.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 >= 3 { cpus - 1 } else { 0 };
                let cores = if leaf.function == 4 { cpus - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
            }
            0x4000_0001 => leaf.eax &= KVM_FEATURES,
            0x8000_0001 => leaf.ecx &= !SVM,
            0x8000_0007 => leaf.edx &= !INVARIANT_TSC,
            0x8000_0008 => leaf.ecx = CORE_ID_BITS << 12 | (cpus - 1),
            0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
            _ => {}
        }
    }
    // Threads, cores, and the end of the list.
    for (index, shift, count, kind) in [(0, 0, 1, 1), (1, CORE_ID_BITS, cpus, 2), (2, 0, 0, 0)] {
        let (eax, ebx, ecx, edx) = (shift, count, kind << 8 | index, id);
        let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
        leaves.push(kvm_cpuid_entry2 { function: 0xb, index, flags, eax, ebx, ecx, edx, ..Default::default() });
    }
    let cpuid = CpuId::from_entries(&leaves).map_err(|_| Error::load("the host has too many CPUID leaves"))?;
    vcpu.set_cpuid2(&cpuid).map_err(Error::system("set a vCPU's CPUID"))?;

    // A CPU that refuses these does without them.
    if let Some(xsave) = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (0xd, 0)) {
        // The guest will enable every state component itself, but QEMU's emulated SVM hides its XSETBV from KVM.
        // KVM would then report the wrong XSAVE size, and Linux would warn and give up AVX.
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = u64::from(xsave.edx) << 32 | u64::from(xsave.eax);
        _ = vcpu.set_xcrs(&xcrs);
    }
    write_msr(vcpu, MSR_MISC_ENABLE, FAST_STRINGS)?;
    write_msr(vcpu, MSR_MTRR_DEF_TYPE, MTRRS_ON_WRITE_BACK)?;
    Ok(())
}

/// KVM gives an Intel guest the LBR if it has the host's model, leaf 0xA and PDCM, all of which [`configure`] passes on,
/// and if this MSR names the host's LBR format. AMD's needs nothing.
pub fn offer_lbr(kvm: &Kvm, vcpu: &VcpuFd) {
    if let Some(capabilities) = read_feature_msr(kvm, MSR_PERF_CAPABILITIES) {
        _ = write_msr(vcpu, MSR_PERF_CAPABILITIES, capabilities);
    }
}
