//! Tells the recorder which task a vCPU is running.
//!
//! To find that takes several walks of the page tables. But a hit on the stack of the last task is a hit of that task, so
//! nearly every hit reads only the task's name and its preempt count, from places in RAM that are known already.

use std::sync::atomic::Ordering;

use guestgraph_fetch::{Machine, is_unreadable};

use super::vcpu::Vcpu;
use crate::Registers;
use crate::memory::PAGE_SIZE;
use crate::ring::{Header, Kind, Record};

/// The bits of Linux's `preempt_count` for an NMI, a hard interrupt, and a soft interrupt that is being served.
const INTERRUPT_MASK: u32 = 0x00ff_0100;

#[derive(Default)]
pub struct TaskCache {
    stack: u64,
    /// This is 0 if no task is known.
    stack_size: u64,
    generation: u64,
    // These are offsets in the file that holds RAM.
    name_offset: usize,
    preempt_count_offset: Option<usize>,
    /// The page of the stack that a return address was read from last, and its offset.
    stack_page: Option<(u64, usize)>,
    /// The payload of the last [`Kind::Task`].
    reported: [u64; 6],
    scratch: Vec<u64>,
}

impl Vcpu {
    #[inline(always)]
    fn is_on_known_stack(&self, slot: u64) -> bool {
        slot.wrapping_sub(self.task.stack) < self.task.stack_size
            && self.task.generation == self.plugin.task_generation.load(Ordering::Acquire)
    }

    /// Writes a [`Kind::Task`] if the last one is out of date, and returns the flags for a hit at `slot`.
    #[inline(always)]
    pub fn report_task(&mut self, time: u64, slot: u64) -> u64 {
        if self.is_on_known_stack(slot) {
            self.check_name(time);
        } else if self.find_task(time).is_none() {
            return 0;
        }
        let count = self.task.preempt_count_offset.and_then(|offset| self.plugin.ram.at_offset::<u32>(offset));
        let mask = if self.cpu.is_big_endian() { INTERRUPT_MASK.to_be() } else { INTERRUPT_MASK.to_le() };
        Header::HAS_TASK | if count.unwrap_or(0) & mask == 0 { 0 } else { Header::IN_INTERRUPT }
    }

    /// Does the same for a return, but looks for no new task. Entry code returns before the CPU's own data is in reach.
    #[inline(always)]
    pub fn report_rename(&mut self, time: u64, slot: u64) -> u64 {
        if self.is_on_known_stack(slot) && self.check_name(time) { Header::HAS_TASK } else { 0 }
    }

    /// Returns whether the task's name has changed.
    #[inline(always)]
    fn check_name(&mut self, time: u64) -> bool {
        let name: [u64; 2] = self.plugin.ram.at_offset(self.task.name_offset).unwrap_or_default();
        let has_changed = name != self.task.reported[4..];
        if has_changed {
            self.find_task(time);
        }
        has_changed
    }

    #[inline(never)]
    fn find_task(&mut self, time: u64) -> Option<()> {
        let plugin = self.plugin;
        let tasks = plugin.kernel.get()?.1.as_ref()?;
        self.task.stack_size = 0;
        self.task.stack_page = None;
        self.task.generation = plugin.task_generation.load(Ordering::Acquire);

        let mut words = std::mem::take(&mut self.task.scratch);
        let probed = self.probed(0, 0);
        tasks.program.run(&probed, &mut words);
        let [task, stack, irq_stack, pid, name, preempt_count] = words[..].try_into().ok()?;
        let (_, space) = probed.memory?;
        let pid = probed.load(pid, size_of::<u32>() as u8);
        words.clear();
        self.task.scratch = words;

        let (ram, pid) = (&plugin.ram, pid.filter(|_| !is_unreadable(stack))?);
        self.task.name_offset = space.offset_of(ram, name)?;
        self.task.preempt_count_offset = space.offset_of(ram, preempt_count);
        let [name_start, name_end]: [u64; 2] = ram.at_offset(self.task.name_offset)?;
        (self.task.stack, self.task.stack_size) = (stack, tasks.stack_size);

        let payload = [task, stack, irq_stack, pid, name_start, name_end];
        if std::mem::replace(&mut self.task.reported, payload) != payload {
            self.push(Record { header: Header::new(Kind::Task, 0, 0, 0), time, slot: 0, return_address: 0 }, &payload);
        }
        Some(())
    }

    /// Returns where the function that is being entered returns to, or 0 if its stack is not mapped. This has to follow
    /// [`Self::report_task`].
    #[inline(always)]
    pub fn return_address(&mut self, slot: u64) -> u64 {
        if let Some(link) = self.cpu.link_register() {
            return self.cpu.without_signature(self.registers.get(link));
        }
        let page = slot / PAGE_SIZE;
        if self.task.stack_page.is_none_or(|(known, _)| known != page) {
            let offset = self.probed(0, slot).memory.and_then(|(ram, space)| space.offset_of(ram, page * PAGE_SIZE));
            self.task.stack_page = offset.map(|offset| (page, offset));
        }
        let read = |(_, offset): (u64, usize)| self.plugin.ram.at_offset(offset + (slot % PAGE_SIZE) as usize);
        self.task.stack_page.and_then(read).unwrap_or(0)
    }
}
