//! Sorts a running machine's exits between the console, the guest's command and the tracer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use guestgraph_graph::End;
use guestgraph_rootfs::command::{Mailbox, REQUEST_PORT, Request};
use guestgraph_shares::Connection;
use guestgraph_vmm::{Error, Monitor, PhysAddr, RegisterWrite, Step, Trap, Vcpu, VirtAddr, Vm};

use super::command::CommandStreams;
use super::console::Console;
use super::lifecycle::Lifecycle;
use super::questions;
use super::write_back::{Status, WriteBack};
use crate::backlog::{self, Backlog};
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

pub struct Session<'a> {
    /// All vCPUs share this lock, which puts their hits in one order.
    pub lifecycle: Mutex<Lifecycle<'a>>,
    pub console: Mutex<Console>,
    /// `None` if the guest runs no command of the user's.
    pub command: Option<CommandStreams>,
    /// Leads to the service that answers the guest's `modprobe` and `trace`, if it has either.
    pub questions: Option<Mutex<Connection>>,
    pub deadline: Option<Instant>,
    /// Set when the user interrupts the run.
    pub interrupt: Arc<AtomicBool>,
    /// The first reason for which the session itself ends the run.
    pub ending: OnceLock<Ending>,
    pub backlog: Backlog,
    /// When the guest began to wait for the backlog to shrink, if it is waiting.
    pub throttled_at: Mutex<Option<Instant>>,
    /// Whether the guest is a Linux that may hold data for a disk in its memory.
    pub has_writable_disks: bool,
    /// Whether it may hold data for a share, as it does for a file that is mapped.
    pub has_writable_shares: bool,
    pub write_back: Mutex<Option<WriteBack>>,
    /// Set before a command starts, and once the guest has written that data back at our request.
    pub disks_are_clean: AtomicBool,
}

impl Session<'_> {
    /// Ends the run: at once, or at a later tick if the guest may have to write to its disks first.
    pub fn end(&self, vm: &Vm, ending: Ending) {
        self.ending.get_or_init(|| ending);
        if self.may_have_dirty_data(vm) && !vm.is_held() {
            vm.request_tick();
        } else {
            vm.stop();
        }
    }

    /// A guest that has not read from a disk has mounted none.
    pub fn may_have_dirty_data(&self, vm: &Vm) -> bool {
        self.must_write_back() && vm.disk_requests() > 0 && !self.disks_are_clean.load(Ordering::Relaxed)
    }

    fn must_write_back(&self) -> bool {
        self.has_writable_disks || self.has_writable_shares
    }

    /// Stops recording, and stops the machine once the guest has written to its disks or has failed to.
    fn wind_down(&self, vm: &Vm, lifecycle: &mut Lifecycle<'_>) -> Result<(), Error> {
        lifecycle.end()?;
        let log = lifecycle.log();
        let has_init = self.command.is_some() && log.end_before_kexec().is_none();
        let status = lock(&self.write_back).get_or_insert_with(|| WriteBack::begin(vm, has_init)).advance(vm, log);
        if status != Status::Busy {
            self.disks_are_clean.fetch_or(status == Status::Done, Ordering::Relaxed);
            vm.stop();
        }
        Ok(())
    }

    /// Makes the guest wait while the backlog is full, and says whether it does. The wait counts as the tracer's cost.
    fn throttle(&self, vm: &Vm, lifecycle: &mut Lifecycle<'_>) -> bool {
        let must_wait = self.backlog.is_full() && self.ending.get().is_none();
        let mut throttled_at = lock(&self.throttled_at);
        if must_wait != throttled_at.is_some() {
            if let Some(began) = std::mem::replace(&mut *throttled_at, must_wait.then(Instant::now)) {
                lifecycle.charge_wait(began.elapsed());
            }
            vm.set_throttled(must_wait);
        }
        must_wait
    }

    /// Returns the answer to a request of the init that runs the user's command.
    fn serve_request(&self, command: &CommandStreams, vcpu: &Vcpu<'_>, request: Option<Request>) -> Result<u64, Error> {
        let answer = match request {
            Some(Request::Start) => {
                self.disks_are_clean.store(false, Ordering::Relaxed);
                lock(&self.lifecycle).command_starts()?;
                None
            }
            Some(Request::Stop) => {
                lock(&self.lifecycle).end()?;
                Some(self.must_write_back().into())
            }
            Some(Request::Exit(status)) => {
                self.disks_are_clean.store(true, Ordering::Relaxed);
                self.end(vcpu.vm(), Ending { end: End::Exit, exit_status: Some(status) });
                None
            }
            Some(Request::MustEnd) => Some(self.ending.get().is_some().into()),
            Some(Request::Stdout(buffer)) => command.stdout.write_from_guest(vcpu, buffer),
            Some(Request::Stderr(buffer)) => command.stderr.write_from_guest(vcpu, buffer),
            Some(Request::Stdin(buffer)) => command.read_into_guest(vcpu, buffer),
            Some(Request::WindowSize) => Some(command.window_size() as usize),
            Some(Request::Time) => SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_nanos() as usize),
            Some(Request::Ask(question, buffer)) => match &self.questions {
                Some(services) => questions::answer(services, &self.lifecycle, vcpu, question, buffer)?,
                None => None,
            },
            None => None,
        };
        Ok(answer.map_or(NO_RESULT, |number| number as u64))
    }
}

impl Monitor for Session<'_> {
    fn console(&self, byte: u8) {
        let line = lock(&self.console).take_byte(byte);
        if let Some(line) = line {
            lock(&self.lifecycle).console_line(line);
        }
    }

    fn console_signal(&self, vcpu: &Vcpu<'_>) -> Result<(), Error> {
        let word = |index: u64| vcpu.read_word(VirtAddr(Mailbox::ADDRESS + index * size_of::<u64>() as u64));
        if let Some(command) = &self.command
            && let [Some(Mailbox::PENDING), Some(operation), Some(address), Some(number)] = [0, 1, 2, 3].map(word)
        {
            let answer = self.serve_request(command, vcpu, Request::decode(operation, address, number))?;
            vcpu.write(VirtAddr(Mailbox::ANSWER_ADDRESS), &answer.to_ne_bytes());
            vcpu.write(VirtAddr(Mailbox::ADDRESS), &0_u64.to_ne_bytes());
        }
        Ok(())
    }

    fn trap(&self, vcpu: &mut Vcpu<'_>, trap: Trap) -> Result<(), Error> {
        if let Some(command) = &self.command
            && trap.number() == REQUEST_PORT
        {
            let [operation, address, number, ..] = vcpu.arguments();
            let answer = self.serve_request(command, vcpu, Request::decode(operation, address, number))?;
            vcpu.set_result(answer);
            return Ok(());
        }
        // The wait for the lock is part of the tracer's cost.
        let began = Instant::now();
        lock(&self.lifecycle).trap(vcpu, trap, began)
    }

    fn memory_write(&self, vcpu: &Vcpu<'_>, address: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
        lock(&self.lifecycle).tracer().map_or(Ok(()), |tracer| tracer.memory_write(vcpu, address, bytes))
    }

    fn stepped(&self, vcpu: &Vcpu<'_>, step: Step) -> Result<(), Error> {
        let began = Instant::now();
        lock(&self.lifecycle).tracer().map_or(Ok(()), |tracer| tracer.stepped(vcpu, step, began))
    }

    fn about_to_step(&self, vcpu: &mut Vcpu<'_>) -> Result<bool, Error> {
        lock(&self.lifecycle).tracer().map_or(Ok(false), |tracer| tracer.about_to_step(vcpu))
    }

    fn woken(&self, _: &Vm, cpu: u16) -> Result<(), Error> {
        lock(&self.lifecycle).tracer().map_or(Ok(()), |kvm| kvm.tracer.woken(cpu))
    }

    fn register_write(&self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        lock(&self.lifecycle).register_write(vcpu, write)
    }

    fn tick(&self, vm: &Vm) -> Result<Duration, Error> {
        let mut time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_out_of_time = time_left.take_if(|time| time.is_zero()).is_some();
        if self.ending.get().is_none() {
            if self.interrupt.load(Ordering::Relaxed) {
                self.end(vm, End::Interrupted.into());
            } else if is_out_of_time {
                self.end(vm, End::Timeout.into());
            }
        }
        if let Some(command) = &self.command {
            command.announce_resize(vm);
        }
        let mut lifecycle = lock(&self.lifecycle);
        if lifecycle.log().panic_is_over() {
            self.end(vm, End::Panic.into());
        }
        if self.ending.get().is_some() && !vm.has_stopped() {
            self.wind_down(vm, &mut lifecycle)?;
        }
        let while_throttled = self.throttle(vm, &mut lifecycle).then_some(backlog::POLL_INTERVAL);
        let wanted = lifecycle.tick()?;
        Ok([wanted, time_left, while_throttled].into_iter().flatten().fold(MAX_TICK_INTERVAL, Duration::min))
    }
}
