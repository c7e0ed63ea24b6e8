//! Single-stepping that the guest cannot notice.
//!
//! KVM steps with the trap flag. The CPU clears that flag on its way into any handler, where we would lose the guest,
//! and saves it in the handler's frame, from where it would come back as a stray trap. So while a vCPU is stepped the
//! CPU delivers no event. Interrupts are held off and taken from KVM between steps, faults are foreseen, and both are
//! delivered from here, as are system calls.

mod cpu;
mod deliver;
mod fault;
mod host;
mod instruction;
mod repeat;

use iced_x86::{InstructionInfoFactory, Mnemonic};

use self::cpu::{Cpu, INTERRUPT_FLAG, TRAP_FLAG};
use self::deliver::Event;
pub use self::host::{check, prepare};
use crate::runner::{Entry, Ran, Runner};
use crate::{Error, VirtAddr};

/// Interrupts are looked for after this many steps with them enabled. However often they come, work gets done.
const STEPS_BETWEEN_INTERRUPTS: u32 = 1000;
/// At a `pause` after this many, which lets a waiting loop test its condition between two interrupts.
const STEPS_BEFORE_WAITING: u32 = 64;
/// With them disabled a step counts for this much less, since only an NMI can be waiting.
const MASKED_DISCOUNT: u32 = 32;
/// How often a halted vCPU is looked at. KVM would wake it at once, but straight into a handler.
const DOZE: std::time::Duration = std::time::Duration::from_micros(500);

/// What one step of a vCPU came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It took no branch, or none in its kernel.
    Straight,
    /// It took a branch in, into or out of its kernel.
    Branch {
        /// The instruction.
        from: VirtAddr,
        /// Where it is now.
        to: VirtAddr,
        /// Whether an interrupt or a fault came, so that the instruction did not run.
        interrupted: bool,
    },
    /// It ran on for an unknown number of instructions.
    Lost,
}

struct Stepper<'a, 'b> {
    runner: &'a mut Runner<'b>,
    /// The trap flag as the guest believes it to be. KVM hides that along with its own.
    guest_traps: bool,
    /// Whether the vCPU may be halted, or waiting to be started.
    asleep: bool,
    /// Steps since interrupts were looked for, in units of one with them disabled.
    unpolled: u32,
    /// Whether the last instruction was an `sti`, which holds interrupts off for one more.
    in_shadow: bool,
    info: InstructionInfoFactory,
}

/// Steps the vCPU for as long as that is wanted.
pub fn run(runner: &mut Runner<'_>) -> Result<(), Error> {
    host::prepare_thread();
    let info = InstructionInfoFactory::new();
    let mut stepper = Stepper { runner, guest_traps: false, asleep: true, unpolled: 0, in_shadow: false, info };
    stepper.finish_instruction()?;
    stepper.guest_traps = stepper.cpu().regs.rflags & TRAP_FLAG != 0;
    stepper.take_queued_event()?;
    while stepper.runner.vm.gate.is_stepping(stepper.runner.index) {
        if stepper.asleep { stepper.doze()? } else { stepper.step()? }
    }
    stepper.let_go()
}

impl Stepper<'_, '_> {
    fn cpu(&mut self) -> Cpu<'_> {
        Cpu::new(self.runner)
    }

    fn report(&mut self, step: Step) -> Result<(), Error> {
        let monitor = self.runner.monitor;
        monitor.stepped(&self.runner.vcpu(), step)
    }

    fn report_branch(&mut self, from: u64, from_kernel: bool, interrupted: bool) -> Result<(), Error> {
        let cpu = self.cpu();
        let branch = Step::Branch { from: VirtAddr(from), to: VirtAddr(cpu.regs.rip), interrupted };
        let in_kernel = (from_kernel || !cpu.is_user()) && cpu.bitness().is_some();
        self.report(if in_kernel { branch } else { Step::Straight })
    }

    /// Has KVM complete the instruction that made the last exit, which may take more exits.
    fn finish_instruction(&mut self) -> Result<(), Error> {
        while matches!(self.runner.enter(Entry::Finish)?, Ran::Served { .. }) {}
        Ok(())
    }

    /// Gives KVM the state that was kept here.
    fn let_go(&mut self) -> Result<(), Error> {
        host::set_stepping(&self.runner.fd, false)?;
        if std::mem::take(&mut self.in_shadow) {
            host::set_interrupt_shadow(&self.runner.fd, true)?;
        }
        let flag = if self.guest_traps { TRAP_FLAG } else { 0 };
        let mut cpu = self.cpu();
        cpu.regs.rflags = cpu.regs.rflags & !TRAP_FLAG | flag;
        if flag != 0 { cpu.store() } else { Ok(()) }
    }

    /// Leaves to the CPU what cannot be done from here, such as a triple fault, until the next exit.
    fn run_loose(&mut self) -> Result<(), Error> {
        self.let_go()?;
        self.runner.enter(Entry::Step)?;
        self.finish_instruction()?;
        (self.guest_traps, self.asleep) = (self.cpu().regs.rflags & TRAP_FLAG != 0, true);
        self.report(Step::Lost)?;
        self.take_queued_event().map(drop)
    }

    /// Returns whether it could.
    fn deliver(&mut self, event: Event) -> Result<bool, Error> {
        let guest_traps = self.guest_traps;
        let cpu = self.cpu();
        let (from, from_kernel) = (cpu.regs.rip, !cpu.is_user());
        if !deliver::event(cpu, event, guest_traps)? {
            return Ok(false);
        }
        (self.guest_traps, self.in_shadow, self.unpolled) = (false, false, 0);
        self.report_branch(from, from_kernel, event.next_ip.is_none()).map(|()| true)
    }

    /// For an event that the next instruction would raise by itself.
    fn raise(&mut self, event: Event) -> Result<(), Error> {
        if self.deliver(event)? { Ok(()) } else { self.run_loose() }
    }

    /// Delivers the event that KVM is about to, if there is one.
    fn take_queued_event(&mut self) -> Result<bool, Error> {
        let Some((event, queued)) = host::dequeue_event(&self.runner.fd)? else { return Ok(false) };
        if !self.deliver(event)? {
            host::requeue_event(&self.runner.fd, &queued)?;
            self.run_loose()?;
        }
        Ok(true)
    }

    /// Takes an interrupt, if one is waiting and the guest would take it now.
    fn poll(&mut self) -> Result<bool, Error> {
        self.unpolled = 0;
        let cpu = self.cpu();
        let (from, from_kernel, was_running) = (cpu.regs.rip, !cpu.is_user(), cpu.bitness().is_some());
        host::let_interrupts_in(self.runner)?;
        // A host that interprets the guest has no queue, and has delivered it already.
        if self.cpu().regs.rip != from {
            self.asleep = true;
            return if was_running { self.report_branch(from, from_kernel, true).map(|()| true) } else { Ok(true) };
        }
        self.take_queued_event()
    }

    fn doze(&mut self) -> Result<(), Error> {
        if !host::is_runnable(&self.runner.fd)? {
            // One entry notices a timer, the next wakes the vCPU, and a third takes the interrupt.
            let woken = self.poll()? || self.poll()? || host::is_runnable(&self.runner.fd)?;
            if !woken {
                std::thread::sleep(DOZE);
                return Ok(());
            }
            (self.unpolled, self.in_shadow) = (u32::MAX, false);
        }
        self.asleep = false;
        Ok(())
    }

    fn step(&mut self) -> Result<(), Error> {
        let cpu = Cpu::new(self.runner);
        let Some(bitness) = cpu.bitness() else { return self.step_blind() };
        let (enabled, fetched) = (cpu.regs.rflags & INTERRUPT_FLAG != 0, fault::fetch(&cpu, cpu.regs.rip, bitness));
        let foreseen = fetched.and_then(|it| fault::foresee(&cpu, &it, &mut self.info).map(|()| it));

        self.unpolled = self.unpolled.saturating_add(if enabled { MASKED_DISCOUNT } else { 1 });
        let is_waiting = fetched.is_ok_and(|instruction| instruction.mnemonic() == Mnemonic::Pause);
        let steps = if is_waiting { STEPS_BEFORE_WAITING } else { STEPS_BETWEEN_INTERRUPTS };
        let is_due = self.unpolled >= steps * MASKED_DISCOUNT;
        if !std::mem::take(&mut self.in_shadow) && is_due && self.poll()? {
            return Ok(());
        }
        match foreseen {
            Ok(instruction) => self.carry_out(&instruction),
            Err(event) => self.raise(event),
        }
    }

    /// For the few instructions with which a CPU starts.
    fn step_blind(&mut self) -> Result<(), Error> {
        host::set_stepping(&self.runner.fd, true)?;
        self.runner.enter(Entry::Step)?;
        self.asleep = true;
        self.finish_instruction()
    }
}
