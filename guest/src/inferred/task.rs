//! Finds the members of `struct task_struct`, mostly by what the kernel's first task holds in the image.

use memchr::memmem;

use super::{Inferred, pointer_argument};
use crate::image::Vmlinux;
use crate::linux;
use crate::sites::SiteFinder;
use crate::tasks::{PREEMPT_COUNT, first_stack};

/// No `struct task_struct` has its name further in than this.
const MAX_TASK_SIZE: u64 = 32 << 10;
const FIRST_NAME: &[u8] = b"swapper\0";
const INT_SIZE: usize = size_of::<u32>();
/// The sizes that a stack can have, as powers of two.
const STACK_SIZE_BITS: std::ops::RangeInclusive<u32> = 13..=17;
/// The first task's saved stack pointer starts out no further than this below the top of its stack.
const MAX_RESERVED_AT_TOP: u64 = 256;

fn first_task<'a>(vmlinux: &Vmlinux<'a>, address: u64) -> &'a [u8] {
    vmlinux.bytes(address..address.saturating_add(MAX_TASK_SIZE))
}

/// Whether `address` is that of `init_task`.
pub fn holds_first_task(vmlinux: &Vmlinux<'_>, address: u64) -> bool {
    let task = first_task(vmlinux, address);
    memmem::find(task, FIRST_NAME).is_some() && vmlinux.arch().data_model().words(task).any(|word| word == address)
}

/// Returns where the stack of the first task is, how large it is, and where that task's saved stack pointer points. The stack
/// is the first thing that the task at `address` points to. Before Linux 6.4 the saved pointer is a variable of its own.
pub fn first_stack_size(vmlinux: &Vmlinux<'_>, address: u64) -> Option<(u64, u64, u64)> {
    let (model, task) = (vmlinux.arch().data_model(), first_task(vmlinux, address));
    let stack = model.words(task).find(|&word| !vmlinux.bytes_from(word).is_empty() && model.is_upper_half(word))?;
    let data = vmlinux.section(".data")?.bytes;
    STACK_SIZE_BITS.map(|bits| 1 << bits).find_map(|size| {
        let is_near_top = |word: &u64| stack.wrapping_add(size).wrapping_sub(*word) <= MAX_RESERVED_AT_TOP;
        Some((stack, size, model.words(data).filter(is_near_top).min()?))
    })
}

pub fn infer(finder: &SiteFinder<'_>, inferred: &mut Inferred) {
    infer_identity(finder, inferred);
    infer_kthread_name(finder, inferred);
}

fn infer_identity(finder: &SiteFinder<'_>, inferred: &mut Inferred) -> Option<()> {
    let model = finder.arch.data_model();
    let address = finder.symbols.address(linux::FIRST_TASK)?;
    let task = first_task(finder.vmlinux, address);
    let words: Vec<u64> = model.words(task).collect();
    let first_stack = first_stack(finder)?.start;
    let stack = words.iter().position(|&word| word == first_stack)? * model.word_size;

    // The task is its own `real_parent` and `parent`, and its empty list of children follows those.
    let offsets = (0..).step_by(model.word_size);
    let is_family = |&(offset, members): &(usize, &[u64])| {
        members == [address, address, address + (offset + 2 * model.word_size) as u64]
    };
    let (parent, _) = offsets.zip(words.windows(3)).find(is_family)?;
    // Before them are `pid`, `tgid`, and with a stack protector the task's canary.
    let canary_size = if finder.symbols.address("__stack_chk_fail").is_some() { model.word_size } else { 0 };
    let pid = parent.checked_sub(canary_size + 2 * INT_SIZE)?;
    let comm = parent + memmem::find(&task[parent..], FIRST_NAME)?;

    let int_with = |value, offsets: std::ops::Range<usize>| {
        offsets.step_by(INT_SIZE).find(|&offset| model.byte_order.read_u32(task, offset) == Some(value))
    };
    // Where the task holds the preempt count, preemption is off as the kernel starts, and nothing else before the stack is 1.
    let optional = [(PREEMPT_COUNT, int_with(1, 0..stack)), ("flags", int_with(linux::PF_KTHREAD, stack..pid))];
    let found = optional.into_iter().filter_map(|(member, offset)| Some((member, offset?)));
    let members = found.chain([("stack", stack), ("pid", pid), ("real_parent", parent), ("comm", comm)]);
    inferred.add("task_struct", members.map(|(member, offset)| (member, offset as u64)));
    Some(())
}

/// `get_kthread_comm` follows one pointer from its task to a `struct kthread`, and reads the pointer to the name there.
fn infer_kthread_name(finder: &SiteFinder<'_>, inferred: &mut Inferred) -> Option<()> {
    let arguments = [0, 1, 2].map(pointer_argument);
    let accesses = finder.accesses("get_kthread_comm", &arguments);
    let (kthread, full_name) = accesses.iter().find_map(|first| {
        let (offset, kthread) = (first.offset_from(arguments[2])?, first.value?);
        Some((offset, accesses.iter().find_map(|second| second.offset_from(kthread))?))
    })?;
    inferred.add("task_struct", [("worker_private", kthread)]);
    inferred.add("kthread", [("full_name", full_name)]);
    Some(())
}
