//! Joins the branch tracers to the VMM's vCPUs on one side, and to the tracer on the other.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use guestgraph_bts::{self as bts, Buffer, Handle, Mode, Occasion, Record, Source, Tracers};
use guestgraph_guest::Kernel;
use guestgraph_tracer::{BranchRecord, BranchTracers, CollectReason, Step, TakenBranch};
use guestgraph_vmm::probe::Replacement;
use guestgraph_vmm::{PhysAddr, VcpuHandle, VirtAddr, Vm};

use super::Placement;
use crate::control::{TracerState, TracerStatus};
use crate::sync::lock;

/// The running kernel's text. It is read without page tables, since those of a user process may not map it.
#[derive(Clone)]
pub struct GuestText {
    extent: Range<u64>,
    physical: PhysAddr,
    /// The trap that swapped return addresses point at, which reads as a return.
    return_stub: Option<u64>,
    return_instruction: &'static [u8],
    /// The instructions that run in place of the guest's own, by their addresses.
    pub replacements: Arc<Mutex<BTreeMap<u64, Replacement>>>,
}

impl GuestText {
    pub fn new(kernel: &Kernel, placement: Placement, has_probes: bool) -> Self {
        let running = |address: u64| address.wrapping_add(placement.slide);
        Self {
            extent: running(kernel.text().start)..running(kernel.text().end),
            physical: placement.text,
            return_stub: kernel.spare_text().filter(|_| has_probes).map(running),
            return_instruction: kernel.arch().return_instruction(),
            replacements: Arc::default(),
        }
    }
}

/// One of the machine's vCPUs, as the branch sources see it.
pub struct GuestVcpu {
    vm: Arc<Vm>,
    index: u16,
    text: GuestText,
}

impl GuestVcpu {
    pub fn handle(&self) -> VcpuHandle<'_> {
        self.vm.vcpu(self.index)
    }
}

impl bts::Code for GuestVcpu {
    fn read(&self, address: u64, into: &mut [u8]) -> usize {
        let len = self.read_original(address, into);
        for (&start, replacement) in lock(&self.text.replacements).range(address..address.saturating_add(len as u64)) {
            let overlap = into[(start - address) as usize..len].iter_mut();
            overlap.zip(replacement.bytes()).for_each(|(byte, &value)| *byte = value);
        }
        len
    }
}

impl GuestVcpu {
    fn read_original(&self, address: u64, into: &mut [u8]) -> usize {
        let text = &self.text;
        if text.return_stub == Some(address) {
            for (byte, &value) in into.iter_mut().zip(text.return_instruction.iter().cycle()) {
                *byte = value;
            }
            into.len()
        } else if text.extent.contains(&address) {
            self.vm.read(text.physical + (address - text.extent.start), into).map_or(0, |()| into.len())
        } else {
            self.handle().read(VirtAddr(address), into)
        }
    }
}

impl bts::Vcpu for GuestVcpu {
    fn thread(&self) -> i32 {
        self.handle().thread_id().unwrap_or(-1)
    }

    fn while_stopped(&self, job: &mut dyn FnMut()) {
        self.handle().while_stopped(job);
    }

    fn wake(&self) {
        self.handle().wake();
    }

    fn set_stepping(&self, on: bool) -> io::Result<()> {
        self.handle().set_stepping(on).map_err(io::Error::other)
    }
}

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
    pub fn new(vm: Arc<Vm>, index: u16, text: GuestText, epoch: Instant) -> Self {
        let tracers = Tracers::new(GuestVcpu { vm, index, text }, epoch);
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
