//! A vCPU's thread, which enters the guest and serves its exits.

use kvm_ioctls::VcpuFd;

use crate::arch::{exit, registers, step};
use crate::devices::bus::Effect;
use crate::gate::{Admission, Purpose};
use crate::{Error, Monitor, PhysAddr, RegisterWrite, Stop, Trap, Vcpu, Vm};

/// An exit that has been copied out of the page that KVM shares.
pub enum Exit {
    /// Nothing is left to do.
    Served,
    /// A device has been written to.
    Device(Effect),
    Stop(Stop),
    Trap(Trap),
    MemoryWrite {
        address: PhysAddr,
        bytes: [u8; 8],
        len: usize,
    },
    RegisterWrite(RegisterWrite),
    Debug {
        status: u64,
    },
    /// KVM cannot go on. The text describes the exit.
    Unexpected(String),
}

/// The result of one attempt to enter the guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// The machine has stopped.
    Stopped,
    /// Nothing ran, because the vCPU is to be stepped.
    MustStep,
    /// The thread was kicked, or the vCPU is a secondary one that has just been started.
    Interrupted,
    /// The guest took a debug trap. The meaning of `status` depends on the architecture.
    DebugTrap { status: u64 },
    /// An exit has been served. `jumped` says whether the monitor sent the guest elsewhere.
    Served { jumped: bool },
}

pub struct Runner<'a> {
    pub vm: &'a Vm,
    pub index: u16,
    pub fd: VcpuFd,
    pub monitor: &'a dyn Monitor,
}

impl Runner<'_> {
    /// Runs the vCPU until the machine stops.
    pub fn run(mut self) -> Result<(), Error> {
        registers::share_with_kvm(&mut self.fd);
        self.vm.gate.register_thread(self.index);
        loop {
            match self.enter(Purpose::Run)? {
                Outcome::Stopped => return Ok(()),
                Outcome::MustStep => step::run(&mut self)?,
                _ => {}
            }
        }
    }

    /// The vCPU between two single steps.
    pub fn stepped_vcpu(&mut self) -> Vcpu<'_> {
        Vcpu::new(self.vm, self.index, &mut self.fd, true)
    }

    /// Enters the guest once, and serves the exit that follows.
    pub fn enter(&mut self, purpose: Purpose) -> Result<Outcome, Error> {
        let Self { vm, index, monitor, .. } = *self;
        loop {
            match vm.gate.enter(index, purpose) {
                Admission::Granted => break,
                Admission::Stopped => return Ok(Outcome::Stopped),
                Admission::MustStep => return Ok(Outcome::MustStep),
                Admission::Woken => monitor.woken(vm, index)?,
            }
        }
        let result = self.fd.run();
        vm.gate.leave(index);
        let exit = match result {
            Ok(exit) => exit::decode(vm, exit),
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => return Ok(Outcome::Interrupted),
            Err(error) => return Err(Error::system("run a vCPU")(error)),
        };
        let mut vcpu = Vcpu::new(vm, index, &mut self.fd, purpose == Purpose::Step);
        match exit {
            Exit::Served | Exit::Device(Effect::None) => {}
            Exit::Device(Effect::Console(byte)) => monitor.console(byte),
            Exit::Device(Effect::ConsoleSignal) => monitor.console_signal(&vcpu)?,
            Exit::Stop(why) | Exit::Device(Effect::Stop(why)) => _ = vm.gate.stop(why),
            Exit::Trap(trap) => monitor.trap(&mut vcpu, trap)?,
            Exit::MemoryWrite { address, bytes, len } => monitor.memory_write(&vcpu, address, &bytes[..len])?,
            Exit::RegisterWrite(write) => monitor.register_write(&mut vcpu, write)?,
            Exit::Debug { status } => return Ok(Outcome::DebugTrap { status }),
            Exit::Unexpected(exit) => {
                return Err(Error::Stuck { cpu: index, address: vcpu.instruction_pointer().0, exit });
            }
        }
        Ok(Outcome::Served { jumped: vcpu.commit()? })
    }
}
