//! The fast path for the plain calls and returns that make up nearly all buffered hits.
//!
//! Most of a call's record depends only on its probe and its return address. Once the recorder has made such a record,
//! this cache keeps those parts, and later calls from the same place go straight from the target's buffer to the trace's
//! bytes. The cache decides nothing: it declines whatever is unusual, and the recorder would make the same records.

use guestgraph_graph::builder::{EncodedCall, Position, Stack};
use prefetch_index::prefetch_index;

use super::graph::Graph;
use crate::target::{PlainHits, ProbeCosts};

/// A fork and an exec alone make calls from thousands of places.
const SETS: usize = 1 << 14;
const WAYS: usize = 2;

/// Stacks begin and end at multiples of this.
const STACK_ALIGNMENT: u64 = 4096;

#[derive(Clone, Copy)]
pub struct CachedCall {
    /// The [`crate::PlainEntry::key`].
    pub key: u64,
    /// Whether the function or its caller runs only in interrupts.
    pub is_always_interrupt: bool,
    pub call: EncodedCall,
}

/// Each of these fills one line of the CPU's cache.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Set([Option<CachedCall>; WAYS]);

const _: () = assert!(size_of::<Set>() == 64);

/// A set-associative cache of calls that have been recorded before.
pub struct CallCache {
    sets: Box<[Set; SETS]>,
    /// The indices of the sets that hold a call.
    used_sets: Vec<usize>,
    /// The generation of the probe table that the calls were derived from.
    generation: u64,
}

/// Fibonacci hashing, which spreads nearby addresses over all the sets.
#[inline(always)]
fn set_index(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SETS.ilog2())) as usize
}

impl Default for CallCache {
    fn default() -> Self {
        let Ok(sets) = vec![Set::default(); SETS].try_into() else { unreachable!("the vector has that length") };
        Self { sets, used_sets: Vec::new(), generation: 0 }
    }
}

impl CallCache {
    pub fn clear(&mut self) {
        self.used_sets.drain(..).for_each(|index| self.sets[index] = Set::default());
    }

    /// Empties the cache if rules or probes have changed since it was filled.
    #[inline(always)]
    pub fn revalidate(&mut self, generation: u64) {
        if self.generation != generation {
            self.generation = generation;
            self.clear();
        }
    }

    pub fn insert(&mut self, call: CachedCall) {
        let index = set_index(call.key);
        let Set(set) = &mut self.sets[index];
        if set[0].is_none() {
            self.used_sets.push(index);
        }
        if set.iter().flatten().all(|cached| cached.key != call.key) {
            *set = [Some(call), set[0]];
        }
    }

    /// Records hits from the start of `hits` until one needs the recorder, and returns the rest. `latest` is the last hit
    /// of their task.
    #[inline(never)]
    pub fn record<H: PlainHits>(
        &self,
        graph: &mut Graph<'_>,
        mut latest: Position,
        costs: ProbeCosts,
        mut hits: H,
    ) -> H {
        let Graph { builder, sink, layout, cpus, .. } = graph;
        let cpu = &mut cpus[usize::from(latest.cpu)];
        let (stack_start, stack_len) = match builder.innermost(latest.task) {
            Some((Stack::Other(_), slot)) => (slot & !(STACK_ALIGNMENT - 1), STACK_ALIGNMENT),
            _ => (cpu.task_stack, layout.stack_size()),
        };
        let sets = &*self.sets;
        // Nearly all of a probe's cost comes after it has read the time, so each record carries that of the one before.
        let mut cost = sink.output.take_cost(latest.cpu);
        let mut calls = 0;

        if let Some(mut fast_path) = builder.fast_path(&latest, cpu.identity, sink.output.writer()) {
            while let Some((hit, position)) = hits.peek()
                && hit.slot.wrapping_sub(stack_start) < stack_len
            {
                if let Some(key) = hits.upcoming_key() {
                    prefetch_index(sets, set_index(key));
                }
                if let Some(entry) = hit.entry {
                    let Set(set) = &sets[set_index(entry.key)];
                    let Some(cached) = set.iter().flatten().find(|cached| cached.key == entry.key) else { break };
                    let in_interrupt = cached.is_always_interrupt | entry.in_interrupt;
                    if !fast_path.enter(&cached.call, hit.slot, in_interrupt, hit.time, cost) {
                        break;
                    }
                    calls += 1;
                    cost = costs.entry;
                    latest.time = hit.time;
                } else {
                    let handled = match hit.returns_to {
                        Some(address) => fast_path.exit_to(hit.slot, address, hit.time, cost),
                        None => fast_path.exit(hit.slot, hit.time, cost),
                    };
                    let Some(made_record) = handled else { break };
                    cost = if made_record { costs.exit } else { cost + costs.exit };
                }
                hits.consume(&position);
            }
        }

        cpu.latest = Some(latest);
        sink.output.count_calls(calls);
        sink.output.charge(latest.cpu, cost);
        hits
    }
}
