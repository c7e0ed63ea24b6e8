//! Small helpers for the paths of files that a run makes.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// Returns the directory that holds `path`, which is `.` for a bare file name.
pub fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// Returns the path in an environment variable, unless that is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Returns guestgraph's directory in the user's cache.
pub fn cache_directory() -> Option<PathBuf> {
    let cache = path_variable("XDG_CACHE_HOME").or_else(|| Some(path_variable("HOME")?.join(".cache")))?;
    Some(cache.join("guestgraph"))
}

/// Returns a short path that names whatever `fd` has open.
pub fn path_of_descriptor(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}
