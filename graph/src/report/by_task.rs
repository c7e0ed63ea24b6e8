//! The report on each task's functions, in bounded memory.
//!
//! A process that lives for a millisecond has a thousand rows. So the totals are set aside whenever they have grown large, and each
//! task's parts are put together again as its rows are wanted.

use std::collections::BTreeMap;
use std::io;

use rustc_hash::FxHashMap;

use super::functions::sort_rows;
use super::totals::{OpenCalls, RowNames, Totals};
use super::{FunctionRow, Sort};
use crate::spill::{Spill, Spilled};
use crate::trace::Delays;
use crate::trace::index::{decode, encode};
use crate::{Call, Close, Error, Identity, Nanos, Selection, TaskId, Trace, Visitor, walk};

/// The totals are set aside once they take about this many bytes.
const MAX_BYTES: usize = if cfg!(test) { 4 << 10 } else { 40 << 20 };

/// A row takes about this many bytes, and a call up to this many more for its duration.
const BYTES_PER_ROW: usize = 256;
const BYTES_PER_CALL: usize = 12;

const ZSTD_LEVEL: i32 = 1;

/// The index of a pair of task and identity, in the order of their first calls.
type Owner = u32;

/// The rows of a report by task.
pub struct TaskRows {
    names: RowNames,
    sort: Sort,
    owners: Vec<(TaskId, Option<Identity>)>,
    spill: Spill,
    /// Each of these is a compressed list of owners, names and their totals.
    parts: BTreeMap<TaskId, Vec<Spilled>>,
    /// The number of all calls, and the time of the outermost ones.
    pub calls: u64,
    pub outermost: Nanos,
}

struct Collector<'a> {
    delays: Option<&'a Delays>,
    rows: TaskRows,
    open: OpenCalls<Owner>,
    owner_indices: FxHashMap<(TaskId, Option<Identity>), Owner>,
    latest_owner: usize,
    totals: FxHashMap<(Owner, u32), Totals>,
    /// The number of calls in those.
    calls: usize,
}

impl Collector<'_> {
    fn owner_of(&mut self, call: &Call) -> Owner {
        let owners = &mut self.rows.owners;
        if owners.get(self.latest_owner).is_none_or(|(task, identity)| (*task, identity) != (call.task, &call.identity))
        {
            self.latest_owner = *self.owner_indices.entry((call.task, call.identity)).or_insert_with(|| {
                owners.push((call.task, call.identity));
                owners.len() as Owner - 1
            }) as usize;
        }
        self.latest_owner as Owner
    }

    fn set_totals_aside(&mut self) -> io::Result<()> {
        let task_of = |((owner, _), _): &(&(Owner, u32), &Totals)| self.rows.owners[*owner as usize].0;
        let mut all = Vec::from_iter(&self.totals);
        all.sort_by_cached_key(task_of);
        let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        for part in all.chunk_by(|left, right| task_of(left) == task_of(right)) {
            let spilled = self.rows.spill.put(&compressor.compress(&encode(&part))?)?;
            self.rows.parts.entry(task_of(&part[0])).or_default().push(spilled);
        }
        self.totals.clear();
        self.calls = 0;
        Ok(())
    }
}

impl Visitor for Collector<'_> {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let owner = self.owner_of(call);
        self.open.enter(call.task, self.rows.names.index_of(call.function), owner);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some((name, owner, is_recursive)) = self.open.leave(call.task) else { return Ok(()) };
        self.totals.entry((owner, name)).or_default().add(call, close, is_recursive, self.delays);
        self.calls += 1;
        self.rows.calls += 1;
        if call.depth == 0 {
            self.rows.outermost = self.rows.outermost.plus(close.duration);
        }
        let bytes = self.totals.len() * BYTES_PER_ROW + self.calls * BYTES_PER_CALL;
        if bytes > MAX_BYTES { self.set_totals_aside() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.set_totals_aside()
    }
}

impl TaskRows {
    pub fn collect(trace: &Trace, selection: &Selection, sort: Sort) -> Result<Self, Error> {
        let names = RowNames::new(trace);
        let mut collector = Collector {
            delays: trace.delays(),
            open: OpenCalls::new(names.len()),
            rows: Self {
                names,
                sort,
                owners: Vec::new(),
                spill: Spill::default(),
                parts: BTreeMap::new(),
                calls: 0,
                outermost: Nanos(0),
            },
            owner_indices: FxHashMap::default(),
            latest_owner: 0,
            totals: FxHashMap::default(),
            calls: 0,
        };
        walk(trace, selection, &mut collector)?;
        Ok(collector.rows)
    }

    /// Iterates over the tasks in order, and gives the rows of each.
    pub fn by_task(&self) -> impl Iterator<Item = io::Result<Vec<FunctionRow>>> {
        self.parts.values().map(|parts| self.rows_from(parts))
    }

    fn rows_from(&self, parts: &[Spilled]) -> io::Result<Vec<FunctionRow>> {
        let mut by_owner = BTreeMap::<Owner, FxHashMap<u32, Totals>>::new();
        for &part in parts {
            let bytes = zstd::decode_all(&self.spill.get(part)?[..])?;
            for ((owner, name), totals) in
                decode::<Vec<((Owner, u32), Totals)>>(&bytes).ok_or(io::ErrorKind::InvalidData)?
            {
                by_owner.entry(owner).or_default().entry(name).or_default().merge(totals);
            }
        }

        let mut rows = Vec::new();
        for (owner, all_totals) in by_owner {
            let ((task, identity), first) = (self.owners[owner as usize], rows.len());
            let unowned = all_totals.into_iter().filter_map(|(name, totals)| self.names.row(name, totals));
            rows.extend(unowned.map(|row| FunctionRow { task: Some(task), identity, ..row }));
            sort_rows(&mut rows[first..], self.sort);
        }
        Ok(rows)
    }
}
