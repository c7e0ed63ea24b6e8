//! Follows every task's open calls through the digests of a trace's segments.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::digest::{Digest, Stretch};
use super::state::{EndedCall, OpenCall, Spent, TaskState, Totals};
use crate::TaskId;

#[derive(Default)]
pub struct Task {
    pub state: TaskState,
    has_called: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub tasks: BTreeMap<TaskId, Task>,
    pub totals: Totals,
    /// The latest time of any record so far.
    pub latest_time: Option<u64>,
    /// Whether the times of open calls may differ from what a reader finds. Their nesting is always right.
    pub is_inexact: bool,
}

impl Ledger {
    /// Takes in one segment, which is in the span with this number. Returns its ends of calls from earlier spans, in order.
    pub fn absorb(&mut self, digests: &[Arc<Digest>], span: u32) -> Vec<EndedCall> {
        let mut stretches = Vec::new();
        for (stream, digest) in digests.iter().enumerate() {
            self.totals.add(&digest.totals);
            self.latest_time = self.latest_time.max(digest.times.map(|(_, latest)| latest));
            self.is_inexact |= digest.is_inexact;
            stretches.extend(digest.stretches.iter().map(|stretch| (stream, stretch)));
        }
        stretches.sort_by_key(|&(stream, stretch)| (stretch.order, stream));

        let mut ended = Vec::new();
        for (stream, stretch) in stretches {
            self.apply(stretch, span, |(order, count), call| ended.push(((order, stream, count), call)));
        }
        ended.sort_unstable_by_key(|&(order, _)| order);
        ended.into_iter().map(|(_, call)| call).collect()
    }

    fn apply(&mut self, stretch: &Stretch, span: u32, mut on_end: impl FnMut((u64, usize), EndedCall)) {
        let task = self.tasks.entry(stretch.task).or_default();
        if stretch.has_calls && !std::mem::replace(&mut task.has_called, true) {
            self.totals.tasks += 1;
        }

        let state = &mut task.state;
        if let Some(lead) = stretch.lead {
            // The stretch has counted its times from its first, and a reader would go on from the later one.
            self.is_inexact |= lead.first_time < state.time;
            let gap = lead.first_time.saturating_sub(state.time);
            let mut spent = Spent { elapsed: gap, cost: lead.first_cost.min(gap), off_cpu: 0 };
            spent.add(&lead.rest);
            if state.is_off_cpu {
                spent = Spent { cost: 0, off_cpu: spent.elapsed, ..spent };
            }
            state.calls.last_mut().into_iter().for_each(|innermost| innermost.times.own.add(&spent));
            state.time = stretch.time;
        }

        for closing in &stretch.closings {
            let Some(OpenCall { mut times, irq, span: first_span, .. }) = state.calls.pop() else {
                self.is_inexact = true;
                break;
            };
            times.add(&closing.times);
            state.calls.last_mut().into_iter().for_each(|outer| outer.times.add_callee(&times, irq));
            if first_span < span {
                let call = EndedCall {
                    task: stretch.task.0,
                    depth: state.calls.len(),
                    span: first_span,
                    ending: closing.ending,
                    cpu: closing.cpu,
                    time: closing.time,
                    name: closing.name.or(state.name),
                    operations: closing.operations.clone(),
                    times,
                };
                on_end(closing.order, call);
            }
        }

        state.calls.last_mut().into_iter().for_each(|innermost| innermost.times.add(&stretch.times));
        let opened = stretch.open_calls.iter();
        state.calls.extend(opened.map(|call| OpenCall { name: call.name.or(state.name), span, ..call.clone() }));
        state.name = stretch.name.or(state.name);
        (state.cpu, state.is_off_cpu) = stretch.place.unwrap_or((state.cpu, state.is_off_cpu));
        if stretch.has_exited {
            self.is_inexact |= !state.calls.is_empty();
            self.tasks.remove(&stretch.task);
        }
    }
}
