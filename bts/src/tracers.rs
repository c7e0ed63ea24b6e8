//! One vCPU's source, and the tracers that share it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use guestgraph_graph::Nanos;

use crate::buffer::Queue;
use crate::source::{Context, Driver, open_driver};
use crate::{Branch, Buffer, Cause, Error, Handle, Mode, Record, Refused, Source, Transfer, Vcpu, arch};

/// Why [`Tracers::collect`] is called, and on which thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The vCPU has hit a breakpoint. The caller is the vCPU's thread.
    Hit,
    /// [`Vcpu::wake`] was called. The caller is the vCPU's thread.
    Woken,
    /// Time has passed, or the guest's code is about to change. The caller may be any thread.
    Poll,
}

impl Occasion {
    pub(crate) fn is_on_vcpu_thread(self) -> bool {
        self != Self::Poll
    }
}

/// The state behind one [`Handle`].
pub(crate) struct Tracer {
    id: u64,
    pub paused: bool,
    pub queue: Queue,
}

struct OpenSource {
    source: Source,
    driver: Box<dyn Driver>,
    /// Whether some tracer is not paused.
    active: bool,
    /// Whether the last collection stopped at its limit, so that the driver may still hold fetched records.
    has_backlog: bool,
}

#[derive(Default)]
pub(crate) struct State {
    /// The source is open for as long as there are tracers.
    open: Option<OpenSource>,
    /// A driver that has been closed, and is waiting for the vCPU's thread to clean up after it.
    closing: Option<Box<dyn Driver>>,
    tracers: Vec<Tracer>,
    last_id: u64,
    unfocused: bool,
    /// How many threads are in [`Handle::wait`].
    waiters: usize,
}

impl State {
    pub fn tracer(&mut self, id: u64) -> &mut Tracer {
        self.tracers.iter_mut().find(|tracer| tracer.id == id).expect("a handle has a tracer until it is dropped")
    }

    fn active_source(&mut self) -> Option<&mut OpenSource> {
        self.open.as_mut().filter(|open| open.active)
    }
}

fn deliver(tracers: &mut [Tracer], record: Record) {
    for tracer in tracers {
        if !tracer.paused {
            tracer.queue.push(record);
        }
    }
}

struct Shared {
    vcpu: Box<dyn Vcpu>,
    epoch: Instant,
    state: Mutex<State>,
    threshold_reached: Condvar,
}

/// The branch tracers of one vCPU. Clones share them.
#[derive(Clone)]
pub struct Tracers(Arc<Shared>);

impl Tracers {
    /// Makes an empty set of tracers. Their records will count time from `epoch`.
    pub fn new(vcpu: impl Vcpu + 'static, epoch: Instant) -> Self {
        let state = Mutex::default();
        Self(Arc::new(Shared { vcpu: Box::new(vcpu), epoch, state, threshold_reached: Condvar::new() }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn context(&self) -> Context<'_> {
        Context { vcpu: &*self.0.vcpu, epoch: self.0.epoch }
    }

    /// Adds a tracer. The first one opens `source`, and if that has a ring of its own, makes it as large as `buffer`.
    pub fn request(&self, source: Source, buffer: Buffer, mode: Mode) -> Result<Handle, Refused> {
        let state = &mut *self.lock();
        if let Err(error) = self.prepare_source(state, source, buffer.capacity(), mode) {
            tracing::debug!(%source, %error, "refused a branch tracer");
            return Err(Refused { error, buffer });
        }
        state.last_id += 1;
        let id = state.last_id;
        tracing::debug!(%source, id, capacity = buffer.capacity(), ?mode, "attached a branch tracer");
        state.tracers.push(Tracer { id, paused: false, queue: Queue::new(buffer, mode) });
        self.update_active(state);
        Ok(Handle { tracers: self.clone(), id, source })
    }

    /// Checks a request, and gets the `wanted` source ready for one more tracer.
    fn prepare_source(&self, state: &mut State, wanted: Source, capacity: usize, mode: Mode) -> Result<(), Error> {
        if let Mode::Threshold(threshold) = mode
            && !(1..=capacity).contains(&threshold)
        {
            return Err(Error::Threshold { threshold, capacity });
        }
        match &state.open {
            Some(open) if open.source != wanted => return Err(Error::Clash { wanted, running: open.source }),
            // Branches from before the request must not reach the new tracer.
            Some(_) => self.flush(state),
            None => {
                let driver = open_driver(wanted, self.context(), capacity * Buffer::RECORD_BYTES)?;
                state.open = Some(OpenSource { source: wanted, driver, active: false, has_backlog: false });
            }
        }
        Ok(())
    }

    /// Starts or stops the source, so that it records exactly while some tracer is not paused.
    fn update_active(&self, state: &mut State) {
        let active = state.tracers.iter().any(|tracer| !tracer.paused);
        if let Some(open) = &mut state.open
            && open.active != active
        {
            open.active = active;
            open.driver.set_active(self.context(), active);
            open.driver.set_focus(self.context(), active && !state.unfocused);
        }
    }

    pub(crate) fn set_paused(&self, id: u64, paused: bool) {
        let state = &mut *self.lock();
        if state.tracer(id).paused == paused {
            return;
        }
        self.flush(state);
        let tracer = state.tracer(id);
        tracer.paused = paused;
        if !paused {
            tracer.queue.push(Cause::Paused.into());
        }
        self.update_active(state);
    }

    /// Removes a tracer and returns its buffer, or `None` if it has been removed already.
    pub(crate) fn release(&self, id: u64) -> Option<Buffer> {
        let state = &mut *self.lock();
        let index = state.tracers.iter().position(|tracer| tracer.id == id)?;
        self.flush(state);
        let tracer = state.tracers.remove(index);
        self.update_active(state);
        if state.tracers.is_empty()
            && let Some(open) = state.open.take()
            && open.driver.needs_cleanup()
        {
            state.closing = Some(open.driver);
            self.0.vcpu.wake();
        }
        Some(tracer.queue.into_buffer())
    }

    pub(crate) fn wait_for_threshold(&self, id: u64, timeout: Duration) -> bool {
        let mut state = self.lock();
        state.waiters += 1;
        let is_below_threshold = |state: &mut State| !state.tracer(id).queue.has_reached_threshold();
        let waited = self.0.threshold_reached.wait_timeout_while(state, timeout, is_below_threshold);
        let (mut state, result) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
        !result.timed_out()
    }

    fn notify_waiters(&self, state: &State) {
        if state.waiters > 0 && state.tracers.iter().any(|tracer| tracer.queue.has_reached_threshold()) {
            self.0.threshold_reached.notify_all();
        }
    }

    /// Moves all that the hardware holds to the tracers.
    fn flush(&self, state: &mut State) {
        self.collect_locked(state, Occasion::Poll, usize::MAX);
    }

    fn collect_locked(&self, state: &mut State, occasion: Occasion, max_records: usize) -> bool {
        let context = self.context();
        if occasion.is_on_vcpu_thread()
            && let Some(mut driver) = state.closing.take()
        {
            driver.clean_up(context);
        }
        let Some(open) = state.open.as_mut().filter(|open| open.active) else { return false };
        if !open.has_backlog {
            open.driver.fetch(context, occasion);
        }
        let mut delivered = 0;
        while delivered < max_records
            && let Some(record) = open.driver.next_record(context)
        {
            deliver(&mut state.tracers, record);
            delivered += 1;
        }
        let has_backlog = delivered == max_records;
        open.has_backlog = has_backlog;
        self.notify_waiters(state);
        has_backlog
    }

    /// Returns the source that is recording, if there is a tracer that is not paused.
    pub fn active_source(&self) -> Option<Source> {
        self.lock().active_source().map(|open| open.source)
    }

    /// Moves up to `max_records` from the hardware to the tracers. If it returns `true` there may be more, and the next
    /// call goes on from there. The caller can read its own handles in between.
    pub fn collect(&self, occasion: Occasion, max_records: usize) -> bool {
        self.collect_locked(&mut self.lock(), occasion, max_records)
    }

    /// Says whether the vCPU is doing anything of interest. It is single-stepped only while it is.
    pub fn set_focus(&self, focused: bool) {
        let state = &mut *self.lock();
        let was_focused = !state.unfocused;
        state.unfocused = !focused;
        if focused != was_focused
            && let Some(open) = state.active_source()
        {
            open.driver.set_focus(self.context(), focused);
        }
    }

    /// Reports a branch of the guest's that no hardware saw: one that was stepped, or that the VMM carried out.
    /// `interrupted` means that the instruction at `from` did not run.
    pub fn report_branch(&self, from: u64, to: u64, interrupted: bool) {
        let state = &mut *self.lock();
        let Some(open) = state.active_source().filter(|open| open.source.sees_guest()) else { return };
        open.driver.expect_resume_at(to);
        let mut branch = Branch::new(from, to, self.context().now());
        if interrupted {
            branch.transfer = Transfer::Interrupt;
        } else {
            branch = arch::classify(&*self.0.vcpu, branch);
        }
        deliver(&mut state.tracers, Record::Branch(branch));
        self.notify_waiters(state);
    }

    /// Reports a stepped branch that the VMM has decoded by itself, and that was taken at `time`. `length` is that of its
    /// instruction.
    pub fn report_decoded_branch(&self, from: u64, to: u64, time: Nanos, transfer: Transfer, length: u8) {
        self.report_step(Record::Branch(Branch { transfer, length, ..Branch::new(from, to, time) }));
    }

    /// Reports that a single step ran on for more than one instruction, so that branches may be missing.
    pub fn report_lost_step(&self) {
        self.report_step(Cause::Resync.into());
    }

    fn report_step(&self, record: Record) {
        let state = &mut *self.lock();
        if state.active_source().is_some_and(|open| open.source == Source::Step) {
            deliver(&mut state.tracers, record);
            self.notify_waiters(state);
        }
    }
}
