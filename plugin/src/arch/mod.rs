//! What differs from one CPU to another: registers, branch instructions and page tables.

mod arm64;
mod powerpc;
mod x86_64;

use serde::{Deserialize, Serialize};

pub use self::powerpc::BookE;
use crate::{AddressSpace, Ram};

/// A vCPU's registers. The general ones have their usual numbers, which fetch programs use, and the others follow.
pub trait Registers {
    /// Returns the register that has this index in [`Cpu::register_names`].
    fn get(&self, number: u8) -> u64;
}

impl Registers for [u64] {
    fn get(&self, number: u8) -> u64 {
        <[u64]>::get(self, usize::from(number)).copied().unwrap_or(0)
    }
}

/// A kind of CPU, in the mode that the guest runs it in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Cpu {
    X86_64,
    Arm64,
    PowerPc64 { is_big_endian: bool },
    PowerPc32,
}

/// A format of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mmu {
    /// That of x86-64, with four levels or five.
    X86_64,
    /// That of arm64, with any size of page.
    Arm64,
    /// POWER9's radix tree. Only the hypervisor has a register that leads to it, so this is the address of a pointer to the
    /// process table.
    Radix(u64),
    /// The tables from which Linux loads the TLB of a 32-bit Book E CPU.
    BookE(BookE),
}

/// What a branch instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Flow {
    Jump,
    Conditional,
    Call,
    Return,
    Interrupt,
    InterruptReturn,
}

impl Flow {
    /// Every kind, by its number.
    pub const ALL: [Self; 6] =
        [Self::Jump, Self::Conditional, Self::Call, Self::Return, Self::Interrupt, Self::InterruptReturn];
}

/// Where a branch leads if it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// To this address.
    Address(u64),
    /// To the address in this register, which the branch leaves as it is.
    Register(u8),
    /// That cannot be told once the branch has been taken.
    Unknown,
}

/// A branch instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// What it does.
    pub flow: Flow,
    /// Where it leads.
    pub target: Target,
    /// Whether it is a return that may not be taken, as [`Cpu::takes_return`] then says.
    pub is_conditional_return: bool,
}

impl Branch {
    fn new(flow: Flow, target: Target) -> Option<Self> {
        Some(Self { flow, target, is_conditional_return: false })
    }
}

/// Where a vCPU was when an exception came.
#[derive(Clone, Copy)]
pub struct Interrupted {
    /// The address of the instruction that it was about to run.
    pub address: u64,
    /// Its stack pointer.
    pub stack_pointer: u64,
}

/// The registers that every CPU has a use for.
struct Layout {
    general_count: u8,
    /// The names that QEMU gives those after the general ones, with the program counter last. One that an emulated CPU lacks reads as 0.
    special: &'static [&'static str],
    stack_pointer: u8,
    link: Option<u8>,
    arguments: &'static [u8],
    result: u8,
    per_cpu_base: Option<u8>,
}

/// Extends the sign of a number that has `bits` bits.
fn sign_extend(value: u64, bits: u32) -> u64 {
    let unused_bits = u64::BITS - bits;
    ((value << unused_bits).cast_signed() >> unused_bits).cast_unsigned()
}

fn low_bits(value: u64, bits: u32) -> u64 {
    value & ((1 << bits) - 1)
}

impl Cpu {
    #[inline(always)]
    fn layout(self) -> &'static Layout {
        match self {
            Self::X86_64 => &x86_64::LAYOUT,
            Self::Arm64 => &arm64::LAYOUT,
            Self::PowerPc64 { .. } => &powerpc::LAYOUT,
            Self::PowerPc32 => &powerpc::LAYOUT_32,
        }
    }

    /// Returns the name that QEMU gives each register, by its number.
    pub fn register_names(self) -> Vec<String> {
        let general: Vec<String> = match self {
            Self::X86_64 => x86_64::GENERAL.map(String::from).into(),
            Self::Arm64 => (0..self.layout().general_count).map(|number| format!("x{number}")).collect(),
            _ => (0..self.layout().general_count).map(|number| format!("r{number}")).collect(),
        };
        general.into_iter().chain(self.layout().special.iter().map(|&name| name.into())).collect()
    }

    /// Returns the size of a pointer in bytes.
    #[inline(always)]
    pub fn word_size(self) -> u8 {
        if self == Self::PowerPc32 { 4 } else { 8 }
    }

    /// Says whether an integer's most significant byte comes first.
    #[inline(always)]
    pub fn is_big_endian(self) -> bool {
        matches!(self, Self::PowerPc32 | Self::PowerPc64 { is_big_endian: true })
    }

    /// Reads `bytes`, which are at most eight, as an unsigned integer.
    #[inline]
    pub fn integer(self, bytes: &[u8]) -> u64 {
        let push = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        if self.is_big_endian() { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
    }

    /// Returns the number of the program counter, which is up to date only while the vCPU is outside translated code.
    pub fn program_counter(self) -> u8 {
        self.layout().general_count + self.layout().special.len() as u8 - 1
    }

    /// Returns the number of the stack pointer.
    #[inline(always)]
    pub fn stack_pointer(self) -> u8 {
        self.layout().stack_pointer
    }

    /// Returns the number of the register that a call leaves its return address in, if there is one.
    #[inline(always)]
    pub fn link_register(self) -> Option<u8> {
        self.layout().link
    }

    /// Returns the numbers of the registers that hold a function's first arguments.
    pub fn arguments(self) -> &'static [u8] {
        self.layout().arguments
    }

    /// Returns the number of the register that holds a function's result.
    pub fn result(self) -> u8 {
        self.layout().result
    }

    /// Returns the number of the register that leads to a CPU's own data, if there is one.
    pub fn per_cpu_base(self) -> Option<u8> {
        self.layout().per_cpu_base
    }

    /// Returns the slot of a frame, given the stack pointer at its entry or at its return. With a link register that is the
    /// word which a call would have pushed, so that it is on the stack even while the stack is empty.
    #[inline(always)]
    pub fn slot(self, stack_pointer: u64) -> u64 {
        stack_pointer.wrapping_sub(self.link_register().map_or(0, |_| self.word_size().into()))
    }

    /// Takes the pointer authentication code off a return address in the kernel.
    #[inline(always)]
    pub fn without_signature(self, address: u64) -> u64 {
        if self == Self::Arm64 { arm64::without_signature(address) } else { address }
    }

    /// Says whether `bytes` are the instruction with which guestgraph's init makes a request.
    pub fn is_request(self, bytes: &[u8]) -> bool {
        match self {
            Self::X86_64 => bytes == x86_64::REQUEST,
            Self::Arm64 => self.integer(bytes) == arm64::REQUEST,
            _ => self.integer(bytes) == powerpc::REQUEST,
        }
    }

    /// Decodes the instruction at `address`, if it is a branch.
    pub fn decode(self, address: u64, bytes: &[u8]) -> Option<Branch> {
        match self {
            Self::X86_64 => x86_64::decode(address, bytes),
            Self::Arm64 => arm64::decode(address, self.integer(bytes) as u32),
            _ => powerpc::decode(address, self.integer(bytes) as u32),
        }
    }

    /// Says whether the conditional return in `bytes`, which is about to run, will be taken.
    pub fn takes_return(self, bytes: &[u8], registers: &(impl Registers + ?Sized)) -> bool {
        powerpc::is_taken(self.integer(bytes) as u32, registers)
    }

    /// Whether an exception may have led to `to`, and not a branch of this `flow` whose target is in no register. `next` follows the
    /// branch. Only the stack can tell, and only on x86-64.
    pub fn may_be_exception(
        self,
        flow: Flow,
        [next, to]: [u64; 2],
        stack_pointer: u64,
        read_word: impl Fn(u64) -> Option<u64>,
    ) -> bool {
        self == Self::X86_64 && !x86_64::has_just_branched(flow, next, to, stack_pointer, read_word)
    }

    /// Says where a vCPU was, given that it is at the start of an exception's handler. On x86-64 this returns `None` if it is
    /// not, since its stack then holds no exception frame.
    pub fn interrupted(
        self,
        registers: &(impl Registers + ?Sized),
        read_word: impl Fn(u64) -> Option<u64>,
    ) -> Option<Interrupted> {
        let stack_pointer = registers.get(self.stack_pointer());
        match self {
            Self::X86_64 => x86_64::interrupted(stack_pointer, read_word),
            Self::Arm64 => Some(Interrupted { address: registers.get(arm64::ELR), stack_pointer }),
            _ => Some(Interrupted { address: registers.get(powerpc::SRR0), stack_pointer }),
        }
    }
}

impl Mmu {
    /// Returns the numbers of the registers that choose the tables.
    pub(crate) fn registers(self) -> &'static [u8] {
        match self {
            Self::X86_64 => &[x86_64::CR3, x86_64::CR4],
            Self::Arm64 => &[arm64::TTBR0, arm64::TTBR1, arm64::TCR],
            Self::Radix(_) => &[powerpc::PIDR],
            Self::BookE(_) => &[powerpc::SPRG3],
        }
    }

    pub(crate) fn translate(self, ram: &Ram, [first, second, third]: [u64; 3], address: u64) -> Option<u64> {
        match self {
            Self::X86_64 => x86_64::translate(ram, first, second, address),
            Self::Arm64 => arm64::translate(ram, [first, second], third, address),
            Self::Radix(process_table) => powerpc::translate_radix(ram, process_table, first, address),
            Self::BookE(tables) => tables.translate(ram, first, address),
        }
    }

    /// Fills in what only a running kernel shows, given the registers of its first task. Returns `None` if the kernel's
    /// tables are not where they should be.
    pub fn completed(self, ram: &Ram, registers: &[u64]) -> Option<(Self, AddressSpace)> {
        let mmu = match self {
            Self::BookE(tables) => Self::BookE(tables.completed(ram, Registers::get(registers, powerpc::SPRG3))?),
            other => other,
        };
        Some((mmu, AddressSpace::of(mmu, registers)))
    }
}

#[cfg(test)]
mod tests;
