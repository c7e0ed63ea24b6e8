//! The parts of a machine that all its threads share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use kvm_ioctls::{VcpuFd, VmFd};

use crate::arch::machine;
use crate::devices::Devices;
use crate::gate::Gate;
use crate::memory::Ram;
use crate::slots::MemorySlots;
use crate::{Error, Paused, PhysAddr, Stop, VcpuHandle, lock};

/// A handle on a machine, for any thread.
pub struct Vm {
    pub(crate) fd: Arc<VmFd>,
    pub(crate) gate: Gate,
    /// These come before the memory, which can be freed only once they are gone.
    pub(crate) devices: Devices,
    pub(crate) ram: Ram,
    pub(crate) memory_slots: Mutex<MemorySlots>,
    pub(crate) cpus: u16,
    pub(crate) disk_requests: Arc<AtomicU64>,
    pub(crate) prefaults_ram: AtomicBool,
    /// An extra vCPU that never runs; see [`crate::arch::step::prepare_machine`].
    pub(crate) spare_vcpu: OnceLock<Option<VcpuFd>>,
}

impl Vm {
    pub(crate) fn memory_slots(&self) -> MutexGuard<'_, MemorySlots> {
        lock(&self.memory_slots)
    }

    /// Gets every vCPU out of the guest, and keeps it out until the result is dropped.
    pub fn pause(&self) -> Paused<'_> {
        self.gate.pause()
    }

    /// Gets every vCPU out of the guest and keeps it out, or ends such a hold.
    pub fn set_held(&self, is_held: bool) {
        if is_held {
            self.gate.set_held(true);
            drop(self.pause());
        } else {
            self.notify_guest_of_pause();
            self.gate.set_held(false);
        }
    }

    /// Whether the machine is being held.
    pub fn is_held(&self) -> bool {
        self.gate.is_held()
    }

    /// Starts or ends a wait that is like a hold, and independent of one.
    pub fn set_throttled(&self, throttled: bool) {
        let _paused = self.pause();
        if !throttled {
            self.notify_guest_of_pause();
        }
        self.gate.set_throttled(throttled);
    }

    /// Tells the guest that it was stopped, so that its watchdogs do not take the wait for a lockup.
    pub fn notify_guest_of_pause(&self) {
        let paused = self.pause();
        for cpu in 0..self.cpus {
            if let Err(error) = paused.with_vcpu(cpu.into(), machine::notify_of_pause) {
                tracing::warn!("{error}");
            }
        }
    }

    /// Makes the next call of [`crate::Monitor::tick`] come at once.
    pub fn request_tick(&self) {
        self.gate.request_tick();
    }

    /// The number of vCPUs.
    pub fn cpus(&self) -> u16 {
        self.cpus
    }

    /// A handle on one vCPU. Panics if there is no such vCPU.
    pub fn vcpu(&self, index: u16) -> VcpuHandle<'_> {
        assert!(index < self.cpus);
        VcpuHandle { vm: self, index }
    }

    /// Reads physical memory, as the guest would find it with no probe in it.
    pub fn read(&self, address: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.ram.read(address, into)
    }

    /// Ends the run, unless it has ended already.
    pub fn stop(&self) {
        self.gate.stop(Stop::Requested);
    }

    /// Whether the run has ended.
    pub fn has_stopped(&self) -> bool {
        self.gate.has_stopped()
    }

    /// Gives the serial port as many of `bytes` as it has room for, and returns how many that was.
    pub fn send_console_input(&self, bytes: &[u8]) -> usize {
        self.devices.serial.send_input(bytes)
    }

    /// Sends a break and then `key` on the console, which Linux takes as a SysRq. Returns `false` if earlier input is
    /// still waiting, in which case nothing is sent.
    pub fn send_sysrq(&self, key: u8) -> bool {
        self.devices.serial.send_break_and(key)
    }

    /// The number of requests that the guest's disks and writable shares have served.
    pub fn disk_requests(&self) -> u64 {
        self.disk_requests.load(Ordering::Relaxed)
    }

    /// Whether the guest has asked to be interrupted for console input. A driver drops what was typed before that.
    pub fn console_is_open(&self) -> bool {
        self.devices.serial.is_open()
    }

    /// Starts or stops reporting to [`crate::Monitor::register_write`] the write that Linux makes as each CPU starts.
    pub fn watch_kernel_start(&self, on: bool) -> Result<(), Error> {
        machine::watch_kernel_start(&self.fd, on)
    }
}
