//! The PC's I/O ports: which device is where, and the registers that only a PC has.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;

use super::layout;
use crate::devices::Devices;
use crate::devices::bus::{Bus, BusDevice, Effect, NO_DEVICE};
use crate::devices::interrupt::{KvmInterruptLine, SharedLine};
use crate::devices::pci::PciBus;
use crate::devices::serial::SerialPort;
use crate::devices::virtio::VirtioDevice;
use crate::devices::virtio::legacy_pci::LegacyPci;
use crate::devices::virtio::queues::Queues;
use crate::memory::Ram;
use crate::{Error, Stop, lock};

const I8042_RESET_COMMAND: u8 = 0xfe;

// The offsets of ACPI's PM1 registers from the status register.
const PM1_STATUS: u64 = 0;
const PM1_ENABLE: u64 = 2;
const PM1_CONTROL: u64 = (layout::PM1_CONTROL - layout::PM1_EVENT) as u64;
/// In PM1 control: the machine is in ACPI mode.
const SCI_ENABLED: u32 = 1;
const SLEEP_TYPE_SHIFT: u32 = 10;
const SLEEP_TYPE: u32 = 7 << SLEEP_TYPE_SHIFT;
const SLEEP_ENABLE: u32 = 1 << 13;

// The fields of PCI's configuration address.
const PCI_ENABLE: u32 = 1 << 31;
const PCI_BUS_AND_FUNCTION: u32 = 0x00ff_0700;
const PCI_DEVICE_SHIFT: u32 = 11;
const PCI_DEVICE: u32 = 0x1f << PCI_DEVICE_SHIFT;
const PCI_REGISTER: u32 = 0xfc;

fn ports(first: u16, count: u16) -> Range<u64> {
    u64::from(first)..u64::from(first + count)
}

/// Makes the machine's devices. Also returns the queues of the virtio devices, which the I/O thread must serve.
pub fn attach_devices(
    vm: &Arc<VmFd>,
    ram: &Ram,
    virtio_devices: Vec<Box<dyn VirtioDevice>>,
) -> Result<(Devices, Vec<Arc<Queues>>), Error> {
    let serial = Arc::new(SerialPort::new(vm, layout::SERIAL_IRQ)?);
    let mut bus = Bus::default();
    bus.insert(ports(layout::SERIAL, layout::SERIAL_PORTS), serial.clone());
    bus.insert(ports(layout::I8042_COMMAND, 1), Arc::new(KeyboardController));
    bus.insert(ports(layout::RESET, 1), Arc::new(ResetRegister));
    bus.insert(ports(layout::PM1_EVENT, layout::PM1_PORTS), Arc::new(PowerManagement::default()));

    let mut pci = PciBus::default();
    let mut queues = Vec::new();
    let mut first_port = layout::PCI_PORTS.start;
    let lines = layout::PCI_IRQS.map(|irq| (irq, SharedLine::new(KvmInterruptLine { vm: vm.clone(), irq })));
    for (number, device) in virtio_devices.into_iter().enumerate() {
        let (irq, ref line) = lines[number % lines.len()];
        let transport = LegacyPci::new(device, ram.for_devices(), Box::new(line.for_device(number)))?;
        pci.add(transport.identity(), first_port..first_port + layout::PCI_PORTS_EACH, irq);
        queues.push(transport.queues());
        bus.insert(ports(first_port, layout::PCI_PORTS_EACH), Arc::new(transport));
        first_port += layout::PCI_PORTS_EACH;
    }
    // A machine with nothing on its PCI bus has no such bus.
    if !queues.is_empty() {
        let address = Arc::new(PciAddress::default());
        bus.insert(ports(layout::PCI_ADDRESS, 1), address.clone());
        bus.insert(ports(layout::PCI_DATA, 4), Arc::new(PciData { address, bus: Mutex::new(pci) }));
    }
    Ok((Devices { bus, serial }, queues))
}

/// The command port of a keyboard controller that can only reset the machine.
struct KeyboardController;

impl BusDevice for KeyboardController {
    /// The controller is always idle, so that a kernel that is about to reset does not wait for it.
    fn read(&self, _: u64) -> u32 {
        0
    }

    fn write(&self, _: u64, value: u32) -> Effect {
        if value as u8 == I8042_RESET_COMMAND { Effect::Stop(Stop::Reset) } else { Effect::None }
    }
}

struct ResetRegister;

impl BusDevice for ResetRegister {
    fn read(&self, _: u64) -> u32 {
        NO_DEVICE
    }

    fn write(&self, _: u64, value: u32) -> Effect {
        if value as u8 & layout::RESET_VALUE == layout::RESET_VALUE { Effect::Stop(Stop::Reset) } else { Effect::None }
    }
}

/// ACPI's PM1 registers, through which the guest powers the machine off.
#[derive(Default)]
struct PowerManagement {
    /// This has no effect, but ACPI checks that it reads back.
    enable: AtomicU16,
}

impl BusDevice for PowerManagement {
    fn read(&self, offset: u64) -> u32 {
        match offset {
            PM1_STATUS => 0,
            PM1_ENABLE => self.enable.load(Ordering::Relaxed).into(),
            PM1_CONTROL => SCI_ENABLED,
            _ => NO_DEVICE,
        }
    }

    fn write(&self, offset: u64, value: u32) -> Effect {
        let soft_off = SLEEP_ENABLE | u32::from(layout::SLEEP_TYPE_OFF) << SLEEP_TYPE_SHIFT;
        match offset {
            PM1_ENABLE => self.enable.store(value as u16, Ordering::Relaxed),
            PM1_CONTROL if value & (SLEEP_ENABLE | SLEEP_TYPE) == soft_off => return Effect::Stop(Stop::PowerOff),
            _ => {}
        }
        Effect::None
    }
}

/// The port that selects a PCI configuration register.
#[derive(Default)]
struct PciAddress(AtomicU32);

struct Selection {
    device: usize,
    register: u8,
}

impl PciAddress {
    /// Returns `None` unless function 0 of a device on bus 0 is selected.
    fn selection(&self) -> Option<Selection> {
        let address = self.0.load(Ordering::Relaxed);
        (address & (PCI_ENABLE | PCI_BUS_AND_FUNCTION) == PCI_ENABLE).then_some(Selection {
            device: ((address & PCI_DEVICE) >> PCI_DEVICE_SHIFT) as usize,
            register: (address & PCI_REGISTER) as u8,
        })
    }
}

impl BusDevice for PciAddress {
    fn read(&self, _: u64) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    fn write(&self, _: u64, value: u32) -> Effect {
        self.0.store(value, Ordering::Relaxed);
        Effect::None
    }
}

/// The four ports that give the bytes of the selected register.
struct PciData {
    address: Arc<PciAddress>,
    bus: Mutex<PciBus>,
}

impl BusDevice for PciData {
    fn read(&self, offset: u64) -> u32 {
        let Some(Selection { device, register }) = self.address.selection() else { return NO_DEVICE };
        lock(&self.bus).read(device, register).map_or(NO_DEVICE, |value| value >> (8 * offset))
    }

    fn write(&self, offset: u64, value: u32) -> Effect {
        if offset == 0
            && let Some(Selection { device, register }) = self.address.selection()
        {
            lock(&self.bus).write(device, register, value);
        }
        Effect::None
    }
}
