//! A vCPU's registers, and what the calling convention keeps in them.

use std::sync::LazyLock;

use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::{SyncReg, VcpuFd};

use super::cpuid::host_has_svm;
use super::paging::PageTables;
use super::{ARGUMENT_REGISTERS, EXCEPTION_STACKS, RegisterWrite, msr};
use crate::{Error, VcpuState, VirtAddr};

/// Long mode is active.
pub(super) const EFER_LMA: u64 = 1 << 10;
/// Page tables can forbid execution.
const EFER_NXE: u64 = 1 << 11;
/// The privilege level in a segment selector. Both bits are set in user mode.
pub(super) const SELECTOR_RPL: u16 = 3;
/// The offset of the interrupt stack table in a TSS.
pub(super) const TSS_IST_OFFSET: u64 = 36;
/// The size of a return address, and of anything else that is pushed.
pub(super) const STACK_WORD: u64 = 8;

/// KVM on AMD reports the task register as busy, though the CPU does not keep it so. With that written back, QEMU's
/// emulated CPU refuses user mode its ports. Intel's CPUs insist on the bit.
fn added_busy_bit() -> u8 {
    const BUSY: u8 = 2;
    static IS_SVM: LazyLock<bool> = LazyLock::new(host_has_svm);
    if *IS_SVM { BUSY } else { 0 }
}

/// Writes back system registers that were read from KVM, with no effect but that of the changes made to them.
pub(super) fn set_system_registers(fd: &VcpuFd, sregs: kvm_sregs) -> Result<(), kvm_ioctls::Error> {
    let tr = kvm_segment { type_: sregs.tr.type_ & !added_busy_bit(), ..sregs.tr };
    // The bitmap would queue an interrupt.
    fd.set_sregs(&kvm_sregs { interrupt_bitmap: [0; 4], tr, ..sregs })
}

/// Has KVM let go of the page tables that it maps the guest's memory with for this vCPU, as it does whenever `%cr3` is set.
pub fn unload_mmu(fd: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
    let sregs = fd.get_sregs()?;
    set_system_registers(fd, kvm_sregs { cr3: sregs.cr3 ^ super::layout::PAGE, ..sregs })?;
    set_system_registers(fd, sregs)
}

/// A copy of the registers as they were at an exit, with the changes that have been made since.
pub struct Registers {
    pub(super) general: kvm_regs,
    /// The address space that the vCPU is in.
    pub tables: PageTables,
    gs_base: u64,
    tss: VirtAddr,
    changed: bool,
    /// Whether `%rip` was set by [`Self::jump`]. If not, it is wherever the host left it.
    jumped: bool,
}

/// Has KVM exchange the registers at every `KVM_RUN`, so that a probe hit needs no other ioctl.
pub fn share_with_kvm(fd: &mut VcpuFd) {
    fd.set_sync_valid_reg(SyncReg::Register);
    fd.set_sync_valid_reg(SyncReg::SystemRegister);
}

impl Registers {
    /// Copies the registers of the vCPU's last exit, without an ioctl.
    #[inline]
    pub fn at_last_exit(fd: &mut VcpuFd) -> Self {
        let shared = fd.sync_regs_mut();
        Self {
            general: shared.regs,
            tables: PageTables::new(shared.sregs.cr3, shared.sregs.cr4, shared.sregs.efer),
            gs_base: shared.sregs.gs.base,
            tss: VirtAddr(shared.sregs.tr.base),
            changed: false,
            jumped: false,
        }
    }

    pub fn instruction_pointer(&self) -> VirtAddr {
        VirtAddr(self.general.rip)
    }

    pub fn stack_pointer(&self) -> VirtAddr {
        VirtAddr(self.general.rsp)
    }

    pub fn per_cpu_base(&self) -> u64 {
        self.gs_base
    }

    pub fn arguments(&self) -> [u64; ARGUMENT_REGISTERS] {
        let kvm_regs { rdi, rsi, rdx, rcx, r8, r9, .. } = self.general;
        [rdi, rsi, rdx, rcx, r8, r9]
    }

    pub fn result(&self) -> u64 {
        self.general.rax
    }

    pub fn set_result(&mut self, value: u64) {
        self.general.rax = value;
        self.changed = true;
    }

    /// The address of the return address, at a function's first instruction or at its return.
    pub fn slot_at_entry(&self) -> VirtAddr {
        self.stack_pointer()
    }

    /// The address of the return address, once a prologue has set up the frame pointer.
    pub fn slot_after_prologue(&self) -> VirtAddr {
        VirtAddr(self.general.rbp) + STACK_WORD
    }

    /// The address that the return address had, just after a return.
    pub fn slot_after_return(&self) -> VirtAddr {
        self.stack_pointer() - STACK_WORD
    }

    /// The position that a trampoline had reserved when it found its ring full.
    pub fn reserved_ring_position(&self) -> u32 {
        self.general.rax as u32
    }

    /// The address of the list of the tops of the CPU's exception stacks.
    fn exception_stack_table(&self) -> VirtAddr {
        self.tss + TSS_IST_OFFSET
    }

    /// The tops of the CPU's exception stacks. Those that `read` does not fill in are 0.
    pub fn exception_stacks(&self, read: impl FnOnce(VirtAddr, &mut [u8])) -> [u64; EXCEPTION_STACKS] {
        let mut tops = [[0; size_of::<u64>()]; EXCEPTION_STACKS];
        read(self.exception_stack_table(), tops.as_flattened_mut());
        tops.map(u64::from_le_bytes)
    }

    /// Reads a general register, by the number that instructions encode it with.
    pub fn get(&self, number: u8) -> u64 {
        let mut copy = self.general;
        *by_number(&mut copy, number)
    }

    pub(super) fn set(&mut self, number: u8, value: u64) {
        *by_number(&mut self.general, number) = value;
        self.changed = true;
    }

    pub(super) fn set_stack_pointer(&mut self, value: VirtAddr) {
        self.general.rsp = value.0;
        self.changed = true;
    }

    /// Makes the vCPU continue at `target`, and not after the instruction that made the exit.
    pub fn jump(&mut self, target: VirtAddr) {
        self.general.rip = target.0;
        self.changed = true;
        self.jumped = true;
    }

    pub fn has_jumped(&self) -> bool {
        self.jumped
    }

    /// Hands any changes to KVM, which loads them at the next entry.
    pub fn store(&self, fd: &mut VcpuFd) -> Result<(), Error> {
        if !self.changed {
            return Ok(());
        }
        // KVM steps over a port write on the next entry if `%rip` is still on it. To run that address again, we let
        // KVM finish the instruction first, with an entry that exits at once.
        if self.jumped && fd.sync_regs_mut().regs.rip == self.general.rip {
            fd.set_kvm_immediate_exit(1);
            match fd.run() {
                Err(error) if error.errno() != libc::EINTR => {
                    return Err(Error::system("finish an instruction")(error));
                }
                _ => {}
            }
        }
        fd.sync_regs_mut().regs = self.general;
        fd.set_sync_dirty_reg(SyncReg::Register);
        Ok(())
    }
}

fn by_number(regs: &mut kvm_regs, number: u8) -> &mut u64 {
    let kvm_regs { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = regs;
    let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    all.into_iter().nth(number.into()).expect("there are sixteen general registers")
}

pub(super) fn is_user_mode(sregs: &kvm_sregs) -> bool {
    sregs.cs.selector & SELECTOR_RPL == SELECTOR_RPL
}

/// Whether the guest had turned on no-execute pages by the vCPU's last exit.
pub fn can_forbid_execution(fd: &mut VcpuFd) -> bool {
    fd.sync_regs_mut().sregs.efer & EFER_NXE != 0
}

/// Carries out the write that made the last exit. If the MSR refuses the value, the guest takes a fault.
pub fn apply_write(fd: &mut VcpuFd, write: RegisterWrite) -> Result<(), Error> {
    let accepted = msr::write_msr(fd, write.index, write.value)?;
    fd.get_kvm_run().__bindgen_anon_1.msr.error = (!accepted).into();
    Ok(())
}

/// Asks KVM for the vCPU's state. Returns `None` unless the vCPU is in long mode.
pub fn read_state(fd: &VcpuFd) -> Option<VcpuState> {
    let regs = fd.get_regs().ok()?;
    let sregs = fd.get_sregs().ok()?;
    if sregs.efer & EFER_LMA == 0 {
        return None;
    }
    let user_mode = is_user_mode(&sregs);
    // While user mode runs, `swapgs` has parked the kernel's base in this MSR.
    let [parked_base] = msr::read_msrs(fd, [msr::MSR_KERNEL_GS_BASE]).ok()?;
    Some(VcpuState {
        instruction_pointer: VirtAddr(regs.rip),
        stack_pointer: VirtAddr(regs.rsp),
        user_mode,
        per_cpu_base: if user_mode { parked_base } else { sregs.gs.base },
    })
}
