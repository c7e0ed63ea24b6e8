//! Moves a file out of the way of a new trace, without losing anything that the user may want.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use guestgraph_graph::{Trace, misses};

use crate::inputs;

/// What a file holds, in rising order of what its loss would cost.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Contents {
    /// A trace with no call, event or branch, as from a run that ended before recording began.
    EmptyTrace,
    Trace,
    /// Anything else, which may be the only copy.
    Other,
}

impl Contents {
    pub fn of(path: &Path) -> Self {
        match path.is_file().then(|| Trace::open(path)) {
            Some(Ok(trace)) if misses::has_records(&trace).is_ok_and(|has_any| !has_any) => Self::EmptyTrace,
            Some(Ok(_)) => Self::Trace,
            _ => Self::Other,
        }
    }
}

/// Locks `file` against other runs, and says whether it could. A file system that has no locks counts as a success.
pub fn claim(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// Says whether some run is writing the file at `path`, or has it as a disk.
pub fn is_in_use(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| !claim(&file))
}

/// Renames the file at `path` to the first of `PATH.old`, `PATH.old.2` and so on that is free, or that holds a trace
/// which this one supersedes. An empty trace supersedes only another empty one. Returns the new name.
pub fn move_aside(path: &Path, inputs: &[PathBuf]) -> io::Result<PathBuf> {
    let ours = Contents::of(path);
    let may_take = |name: &PathBuf| match name.symlink_metadata() {
        // If the name is no good, the rename says why.
        Err(_) => true,
        Ok(found) => {
            let is_superseded = found.is_file() && ours != Contents::Other && Contents::of(name) <= ours;
            is_superseded && !is_in_use(name) && inputs::find(inputs, name).is_none()
        }
    };
    let extension = |number: u64| if number == 1 { "old".into() } else { format!("old.{number}") };
    let mut names = (1..).map(|number| path.with_added_extension(extension(number)));
    let name = names.find(may_take).expect("a directory has only so many names");
    fs::rename(path, &name)?;
    Ok(name)
}
