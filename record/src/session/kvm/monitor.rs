//! Sorts the exits of our own VMM between the console, the guest's command and the tracer.

use std::time::{Duration, Instant};

use guestgraph_rootfs::command::{Mailbox, REQUEST_PORT, Request};
use guestgraph_vmm::{Error, Monitor, PhysAddr, RegisterWrite, Step, Trap, Vcpu, VirtAddr, Vm};

use super::backend::Kvm;
use crate::session::backend::Caller;
use crate::session::monitor::Session;
use crate::sync::lock;

impl Caller for Vcpu<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        Vcpu::read(self, VirtAddr(address), into)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        Vcpu::write(self, VirtAddr(address), bytes)
    }
}

impl<'a> Monitor for Session<'a, Kvm<'a>> {
    fn console(&self, byte: u8) {
        self.console_byte(byte);
    }

    fn console_signal(&self, vcpu: &Vcpu<'_>) -> Result<(), Error> {
        let word = |index: u64| vcpu.read_word(VirtAddr(Mailbox::ADDRESS + index * size_of::<u64>() as u64));
        if let [Some(Mailbox::PENDING), Some(operation), Some(address), Some(number)] = [0, 1, 2, 3].map(word)
            && let Some(answer) = self.serve_request(vcpu, Request::decode(operation, address, number))?
        {
            vcpu.write(VirtAddr(Mailbox::ANSWER_ADDRESS), &answer.to_ne_bytes());
            vcpu.write(VirtAddr(Mailbox::ADDRESS), &0_u64.to_ne_bytes());
        }
        Ok(())
    }

    fn trap(&self, vcpu: &mut Vcpu<'_>, trap: Trap) -> Result<(), Error> {
        if trap.number() == REQUEST_PORT
            && let [operation, address, number, ..] = vcpu.arguments()
            && let Some(answer) = self.serve_request(vcpu, Request::decode(operation, address, number))?
        {
            vcpu.set_result(answer);
            return Ok(());
        }
        // The wait for the lock is part of the tracer's cost.
        let began = Instant::now();
        lock(&self.lifecycle).trap(vcpu, trap, began)
    }

    fn memory_write(&self, vcpu: &Vcpu<'_>, address: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
        lock(&self.lifecycle).kvm_tracer().map_or(Ok(()), |mut tracer| tracer.memory_write(vcpu, address, bytes))
    }

    fn stepped(&self, vcpu: &Vcpu<'_>, step: Step) -> Result<(), Error> {
        let began = Instant::now();
        lock(&self.lifecycle).kvm_tracer().map_or(Ok(()), |mut tracer| tracer.stepped(vcpu, step, began))
    }

    fn about_to_step(&self, vcpu: &mut Vcpu<'_>) -> Result<bool, Error> {
        lock(&self.lifecycle).kvm_tracer().map_or(Ok(false), |mut tracer| tracer.about_to_step(vcpu))
    }

    fn woken(&self, _: &Vm, cpu: u16) -> Result<(), Error> {
        lock(&self.lifecycle).tracer().map_or(Ok(()), |tracer| tracer.woken(cpu))
    }

    fn register_write(&self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        lock(&self.lifecycle).register_write(vcpu, write)
    }

    fn tick(&self, _: &Vm) -> Result<Duration, Error> {
        Session::tick(self)
    }
}
