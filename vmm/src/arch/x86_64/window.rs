//! The *window*: a read-only mapping of all RAM, through which trampolines read the guest's memory.
//!
//! A trampoline never dereferences the guest's own pointers. It translates each to a physical address, checks that this
//! is RAM, and reads it in the window. So no pointer can make it fault, touch a device, or set an accessed bit, whatever
//! SMAP says and whatever another vCPU unmaps meanwhile.

use std::ops::Range;

use guestgraph_fetch::UNREADABLE;
use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::layout::{GIGABYTE_PAGE, MMIO_GAP, PAGE, WINDOW};
use super::paging::{self, ENTRIES_PER_TABLE, FRAME, LARGE_PAGE, LEVEL_1_GIB, PRESENT, covered_bits};
use crate::area::NewMapping;
use crate::{PhysAddr, Vcpu, VirtAddr};

/// The sizes that a load can have.
pub const LOAD_SIZES: [u8; 4] = [1, 2, 4, 8];

/// What a trampoline has to know in order to read memory.
#[derive(Clone, Debug)]
pub struct Window {
    /// The virtual address at which the window shows physical address 0.
    pub base: u64,
    /// The RAM below the gap for devices, which starts at 0, and that above it.
    pub low_end: u64,
    pub high: Range<u64>,
    /// How many levels the guest's page tables have.
    pub levels: u32,
    /// The address of the guest's variable that says where its own mapping of all RAM starts.
    pub direct_map_variable: Option<u64>,
}

impl Window {
    /// Finds room for the window in the page tables of `vcpu`, and returns the entries that would map it. Returns `None`
    /// if there is no room, or if the CPU has no gigabyte pages. Smaller pages would need tables of our own, on which Linux
    /// would fault when it checks its mappings.
    pub fn plan(vcpu: &Vcpu<'_>, direct_map_variable: Option<VirtAddr>) -> Option<(Self, Vec<NewMapping>)> {
        let ram = &vcpu.vm().ram;
        let mut ranges = ram.guest_ranges();
        let low = ranges.next()?;
        let high = ranges.next().unwrap_or(MMIO_GAP.end..MMIO_GAP.end);
        if !super::cpuid::has_gigabyte_pages(vcpu.fd) || high.end > WINDOW.end - WINDOW.start {
            return None;
        }
        let tables = vcpu.registers.tables;
        let mut mappings = Vec::new();
        for physical in [low.clone(), high.clone()].into_iter().flat_map(|range| range.step_by(GIGABYTE_PAGE as usize))
        {
            let location = tables.unused_entry(ram, VirtAddr(WINDOW.start + physical), LEVEL_1_GIB)?;
            mappings.push(NewMapping { location, entry: paging::read_only_page_entry(PhysAddr(physical)) });
        }
        let direct_map_variable = direct_map_variable.filter(|&address| vcpu.read_word(address).is_some());
        let window = Self {
            base: WINDOW.start,
            low_end: low.end,
            high,
            levels: tables.levels(),
            direct_map_variable: direct_map_variable.map(|address| address.0),
        };
        Some((window, mappings))
    }
}

/// Emits the routines that load from the guest's address in `%rax`, into `%rax`. They overwrite `%rcx` and `%rdx`.
pub struct LoadRoutines<'a> {
    code: &'a mut CodeAssembler,
    window: &'a Window,
    /// Two words on the stack: the last page that was translated, and what to add to an address in it.
    cached_page: AsmMemoryOperand,
    cached_distance: AsmMemoryOperand,
    // These label constants that do not fit in an instruction.
    base: CodeLabel,
    low_limit: CodeLabel,
    translate: CodeLabel,
}

impl<'a> LoadRoutines<'a> {
    /// Returns the label of the routine for each of [`LOAD_SIZES`]. `cache` must hold a valid translation.
    pub fn emit(
        code: &'a mut CodeAssembler,
        window: &'a Window,
        cache: AsmMemoryOperand,
    ) -> Result<Vec<CodeLabel>, IcedError> {
        let [base, low_limit, translate] = [(); 3].map(|()| code.create_label());
        let mut routines =
            Self { code, window, cached_page: cache, cached_distance: cache + 8, base, low_limit, translate };
        let labels = LOAD_SIZES.iter().map(|&size| routines.load(size)).collect();
        routines.translation()?;
        routines.code.set_label(&mut routines.base)?;
        routines.code.dq(&[window.base])?;
        routines.code.set_label(&mut routines.low_limit)?;
        routines.code.dq(&[window.low_end - size_of::<u64>() as u64])?;
        labels
    }

    fn ret(&mut self) -> Result<(), IcedError> {
        self.code.ret()?;
        self.code.int3()
    }

    fn load(&mut self, size: u8) -> Result<CodeLabel, IcedError> {
        let [mut start, mut read, mut walk, mut straddles, mut failed] = [(); 5].map(|()| self.code.create_label());
        self.code.set_label(&mut start)?;
        if let Some(variable) = self.window.direct_map_variable {
            // Most pointers are in the guest's direct map, and need no walk.
            self.code.mov(rdx, rax)?;
            self.code.sub(rdx, qword_ptr(variable))?;
            self.code.cmp(rdx, qword_ptr(self.low_limit))?;
            self.code.ja(walk)?;
            self.code.add(rdx, qword_ptr(self.base))?;
        } else {
            self.code.jmp(walk)?;
        }
        self.code.set_label(&mut read)?;
        match size {
            1 => self.code.movzx(eax, byte_ptr(rdx))?,
            2 => self.code.movzx(eax, word_ptr(rdx))?,
            4 => self.code.mov(eax, dword_ptr(rdx))?,
            _ => self.code.mov(rax, qword_ptr(rdx))?,
        }
        self.ret()?;

        self.code.set_label(&mut walk)?;
        self.code.mov(edx, eax)?;
        self.code.and(edx, PAGE as u32 - 1)?;
        self.code.cmp(edx, PAGE as u32 - u32::from(size))?;
        self.code.ja(straddles)?;
        self.code.call(self.translate)?;
        self.code.jnc(read)?;
        self.code.set_label(&mut failed)?;
        self.code.mov(rax, UNREADABLE)?;
        self.ret()?;

        // The bytes are on two pages. They are gathered one by one, on the stack.
        let [mut next_byte, mut done] = [(); 2].map(|()| self.code.create_label());
        self.code.set_label(&mut straddles)?;
        self.code.push(rsi)?;
        self.code.push(0)?;
        self.code.xor(esi, esi)?;
        self.code.set_label(&mut next_byte)?;
        self.code.call(self.translate)?;
        self.code.jc(done)?;
        self.code.mov(dl, byte_ptr(rdx))?;
        self.code.mov(byte_ptr(rsp + rsi), dl)?;
        self.code.inc(rax)?;
        self.code.inc(esi)?;
        self.code.cmp(esi, u32::from(size))?;
        self.code.jne(next_byte)?;
        self.code.set_label(&mut done)?;
        self.code.pop(rax)?;
        self.code.pop(rsi)?;
        self.code.jc(failed)?;
        self.ret()?;
        Ok(start)
    }

    /// Turns the physical address in `%rdx` into its address in the window, or jumps to `failed` if it is not RAM.
    fn move_into_window(&mut self, failed: CodeLabel) -> Result<(), IcedError> {
        let mut is_ram = self.code.create_label();
        self.code.mov(rcx, self.window.low_end)?;
        self.code.cmp(rdx, rcx)?;
        self.code.jb(is_ram)?;
        self.code.mov(rcx, self.window.high.start)?;
        self.code.cmp(rdx, rcx)?;
        self.code.jb(failed)?;
        self.code.mov(rcx, self.window.high.end)?;
        self.code.cmp(rdx, rcx)?;
        self.code.jae(failed)?;
        self.code.set_label(&mut is_ram)?;
        self.code.add(rdx, qword_ptr(self.base))
    }

    /// Emits the routine that puts in `%rdx` where the window shows the address in `%rax`, or else sets the carry flag.
    fn translation(&mut self) -> Result<(), IcedError> {
        let [mut walk, mut found, mut failed] = [(); 3].map(|()| self.code.create_label());
        self.code.set_label(&mut self.translate)?;
        self.code.mov(rdx, rax)?;
        self.code.and(rdx, -(PAGE as i32))?;
        self.code.cmp(rdx, self.cached_page)?;
        self.code.jne(walk)?;
        self.code.mov(rdx, self.cached_distance)?;
        self.code.lea(rdx, rdx + rax)?;
        self.ret()?;

        self.code.set_label(&mut walk)?;
        let unused_bits = u64::BITS - covered_bits(self.window.levels);
        self.code.mov(rdx, rax)?;
        self.code.shl(rdx, unused_bits)?;
        self.code.sar(rdx, unused_bits)?;
        self.code.cmp(rdx, rax)?;
        self.code.jne(failed)?;
        self.code.mov(rdx, cr3)?;
        for level in (0..self.window.levels).rev() {
            let mut is_table = self.code.create_label();
            self.code.mov(rcx, FRAME)?;
            self.code.and(rdx, rcx)?;
            self.move_into_window(failed)?;
            self.code.mov(rcx, rax)?;
            self.code.shr(rcx, covered_bits(level))?;
            self.code.and(ecx, ENTRIES_PER_TABLE as u32 - 1)?;
            self.code.mov(rdx, rdx + rcx * 8)?;
            self.code.test(dl, PRESENT as u32)?;
            self.code.jz(failed)?;
            if level > LEVEL_1_GIB {
                continue;
            }
            if level > 0 {
                self.code.test(dl, LARGE_PAGE as u32)?;
                self.code.jz(is_table)?;
            }
            let offset_mask = (1 << covered_bits(level)) - 1;
            self.code.mov(rcx, FRAME & !offset_mask)?;
            self.code.and(rdx, rcx)?;
            self.code.mov(ecx, eax)?;
            self.code.and(ecx, offset_mask as u32)?;
            self.code.or(rdx, rcx)?;
            if level > 0 {
                self.code.jmp(found)?;
                self.code.set_label(&mut is_table)?;
            }
        }

        self.code.set_label(&mut found)?;
        self.move_into_window(failed)?;
        self.code.mov(rcx, rdx)?;
        self.code.sub(rcx, rax)?;
        self.code.mov(self.cached_distance, rcx)?;
        self.code.mov(rcx, rax)?;
        self.code.and(rcx, -(PAGE as i32))?;
        self.code.mov(self.cached_page, rcx)?;
        self.ret()?;

        self.code.set_label(&mut failed)?;
        self.code.stc()?;
        self.ret()
    }
}
