//! One PCI bus, with a host bridge and the disks. Nothing on it can be moved.

use kvm_ioctls::VmFd;

use super::block::Block;
use crate::arch::layout::{DISK_IRQS, DISK_PORTS, DISK_PORTS_EACH, PCI_ADDRESS, PCI_DATA};

// Vendor and device, and then class, as their registers hold them.
const HOST_BRIDGE: [u32; 2] = [0x1237_8086, 0x0600_0000];
const VIRTIO_BLOCK: [u32; 2] = [0x1001_1af4, 0x0100_0000];
/// The subsystem says which kind of virtio device it is.
const BLOCK_SUBSYSTEM: u32 = 0x0002_1af4;
const PORTS_AND_BUS_MASTER: u32 = 0b101;
const IS_PORTS: u32 = 1;
const PIN_A: u32 = 1 << 8;
/// The enable bit, and the bus and function numbers.
const NOT_DEVICE_OR_REGISTER: u32 = 0x80ff_0700;

pub struct Bus {
    address: u32,
    /// Each with whether the guest is asking for the size of its ports.
    disks: Vec<(Block, bool)>,
}

impl Bus {
    pub fn new(disks: Vec<Block>) -> Self {
        Self { address: 0, disks: disks.into_iter().map(|disk| (disk, false)).collect() }
    }

    pub fn has_port(port: u16) -> bool {
        port == PCI_ADDRESS || (PCI_DATA..PCI_DATA + 4).contains(&port) || DISK_PORTS.contains(&port)
    }

    /// The device that the address register names, and the offset of its register.
    fn selected(&self) -> Option<(usize, u32)> {
        let is_there = self.address & NOT_DEVICE_OR_REGISTER == 1 << 31 && !self.disks.is_empty();
        Some(((self.address >> 11 & 0x1f) as usize, self.address & 0xfc))
            .filter(|it| is_there && it.0 <= self.disks.len())
    }

    fn configuration(&self) -> Option<u32> {
        let (device, register) = self.selected()?;
        Some(match (device.checked_sub(1), register) {
            (None, 0 | 8) => HOST_BRIDGE[register as usize / 8],
            (Some(_), 0 | 8) => VIRTIO_BLOCK[register as usize / 8],
            (Some(_), 4) => PORTS_AND_BUS_MASTER,
            (Some(disk), 0x10) if self.disks[disk].1 => u32::from(DISK_PORTS_EACH).wrapping_neg() | IS_PORTS,
            (Some(disk), 0x10) => u32::from(DISK_PORTS.start + disk as u16 * DISK_PORTS_EACH) | IS_PORTS,
            (Some(_), 0x2c) => BLOCK_SUBSYSTEM,
            (Some(disk), 0x3c) => PIN_A | DISK_IRQS[disk],
            _ => 0,
        })
    }

    fn disk(&mut self, port: u16) -> Option<(&mut Block, u16)> {
        let offset = port.checked_sub(DISK_PORTS.start)?;
        Some((&mut self.disks.get_mut(usize::from(offset / DISK_PORTS_EACH))?.0, offset % DISK_PORTS_EACH))
    }

    pub fn read(&mut self, vm: &VmFd, port: u16) -> u32 {
        match port {
            PCI_ADDRESS if !self.disks.is_empty() => self.address,
            _ if DISK_PORTS.contains(&port) => self.disk(port).map_or(u32::MAX, |(disk, offset)| disk.read(vm, offset)),
            _ => self.configuration().map_or(u32::MAX, |value| value >> (8 * (port % 4))),
        }
    }

    pub fn write(&mut self, vm: &VmFd, port: u16, value: u32) {
        match (port, self.selected()) {
            (PCI_ADDRESS, _) => self.address = value,
            (PCI_DATA, Some((device @ 1.., 0x10))) => self.disks[device - 1].1 = value >> 16 == 0xffff,
            _ => self.disk(port).into_iter().for_each(|(disk, offset)| disk.write(vm, offset, value)),
        }
    }
}
