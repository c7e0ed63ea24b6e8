//! Lets vCPUs into the guest, and gets them out of it.
//!
//! A vCPU counts as paused whenever it is outside `KVM_RUN`, whatever its thread is doing. So a thread can pause the
//! machine while it holds a lock that the other vCPUs' threads are waiting for.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::Error;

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
}

struct State {
    seats: Vec<Seat>,
    pauses: usize,
    stop: Option<Stop>,
    nudged: bool,
}

impl State {
    fn kick_all(&mut self) {
        for seat in &mut self.seats {
            if let Some(thread) = seat.inside {
                // The flag covers a thread that has not yet reached the ioctl, and the signal one that has.
                seat.remote.set_kvm_immediate_exit(1);
                // SAFETY: the thread is alive, because it cannot clear `inside` and end while we hold the lock.
                unsafe { libc::pthread_kill(thread, SIGRTMIN()) };
            }
        }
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
        let seats = remotes.into_iter().map(|remote| Seat { remote, inside: None }).collect();
        let state = Mutex::new(State { seats, pauses: 0, stop: None, nudged: false });
        Ok(Self { state, moved: Condvar::new(), news: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, busy: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.moved.wait_while(self.lock(), busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits out any pause. Returns `false` if the machine has stopped; otherwise [`Self::leave`] must follow.
    pub fn enter(&self, cpu: u16) -> bool {
        let mut state = self.wait_while(|state| state.pauses > 0 && state.stop.is_none());
        if state.stop.is_some() {
            return false;
        }
        let seat = &mut state.seats[usize::from(cpu)];
        seat.remote.set_kvm_immediate_exit(0);
        // SAFETY: pthread_self has no preconditions.
        seat.inside = Some(unsafe { libc::pthread_self() });
        true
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
        with(&self.0.lock().seats[cpu].remote)
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.lock().pauses -= 1;
        self.0.moved.notify_all();
    }
}
