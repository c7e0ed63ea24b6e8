use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;
use std::sync::{Mutex, PoisonError};

use super::chunk::{self, Head};
use super::{Chunk, FORMAT_VERSION, Header, MAGIC, Summary};
use crate::{Error, Symbols};

const FIRST_CHUNK: u64 = MAGIC.len() as u64 + 4;
/// After a bad head, the next good one is looked for in pieces of this size.
const SEARCHED: usize = 64 << 10;

/// A part of a trace file that has been skipped.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// Where its chunk starts.
    pub offset: u64,
    /// What is wrong with that.
    pub fault: &'static str,
}

/// An open trace file. It holds the symbols; records are streamed, as often as wanted.
pub struct Trace {
    file: Chunks,
    version: u32,
    header: Header,
    symbols: Symbols,
    summary: Option<Summary>,
}

impl Trace {
    /// Opens a trace, even one that is damaged, cut short or still being written.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: path.into(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len();
        let file = Chunks { len, file, path: path.into(), damage: Mutex::default() };

        let mut start = [0; FIRST_CHUNK as usize];
        if file.len >= FIRST_CHUNK {
            file.read(&mut start, 0)?;
        }
        let [magic @ .., a, b, c, d] = start;
        let version = u32::from_le_bytes([a, b, c, d]);
        if magic != MAGIC || version == 0 {
            return Err(Error::NotATrace(path.into()));
        }
        if version > FORMAT_VERSION {
            return Err(Error::Newer { path: path.into(), version });
        }

        let (mut header, mut symbols, mut summary) = (None, Symbols::default(), None);
        file.each(|offset, head| {
            let wanted = head.filter(|head| matches!(head.kind, chunk::HEADER | chunk::SYMBOLS | chunk::SUMMARY));
            let Some(head) = wanted else { return Ok(true) };
            let Some(body) = file.body(offset, head)? else { return Ok(true) };
            let is_sound = match head.kind {
                chunk::HEADER => serde_json::from_slice(&body).map(|found| header = Some(found)).is_ok(),
                chunk::SUMMARY => serde_json::from_slice(&body).map(|found| summary = Some(found)).is_ok(),
                kind => symbols.add(&Chunk { kind, body }),
            };
            if !is_sound {
                file.note_damage(offset, "holds bad metadata");
            }
            Ok(true)
        })?;
        if !file.damage().is_empty() {
            // The lost chunk may have been the last to define symbols.
            symbols.extend_from(symbols.iter().len() + super::writer::CHUNK_SYMBOLS, Vec::new());
        } else if header.is_none() {
            return Err(file.damaged(FIRST_CHUNK, "is not a whole header"));
        }
        Ok(Self { file, version, header: header.unwrap_or_default(), symbols, summary })
    }

    /// The version of the format that the file is in.
    pub fn format_version(&self) -> u32 {
        self.version
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.file.len
    }

    /// What was known when the run began.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The symbols that the records refer to.
    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// How the run ended; `None` if the trace is truncated.
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    /// What has been skipped so far. Only a walk finds all of it.
    pub fn damage(&self) -> Vec<Damage> {
        self.file.damage()
    }

    /// Gives `take` the offset and body of every records chunk, and `None` for damage that may have been one. It returns
    /// `false` for a body that cannot follow those before it. They are unpacked ahead, on another thread.
    pub(crate) fn bodies(&self, mut take: impl FnMut(u64, Option<&[u8]>) -> io::Result<bool>) -> Result<(), Error> {
        std::thread::scope(|scope| {
            let (ahead, bodies) = sync_channel(4);
            let reader = scope.spawn(move || {
                self.file.each(|offset, head| match head {
                    Some(head) if head.kind != chunk::RECORDS => Ok(true),
                    Some(head) => Ok(ahead.send((offset, self.file.body(offset, head)?)).is_ok()),
                    None => Ok(ahead.send((offset, None)).is_ok()),
                })
            });
            for (offset, body) in bodies {
                if !take(offset, body.as_deref())? {
                    return Err(self.file.damaged(offset, "holds an impossible record"));
                }
            }
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

struct Chunks {
    file: File,
    /// The length when opened, so that every pass over a growing file sees the same chunks.
    len: u64,
    path: PathBuf,
    damage: Mutex<BTreeMap<u64, &'static str>>,
}

impl Chunks {
    /// Visits each whole chunk with its offset, and with `None` each stretch that is none, while `visit` returns `true`.
    fn each(&self, mut visit: impl FnMut(u64, Option<&Head>) -> Result<bool, Error>) -> Result<(), Error> {
        let mut offset = FIRST_CHUNK;
        while offset + Head::LEN as u64 <= self.len {
            let mut bytes = [0; Head::LEN];
            self.read(&mut bytes, offset)?;
            let head = Head::parse(&bytes).map_err(|fault| self.note_damage(offset, fault)).ok();
            let next = match &head {
                Some(head) => offset + Head::LEN as u64 + u64::from(head.stored_len),
                None => self.next_head(offset + 1)?,
            };
            if next > self.len || !visit(offset, head.as_ref())? {
                break;
            }
            offset = next;
        }
        Ok(())
    }

    fn next_head(&self, mut offset: u64) -> Result<u64, Error> {
        while offset + Head::LEN as u64 <= self.len {
            let mut bytes = vec![0; SEARCHED.min((self.len - offset) as usize)];
            self.read(&mut bytes, offset)?;
            if let Some(at) = bytes.array_windows().position(|head| Head::parse(head).is_ok()) {
                return Ok(offset + at as u64);
            }
            offset += (bytes.len() + 1 - Head::LEN) as u64;
        }
        Ok(self.len)
    }

    /// `None` if it is damaged.
    fn body(&self, offset: u64, head: &Head) -> Result<Option<Vec<u8>>, Error> {
        let mut stored = vec![0; head.stored_len as usize];
        self.read(&mut stored, offset + Head::LEN as u64)?;
        Ok(head.unpack(&stored).map_err(|fault| self.note_damage(offset, fault)).ok())
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<(), Error> {
        self.file.read_exact_at(into, offset).map_err(|cause| Error::Read { path: self.path.clone(), cause })
    }

    fn note_damage(&self, offset: u64, fault: &'static str) {
        self.damage.lock().unwrap_or_else(PoisonError::into_inner).insert(offset, fault);
    }

    fn damage(&self) -> Vec<Damage> {
        let damage = self.damage.lock().unwrap_or_else(PoisonError::into_inner);
        damage.iter().map(|(&offset, &fault)| Damage { offset, fault }).collect()
    }

    fn damaged(&self, offset: u64, fault: &'static str) -> Error {
        Error::Damaged { path: self.path.clone(), offset, fault }
    }
}
