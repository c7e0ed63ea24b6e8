//! A virtio block device, by the legacy interface that every Linux has a driver for. It serves each request at once, on
//! the thread of the vCPU that announced it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use kvm_ioctls::VmFd;
use virtio_queue::{DescriptorChain, Queue, QueueT};
use vm_memory::GuestMemoryMmap;

use crate::Error;
use crate::arch::layout::PAGE;
use crate::memory::Ram;

const SECTOR: u64 = 512;
const QUEUE_SIZE: u16 = 128;
/// Linux asks for no more than 4 MiB at a time.
const LARGEST_REQUEST: usize = 64 << 20;

// Registers.
const FEATURES: u16 = 0;
const QUEUE_PAGE: u16 = 8;
const QUEUE_LEN: u16 = 12;
const QUEUE_SELECT: u16 = 14;
const NOTIFY: u16 = 16;
const STATUS: u16 = 18;
const INTERRUPT: u16 = 19;
const CONFIGURATION: u16 = 20;

const HAS_SEGMENT_LIMIT: u32 = 1 << 2;
const IS_READ_ONLY: u32 = 1 << 5;
const CAN_FLUSH: u32 = 1 << 9;

// Requests, and their results.
const READ: u32 = 0;
const WRITE: u32 = 1;
const FLUSH: u32 = 4;
const DONE: u8 = 0;
const FAILED: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// A disk for a machine.
pub struct Disk {
    /// A raw image, or a block device. Its last part of a sector is left out.
    pub file: File,
    /// Whether the guest may not write to it.
    pub read_only: bool,
}

pub struct Block {
    disk: Disk,
    sectors: u64,
    ram: Ram,
    irq: u32,
    queue: Queue,
    page: u32,
    selected: u16,
    status: u8,
    interrupt: u8,
}

impl Block {
    pub fn new(mut disk: Disk, ram: &Ram, irq: u32) -> Result<Self, Error> {
        let sectors = disk.file.seek(SeekFrom::End(0)).map_err(Error::system("find the size of a disk"))? / SECTOR;
        let queue = Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        Ok(Self { disk, sectors, ram: ram.clone(), irq, queue, page: 0, selected: 0, status: 0, interrupt: 0 })
    }

    pub fn read(&mut self, vm: &VmFd, offset: u16) -> u32 {
        match offset {
            FEATURES => HAS_SEGMENT_LIMIT | CAN_FLUSH | if self.disk.read_only { IS_READ_ONLY } else { 0 },
            QUEUE_PAGE if self.selected == 0 => self.page,
            QUEUE_LEN if self.selected == 0 => QUEUE_SIZE.into(),
            STATUS => self.status.into(),
            INTERRUPT => {
                _ = vm.set_irq_line(self.irq, false);
                std::mem::take(&mut self.interrupt).into()
            }
            // The capacity, a limit that there is none of, and how many segments fit beside a head and a result.
            CONFIGURATION..36 => {
                ((u128::from(self.sectors) | u128::from(QUEUE_SIZE - 2) << 96) >> (8 * (offset - CONFIGURATION))) as u32
            }
            _ => 0,
        }
    }

    pub fn write(&mut self, vm: &VmFd, offset: u16, value: u32) {
        match offset {
            QUEUE_PAGE if self.selected == 0 => self.place_queue(value),
            QUEUE_SELECT => self.selected = value as u16,
            STATUS if value as u8 == 0 => {
                self.place_queue(0);
                self.status = 0;
                self.read(vm, INTERRUPT);
            }
            STATUS => self.status = value as u8,
            NOTIFY if self.serve_queue() => {
                self.interrupt = 1;
                _ = vm.set_irq_line(self.irq, true);
            }
            _ => {}
        }
    }

    /// The descriptors, then the available ring, and on a page of its own the used ring.
    fn place_queue(&mut self, page: u32) {
        let (descriptors, size) = (u64::from(page) * PAGE, u64::from(QUEUE_SIZE));
        let available = descriptors + 16 * size;
        let used = (available + 6 + 2 * size).next_multiple_of(PAGE);
        let halves = |address: u64| (Some(address as u32), Some((address >> 32) as u32));
        self.queue.reset();
        self.queue.set_desc_table_address(halves(descriptors).0, halves(descriptors).1);
        self.queue.set_avail_ring_address(halves(available).0, halves(available).1);
        self.queue.set_used_ring_address(halves(used).0, halves(used).1);
        self.queue.set_ready(page != 0);
        self.page = page;
    }

    /// Says whether it served anything. A guest that goes on adding requests has to announce them again.
    fn serve_queue(&mut self) -> bool {
        let (ram, mut served) = (self.ram.clone(), 0);
        while served < QUEUE_SIZE
            && self.queue.is_valid(ram.backing())
            && let Some(chain) = self.queue.pop_descriptor_chain(ram.backing())
        {
            let (head, written) = (chain.head_index(), self.serve(chain, ram.backing()).unwrap_or(0));
            _ = self.queue.add_used(ram.backing(), head, written as u32);
            served += 1;
        }
        served > 0
    }

    /// Says how many bytes it gave the guest; `None` if the request is not one.
    fn serve(&mut self, chain: DescriptorChain<&GuestMemoryMmap>, memory: &GuestMemoryMmap) -> Option<usize> {
        let (mut from_guest, mut to_guest) = (chain.clone().reader(memory).ok()?, chain.writer(memory).ok()?);
        let mut head = [0; 16];
        from_guest.read_exact(&mut head).ok()?;
        let mut result = to_guest.split_at(to_guest.available_bytes().checked_sub(1)?).ok()?;
        let (kind, sector) = (u128::from_le_bytes(head) as u32, (u128::from_le_bytes(head) >> 64) as u64);
        let outcome = match kind {
            READ => self
                .seek(sector, to_guest.available_bytes())
                .and_then(|len| io::copy(&mut (&self.disk.file).take(len), &mut to_guest)),
            WRITE if !self.disk.read_only => self
                .seek(sector, from_guest.available_bytes())
                .and_then(|_| io::copy(&mut from_guest, &mut self.disk.file)),
            FLUSH => self.disk.file.sync_data().map(|()| 0),
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        let status = outcome.map_or(if matches!(kind, READ | WRITE | FLUSH) { FAILED } else { UNSUPPORTED }, |_| DONE);
        result.write_all(&[status]).ok().map(|()| to_guest.bytes_written() + 1)
    }

    /// Fails unless `len` bytes at `sector` are within the disk.
    fn seek(&mut self, sector: u64, len: usize) -> io::Result<u64> {
        if len > LARGEST_REQUEST || sector > self.sectors || len as u64 > (self.sectors - sector) * SECTOR {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.disk.file.seek(SeekFrom::Start(sector * SECTOR)).map(|_| len as u64)
    }
}
