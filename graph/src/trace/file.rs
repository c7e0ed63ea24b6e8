//! Finds the chunks in a trace file, and skips what is damaged.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::framing::{Fault, Head};
use super::{FIRST_CHUNK_OFFSET, FORMAT_VERSION, MAGIC};
use crate::Error;

/// After a bad head, the search for the next good one reads this many bytes at a time.
const SEARCH_BLOCK_LEN: usize = 64 << 10;

/// A damaged part of a trace file, which has been skipped.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The offset of the damaged chunk in the file.
    pub offset: u64,
    /// What is wrong with the chunk, as a phrase that follows "the chunk".
    pub fault: &'static str,
}

enum Bytes {
    File(File),
    Memory(Vec<u8>),
}

/// A trace file as a sequence of chunks.
pub struct ChunkFile {
    bytes: Bytes,
    /// The length when the file was opened, so that every pass over a growing file sees the same chunks.
    len: u64,
    /// The name of the file in errors.
    path: PathBuf,
    /// The damage found so far, by offset.
    damage: Mutex<BTreeMap<u64, Fault>>,
}

/// The place of a chunk in a file.
pub struct Extent {
    pub offset: u64,
    /// This is `None` if the head is damaged. The extent then reaches to the next good head.
    pub head: Option<Head>,
    pub end: u64,
}

fn is_stream(file: &File) -> io::Result<bool> {
    let kind = file.metadata()?.file_type();
    Ok(!kind.is_file() && !kind.is_block_device())
}

/// Copies `stream` to a temporary file. It stops early if the stream is no trace, since that might never end.
fn spool(mut stream: File) -> io::Result<File> {
    let mut magic = Vec::new();
    (&stream).take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    let mut copy = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(&magic)?;
        if magic == MAGIC {
            io::copy(&mut stream, &mut file)?;
        }
        Ok(file)
    };
    copy().map_err(|cause: io::Error| {
        let directory = std::env::temp_dir();
        io::Error::new(cause.kind(), format!("it is a pipe, and copying it to {} failed: {cause}", directory.display()))
    })
}

impl ChunkFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: path.into(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let mut file = if is_stream(&file).map_err(unreadable)? { spool(file).map_err(unreadable)? } else { file };
        let len = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        Ok(Self { bytes: Bytes::File(file), len, path: path.into(), damage: Mutex::default() })
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self { bytes: Bytes::Memory(bytes), len, path: "<memory>".into(), damage: Mutex::default() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Returns the file's format version. Fails unless the file is a trace that this release can read.
    pub fn read_version(&self) -> Result<u32, Error> {
        let mut magic = [0; MAGIC.len()];
        let mut version = [0; size_of::<u32>()];
        if self.len >= FIRST_CHUNK_OFFSET {
            self.read(&mut magic, 0)?;
            self.read(&mut version, MAGIC.len() as u64)?;
        }
        let version = u32::from_le_bytes(version);
        if magic != MAGIC || version == 0 {
            return Err(Error::NotATrace(self.path.clone()));
        }
        if version > FORMAT_VERSION {
            return Err(Error::Newer { path: self.path.clone(), version });
        }
        Ok(version)
    }

    /// Iterates over the file from the chunk at `offset` up to the end of its last whole chunk.
    pub fn extents(&self, mut offset: u64) -> impl Iterator<Item = Result<Extent, Error>> {
        std::iter::from_fn(move || {
            let extent = self.extent_at(offset).transpose()?;
            offset = extent.as_ref().map_or(self.len, |extent| extent.end);
            Some(extent)
        })
    }

    /// Returns `None` if the file ends before the chunk at `offset` does.
    fn extent_at(&self, offset: u64) -> Result<Option<Extent>, Error> {
        if offset.saturating_add(Head::LEN as u64) > self.len {
            return Ok(None);
        }
        let mut bytes = [0; Head::LEN];
        self.read(&mut bytes, offset)?;
        let extent = match Head::parse(&bytes) {
            Ok(head) => {
                Extent { offset, end: offset + Head::LEN as u64 + u64::from(head.stored_len), head: Some(head) }
            }
            Err(fault) => {
                self.note_damage(offset, fault);
                Extent { offset, end: self.find_head(offset + 1)?, head: None }
            }
        };
        Ok((extent.end <= self.len).then_some(extent))
    }

    /// Returns the offset of the first good head from `offset` on, or the length of the file if there is none.
    fn find_head(&self, mut offset: u64) -> Result<u64, Error> {
        while offset + Head::LEN as u64 <= self.len {
            let mut block = vec![0; SEARCH_BLOCK_LEN.min((self.len - offset) as usize)];
            self.read(&mut block, offset)?;
            if let Some(index) = block.array_windows().position(|bytes| Head::parse(bytes).is_ok()) {
                return Ok(offset + index as u64);
            }
            // Blocks overlap, since a head may straddle the end of one.
            offset += (block.len() + 1 - Head::LEN) as u64;
        }
        Ok(self.len)
    }

    /// Returns the decompressed body of the chunk at `offset`, or `None` if it is damaged.
    pub fn body(&self, offset: u64, head: &Head) -> Result<Option<Vec<u8>>, Error> {
        let mut stored = vec![0; head.stored_len as usize];
        self.read(&mut stored, offset + Head::LEN as u64)?;
        Ok(head.unpack(stored).inspect_err(|fault| self.note_damage(offset, fault)).ok())
    }

    /// Returns the head at `offset`, if a whole chunk starts there.
    pub fn head_at(&self, offset: u64) -> Option<Head> {
        let mut bytes = [0; Head::LEN];
        self.read(&mut bytes, offset).ok()?;
        Head::parse(&bytes).ok().filter(|head| offset + Head::LEN as u64 + u64::from(head.stored_len) <= self.len)
    }

    /// Returns the body of the chunk at `offset`, if there is an intact one of this kind.
    pub fn chunk_at(&self, offset: u64, kind: u8) -> Option<Vec<u8>> {
        self.body(offset, &self.head_at(offset).filter(|head| head.kind == kind)?).ok()?
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
        let result = match &self.bytes {
            Bytes::File(file) => file.read_exact_at(buffer, offset),
            Bytes::Memory(bytes) => Read::read_exact(&mut bytes.get(offset as usize..).unwrap_or_default(), buffer),
        };
        result.map_err(|cause| Error::Read { path: self.path.clone(), cause })
    }

    pub fn note_damage(&self, offset: u64, fault: Fault) {
        self.damage.lock().unwrap_or_else(PoisonError::into_inner).insert(offset, fault);
    }

    pub fn damage(&self) -> Vec<Damage> {
        let damage = self.damage.lock().unwrap_or_else(PoisonError::into_inner);
        damage.iter().map(|(&offset, &fault)| Damage { offset, fault }).collect()
    }

    /// Returns the error for damage that cannot be skipped.
    pub fn damaged(&self, offset: u64, fault: Fault) -> Error {
        Error::Damaged { path: self.path.clone(), offset, fault }
    }
}
