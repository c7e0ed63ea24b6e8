//! What a PC needs from KVM besides memory: its interrupt controllers, its timer and its CPUs.

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::{Cap, VcpuFd, VmFd};

pub use super::cpuid::{configure as configure_vcpu, offer_lbr as enable_branch_records};
pub use super::ports::attach_devices;
use super::{layout, msr};
use crate::Error;

/// The most virtio devices that a machine can have.
pub const MAX_VIRTIO_DEVICES: usize = layout::PCI_DEVICES;

/// The capabilities that the host's KVM must have.
pub const REQUIRED_CAPABILITIES: &[Cap] =
    &[Cap::Irqchip, Cap::Irqfd, Cap::Pit2, Cap::ReadonlyMem, Cap::SyncRegs, Cap::ImmediateExit];

/// Creates the devices that KVM emulates itself. This must come before the first vCPU.
pub fn create_kvm_devices(vm: &VmFd) -> Result<(), Error> {
    vm.set_tss_address(layout::KVM_TSS).map_err(Error::system("place KVM's TSS"))?;
    vm.create_irq_chip().map_err(Error::system("create the interrupt controllers"))?;
    let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
    vm.create_pit2(pit).map_err(Error::system("create the timer"))
}

/// Starts or stops watching the base of `%gs`, which Linux sets as each CPU starts.
pub fn watch_kernel_start(vm: &VmFd, on: bool) -> Result<(), Error> {
    msr::watch_writes(vm, if on { &[msr::MSR_GS_BASE] } else { &[] })
}

/// Tells the guest, through kvmclock, that the vCPU was stopped. A guest without kvmclock is not told.
pub fn notify_of_pause(vcpu: &VcpuFd) -> Result<(), Error> {
    match vcpu.kvmclock_ctrl() {
        Err(error) if error.errno() != libc::EINVAL => Err(Error::system("tell the guest that it was stopped")(error)),
        _ => Ok(()),
    }
}
