//! Finds the members of `struct task_struct` in a kernel that has no types, by what its first task holds in the image.

use super::first_stack;
use crate::sites::SiteFinder;
use crate::{TypeError, Types};

/// No `struct task_struct` has its name further in than this.
const MAX_TASK_SIZE: u64 = 16 << 10;
const FIRST_NAME: &[u8] = b"swapper\0";
const INT_SIZE: usize = size_of::<u32>();

/// Stands in for types that a kernel does not have, and knows only what identifies a task.
pub struct InferredTask {
    stack: usize,
    pid: usize,
    comm: usize,
    preempt_count: usize,
}

impl InferredTask {
    pub fn find(finder: &SiteFinder<'_>) -> Option<Self> {
        let model = finder.arch.data_model();
        let address = finder.symbols.address("init_task")?;
        let task = finder.vmlinux.bytes(address..address.checked_add(MAX_TASK_SIZE)?);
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
        // Preemption is off as the kernel starts, and nothing else before the stack is 1.
        let is_one = |&offset: &usize| model.byte_order.read_u32(task, offset) == Some(1);
        Some(Self {
            stack,
            pid: parent.checked_sub(canary_size + 2 * INT_SIZE)?,
            comm: parent + memchr::memmem::find(&task[parent..], FIRST_NAME)?,
            preempt_count: (0..stack).step_by(INT_SIZE).find(is_one)?,
        })
    }
}

impl Types for InferredTask {
    fn offset(&self, structure: &str, path: &str) -> Result<u64, TypeError> {
        Ok(match (structure, path) {
            ("task_struct", "stack") => self.stack,
            ("task_struct", "pid") => self.pid,
            ("task_struct", "comm") => self.comm,
            ("task_struct", super::PREEMPT_COUNT) => self.preempt_count,
            _ => return Err(TypeError::NotFound(format!("member {path} in struct {structure}"))),
        } as u64)
    }

    fn size(&self, structure: &str) -> Result<u64, TypeError> {
        Err(TypeError::NotFound(format!("struct {structure}")))
    }

    fn constant(&self, name: &str) -> Result<u64, TypeError> {
        Err(TypeError::NotFound(format!("constant {name}")))
    }
}
