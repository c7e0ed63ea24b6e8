//! PowerPC: POWER9 with the radix MMU, and 32-bit Book E.

use serde::{Deserialize, Serialize};

use super::{Branch, Flow, Layout, Registers, Target, low_bits, sign_extend};
use crate::Ram;

const LR: u8 = 32;
const CTR: u8 = 33;
const CR: u8 = 34;
pub const SRR0: u8 = 35;
pub const PIDR: u8 = 36;
/// On Book E, Linux keeps the address of the current task's `struct thread_struct` here.
pub const SPRG3: u8 = 37;

/// `r13` points to the CPU's `struct paca_struct`.
pub const LAYOUT: Layout = Layout {
    general_count: 32,
    special: &["lr", "ctr", "cr", "srr0", "pidr", "sprg3", "pc"],
    stack_pointer: 1,
    link: Some(LR),
    arguments: &[3, 4, 5, 6, 7, 8, 9, 10],
    result: 3,
    per_cpu_base: Some(13),
};
pub const LAYOUT_32: Layout = Layout { per_cpu_base: None, ..LAYOUT };

/// This is `cmplwi cr7, r0, 0x6767`.
pub const REQUEST: u64 = 0x2b80_6767;

// The bits of a conditional branch's BO field.
const IGNORES_CONDITION: u32 = 16 << 21;
const WANTS_CONDITION_SET: u32 = 8 << 21;
const IGNORES_COUNTER: u32 = 4 << 21;
const WANTS_COUNTER_ZERO: u32 = 2 << 21;
const ALWAYS: u32 = IGNORES_CONDITION | IGNORES_COUNTER;

pub fn decode(address: u64, instruction: u32) -> Option<Branch> {
    let (links, is_absolute, is_conditional) =
        (instruction & 1 != 0, instruction & 2 != 0, instruction & ALWAYS != ALWAYS);
    let origin = if is_absolute { 0 } else { address };
    let direct = |bits| Target::Address(origin.wrapping_add(sign_extend((instruction & !3).into(), bits)));
    let flow = |is_conditional| match (links, is_conditional) {
        (true, _) => Flow::Call,
        (false, true) => Flow::Conditional,
        (false, false) => Flow::Jump,
    };
    match (instruction >> 26, instruction >> 1 & 0x3ff) {
        (16, _) => Branch::new(flow(is_conditional), direct(16)),
        (17, _) => Branch::new(Flow::Interrupt, Target::Unknown),
        (18, _) => Branch::new(flow(false), direct(26)),
        (19, 16) if links => Branch::new(Flow::Call, Target::Unknown),
        (19, 16) => {
            Some(Branch { flow: Flow::Return, target: Target::Register(LR), is_conditional_return: is_conditional })
        }
        (19, 528) => Branch::new(flow(is_conditional), Target::Register(CTR)),
        // These are `rfid` and `rfi`, and then `rfmci`, `rfci`, `rfscv` and `hrfid`.
        (19, 18 | 50) => Branch::new(Flow::InterruptReturn, Target::Register(SRR0)),
        (19, 38 | 51 | 82 | 274) => Branch::new(Flow::InterruptReturn, Target::Unknown),
        _ => None,
    }
}

pub fn is_taken(instruction: u32, registers: &(impl Registers + ?Sized)) -> bool {
    let has = |bit| instruction & bit != 0;
    let condition_is_set = || registers.get(CR) >> (31 - (instruction >> 16 & 31)) & 1 == 1;
    // The branch counts down before it tests.
    (has(IGNORES_CONDITION) || condition_is_set() == has(WANTS_CONDITION_SET))
        && (has(IGNORES_COUNTER) || (registers.get(CTR) == 1) == has(WANTS_COUNTER_ZERO))
}

/// Linux maps all of RAM from here on, and reaches it at the same addresses in real mode.
const LINEAR_MAP: std::ops::Range<u64> = 0xc000_0000_0000_0000..0xc008_0000_0000_0000;
const RADIX_BITS: u32 = 52;
const RADIX_VALID: u64 = 1 << 63;
const RADIX_LEAF: u64 = 1 << 62;
const RADIX_TABLE_BITS: u64 = 0x0fff_ffff_ffff_ff00;
const RADIX_PAGE_BITS: u64 = 0x01ff_ffff_ffff_f000;
const PROCESS_ENTRY_SIZE: u64 = 16;

pub fn translate_radix(ram: &Ram, process_table: u64, pid: u64, address: u64) -> Option<u64> {
    let linear = |address: u64| LINEAR_MAP.contains(&address).then(|| address - LINEAR_MAP.start);
    let pid = match (linear(address), address >> RADIX_BITS) {
        (Some(physical), _) => return Some(physical),
        (None, 0) => pid,
        (None, 0xc00) => 0,
        _ => return None,
    };
    // The tables are big-endian whatever the kernel is. Its pointer is valid in only one of the two orders.
    let pointer: u64 = ram.physical(linear(process_table)?)?;
    let process_table = linear(pointer).or(linear(pointer.swap_bytes()))?;
    let read = |address| ram.physical(address).map(u64::from_be);

    let mut entry = read(process_table + low_bits(pid, 32) * PROCESS_ENTRY_SIZE)?;
    let mut bits = RADIX_BITS;
    loop {
        let index_bits = Some(low_bits(entry, 5) as u32).filter(|&index_bits| index_bits > 0)?;
        bits = bits.checked_sub(index_bits)?;
        entry = read((entry & RADIX_TABLE_BITS) + 8 * low_bits(address >> bits, index_bits))?;
        if entry & RADIX_VALID == 0 {
            return None;
        }
        if entry & RADIX_LEAF != 0 {
            return Some((entry & RADIX_PAGE_BITS) >> bits << bits | low_bits(address, bits));
        }
    }
}

/// Linux's page tables on a 32-bit Book E CPU, which have two levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BookE {
    /// The address from which the kernel maps low memory, outside any table.
    linear_start: u32,
    kernel_directory: u32,
    directory_size: u32,
    /// The offset of `pgdir` in `struct thread_struct`.
    directory_in_thread: u32,
}

impl BookE {
    /// The kernel maps at most this much low memory.
    const MAX_LINEAR_SIZE: u32 = 768 << 20;
    const PAGE_BITS: u32 = 12;
    const MAX_THREAD_SIZE: u32 = 1024;

    /// Takes the address of the kernel's linear map, and those of its page directory.
    pub fn new(linear_start: u64, kernel_directory: std::ops::Range<u64>) -> Self {
        Self {
            linear_start: linear_start as u32,
            kernel_directory: kernel_directory.start as u32,
            directory_size: (kernel_directory.end - kernel_directory.start) as u32,
            directory_in_thread: 0,
        }
    }

    fn linear(self, ram: &Ram, address: u32) -> Option<u64> {
        let physical = address.checked_sub(self.linear_start).filter(|&offset| offset < Self::MAX_LINEAR_SIZE)?;
        ram.offset_of(physical.into()).map(|_| physical.into())
    }

    fn read(self, ram: &Ram, address: u32) -> Option<u32> {
        ram.physical(self.linear(ram, address)?).map(u32::from_be)
    }

    /// The first task's directory is the kernel's.
    pub(super) fn completed(self, ram: &Ram, first_thread: u64) -> Option<Self> {
        let is_directory =
            |&offset: &u32| self.read(ram, (first_thread as u32).wrapping_add(offset)) == Some(self.kernel_directory);
        Some(Self { directory_in_thread: (0..Self::MAX_THREAD_SIZE).step_by(4).find(is_directory)?, ..self })
    }

    pub(super) fn translate(self, ram: &Ram, thread: u64, address: u64) -> Option<u64> {
        let address = u32::try_from(address).ok()?;
        let directory = match self.linear(ram, address) {
            Some(physical) => return Some(physical),
            None if address >= self.linear_start => self.kernel_directory,
            None => self.read(ram, (thread as u32).wrapping_add(self.directory_in_thread))?,
        };
        // A table is one page. With CONFIG_PTE_64BIT it has half as many entries, so the directory has twice as many, and
        // since Linux 6.11 those have 64 bits as well.
        let (directory_entry_size, table_entry_size) = match self.directory_size >> Self::PAGE_BITS {
            0 | 1 => (4, 4),
            2 | 3 => (4, 8),
            _ => (8, 8),
        };
        let (page, entries) = (address >> Self::PAGE_BITS, (1 << Self::PAGE_BITS) / table_entry_size);
        let table = self.read(ram, directory.wrapping_add((page / entries + 1) * directory_entry_size - 4))?;
        let entry =
            self.linear(ram, table >> Self::PAGE_BITS << Self::PAGE_BITS | (page % entries * table_entry_size))?;
        let (is_present, frame) = if table_entry_size == 8 {
            ram.physical(entry).map(u64::from_be).map(|entry| (entry & 1 != 0, entry >> 24))?
        } else {
            ram.physical(entry).map(u32::from_be).map(|entry| (entry & 2 != 0, (entry >> Self::PAGE_BITS).into()))?
        };
        is_present.then_some(frame << Self::PAGE_BITS | low_bits(address.into(), Self::PAGE_BITS))
    }
}
