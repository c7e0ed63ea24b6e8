//! Lets vCPUs into the guest, and gets them out of it.
//!
//! A vCPU counts as paused whenever it is outside `KVM_RUN`, whatever its thread is doing. So a thread can pause the
//! machine while it holds a lock that the other vCPUs' threads are waiting for.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use rustix::thread::{Pid, gettid};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::{Error, lock};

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

/// Why a thread enters the guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To run freely, unless the vCPU is to be stepped.
    Run,
    /// To run as the stepper has arranged.
    Step,
    /// Only to let KVM complete the instruction that made the last exit.
    FinishInstruction,
}

/// The answer to [`Gate::enter`].
pub enum Admission {
    /// The thread may enter the guest, and must call [`Gate::leave`] afterwards.
    Granted,
    Stopped,
    MustStep,
    Woken,
}

/// What the gate knows of one vCPU.
struct VcpuThread {
    /// A second descriptor for the vCPU, for threads other than its own.
    fd: VcpuFd,
    /// The thread, while it is in the guest.
    in_guest: Option<libc::pthread_t>,
    /// The host's id for the thread, once it has started.
    id: Option<Pid>,
    stepping: bool,
    woken: bool,
}

impl VcpuThread {
    /// Makes the thread leave the guest, if it is there.
    fn kick(&mut self) {
        if let Some(thread) = self.in_guest {
            // The flag covers a thread that has not yet reached the ioctl, and the signal covers one that has.
            self.fd.set_kvm_immediate_exit(1);
            // SAFETY: the thread is alive, because it cannot clear `in_guest` and end while we hold the gate's lock.
            unsafe { libc::pthread_kill(thread, SIGRTMIN()) };
        }
    }
}

#[derive(Default)]
struct State {
    vcpus: Vec<VcpuThread>,
    /// How many [`Paused`] values exist or are being waited for.
    pauses: usize,
    /// How many times that count has risen from 0.
    pauses_begun: u64,
    held: bool,
    throttled: bool,
    stop: Option<Stop>,
    tick_requested: bool,
}

impl State {
    fn vcpu(&mut self, cpu: u16) -> &mut VcpuThread {
        &mut self.vcpus[usize::from(cpu)]
    }

    fn kick_all(&mut self) {
        self.vcpus.iter_mut().for_each(VcpuThread::kick);
    }
}

pub struct Gate {
    state: Mutex<State>,
    /// Wakes the vCPUs' threads, and threads that wait for a pause to take effect.
    changed: Condvar,
    /// Wakes the thread that supervises the run.
    supervisor: Condvar,
}

impl Gate {
    /// Takes a second descriptor for each vCPU.
    pub fn new(fds: Vec<VcpuFd>) -> Result<Self, Error> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt_only).map_err(Error::system("handle the vCPU signal"))?;
        let vcpus =
            fds.into_iter().map(|fd| VcpuThread { fd, in_guest: None, id: None, stepping: false, woken: false });
        let state = Mutex::new(State { vcpus: vcpus.collect(), ..State::default() });
        Ok(Self { state, changed: Condvar::new(), supervisor: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.lock(), condition).unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that the calling thread is the one that runs `cpu`.
    pub fn register_thread(&self, cpu: u16) {
        self.lock().vcpu(cpu).id = Some(gettid());
        self.changed.notify_all();
    }

    /// Waits for the vCPU's thread to start, unless the machine stops first.
    pub fn thread_id(&self, cpu: u16) -> Option<Pid> {
        self.wait_while(|state| state.vcpu(cpu).id.is_none() && state.stop.is_none()).vcpu(cpu).id
    }

    /// Waits until the machine is neither paused, held nor throttled, and says what the vCPU's thread is to do.
    pub fn enter(&self, cpu: u16, purpose: Purpose) -> Admission {
        let mut state =
            self.wait_while(|state| (state.pauses > 0 || state.held || state.throttled) && state.stop.is_none());
        if state.stop.is_some() {
            return Admission::Stopped;
        }
        let vcpu = state.vcpu(cpu);
        if std::mem::take(&mut vcpu.woken) {
            return Admission::Woken;
        }
        if vcpu.stepping && purpose == Purpose::Run {
            return Admission::MustStep;
        }
        vcpu.fd.set_kvm_immediate_exit((purpose == Purpose::FinishInstruction).into());
        // SAFETY: pthread_self has no preconditions.
        vcpu.in_guest = Some(unsafe { libc::pthread_self() });
        Admission::Granted
    }

    pub fn leave(&self, cpu: u16) {
        let mut state = self.lock();
        state.vcpu(cpu).in_guest = None;
        if state.pauses > 0 {
            self.changed.notify_all();
        }
    }

    /// Once this has turned stepping on, the vCPU runs no further instruction without being stepped.
    pub fn set_stepping(&self, cpu: u16, on: bool) {
        let mut state = self.lock();
        let vcpu = state.vcpu(cpu);
        let must_leave_guest = on && !vcpu.stepping && vcpu.in_guest.is_some();
        vcpu.stepping = on;
        drop(state);
        if must_leave_guest {
            drop(self.pause());
        }
    }

    pub fn is_stepping(&self, cpu: u16) -> bool {
        let mut state = self.lock();
        state.vcpu(cpu).stepping && state.stop.is_none()
    }

    /// Gets every stepped vCPU out of the guest, in case one has lost its trap and is running freely.
    pub fn kick_stepped_vcpus(&self) {
        self.lock().vcpus.iter_mut().filter(|vcpu| vcpu.stepping).for_each(VcpuThread::kick);
    }

    /// Makes the vCPU's next [`Self::enter`] come soon, and return [`Admission::Woken`].
    pub fn wake(&self, cpu: u16) {
        let mut state = self.lock();
        let vcpu = state.vcpu(cpu);
        vcpu.woken = true;
        vcpu.kick();
    }

    /// While the gate is held, no vCPU enters the guest again.
    pub fn set_held(&self, held: bool) {
        self.lock().held = held;
        self.changed.notify_all();
    }

    pub fn is_held(&self) -> bool {
        self.lock().held
    }

    /// Does what [`Self::set_held`] does, for a reason that comes and goes independently.
    pub fn set_throttled(&self, throttled: bool) {
        self.lock().throttled = throttled;
        self.changed.notify_all();
    }

    /// Lends out the vCPU's second descriptor. An ioctl on it waits until the vCPU is out of the guest.
    pub fn with_vcpu<T>(&self, cpu: usize, job: impl FnOnce(&mut VcpuFd) -> T) -> T {
        job(&mut self.lock().vcpus[cpu].fd)
    }

    pub fn pause(&self) -> Paused<'_> {
        let mut state = self.lock();
        state.pauses_begun += u64::from(state.pauses == 0);
        state.pauses += 1;
        state.kick_all();
        drop(state);
        drop(self.wait_while(|state| state.vcpus.iter().any(|vcpu| vcpu.in_guest.is_some())));
        Paused(self)
    }

    /// Stops the machine. Only the first reason counts, and the result says whether this is the first.
    pub fn stop(&self, why: Stop) -> bool {
        let mut state = self.lock();
        let is_first = state.stop.is_none();
        state.stop.get_or_insert(why);
        state.kick_all();
        self.changed.notify_all();
        self.supervisor.notify_all();
        is_first
    }

    pub fn has_stopped(&self) -> bool {
        self.lock().stop.is_some()
    }

    pub fn request_tick(&self) {
        self.lock().tick_requested = true;
        self.supervisor.notify_all();
    }

    /// Waits until the machine stops, a tick is requested or the timeout passes.
    pub fn wait_for_stop(&self, timeout: Duration) -> Option<Stop> {
        let is_idle = |state: &mut State| state.stop.is_none() && !state.tick_requested;
        let waited = self.supervisor.wait_timeout_while(self.lock(), timeout, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.tick_requested = false;
        state.stop
    }
}

/// Proof that no vCPU is running guest code. The vCPUs continue when it is dropped.
pub struct Paused<'a>(&'a Gate);

impl Paused<'_> {
    /// A number that stays the same until a vCPU may have run.
    pub(crate) fn number(&self) -> u64 {
        self.0.lock().pauses_begun
    }

    pub(crate) fn with_vcpu<T>(&self, cpu: usize, job: impl FnOnce(&VcpuFd) -> T) -> T {
        self.0.with_vcpu(cpu, |fd| job(fd))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.lock().pauses -= 1;
        self.0.changed.notify_all();
    }
}
