//! Virtio devices, and the parts that carry their requests.
//!
//! A [`VirtioDevice`] only serves requests. Its [`queues::Queues`] take those from guest memory and give back the
//! results. A transport, [`legacy_pci::LegacyPci`], is the registers through which the guest's driver sets the queues
//! up and announces requests. The [`io_thread::IoThread`] waits for those announcements, and runs the device.

pub mod block;
pub mod io_thread;
pub mod legacy_pci;
#[cfg(test)]
mod mock;
pub mod queues;
pub mod share;

use virtio_queue::{Reader, Writer};

use crate::Error;

/// The buffers of one descriptor chain. They are known to be in guest memory, but their sizes and contents are
/// untrusted, and the guest can change the contents at any time.
pub struct Request<'a> {
    pub from_guest: Reader<'a>,
    pub to_guest: Writer<'a>,
}

/// A virtio device, apart from its transport.
///
/// All methods but [`Self::serve`] describe the device, and are called once, before the machine runs.
pub trait VirtioDevice: Send {
    /// One of the `VIRTIO_ID_*` numbers.
    fn device_type(&self) -> u32;

    /// The feature bits that the device offers.
    fn features(&self) -> u64;

    /// The size of each queue, which must be a power of two.
    fn queue_sizes(&self) -> &[u16];

    /// The device-specific configuration space.
    fn config(&self) -> Vec<u8>;

    /// Serves one request from queue number `queue`, and returns how many bytes it wrote for the guest. An error
    /// stops the machine, so a request that is merely wrong is none.
    ///
    /// This runs on the I/O thread, under the process's seccomp filter. It may block, which delays the other devices.
    fn serve(&mut self, queue: usize, request: Request<'_>) -> Result<u32, Error>;
}
