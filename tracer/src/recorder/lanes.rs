//! Lets each vCPU's hits be recorded on a thread of its own.
//!
//! A *lane* is a recorder for one vCPU, which writes a stream of its own. It holds only the task that this vCPU is running. All other
//! tasks wait in a [`Pool`], which a lane locks when its vCPU switches. What lanes only read, they share with the main recorder, and
//! that can change only between forks.
//!
//! The target has to let one lane finish with a task before another comes to it. Whatever it does, no task is ever in two lanes, so
//! the trace is always one that can be read.

use std::sync::{Arc, Mutex, PoisonError};

use guestgraph_graph::builder::{ParkedTasks, Position};
use guestgraph_graph::{Handover, TaskId};
use rustc_hash::FxHashMap;

use super::Recorder;
use super::cache::CallCache;
use super::graph::Graph;
use super::shadow::ShadowStacks;
use super::tasks::KnownTasks;
use crate::misses::Selected;
use crate::plan::Policy;
use crate::symbolizer::Lookups;

/// What the lanes of one fork take turns with.
pub struct Pool {
    numbers: KnownTasks,
    parked: ParkedTasks,
    /// The address of the task that each lane has.
    running: Vec<u64>,
    /// For each task that a lane has let go of, that lane and the end of its records.
    handovers: FxHashMap<TaskId, (u16, Handover)>,
}

/// What a lane keeps from one fork to the next.
#[derive(Default)]
pub struct LaneCaches {
    calls: CallCache,
    lookups: Lookups,
    selected: Selected,
}

impl<'k> Recorder<'k> {
    /// Says whether nothing but its own vCPU's hits can touch a running task.
    fn can_fork(&self, policy: &Policy) -> bool {
        let graph = &self.graph;
        let is_running = |last_hit: &Position| graph.cpu(last_hit.cpu).task() == Some(last_hit.task);
        policy.sees_switches
            && !(self.is_stopped || self.shadows.is_in_use || graph.pool.is_some() || graph.tasks.is_full())
            && graph.tasks.last_hits_of_exiting().all(is_running)
    }

    /// Gives `run` a lane for each vCPU, unless hits have to be recorded in one order now.
    pub(super) fn fork(&mut self, policy: &Policy, run: impl FnOnce(&mut [Self])) {
        if !self.can_fork(policy) {
            return;
        }
        let graph = &mut self.graph;
        let cpu_count = graph.cpus.len();
        self.lane_caches.resize_with(cpu_count, LaneCaches::default);
        let outputs = graph.sink.output.fork();

        let mut lanes = Vec::with_capacity(cpu_count);
        for (cpu, (mut caches, output)) in (0..).zip(self.lane_caches.drain(..).zip(outputs)) {
            caches.selected.paused_pids.clone_from(&graph.selected.paused_pids);
            let sink = graph.sink.fork(output, caches.lookups);
            lanes.push(Self {
                graph: Graph { selected: caches.selected, ..graph.fork(cpu, sink) },
                shadows: ShadowStacks::new(0),
                events: self.events.clone(),
                cache: caches.calls,
                lane_caches: Vec::new(),
                is_stopped: false,
                corrupt_units: 0,
            });
        }

        let running = graph.cpus.iter().map(|cpu| cpu.task_address).collect();
        let (numbers, parked) = (KnownTasks::default(), ParkedTasks::default());
        let mut pool = Pool { numbers, parked, running, handovers: FxHashMap::default() };
        graph.swap_tasks(&mut pool);
        let pool = Arc::new(Mutex::new(pool));
        lanes.iter_mut().for_each(|lane| lane.graph.pool = Some(pool.clone()));

        run(&mut lanes);

        self.graph.swap_tasks(&mut pool.lock().unwrap_or_else(PoisonError::into_inner));
        self.join(lanes);
    }

    fn join(&mut self, lanes: Vec<Self>) {
        let graph = &mut self.graph;
        let mut outputs = Vec::new();
        for (cpu, lane) in lanes.into_iter().enumerate() {
            let Graph { builder, sink, tasks, mut selected, mut cpus, refused_hits, .. } = lane.graph;
            self.corrupt_units += lane.corrupt_units + refused_hits;
            graph.builder.join(builder);
            graph.tasks.join(tasks);
            graph.cpus[cpu] = cpus.swap_remove(cpu);
            graph.selected.take_from(&mut selected);
            let (output, lookups) = sink.into_parts();
            outputs.push(output);
            self.lane_caches.push(LaneCaches { calls: lane.cache, lookups, selected });
        }
        graph.sink.output.join(outputs);
    }
}

impl Graph<'_> {
    /// Exchanges all tasks but the running one with those in `pool`.
    fn swap_tasks(&mut self, pool: &mut Pool) {
        self.tasks.swap_known(&mut pool.numbers);
        self.builder.swap_parked(&mut pool.parked);
    }

    /// Lets a lane `switch` its vCPU to the task at `address`, with all tasks at hand that no other lane has. Returns `None` if
    /// another has that very task, which only a guest that writes to its rings can bring about.
    pub(super) fn switch_in_lane(
        &mut self,
        pool: &Mutex<Pool>,
        cpu: u16,
        address: u64,
        switch: impl FnOnce(&mut Self) -> Option<Position>,
    ) -> Option<Position> {
        let pool = &mut *pool.lock().unwrap_or_else(PoisonError::into_inner);
        if (0..).zip(&pool.running).any(|(other, &running)| other != cpu && running == address) {
            self.refused_hits += 1;
            self.sink.output.note_lost_hit(cpu);
            return None;
        }
        pool.running[usize::from(cpu)] = address;
        self.swap_tasks(pool);

        let previous = self.cpu(cpu).task();
        if let Some(&(other, handover)) = self.tasks.with_address(address).and_then(|next| pool.handovers.get(&next))
            && other != cpu
        {
            self.sink.output.writer().take_over(handover);
        }
        let at = switch(self);
        if let Some(previous) = previous {
            pool.handovers.insert(previous, (cpu, self.sink.output.writer().hand_over()));
        }

        self.builder.park_all_but(at.map(|at| at.task));
        self.swap_tasks(pool);
        at
    }
}
