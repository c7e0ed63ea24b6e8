//! Records the branches of a vCPU, by comparing the start of each block with the instruction that ran before it.

use guestgraph_fetch::Machine;

use super::translate::Decoded;
use super::vcpu::Vcpu;
use crate::Registers;
use crate::arch::{Branch, Flow, Interrupted, Target};
use crate::ring::{Header, Kind, Record};

impl Vcpu {
    /// The vCPU is about to run the block at `to`, and `last` is the last instruction that it has begun.
    pub fn begin_block(&mut self, last: &Decoded, to: u64) {
        let next = last.address.wrapping_add(last.bytes().len() as u64);
        let is_in_user_mode = last.address.max(to) < self.plugin.config.kernel_start;
        // An instruction runs again if it repeats, or if it was cut short for I/O.
        if to == next || is_in_user_mode || (to == last.address && last.branch.is_none()) {
            return;
        }
        self.wait_at_gate(to);

        let stack_pointer = self.registers.get(self.cpu.stack_pointer());
        let Some(interrupted) = self.exception_after(last.branch, next, to) else {
            let flow = last.branch.map_or(Flow::Interrupt, |branch| branch.flow);
            return self.push_branch(last.address, to, flow, last.bytes().len(), stack_pointer);
        };
        // QEMU takes an interrupt between two blocks, so the branch at the end of the first may have been taken.
        if let Some(Branch { flow, .. }) = last.branch.filter(|_| ![last.address, next].contains(&interrupted.address))
            && last.address.max(interrupted.address) >= self.plugin.config.kernel_start
        {
            self.push_branch(last.address, interrupted.address, flow, last.bytes().len(), interrupted.stack_pointer);
        }
        self.push_branch(interrupted.address, to, Flow::Interrupt, 0, stack_pointer);
    }

    /// If it is an exception and not `branch` that has led to `to`, says where that came. `next` follows the branch.
    fn exception_after(&self, branch: Option<Branch>, next: u64, to: u64) -> Option<Interrupted> {
        let read_word = |address| self.probed(to, 0).load(address, self.cpu.word_size());
        let is_exception = match branch {
            None => true,
            Some(Branch { flow: Flow::Interrupt, .. }) => false,
            Some(Branch { target: Target::Address(address), .. }) => address != to,
            Some(Branch { target: Target::Register(number), .. }) => {
                self.cpu.without_signature(self.registers.get(number)) != to
            }
            Some(Branch { target: Target::Unknown, flow, .. }) => {
                let stack_pointer = self.registers.get(self.cpu.stack_pointer());
                to >= self.plugin.config.kernel_start
                    && self.cpu.may_be_exception(flow, [next, to], stack_pointer, read_word)
            }
        };
        is_exception.then(|| self.cpu.interrupted(&self.registers, read_word))?
    }

    fn push_branch(&mut self, from: u64, to: u64, flow: Flow, len: usize, stack_pointer: u64) {
        let (time, slot) = (self.now(), self.cpu.slot(stack_pointer));
        let is_exception = matches!(flow, Flow::Interrupt | Flow::InterruptReturn);
        let flags = if is_exception { 0 } else { self.report_task(time, slot) };
        let return_address = if is_exception { 0 } else { self.return_address(slot) };

        self.payload.extend([from, to, flow as u64, len as u64, self.registers.get(self.cpu.result())]);
        if matches!(flow, Flow::Call | Flow::Jump) {
            self.payload.extend(self.cpu.arguments().iter().map(|&number| self.registers.get(number)));
        }
        let header = Header::new(Kind::Branch, flags, 0, 0);
        self.push_with_payload(Record { header, time, slot: stack_pointer, return_address });
    }
}
