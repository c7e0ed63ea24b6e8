//! What a monitor can do with a vCPU that has exited.
//!
//! A frame's *slot* is the address at which its return address is stored.

use kvm_ioctls::VcpuFd;

use crate::arch::registers::{self, Registers};
use crate::arch::{ARGUMENT_REGISTERS, EXCEPTION_STACKS};
use crate::{Error, PhysAddr, RegisterWrite, VirtAddr, Vm};

/// A vCPU between an exit and its next entry, on its own thread.
pub struct Vcpu<'a> {
    vm: &'a Vm,
    index: u16,
    pub(crate) fd: &'a mut VcpuFd,
    pub(crate) registers: Registers,
    stepped: bool,
}

impl<'a> Vcpu<'a> {
    pub(crate) fn new(vm: &'a Vm, index: u16, fd: &'a mut VcpuFd, stepped: bool) -> Self {
        let registers = Registers::at_last_exit(fd);
        Self { vm, index, fd, registers, stepped }
    }

    /// The machine that the vCPU belongs to.
    pub fn vm(&self) -> &'a Vm {
        self.vm
    }

    /// The vCPU's number, counted from 0.
    pub fn index(&self) -> u16 {
        self.index
    }

    /// The address that the kernel's per-CPU variables are relative to.
    pub fn per_cpu_base(&self) -> u64 {
        self.registers.per_cpu_base()
    }

    /// The stack pointer.
    pub fn stack_pointer(&self) -> VirtAddr {
        self.registers.stack_pointer()
    }

    /// The address at which the vCPU will continue, if that is not the next instruction.
    pub fn jumped_to(&self) -> Option<VirtAddr> {
        self.registers.has_jumped().then_some(self.instruction_pointer())
    }

    /// Whether this exit is in the middle of a single step, which [`crate::Monitor::stepped`] will report.
    pub fn is_stepped(&self) -> bool {
        self.stepped
    }

    /// The instruction pointer. Depending on the host, it is at the instruction that made the exit or just past it.
    pub fn instruction_pointer(&self) -> VirtAddr {
        self.registers.instruction_pointer()
    }

    /// The first arguments of a C function that is being entered.
    pub fn arguments(&self) -> [u64; ARGUMENT_REGISTERS] {
        self.registers.arguments()
    }

    /// The result of a C function that is returning.
    pub fn result(&self) -> u64 {
        self.registers.result()
    }

    /// Sets the value that the guest sees as a C function's result.
    pub fn set_result(&mut self, value: u64) {
        self.registers.set_result(value);
    }

    /// The slot of a function whose first instruction the vCPU is at.
    pub fn slot_at_entry(&self) -> VirtAddr {
        self.registers.slot_at_entry()
    }

    /// The slot of the function that the vCPU has just returned from.
    pub fn slot_after_return(&self) -> VirtAddr {
        self.registers.slot_after_return()
    }

    /// Carries out the write that [`crate::Monitor::register_write`] reported. If it is invalid, the guest faults.
    pub fn apply_register_write(&mut self, write: RegisterWrite) -> Result<(), Error> {
        registers::apply_write(self.fd, write)
    }

    /// The tops of the CPU's exception stacks, or zeros if they cannot be read.
    pub fn exception_stacks(&self) -> [u64; EXCEPTION_STACKS] {
        self.registers.exception_stacks(|address, into| _ = self.read(address, into))
    }

    /// Translates an address through the vCPU's current page tables.
    pub fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        self.registers.tables.translate(&self.vm.ram, address)
    }

    /// Reads virtual memory, as the guest would find it with no probe in it.
    pub fn read(&self, address: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.vm.ram.read_virtual(address, into, |at| self.translate(at))
    }

    /// Writes virtual memory, whatever the permissions of its pages.
    pub fn write(&self, address: VirtAddr, bytes: &[u8]) -> Option<()> {
        self.vm.ram.write_virtual(address, bytes, |at| self.translate(at))
    }

    /// Reads eight bytes of virtual memory.
    pub fn read_word(&self, address: VirtAddr) -> Option<u64> {
        let mut word = [0; size_of::<u64>()];
        self.read(address, &mut word)?;
        Some(u64::from_ne_bytes(word))
    }

    /// Makes the vCPU continue at `target`, and not after the trap.
    pub(crate) fn jump(&mut self, target: VirtAddr) {
        self.registers.jump(target);
    }

    /// Hands any changed state to KVM, and returns whether the vCPU was made to jump.
    pub(crate) fn commit(self) -> Result<bool, Error> {
        self.registers.store(self.fd)?;
        Ok(self.registers.has_jumped())
    }
}
