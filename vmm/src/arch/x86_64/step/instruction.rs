//! Carries out one instruction that is not going to fault: on the CPU, or here if the CPU would not trap after it.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use super::cpu::{INTERRUPT_FLAG, TRAP_FLAG};
use super::deliver::{self, Event};
use super::{Stepper, fault, kvm, repeat};
use crate::gate::Purpose;
use crate::runner::Outcome;
use crate::{Error, Step};

impl Stepper<'_, '_> {
    pub(super) fn step_instruction(&mut self, instruction: &Instruction) -> Result<(), Error> {
        let guest_trap_flag = self.guest_trap_flag;
        let mut cpu = self.cpu();
        let from_kernel = !cpu.is_user();
        match instruction.mnemonic() {
            // The trap would come only after the interrupt that ends the halt.
            Mnemonic::Hlt => {
                cpu.regs.rip = instruction.next_ip();
                cpu.store()?;
                self.maybe_halted = true;
                kvm::halt(&self.runner.fd)?;
                self.report(Step::Straight)
            }
            // Some hosts lose the trap after these.
            mnemonic @ (Mnemonic::Sti | Mnemonic::Pause) => {
                let enables = mnemonic == Mnemonic::Sti && cpu.regs.rflags & INTERRUPT_FLAG == 0;
                cpu.regs.rflags |= if enables { INTERRUPT_FLAG } else { 0 };
                cpu.regs.rip = instruction.next_ip();
                cpu.store()?;
                self.in_sti_shadow = enables;
                self.report(Step::Straight)?;
                self.forward_debug_trap(0, guest_trap_flag).map(drop)
            }
            // After these the trap depends on the flags that they load.
            Mnemonic::Syscall => {
                deliver::syscall(cpu, instruction.next_ip(), guest_trap_flag)?;
                self.guest_trap_flag = false;
                self.report_branch(instruction.ip(), from_kernel, false)
            }
            Mnemonic::Sysret | Mnemonic::Sysretq => {
                self.guest_trap_flag = deliver::sysret(cpu, instruction.mnemonic() == Mnemonic::Sysretq)?;
                self.report_branch(instruction.ip(), from_kernel, false)
            }
            _ if from_kernel && self.emulate_probe(instruction)? => Ok(()),
            _ => self.execute(instruction),
        }
    }

    /// Lets the monitor carry out an instruction that an inline probe may have displaced. Returns whether it did.
    fn emulate_probe(&mut self, instruction: &Instruction) -> Result<bool, Error> {
        let (monitor, guest_trap_flag) = (self.runner.monitor, self.guest_trap_flag);
        let mut cpu = self.cpu();
        if !monitor.about_to_step(&mut cpu.vcpu)? {
            return Ok(false);
        }
        let jumped = cpu.vcpu.registers.has_jumped();
        cpu.regs = cpu.vcpu.registers.general;
        if !jumped {
            cpu.regs.rip = instruction.next_ip();
        }
        cpu.store()?;
        if jumped {
            self.report_branch(instruction.ip(), true, false)?
        } else {
            self.report(Step::Straight)?
        }
        self.forward_debug_trap(0, guest_trap_flag)?;
        Ok(true)
    }

    /// Lets the CPU run `instruction`.
    fn execute(&mut self, instruction: &Instruction) -> Result<(), Error> {
        let cpu = self.cpu();
        let before = cpu.regs;
        let from_kernel = !cpu.is_user();
        let loaded_flags = cpu.flags_loaded_by(instruction);
        kvm::set_stepping(&self.runner.fd, true)?;
        let outcome = self.runner.enter(Purpose::Step)?;
        if outcome == Outcome::Stopped {
            return Ok(());
        }
        if matches!(outcome, Outcome::Served { .. }) {
            self.finish_instruction()?;
        }

        let cpu = self.cpu();
        let rip = cpu.regs.rip;
        let has_run = rip != before.rip || cpu.regs.rsp != before.rsp;
        // This is the last instruction that ran, which is the next one if the trap was delayed.
        let mut last = *instruction;
        if rip != instruction.next_ip()
            && has_run
            && delays_trap(instruction)
            && let Some(bitness) = cpu.bitness()
            && let Ok(next) = fault::fetch(&cpu, instruction.next_ip(), bitness)
        {
            last = next;
        }
        let is_trap = matches!(outcome, Outcome::DebugTrap { .. });
        let is_indirect = matches!(
            last.flow_control(),
            FlowControl::Return | FlowControl::IndirectBranch | FlowControl::IndirectCall
        );
        let is_at_target = last.op_count() == 1 && last.near_branch_target() == rip;
        let branched = (has_run && (is_indirect || outcome == Outcome::Served { jumped: true }))
            || (is_at_target && (has_run || is_trap));
        if !branched && has_run && rip != last.next_ip() {
            // The CPU took an exception that was not predicted, and ran its handler without the trap flag.
            cpu.clear_trap_flag_in_frame(&before);
            self.maybe_halted = true;
            self.report(Step::Lost)?;
            return self.take_queued_event().map(drop);
        }

        let guest_trapped = self.guest_trap_flag && (has_run || is_trap);
        if has_run {
            if !self.guest_trap_flag && matches!(last.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfd | Mnemonic::Pushfq)
            {
                self.cpu().clear_pushed_trap_flag();
            }
            if let Some(flags) = loaded_flags {
                self.guest_trap_flag = flags & TRAP_FLAG != 0;
            }
        } else if is_trap && !guest_trapped {
            repeat::fast_forward(self.cpu(), instruction)?;
        }
        if branched {
            self.report_branch(last.ip(), from_kernel, false)?
        } else {
            self.report(Step::Straight)?
        }

        let status = if let Outcome::DebugTrap { status } = outcome { status } else { 0 };
        if !self.forward_debug_trap(status, guest_trapped)? && !is_trap {
            self.take_queued_event()?;
        }
        Ok(())
    }

    /// Delivers the debug trap to the guest if it was waiting for one too, and returns whether it was.
    fn forward_debug_trap(&mut self, status: u64, guest_trapped: bool) -> Result<bool, Error> {
        Ok(kvm::note_guest_debug_trap(&self.runner.fd, status, guest_trapped)? && self.deliver(Event::DEBUG)?)
    }
}

/// Whether the next instruction may run too, before the trap: the CPU holds that off after a load of `%ss`, and KVM's
/// fast path for some MSRs drops it.
fn delays_trap(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Wrmsr
        || (instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::SS)
}
