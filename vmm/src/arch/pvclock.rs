//! kvmclock's per-vCPU record, from which the guest turns its TSC into nanoseconds.

use crate::PhysAddr;
use crate::memory::Ram;

/// Holds the record's address, and in bit 0 whether KVM keeps it up to date.
pub const MSR_SYSTEM_TIME: u32 = 0x4b56_4d01;
const TSC_STABLE: u8 = 1;

/// A straight line from TSC to time.
#[derive(Clone, Copy)]
pub struct Line {
    tsc: u64,
    nanos: u64,
    multiplier: u32,
    shift: i8,
    flags: u8,
}

impl Line {
    pub fn read(ram: &Ram, record: PhysAddr) -> Option<Self> {
        let [a, b, c, d, shift, flags, ..] = ram.load(record + 24)?.to_le_bytes();
        let (multiplier, shift) = (u32::from_le_bytes([a, b, c, d]), shift.cast_signed());
        // The guest can write here too.
        (multiplier != 0 && shift.unsigned_abs() < 32).then_some(())?;
        Some(Self { tsc: ram.load(record + 8)?, nanos: ram.load(record + 16)?, multiplier, shift, flags })
    }

    /// The guest is paused, but perhaps halfway through reading the record: the new version makes it start again.
    pub fn write(self, ram: &Ram, record: PhysAddr) -> Option<()> {
        let version = (ram.load(record)? as u32 | 1).wrapping_add(1);
        let scale =
            u64::from(self.multiplier) | u64::from(self.shift.cast_unsigned()) << 32 | u64::from(self.flags) << 40;
        ram.write(record, [version.into(), self.tsc, self.nanos, scale].map(u64::to_le_bytes).as_flattened())
    }

    /// Whether all vCPUs have the same TSC and the same line.
    pub fn is_shared(self) -> bool {
        self.flags & TSC_STABLE != 0
    }

    /// The line that meets this one at `tsc`, and is 2 to the power `steeper` times as steep.
    pub fn bent(self, tsc: u64, steeper: i8) -> Self {
        let ticks = tsc.saturating_sub(self.tsc);
        let scaled = if self.shift < 0 { ticks >> -self.shift } else { ticks << self.shift };
        let nanos = self.nanos.wrapping_add(((u128::from(scaled) * u128::from(self.multiplier)) >> 32) as u64);
        Self { tsc, nanos, shift: self.shift + steeper, ..self }
    }
}
