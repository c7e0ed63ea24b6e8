//! The parts from which both kinds of report on functions are collected.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::histogram::HistogramDef;
use super::{FunctionRow, Histogram};
use crate::names::Names;
use crate::trace::Delays;
use crate::{Call, Close, Nanos, SymbolId, Symbols, TaskId, Trace};

/// The running totals for one row, in nanoseconds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    calls: u64,
    outermost: u64,
    /// The sum of the durations of the calls that are not recursive.
    total: u64,
    /// The part of that which was off the CPU, and the part of this in which the task was runnable.
    off_cpu: u64,
    runnable: u64,
    /// The sum of the durations of all calls.
    sum: u64,
    self_time: u64,
    max: u64,
    #[serde(with = "HistogramDef")]
    durations: Histogram,
}

impl Totals {
    #[inline(always)]
    pub fn add(&mut self, call: &Call, close: &Close, is_recursive: bool, delays: Option<&Delays>) {
        if let Some(delays) = delays.filter(|_| close.asleep > Nanos(0) && !is_recursive) {
            self.off_cpu = self.off_cpu.saturating_add(close.asleep.0);
            self.runnable = self.runnable.saturating_add(delays.runnable(call, close).0);
        }
        if call.depth == 0 {
            self.outermost = self.outermost.saturating_add(close.duration.0);
        }
        self.add_inner(close.duration, close.self_time, is_recursive);
    }

    /// Does the same for a call that is inside another.
    #[inline(always)]
    pub fn add_inner(&mut self, Nanos(duration): Nanos, self_time: Nanos, is_recursive: bool) {
        if !is_recursive {
            self.total = self.total.saturating_add(duration);
        }
        self.calls += 1;
        self.sum = self.sum.saturating_add(duration);
        self.self_time = self.self_time.saturating_add(self_time.0);
        self.max = self.max.max(duration);
        self.durations.add(Nanos(duration));
    }

    pub fn merge(&mut self, other: Self) {
        self.calls += other.calls;
        self.outermost = self.outermost.saturating_add(other.outermost);
        self.total = self.total.saturating_add(other.total);
        self.off_cpu = self.off_cpu.saturating_add(other.off_cpu);
        self.runnable = self.runnable.saturating_add(other.runnable);
        self.sum = self.sum.saturating_add(other.sum);
        self.self_time = self.self_time.saturating_add(other.self_time);
        self.max = self.max.max(other.max);
        self.durations.merge(other.durations);
    }
}

/// Numbers the functions that get a row, and names those rows.
pub struct RowNames {
    symbols: Symbols,
    names: Names,
    /// One symbol that has each name.
    symbol_by_name: Vec<SymbolId>,
    has_wakeups: bool,
}

impl RowNames {
    pub fn new(trace: &Trace) -> Self {
        let symbols = trace.symbols();
        let names = Names::labels(symbols);
        let mut symbol_by_name = vec![SymbolId(0); names.all().len()];
        symbols.ids().for_each(|id| symbol_by_name[names.index_of(id)] = id);
        Self { symbols: symbols.clone(), names, symbol_by_name, has_wakeups: trace.header().wakeups }
    }

    pub fn len(&self) -> usize {
        self.symbol_by_name.len()
    }

    #[inline(always)]
    pub fn index_of(&self, function: SymbolId) -> u32 {
        self.names.index_of(function) as u32
    }

    /// Returns a row that has no task, unless there were no calls.
    pub fn row(&self, name: u32, totals: Totals) -> Option<FunctionRow> {
        let symbol = &self.symbols[self.symbol_by_name[name as usize]];
        let max = Nanos(totals.max);
        Some(FunctionRow {
            average: Nanos(totals.sum.checked_div(totals.calls)?),
            function: symbol.full_name(),
            sympos: symbol.sympos,
            label: self.names.all()[name as usize].clone(),
            task: None,
            identity: None,
            outermost: Nanos(totals.outermost),
            calls: totals.calls,
            total: Nanos(totals.total),
            self_time: Nanos(totals.self_time),
            runnable: self.has_wakeups.then_some(Nanos(totals.runnable)),
            blocked: self.has_wakeups.then_some(Nanos(totals.off_cpu).since(Nanos(totals.runnable))),
            // The middle of the last bucket can lie above the longest call.
            p50: totals.durations.percentile(50).min(max),
            p99: totals.durations.percentile(99).min(max),
            max,
            durations: totals.durations,
        })
    }
}

/// Recognises recursion: a call inside another that has the same name and the same tag.
pub struct OpenCalls<T> {
    /// The task of the latest call or return, and its open calls.
    task: TaskId,
    stack: Vec<(u32, T)>,
    /// How often each name is in that stack.
    counts: Vec<u32>,
    others: FxHashMap<TaskId, Vec<(u32, T)>>,
}

impl<T: Copy + PartialEq> OpenCalls<T> {
    pub fn new(names: usize) -> Self {
        Self { task: TaskId(0), stack: Vec::new(), counts: vec![0; names], others: FxHashMap::default() }
    }

    #[inline(never)]
    fn switch_to(&mut self, task: TaskId) {
        let previous = std::mem::replace(&mut self.stack, self.others.remove(&task).unwrap_or_default());
        previous.iter().for_each(|&(name, _)| self.counts[name as usize] -= 1);
        self.stack.iter().for_each(|&(name, _)| self.counts[name as usize] += 1);
        if !previous.is_empty() {
            self.others.insert(self.task, previous);
        }
        self.task = task;
    }

    /// Returns how many of the latest task's open calls have this name.
    #[inline(always)]
    pub fn count_mut(&mut self, name: u32) -> &mut u32 {
        &mut self.counts[name as usize]
    }

    #[inline(always)]
    pub fn enter(&mut self, task: TaskId, name: u32, tag: T) {
        if self.task != task {
            self.switch_to(task);
        }
        self.stack.push((name, tag));
        self.counts[name as usize] += 1;
    }

    /// Ends the task's innermost call. Returns its name and its tag, and whether it was recursive.
    #[inline(always)]
    pub fn leave(&mut self, task: TaskId) -> Option<(u32, T, bool)> {
        if self.task != task {
            self.switch_to(task);
        }
        let (name, tag) = self.stack.pop()?;
        let count = &mut self.counts[name as usize];
        *count -= 1;
        Some((name, tag, *count > 0 && self.stack.contains(&(name, tag))))
    }
}
