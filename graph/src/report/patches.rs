//! The guest's writes to its own text.

use std::io;

use crate::{Error, Identity, Location, Moment, Nanos, Note, Patch, Selection, TaskId, Trace, Visitor, walk};

/// A write by the guest to its guarded text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PatchRow {
    /// The real time of the write.
    pub time: Nanos,
    /// The vCPU that made it.
    pub cpu: u16,
    /// The task that made it.
    pub task: TaskId,
    /// That task's pid and name, where known.
    pub identity: Option<Identity>,
    /// The code that made the write or asked for it, as `function+0x1f` or a bare address.
    pub writer: String,
    /// The place that was written to, in the same form.
    pub target: String,
    /// The bytes that were written.
    pub bytes: Vec<u8>,
}

#[derive(Default)]
struct PatchCollector {
    patches: Vec<(Moment, Patch)>,
}

/// Returns whether `next` is from the same writer as `previous`, and starts where that ends.
fn continues(previous: &Patch, next: &Patch) -> bool {
    let end = Location { offset: previous.target.offset.wrapping_add(previous.bytes.len() as u64), ..previous.target };
    next.writer == previous.writer && next.target == end
}

impl Visitor for PatchCollector {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let Note::Patch(moment, patch) = note else { return Ok(()) };
        if let Some((previous_moment, previous)) = self.patches.last_mut()
            && previous_moment.task == moment.task
            && continues(previous, patch)
        {
            previous.bytes.extend(&patch.bytes);
        } else {
            self.patches.push((*moment, patch.clone()));
        }
        Ok(())
    }
}

/// Returns the guest's writes to its guarded text, in order. A write that continues the one before is joined to it.
pub fn patch_rows(trace: &Trace, selection: &Selection) -> Result<Vec<PatchRow>, Error> {
    let mut collector = PatchCollector::default();
    walk(trace, selection, &mut collector)?;
    let row = |(moment, patch): (Moment, Patch)| PatchRow {
        time: moment.real_time,
        cpu: moment.cpu,
        task: moment.task,
        identity: moment.identity,
        writer: trace.symbols().show(patch.writer).to_string(),
        target: trace.symbols().show(patch.target).to_string(),
        bytes: patch.bytes,
    };
    Ok(collector.patches.into_iter().map(row).collect())
}
