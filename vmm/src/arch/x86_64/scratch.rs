//! A machine with one vCPU and no devices, in which small programs are timed.

use kvm_ioctls::{VcpuExit, VcpuFd};

use super::{boot, cpuid, layout};
use crate::memory::Ram;
use crate::slots::MemorySlots;
use crate::{Error, Host, PhysAddr};

pub struct ScratchMachine {
    pub vcpu: VcpuFd,
    pub ram: Ram,
    _slots: MemorySlots,
}

impl ScratchMachine {
    /// The address that the program is loaded and started at.
    pub const ENTRY: u64 = layout::CMDLINE;
    /// The port that the program writes to in order to exit.
    pub const PORT: u8 = 0xe0;

    pub fn new(host: &Host, program: &[u8]) -> Result<Self, Error> {
        let vm = host.kvm.create_vm().map_err(Error::system("create a VM"))?;
        let ram = Ram::new(layout::HIGH_MEMORY)?;
        let slots = MemorySlots::new(&vm, &ram, host.kvm.get_nr_memslots())?;
        let vcpu = vm.create_vcpu(0).map_err(Error::system("create a vCPU"))?;
        cpuid::configure(&host.kvm, &vcpu, 0, 1)?;
        ram.write(PhysAddr(Self::ENTRY), program);
        boot::enter_long_mode(&ram, &vcpu, PhysAddr(Self::ENTRY))?;
        Ok(Self { vcpu, ram, _slots: slots })
    }

    /// Runs the program until its next port write.
    pub fn run_to_exit(&mut self) -> Result<(), Error> {
        loop {
            match self.vcpu.run() {
                Ok(VcpuExit::IoOut(..)) => return Ok(()),
                Ok(other) => return Err(Error::Stuck { cpu: 0, address: Self::ENTRY, exit: format!("{other:?}") }),
                Err(error) if error.errno() == libc::EINTR => {}
                Err(error) => return Err(Error::system("run a test guest")(error)),
            }
        }
    }
}
