//! Virtio's legacy PCI transport, which every Linux has a driver for. Its registers are a range of I/O ports.

use std::sync::{Arc, Mutex};

use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_TRANS_ID_BLOCK};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::VirtioDevice;
use super::queues::{QueueAddresses, Queues};
use crate::devices::bus::{BusDevice, Effect};
use crate::devices::interrupt::InterruptLine;
use crate::devices::pci::PciIdentity;
use crate::{Error, lock};

// The offsets of the registers.
pub(super) const DEVICE_FEATURES: u64 = 0;
pub(super) const QUEUE_PAGE: u64 = 8;
pub(super) const QUEUE_SIZE: u64 = 12;
pub(super) const QUEUE_SELECT: u64 = 14;
pub(super) const QUEUE_NOTIFY: u64 = 16;
pub(super) const STATUS: u64 = 18;
pub(super) const INTERRUPT_STATUS: u64 = 19;
pub(super) const CONFIG: u64 = 20;

const VIRTIO_VENDOR: u16 = 0x1af4;
/// A legacy driver accepts any device id from 0x1000 to this, and takes the device's type from the subsystem id.
const LAST_LEGACY_DEVICE_ID: u16 = 0x103f;
const CLASS_STORAGE: u8 = 1;
const CLASS_OTHER: u8 = 0xff;

/// The unit of [`QUEUE_PAGE`], whatever the guest's page size.
pub(super) const QUEUE_PAGE_SIZE: u64 = 4096;
pub(super) const DESCRIPTOR_SIZE: u64 = 16;

/// A legacy queue is the descriptors, then the available ring, and then on a new page the used ring.
pub(super) fn queue_addresses(page: u32, size: u16) -> QueueAddresses {
    let descriptors = u64::from(page) * QUEUE_PAGE_SIZE;
    let available = descriptors + DESCRIPTOR_SIZE * u64::from(size);
    // The available ring has three 16-bit fields besides its entries.
    let available_end = available + 2 * (3 + u64::from(size));
    QueueAddresses {
        descriptors: GuestAddress(descriptors),
        available: GuestAddress(available),
        used: GuestAddress(available_end.next_multiple_of(QUEUE_PAGE_SIZE)),
    }
}

/// The registers that read back what the driver wrote.
struct Registers {
    selected_queue: usize,
    /// The page that each queue starts on, or 0 if the queue is off.
    queue_pages: Vec<u32>,
    status: u8,
}

pub struct LegacyPci {
    // The device's description is copied, so that reading it does not wait for I/O.
    device_type: u32,
    features: u32,
    queue_sizes: Vec<u16>,
    config: Vec<u8>,
    registers: Mutex<Registers>,
    queues: Arc<Queues>,
}

impl LegacyPci {
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: GuestMemoryMmap,
        line: Box<dyn InterruptLine>,
    ) -> Result<Self, Error> {
        let queue_sizes = device.queue_sizes().to_vec();
        Ok(Self {
            device_type: device.device_type(),
            // This transport has only the first 32 features.
            features: device.features() as u32,
            config: device.config(),
            registers: Mutex::new(Registers { selected_queue: 0, queue_pages: vec![0; queue_sizes.len()], status: 0 }),
            queue_sizes,
            queues: Arc::new(Queues::new(device, memory, line)?),
        })
    }

    pub fn identity(&self) -> PciIdentity {
        let (device, class) = match self.device_type {
            VIRTIO_ID_BLOCK => (VIRTIO_TRANS_ID_BLOCK as u16, CLASS_STORAGE),
            _ => (LAST_LEGACY_DEVICE_ID, CLASS_OTHER),
        };
        PciIdentity { vendor: VIRTIO_VENDOR, device, class, subsystem: self.device_type as u16 }
    }

    /// The queues, which the I/O thread must be given.
    pub fn queues(&self) -> Arc<Queues> {
        self.queues.clone()
    }

    /// Bytes past the end of the configuration read as 0.
    fn read_config(&self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.config.get(offset + index).copied().unwrap_or(0)))
    }

    fn place_selected_queue(&self, page: u32) {
        let mut registers = lock(&self.registers);
        let index = registers.selected_queue;
        let Some(&size) = self.queue_sizes.get(index) else { return };
        registers.queue_pages[index] = page;
        self.queues.place(index, (page != 0).then(|| queue_addresses(page, size)));
    }

    fn set_status(&self, status: u8) {
        let mut registers = lock(&self.registers);
        registers.status = status;
        if status == 0 {
            registers.queue_pages.fill(0);
            self.queues.reset();
        }
    }
}

impl BusDevice for LegacyPci {
    fn read(&self, offset: u64) -> u32 {
        match offset {
            DEVICE_FEATURES => self.features,
            QUEUE_PAGE => {
                let registers = lock(&self.registers);
                registers.queue_pages.get(registers.selected_queue).copied().unwrap_or(0)
            }
            QUEUE_SIZE => self.queue_sizes.get(lock(&self.registers).selected_queue).copied().unwrap_or(0).into(),
            STATUS => lock(&self.registers).status.into(),
            INTERRUPT_STATUS => self.queues.acknowledge_interrupt().into(),
            CONFIG.. => self.read_config((offset - CONFIG) as usize),
            _ => 0,
        }
    }

    fn write(&self, offset: u64, value: u32) -> Effect {
        match offset {
            QUEUE_PAGE => self.place_selected_queue(value),
            QUEUE_SELECT => lock(&self.registers).selected_queue = usize::from(value as u16),
            QUEUE_NOTIFY => self.queues.notify(),
            STATUS => self.set_status(value as u8),
            _ => {}
        }
        Effect::None
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::{Buffer, Driver, MEMORY_SIZE, MockDevice};
    use super::*;

    #[test]
    fn registers_describe_the_device() {
        let driver = Driver::new(MockDevice::default());
        let transport = &driver.transport;
        assert_eq!(transport.read(DEVICE_FEATURES), 0b101);
        assert_eq!([CONFIG, CONFIG + 3, CONFIG + 40].map(|offset| transport.read(offset)), [0x0403_0201, 0x0504, 0]);
        for (queue, size) in [(0, 8), (1, 4), (2, 0), (0xffff, 0)] {
            transport.write(QUEUE_SELECT, queue);
            assert_eq!(transport.read(QUEUE_SIZE), size);
        }
        transport.write(QUEUE_PAGE, 7);
        assert_eq!(transport.read(QUEUE_PAGE), 0, "the selected queue does not exist");
    }

    #[test]
    fn notification_does_no_io_and_completion_interrupts_once() {
        let mut driver = Driver::new(MockDevice::default());
        let request = driver.submit(1, b"hello", 8);
        assert!(driver.completed(1).is_empty());
        assert!(!driver.take_interrupt());

        driver.queues().serve_announced().unwrap();
        assert_eq!(driver.completed(1), [5]);
        assert_eq!(driver.reply(&request), b"hello\0\0\0");
        assert!(driver.take_interrupt());
        assert!(!driver.take_interrupt());
    }

    #[test]
    fn reset_withdraws_the_interrupt_and_turns_the_queues_off() {
        let mut driver = Driver::new(MockDevice::default());
        driver.call(b"one", 3);
        let dropped = driver.submit(0, b"two", 3);
        driver.transport.write(STATUS, 0);
        driver.queues().serve_announced().unwrap();
        assert_eq!(driver.reply(&dropped), [0; 3]);
        assert_eq!(driver.transport.read(QUEUE_PAGE), 0);
        assert!(!driver.take_interrupt());
    }

    #[test]
    fn buffer_outside_memory_is_given_back_unused_and_the_queue_goes_on() {
        let mut driver = Driver::new(MockDevice::default());
        for address in [MEMORY_SIZE - 1, u64::MAX] {
            driver.submit_chain(0, &[Buffer { address, len: 2, is_for_reply: true }]);
        }
        assert_eq!(driver.call(b"ok", 2), b"ok");
        assert_eq!(driver.completed(0), [0, 0, 2]);
    }

    #[test]
    fn queue_outside_memory_is_not_served() {
        let driver = Driver::new(MockDevice::calling(|| panic!("there is no request")));
        driver.transport.write(QUEUE_PAGE, u32::MAX);
        driver.transport.write(QUEUE_NOTIFY, 0);
        driver.queues().serve_announced().unwrap();
        assert!(!driver.take_interrupt());
    }
}
