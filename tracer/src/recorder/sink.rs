//! Takes a target's buffered hits to the recorder.

use std::sync::{Mutex, PoisonError};

use guestgraph_graph::Identity;

use super::Recorder;
use crate::probes::ProbeTable;
use crate::target::{Hit, HitSink, PlainHits, ProbeCosts};

/// The tracer's end of [`crate::Target::drain`].
pub struct RecorderSink<'a, 'k> {
    recorder: &'a mut Recorder<'k>,
    table: &'a ProbeTable,
}

impl<'a, 'k> RecorderSink<'a, 'k> {
    #[inline(always)]
    pub(crate) fn new(recorder: &'a mut Recorder<'k>, table: &'a ProbeTable) -> Self {
        Self { recorder, table }
    }

    /// Has each lane of a fork compress its own stream, if their segment is about to end. No hit may follow. `run` must call its job
    /// once for each lane, with the number of that.
    pub fn compress_if_due(lanes: &mut [Self], run: impl FnOnce(&(dyn Fn(usize) + Sync))) {
        if lanes.iter_mut().any(|lane| lane.recorder.output().writer().is_full()) {
            let writers = Vec::from_iter(lanes.iter_mut().map(|lane| Mutex::new(lane.recorder.output().writer())));
            run(&|cpu| writers[cpu].lock().unwrap_or_else(PoisonError::into_inner).compress());
        }
    }
}

impl HitSink for RecorderSink<'_, '_> {
    #[inline(always)]
    fn hit(&mut self, hit: &Hit<'_>) {
        self.recorder.record(self.table, hit);
    }

    #[inline(always)]
    fn plain_hits<H: PlainHits>(
        &mut self,
        cpu: u16,
        task: u64,
        identity: Option<Identity>,
        costs: ProbeCosts,
        hits: H,
    ) -> H {
        let recorder = &mut *self.recorder;
        let Some(latest) = recorder.start_of_plain_hits(cpu, task, identity) else { return hits };
        recorder.cache.revalidate(self.table.generation());
        recorder.cache.record(&mut recorder.graph, latest, costs, hits)
    }

    #[inline(always)]
    fn charge(&mut self, cpu: u16, nanoseconds: u64) {
        self.recorder.output().charge(cpu, nanoseconds);
    }

    fn corrupt(&mut self, cpu: u16, units: u64) {
        if !self.recorder.is_stopped {
            self.recorder.note_corruption(cpu, units);
        }
    }

    fn running_task(&self, cpu: u16) -> u64 {
        self.recorder.graph.cpu(cpu).task_address
    }

    fn fork(&mut self, deliver: impl FnOnce(&mut [RecorderSink<'_, '_>])) {
        let table = self.table;
        self.recorder.fork(table.policy(), |lanes| {
            deliver(&mut Vec::from_iter(lanes.iter_mut().map(|lane| RecorderSink::new(lane, table))));
        });
    }
}
