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
