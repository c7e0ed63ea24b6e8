//! The lines on which devices interrupt the guest.

use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;

use crate::lock;

/// A level-triggered interrupt line, which any thread can drive.
pub trait InterruptLine: Send + Sync {
    fn set_level(&self, asserted: bool);
}

/// An input of the interrupt controller that KVM emulates.
pub struct KvmInterruptLine {
    pub vm: Arc<VmFd>,
    pub irq: u32,
}

impl InterruptLine for KvmInterruptLine {
    fn set_level(&self, asserted: bool) {
        // This fails only on a machine with no interrupt controller.
        _ = self.vm.set_irq_line(self.irq, asserted);
    }
}

/// A line that up to 32 devices drive. It is asserted while any of them asserts it.
pub struct SharedLine<L> {
    line: L,
    /// One bit for each device.
    asserted: Mutex<u32>,
}

impl<L: InterruptLine> SharedLine<L> {
    pub fn new(line: L) -> Arc<Self> {
        Arc::new(Self { line, asserted: Mutex::new(0) })
    }

    /// Returns the line as the device with this number drives it.
    pub fn for_device(self: &Arc<Self>, number: usize) -> impl InterruptLine + use<L> {
        DevicePin { shared: self.clone(), bit: 1 << number }
    }
}

struct DevicePin<L> {
    shared: Arc<SharedLine<L>>,
    bit: u32,
}

impl<L: InterruptLine> InterruptLine for DevicePin<L> {
    fn set_level(&self, asserted: bool) {
        let line = &self.shared.line;
        let mut devices = lock(&self.shared.asserted);
        let before = *devices;
        *devices = if asserted { before | self.bit } else { before & !self.bit };
        if *devices == before {
            return;
        }
        // A kernel without ACPI takes the line to be edge-triggered, so those that still wait need a new edge.
        if !asserted {
            line.set_level(false);
        }
        if *devices != 0 {
            line.set_level(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl InterruptLine for Mutex<Vec<bool>> {
        fn set_level(&self, asserted: bool) {
            lock(self).push(asserted);
        }
    }

    #[test]
    fn device_that_still_waits_when_another_is_served_gets_a_new_edge() {
        let shared = SharedLine::new(Mutex::new(Vec::new()));
        let (first, second) = (shared.for_device(0), shared.for_device(4));
        first.set_level(true);
        second.set_level(true);
        first.set_level(false);
        first.set_level(false);
        second.set_level(false);
        assert_eq!(*lock(&shared.line), [true, true, false, true, false]);
    }
}
