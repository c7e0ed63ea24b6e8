//! Tracks the calls that were open at the end of the records that a window has dropped.

use std::collections::BTreeMap;

use crate::trace::Chunk;
use crate::trace::codec::{Decoder, Encoder};
use crate::{Kind, Nanos, Record, TaskId};

/// A chunk of the prologue ends with the first task that takes its operations past this length.
const MAX_OPERATIONS_LEN: usize = 1 << 20;

/// The records that began an open call.
struct OpenCall {
    arguments: Vec<Record>,
    enter: Record,
}

/// The dropped records that still matter for one task.
#[derive(Default)]
struct Task {
    name: Option<Record>,
    open_calls: Vec<OpenCall>,
    /// The arguments and values of a call whose entry has not been dropped yet.
    pending_arguments: Vec<Record>,
    /// The record with which the task left its CPU, if it has not been back since.
    off_cpu: Option<Record>,
}

/// What a reader must be told before the first record that a window still holds.
#[derive(Default)]
pub struct Prologue {
    tasks: BTreeMap<TaskId, Task>,
    /// The time of the latest dropped record, or `None` if nothing has been dropped.
    pub window_start: Option<Nanos>,
}

impl Prologue {
    /// Takes account of a chunk of records that is being dropped. Returns `None` if the body is malformed.
    pub fn absorb(&mut self, body: &[u8]) -> Option<()> {
        let mut decoder = Decoder::new(body, usize::MAX)?;
        while !decoder.is_done() {
            let record = decoder.next()?;
            self.window_start = self.window_start.max(Some(record.time));
            let task = self.tasks.entry(record.task).or_default();
            match record.kind {
                Kind::Enter { .. } => {
                    task.off_cpu = None;
                    task.open_calls
                        .push(OpenCall { arguments: std::mem::take(&mut task.pending_arguments), enter: record });
                }
                Kind::Leave(_) => {
                    task.off_cpu = None;
                    task.open_calls.pop();
                }
                Kind::Name(_) => task.name = Some(record),
                Kind::Arguments(_) | Kind::Values(_) => task.pending_arguments.push(record),
                Kind::Off => task.off_cpu = Some(record),
                Kind::On => task.off_cpu = None,
                Kind::TaskExit => {
                    self.tasks.remove(&record.task);
                }
                _ => {}
            }
        }
        Some(())
    }

    /// Returns chunks that enter the open calls again, at their original times. There are none if nothing was dropped.
    pub fn chunks(&self) -> Vec<Chunk> {
        let Some(window_start) = self.window_start else { return Vec::new() };
        let mut encoder = Encoder::default();
        let mut chunks = Vec::new();
        for task in self.tasks.values() {
            let entries = task.open_calls.iter().flat_map(|call| call.arguments.iter().chain([&call.enter]));
            for record in task.name.iter().chain(entries).chain(&task.off_cpu).chain(&task.pending_arguments) {
                encoder.push(record.clone());
            }
            if encoder.operations_len() > MAX_OPERATIONS_LEN {
                chunks.push(Chunk::records(encoder.finish_body()));
            }
        }
        let text = "the flight recorder's window begins; the calls above were open then";
        encoder.push(Record::new(window_start, 0, TaskId(0), Kind::Change(text.into())));
        chunks.push(Chunk::records(encoder.finish_body()));
        chunks
    }
}
