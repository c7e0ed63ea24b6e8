//! What watches a running machine of either kind: it serves the console and the guest's command, and decides when the run ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use guestgraph_graph::End;
use guestgraph_guest::ByteOrder;
use guestgraph_rootfs::command::{Buffer, MAX_SHARE_MESSAGE_BYTES, Request};
use guestgraph_shares::Connection;

use super::backend::{Backend, Caller, Controls};
use super::command::CommandStreams;
use super::console::Console;
use super::lifecycle::Lifecycle;
use super::questions;
use super::write_back::{Status, WriteBack};
use crate::backlog::{self, Backlog};
use crate::plan::Plan;
use crate::sync::lock;

/// The longest time between two ticks, which is how soon Ctrl-C and the time limit are noticed.
const MAX_TICK_INTERVAL: Duration = Duration::from_millis(50);
/// The answer to a request of the guest's init that failed, or that has no result.
const NO_RESULT: u64 = u64::MAX;

/// Why a run ended.
#[derive(Clone, Copy, Default)]
pub struct Ending {
    pub end: End,
    /// The exit status of the guest's command, if that is why.
    pub exit_status: Option<u8>,
}

impl From<End> for Ending {
    fn from(end: End) -> Self {
        Self { end, exit_status: None }
    }
}

pub struct Session<'a, B: Backend<'a>> {
    pub plan: &'a Plan,
    pub vm: Arc<dyn Controls>,
    /// All vCPUs share this lock, which puts their hits in one order.
    pub lifecycle: Mutex<Lifecycle<'a, B>>,
    pub console: Mutex<Console>,
    /// `None` if the guest runs no command of the user's.
    pub command: Option<CommandStreams>,
    /// Leads to the service that answers the guest's `modprobe` and `trace`, if it has either.
    pub questions: Option<Mutex<Connection>>,
    /// The servers of the shares whose messages the guest's init carries, because the machine has no device for them.
    pub shares: Vec<Mutex<Connection>>,
    pub deadline: Option<Instant>,
    /// Set when the user interrupts the run.
    pub interrupt: Arc<AtomicBool>,
    /// Set when a trigger has ended the trace.
    pub halt: Arc<AtomicBool>,
    /// The first reason for which the session itself ends the run.
    pub ending: OnceLock<Ending>,
    pub backlog: Backlog,
    /// When the guest began to wait for the backlog to shrink, if it is waiting.
    pub throttled_at: Mutex<Option<Instant>>,
    /// Whether the guest is a Linux that may hold data for a disk in its memory.
    pub has_writable_disks: bool,
    pub write_back: Mutex<Option<WriteBack>>,
    /// Set before a command starts, and once the guest has written that data back at our request.
    pub disks_are_clean: AtomicBool,
}

impl<'a, B: Backend<'a>> Session<'a, B> {
    /// Ends the run: at once, or at a later tick if the guest may have to write to its disks first.
    pub fn end(&self, ending: Ending) {
        self.ending.get_or_init(|| ending);
        if self.may_have_dirty_data() && !self.vm.is_held() {
            self.vm.request_tick();
        } else {
            self.vm.stop();
        }
    }

    /// A guest that has not read from a disk has mounted none.
    pub fn may_have_dirty_data(&self) -> bool {
        self.must_write_back() && self.vm.disk_requests() > 0 && !self.disks_are_clean.load(Ordering::Relaxed)
    }

    /// A guest may hold data for a share too, as it does for a file that is mapped.
    fn must_write_back(&self) -> bool {
        self.has_writable_disks || self.plan.shares.iter().any(|share| share.is_writable)
    }

    /// Stops recording, and stops the machine once the guest has written to its disks or has failed to.
    fn wind_down(&self, lifecycle: &mut Lifecycle<'a, B>) -> Result<(), B::Error> {
        lifecycle.end()?;
        let log = lifecycle.log();
        let has_init = self.command.is_some() && log.end_before_kexec().is_none();
        let status =
            lock(&self.write_back).get_or_insert_with(|| WriteBack::begin(&*self.vm, has_init)).advance(&*self.vm, log);
        if status != Status::Busy {
            self.disks_are_clean.fetch_or(status == Status::Done, Ordering::Relaxed);
            self.vm.stop();
        }
        Ok(())
    }

    /// Makes the guest wait while the backlog is full, and says whether it does. The wait counts as the tracer's cost.
    fn throttle(&self, lifecycle: &mut Lifecycle<'a, B>) -> bool {
        let must_wait = self.backlog.is_full() && self.ending.get().is_none();
        let mut throttled_at = lock(&self.throttled_at);
        if must_wait != throttled_at.is_some() {
            if let Some(began) = std::mem::replace(&mut *throttled_at, must_wait.then(Instant::now)) {
                lifecycle.charge_wait(began.elapsed());
            }
            self.vm.set_throttled(must_wait);
        }
        must_wait
    }

    /// Returns the answer to a request of the init that runs the user's command, or `None` if the guest has no such init.
    pub fn serve_request(&self, caller: &impl Caller, request: Option<Request>) -> Result<Option<u64>, B::Error> {
        let Some(command) = &self.command else { return Ok(None) };
        let answer = match request {
            Some(Request::Start(pid)) => {
                self.disks_are_clean.store(false, Ordering::Relaxed);
                lock(&self.lifecycle).command_starts(pid)?;
                None
            }
            Some(Request::Stop) => {
                lock(&self.lifecycle).end()?;
                Some(self.must_write_back().into())
            }
            Some(Request::Exit(status)) => {
                self.disks_are_clean.store(true, Ordering::Relaxed);
                self.end(Ending { end: End::Exit, exit_status: Some(status) });
                None
            }
            Some(Request::MustEnd) => Some(self.ending.get().is_some().into()),
            Some(Request::Stdout(buffer)) => command.stdout.write_from_guest(caller, buffer),
            Some(Request::Stderr(buffer)) => command.stderr.write_from_guest(caller, buffer),
            Some(Request::Stdin(buffer)) => command.read_into_guest(caller, buffer),
            Some(Request::WindowSize) => Some(command.window_size() as usize),
            Some(Request::Time(address)) => self.write_time(caller, address),
            Some(Request::Share(index, buffer)) => self.relay_to_share(caller, index, buffer)?,
            Some(Request::Ask(question, buffer)) => match &self.questions {
                Some(services) => questions::answer(services, &self.lifecycle, caller, question, buffer)?,
                None => None,
            },
            None => None,
        };
        Ok(Some(answer.map_or(NO_RESULT, |number| number as u64)))
    }

    /// Returns the low `size` bytes of `value`, in the guest's order.
    pub fn guest_integer(&self, value: u64, size: usize) -> Vec<u8> {
        let mut bytes = value.to_le_bytes()[..size].to_vec();
        if self.plan.architecture.get().data_model().byte_order == ByteOrder::Big {
            bytes.reverse();
        }
        bytes
    }

    fn write_time(&self, caller: &impl Caller, address: u64) -> Option<usize> {
        let time = SystemTime::UNIX_EPOCH.elapsed().ok()?;
        let words = [time.as_secs(), time.subsec_nanos().into()].map(|word| self.guest_integer(word, size_of::<u64>()));
        caller.write(address, &words.concat()).map(|()| 0)
    }

    /// Replaces a message for the server of a share with the reply, and returns the length of that.
    fn relay_to_share(&self, caller: &impl Caller, index: usize, buffer: Buffer) -> Result<Option<usize>, B::Error> {
        let (Some(server), Some(message)) = (self.shares.get(index), caller.read_buffer(buffer)) else {
            return Ok(None);
        };
        let mut server = lock(server);
        let reply = server.exchange(&message).map_err(|cause| B::system_error("reach a file server", cause))?;
        Ok((reply.len() <= MAX_SHARE_MESSAGE_BYTES)
            .then(|| caller.write(buffer.address, reply))
            .flatten()
            .map(|()| reply.len()))
    }

    pub fn console_byte(&self, byte: u8) {
        let line = lock(&self.console).take_byte(byte);
        if let Some(line) = line {
            lock(&self.lifecycle).console_line(line);
        }
    }

    /// Does the work that no stop prompts, and returns the longest time until this is called again.
    pub fn tick(&self) -> Result<Duration, B::Error> {
        let mut time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_out_of_time = time_left.take_if(|time| time.is_zero()).is_some();
        if self.ending.get().is_none() {
            if self.interrupt.load(Ordering::Relaxed) {
                self.end(End::Interrupted.into());
            } else if self.halt.load(Ordering::Relaxed) {
                self.end(End::Trigger.into());
            } else if is_out_of_time {
                self.end(End::Timeout.into());
            }
        }
        if let Some(command) = &self.command {
            command.announce_resize(&*self.vm);
        }
        let mut lifecycle = lock(&self.lifecycle);
        if lifecycle.log().panic_is_over() {
            self.end(End::Panic.into());
        }
        if self.ending.get().is_some() && !self.vm.has_stopped() {
            self.wind_down(&mut lifecycle)?;
        }
        let while_throttled = self.throttle(&mut lifecycle).then_some(backlog::POLL_INTERVAL);
        let wanted = lifecycle.tick()?;
        Ok([wanted, time_left, while_throttled].into_iter().flatten().fold(MAX_TICK_INTERVAL, Duration::min))
    }
}
