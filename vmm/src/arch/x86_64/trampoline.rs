//! The code that an inline probe runs. It writes the units that [`crate::inline::format`] describes.
//!
//! A trampoline preserves every register and flag, except that at an `__fentry__` site it may overwrite `%rax`, `%r10` and `%r11`, as
//! the kernel's own BPF trampolines do. It turns interrupts off, so that its task can be neither preempted
//! nor migrated. An NMI can still come anywhere, so each unit is reserved by one `xadd`, and its commit word is written
//! last.

use std::collections::BTreeSet;
use std::mem::offset_of;

use guestgraph_fetch::Input;
use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};

use super::compile::{self, ARGUMENTS, GENERAL, Runtime, frame};
use super::layout::{PAGE, RING_FULL_PORT};
use super::trap::{Displaced, SITE_LEN, relative_target};
use super::window::{LoadRoutines, Window};
use crate::fetch::{Base, Fetch};
use crate::inline::format::{
    COMMIT_CONTEXT, COMMIT_EMITTED, COMMIT_FETCHED, EXCESS_OFFSET, HEAD_OFFSET, HEADER_SIZE, KEY_PENDING,
    KNOWN_LIMIT_OFFSET, LAST_KEY_OFFSET, LIMIT_OFFSET, RingLayout, UNIT_SIZE, Unit, WORDS_PER_UNIT,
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
const RETURN_ADDRESS_BYTES: i32 = 8;
const SAVED_RDX: i32 = 8;
const SAVED_RAX: i32 = 16;
/// The size of the saved `%rdx`, `%rax` and flags, which are all that is on the stack when an exit is committed.
const SAVED_BYTES: i32 = 24;
/// When an entry is committed, only the flags and one register are.
const SAVED_BYTES_AT_ENTRY: i32 = 16;

/// This adds a unit to both the head and the excess.
const RESERVATION: u64 = (UNIT_SIZE as u64) << (8 * EXCESS_OFFSET) | UNIT_SIZE as u64;

// An event's commit word is `%rsp`, or `%rbp` after a prologue. These are the distances from there to the frame's slot.
pub const EXIT_SLOT_OFFSET: u64 = SAVED_BYTES as u64;
/// The site's call of the trampoline has pushed one more word.
pub const ENTRY_SLOT_OFFSET: u64 = (SAVED_BYTES_AT_ENTRY + RETURN_ADDRESS_BYTES) as u64;
pub const AFTER_PROLOGUE_SLOT_OFFSET: u64 = 8;

/// The numbers of the registers that every program overwrites, besides `%rax` and `%rdx`: `%rcx`, `%rbp` and `%rdi`.
const ALWAYS_OVERWRITTEN: [u8; 3] = [1, 5, 7];

/// Whether the site calls its trampoline. Otherwise it jumps there, and leaves no trace of where it is.
pub fn is_called(point: Point, recipe: &Recipe) -> bool {
    match point {
        Point::Entry | Point::Fentry | Point::EntryAfterPrologue => true,
        Point::Exit => recipe.fetches_site(),
        Point::Inside { .. } => false,
    }
}

/// Returns the routines that compiled programs call, and their code, which must be placed at `address`.
pub fn assemble_runtime(
    rings: RingLayout,
    per_cpu: &PerCpu,
    window: Option<&Window>,
    address: u64,
) -> (Runtime, Vec<u8>) {
    let assemble = || {
        let recipe = &Recipe::default();
        let trampoline = &Trampoline::plain(rings, per_cpu, Point::Exit, recipe);
        let mut emitter = Emitter::new(trampoline)?;
        let first_unit = emitter.unit_routines()?;
        let loads = match window {
            Some(window) => LoadRoutines::emit(&mut emitter.code, window, rbp + frame::TRANSLATION)?,
            None => Vec::new(),
        };
        let assembled = emitter.code.assemble_options(address, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        let loads = loads.iter().map(|label| assembled.label_ip(label)).collect::<Result<_, _>>()?;
        let runtime = Runtime { next_unit: address, first_unit: assembled.label_ip(&first_unit)?, loads };
        Ok::<_, IcedError>((runtime, assembled.inner.code_buffer))
    };
    assemble().expect("these instructions exist, whatever their operands")
}

/// One trampoline.
pub struct Trampoline<'a> {
    pub rings: RingLayout,
    pub per_cpu: &'a PerCpu,
    pub point: Point,
    pub recipe: &'a Recipe,
    /// The number that identifies the recipe in its events. A tag of 0 is not written.
    pub tag: u16,
    /// The address that it jumps to at its end. Without one, it returns.
    pub continuation: Option<u64>,
    /// This is needed if the recipe has programs.
    pub runtime: Option<&'a Runtime>,
    /// The routine for each of those programs that is not inlined.
    pub routines: &'a [u64],
}

impl<'a> Trampoline<'a> {
    /// A trampoline that writes no tag, runs no program and returns.
    pub fn plain(rings: RingLayout, per_cpu: &'a PerCpu, point: Point, recipe: &'a Recipe) -> Self {
        Self { rings, per_cpu, point, recipe, tag: 0, continuation: None, runtime: None, routines: &[] }
    }

    /// How many bytes the site has pushed on its way here.
    fn pushed_by_site(&self) -> i32 {
        if is_called(self.point, self.recipe) { RETURN_ADDRESS_BYTES } else { 0 }
    }

    /// Returns the machine code, which must be placed at `address`.
    pub fn assemble(&self, address: u64) -> Vec<u8> {
        let assemble = || {
            let mut emitter = Emitter::new(self)?;
            emitter.emit()?;
            emitter.code.assemble(address)
        };
        assemble().expect("these instructions exist, whatever their operands")
    }
}

/// The labels of the slow path that one reservation takes when the ring may be full.
struct Wait {
    full: CodeLabel,
    has_room: CodeLabel,
}

/// The registers that hold the offset of the CPU's ring, and the position of a unit.
#[derive(Clone, Copy)]
struct RingRegisters {
    ring: (AsmRegister64, AsmRegister32),
    unit: (AsmRegister64, AsmRegister32),
}

const SAVED_REGISTERS: RingRegisters = RingRegisters { ring: (rdx, edx), unit: (rax, eax) };
const SCRATCH_REGISTERS: RingRegisters = RingRegisters { ring: (r10, r10d), unit: (r11, r11d) };

struct Emitter<'a> {
    /// The comments below name the saved ones, which all but the shortest trampoline use.
    registers: RingRegisters,
    code: CodeAssembler,
    trampoline: &'a Trampoline<'a>,
    waits: Vec<Wait>,
}

fn per_cpu(offset: i32) -> AsmMemoryOperand {
    ptr(i64::from(offset)).gs()
}

impl<'a> Emitter<'a> {
    fn new(trampoline: &'a Trampoline<'a>) -> Result<Self, IcedError> {
        Ok(Self { registers: SAVED_REGISTERS, code: CodeAssembler::new(64)?, trampoline, waits: Vec::new() })
    }

    /// The variable that selects the CPU's ring. With only one ring, no register is needed for its offset.
    fn cpu_number(&self) -> Option<i32> {
        self.trampoline.per_cpu.cpu_number.filter(|_| self.trampoline.rings.count > 1)
    }

    /// The offset of the ring in `%rdx`, as the index of an address.
    fn ring(&self) -> AsmMemoryOperand {
        if self.cpu_number().is_some() { ptr(self.registers.ring.0 * 1) } else { ptr(0) }
    }

    /// A field in the header of the ring whose offset is in `%rdx`.
    fn header(&self, field: u64) -> AsmMemoryOperand {
        let address = (self.trampoline.rings.start + field).cast_signed();
        if self.cpu_number().is_some() { self.registers.ring.0 + address } else { ptr(address) }
    }

    /// A field of the unit whose offset is in `%rax`.
    fn unit(&self, field: usize) -> AsmMemoryOperand {
        self.registers.unit.0 + (self.trampoline.rings.start + HEADER_SIZE + field as u64).cast_signed()
    }

    /// One of the variables that [`PerCpu`] names.
    fn variable(&self, offset: i32) -> AsmMemoryOperand {
        if self.trampoline.per_cpu.cpu_number.is_some() { per_cpu(offset) } else { ptr(i64::from(offset)) }
    }

    /// Puts the offset of this CPU's ring in `%rdx`.
    fn find_ring(&mut self) -> Result<(), IcedError> {
        let Some(offset) = self.cpu_number() else { return Ok(()) };
        self.code.imul_3(self.registers.ring.1, dword_ptr(per_cpu(offset)), self.trampoline.rings.stride)
    }

    /// Adds the offset of the ring to that of the unit, which frees `%rdx`.
    fn add_ring_to_unit(&mut self) -> Result<(), IcedError> {
        if self.cpu_number().is_some() { self.code.add(eax, edx) } else { Ok(()) }
    }

    /// Reserves a unit in the ring whose offset is in `%rdx`, and puts the unit's offset within that ring in `%rax`.
    fn reserve(&mut self) -> Result<(), IcedError> {
        let full = self.code.create_label();
        let mut has_room = self.code.create_label();
        let (head, position) = self.registers.unit;
        self.code.mov(head, RESERVATION)?;
        self.code.xadd(self.header(HEAD_OFFSET), head)?;
        self.code.jns(full)?;
        self.code.set_label(&mut has_room)?;
        self.waits.push(Wait { full, has_room });
        self.code.and(position, self.trampoline.rings.size - UNIT_SIZE)
    }

    /// The frame's slot, or the stack pointer at a site inside a function, while `depth` bytes lie on top of the TSC.
    fn slot(&self, depth: i32) -> AsmMemoryOperand {
        match self.trampoline.point {
            Point::EntryAfterPrologue => rbp + AFTER_PROLOGUE_SLOT_OFFSET as i32,
            _ => rsp + depth + SAVED_TSC_BYTES + SAVED_BYTES + self.trampoline.pushed_by_site(),
        }
    }

    /// Puts the fetched word in `%rdx`.
    fn fetch(&mut self, fetch: &Fetch) -> Result<(), IcedError> {
        match fetch.base {
            Base::Argument(index) => match GENERAL[usize::from(ARGUMENTS[usize::from(index)])] {
                register if register == rdx => self.code.mov(rdx, rsp + SAVED_RDX)?,
                register => self.code.mov(rdx, register)?,
            },
            Base::Result => self.code.mov(rdx, rsp + SAVED_RAX)?,
            Base::Slot => self.code.lea(rdx, self.slot(0))?,
            Base::Site => {
                self.code.mov(rdx, rsp + SAVED_TSC_BYTES + SAVED_BYTES)?;
                self.code.sub(rdx, SITE_LEN as i32)?;
            }
            Base::PerCpu(offset) => self.code.mov(rdx, self.variable(offset))?,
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
            self.add_ring_to_unit()?;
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

    /// Emits [`Runtime::next_unit`], which runs on into [`Runtime::first_unit`]. Returns the label of the second.
    fn unit_routines(&mut self) -> Result<CodeLabel, IcedError> {
        let mut first_unit = self.code.create_label();
        self.code.mov(qword_ptr(rdi - UNIT_SIZE as usize + COMMIT), COMMIT_FETCHED as i32)?;
        self.code.set_label(&mut first_unit)?;
        self.find_ring()?;
        self.reserve()?;
        self.code.lea(rdi, self.unit(TICKS) + self.ring())?;
        self.code.inc(qword_ptr(rbp + frame::LAST_COMMIT))?;
        self.code.ret()?;
        self.code.int3()?;
        self.waits_for_room()?;
        Ok(first_unit)
    }

    /// Runs the recipe's programs. The ring's offset is in `%rdx` before and after.
    fn run_programs(&mut self) -> Result<(), IcedError> {
        let Trampoline { recipe: Recipe { programs, .. }, runtime, routines, .. } = *self.trampoline;
        let written = programs.iter().flat_map(|program| compile::registers_written(program));
        let overwritten: BTreeSet<u8> = written.chain(ALWAYS_OVERWRITTEN).collect();
        let read = programs.iter().flat_map(|program| compile::registers_read(program));
        let uses_slot = |input| matches!(input, Input::Slot | Input::Stack(_) | Input::ReturnAddress);

        self.code.sub(rsp, frame::SIZE)?;
        for number in BTreeSet::from_iter(read.chain(overwritten.iter().copied())) {
            let mut register = GENERAL[usize::from(number)];
            if register == rax || register == rdx {
                self.code.mov(rax, rsp + frame::SIZE + if register == rax { SAVED_RAX } else { SAVED_RDX })?;
                register = rax;
            }
            self.code.mov(rsp + frame::register(number), register)?;
        }
        if programs.iter().any(|program| program.inputs().any(uses_slot)) {
            self.code.lea(rax, self.slot(frame::SIZE))?;
            self.code.mov(rsp + frame::SLOT, rax)?;
        }
        if programs.iter().any(|program| program.has_loads()) {
            // The page of the stack pointer is safe to read where it is, and many pointers lead there.
            self.code.mov(rsp + frame::TRANSLATION, rsp)?;
            self.code.and(qword_ptr(rsp + frame::TRANSLATION), -(PAGE as i32))?;
            self.code.mov(qword_ptr(rsp + frame::TRANSLATION + 8), 0)?;
        }
        self.code.mov(qword_ptr(rsp + frame::LAST_COMMIT), COMMIT_EMITTED as i32)?;
        self.code.mov(rbp, rsp)?;
        let runtime = runtime.expect("a recipe that has programs comes with the runtime");
        self.code.call(runtime.first_unit)?;
        compile::inline(&mut self.code, &programs[..compile::count_inlined(programs)], runtime)?;
        for &routine in routines {
            self.code.call(routine)?;
        }

        self.code.dec(rdi)?;
        self.code.and(rdi, -UNIT_SIZE.cast_signed())?;
        self.code.mov(rax, rsp + frame::LAST_COMMIT)?;
        self.code.mov(rdi + COMMIT, rax)?;
        for number in overwritten {
            self.code.mov(GENERAL[usize::from(number)], rsp + frame::register(number))?;
        }
        self.code.add(rsp, frame::SIZE)?;
        self.find_ring()
    }

    /// The key is pending meanwhile, so an NMI in between records the context too. If another vCPU clears the key
    /// meanwhile, it stays clear.
    fn record_context(&mut self) -> Result<(), IcedError> {
        let key = qword_ptr(self.header(LAST_KEY_OFFSET));
        self.code.mov(rax, self.variable(self.trampoline.per_cpu.context_key))?;
        self.code.or(rax, KEY_PENDING)?;
        self.code.xchg(key, rax)?;
        self.record_words(&self.trampoline.per_cpu.context, COMMIT_CONTEXT)?;
        let mut done = self.code.create_label();
        if let Some(offset) = self.trampoline.per_cpu.set_up_late {
            self.code.cmp(qword_ptr(self.variable(offset)), 0)?;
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

    /// Copies what an entry has besides its time into the unit, through `scratch`. `saved_bytes` are on the stack.
    fn describe_entry(
        &mut self,
        ring: AsmMemoryOperand,
        scratch: AsmRegister32,
        saved_bytes: i32,
    ) -> Result<(), IcedError> {
        let slot = match self.trampoline.point {
            Point::EntryAfterPrologue => rbp + AFTER_PROLOGUE_SLOT_OFFSET as i32,
            _ => rsp + saved_bytes + RETURN_ADDRESS_BYTES,
        };
        let sample = self.variable(self.trampoline.per_cpu.sample);
        for (field, source) in [(SAMPLE, sample), (SITE_END, rsp + saved_bytes), (RETURN_ADDRESS, slot)] {
            self.code.mov(scratch, source)?;
            self.code.mov(self.unit(field) + ring, scratch)?;
        }
        Ok(())
    }

    fn write_tag(&mut self, ring: AsmMemoryOperand) -> Result<(), IcedError> {
        match self.trampoline.tag {
            0 => Ok(()),
            tag => self.code.mov(dword_ptr(self.unit(TAG) + ring), u32::from(tag)),
        }
    }

    /// Writes the event's own unit, and restores `%rdx`.
    fn record_event(&mut self) -> Result<(), IcedError> {
        let point = self.trampoline.point;
        self.reserve()?;
        if point == Point::Exit && self.trampoline.pushed_by_site() == 0 {
            // This has no other use for `%rdx`, so it saves an instruction by using that as an index.
            self.code.pop(qword_ptr(self.unit(TICKS) + self.ring()))?;
            self.write_tag(self.ring())?;
            self.code.mov(self.unit(COMMIT) + self.ring(), rsp)?;
            return self.code.pop(rdx);
        }

        self.add_ring_to_unit()?;
        self.code.pop(qword_ptr(self.unit(TICKS)))?;
        self.write_tag(ptr(0))?;
        match point {
            Point::Exit => {
                self.code.lea(rdx, rsp + self.trampoline.pushed_by_site())?;
                self.code.mov(self.unit(COMMIT), rdx)?;
                return self.code.pop(rdx);
            }
            Point::Inside { site, .. } => self.code.mov(dword_ptr(self.unit(SITE_END)), (site + SITE_LEN).0 as u32)?,
            _ => self.describe_entry(ptr(0), edx, SAVED_BYTES)?,
        }
        self.code.pop(rdx)?;
        self.code.mov(self.unit(COMMIT), if point == Point::EntryAfterPrologue { rbp } else { rsp })
    }

    /// Goes on in the guest, once its registers have been restored.
    fn leave(&mut self) -> Result<(), IcedError> {
        let Trampoline { point, continuation, .. } = *self.trampoline;
        if let Point::Inside { site, len, displaced } = point {
            let next = site + u64::from(len);
            match displaced {
                Displaced::Load { to, address, is_per_cpu } => {
                    let variable = if is_per_cpu { per_cpu(address) } else { ptr(i64::from(address)) };
                    self.code.mov(GENERAL[usize::from(to)], variable)?;
                }
                Displaced::JumpIf { zero: true, distance } => self.code.je(relative_target(next, distance).0)?,
                Displaced::JumpIf { zero: false, distance } => self.code.jne(relative_target(next, distance).0)?,
                _ => unreachable!("`Displaced::decode_inside` gives nothing else"),
            }
            return self.code.jmp(next.0);
        }
        if point == Point::Exit && self.trampoline.pushed_by_site() != 0 {
            self.code.lea(rsp, rsp + self.trampoline.pushed_by_site())?;
        }
        match continuation {
            Some(target) => self.code.jmp(target),
            None => self.code.ret(),
        }
    }

    /// Moves the known limit up to the real one. An NMI that does the same at any point leaves the excess right.
    fn learn_limit(&mut self) -> Result<(), IcedError> {
        self.code.push(rcx)?;
        self.code.mov(ecx, self.header(LIMIT_OFFSET))?;
        self.code.push(rcx)?;
        self.code.xchg(self.header(KNOWN_LIMIT_OFFSET), ecx)?;
        self.code.sub(ecx, ptr(rsp))?;
        self.code.add(self.header(EXCESS_OFFSET), ecx)?;
        self.code.pop(rcx)?;
        self.code.pop(rcx)
    }

    fn waits_for_room(&mut self) -> Result<(), IcedError> {
        let (_, position) = self.registers.unit;
        for Wait { mut full, has_room } in std::mem::take(&mut self.waits) {
            self.code.set_label(&mut full)?;
            self.learn_limit()?;
            self.code.cmp(position, self.header(LIMIT_OFFSET))?;
            self.code.js(has_room)?;
            // The host finds the position in `%eax`.
            self.code.xchg(position, eax)?;
            self.code.out(u32::from(RING_FULL_PORT), al)?;
            self.code.xchg(position, eax)?;
            self.code.jmp(full)?;
        }
        Ok(())
    }

    /// Emits the trampoline that most entries take, which has fewer registers to save. If the task has changed, it restores them and
    /// runs on into the code that is emitted next.
    fn emit_plain_fentry(&mut self) -> Result<(), IcedError> {
        let mut key_changed = self.code.create_label();
        self.registers = SCRATCH_REGISTERS;
        self.code.pushfq()?;
        self.code.cli()?;
        self.code.push(rdx)?;
        self.code.rdtsc()?;
        self.find_ring()?;
        self.code.mov(r11, self.variable(self.trampoline.per_cpu.context_key))?;
        self.code.cmp(r11, self.header(LAST_KEY_OFFSET))?;
        self.code.jne(key_changed)?;

        self.reserve()?;
        self.code.mov(self.unit(TICKS) + self.ring(), eax)?;
        self.code.mov(self.unit(TICKS + 4) + self.ring(), edx)?;
        self.describe_entry(self.ring(), eax, SAVED_BYTES_AT_ENTRY)?;
        self.write_tag(self.ring())?;
        self.code.mov(self.unit(COMMIT) + self.ring(), rsp)?;
        self.code.pop(rdx)?;
        self.code.popfq()?;
        self.leave()?;
        self.code.int3()?;
        self.waits_for_room()?;

        self.registers = SAVED_REGISTERS;
        self.code.set_label(&mut key_changed)?;
        self.code.pop(rdx)?;
        self.code.popfq()
    }

    fn emit(&mut self) -> Result<(), IcedError> {
        let Trampoline { point, recipe, .. } = *self.trampoline;
        if point == Point::Fentry && *recipe == Recipe::default() {
            self.emit_plain_fentry()?;
        }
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
            self.code.mov(rax, self.variable(self.trampoline.per_cpu.context_key))?;
            self.code.cmp(rax, self.header(LAST_KEY_OFFSET))?;
            self.code.jne(key_changed)?;
            self.code.set_label(&mut context_recorded)?;
        } else if recipe.renews_context {
            self.clear_all_keys()?;
            self.record_context()?;
        }
        self.record_words(&recipe.fetches, COMMIT_FETCHED)?;
        if !recipe.programs.is_empty() {
            self.run_programs()?;
        }
        self.record_event()?;

        self.code.pop(rax)?;
        self.code.popfq()?;
        self.leave()?;
        // This stops straight-line speculation, as it does after the guest's own returns.
        self.code.int3()?;

        if checks_key {
            self.code.set_label(&mut key_changed)?;
            self.record_context()?;
            self.code.jmp(context_recorded)?;
        }
        self.waits_for_room()
    }
}
