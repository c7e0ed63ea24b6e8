//! Finds where the guest's interrupted code will go on, since a springboard must not cover such a place.
//!
//! A vCPU has its own place in `%rip`. Code that an interrupt has stopped, and so a task that has been preempted, has it in the
//! frame that the CPU has pushed on some stack. Only the guest knows its stacks, so all of its RAM is searched for those.

use std::sync::atomic::{AtomicU64, Ordering};

use kvm_ioctls::SyncReg;

use super::layout::{KERNEL_TEXT_AREA, PAGE};
use crate::{Paused, PhysAddr, VirtAddr, Vm};

/// In a frame, `%cs` follows `%rip`. These bits are clear in the kernel's selector, which is one of the first few.
const NOT_IN_KERNEL_SELECTOR: u16 = !0x38;
/// The offset of `%rip` in Linux's `struct pt_regs`, which ends with such a frame.
pub const SAVED_INSTRUCTION_POINTER: u64 = 16 * WORD as u64;
const WORD: usize = size_of::<u64>();

/// What holds the address at which some code will go on.
#[derive(Clone, Copy)]
pub enum Holder {
    Vcpu(u16),
    Frame(PhysAddr),
}

/// Returns those addresses that are in the kernel's or a module's text, in order. Some are left from frames that are long gone.
pub fn find(vm: &Vm, _: &Paused<'_>) -> Vec<(VirtAddr, Holder)> {
    let instruction_pointer = |cpu| VirtAddr(vm.vcpu(cpu).with_fd(|fd| fd.sync_regs_mut().regs.rip));
    let mut found = Vec::from_iter((0..vm.cpus).map(|cpu| (instruction_pointer(cpu), Holder::Vcpu(cpu))));
    for range in vm.ram.touched_ranges() {
        let words = vm.ram.shared_words(PhysAddr(range.start), (range.end - range.start) as usize);
        for (page, start) in words.get().chunks(PAGE as usize / WORD).zip(range.step_by(PAGE as usize)) {
            found.extend(
                frames_in(page).map(|(index, rip)| (rip, Holder::Frame(PhysAddr(start + (index * WORD) as u64)))),
            );
        }
    }
    found.sort_unstable_by_key(|&(address, _)| address);
    found
}

/// A stack's next page can be anywhere, so the last word of a page may be the start of a frame whatever follows it.
fn frames_in(page: &[AtomicU64]) -> impl Iterator<Item = (usize, VirtAddr)> {
    let is_selector = |word: &AtomicU64| matches!(word.load(Ordering::Relaxed) as u16, selector @ 1.. if selector & NOT_IN_KERNEL_SELECTOR == 0);
    let words = page.iter().map(|word| word.load(Ordering::Relaxed)).enumerate();
    words
        .filter(move |&(index, word)| word >= KERNEL_TEXT_AREA && page.get(index + 1).is_none_or(is_selector))
        .map(|(index, word)| (index, VirtAddr(word)))
}

impl Holder {
    /// Makes the code go on at `address`.
    pub fn redirect(self, vm: &Vm, _: &Paused<'_>, address: VirtAddr) {
        match self {
            Self::Frame(location) => _ = vm.ram.write(location, &address.0.to_le_bytes()),
            Self::Vcpu(cpu) => vm.vcpu(cpu).with_fd(|fd| {
                fd.sync_regs_mut().regs.rip = address.0;
                fd.set_sync_dirty_reg(SyncReg::Register);
            }),
        }
    }
}
