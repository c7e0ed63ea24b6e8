//! Routes accesses to the devices that own their addresses.

use std::ops::Range;
use std::sync::Arc;

use crate::Stop;

/// What a write to a device asks of the machine.
#[derive(Debug, PartialEq)]
pub enum Effect {
    None,
    /// The guest has sent this byte to its console.
    Console(u8),
    /// The guest has raised the console's OUT1 line, which no driver uses.
    ConsoleSignal,
    Stop(Stop),
}

/// A device's registers. The methods run on the vCPUs' threads, concurrently, and must not do slow I/O.
///
/// Offsets count from the start of the device's range. An access is up to 32 bits wide, and a narrower one uses the
/// low bits of the value.
pub trait BusDevice: Send + Sync {
    fn read(&self, offset: u64) -> u32;
    fn write(&self, offset: u64, value: u32) -> Effect;
}

/// The value that is read where no device answers.
pub const NO_DEVICE: u32 = u32::MAX;

struct Mapping {
    addresses: Range<u64>,
    device: Arc<dyn BusDevice>,
}

/// One address space of devices. It does not change once the machine runs, so a lookup takes no lock.
#[derive(Default)]
pub struct Bus {
    mappings: Vec<Mapping>,
}

impl Bus {
    /// Panics if another device has any of the addresses.
    pub fn insert(&mut self, addresses: Range<u64>, device: Arc<dyn BusDevice>) {
        let overlaps = |other: &Mapping| other.addresses.start < addresses.end && addresses.start < other.addresses.end;
        assert!(!self.mappings.iter().any(overlaps), "two devices are at {addresses:#x?}");
        self.mappings.push(Mapping { addresses, device });
    }

    fn find(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().find(|mapping| mapping.addresses.contains(&address))
    }

    /// Fills `data` with the register at `address`, least significant byte first, and any further bytes with ones.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        let value = match self.find(address) {
            Some(mapping) => mapping.device.read(address - mapping.addresses.start),
            None => NO_DEVICE,
        };
        data.fill(u8::MAX);
        for (to, byte) in data.iter_mut().zip(value.to_le_bytes()) {
            *to = byte;
        }
    }

    /// Returns `None` if no device has the address.
    pub fn write(&self, address: u64, data: &[u8]) -> Option<Effect> {
        let mapping = self.find(address)?;
        let mut value = [0; size_of::<u32>()];
        for (to, &byte) in value.iter_mut().zip(data) {
            *to = byte;
        }
        Some(mapping.device.write(address - mapping.addresses.start, u32::from_le_bytes(value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device whose answers show what it was asked.
    struct Mirror;

    impl BusDevice for Mirror {
        fn read(&self, offset: u64) -> u32 {
            0x0403_0200 + offset as u32
        }

        fn write(&self, offset: u64, value: u32) -> Effect {
            Effect::Console((value + offset as u32) as u8)
        }
    }

    fn bus() -> Bus {
        let mut bus = Bus::default();
        bus.insert(0x10..0x14, Arc::new(Mirror));
        bus
    }

    #[test]
    fn access_of_any_width_reaches_the_device_with_its_offset() {
        let mut wide = [0; 6];
        bus().read(0x11, &mut wide);
        assert_eq!(wide, [1, 2, 3, 4, 0xff, 0xff]);
        assert_eq!(bus().write(0x13, &[4]), Some(Effect::Console(7)));
        assert_eq!(bus().write(0x13, &[4; 9]), Some(Effect::Console(7)));
    }

    #[test]
    fn address_with_no_device_reads_as_ones_and_takes_no_write() {
        let mut data = [0; 2];
        bus().read(0x14, &mut data);
        assert_eq!(data, [0xff; 2]);
        assert_eq!(bus().write(0xf, &[0]), None);
    }

    #[test]
    #[should_panic = "two devices"]
    fn devices_cannot_overlap() {
        bus().insert(0x13..0x20, Arc::new(Mirror));
    }
}
