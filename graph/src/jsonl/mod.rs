//! JSON Lines: one object for each call and event, with each task's in entry order.
//!
//! A call's line needs the call's end, but comes before the lines of its callees, so those must be buffered. To bound
//! the buffer, a first pass makes the lines of the few calls with very many callees. Those can be written at once.

mod objects;

use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;

use self::objects::{write_call, write_event};
use crate::spill::{Spill, Spilled};
use crate::trace::Delays;
use crate::value::Occurrence;
use crate::{Call, Close, Error, Event, Moment, Nanos, Note, Selection, Symbols, TaskId, Trace, Visitor, walk};

/// The maximum number of calls that are buffered for one task. A call with a larger subtree is *large*.
const MAX_BUFFERED_CALLS: u64 = 4096;

/// Once the buffers of all tasks together have this many bytes, they are set aside.
const MAX_BUFFERED_BYTES: usize = if cfg!(test) { 1 << 10 } else { 24 << 20 };

/// Writes the selected calls and events of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let format =
        LineFormat { symbols: trace.symbols(), has_values: trace.format_version() > 1, delays: trace.delays() };
    let mut finder =
        LargeCallFinder { format, tasks: FxHashMap::default(), lines: FxHashMap::default(), spill: Spill::default() };
    walk(trace, selection, &mut finder)?;

    let mut writer = LineWriter {
        format,
        large_calls: finder.lines,
        spill: finder.spill,
        tasks: FxHashMap::default(),
        buffered_bytes: 0,
        out: BufWriter::new(out),
    };
    walk(trace, selection, &mut writer)?;
    Ok(writer.out.flush()?)
}

#[derive(Clone, Copy)]
struct LineFormat<'a> {
    symbols: &'a Symbols,
    /// In a trace of format 1 nothing was read from memory, so `values` would say no more than `args` does.
    has_values: bool,
    delays: Option<&'a Delays>,
}

impl LineFormat<'_> {
    fn write(self, out: &mut impl Write, call: &Call, close: &Close) -> io::Result<()> {
        let runnable = self.delays.map(|delays| delays.runnable(call, close));
        write_call(out, self.symbols, call, close, runnable, self.has_values)
    }
}

/// Measures the subtrees of one task's calls.
#[derive(Default)]
struct SubtreeCounter {
    entered: u64,
    /// The value of `entered` when each open call began.
    open: Vec<u64>,
}

impl SubtreeCounter {
    fn enter(&mut self) {
        self.open.push(self.entered);
        self.entered += 1;
    }

    /// Ends the innermost call, and returns the number of calls in its subtree, itself included.
    fn leave(&mut self) -> u64 {
        self.entered - self.open.pop().expect("a walk leaves only what it entered")
    }
}

struct LargeCallFinder<'a> {
    format: LineFormat<'a>,
    tasks: FxHashMap<TaskId, SubtreeCounter>,
    /// The line of each large call, by the call's index.
    lines: FxHashMap<u64, Spilled>,
    spill: Spill,
}

impl Visitor for LargeCallFinder<'_> {
    fn wants_return_sites(&self) -> bool {
        self.format.symbols.has_lines()
    }

    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().enter();
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if self.tasks.entry(call.task).or_default().leave() > MAX_BUFFERED_CALLS {
            let mut line = Vec::new();
            self.format.write(&mut line, call, close)?;
            self.lines.insert(call.index, self.spill.put(&line)?);
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::TaskExit(task) = note {
            self.tasks.remove(&task);
        }
        Ok(())
    }
}

/// The lines that wait for that of an open call: first those that have been set aside, and then the rest.
#[derive(Default)]
struct Buffer {
    spilled: Vec<Spilled>,
    lines: Vec<u8>,
}

struct LineWriter<'a> {
    format: LineFormat<'a>,
    large_calls: FxHashMap<u64, Spilled>,
    spill: Spill,
    /// For each task that is inside a call which is not large, a buffer for each such call.
    tasks: FxHashMap<TaskId, Vec<Buffer>>,
    buffered_bytes: usize,
    out: BufWriter<&'a mut dyn Write>,
}

impl LineWriter<'_> {
    /// Lets `write` add lines after all of the task's so far.
    fn append(&mut self, task: TaskId, write: impl FnOnce(&mut Vec<u8>, &Spill) -> io::Result<()>) -> io::Result<()> {
        let Some(Buffer { lines, .. }) = self.tasks.get_mut(&task).and_then(|buffers| buffers.last_mut()) else {
            let mut lines = Vec::new();
            self.tasks.remove(&task);
            return write(&mut lines, &self.spill).and_then(|()| self.out.write_all(&lines));
        };
        let before = lines.capacity();
        write(lines, &self.spill)?;
        self.buffered_bytes += lines.capacity() - before;

        if self.buffered_bytes > MAX_BUFFERED_BYTES {
            for buffer in self.tasks.values_mut().flatten().filter(|buffer| !buffer.lines.is_empty()) {
                buffer.spilled.push(self.spill.put(&std::mem::take(&mut buffer.lines))?);
            }
            self.buffered_bytes = 0;
        }
        Ok(())
    }
}

impl Visitor for LineWriter<'_> {
    fn wants_return_sites(&self) -> bool {
        self.format.symbols.has_lines()
    }

    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        match self.large_calls.remove(&call.index) {
            // Every call around a large call is large too, so nothing is buffered ahead of this one.
            Some(line) => self.out.write_all(&self.spill.get(line)?)?,
            None => self.tasks.entry(call.task).or_default().push(Buffer::default()),
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(inside) = self.tasks.get_mut(&call.task).and_then(Vec::pop) else { return Ok(()) };
        self.buffered_bytes -= inside.lines.capacity();
        let format = self.format;
        self.append(call.task, |lines, spill| {
            format.write(lines, call, close)?;
            for &spilled in &inside.spilled {
                lines.extend(spill.get(spilled)?);
            }
            lines.write_all(&inside.lines)
        })
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        self.append(moment.task, |lines, _| write_event(lines, moment, event, occurrence))
    }
}
