//! Records in the form in which they wait, and the segments that are made of those that are let through.

use rustc_hash::FxHashMap;

use crate::branch::Seen;
use crate::trace::{Context, Encoder, Encoding, StoredStream};
use crate::{Chunk, Identity, Kind, Nanos, Record, TaskId};

/// How many records of each kind a trace holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls.
    pub calls: u64,
    /// The kernel's events.
    pub events: u64,
    /// Stretches in which some calls could not be seen.
    pub gaps: u64,
    /// Hits that could not be recorded.
    pub lost: u64,
    /// Calls that were left out for being past the depth limit.
    pub overruns: u64,
    /// Taken branches.
    pub branches: u64,
    /// Places where branches are missing.
    pub branch_gaps: u64,
}

impl Counts {
    /// Adds those of another part of the trace.
    pub fn add(&mut self, other: Self) {
        let Self { calls, events, gaps, lost, overruns, branches, branch_gaps } = other;
        self.calls += calls;
        self.events += events;
        self.gaps += gaps;
        self.lost += lost;
        self.overruns += overruns;
        self.branches += branches;
        self.branch_gaps += branch_gaps;
    }
}

/// What a record is to a sieve.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Enter,
    Leave,
    /// It belongs to the entry or the return that follows.
    Value,
    Overrun,
    Event,
    Branch,
    BranchGap,
    Stack,
    Off,
    On,
    Wakeup,
    NewTask,
    Gap,
    Lost,
    TaskExit,
    /// It is kept whatever becomes of the call that it is in.
    Remark,
}

impl Class {
    fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Enter { .. } => Self::Enter,
            Kind::Leave(_) => Self::Leave,
            Kind::Arguments(_) | Kind::Values(_) | Kind::Result(_) | Kind::ReturnValues(_) | Kind::ExitSite(_) => {
                Self::Value
            }
            Kind::Overrun => Self::Overrun,
            Kind::Occurrence(..) | Kind::Event(_) => Self::Event,
            Kind::Branch(_, Seen::Branch { .. }) => Self::Branch,
            Kind::Branch(_, Seen::Gap(_)) => Self::BranchGap,
            Kind::Stack(_) => Self::Stack,
            Kind::Off => Self::Off,
            Kind::On => Self::On,
            Kind::Wakeup(_) | Kind::Runnable => Self::Wakeup,
            Kind::NewTask(_) => Self::NewTask,
            Kind::Gap(_) => Self::Gap,
            Kind::Lost => Self::Lost,
            Kind::TaskExit => Self::TaskExit,
            Kind::Name(_) | Kind::Log(_) | Kind::Change(_) | Kind::Patch(_) | Kind::Warning(_) => Self::Remark,
        }
    }
}

enum Body {
    Enter { site: u32, irq: bool },
    Return,
    Name(Box<Identity>),
    Operation(Box<[u8]>),
}

/// A record that takes little room, and is quick to write again.
pub struct Step {
    pub time: Nanos,
    cost: Nanos,
    pub task: TaskId,
    pub cpu: u16,
    pub class: Class,
    body: Body,
}

impl Step {
    pub fn new(&Record { time, cost, cpu, task, ref kind }: &Record, encoding: Encoding<'_>) -> Self {
        let body = match (kind, encoding) {
            (&Kind::Name(identity), _) => Body::Name(identity.into()),
            (_, Encoding::Operation(bytes)) => Body::Operation(bytes.into()),
            (_, Encoding::Enter { site, irq }) => Body::Enter { site, irq },
            (_, Encoding::Return) => Body::Return,
        };
        Self { time, cost, task, cpu, class: Class::of(kind), body }
    }

    /// Makes the step for a record that the sieve itself adds.
    pub fn added(record: &Record) -> Self {
        Self::new(record, Encoding::Operation(&Encoder::encode_operation(&record.kind)))
    }

    /// Returns the memory that the step takes.
    pub fn bytes(&self) -> usize {
        /// The allocator adds about this much to each allocation.
        const OVERHEAD: usize = 16;
        size_of::<Self>()
            + match &self.body {
                Body::Enter { .. } | Body::Return => 0,
                Body::Name(_) => size_of::<Identity>() + OVERHEAD,
                Body::Operation(bytes) => bytes.len() + OVERHEAD,
            }
    }
}

/// A task's name is written only ahead of some other record, so that a task of which nothing is kept leaves nothing in the trace.
#[derive(Default)]
struct Task {
    name: Option<Identity>,
    /// The number of the segment that has this name.
    named_in: Option<u64>,
    has_records: bool,
}

#[derive(Default)]
pub struct Output {
    pending: Vec<Step>,
    time_unit: u32,
    tasks: FxHashMap<TaskId, Task>,
    segments: u64,
    /// Whether the trace may have records that [`Task::has_records`] does not know of.
    has_discarded: bool,
    pub counts: Counts,
}

impl Output {
    pub fn set_time_unit(&mut self, unit: u32) {
        self.time_unit = unit;
    }

    pub fn push(&mut self, step: Step) {
        let counts = &mut self.counts;
        match step.class {
            Class::Enter => counts.calls += 1,
            Class::Event => counts.events += 1,
            Class::Gap => counts.gaps += 1,
            Class::Lost => counts.lost += 1,
            Class::Overrun => counts.overruns += 1,
            Class::Branch => counts.branches += 1,
            Class::BranchGap => counts.branch_gaps += 1,
            _ => {}
        }
        self.pending.push(step);
    }

    /// Forgets the steps so far, because the segment that they came from is passed on.
    pub fn discard(&mut self) {
        self.has_discarded = true;
        for step in self.pending.drain(..).filter(|step| step.class == Class::TaskExit) {
            self.tasks.remove(&step.task);
        }
    }

    /// Returns the segments that hold the steps so far.
    pub fn take_chunks(&mut self) -> Vec<Chunk> {
        let mut encoder = Encoder::new(self.time_unit.max(1));
        let (mut chunks, mut context) = (Vec::new(), None);
        for step in std::mem::take(&mut self.pending) {
            let may_end_segment = !matches!(step.class, Class::Value | Class::Stack);
            self.write(step, &mut encoder, &mut context);
            if may_end_segment && encoder.is_full() {
                chunks.extend(self.end_segment(&mut encoder));
                context = None;
            }
        }
        chunks.extend(self.end_segment(&mut encoder));
        chunks
    }

    fn end_segment(&mut self, encoder: &mut Encoder) -> Option<Chunk> {
        let stream = (encoder.len() > 0).then(|| StoredStream::plain(encoder.stream()));
        encoder.clear();
        self.segments += 1;
        Chunk::segment(Vec::from_iter(stream))
    }

    fn write(&mut self, step: Step, encoder: &mut Encoder, context: &mut Option<Context>) {
        let Step { time, cost, task: id, cpu, class, body } = step;
        let task = self.tasks.entry(id).or_default();
        if let Body::Name(identity) = body {
            if task.name.replace(*identity) != Some(*identity) {
                task.named_in = None;
            }
            return;
        }
        if class == Class::TaskExit && !task.has_records && !self.has_discarded {
            self.tasks.remove(&id);
            return;
        }

        if context.replace(Context { cpu, task: id }) != *context {
            encoder.push_context(Context { cpu, task: id }, None, time);
        }
        task.has_records = true;
        if let Some(identity) = task.name.filter(|_| task.named_in.replace(self.segments) != Some(self.segments)) {
            encoder.push_operation(&Kind::Name(identity), time, 0);
        }
        match body {
            Body::Enter { site, irq } => encoder.push_enter(site, irq, time, cost.0),
            Body::Return => encoder.push_return(time, cost.0),
            Body::Operation(bytes) => encoder.push_encoded(&bytes, time, cost.0),
            Body::Name(_) => {}
        }
        if class == Class::TaskExit {
            self.tasks.remove(&id);
        }
    }
}
