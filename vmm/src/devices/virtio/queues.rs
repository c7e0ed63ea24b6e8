//! A device together with its virtqueues. A transport sets them up on a vCPU's thread, and the I/O thread serves them.

use std::sync::Mutex;

use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{Request, VirtioDevice};
use crate::devices::interrupt::InterruptLine;
use crate::{Error, lock};

/// The addresses of the three parts of a virtqueue.
pub struct QueueAddresses {
    pub descriptors: GuestAddress,
    pub available: GuestAddress,
    pub used: GuestAddress,
}

struct State {
    device: Box<dyn VirtioDevice>,
    queues: Vec<Queue>,
}

pub struct Queues {
    /// This is locked while requests are served. So a reset, or a move of a queue, waits for the I/O in progress, and
    /// the device never writes to memory that the driver has taken back. No other access by the guest waits for it.
    state: Mutex<State>,
    memory: GuestMemoryMmap,
    /// This is signalled when the driver announces requests.
    notification: EventFd,
    /// The lock keeps the line at the level that this says.
    interrupt_pending: Mutex<bool>,
    line: Box<dyn InterruptLine>,
}

impl Queues {
    /// The device can reach no memory but `memory`.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: GuestMemoryMmap,
        line: Box<dyn InterruptLine>,
    ) -> Result<Self, Error> {
        let queues = device.queue_sizes().iter().map(|&size| Queue::new(size).expect("the size is a power of two"));
        Ok(Self {
            state: Mutex::new(State { queues: queues.collect(), device }),
            memory,
            notification: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::system("make a device's event"))?,
            interrupt_pending: Mutex::new(false),
            line,
        })
    }

    /// Starts queue number `index` afresh at these addresses, or turns it off. Misaligned addresses leave it off.
    pub fn place(&self, index: usize, addresses: Option<QueueAddresses>) {
        let mut state = lock(&self.state);
        let Some(queue) = state.queues.get_mut(index) else { return };
        queue.reset();
        if let Some(addresses) = addresses {
            let is_aligned = queue.try_set_desc_table_address(addresses.descriptors).is_ok()
                && queue.try_set_avail_ring_address(addresses.available).is_ok()
                && queue.try_set_used_ring_address(addresses.used).is_ok();
            queue.set_ready(is_aligned);
        }
    }

    /// Turns every queue off, and withdraws the interrupt. Requests that have not been started are dropped.
    pub fn reset(&self) {
        lock(&self.state).queues.iter_mut().for_each(Queue::reset);
        self.acknowledge_interrupt();
    }

    /// Wakes the I/O thread.
    pub fn notify(&self) {
        // This fails only if the counter is full, and then the event is signalled anyway.
        _ = self.notification.write(1);
    }

    pub fn notification(&self) -> &EventFd {
        &self.notification
    }

    /// Lowers the interrupt line, and returns whether an interrupt was pending.
    pub fn acknowledge_interrupt(&self) -> bool {
        let mut pending = lock(&self.interrupt_pending);
        self.line.set_level(false);
        std::mem::take(&mut *pending)
    }

    fn raise_interrupt(&self) {
        let mut pending = lock(&self.interrupt_pending);
        *pending = true;
        self.line.set_level(true);
    }

    /// Serves the requests that have been announced since the last call, if any have.
    pub fn serve_announced(&self) -> Result<(), Error> {
        // The event is cleared first, so that an announcement during the work below is not lost.
        if self.notification.read().is_err() {
            return Ok(());
        }
        let mut state = lock(&self.state);
        let State { device, queues } = &mut *state;
        for (index, queue) in queues.iter_mut().enumerate() {
            if self.serve_queue(device.as_mut(), index, queue)? {
                self.raise_interrupt();
            }
        }
        Ok(())
    }

    /// Returns whether any request was completed. It serves at most one queue's worth, so that a guest that keeps on
    /// adding requests cannot hold the thread. The guest announces those again.
    fn serve_queue(&self, device: &mut dyn VirtioDevice, index: usize, queue: &mut Queue) -> Result<bool, Error> {
        let memory = &self.memory;
        if !queue.is_valid(memory) {
            return Ok(false);
        }
        let mut completed = 0;
        while completed < queue.size()
            && let Some(chain) = queue.pop_descriptor_chain(memory)
        {
            let head = chain.head_index();
            let written = match (chain.clone().reader(memory), chain.writer(memory)) {
                (Ok(from_guest), Ok(to_guest)) => device.serve(index, Request { from_guest, to_guest })?,
                // A chain that points outside memory is given back unused.
                _ => 0,
            };
            // This fails only if the guest named a descriptor that does not exist.
            _ = queue.add_used(memory, head, written);
            completed += 1;
        }
        Ok(completed > 0)
    }
}
