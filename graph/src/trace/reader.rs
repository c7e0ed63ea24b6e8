use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::chunk::{self, Head};
use super::codec::Decoder;
use super::{FORMAT_VERSION, Header, MAGIC, Summary};
use crate::{Error, Record, Symbol, Symbols};

const FIRST_CHUNK: u64 = MAGIC.len() as u64 + 4;

/// An open trace file. It holds the symbols; records are streamed, as often as wanted.
pub struct Trace {
    file: Chunks,
    version: u32,
    header: Header,
    symbols: Symbols,
    summary: Option<Summary>,
}

impl Trace {
    /// Opens a trace, even one that is cut short or still being written.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: path.into(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let file = Chunks { len: file.metadata().map_err(unreadable)?.len(), file, path: path.into() };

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
            match head.kind {
                chunk::HEADER => header = Some(file.json(offset, head)?),
                chunk::SYMBOLS => symbols.0.extend(file.json::<Vec<Symbol>>(offset, head)?),
                chunk::SUMMARY => summary = Some(file.json(offset, head)?),
                _ => {}
            }
            Ok(())
        })?;
        let header = header.ok_or_else(|| file.damaged(FIRST_CHUNK, "is not a whole header"))?;
        Ok(Self { file, version, header, symbols, summary })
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

    /// Gives `take` every record in order. It returns `false` for one that cannot follow those before it.
    pub(crate) fn records(&self, mut take: impl FnMut(Record) -> io::Result<bool>) -> Result<(), Error> {
        self.file.each(|offset, head| {
            if head.kind != chunk::RECORDS {
                return Ok(());
            }
            let body = self.file.body(offset, head)?;
            let bad = || self.file.damaged(offset, "holds an impossible record");
            let mut decoder = Decoder::new(&body, self.symbols.0.len()).ok_or_else(bad)?;
            while !decoder.is_done() {
                if !take(decoder.next().ok_or_else(bad)?)? {
                    return Err(bad());
                }
            }
            Ok(())
        })
    }
}

struct Chunks {
    file: File,
    /// The length when opened, so that every pass over a growing file sees the same chunks.
    len: u64,
    path: PathBuf,
}

impl Chunks {
    /// Visits each whole chunk, with its offset.
    fn each(&self, mut visit: impl FnMut(u64, &Head) -> Result<(), Error>) -> Result<(), Error> {
        let mut offset = FIRST_CHUNK;
        while offset + Head::LEN as u64 <= self.len {
            let mut bytes = [0; Head::LEN];
            self.read(&mut bytes, offset)?;
            let head = Head::parse(&bytes).map_err(|fault| self.damaged(offset, fault))?;
            let next = offset + Head::LEN as u64 + u64::from(head.stored_len);
            if next > self.len {
                break;
            }
            visit(offset, &head)?;
            offset = next;
        }
        Ok(())
    }

    fn body(&self, offset: u64, head: &Head) -> Result<Vec<u8>, Error> {
        let mut stored = vec![0; head.stored_len as usize];
        self.read(&mut stored, offset + Head::LEN as u64)?;
        head.unpack(&stored).map_err(|fault| self.damaged(offset, fault))
    }

    fn json<T: DeserializeOwned>(&self, offset: u64, head: &Head) -> Result<T, Error> {
        serde_json::from_slice(&self.body(offset, head)?).map_err(|_| self.damaged(offset, "holds bad metadata"))
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<(), Error> {
        self.file.read_exact_at(into, offset).map_err(|cause| Error::Read { path: self.path.clone(), cause })
    }

    fn damaged(&self, offset: u64, fault: &'static str) -> Error {
        Error::Damaged { path: self.path.clone(), offset, fault }
    }
}
