//! JSON Lines: one object for each call and event, with each task's in entry order.
//!
//! A call's line needs the call's end, but comes before the lines of its callees, so those must be buffered. To bound
//! the buffer, a first pass notes the ends of the few calls with very many callees. Their lines can be written at once.

mod objects;

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;

use self::objects::{write_call, write_event};
use crate::value::Occurrence;
use crate::{Call, Close, Error, Event, Moment, Nanos, Note, Selection, Symbols, TaskId, Trace, Visitor, walk};

/// The maximum number of calls that are buffered for one task. A call with a larger subtree is *large*.
const MAX_BUFFERED_CALLS: u64 = 4096;

/// Writes the selected calls and events of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let mut finder = LargeCallFinder { has_lines: trace.symbols().has_lines(), ..LargeCallFinder::default() };
    walk(trace, selection, &mut finder)?;
    let mut writer = LineWriter {
        symbols: trace.symbols(),
        has_values: trace.format_version() > 1,
        large_calls: finder.large_calls,
        tasks: FxHashMap::default(),
        out: BufWriter::new(out),
    };
    walk(trace, selection, &mut writer)?;
    Ok(writer.out.flush()?)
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

#[derive(Default)]
struct LargeCallFinder {
    has_lines: bool,
    tasks: FxHashMap<TaskId, SubtreeCounter>,
    /// Each large call as it was at its end, by the call's index.
    large_calls: FxHashMap<u64, (Call, Close)>,
}

impl Visitor for LargeCallFinder {
    fn wants_return_sites(&self) -> bool {
        self.has_lines
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().enter();
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if self.tasks.entry(call.task).or_default().leave() > MAX_BUFFERED_CALLS {
            self.large_calls.insert(call.index, (call.clone(), *close));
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

struct BufferedCall {
    call: Call,
    close: Option<Close>,
    /// The lines of the events between this call's entry and the task's next entry.
    event_lines: Vec<u8>,
}

#[derive(Default)]
struct TaskBuffer {
    subtrees: SubtreeCounter,
    /// The task's latest calls, starting with the first whose end is not yet known.
    calls: VecDeque<BufferedCall>,
}

struct LineWriter<'a> {
    symbols: &'a Symbols,
    /// In a trace of format 1 nothing was read from memory, so `values` would say no more than `args` does.
    has_values: bool,
    large_calls: FxHashMap<u64, (Call, Close)>,
    tasks: FxHashMap<TaskId, TaskBuffer>,
    out: BufWriter<&'a mut dyn Write>,
}

impl Visitor for LineWriter<'_> {
    fn wants_return_sites(&self) -> bool {
        self.symbols.has_lines()
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let task = self.tasks.entry(call.task).or_default();
        task.subtrees.enter();
        match self.large_calls.remove(&call.index) {
            // Every call around a large call is large too, so nothing is buffered ahead of this one.
            Some((call, close)) => write_call(&mut self.out, self.symbols, &call, &close, self.has_values)?,
            None => task.calls.push_back(BufferedCall { call: call.clone(), close: None, event_lines: Vec::new() }),
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let task = self.tasks.entry(call.task).or_default();
        // The call's subtree is at the back of the buffer, unless the call is large.
        if let Some(index) = task.calls.len().checked_sub(task.subtrees.leave() as usize) {
            task.calls[index].close = Some(*close);
            task.calls[index].call.clone_from(call);
        }
        while let Some(BufferedCall { call, close: Some(close), event_lines }) = task.calls.front() {
            write_call(&mut self.out, self.symbols, call, close, self.has_values)?;
            self.out.write_all(event_lines)?;
            task.calls.pop_front();
        }
        Ok(())
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        match self.tasks.entry(moment.task).or_default().calls.back_mut() {
            Some(latest) => write_event(&mut latest.event_lines, moment, event, occurrence),
            None => write_event(&mut self.out, moment, event, occurrence),
        }
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::TaskExit(task) = note {
            self.tasks.remove(&task);
        }
        Ok(())
    }
}
