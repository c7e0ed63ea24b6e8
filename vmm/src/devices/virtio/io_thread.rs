//! The thread that serves all of a machine's virtio devices.
//!
//! It is not paused with the vCPUs, so a request that is in progress completes during a pause. That is safe, because a
//! device writes only to the guest's own RAM, and never to the shadow text or the memory of the inline engine.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::queues::Queues;
use crate::Error;

/// An event only has to end the wait. [`IoThread::run`] then sees to it, and can report a failure.
enum Subscriber {
    /// Sends the device's index when its driver has announced requests.
    Device(usize, Sender<usize>),
    Stop,
}

impl MutEventSubscriber for Subscriber {
    /// Events are added by [`IoThread::new`] instead, which can report a failure.
    fn init(&mut self, _: &mut EventOps) {}

    fn process(&mut self, _: Events, _: &mut EventOps) {
        if let Self::Device(index, announcements) = self {
            announcements.send(*index).expect("the receiver lives as long as the subscribers");
        }
    }
}

/// The thread's work. It is set up before the machine runs, so that the seccomp filter need only allow it to wait.
pub struct IoThread {
    events: EventManager<Subscriber>,
    devices: Vec<Arc<Queues>>,
    announcements: Receiver<usize>,
    stop: Arc<EventFd>,
}

/// Makes [`IoThread::run`] return when it is dropped.
pub struct IoStopper(Arc<EventFd>);

impl Drop for IoStopper {
    fn drop(&mut self) {
        // This fails only if the counter is full, and then the event is signalled anyway.
        _ = self.0.write(1);
    }
}

fn failed(error: event_manager::Error) -> Error {
    Error::system("wait for the devices' events")(io::Error::other(error))
}

impl IoThread {
    pub fn new(devices: Vec<Arc<Queues>>) -> Result<Self, Error> {
        let stop = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::system("make the I/O thread's event"))?;
        let mut events = EventManager::new().map_err(failed)?;
        let mut subscribe = |subscriber: Subscriber, event: &EventFd| {
            let id = events.add_subscriber(subscriber);
            events.event_ops(id)?.add(Events::new(event, EventSet::IN))
        };
        subscribe(Subscriber::Stop, &stop).map_err(failed)?;
        let (sender, announcements) = channel();
        for (index, queues) in devices.iter().enumerate() {
            subscribe(Subscriber::Device(index, sender.clone()), queues.notification()).map_err(failed)?;
        }
        Ok(Self { events, devices, announcements, stop: Arc::new(stop) })
    }

    pub fn stopper(&self) -> IoStopper {
        IoStopper(self.stop.clone())
    }

    /// Serves requests until it is stopped. Every request that was announced before the stop is complete by then.
    pub fn run(mut self) -> Result<(), Error> {
        while self.stop.read().is_err() {
            self.events.run().map_err(failed)?;
            self.announcements.try_iter().try_for_each(|index| self.devices[index].serve_announced())?;
        }
        self.devices.iter().try_for_each(|queues| queues.serve_announced())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::super::mock::{Driver, MockDevice};
    use super::*;

    #[test]
    fn requests_that_were_announced_before_the_stop_are_completed() {
        let mut driver = Driver::new(MockDevice::default());
        let io = IoThread::new(vec![driver.queues()]).unwrap();
        let request = driver.submit(0, b"last", 4);
        drop(io.stopper());
        io.run().unwrap();
        assert_eq!(driver.reply(&request), b"last");
    }

    #[test]
    fn driver_goes_on_while_a_request_is_being_served() {
        let (report_start, started) = channel();
        let (finish, may_finish) = channel();
        let mut driver = Driver::new(MockDevice::calling(move || {
            report_start.send(()).unwrap();
            may_finish.recv().unwrap();
        }));
        let io = IoThread::new(vec![driver.queues()]).unwrap();
        let stopper = io.stopper();
        let thread = thread::spawn(move || io.run());

        let first = driver.submit(0, b"one", 3);
        started.recv().unwrap();
        let second = driver.submit(1, b"two", 3);
        assert!(!driver.take_interrupt());
        assert!(driver.completed(0).is_empty());

        finish.send(()).unwrap();
        finish.send(()).unwrap();
        drop(stopper);
        thread.join().unwrap().unwrap();
        assert_eq!([driver.reply(&first), driver.reply(&second)], [b"one", b"two"]);
        assert!(driver.take_interrupt());
    }
}
