//! The parts of a machine that all its threads share.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use guestgraph_plugin::protocol::{Applied, Change, Channel};
use guestgraph_plugin::ring::{Parked, Ring, Rings};
use guestgraph_plugin::{Cpu, Ram};

use crate::board::{Board, ESCAPE};
use crate::{Stop, lock};

/// QEMU's monitor cannot be waited for, so a vCPU is looked at this often while it stops. It may never have started.
const PARKING_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_PARKING_POLLS: usize = 2000;

#[derive(Default)]
pub struct State {
    pauses: usize,
    is_held: bool,
    is_throttled: bool,
    wants_tick: bool,
    stop: Option<Stop>,
    /// The changes that the plugin has not been sent yet.
    changes: Vec<Change>,
    /// How many vCPUs are waiting for an answer.
    pub waiting_vcpus: usize,
}

impl State {
    /// Whether QEMU has been told to stop the guest, clock and all.
    fn is_frozen(&self) -> bool {
        self.is_held || self.is_throttled
    }

    fn is_closed(&self) -> bool {
        self.pauses > 0 || self.is_frozen()
    }
}

/// A handle on a machine, for any thread.
pub struct Vm {
    pub(crate) cpu: Cpu,
    pub(crate) kernel_start: u64,
    pub(crate) ram: Ram,
    pub(crate) rings: Rings,
    pub(crate) state: Mutex<State>,
    pub(crate) state_changed: Condvar,
    pub(crate) control: Mutex<Channel>,
    /// This leads to QEMU's monitor. Commands are not waited for, since each may wait for a vCPU that waits for us.
    pub(crate) monitor: Mutex<File>,
    pub(crate) console: File,
    pub(crate) console_is_open: AtomicBool,
    /// Where each vCPU was as the run ended.
    pub(crate) last_states: OnceLock<Vec<Option<Parked>>>,
    pub(crate) disk_requests: Option<AtomicU64>,
    pub(crate) share_requests: AtomicU64,
}

/// While one of these lasts, a vCPU that reaches a probe waits. One that is inside a probe already may finish its record.
pub struct Paused<'a>(&'a Vm);

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.pauses -= 1);
    }
}

impl Vm {
    /// The kind of the vCPUs.
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The lowest address of kernel code.
    pub fn kernel_start(&self) -> u64 {
        self.kernel_start
    }

    /// The guest's RAM.
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    /// The ring of each vCPU.
    #[inline]
    pub fn rings(&self) -> &[Ring] {
        self.rings.all()
    }

    /// Closes the gate until the result is dropped. Pauses can nest.
    pub fn pause(&self) -> Paused<'_> {
        self.update(|state| state.pauses += 1);
        Paused(self)
    }

    /// Has the plugin make a change. All those that are made during a pause take effect together, as it ends.
    pub fn change(&self, change: Change) {
        let mut state = lock(&self.state);
        state.changes.push(change);
        if state.pauses == 0 {
            self.send_changes(&mut state);
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        let (was_frozen, was_closed) = (state.is_frozen(), state.is_closed());
        change(&mut state);
        if state.pauses == 0 {
            self.send_changes(&mut state);
        }
        if state.is_frozen() != was_frozen {
            self.command(if was_frozen { "cont" } else { "stop" });
        }
        if state.is_closed() != was_closed {
            self.rings().iter().for_each(|ring| ring.gate.0.store((!was_closed).into(), Ordering::SeqCst));
        }
        self.state_changed.notify_all();
    }

    /// A failure here means that QEMU has ended, which the machine is about to report.
    fn send_changes(&self, state: &mut State) {
        if state.changes.is_empty() {
            return;
        }
        let mut control = lock(&self.control);
        let applied = control.send(&std::mem::take(&mut state.changes)).ok().and_then(|()| control.receive());
        if matches!(applied, Some(Applied { needs_flush: true })) && state.waiting_vcpus == 0 && !state.is_frozen() {
            // A vCPU that is woken asks for the flush.
            self.command("stop");
            self.command("cont");
        }
    }

    pub(crate) fn command(&self, name: &str) {
        // The same holds for this.
        _ = lock(&self.monitor).write_all(format!("{{\"execute\": \"{name}\"}}\n").as_bytes());
    }

    /// Stops the guest and its clock, or lets them go on.
    pub fn set_held(&self, is_held: bool) {
        self.update(|state| state.is_held = is_held);
    }

    /// Whether the guest is being held.
    pub fn is_held(&self) -> bool {
        lock(&self.state).is_held
    }

    /// Starts or ends a wait that is like a hold, and independent of one.
    pub fn set_throttled(&self, is_throttled: bool) {
        self.update(|state| state.is_throttled = is_throttled);
    }

    /// Returns the state of a vCPU, which is stopped for a moment if it is running. That takes a pause, or the end of the run,
    /// so that a vCPU which stops at a probe stays there.
    pub fn parked(&self, cpu: u16) -> Option<Parked> {
        let ring = &self.rings()[usize::from(cpu)];
        if let Some(state) = self.last_states.get().map(|states| states[usize::from(cpu)]).or(ring.parked().map(Some)) {
            return state;
        }
        self.command("stop");
        let parked = (0..MAX_PARKING_POLLS).find_map(|_| {
            std::thread::sleep(PARKING_POLL_INTERVAL);
            ring.parked()
        });
        let state = lock(&self.state);
        if !state.is_frozen() && state.stop.is_none() {
            self.command("cont");
        }
        parked
    }

    /// Makes the next call of [`crate::Monitor::tick`] come at once.
    pub fn request_tick(&self) {
        self.update(|state| state.wants_tick = true);
    }

    /// Ends the run, unless it has ended already.
    pub fn stop(&self) {
        self.end(Stop::Requested);
    }

    pub(crate) fn end(&self, why: Stop) {
        self.update(|state| state.stop = state.stop.or(Some(why)));
    }

    /// Whether the run has ended.
    pub fn has_stopped(&self) -> bool {
        lock(&self.state).stop.is_some()
    }

    /// Waits until a vCPU may go on. Returns `None` if the run has ended instead.
    pub(crate) fn wait_at_gate(&self) -> Option<MutexGuard<'_, State>> {
        let waited =
            self.state_changed.wait_while(lock(&self.state), |state| state.is_closed() && state.stop.is_none());
        Some(waited.unwrap_or_else(PoisonError::into_inner)).filter(|state| state.stop.is_none())
    }

    /// Waits until the next tick is due, and returns why the run has ended if it has.
    pub(crate) fn wait_for_tick(&self, timeout: Duration) -> Option<Stop> {
        let is_idle = |state: &mut State| !state.wants_tick && state.stop.is_none();
        let waited = self.state_changed.wait_timeout_while(lock(&self.state), timeout, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.wants_tick = false;
        state.stop
    }

    /// Gives the console as many of `bytes` as it has room for, and returns how many that was.
    pub fn send_console_input(&self, bytes: &[u8]) -> usize {
        match bytes.iter().position(|&byte| byte == ESCAPE) {
            Some(0) => self.type_whole(&[ESCAPE; 2]).into(),
            end => (&self.console).write(&bytes[..end.unwrap_or(bytes.len())]).unwrap_or(0),
        }
    }

    /// A socket takes a write this short whole or not at all.
    fn type_whole(&self, bytes: &[u8]) -> bool {
        (&self.console).write(bytes).is_ok()
    }

    /// Types what Linux takes as a SysRq. Returns `false` if the console has no room for that.
    pub fn send_sysrq(&self, key: u8) -> bool {
        self.type_whole(&[Board::of(self.cpu).sysrq_prefix, &[key]].concat())
    }

    /// Notes that the guest has opened its console. QEMU does not show that, and a driver drops what was typed before.
    pub fn open_console(&self) {
        self.console_is_open.store(true, Ordering::Relaxed);
    }

    /// Whether [`Self::open_console`] has been called.
    pub fn console_is_open(&self) -> bool {
        self.console_is_open.load(Ordering::Relaxed)
    }

    /// Counts a request that the guest has made of a writable folder of the host's.
    pub fn count_share_request(&self) {
        self.share_requests.fetch_add(1, Ordering::Relaxed);
    }

    /// A number that grows as the guest uses its disks or such folders, and is 0 if it can have written to none. For the disks it
    /// is as of the call before.
    pub fn disk_requests(&self) -> u64 {
        let of_disks = self.disk_requests.as_ref().map_or(0, |count| {
            self.command("query-blockstats");
            1 + count.load(Ordering::Relaxed)
        });
        of_disks + self.share_requests.load(Ordering::Relaxed)
    }
}
