//! Carries out one instruction that is not going to fault: on the CPU, or here if the CPU would not trap after it.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use super::cpu::{INTERRUPT_FLAG, TRAP_FLAG};
use super::deliver::{self, Event};
use super::{Step, Stepper, fault, host, repeat};
use crate::Error;
use crate::arch::trap;
use crate::runner::{Entry, Ran};

impl Stepper<'_, '_> {
    pub(super) fn carry_out(&mut self, instruction: &Instruction) -> Result<(), Error> {
        let guest_traps = self.guest_traps;
        let mut cpu = self.cpu();
        let from_kernel = !cpu.is_user();
        match instruction.mnemonic() {
            // The trap would come only after the interrupt that ends the halt.
            Mnemonic::Hlt => {
                cpu.regs.rip = instruction.next_ip();
                cpu.store()?;
                self.asleep = true;
                host::halt(&self.runner.fd)?;
                self.report(Step::Straight)
            }
            // Some hosts lose the trap after these.
            mnemonic @ (Mnemonic::Sti | Mnemonic::Pause) => {
                let enables = mnemonic == Mnemonic::Sti && cpu.regs.rflags & INTERRUPT_FLAG == 0;
                cpu.regs.rflags |= if enables { INTERRUPT_FLAG } else { 0 };
                cpu.regs.rip = instruction.next_ip();
                cpu.store()?;
                self.in_shadow = enables;
                self.report(Step::Straight)?;
                self.pass_on_debug_trap(0, guest_traps).map(drop)
            }
            // After these the trap depends on the flags that they load.
            Mnemonic::Syscall => {
                deliver::syscall(cpu, instruction.next_ip(), guest_traps)?;
                self.guest_traps = false;
                self.report_branch(instruction.ip(), from_kernel, false)
            }
            Mnemonic::Sysret | Mnemonic::Sysretq => {
                self.guest_traps = deliver::sysret(cpu, instruction.mnemonic() == Mnemonic::Sysretq)?;
                self.report_branch(instruction.ip(), from_kernel, false)
            }
            _ if from_kernel && self.pass_probe(instruction)? => Ok(()),
            _ => self.execute(instruction),
        }
    }

    /// Lets the monitor carry out an instruction that an inline probe may stand in for. Returns whether it did.
    fn pass_probe(&mut self, instruction: &Instruction) -> Result<bool, Error> {
        let (monitor, guest_traps) = (self.runner.monitor, self.guest_traps);
        if instruction.len() as u64 != trap::LEN && instruction.mnemonic() != Mnemonic::Ret {
            return Ok(false);
        }
        let mut cpu = self.cpu();
        if !monitor.about_to_step(&mut cpu.vcpu)? {
            return Ok(false);
        }
        let jumped = cpu.vcpu.jumped;
        cpu.regs = cpu.vcpu.regs;
        cpu.regs.rip = if jumped { cpu.regs.rip } else { instruction.next_ip() };
        cpu.store()?;
        if jumped {
            self.report_branch(instruction.ip(), true, false)?
        } else {
            self.report(Step::Straight)?
        }
        self.pass_on_debug_trap(0, guest_traps).map(|_| true)
    }

    /// Lets the CPU run `instruction`.
    fn execute(&mut self, instruction: &Instruction) -> Result<(), Error> {
        let cpu = self.cpu();
        let (before, from_kernel, loaded_flags) = (cpu.regs, !cpu.is_user(), cpu.flags_loaded_by(instruction));
        host::set_stepping(&self.runner.fd, true)?;
        let ran = self.runner.enter(Entry::Step)?;
        if ran == Ran::Stopped {
            return Ok(());
        } else if matches!(ran, Ran::Served { .. }) {
            self.finish_instruction()?;
        }

        let cpu = self.cpu();
        let (rip, has_run) = (cpu.regs.rip, cpu.regs.rip != before.rip || cpu.regs.rsp != before.rsp);
        let mut last = *instruction;
        if rip != instruction.next_ip() && has_run && swallows_trap(instruction) {
            last = cpu.bitness().and_then(|bits| fault::fetch(&cpu, instruction.next_ip(), bits).ok()).unwrap_or(last);
        }
        let is_trap = matches!(ran, Ran::Trapped(_));
        let is_far = matches!(
            last.flow_control(),
            FlowControl::Return | FlowControl::IndirectBranch | FlowControl::IndirectCall
        );
        let is_target = last.op_count() == 1 && last.near_branch_target() == rip;
        let branched =
            (has_run && (is_far || ran == Ran::Served { jumped: true })) || (is_target && (has_run || is_trap));
        if !branched && has_run && rip != last.next_ip() {
            cpu.scrub_frame(&before);
            self.asleep = true;
            self.report(Step::Lost)?;
            return self.take_queued_event().map(drop);
        }

        let guest_trapped = self.guest_traps && (has_run || is_trap);
        if has_run {
            if !self.guest_traps && matches!(last.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfd | Mnemonic::Pushfq) {
                self.cpu().clear_pushed_trap_flag();
            }
            self.guest_traps = loaded_flags.map_or(self.guest_traps, |flags| flags & TRAP_FLAG != 0);
        } else if is_trap && !guest_trapped {
            repeat::hurry(self.cpu(), instruction)?;
        }
        if branched {
            self.report_branch(last.ip(), from_kernel, false)?
        } else {
            self.report(Step::Straight)?
        }

        let status = if let Ran::Trapped(status) = ran { status } else { 0 };
        if !self.pass_on_debug_trap(status, guest_trapped)? && !is_trap {
            self.take_queued_event()?;
        }
        Ok(())
    }

    /// Returns whether the trap was the guest's too.
    fn pass_on_debug_trap(&mut self, status: u64, guest_trapped: bool) -> Result<bool, Error> {
        Ok(host::note_guest_debug_trap(&self.runner.fd, status, guest_trapped)? && self.deliver(Event::DEBUG)?)
    }
}

/// Whether the next instruction may run too, before the trap: the CPU holds that off after a load of `%ss`, and KVM's
/// fast path for some MSRs drops it.
fn swallows_trap(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Wrmsr
        || (instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::SS)
}
