//! The CPU that the guest sees: the host's, as one package with a core per vCPU.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2, kvm_xcrs};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use super::msr::{read_feature_msr, write_msr};
use crate::{Error, MAX_CPUS};

const CORE_ID_BITS: u32 = MAX_CPUS.ilog2();

const LEAF_FEATURES: u32 = 1;
const LEAF_INTEL_CACHES: u32 = 4;
const LEAF_MORE_FEATURES: u32 = 7;
const LEAF_TOPOLOGY: u32 = 0xb;
const LEAF_XSAVE: u32 = 0xd;
const LEAF_AMX_TILES: u32 = 0x1d;
const LEAF_AMX_MULTIPLIER: u32 = 0x1e;
const LEAF_TOPOLOGY_V2: u32 = 0x1f;
const LEAF_KVM_FEATURES: u32 = 0x4000_0001;
const LEAF_EXTENDED_FEATURES: u32 = 0x8000_0001;
const LEAF_POWER_MANAGEMENT: u32 = 0x8000_0007;
const LEAF_AMD_CORE_COUNT: u32 = 0x8000_0008;
const LEAF_AMD_CACHES: u32 = 0x8000_001d;
const LEAF_AMD_APIC_ID: u32 = 0x8000_001e;
const LEAF_AMD_TOPOLOGY: u32 = 0x8000_0026;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const XSAVE: u32 = 1 << 26;
/// The state components of AMX, which are its configuration and its tiles. A CPU refuses to enable only one of them.
const AMX_COMPONENTS: u32 = 1 << 17 | 1 << 18;
/// The instructions of AMX, in `%edx` of the first subleaf of leaf 7 and in `%eax` of the second.
const AMX_INSTRUCTIONS: [u32; 2] = [1 << 22 | 1 << 24 | 1 << 25, 1 << 21];
/// With FRED a CPU delivers events without the IDT and the TSS, which the stepper and the search for stacks go by.
const FRED: u32 = 1 << 17;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
const GIGABYTE_PAGES: u32 = 1 << 26;
/// With this, Linux prefers the TSC to kvmclock, and only kvmclock can be slowed.
const INVARIANT_TSC: u32 = 1 << 8;
/// The guest gets kvmclock and its stable bit, no I/O delays, paravirtual EOI and paravirtual spinlocks. Steal time is
/// left out because KVM counts it in real time, which is not the guest's while its clock is slowed.
const KVM_FEATURES: u32 = 1 << 3 | 1 << 24 | 1 << 1 | 1 << 6 | 1 << 7;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_PERF_CAPABILITIES: u32 = 0x345;
const MSR_MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

/// One level of the topology leaf.
struct TopologyLevel {
    /// 1 is threads, 2 is cores, and 0 ends the list.
    kind: u32,
    /// How many bits of the APIC id this level and those below it take.
    id_bits: u32,
    count: u32,
}

/// Whether the host's CPU is AMD's kind, with SVM.
pub fn host_has_svm() -> bool {
    std::arch::x86_64::__cpuid(LEAF_EXTENDED_FEATURES).ecx & SVM != 0
}

/// Whether the page tables of `vcpu` can map a gigabyte with one entry.
pub fn has_gigabyte_pages(vcpu: &VcpuFd) -> bool {
    let has_them = |leaf: &kvm_cpuid_entry2| leaf.function == LEAF_EXTENDED_FEATURES && leaf.edx & GIGABYTE_PAGES != 0;
    vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).is_ok_and(|leaves| leaves.as_slice().iter().any(has_them))
}

/// The size of an XSAVE area with every state component that the host has enabled.
pub fn host_xsave_size() -> usize {
    std::arch::x86_64::__cpuid_count(LEAF_XSAVE, 0).ebx as usize
}

/// Takes AMX out unless KVM offers all of it. From Linux 5.17 to 6.3 it offers half to a process that has not asked for it.
fn drop_partial_amx(leaves: &mut Vec<kvm_cpuid_entry2>) {
    if state_components(leaves).is_some_and(|components| components as u32 & AMX_COMPONENTS == AMX_COMPONENTS) {
        return;
    }
    leaves.retain_mut(|leaf| {
        match (leaf.function, leaf.index) {
            (LEAF_XSAVE, 0) => leaf.eax &= !AMX_COMPONENTS,
            (LEAF_XSAVE, component) => return 1_u32.unbounded_shl(component) & AMX_COMPONENTS == 0,
            (LEAF_MORE_FEATURES, 0) => leaf.edx &= !AMX_INSTRUCTIONS[0],
            (LEAF_MORE_FEATURES, 1) => leaf.eax &= !AMX_INSTRUCTIONS[1],
            (LEAF_AMX_TILES | LEAF_AMX_MULTIPLIER, _) => return false,
            _ => {}
        }
        true
    });
}

/// The bits that a guest with this CPUID may set in XCR0, if it has XSAVE.
fn state_components(leaves: &[kvm_cpuid_entry2]) -> Option<u64> {
    let find = |function| leaves.iter().find(|leaf| leaf.function == function && leaf.index == 0);
    let xsave = find(LEAF_XSAVE).filter(|_| find(LEAF_FEATURES).is_some_and(|leaf| leaf.ecx & XSAVE != 0))?;
    Some(u64::from(xsave.edx) << 32 | u64::from(xsave.eax))
}

/// Writes an MSR that a guest can do without.
fn offer_msr(vcpu: &VcpuFd, index: u32, value: u64) -> Result<(), Error> {
    if !write_msr(vcpu, index, value)? {
        tracing::debug!("KVM refuses {value:#x} for the MSR {index:#x}");
    }
    Ok(())
}

/// Makes `vcpu` number `index` of `cpus`, and sets the state that firmware would.
pub fn configure(kvm: &Kvm, vcpu: &VcpuFd, index: u16, cpus: u16) -> Result<(), Error> {
    let (id, cpus) = (u32::from(index), u32::from(cpus));
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).map_err(Error::system("read the host's CPUID"))?;
    let is_topology =
        |leaf: &kvm_cpuid_entry2| matches!(leaf.function, LEAF_TOPOLOGY | LEAF_TOPOLOGY_V2 | LEAF_AMD_TOPOLOGY);
    let mut leaves: Vec<_> = supported.as_slice().iter().copied().filter(|leaf| !is_topology(leaf)).collect();
    drop_partial_amx(&mut leaves);
    for leaf in &mut leaves {
        match leaf.function {
            LEAF_FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | cpus << 16 | id << 24;
                leaf.ecx = leaf.ecx & !VMX | HYPERVISOR;
                if kvm.check_extension(Cap::TscDeadlineTimer) {
                    leaf.ecx |= TSC_DEADLINE;
                }
                leaf.edx |= HTT;
            }
            // The third level of cache is shared, and the others are not. A cache of type 0 ends the list.
            LEAF_INTEL_CACHES | LEAF_AMD_CACHES if leaf.eax & 0x1f != 0 => {
                let level = leaf.eax >> 5 & 7;
                let sharers = if level >= 3 { cpus - 1 } else { 0 };
                let cores = if leaf.function == LEAF_INTEL_CACHES { cpus - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
            }
            LEAF_MORE_FEATURES if leaf.index == 1 => leaf.eax &= !FRED,
            LEAF_KVM_FEATURES => leaf.eax &= KVM_FEATURES,
            LEAF_EXTENDED_FEATURES => leaf.ecx &= !SVM,
            LEAF_POWER_MANAGEMENT => leaf.edx &= !INVARIANT_TSC,
            LEAF_AMD_CORE_COUNT => leaf.ecx = CORE_ID_BITS << 12 | (cpus - 1),
            LEAF_AMD_APIC_ID => *leaf = kvm_cpuid_entry2 { eax: id, ebx: id, ecx: 0, ..*leaf },
            _ => {}
        }
    }
    let levels = [
        TopologyLevel { kind: 1, id_bits: 0, count: 1 },
        TopologyLevel { kind: 2, id_bits: CORE_ID_BITS, count: cpus },
        TopologyLevel { kind: 0, id_bits: 0, count: 0 },
    ];
    for (index, level) in (0..).zip(levels) {
        leaves.push(kvm_cpuid_entry2 {
            function: LEAF_TOPOLOGY,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: level.id_bits,
            ebx: level.count,
            ecx: level.kind << 8 | index,
            edx: id,
            ..Default::default()
        });
    }
    let cpuid = CpuId::from_entries(&leaves).map_err(|_| Error::load("the host has too many CPUID leaves"))?;
    vcpu.set_cpuid2(&cpuid).map_err(Error::system("set a vCPU's CPUID"))?;

    if let Some(components) = state_components(&leaves) {
        // The guest will enable every state component itself, but QEMU's emulated SVM hides its XSETBV from KVM.
        // KVM would then report the wrong XSAVE size, and Linux would warn and give up AVX.
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = components;
        vcpu.set_xcrs(&xcrs).map_err(Error::system("enable the state components that the host's CPUID offers"))?;
    }
    offer_msr(vcpu, MSR_MISC_ENABLE, FAST_STRINGS)?;
    offer_msr(vcpu, MSR_MTRR_DEF_TYPE, MTRRS_ON_WRITE_BACK)
}

/// KVM gives an Intel guest the LBR if it has the host's model, leaf 0xA and PDCM, all of which [`configure`] passes
/// on, and if this MSR names the host's LBR format. An AMD guest needs nothing.
pub fn offer_lbr(kvm: &Kvm, vcpu: &VcpuFd) -> Result<(), Error> {
    let capabilities = read_feature_msr(kvm, MSR_PERF_CAPABILITIES);
    capabilities.map_or(Ok(()), |capabilities| offer_msr(vcpu, MSR_PERF_CAPABILITIES, capabilities))
}

#[cfg(test)]
mod tests {
    use super::*;

    const X87_SSE_AND_AVX: u32 = 7;

    /// The leaves of a host that has AMX, where KVM offers these of its state components.
    fn leaves(offered: u32) -> Vec<kvm_cpuid_entry2> {
        let leaf = |function, index, [eax, ecx, edx]: [u32; 3]| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ecx,
            edx,
            ..Default::default()
        };
        vec![
            leaf(LEAF_FEATURES, 0, [0, XSAVE, 0]),
            leaf(LEAF_MORE_FEATURES, 0, [0, 0, AMX_INSTRUCTIONS[0] | 1]),
            leaf(LEAF_XSAVE, 0, [X87_SSE_AND_AVX | offered, 0, 0]),
            leaf(LEAF_XSAVE, 2, [256, 0, 0]),
            leaf(LEAF_XSAVE, 17, [64, 0, 0]),
            leaf(LEAF_AMX_TILES, 0, [1, 0, 0]),
        ]
    }

    #[test]
    fn amx_is_offered_whole_or_not_at_all() {
        let mut whole = leaves(AMX_COMPONENTS);
        drop_partial_amx(&mut whole);
        assert_eq!(whole, leaves(AMX_COMPONENTS));

        for offered in [0, 1 << 17] {
            let mut partial = leaves(offered);
            drop_partial_amx(&mut partial);
            assert_eq!(state_components(&partial), Some(X87_SSE_AND_AVX.into()));
            assert_eq!((partial.len(), partial[1].edx), (4, 1));
        }
    }
}
