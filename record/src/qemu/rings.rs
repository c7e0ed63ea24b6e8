//! Turns the records in the plugin's rings into the tracer's hits, in the order of their times.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::atomic::Ordering;
use std::time::Instant;

use guestgraph_graph::branch::Transfer;
use guestgraph_graph::{Comm, Identity, Nanos, Origin};
use guestgraph_guest::tasks::{CpuStacks, Layout, TaskLocation};
use guestgraph_plugin::AddressSpace;
use guestgraph_plugin::arch::Flow;
use guestgraph_plugin::ring::{Header, Kind, MAX_REGISTERS, RECORD_WORDS, Record, Ring};
use guestgraph_qemu::Vm;
use guestgraph_tracer::{
    Callee, EntryHit, Hit, HitKind, HitSink, HitTask, PlainEntry, PlainHit, PlainHits, ProbeCosts, ProbeId, RecipeId,
    TakenBranch,
};

use super::vcpu::{QemuVcpu, Recorded};

/// The task that a vCPU is running, at the place that its ring has been read up to.
#[derive(Clone, Copy, Default)]
pub struct RunningTask {
    address: u64,
    stack: u64,
    irq_stack: u64,
    identity: Option<Identity>,
}

impl RunningTask {
    fn parse(payload: &[u64]) -> Option<Self> {
        let [address, stack, irq_stack, pid, name_start, name_end] = payload.try_into().ok()?;
        // The name's words have been copied, and not loaded in the guest's byte order.
        let comm = Comm::new([name_start, name_end].map(u64::to_ne_bytes).as_flattened());
        Some(Self { address, stack, irq_stack, identity: Some(Identity { pid: pid as u32, comm }) })
    }

    #[inline(always)]
    fn other_stack(&self, layout: &Layout, slot: u64) -> Option<u64> {
        let stacks = CpuStacks { irq: self.irq_stack, ..CpuStacks::default() };
        (!layout.is_on(self.stack, slot)).then(|| layout.other_stack(&stacks, slot))
    }

    #[inline(always)]
    pub fn at(&self, layout: &Layout, slot: u64) -> HitTask {
        let location =
            TaskLocation { task: self.address, task_stack: self.stack, other_stack: self.other_stack(layout, slot) };
        HitTask::Known { location, identity: self.identity }
    }
}

/// The records of one ring that come before those of every other.
#[derive(Clone, Copy)]
struct Batch<'a> {
    ring: &'a Ring,
    position: u64,
    end: u64,
    /// The latest time that is in the batch.
    limit: u64,
    epoch: u64,
    time_unit: NonZeroU64,
    has_link_register: bool,
}

impl Batch<'_> {
    #[inline(always)]
    fn next_record(&self) -> Option<Record> {
        (self.position < self.end)
            .then(|| self.ring.record_at(self.position))
            .filter(|record| record.time <= self.limit)
    }

    #[inline(always)]
    fn time_of(&self, record: &Record) -> Nanos {
        let time = record.time.saturating_sub(self.epoch);
        Nanos(time - time % self.time_unit)
    }
}

/// A return address that is near its probe is known by its low half.
#[inline(always)]
fn key(record: &Record) -> u64 {
    u64::from(record.header.probe()) << 32 | u64::from(record.return_address as u32)
}

#[inline(always)]
fn plain_key(record: &Record) -> Option<u64> {
    (record.header.is_plain() && record.header.has(Header::IS_NEAR)).then_some(key(record))
}

impl PlainHits for Batch<'_> {
    type Position = ();

    #[inline(always)]
    fn peek(&self) -> Option<(PlainHit, ())> {
        let record = self.next_record().filter(|record| record.header.is_plain())?;
        let (entry, returns_to) = match (record.header.kind(), record.header.has(Header::HAS_TASK)) {
            (Kind::Entry, true) => (
                Some(PlainEntry { key: plain_key(&record)?, in_interrupt: record.header.has(Header::IN_INTERRUPT) }),
                None,
            ),
            (Kind::Exit, false) => (None, self.has_link_register.then_some(record.return_address)),
            _ => return None,
        };
        Some((PlainHit { time: self.time_of(&record), slot: record.slot, entry, returns_to }, ()))
    }

    #[inline(always)]
    fn consume(&mut self, (): &()) {
        self.position += RECORD_WORDS;
    }

    #[inline(always)]
    fn upcoming_key(&self) -> Option<u64> {
        const RECORDS_AHEAD: u64 = 16;
        let record = self.ring.record_at(self.position + RECORDS_AHEAD * RECORD_WORDS);
        // All returns get one key, which costs less than a branch that cannot be predicted.
        Some(key(&record) * u64::from(record.header.has(Header::IS_NEAR)))
    }
}

pub struct Rings<'a> {
    vm: &'a Vm,
    layout: Layout,
    /// The plugin's time at which the trace's begin.
    epoch: u64,
    /// The plugin's clock is carried by the host's counter, which has no steps shorter than this many nanoseconds.
    pub time_unit: NonZeroU32,
    /// Indexed by vCPU.
    tasks: Vec<RunningTask>,
    /// How many words each recipe fetches before its programs emit theirs.
    pub word_counts: Vec<usize>,
    payload: Vec<u64>,
    /// The vCPU, the time and the record of the branch at which the last drain has stopped. The payload is its own.
    branch: Option<(u16, Nanos, Record)>,
}

impl<'a> Rings<'a> {
    pub fn new(vm: &'a Vm, layout: Layout, epoch: Instant) -> Self {
        let time_unit = guestgraph_vmm::arch::tsc_resolution(guestgraph_vmm::arch::tsc_khz());
        let elapsed = Nanos::from(epoch.elapsed()).0;
        Self {
            vm,
            layout,
            epoch: guestgraph_plugin::now() - elapsed,
            time_unit,
            tasks: vec![RunningTask::default(); vm.rings().len()],
            word_counts: Vec::new(),
            payload: Vec::new(),
            branch: None,
        }
    }

    /// Returns what the plugin has measured on the first vCPU that has had enough hits.
    pub fn costs(&self) -> ProbeCosts {
        let measured =
            |index: usize| self.vm.rings().iter().map(move |ring| ring.costs[index].0.load(Ordering::Relaxed));
        let [entry, exit] = [0, 1].map(|index| measured(index).find(|&cost| cost > 0).unwrap_or(0));
        ProbeCosts { entry, exit }
    }

    /// Gives `sink` the records up to now, or up to the first branch.
    ///
    /// A task's records on one vCPU are all in its ring before the task runs on another. So whichever records are not there yet,
    /// those that are older than this call have none of their own task's missing before them.
    #[inline]
    pub fn drain(&mut self, sink: &mut impl HitSink) {
        let now = guestgraph_plugin::now();
        while self.branch.is_none()
            && let Some((cpu, batch)) = self.earliest_batch(now)
        {
            batch.ring.release(self.deliver_batch(cpu, batch, sink));
        }
    }

    fn earliest_batch(&self, now: u64) -> Option<(u16, Batch<'a>)> {
        let has_link_register = self.vm.cpu().link_register().is_some();
        let mut earliest: Option<(u16, Batch<'a>, u64)> = None;
        let mut limit = now;
        for (cpu, ring) in (0..).zip(self.vm.rings()) {
            let batch = Batch {
                ring,
                position: ring.read(),
                end: ring.written(),
                limit: now,
                epoch: self.epoch,
                time_unit: self.time_unit.into(),
                has_link_register,
            };
            let Some(Record { time, .. }) = batch.next_record() else { continue };
            let known = earliest.map_or(u64::MAX, |(.., time)| time);
            limit = limit.min(time.max(known));
            if time < known {
                earliest = Some((cpu, batch, time));
            }
        }
        earliest.map(|(cpu, batch, _)| (cpu, Batch { limit, ..batch }))
    }

    /// Returns the position that the ring has been read up to.
    #[inline]
    fn deliver_batch(&mut self, cpu: u16, mut batch: Batch<'a>, sink: &mut impl HitSink) -> u64 {
        let costs = self.costs();
        while self.branch.is_none() {
            let task = &self.tasks[usize::from(cpu)];
            batch = sink.plain_hits(cpu, task.address, task.identity, costs, batch);
            let Some(record) = batch.next_record() else { break };
            batch.position = batch.ring.payload_at(batch.position, &mut self.payload);
            self.deliver(cpu, &batch, record, costs, sink);
        }
        batch.position
    }

    #[inline(always)]
    fn deliver(&mut self, cpu: u16, batch: &Batch<'_>, record: Record, costs: ProbeCosts, sink: &mut impl HitSink) {
        let Record { header, slot, return_address, .. } = record;
        let (running, time) = (&mut self.tasks[usize::from(cpu)], batch.time_of(&record));
        let (kind, cost) = match header.kind() {
            Kind::Task => return *running = RunningTask::parse(&self.payload).unwrap_or_default(),
            Kind::Wait => return sink.charge(cpu, slot),
            Kind::Branch => return self.branch = Some((cpu, time, record)),
            Kind::Exit => (HitKind::Exit(Origin::Probe, batch.has_link_register.then_some(return_address)), costs.exit),
            // The task cannot be read, so the hit is lost.
            _ if !header.has(Header::HAS_TASK) => return sink.corrupt(cpu, 0),
            Kind::Inside => (HitKind::Event(ProbeId(header.probe())), costs.entry),
            Kind::Entry => {
                let (callee, in_interrupt) = (Callee::Probe(ProbeId(header.probe())), header.has(Header::IN_INTERRUPT));
                (
                    HitKind::Entry(EntryHit { callee, return_address, in_interrupt, plain_key: plain_key(&record) }),
                    costs.entry,
                )
            }
        };
        let task = if header.has(Header::HAS_TASK) {
            running.at(&self.layout, slot)
        } else {
            HitTask::ByStack { other_stack: running.other_stack(&self.layout, slot) }
        };
        let (words, emitted) =
            self.payload.split_at(self.word_counts[usize::from(header.recipe())].min(self.payload.len()));
        sink.hit(&Hit { cpu, time, slot, task, kind, recipe: RecipeId(header.recipe()), words, emitted });
        // Nearly all of a probe's cost comes after it has read the time, so the next record carries it.
        sink.charge(cpu, cost);
    }

    /// Takes the branch at which the last drain has stopped. The kernel's text is read through `space`.
    pub fn take_branch(&mut self, space: impl FnOnce() -> AddressSpace) -> Option<(QemuVcpu<'a>, TakenBranch)> {
        let (index, time, Record { header, slot: stack_pointer, return_address, .. }) = self.branch.take()?;
        let [from, to, flow, length, result, ref arguments @ ..] = self.payload[..] else { return None };
        let (cpu, mut registers) = (self.vm.cpu(), [0; MAX_REGISTERS]);
        let known = [(cpu.stack_pointer(), stack_pointer), (cpu.result(), result)];
        for (number, value) in known.into_iter().chain(cpu.arguments().iter().copied().zip(arguments.iter().copied())) {
            registers[usize::from(number)] = value;
        }
        let task = header.has(Header::HAS_TASK).then(|| self.tasks[usize::from(index)]);
        let recorded = Some(Recorded { task, in_interrupt: header.has(Header::IN_INTERRUPT), return_address });
        let vcpu = QemuVcpu { vm: self.vm, index, address: to, registers, space: space(), recorded, retries: false };
        let transfer = match Flow::ALL.get(flow as usize)? {
            Flow::Jump => Transfer::Jump,
            Flow::Conditional => Transfer::Conditional,
            Flow::Call => Transfer::Call,
            Flow::Return => Transfer::Return,
            Flow::Interrupt => Transfer::Interrupt,
            Flow::InterruptReturn => Transfer::InterruptReturn,
        };
        Some((vcpu, TakenBranch { from, to, time, transfer, length: length as u8 }))
    }
}
