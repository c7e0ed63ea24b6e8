//! Joins the branch tracers of one vCPU to the tracer.

use std::time::Instant;

use guestgraph_bts::{self as bts, Buffer, Handle, Mode, Occasion, Record, Source, Tracers};
use guestgraph_tracer::{BranchRecord, BranchTracers, CollectReason, Step, TakenBranch};

use crate::control::{TracerState, TracerStatus};

/// A handle whose records go into the trace.
struct Attachment {
    id: u64,
    handle: Handle,
    /// How many records can be collected before the handle has to be read.
    threshold: usize,
}

/// The branch tracers of one vCPU.
pub struct VcpuTracers {
    tracers: Tracers,
    /// Oldest first. All hold the same records, so the trace takes only those of the first.
    attachments: Vec<Attachment>,
    is_paused: bool,
    is_focused: bool,
}

impl VcpuTracers {
    pub fn new(vcpu: impl bts::Vcpu + 'static, epoch: Instant) -> Self {
        let tracers = Tracers::new(vcpu, epoch);
        Self { tracers, attachments: Vec::new(), is_paused: false, is_focused: true }
    }

    /// Returns what a library user needs in order to request a handle of their own.
    pub fn share(&self) -> Tracers {
        self.tracers.clone()
    }

    /// Describes each attached tracer, oldest first.
    pub fn status(&self) -> Vec<TracerStatus> {
        let state = if self.is_paused { TracerState::Paused } else { TracerState::Running };
        let describe = |Attachment { id, handle, .. }: &Attachment| {
            let counts = handle.counts();
            TracerStatus { id: *id, source: handle.source(), state, records: counts.records, lost: counts.lost }
        };
        self.attachments.iter().map(describe).collect()
    }
}

impl BranchTracers for VcpuTracers {
    type Error = bts::Error;

    fn attach(&mut self, id: u64, source: Source, buffer_bytes: usize) -> Result<(), bts::Error> {
        let buffer = Buffer::new(buffer_bytes / Buffer::RECORD_BYTES);
        let threshold = buffer.capacity() / 2;
        let handle = self.tracers.request(source, buffer, Mode::Threshold(threshold))?;
        if self.is_paused {
            handle.pause();
        }
        self.attachments.push(Attachment { id, handle, threshold });
        Ok(())
    }

    fn detach(&mut self, id: u64) -> Vec<BranchRecord> {
        let Some(index) = self.attachments.iter().position(|attachment| attachment.id == id) else { return Vec::new() };
        let unread = self.attachments.remove(index).handle.release();
        if self.attachments.is_empty() { unread.records().map(translate_record).collect() } else { Vec::new() }
    }

    fn ids(&self) -> Vec<u64> {
        self.attachments.iter().map(|attachment| attachment.id).collect()
    }

    fn attached_source(&self) -> Option<Source> {
        self.attachments.first().map(|attachment| attachment.handle.source())
    }

    fn recording_source(&self) -> Option<Source> {
        self.tracers.active_source()
    }

    fn is_paused(&self) -> bool {
        self.is_paused
    }

    fn set_paused(&mut self, paused: bool) {
        self.is_paused = paused;
        for Attachment { handle, .. } in &self.attachments {
            if paused {
                handle.pause();
            } else {
                handle.resume();
            }
        }
    }

    fn set_focus(&mut self, focused: bool) {
        if self.is_focused != focused {
            self.is_focused = focused;
            self.tracers.set_focus(focused);
        }
    }

    fn collect(&mut self, reason: CollectReason) -> bool {
        let occasion = match reason {
            CollectReason::Trap => Occasion::Hit,
            CollectReason::Woken => Occasion::Woken,
            CollectReason::Poll => Occasion::Poll,
        };
        let max_records = self.attachments.iter().map(|attachment| attachment.threshold).min();
        self.tracers.collect(occasion, max_records.unwrap_or(usize::MAX))
    }

    fn next_record(&mut self) -> Option<BranchRecord> {
        let (first, others) = self.attachments.split_first()?;
        let record = first.handle.read().next();
        // The others must not fill up with their copies.
        for other in others {
            other.handle.read().next();
        }
        record.map(translate_record)
    }

    fn report(&mut self, step: Step) {
        match step {
            Step::Branch { from, to, interrupted } => self.tracers.report_branch(from, to, interrupted),
            Step::Taken(TakenBranch { from, to, time, transfer, length }) => {
                self.tracers.report_decoded_branch(from, to, time, transfer, length);
            }
            Step::Lost => self.tracers.report_lost_step(),
        }
    }
}

fn translate_record(record: Record) -> BranchRecord {
    match record {
        Record::Branch(bts::Branch { from, to, time, transfer, length, .. }) => {
            BranchRecord::Branch(TakenBranch { from, to, time, transfer, length })
        }
        Record::Gap(gap) => BranchRecord::Gap(gap),
    }
}
