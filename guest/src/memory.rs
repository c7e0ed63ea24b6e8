//! A running kernel's memory.

/// Its virtual memory. Nothing that is read from there is trusted.
pub trait Memory {
    /// Fills `into`; `None` if that is not mapped.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;
}

/// The usual ways of reading it.
pub(crate) trait Read: Memory {
    fn bytes<const N: usize>(&self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(base.wrapping_add(offset), &mut bytes).map(|()| bytes)
    }

    fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.bytes(base, offset).map(u64::from_le_bytes)
    }

    fn half(&self, base: u64, offset: u64) -> Option<u64> {
        self.bytes(base, offset).map(|bytes| u32::from_le_bytes(bytes).into())
    }

    fn block(&self, address: u64, len: u64, limit: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (len <= limit).then_some(len as usize)?];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// Up to its NUL, or to where it cannot be read, and at most `limit` bytes.
    fn string(&self, address: u64, limit: u64) -> String {
        let bytes = (0..limit).map_while(|offset| self.bytes::<1>(address, offset).filter(|&byte| byte != [0]));
        String::from_utf8_lossy(&Vec::from_iter(bytes.flatten())).into()
    }
}

impl<M: Memory + ?Sized> Read for M {}
