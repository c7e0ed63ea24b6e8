//! The file that a trace is recorded to.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use guestgraph_graph::Replace;
use guestgraph_wording::reword;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, access};
use rustix::io::Errno;
use tracing::debug;

use crate::backup::{self, Contents};
use crate::paths::{directory_of, path_of_descriptor};
use crate::{Error, inputs};

const IN_USE: &str = "another run is writing it, or has it as a disk";

/// A file for a trace.
///
/// The first write creates it, so a run that fails to start leaves an earlier file alone. At that write an earlier file
/// is renamed, with `.old` added to its name. A number is added too if that name is taken by something that is no trace,
/// or by a trace that has records where the earlier one has none. The file is locked until this is dropped.
pub struct TraceFile {
    path: PathBuf,
    /// The files that must not be replaced.
    inputs: Vec<PathBuf>,
    /// `None` until the first write. While a replacement is being written, this is the replacement.
    file: Option<File>,
    /// The file that is being replaced, which must stay locked meanwhile.
    replaced: Option<File>,
    /// Whether the replacement was made with `O_TMPFILE`, and so has no name yet.
    replacement_is_unnamed: bool,
}

fn refusal(path: &Path, reason: impl Display) -> Error {
    Error::lacking(
        format!("cannot write {}: {reason}", path.display()),
        reword("choose another place for the `TraceFile`"),
    )
}

/// Says whether the file holds data, unlike a pipe or a terminal, which several runs may share.
fn holds_data(metadata: &Metadata) -> bool {
    metadata.is_file() || metadata.file_type().is_block_device()
}

impl TraceFile {
    /// Checks that a file can be created at `path`, so that a mistake shows now and not after a boot.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let bytes = path.as_os_str().as_encoded_bytes();
        let names_directory = bytes.ends_with(b"/") || bytes.ends_with(b"/.");
        let writable = match path.metadata() {
            Ok(metadata) if metadata.is_dir() => Err(Errno::ISDIR),
            Ok(metadata) if holds_data(&metadata) && backup::is_in_use(path) => return Err(refusal(path, IN_USE)),
            Ok(metadata) if !metadata.is_file() => access(path, Access::WRITE_OK),
            Err(_) if names_directory => return Err(refusal(path, "that names a directory, and a trace is one file")),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(refusal(path, cause)),
            _ => {
                let target = directory_of(path).join(path.read_link().unwrap_or_else(|_| "-".into()));
                access(directory_of(&target).join("."), Access::WRITE_OK)
            }
        };
        writable.map_err(|cause| refusal(path, cause))?;
        Ok(Self { path: path.into(), inputs: Vec::new(), file: None, replaced: None, replacement_is_unnamed: false })
    }

    /// Fails if the trace would take the place of one of `inputs`, or of a file in one that is no earlier trace.
    /// [`Recording::run`](crate::Recording::run) makes this check for [`Options::inputs`](crate::Options::inputs).
    pub fn protect(&mut self, inputs: &[PathBuf]) -> Result<(), Error> {
        let has_other_data =
            || self.path.metadata().is_ok_and(|file| file.len() > 0) && Contents::of(&self.path) == Contents::Other;
        let around = inputs::find_around(inputs, &self.path).filter(|_| has_other_data());
        if let Some(input) = inputs::find(inputs, &self.path).or(around) {
            let fix = reword("choose another place for the `TraceFile`");
            let (path, input) = (self.path.display(), input.display());
            return Err(Error::Usage(format!("a trace in {path} would overwrite the run's input {input}; {fix}")));
        }
        self.inputs.extend_from_slice(inputs);
        Ok(())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns false for a pipe or a device.
    pub(crate) fn can_be_replaced(&self) -> bool {
        self.path.metadata().ok().is_none_or(|metadata| metadata.is_file())
    }

    fn create(&self) -> io::Result<File> {
        let in_use = || io::Error::new(io::ErrorKind::ResourceBusy, IN_USE);
        // A symbolic link must stay a link, so the file that it points to is the one that is renamed.
        if let Ok(earlier) = self.path.canonicalize()
            && earlier.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
        {
            // While this lock is held, no other run can move the file and put its own in that place.
            let locked = File::open(&earlier).ok();
            if locked.as_ref().is_some_and(|file| !backup::claim(file) || !is_at(file, &earlier)) {
                return Err(in_use());
            }
            let name = backup::move_aside(&earlier, &self.inputs)?;
            debug!(name = %name.display(), "renamed an earlier file");
        }
        debug!(path = %self.path.display(), "creating the trace file");
        // Another run may have made the file just now, so it is not truncated.
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        if holds_data(&file.metadata()?) && (!backup::claim(&file) || file.metadata()?.len() > 0) {
            return Err(in_use());
        }
        Ok(file)
    }

    fn write_or_create(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(self.create()?),
        };
        file.write(bytes)
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    file.metadata().is_ok_and(|open| path.metadata().is_ok_and(|named| inputs::is_same_file(&open, &named)))
}

/// Returns the name that a replacement has until it is renamed to `path`.
fn replacement_path(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{}.new", std::process::id()))
}

impl Write for TraceFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_or_create(bytes)
            .map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", self.path.display())))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Replace for TraceFile {
    fn begin_anew(&mut self) -> io::Result<()> {
        let path = self.path.canonicalize()?;
        // A file with no name leaves nothing behind if this process is killed. Not every file system can make one.
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let unnamed = rustix::fs::open(directory_of(&path), flags, Mode::from(0o666));
        self.replacement_is_unnamed = unnamed.is_ok();
        let replacement = match unnamed {
            Ok(file) => file.into(),
            Err(_) => File::create(replacement_path(&path))?,
        };
        // No other run knows of this file yet.
        backup::claim(&replacement);
        self.replaced = self.file.replace(replacement);
        Ok(())
    }

    fn replace(&mut self) -> io::Result<()> {
        let path = self.path.canonicalize()?;
        let replacement = replacement_path(&path);
        if let Some(file) = &self.file
            && self.replacement_is_unnamed
        {
            rustix::fs::linkat(CWD, path_of_descriptor(file), CWD, &replacement, AtFlags::SYMLINK_FOLLOW)?;
        }
        debug!(path = %path.display(), "replacing the trace file with the flight recorder's window");
        fs::rename(replacement, path)?;
        self.replaced = None;
        Ok(())
    }
}
