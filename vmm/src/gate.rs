//! Lets vCPUs into the guest, and gets them out of it.
//!
//! A vCPU counts as paused whenever it is outside `KVM_RUN`, whatever its thread is doing. So a thread can pause the
//! machine while it holds a lock that the other vCPUs' threads are waiting for.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use rustix::thread::{Pid, gettid};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::Error;
use crate::runner::Entry;

/// Why a machine stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The guest powered it off.
    PowerOff,
    /// The guest reset it.
    Reset,
    /// The guest triple-faulted.
    TripleFault,
    /// [`crate::Vm::stop`] was called.
    Requested,
}

struct Seat {
    /// A second handle on the vCPU, for threads other than its own.
    remote: VcpuFd,
    /// Its thread, while that is in the guest.
    inside: Option<libc::pthread_t>,
    /// The host's id of that thread, once it has started.
    thread: Option<Pid>,
    stepping: bool,
    woken: bool,
}

impl Seat {
    fn kick(&mut self) {
        if let Some(thread) = self.inside {
            // The flag covers a thread that has not yet reached the ioctl, and the signal one that has.
            self.remote.set_kvm_immediate_exit(1);
            // SAFETY: the thread is alive, because it cannot clear `inside` and end while we hold the gate's lock.
            unsafe { libc::pthread_kill(thread, SIGRTMIN()) };
        }
    }
}

/// The answer to [`Gate::enter`].
pub enum Admission {
    /// [`Gate::leave`] must follow.
    In,
    Stopped,
    ToBeStepped,
    Woken,
}

struct State {
    seats: Vec<Seat>,
    pauses: usize,
    held: bool,
    stop: Option<Stop>,
    nudged: bool,
}

impl State {
    fn kick_all(&mut self) {
        self.seats.iter_mut().for_each(Seat::kick);
    }
}

pub struct Gate {
    state: Mutex<State>,
    /// For pausers and vCPUs.
    moved: Condvar,
    /// For the thread that supervises the run.
    news: Condvar,
}

impl Gate {
    pub fn new(remotes: Vec<VcpuFd>) -> Result<Self, Error> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt_only).map_err(Error::system("handle the vCPU signal"))?;
        let seats = remotes
            .into_iter()
            .map(|remote| Seat { remote, inside: None, thread: None, stepping: false, woken: false })
            .collect();
        let state = Mutex::new(State { seats, pauses: 0, held: false, stop: None, nudged: false });
        Ok(Self { state, moved: Condvar::new(), news: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, busy: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.moved.wait_while(self.lock(), busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// The calling thread is the one that runs `cpu`.
    pub fn sit(&self, cpu: u16) {
        self.lock().seats[usize::from(cpu)].thread = Some(gettid());
        self.moved.notify_all();
    }

    /// Waits for the thread to start, unless the machine stops first.
    pub fn thread(&self, cpu: u16) -> Option<Pid> {
        let thread = |state: &State| state.seats[usize::from(cpu)].thread;
        thread(&self.wait_while(|state| thread(state).is_none() && state.stop.is_none()))
    }

    /// Waits out any pause.
    pub fn enter(&self, cpu: u16, entry: Entry) -> Admission {
        let mut state = self.wait_while(|state| (state.pauses > 0 || state.held) && state.stop.is_none());
        if state.stop.is_some() {
            return Admission::Stopped;
        }
        let seat = &mut state.seats[usize::from(cpu)];
        if std::mem::take(&mut seat.woken) {
            return Admission::Woken;
        } else if seat.stepping && entry == Entry::Free {
            return Admission::ToBeStepped;
        }
        seat.remote.set_kvm_immediate_exit((entry == Entry::Finish).into());
        // SAFETY: pthread_self has no preconditions.
        seat.inside = Some(unsafe { libc::pthread_self() });
        Admission::In
    }

    /// Once this returns, a vCPU that is to be stepped runs no further instruction any other way.
    pub fn set_stepping(&self, cpu: u16, on: bool) {
        let mut state = self.lock();
        let seat = &mut state.seats[usize::from(cpu)];
        let must_come_out = !std::mem::replace(&mut seat.stepping, on) && on && seat.inside.is_some();
        drop(state);
        if must_come_out {
            drop(self.pause());
        }
    }

    pub fn is_stepping(&self, cpu: u16) -> bool {
        let state = self.lock();
        state.seats[usize::from(cpu)].stepping && state.stop.is_none()
    }

    /// Gets back any stepped vCPU that has slipped away.
    pub fn kick_steppers(&self) {
        self.lock().seats.iter_mut().filter(|seat| seat.stepping).for_each(Seat::kick);
    }

    pub fn wake(&self, cpu: u16) {
        let seat = &mut self.lock().seats[usize::from(cpu)];
        seat.woken = true;
        seat.kick();
    }

    /// Keeps the vCPUs from entering again, or lets them.
    pub fn set_held(&self, held: bool) {
        self.lock().held = held;
        self.moved.notify_all();
    }

    /// An ioctl on a vCPU that is in the guest would wait for it to come out.
    pub fn with_vcpu<T>(&self, cpu: usize, with: impl FnOnce(&mut VcpuFd) -> T) -> T {
        with(&mut self.lock().seats[cpu].remote)
    }

    pub fn leave(&self, cpu: u16) {
        let mut state = self.lock();
        state.seats[usize::from(cpu)].inside = None;
        if state.pauses > 0 {
            self.moved.notify_all();
        }
    }

    pub fn pause(&self) -> Paused<'_> {
        let mut state = self.lock();
        state.pauses += 1;
        state.kick_all();
        drop(state);
        drop(self.wait_while(|state| state.seats.iter().any(|seat| seat.inside.is_some())));
        Paused(self)
    }

    /// The first reason given is the one that counts. Returns whether that is this one.
    pub fn stop(&self, why: Stop) -> bool {
        let mut state = self.lock();
        let first = state.stop.is_none();
        state.stop.get_or_insert(why);
        state.kick_all();
        self.moved.notify_all();
        self.news.notify_all();
        first
    }

    pub fn has_stopped(&self) -> bool {
        self.lock().stop.is_some()
    }

    pub fn nudge(&self) {
        self.lock().nudged = true;
        self.news.notify_all();
    }

    /// Waits for a stop, a nudge or the timeout.
    pub fn await_stop(&self, timeout: Duration) -> Option<Stop> {
        let waited = self.news.wait_timeout_while(self.lock(), timeout, |state| state.stop.is_none() && !state.nudged);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.nudged = false;
        state.stop
    }
}

/// Proof that no vCPU is running guest code. They go on when it is dropped.
pub struct Paused<'a>(&'a Gate);

impl Paused<'_> {
    pub(crate) fn with_vcpu<T>(&self, cpu: usize, with: impl FnOnce(&VcpuFd) -> T) -> T {
        self.0.with_vcpu(cpu, |fd| with(fd))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.lock().pauses -= 1;
        self.0.moved.notify_all();
    }
}
