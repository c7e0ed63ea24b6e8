//! What any thread can do with a vCPU.

use kvm_ioctls::VcpuFd;

use crate::address::split_by_page;
use crate::arch::registers::{self, Registers};
use crate::arch::{EXCEPTION_STACKS, step};
use crate::{Error, VirtAddr, Vm};

/// What a vCPU was running when it left the guest.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct VcpuState {
    /// The instruction pointer.
    pub instruction_pointer: VirtAddr,
    /// The stack pointer.
    pub stack_pointer: VirtAddr,
    /// Whether the vCPU is in user mode.
    pub user_mode: bool,
    /// The address that the kernel's per-CPU variables are relative to, even in user mode.
    pub per_cpu_base: u64,
}

/// A handle on a vCPU, for any thread. No method waits for the vCPU's own thread to do more than leave the guest.
#[derive(Clone, Copy)]
pub struct VcpuHandle<'a> {
    pub(crate) vm: &'a Vm,
    pub(crate) index: u16,
}

impl VcpuHandle<'_> {
    pub(crate) fn with_fd<T>(self, job: impl FnOnce(&mut VcpuFd) -> T) -> T {
        self.vm.gate.with_vcpu(self.index.into(), job)
    }

    /// Waits for the vCPU's thread to start, and returns the host's id for it. Returns `None` if the machine never ran.
    pub fn thread_id(self) -> Option<i32> {
        self.vm.gate.thread_id(self.index).map(|thread| thread.as_raw_nonzero().get())
    }

    /// Runs `job` while the vCPU is out of the guest. Called on the vCPU's own thread, this stops no other vCPU.
    pub fn while_stopped<T>(self, job: impl FnOnce() -> T) -> T {
        let is_own_thread = self.vm.gate.thread_id(self.index) == Some(rustix::thread::gettid());
        let _paused = (!is_own_thread).then(|| self.vm.pause());
        job()
    }

    /// Makes the vCPU's thread call [`crate::Monitor::woken`] before the guest runs much further.
    pub fn wake(self) {
        self.vm.gate.wake(self.index);
    }

    /// Turns single-stepping on or off. Each step is reported to [`crate::Monitor::stepped`].
    pub fn set_stepping(self, on: bool) -> Result<(), Error> {
        step::prepare_machine(self.vm)?;
        self.vm.gate.set_stepping(self.index, on);
        Ok(())
    }

    /// Returns `None` if the vCPU has not reached 64-bit mode. The vCPU must be out of the guest.
    pub fn state(self) -> Option<VcpuState> {
        self.with_fd(|fd| registers::read_state(fd))
    }

    /// The tops of the CPU's exception stacks as of its last exit, or zeros if they cannot be read.
    pub fn exception_stacks(self) -> [u64; EXCEPTION_STACKS] {
        self.with_fd(Registers::at_last_exit).exception_stacks(|address, into| _ = self.read(address, into))
    }

    /// Reads virtual memory through the page tables of the last exit. Stops at the first page that is not mapped, and
    /// returns how many bytes were read.
    pub fn read(self, address: VirtAddr, into: &mut [u8]) -> usize {
        let tables = self.with_fd(Registers::at_last_exit).tables;
        let ram = &self.vm.ram;
        for (at, part) in split_by_page(address, into.len()) {
            let done = part.start;
            if tables.translate(ram, at).and_then(|physical| ram.read(physical, &mut into[part])).is_none() {
                return done;
            }
        }
        into.len()
    }
}
