//! A stepped vCPU's registers, between two steps.

use iced_x86::{Instruction, Mnemonic, Register};
use kvm_bindings::{kvm_regs, kvm_sregs};

use crate::arch::x86_64::registers::{EFER_LMA, STACK_WORD, is_user_mode, set_system_registers};
use crate::runner::Runner;
use crate::{Error, Vcpu, VirtAddr};

pub const TRAP_FLAG: u64 = 1 << 8;
pub const INTERRUPT_FLAG: u64 = 1 << 9;

/// How far above the stack pointer a handler's frame is looked for.
const FRAME_SEARCH_BYTES: u64 = 16 << 10;

pub struct Cpu<'a> {
    pub vcpu: Vcpu<'a>,
    pub regs: kvm_regs,
    pub sregs: kvm_sregs,
}

impl<'a> Cpu<'a> {
    pub fn new(runner: &'a mut Runner<'_>) -> Self {
        let sregs = runner.fd.sync_regs_mut().sregs;
        let vcpu = runner.stepped_vcpu();
        Self { regs: vcpu.registers.general, sregs, vcpu }
    }

    pub fn is_user(&self) -> bool {
        is_user_mode(&self.sregs)
    }

    /// The width of the code that is running, or `None` while a CPU that is starting has not reached 64-bit code.
    pub fn bitness(&self) -> Option<u32> {
        let cs = &self.sregs.cs;
        if self.sregs.efer & EFER_LMA == 0 {
            None
        } else if cs.l != 0 {
            Some(64)
        } else if self.is_user() {
            Some(16 << cs.db)
        } else {
            None
        }
    }

    /// Gives KVM the registers now, since it must have them before it is told to step, and updates the shared copy too.
    pub fn store(self) -> Result<(), Error> {
        let fd = self.vcpu.fd;
        let failed = Error::system("set a stepped vCPU's registers");
        if fd.sync_regs_mut().sregs != self.sregs {
            set_system_registers(fd, self.sregs).map_err(&failed)?;
        }
        let copy = fd.sync_regs_mut();
        copy.regs = self.regs;
        copy.sregs = self.sregs;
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
                let whole =
                    self.vcpu.registers.get(register.full_register().number() as u8) >> (8 * u32::from(is_high));
                Some(whole & u64::MAX >> (64 - 8 * register.size()))
            }
            _ => None,
        }
    }

    pub fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.vcpu.read(VirtAddr(address), &mut bytes).map(|()| bytes)
    }

    /// The low 16 bits of the flags that `instruction` is about to take from the stack.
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

    /// Takes our trap flag out of the frame of an exception that was not predicted, if its handler is still running.
    pub fn clear_trap_flag_in_frame(&self, interrupted: &kvm_regs) {
        let start = self.regs.rsp & !(STACK_WORD - 1);
        for offset in (0..FRAME_SEARCH_BYTES).step_by(STACK_WORD as usize) {
            let frame = start.wrapping_add(offset);
            let mut words = [[0; STACK_WORD as usize]; 4];
            if self.vcpu.read(VirtAddr(frame), words.as_flattened_mut()).is_none() {
                return;
            }
            let [rip, _cs, rflags, rsp] = words.map(u64::from_le_bytes);
            if rip == interrupted.rip && rsp == interrupted.rsp && rflags & TRAP_FLAG != 0 {
                self.clear_trap_flag_at(frame.wrapping_add(2 * STACK_WORD));
            }
        }
    }
}
