//! A running kernel's memory.

use crate::{Arch, DataModel};

/// A running kernel's virtual memory. Nothing that is read from it is trusted.
pub trait Memory {
    /// Fills `into` from `address`. Returns `None` if any of those bytes is not mapped.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;
}

/// Reads values from a [`Memory`] in the guest's byte order and word size. An unmapped address gives `None`.
pub struct MemoryReader<'a, M: ?Sized> {
    memory: &'a M,
    model: DataModel,
}

impl<'a, M: Memory + ?Sized> MemoryReader<'a, M> {
    /// Makes a reader for a kernel that has this data model.
    #[inline]
    pub fn new(memory: &'a M, model: DataModel) -> Self {
        Self { memory, model }
    }

    /// Reads `N` bytes.
    #[inline]
    pub fn read_array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.memory.read(address, &mut bytes)?;
        Some(bytes)
    }

    #[inline]
    fn read_integer<const N: usize>(&self, address: u64) -> Option<u64> {
        self.model.byte_order.read(&self.read_array::<N>(address)?, 0, N)
    }

    /// Reads a 16-bit integer.
    pub fn read_u16(&self, address: u64) -> Option<u16> {
        self.read_integer::<2>(address).map(|value| value as u16)
    }

    /// Reads a 32-bit integer.
    #[inline]
    pub fn read_u32(&self, address: u64) -> Option<u32> {
        self.read_integer::<4>(address).map(|value| value as u32)
    }

    /// Reads a 64-bit integer.
    #[inline]
    pub fn read_u64(&self, address: u64) -> Option<u64> {
        self.read_integer::<8>(address)
    }

    /// Reads a pointer or an `unsigned long`.
    #[inline]
    pub fn read_word(&self, address: u64) -> Option<u64> {
        if self.model.word_size == size_of::<u32>() {
            self.read_u32(address).map(u64::from)
        } else {
            self.read_u64(address)
        }
    }

    /// Returns the address of the code that a `pointer` to a function stands for.
    pub(crate) fn code_address(&self, arch: &dyn Arch, pointer: u64) -> u64 {
        if arch.has_function_descriptors() { self.read_word(pointer).unwrap_or(0) } else { pointer }
    }

    /// Reads `len` bytes. The guest chooses most lengths, so one that is above `max_len` gives `None`.
    pub fn read_block(&self, address: u64, len: u64, max_len: u64) -> Option<Vec<u8>> {
        if len > max_len {
            return None;
        }
        let mut bytes = vec![0; len as usize];
        self.memory.read(address, &mut bytes)?;
        Some(bytes)
    }

    /// Reads a C string. It ends at its NUL, at the first byte that is not mapped, or after `max_len` bytes.
    pub fn read_string(&self, address: u64, max_len: u64) -> String {
        let mut bytes = Vec::new();
        for offset in 0..max_len {
            match self.read_array(address.wrapping_add(offset)) {
                None | Some([0]) => break,
                Some([byte]) => bytes.push(byte),
            }
        }
        String::from_utf8_lossy(&bytes).into()
    }
}
