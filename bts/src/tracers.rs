//! One vCPU's source, and the handles that share it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::buffer::Store;
use crate::source::{self, Context, Feed};
use crate::{Branch, Buffer, Cause, Error, Handle, Mode, Record, Refused, Source, Transfer, Vcpu, arch};

/// Why [`Tracers::collect`] is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The vCPU has hit a breakpoint, and this is its thread.
    Hit,
    /// [`Vcpu::wake`] was called, and this is its thread.
    Woken,
    /// Time has passed, or the guest's code is about to change. This may be any thread.
    Poll,
}

pub(crate) struct Seat {
    id: u64,
    pub paused: bool,
    pub store: Store,
}

struct Running {
    source: Source,
    feed: Box<dyn Feed>,
    /// Whether some handle is not paused.
    active: bool,
    /// Whether the last collection stopped short.
    unfinished: bool,
}

#[derive(Default)]
pub(crate) struct State {
    running: Option<Running>,
    /// A source that has been stopped, and must finish that on the vCPU's own thread.
    retired: Option<Box<dyn Feed>>,
    seats: Vec<Seat>,
    requests: u64,
    unfocused: bool,
    waiters: usize,
}

impl State {
    pub fn seat(&mut self, id: u64) -> &mut Seat {
        self.seats.iter_mut().find(|seat| seat.id == id).expect("a handle has a seat until it is dropped")
    }

    fn active(&mut self) -> Option<&mut Running> {
        self.running.as_mut().filter(|running| running.active)
    }
}

fn deliver(seats: &mut [Seat], record: Record) {
    seats.iter_mut().filter(|seat| !seat.paused).for_each(|seat| seat.store.push(record));
}

struct Shared {
    vcpu: Box<dyn Vcpu>,
    epoch: Instant,
    state: Mutex<State>,
    due: Condvar,
}

/// The branch tracers of one vCPU. Clones share them.
#[derive(Clone)]
pub struct Tracers(Arc<Shared>);

impl Tracers {
    /// None yet. Records count their time from `epoch`.
    pub fn new(vcpu: impl Vcpu + 'static, epoch: Instant) -> Self {
        Self(Arc::new(Shared { vcpu: Box::new(vcpu), epoch, state: Mutex::default(), due: Condvar::new() }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn context(&self) -> Context<'_> {
        Context { vcpu: &*self.0.vcpu, epoch: self.0.epoch }
    }

    /// Adds a tracer, and starts `source` if this is its first. A source with a ring of its own makes that as large as
    /// this first `buffer`.
    pub fn request(&self, source: Source, buffer: Buffer, mode: Mode) -> Result<Handle, Refused> {
        let state = &mut *self.lock();
        if let Err(error) = self.make_ready(state, source, &buffer, mode) {
            return Err(Refused { error, buffer });
        }
        state.requests += 1;
        state.seats.push(Seat { id: state.requests, paused: false, store: Store::new(buffer, mode) });
        self.follow_seats(state);
        Ok(Handle { tracers: self.clone(), id: state.requests, source })
    }

    fn make_ready(&self, state: &mut State, wanted: Source, buffer: &Buffer, mode: Mode) -> Result<(), Error> {
        let capacity = buffer.capacity();
        match (mode, state.running.as_ref().map(|running| running.source)) {
            (Mode::Threshold(threshold), _) if !(1..=capacity).contains(&threshold) => {
                return Err(Error::Threshold { threshold, capacity });
            }
            (_, Some(running)) if running != wanted => return Err(Error::Clash { wanted, running }),
            // What came before the request is not the new handle's.
            (_, Some(_)) => self.flush(state),
            (_, None) => {
                let feed = source::open(wanted, self.context(), capacity * Buffer::RECORD_BYTES)?;
                state.running = Some(Running { source: wanted, feed, active: false, unfinished: false });
            }
        }
        Ok(())
    }

    /// Has the source run exactly when some handle wants its records.
    fn follow_seats(&self, state: &mut State) {
        let active = state.seats.iter().any(|seat| !seat.paused);
        if let Some(running) = state.running.as_mut().filter(|running| running.active != active) {
            running.active = active;
            running.feed.set_active(self.context(), active);
            running.feed.set_focus(self.context(), active && !state.unfocused);
        }
    }

    pub(crate) fn set_paused(&self, id: u64, paused: bool) {
        let state = &mut *self.lock();
        if state.seat(id).paused != paused {
            self.flush(state);
            let seat = state.seat(id);
            seat.paused = paused;
            if !paused {
                seat.store.push(Cause::Paused.into());
            }
            self.follow_seats(state);
        }
    }

    pub(crate) fn release(&self, id: u64) -> Option<Buffer> {
        let state = &mut *self.lock();
        let index = state.seats.iter().position(|seat| seat.id == id)?;
        self.flush(state);
        let seat = state.seats.remove(index);
        self.follow_seats(state);
        let stopped = state.running.take_if(|_| state.seats.is_empty()).map(|running| running.feed);
        if let Some(feed) = stopped.filter(|feed| feed.must_retire()) {
            state.retired = Some(feed);
            self.0.vcpu.wake();
        }
        Some(seat.store.into_buffer())
    }

    pub(crate) fn await_threshold(&self, id: u64, timeout: Duration) -> bool {
        let mut state = self.lock();
        state.waiters += 1;
        let waited = self.0.due.wait_timeout_while(state, timeout, |state| !state.seat(id).store.is_due());
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
        !wait.timed_out()
    }

    fn announce(&self, state: &State) {
        if state.waiters > 0 && state.seats.iter().any(|seat| seat.store.is_due()) {
            self.0.due.notify_all();
        }
    }

    fn flush(&self, state: &mut State) {
        self.gather(state, Occasion::Poll, usize::MAX);
    }

    fn gather(&self, state: &mut State, occasion: Occasion, most: usize) -> bool {
        let context = self.context();
        if let Some(mut feed) = state.retired.take_if(|_| occasion != Occasion::Poll) {
            feed.retire(context);
        }
        let Some(Running { feed, unfinished, active, .. }) = &mut state.running else { return false };
        if !*active {
            return false;
        }
        if !*unfinished {
            feed.fetch(context, occasion);
        }
        let records = std::iter::from_fn(|| feed.next(context)).take(most);
        *unfinished = records.map(|record| deliver(&mut state.seats, record)).count() == most;
        let unfinished = *unfinished;
        self.announce(state);
        unfinished
    }

    /// The source that is recording, if any handle is attached and not paused.
    pub fn recording(&self) -> Option<Source> {
        self.lock().active().map(|running| running.source)
    }

    /// Moves up to `most` records from the hardware to the handles. If it returns `true` there may be more, and the
    /// next call goes on from there; the caller can read its own handles in between.
    pub fn collect(&self, occasion: Occasion, most: usize) -> bool {
        self.gather(&mut self.lock(), occasion, most)
    }

    /// Says whether the vCPU is doing anything of interest. While it is not, it is not stepped.
    pub fn set_focus(&self, focused: bool) {
        let state = &mut *self.lock();
        if std::mem::replace(&mut state.unfocused, !focused) == focused
            && let Some(running) = state.active()
        {
            running.feed.set_focus(self.context(), focused);
        }
    }

    /// Reports a branch of the guest's that no hardware saw: one that was stepped, or that the VMM carried out.
    /// `interrupted` says that the instruction at `from` did not run.
    pub fn moved(&self, from: u64, to: u64, interrupted: bool) {
        let state = &mut *self.lock();
        let Some(running) = state.active().filter(|running| running.source.sees_guest()) else { return };
        running.feed.expect_at(to);
        let branch = Branch::new(from, to, self.context().now());
        let branch = match interrupted {
            true => Branch { transfer: Transfer::Interrupt, ..branch },
            false => arch::classify(&*self.0.vcpu, branch),
        };
        deliver(&mut state.seats, Record::Branch(branch));
        self.announce(state);
    }

    /// Reports that a step ran on for more than one instruction.
    pub fn lost_step(&self) {
        let state = &mut *self.lock();
        if state.active().is_some_and(|running| running.source == Source::Step) {
            deliver(&mut state.seats, Cause::Resync.into());
            self.announce(state);
        }
    }
}
