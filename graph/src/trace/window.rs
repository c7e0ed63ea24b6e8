//! The flight recorder: the newest part of a trace, and the calls that were open when that part begins.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::chunk::{self, Head};
use super::codec::{Decoder, Encoder};
use super::{Chunk, Content, FileStore, Store, Summary};
use crate::{Kind, Nanos, Record, TaskId};

/// What the dropped chunks have left of one task: its name, and for each open call the records that began it.
#[derive(Default)]
struct Task {
    name: Option<Record>,
    frames: Vec<(Option<Record>, Record)>,
    arguments: Option<Record>,
    off: Option<Record>,
}

#[derive(Default)]
struct State {
    room: usize,
    /// The header and the symbols, which are always kept.
    fixed: Vec<(u8, Arc<[u8]>)>,
    records: VecDeque<Arc<[u8]>>,
    used: usize,
    tasks: BTreeMap<TaskId, Task>,
    /// The time of the last record that was dropped.
    began: Option<Nanos>,
}

/// Keeps a trace's newest records in memory. Clones share them.
#[derive(Clone)]
pub struct Window(Arc<Mutex<State>>);

impl State {
    fn drop_oldest(&mut self) -> Option<()> {
        let packed = self.records.pop_front()?;
        self.used -= packed.len();
        let (head, stored) = packed.split_first_chunk()?;
        let body = Head::parse(head).and_then(|head| head.unpack(stored)).ok()?;
        let mut decoder = Decoder::new(&body, usize::MAX)?;
        while !decoder.is_done() {
            let record = decoder.next()?;
            self.began = self.began.max(Some(record.time));
            let task = self.tasks.entry(record.task).or_default();
            match record.kind {
                Kind::Enter { .. } => (task.off, _) = (None, task.frames.push((task.arguments.take(), record))),
                Kind::Leave(_) => (task.off, _) = (None, task.frames.pop()),
                Kind::Name(_) => task.name = Some(record),
                Kind::Arguments(_) => task.arguments = Some(record),
                Kind::Off => task.off = Some(record),
                Kind::On => task.off = None,
                Kind::TaskExit => _ = self.tasks.remove(&record.task),
                _ => {}
            }
        }
        Some(())
    }

    /// Records that open those calls again, at their own times.
    fn prologue(&self, began: Nanos) -> Vec<Chunk> {
        let (mut encoder, mut chunks) = (Encoder::default(), Vec::new());
        for task in self.tasks.values() {
            let frames = task.frames.iter().flat_map(|(arguments, enter)| arguments.iter().chain([enter]));
            task.name
                .iter()
                .chain(frames)
                .chain(&task.off)
                .chain(&task.arguments)
                .for_each(|it| encoder.push(it.clone()));
            chunks.extend((encoder.len() > 1 << 20).then(|| Chunk::records(encoder.take())));
        }
        let words = "the flight recorder's window begins; the calls above were open then".into();
        encoder.push(Record::new(began, 0, TaskId(0), Kind::Change(words)));
        chunks.push(Chunk::records(encoder.take()));
        chunks
    }
}

impl Window {
    /// With room for so many bytes of compressed records. It keeps the newest chunk, however large.
    pub fn new(room: usize) -> Self {
        Self(Arc::new(Mutex::new(State { room, ..State::default() })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A store that fills this window. It writes the header to `out` at once, and the rest when the trace ends.
    pub fn store<W: Write + Send>(&self, out: W) -> impl Store + use<W> {
        WindowStore { window: self.clone(), file: FileStore::new(out) }
    }

    /// The same for a file, which is kept up to date so that a killed recorder loses no more than it would with no
    /// window. The file grows to twice the window's room, and is then replaced by what the window holds.
    pub fn mirror<W: Replace + Send>(&self, out: W) -> impl Store + use<W> {
        Mirror { window: self.clone(), file: FileStore::new(out), appended: 0 }
    }

    /// Gives the chunk as it is in a file.
    fn add(&self, chunk: &Chunk) -> io::Result<Arc<[u8]>> {
        let (packed, mut state) = (Arc::<[u8]>::from(chunk::pack(chunk.kind, &chunk.body)?), self.lock());
        if chunk.kind == chunk::RECORDS {
            while state.used + packed.len() > state.room && state.drop_oldest().is_some() {}
            state.used += packed.len();
            state.records.push_back(packed.clone());
        } else {
            state.fixed.push((chunk.kind, packed.clone()));
        }
        Ok(packed)
    }

    /// Writes what it holds now as a whole trace. Recording goes on meanwhile.
    pub fn save(&self, out: impl Write + Send, summary: &Summary) -> io::Result<()> {
        self.write(&mut FileStore::new(out), 0, Some(summary))
    }

    fn write(
        &self,
        file: &mut FileStore<impl Write + Send>,
        written: usize,
        summary: Option<&Summary>,
    ) -> io::Result<()> {
        let state = self.lock();
        let (fixed, records, began) = (state.fixed.clone(), state.records.clone(), state.began);
        let prologue = began.map(|began| state.prologue(began));
        drop(state);
        fixed.iter().skip(written).try_for_each(|(kind, packed)| file.write_packed(*kind, packed))?;
        prologue.into_iter().flatten().try_for_each(|chunk| file.put(chunk))?;
        records.iter().try_for_each(|packed| file.write_packed(chunk::RECORDS, packed))?;
        let Some(summary) = summary else { return Ok(()) };
        file.put(Chunk::summary(&Summary { window_began_ns: began.map(|it| it.0), ..summary.clone() }))
    }
}

struct WindowStore<W> {
    window: Window,
    file: FileStore<W>,
}

impl<W: Write + Send> Store for WindowStore<W> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if let Content::Summary(summary) = chunk.content() {
            return self.window.write(&mut self.file, 1, Some(&summary));
        } else if chunk.progress().is_some() {
            return Ok(());
        }
        let packed = self.window.add(&chunk)?;
        if chunk.kind == chunk::HEADER { self.file.write_packed(chunk.kind, &packed) } else { Ok(()) }
    }
}

/// A file that can be replaced in one step.
pub trait Replace: Write {
    /// What is written from now on goes to a new file, which nobody sees yet.
    fn begin_anew(&mut self) -> io::Result<()>;
    /// The new file takes the place of the old.
    fn replace(&mut self) -> io::Result<()>;
}

struct Mirror<W> {
    window: Window,
    file: FileStore<W>,
    /// Since the file was last replaced.
    appended: usize,
}

impl<W: Replace + Send> Mirror<W> {
    fn renew(&mut self, summary: Option<&Summary>) -> io::Result<()> {
        self.appended = 0;
        self.file.0.begin_anew()?;
        self.window.write(&mut self.file, 0, summary)?;
        self.file.0.replace()
    }
}

impl<W: Replace + Send> Store for Mirror<W> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if let Content::Summary(summary) = chunk.content() {
            return self.renew(Some(&summary));
        } else if chunk.progress().is_some() {
            return Ok(());
        }
        let packed = self.window.add(&chunk)?;
        self.appended += packed.len();
        let is_full = self.appended > self.window.lock().room;
        if is_full { self.renew(None) } else { self.file.write_packed(chunk.kind, &packed) }
    }
}
