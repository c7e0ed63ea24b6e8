//! The code that an inline probe runs. It writes the units that [`crate::inline::format`] describes.
//!
//! A trampoline preserves every register and flag. It turns interrupts off, so that its task can be neither preempted
//! nor migrated. An NMI can still come anywhere, so each unit is reserved by one `xadd`, and its commit word is written
//! last.

use std::mem::offset_of;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::layout::RING_FULL_PORT;
use crate::fetch::{Base, Fetch};
use crate::inline::format::{
    COMMIT_CONTEXT, COMMIT_FETCHED, HEAD_OFFSET, HEADER_SIZE, KEY_PENDING, LAST_KEY_OFFSET, LIMIT_OFFSET, RingLayout,
    UNIT_SIZE, Unit, WORDS_PER_UNIT,
};
use crate::inline::{PerCpu, Point, Recipe};

// The offsets of a unit's fields. The last four are 32 bits wide.
const TICKS: usize = offset_of!(Unit, ticks);
const COMMIT: usize = offset_of!(Unit, commit);
const SAMPLE: usize = offset_of!(Unit, sample_and_site);
const SITE_END: usize = SAMPLE + 4;
const RETURN_ADDRESS: usize = offset_of!(Unit, return_and_tag);
const TAG: usize = RETURN_ADDRESS + 4;
/// The offsets that a unit of fetched words has them at.
const FETCHED_WORDS: [usize; WORDS_PER_UNIT] = [TICKS, SAMPLE, RETURN_ADDRESS];

// Offsets from `%rsp` while words are fetched. The TSC is on top of the stack then.
const SAVED_TSC_BYTES: i32 = 8;
const SAVED_RDX: i32 = 8;
const SAVED_RAX: i32 = 16;
/// The size of the saved `%rdx`, `%rax` and flags, which are all that is on the stack when an event is committed.
const SAVED_BYTES: i32 = 24;

// An event's commit word is `%rsp`, or `%rbp` after a prologue. These are the distances from there to the frame's slot.
pub const EXIT_SLOT_OFFSET: u64 = SAVED_BYTES as u64;
/// The site's call of the trampoline has pushed one more word.
pub const ENTRY_SLOT_OFFSET: u64 = EXIT_SLOT_OFFSET + 8;
pub const AFTER_PROLOGUE_SLOT_OFFSET: u64 = 8;

/// One trampoline. An entry site calls its trampoline, and an exit site jumps to it.
pub struct Trampoline<'a> {
    pub rings: RingLayout,
    pub per_cpu: &'a PerCpu,
    pub point: Point,
    pub recipe: &'a Recipe,
    /// The number that identifies the recipe in its events. A tag of 0 is not written.
    pub tag: u16,
    /// The address that it jumps to at its end. Without one, it returns.
    pub continuation: Option<u64>,
}

impl Trampoline<'_> {
    /// Returns the machine code, which must be placed at `address`.
    pub fn assemble(&self, address: u64) -> Vec<u8> {
        let assemble = || {
            let mut emitter = Emitter { code: CodeAssembler::new(64)?, trampoline: self, waits: Vec::new() };
            emitter.emit()?;
            emitter.code.assemble(address)
        };
        assemble().expect("these instructions exist, whatever their operands")
    }
}

/// The labels of the slow path that one reservation takes when the ring is full.
struct Wait {
    full: CodeLabel,
    retry: CodeLabel,
}

struct Emitter<'a> {
    code: CodeAssembler,
    trampoline: &'a Trampoline<'a>,
    waits: Vec<Wait>,
}

fn per_cpu(offset: i32) -> AsmMemoryOperand {
    ptr(i64::from(offset)).gs()
}

impl Emitter<'_> {
    /// A field in the header of the ring whose offset is in `%rdx`.
    fn header(&self, field: u64) -> AsmMemoryOperand {
        rdx + (self.trampoline.rings.start + field).cast_signed()
    }

    /// A field of the unit whose offset is in `%rax`.
    fn unit(&self, field: usize) -> AsmMemoryOperand {
        rax + (self.trampoline.rings.start + HEADER_SIZE + field as u64).cast_signed()
    }

    /// Puts the offset of this CPU's ring in `%rdx`.
    fn find_ring(&mut self) -> Result<(), IcedError> {
        let cpu_number = dword_ptr(per_cpu(self.trampoline.per_cpu.cpu_number));
        self.code.imul_3(edx, cpu_number, self.trampoline.rings.stride)
    }

    /// Reserves a unit in the ring whose offset is in `%rdx`, and puts the unit's offset within that ring in `%rax`.
    fn reserve(&mut self) -> Result<(), IcedError> {
        let full = self.code.create_label();
        let mut retry = self.code.create_label();
        self.code.mov(eax, UNIT_SIZE)?;
        self.code.xadd(self.header(HEAD_OFFSET), eax)?;
        self.code.set_label(&mut retry)?;
        self.code.cmp(eax, self.header(LIMIT_OFFSET))?;
        self.code.jns(full)?;
        self.waits.push(Wait { full, retry });
        self.code.and(eax, self.trampoline.rings.size - UNIT_SIZE)
    }

    /// Puts the fetched word in `%rdx`.
    fn fetch(&mut self, fetch: &Fetch) -> Result<(), IcedError> {
        match fetch.base {
            Base::Argument(2) => self.code.mov(rdx, rsp + SAVED_RDX)?,
            Base::Argument(index) => self.code.mov(rdx, [rdi, rsi, rdx, rcx, r8, r9][usize::from(index)])?,
            Base::Result => self.code.mov(rdx, rsp + SAVED_RAX)?,
            Base::Slot if self.trampoline.point == Point::EntryAfterPrologue => {
                self.code.lea(rdx, rbp + AFTER_PROLOGUE_SLOT_OFFSET as i32)?
            }
            Base::Slot => self.code.lea(rdx, rsp + SAVED_TSC_BYTES + ENTRY_SLOT_OFFSET as i32)?,
            Base::PerCpu(offset) => self.code.mov(rdx, per_cpu(offset))?,
        }
        if fetch.offsets.is_empty() {
            return Ok(());
        }
        let mut not_kernel_pointer = self.code.create_label();
        let mut done = self.code.create_label();
        for &offset in &fetch.offsets {
            self.code.test(rdx, rdx)?;
            self.code.jns(not_kernel_pointer)?;
            self.code.mov(rdx, rdx + offset)?;
        }
        self.code.jmp(done)?;
        self.code.set_label(&mut not_kernel_pointer)?;
        self.code.xor(edx, edx)?;
        self.code.set_label(&mut done)
    }

    /// Writes units of fetched words. The ring's offset is in `%rdx` before and after.
    fn record_words(&mut self, fetches: &[Fetch], last_commit: u64) -> Result<(), IcedError> {
        let mut units = fetches.chunks(WORDS_PER_UNIT).peekable();
        while let Some(fetches) = units.next() {
            self.reserve()?;
            self.code.add(eax, edx)?;
            for (fetch, field) in fetches.iter().zip(FETCHED_WORDS) {
                self.fetch(fetch)?;
                self.code.mov(self.unit(field), rdx)?;
            }
            let commit = if units.peek().is_some() { COMMIT_FETCHED } else { last_commit };
            self.code.mov(qword_ptr(self.unit(COMMIT)), commit as i32)?;
            self.find_ring()?;
        }
        Ok(())
    }

    /// The key is pending meanwhile, so an NMI in between records the context too. If another vCPU clears the key
    /// meanwhile, it stays clear.
    fn record_context(&mut self) -> Result<(), IcedError> {
        let key = qword_ptr(self.header(LAST_KEY_OFFSET));
        self.code.mov(rax, per_cpu(self.trampoline.per_cpu.context_key))?;
        self.code.or(rax, KEY_PENDING)?;
        self.code.xchg(key, rax)?;
        self.record_words(&self.trampoline.per_cpu.context, COMMIT_CONTEXT)?;
        let mut done = self.code.create_label();
        if let Some(offset) = self.trampoline.per_cpu.set_up_late {
            self.code.cmp(qword_ptr(per_cpu(offset)), 0)?;
            self.code.je(done)?;
        }
        self.code.lock().and(key, !KEY_PENDING)?;
        self.code.set_label(&mut done)
    }

    /// Makes every vCPU record its context again, since any of them may be running the task that has changed, or may
    /// have run it last.
    fn clear_all_keys(&mut self) -> Result<(), IcedError> {
        let RingLayout { start, count, stride, .. } = self.trampoline.rings;
        self.code.xor(eax, eax)?;
        for ring in 0..u64::from(count) {
            self.code.mov(rax + (start + ring * u64::from(stride) + LAST_KEY_OFFSET).cast_signed(), rax)?;
        }
        Ok(())
    }

    /// Copies 32 bits into the unit, through `%edx`.
    fn copy_to_unit(&mut self, field: usize, from: AsmMemoryOperand) -> Result<(), IcedError> {
        self.code.mov(edx, from)?;
        self.code.mov(self.unit(field), edx)
    }

    fn record_event(&mut self) -> Result<(), IcedError> {
        let Trampoline { point, tag, .. } = *self.trampoline;
        self.reserve()?;
        // An exit has no other use for `%rdx`, so it saves an instruction by using that as an index.
        let ring = if point == Point::Exit {
            ptr(rdx * 1)
        } else {
            self.code.add(eax, edx)?;
            ptr(0)
        };
        self.code.pop(qword_ptr(self.unit(TICKS) + ring))?;
        if point != Point::Exit {
            let slot = match point {
                Point::EntryAfterPrologue => rbp + AFTER_PROLOGUE_SLOT_OFFSET as i32,
                _ => rsp + ENTRY_SLOT_OFFSET as i32,
            };
            self.copy_to_unit(SAMPLE, per_cpu(self.trampoline.per_cpu.sample))?;
            self.copy_to_unit(SITE_END, rsp + SAVED_BYTES)?;
            self.copy_to_unit(RETURN_ADDRESS, slot)?;
        }
        if tag != 0 {
            self.code.mov(dword_ptr(self.unit(TAG) + ring), u32::from(tag))?;
        }
        self.code.mov(self.unit(COMMIT) + ring, if point == Point::EntryAfterPrologue { rbp } else { rsp })
    }

    fn emit(&mut self) -> Result<(), IcedError> {
        let Trampoline { point, recipe, continuation, .. } = *self.trampoline;
        let mut key_changed = self.code.create_label();
        let mut context_recorded = self.code.create_label();
        self.code.pushfq()?;
        self.code.cli()?;
        self.code.push(rax)?;
        self.code.push(rdx)?;
        self.code.rdtsc()?;
        self.code.push(rax)?;
        self.code.mov(rsp + 4, edx)?;
        self.find_ring()?;

        let checks_key = point != Point::Exit && !recipe.renews_context;
        if checks_key {
            self.code.mov(rax, per_cpu(self.trampoline.per_cpu.context_key))?;
            self.code.cmp(rax, self.header(LAST_KEY_OFFSET))?;
            self.code.jne(key_changed)?;
            self.code.set_label(&mut context_recorded)?;
        } else if recipe.renews_context {
            self.clear_all_keys()?;
            self.record_context()?;
        }
        self.record_words(&recipe.fetches, COMMIT_FETCHED)?;
        self.record_event()?;

        self.code.pop(rdx)?;
        self.code.pop(rax)?;
        self.code.popfq()?;
        match continuation {
            Some(target) => self.code.jmp(target)?,
            None => self.code.ret()?,
        }
        // This stops straight-line speculation, as it does after the guest's own returns.
        self.code.int3()?;

        if checks_key {
            self.code.set_label(&mut key_changed)?;
            self.record_context()?;
            self.code.jmp(context_recorded)?;
        }
        for Wait { mut full, retry } in std::mem::take(&mut self.waits) {
            self.code.set_label(&mut full)?;
            self.code.out(u32::from(RING_FULL_PORT), al)?;
            self.code.jmp(retry)?;
        }
        Ok(())
    }
}
