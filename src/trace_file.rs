//! The file that a trace is recorded to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::Error;

/// A file for a trace. It is created by the first write, so that a run which fails to start leaves an earlier trace
/// alone; that one is then kept with `.old` added to its name.
pub struct TraceFile {
    path: PathBuf,
    file: Option<File>,
}

impl TraceFile {
    /// Fails now, rather than after a boot, if the file could not be created.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let writable = match path.metadata() {
            Ok(found) if found.is_dir() => Err(rustix::io::Errno::ISDIR),
            Ok(found) if !found.is_file() => access(path, Access::WRITE_OK),
            _ => access(directory.join("."), Access::WRITE_OK),
        };
        writable.map_err(|cause| {
            Error::lacking(format!("cannot write {}: {cause}", path.display()), "choose another place with -o")
        })?;
        Ok(Self { path: path.into(), file: None })
    }

    fn create(&self) -> io::Result<File> {
        // Where a link points, so that the link stays one.
        if let Some(earlier) =
            self.path.canonicalize().ok().filter(|path| path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0))
        {
            fs::rename(&earlier, earlier.with_added_extension("old"))?;
        }
        File::create(&self.path)
    }
}

impl Write for TraceFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match &mut self.file {
            Some(file) => file.write(bytes),
            None => self.create().and_then(|file| self.file.insert(file).write(bytes)),
        };
        written.map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", self.path.display())))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
