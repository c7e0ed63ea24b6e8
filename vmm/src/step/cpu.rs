//! A stepped vCPU's registers, between two steps.

use std::sync::LazyLock;

use iced_x86::{Instruction, Mnemonic, Register};
use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs};

use crate::runner::Runner;
use crate::{Error, Vcpu, VirtAddr};

pub const TRAP_FLAG: u64 = 1 << 8;
pub const INTERRUPT_FLAG: u64 = 1 << 9;
const EFER_LMA: u64 = 1 << 10;

/// How far above the stack pointer a handler's frame is looked for.
const STACK_SEARCHED: u64 = 16 << 10;

/// KVM on AMD reports the task register as busy, though the CPU does not keep it so. With that written back, QEMU's
/// emulated CPU refuses user mode its ports. Intel's CPUs insist on the bit.
fn added_busy_bit() -> u8 {
    const BUSY: u8 = 2;
    static IS_SVM: LazyLock<bool> = LazyLock::new(|| std::arch::x86_64::__cpuid(0x8000_0001).ecx & 1 << 2 != 0);
    if *IS_SVM { BUSY } else { 0 }
}

pub struct Cpu<'a> {
    pub vcpu: Vcpu<'a>,
    pub regs: kvm_regs,
    pub sregs: kvm_sregs,
}

impl<'a> Cpu<'a> {
    pub fn new(runner: &'a mut Runner<'_>) -> Self {
        let sregs = runner.fd.sync_regs_mut().sregs;
        let vcpu = runner.vcpu();
        Self { regs: vcpu.regs, sregs, vcpu }
    }

    pub fn is_user(&self) -> bool {
        self.sregs.cs.selector & 3 == 3
    }

    /// `None` while a CPU is on its way to 64-bit code.
    pub fn bitness(&self) -> Option<u32> {
        let cs = &self.sregs.cs;
        (self.sregs.efer & EFER_LMA != 0 && (cs.l != 0 || self.is_user())).then_some(if cs.l != 0 {
            64
        } else {
            16 << cs.db
        })
    }

    /// Gives KVM the registers now, since it must have them before it is told to step, and keeps our copy in step.
    pub fn store(self) -> Result<(), Error> {
        let (fd, failed) = (self.vcpu.fd, Error::system("set a stepped vCPU's registers"));
        if fd.sync_regs_mut().sregs != self.sregs {
            // The bitmap would queue an interrupt.
            let tr = kvm_segment { type_: self.sregs.tr.type_ & !added_busy_bit(), ..self.sregs.tr };
            fd.set_sregs(&kvm_sregs { interrupt_bitmap: [0; 4], tr, ..self.sregs }).map_err(&failed)?;
        }
        let copy = fd.sync_regs_mut();
        (copy.regs, copy.sregs) = (self.regs, self.sregs);
        fd.set_regs(&self.regs).map_err(failed)
    }

    /// The value of a general register of any width, or the base of a segment.
    pub fn value(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.sregs.fs.base),
            Register::GS => Some(self.sregs.gs.base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr() => {
                let is_high = matches!(register, Register::AH | Register::CH | Register::DH | Register::BH);
                let whole = self.vcpu.register(register.full_register().number() as u8) >> (8 * u32::from(is_high));
                Some(whole & u64::MAX >> (64 - 8 * register.size()))
            }
            _ => None,
        }
    }

    pub fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.vcpu.read(VirtAddr(address), &mut bytes).map(|()| bytes)
    }

    /// The low half of the flags that `instruction` is about to take from the stack.
    pub fn flags_loaded_by(&self, instruction: &Instruction) -> Option<u64> {
        let offset = match instruction.mnemonic() {
            Mnemonic::Popf | Mnemonic::Popfd | Mnemonic::Popfq => 0,
            Mnemonic::Iret => 4,
            Mnemonic::Iretd => 8,
            Mnemonic::Iretq => 16,
            _ => return None,
        };
        self.read(self.regs.rsp.wrapping_add(offset)).map(|low| u16::from_le_bytes(low).into())
    }

    fn clear_trap_flag_at(&self, flags: u64) {
        if let Some(low) = self.read(flags) {
            self.vcpu.write(VirtAddr(flags), &(u16::from_le_bytes(low) & !(TRAP_FLAG as u16)).to_le_bytes());
        }
    }

    pub fn clear_pushed_trap_flag(&self) {
        self.clear_trap_flag_at(self.regs.rsp);
    }

    /// After an exception that was not foreseen: takes our trap flag out of its frame, if the handler is still at work.
    pub fn scrub_frame(&self, interrupted: &kvm_regs) {
        let frames = (0..STACK_SEARCHED).step_by(8).map(|offset| (self.regs.rsp & !7).wrapping_add(offset));
        for (frame, bytes) in frames.map_while(|frame| Some((frame, self.read::<32>(frame)?))) {
            let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
            if (word(0), word(3)) == (interrupted.rip, interrupted.rsp) && word(2) & TRAP_FLAG != 0 {
                self.clear_trap_flag_at(frame.wrapping_add(16));
            }
        }
    }
}
