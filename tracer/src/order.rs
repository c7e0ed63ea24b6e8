//! Keeps the trace in order.
//!
//! Inline probes buffer their hits, and the tracer reads them some time later. Whatever else goes into the trace, and
//! whatever changes the meaning of a hit, has to come after the hits that are waiting. This file is the only place that
//! sees to that, by two rules:
//!
//! - The only way to the [`Core`] is [`Ordered::catch_up`], which drains first.
//! - The only way to stop the guest is [`Core::pause`], which drains again once the last vCPU has stopped.

use std::ops::Range;
use std::time::Duration;

use guestgraph_graph::Nanos;

use crate::arming::Arming;
use crate::branches::{self, RecordReader};
use crate::events::EventProbes;
use crate::probes::ProbeTable;
use crate::recorder::{Recorder, RecorderSink};
use crate::target::Target;

/// The state that buffered hits depend on or change.
pub struct Core<'k, T> {
    pub target: T,
    pub table: ProbeTable,
    pub arming: Arming,
    pub events: EventProbes,
    pub recorder: Recorder<'k>,
    pub branch_reader: RecordReader,
}

impl<T: Target> Core<'_, T> {
    /// Gives the guest back `text`, and forgets the probes in it.
    pub fn remove_text(&mut self, pause: &T::Pause, text: Range<u64>) -> Result<(), T::Error> {
        self.table.remove_text(&text);
        self.events.remove_text(&text);
        self.target.remove_text(pause, text)
    }

    /// Stops every vCPU. When this returns, no hit is waiting and none can come.
    pub fn pause(&mut self) -> T::Pause {
        let pause = self.target.pause();
        self.drain();
        pause
    }

    #[inline]
    fn drain(&mut self) {
        loop {
            self.target.drain(&mut RecorderSink::new(&mut self.recorder, &self.table));
            let Some((vcpu, step)) = self.target.take_buffered_step() else { return };
            branches::buffered_step(self, &vcpu, step);
        }
    }
}

/// Guards the [`Core`] against use while hits are waiting.
pub struct Ordered<'k, T> {
    core: Core<'k, T>,
}

impl<'k, T: Target> Ordered<'k, T> {
    pub fn new(core: Core<'k, T>) -> Self {
        Self { core }
    }

    /// Records every hit that is waiting, and then gives access to everything.
    #[inline]
    pub fn catch_up(&mut self) -> &mut Core<'k, T> {
        self.core.drain();
        &mut self.core
    }

    /// Takes the core apart, once every hit has been recorded.
    pub fn into_core(mut self) -> Core<'k, T> {
        self.core.drain();
        self.core
    }

    /// Lets the target deliver hits in some way of its own.
    pub fn drain_with<R>(&mut self, deliver: impl FnOnce(&mut T, &mut RecorderSink<'_, 'k>) -> R) -> R {
        let Core { target, table, recorder, .. } = &mut self.core;
        deliver(target, &mut RecorderSink::new(recorder, table))
    }

    /// Gives read access, which cannot put anything out of order.
    pub fn peek(&self) -> &Core<'k, T> {
        &self.core
    }

    /// Gives access to the target, which cannot write to the trace.
    pub fn target_mut(&mut self) -> &mut T {
        &mut self.core.target
    }

    /// Charges a stopped vCPU for its stop. It has buffered nothing since then, so there is nothing to wait for.
    pub fn charge_stop(&mut self, cpu: u16, cost: Duration) {
        self.core.recorder.output().charge(cpu, Nanos::from(cost).0);
    }
}
