//! Sets bytes aside that a view will need later, so that its memory does not grow with the trace.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use tempfile::SpooledTempFile;

/// No file is made until there are this many bytes.
const MAX_IN_MEMORY: usize = 8 << 20;

/// Where some bytes are in a [`Spill`].
#[derive(Clone, Copy)]
pub struct Spilled {
    offset: u64,
    len: usize,
}

pub struct Spill(Mutex<SpooledTempFile>);

impl Default for Spill {
    fn default() -> Self {
        Self(Mutex::new(SpooledTempFile::new(MAX_IN_MEMORY)))
    }
}

fn explain(cause: io::Error) -> io::Error {
    let directory = std::env::temp_dir();
    io::Error::new(
        cause.kind(),
        format!("it needs a temporary file in {}, which TMPDIR can change: {cause}", directory.display()),
    )
}

impl Spill {
    pub fn put(&mut self, bytes: &[u8]) -> io::Result<Spilled> {
        let file = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        let offset = file.seek(SeekFrom::End(0)).and_then(|offset| file.write_all(bytes).map(|()| offset));
        Ok(Spilled { offset: offset.map_err(explain)?, len: bytes.len() })
    }

    pub fn get(&self, Spilled { offset, len }: Spilled) -> io::Result<Vec<u8>> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut bytes = vec![0; len];
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(explain)?;
        Ok(bytes)
    }
}

/// The views that set data aside do so after a few kilobytes when they are built for these tests.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{FunctionRow, Sort, function_rows};
    use crate::{
        Comm, Ending, Header, Identity, Kind, Location, MemoryFile, Nanos, Origin, Record, Selection, Summary, Symbol,
        TaskId, Trace, Writer, jsonl,
    };

    const TASKS: u32 = 3;
    const LEAVES: u64 = 2400;

    /// Returns a trace in which the tasks take turns. Each makes all of its calls of `leaf` inside two calls of `outer`.
    fn trace() -> Trace {
        let file = MemoryFile::default();
        let mut writer = Writer::new(file.clone(), &Header::default()).unwrap();
        let [outer, leaf] =
            ["outer", "leaf"].map(|name| writer.define(Symbol { name: name.into(), ..Symbol::default() }));
        let caller = Location { symbol: None, offset: 0 };
        let enter = |function| Kind::Enter { function, caller, irq: false, origin: Origin::Probe };
        let mut time = Nanos(0);
        for (number, pid) in (0..LEAVES).flat_map(|number| (1..=TASKS).map(move |pid| (number, pid))) {
            let mut kinds = vec![enter(leaf), Kind::Leave(Ending::Returned)];
            if number == 0 {
                kinds.splice(..0, [Kind::Name(Identity { pid, comm: Comm::new(b"sh") }), enter(outer), enter(outer)]);
            }
            for kind in kinds {
                time.0 += 1 + number * u64::from(pid);
                writer.push(Record { time, cost: Nanos(0), cpu: 0, task: TaskId(pid), kind });
            }
        }
        writer.finish(&Summary { end_ns: time.0, ..Summary::default() }).unwrap();
        Trace::from_bytes(file.to_vec()).unwrap()
    }

    #[test]
    fn bytes_come_back_from_memory_and_from_the_file() {
        let mut spill = Spill::default();
        let pieces = [vec![1; 10], vec![2; MAX_IN_MEMORY], vec![3; 10]];
        let places = pieces.each_ref().map(|piece| spill.put(piece).unwrap());
        assert!(places.map(|place| spill.get(place).unwrap()) == pieces);
    }

    #[test]
    fn rows_that_were_set_aside_equal_those_of_each_task_by_itself() {
        let trace = trace();
        let figures =
            |row: &FunctionRow| (row.label.clone(), row.calls, row.total, row.self_time, row.durations.buckets());
        let rows = function_rows(&trace, &Selection::default(), Sort::Total, true).unwrap();
        let alone = (1..=TASKS).flat_map(|pid| {
            function_rows(&trace, &Selection { pids: vec![pid], ..Selection::default() }, Sort::Total, false).unwrap()
        });
        assert_eq!(Vec::from_iter(rows.iter().map(figures)), Vec::from_iter(alone.map(|row| figures(&row))));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.calls)), [2, LEAVES].repeat(TASKS as usize));
    }

    #[test]
    fn lines_that_were_set_aside_come_in_entry_order() {
        let mut out = Vec::new();
        jsonl::write(&trace(), &Selection::default(), &mut out).unwrap();
        let calls = serde_json::Deserializer::from_slice(&out).into_iter::<serde_json::Value>();
        let calls = Vec::from_iter(calls.map(Result::unwrap));
        for pid in 1..=TASKS {
            let own = Vec::from_iter(calls.iter().filter(|call| call["pid"] == pid));
            assert!(own.iter().map(|call| &call["fn"]).take(2).eq(["outer"; 2]));
            let durations = own[2..].iter().map(|call| call["dur_ns"].as_u64().unwrap());
            assert!(durations.eq((0..LEAVES).map(|number| 1 + number * u64::from(pid))));
        }
    }
}
