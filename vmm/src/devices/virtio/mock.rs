//! For tests with no VM: a device to test a transport with, and a guest's driver to test any device with.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryMmap};

use super::legacy_pci::{self, DESCRIPTOR_SIZE, LegacyPci, queue_addresses};
use super::queues::{QueueAddresses, Queues};
use super::{Request, VirtioDevice};
use crate::Error;
use crate::devices::bus::BusDevice;
use crate::devices::interrupt::InterruptLine;

pub const MEMORY_SIZE: u64 = 1 << 20;
/// The queues are below this address, and the buffers above it.
const FIRST_BUFFER: u64 = MEMORY_SIZE / 2;
const PAGES_PER_QUEUE: u32 = 8;

// The offsets of the fields that the available and used rings both have.
const RING_INDEX: u64 = 2;
const RING_ENTRIES: u64 = 4;

/// A device with two queues, which copies each request into its reply.
#[derive(Default)]
pub struct MockDevice {
    before_serving: Option<Box<dyn FnMut() + Send>>,
}

impl MockDevice {
    /// Returns a device that calls `hook` before it serves each request.
    pub fn calling(hook: impl FnMut() + Send + 'static) -> Self {
        Self { before_serving: Some(Box::new(hook)) }
    }
}

impl VirtioDevice for MockDevice {
    fn device_type(&self) -> u32 {
        0xffff
    }

    fn features(&self) -> u64 {
        0b101
    }

    fn queue_sizes(&self) -> &[u16] {
        &[8, 4]
    }

    fn config(&self) -> Vec<u8> {
        vec![1, 2, 3, 4, 5]
    }

    fn serve(&mut self, _: usize, mut request: Request<'_>) -> Result<u32, Error> {
        if let Some(hook) = &mut self.before_serving {
            hook();
        }
        Ok(io::copy(&mut request.from_guest, &mut request.to_guest).unwrap_or(0) as u32)
    }
}

impl InterruptLine for Arc<AtomicBool> {
    fn set_level(&self, asserted: bool) {
        self.store(asserted, Ordering::SeqCst);
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub is_for_reply: bool,
}

struct DriverQueue {
    addresses: QueueAddresses,
    size: u16,
    next_descriptor: u16,
    submitted: u16,
}

/// Drives a device through the legacy transport, as a guest would.
pub struct Driver {
    pub transport: LegacyPci,
    memory: GuestMemoryMmap,
    line: Arc<AtomicBool>,
    queues: Vec<DriverQueue>,
    next_buffer: u64,
}

impl Driver {
    /// Attaches the device, and sets up all its queues.
    pub fn new(device: impl VirtioDevice + 'static) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_SIZE as usize)]).unwrap();
        let line = Arc::new(AtomicBool::new(false));
        let sizes = device.queue_sizes().to_vec();
        let transport = LegacyPci::new(Box::new(device), memory.clone(), Box::new(line.clone())).unwrap();
        let mut queues = Vec::new();
        for (index, size) in (0..).zip(sizes) {
            let page = (index + 1) * PAGES_PER_QUEUE;
            transport.write(legacy_pci::QUEUE_SELECT, index);
            transport.write(legacy_pci::QUEUE_PAGE, page);
            queues.push(DriverQueue { addresses: queue_addresses(page, size), size, next_descriptor: 0, submitted: 0 });
        }
        Self { transport, memory, line, queues, next_buffer: FIRST_BUFFER }
    }

    pub fn queues(&self) -> Arc<Queues> {
        self.transport.queues()
    }

    fn allocate(&mut self, len: usize, is_for_reply: bool) -> Buffer {
        let address = self.next_buffer;
        self.next_buffer += len as u64;
        Buffer { address, len: len as u32, is_for_reply }
    }

    /// Adds a descriptor chain to a queue, and announces it.
    pub fn submit_chain(&mut self, index: usize, buffers: &[Buffer]) {
        let queue = &mut self.queues[index];
        let head = queue.next_descriptor;
        for (position, buffer) in buffers.iter().enumerate() {
            let at = queue.addresses.descriptors.unchecked_add(DESCRIPTOR_SIZE * u64::from(queue.next_descriptor));
            queue.next_descriptor = (queue.next_descriptor + 1) % queue.size;
            let chained = if position + 1 < buffers.len() { VRING_DESC_F_NEXT } else { 0 };
            let writable = if buffer.is_for_reply { VRING_DESC_F_WRITE } else { 0 };
            let flags = (chained | writable) as u16;
            self.memory
                .write_obj(Descriptor::new(buffer.address, buffer.len, flags, queue.next_descriptor), at)
                .unwrap();
        }
        let ring = queue.addresses.available;
        let entry = ring.unchecked_add(RING_ENTRIES + 2 * u64::from(queue.submitted % queue.size));
        self.memory.write_obj(head, entry).unwrap();
        queue.submitted += 1;
        self.memory.store(queue.submitted, ring.unchecked_add(RING_INDEX), Ordering::Release).unwrap();
        self.transport.write(legacy_pci::QUEUE_NOTIFY, index as u32);
    }

    /// Submits a request, and returns the buffer for its reply.
    pub fn submit(&mut self, queue: usize, request: &[u8], reply_len: usize) -> Buffer {
        let input = self.allocate(request.len(), false);
        let reply = self.allocate(reply_len, true);
        self.memory.write_slice(request, GuestAddress(input.address)).unwrap();
        self.submit_chain(queue, &[input, reply]);
        reply
    }

    pub fn reply(&self, buffer: &Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.len as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(buffer.address)).unwrap();
        bytes
    }

    /// Submits a request to queue 0, serves it on this thread, and returns the reply.
    pub fn call(&mut self, request: &[u8], reply_len: usize) -> Vec<u8> {
        let reply = self.submit(0, request, reply_len);
        self.queues().serve_announced().unwrap();
        self.reply(&reply)
    }

    /// The length that the device reported for each request that it has completed. The ring must not have wrapped.
    pub fn completed(&self, queue: usize) -> Vec<u32> {
        let ring = self.queues[queue].addresses.used;
        let count: u16 = self.memory.load(ring.unchecked_add(RING_INDEX), Ordering::Acquire).unwrap();
        let len_of = |entry: u64| {
            let [_head, len]: [u32; 2] = self.memory.read_obj(ring.unchecked_add(RING_ENTRIES + 8 * entry)).unwrap();
            len
        };
        (0..count.into()).map(len_of).collect()
    }

    /// Reads the interrupt status, as a handler would, and checks that the line agrees with it.
    pub fn take_interrupt(&self) -> bool {
        let was_asserted = self.line.load(Ordering::SeqCst);
        assert_eq!(self.transport.read(legacy_pci::INTERRUPT_STATUS), u32::from(was_asserted));
        assert!(!self.line.load(Ordering::SeqCst));
        was_asserted
    }
}
