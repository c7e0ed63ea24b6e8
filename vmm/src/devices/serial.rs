//! The 16550 UART that the guest's console is on.

use std::io;
use std::sync::Mutex;

use kvm_ioctls::VmFd;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::bus::{BusDevice, Effect};
use crate::{Error, lock};

// The offsets of the registers.
const DATA: u8 = 0;
const MODEM_CONTROL: u8 = 4;
const LINE_STATUS: u8 = 5;

/// In the line status register: there is input, and its next byte stands for a break.
const LSR_DATA_READY: u8 = 1;
const LSR_BREAK: u8 = 1 << 4;
/// In the modem control register: a spare output line.
const MCR_OUT1: u8 = 1 << 2;
/// In the interrupt enable register: interrupt when input arrives.
const IER_DATA_AVAILABLE: u8 = 1;
/// In the modem control register: the interrupt line is connected.
const MCR_OUT2: u8 = 1 << 3;
const MCR_LOOPBACK: u8 = 1 << 4;

struct EdgeInterrupt(EventFd);

impl Trigger for EdgeInterrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

struct Uart {
    serial: Serial<EdgeInterrupt, NoEvents, Vec<u8>>,
    /// Whether the first byte in the FIFO stands for a break.
    has_break: bool,
}

pub struct SerialPort(Mutex<Uart>);

impl SerialPort {
    pub fn new(vm: &VmFd, irq: u32) -> Result<Self, Error> {
        let event = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::system("make the serial interrupt"))?;
        vm.register_irqfd(&event, irq).map_err(Error::system("connect the serial interrupt"))?;
        Ok(Self(Mutex::new(Uart { serial: Serial::new(EdgeInterrupt(event), Vec::new()), has_break: false })))
    }

    /// Whether the guest's driver has asked to be interrupted for input.
    pub fn is_open(&self) -> bool {
        let state = lock(&self.0).serial.state();
        state.interrupt_enable & IER_DATA_AVAILABLE != 0 && state.modem_control & (MCR_OUT2 | MCR_LOOPBACK) == MCR_OUT2
    }

    /// Queues as many of `bytes` as the FIFO has room for, and returns how many that was.
    pub fn send_input(&self, bytes: &[u8]) -> usize {
        lock(&self.0).serial.enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    /// Queues a break and then `byte`, if the FIFO is empty. Returns whether it has.
    pub fn send_break_and(&self, byte: u8) -> bool {
        let Uart { serial, has_break } = &mut *lock(&self.0);
        if serial.read(LINE_STATUS) & LSR_DATA_READY != 0 {
            return false;
        }
        // A UART receives a break as a zero byte.
        *has_break = serial.enqueue_raw_bytes(&[0, byte]).is_ok_and(|count| count > 0);
        *has_break
    }
}

impl BusDevice for SerialPort {
    fn read(&self, offset: u64) -> u32 {
        let Uart { serial, has_break } = &mut *lock(&self.0);
        let mut value = serial.read(offset as u8);
        match offset as u8 {
            LINE_STATUS if *has_break => value |= LSR_BREAK,
            DATA => *has_break = false,
            _ => {}
        }
        value.into()
    }

    fn write(&self, offset: u64, value: u32) -> Effect {
        let serial = &mut lock(&self.0).serial;
        let raises_out1 = offset as u8 == MODEM_CONTROL && value as u8 & !serial.read(MODEM_CONTROL) & MCR_OUT1 != 0;
        // This fails only if the interrupt's counter is full, and then the interrupt is pending anyway.
        _ = serial.write(offset as u8, value as u8);
        if raises_out1 {
            return Effect::ConsoleSignal;
        }
        serial.writer_mut().pop().map_or(Effect::None, Effect::Console)
    }
}
