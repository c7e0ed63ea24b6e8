//! Builds an initramfs from the host's files.

mod elf;
mod libraries;
mod program;
mod script;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use guestgraph_wording::reword;

pub(crate) use self::script::{Shebang, convert_from_windows};

// These are the parts of a file's mode.
const PERMISSION_BITS: u32 = 0o7777;
const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;
const CHARACTER_DEVICE: u32 = 0o020_000;

/// Sizes in a cpio archive have 32 bits, and the guest's memory has to hold the archive twice.
const MAX_BYTES: u64 = 1 << 30;

/// Why an initramfs could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A host file could not be read.
    #[error("cannot copy {} into the guest: {cause}", path.display())]
    Read {
        /// The host's file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A path cannot be used in the guest.
    #[error("cannot put a file at {} in the guest: {reason}", path.display())]
    Place {
        /// The path in the guest.
        path: PathBuf,
        /// Why the path cannot be used.
        reason: &'static str,
    },
    /// A program needs a library or an interpreter that the host lacks.
    #[error(
        "{} needs {needs}, which is not on this host; install it, or supply it with {}",
        program.display(),
        reword("`Options::copies`")
    )]
    Missing {
        /// The program's path on the host.
        program: PathBuf,
        /// The name of the library or interpreter.
        needs: String,
    },
}

/// The path of a file or directory on the host, and its path in the guest.
#[derive(Clone, Debug)]
pub struct PathPair {
    /// The path on the host.
    pub host: PathBuf,
    /// The path in the guest.
    pub guest: PathBuf,
}

/// A regular file in an [`Initramfs`].
#[derive(Clone, Copy, Debug)]
pub struct File<'a> {
    /// The file's bytes.
    pub contents: &'a [u8],
    /// The low 12 bits of the file's mode.
    pub permissions: u32,
}

#[derive(Default)]
struct Node {
    mode: u32,
    /// A file's contents, or a link's target.
    data: Vec<u8>,
    device_major: u32,
    device_minor: u32,
}

impl Node {
    fn file_type(&self) -> u32 {
        self.mode & !PERMISSION_BITS
    }
}

/// A file tree that is being built. Adding to a path that is taken does nothing: the first file there stays.
///
/// Its directories are always real ones, even where the host has a link.
#[derive(Default)]
pub struct Initramfs {
    nodes: BTreeMap<PathBuf, Node>,
    /// The total size of the nodes' data.
    bytes: u64,
    /// The directories that hold libraries which the guest's loader would not find by itself.
    library_path: BTreeSet<PathBuf>,
    /// The files whose dependencies have been added.
    resolved: BTreeSet<PathBuf>,
}

/// Makes `path` absolute, and resolves `.` and `..` as the guest will.
pub(crate) fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => {
                normal.pop();
            }
            _ => {}
        }
    }
    normal
}

impl Initramfs {
    /// Whether anything is at `path`.
    pub fn contains(&self, path: &Path) -> bool {
        self.nodes.contains_key(&normalise(path))
    }

    /// Whether a directory is at `path`.
    pub fn contains_directory(&self, path: &Path) -> bool {
        path == Path::new("/") || self.nodes.get(&normalise(path)).is_some_and(|node| node.file_type() == DIRECTORY)
    }

    /// Returns the regular file at `path`, if there is one.
    pub fn file(&self, path: &Path) -> Option<File<'_>> {
        let node = self.nodes.get(&normalise(path)).filter(|node| node.file_type() == REGULAR)?;
        Some(File { contents: &node.data, permissions: node.mode & PERMISSION_BITS })
    }

    /// Does the same, but follows a symbolic link.
    pub(crate) fn linked_file(&self, path: &Path) -> Option<File<'_>> {
        match self.nodes.get(&normalise(path)).filter(|node| node.file_type() == SYMLINK) {
            Some(link) => self.file(&path.parent()?.join(OsStr::from_bytes(&link.data))),
            None => self.file(path),
        }
    }

    fn add(&mut self, path: &Path, node: Node) -> Result<(), Error> {
        let path = normalise(path);
        let Some(parent) = path.parent() else { return Ok(()) };
        if path.to_str().is_none() {
            return Err(Error::Place { path, reason: "its name is not UTF-8" });
        }
        self.add_directory(parent, 0o755)?;
        if !self.contains_directory(parent) {
            return Err(Error::Place { path, reason: "a file is in the way of its directory" });
        }
        if !self.nodes.contains_key(&path) {
            self.bytes += node.data.len() as u64;
            self.nodes.insert(path, node);
        }
        Ok(())
    }

    /// Adds a directory, and any that are missing above it.
    pub fn add_directory(&mut self, path: &Path, permissions: u32) -> Result<(), Error> {
        if self.contains(path) {
            return Ok(());
        }
        self.add(path, Node { mode: DIRECTORY | permissions, ..Node::default() })
    }

    /// Adds a regular file.
    pub fn add_file(&mut self, path: &Path, permissions: u32, data: Vec<u8>) -> Result<(), Error> {
        self.add(path, Node { mode: REGULAR | permissions, data, ..Node::default() })
    }

    /// Adds a symbolic link.
    pub fn add_link(&mut self, path: &Path, target: &Path) -> Result<(), Error> {
        self.add(path, Node { mode: SYMLINK | 0o777, data: target.as_os_str().as_bytes().into(), ..Node::default() })
    }

    /// Adds a character device.
    pub fn add_device(&mut self, path: &Path, device_major: u32, device_minor: u32) -> Result<(), Error> {
        self.add(path, Node { mode: CHARACTER_DEVICE | 0o666, device_major, device_minor, ..Node::default() })
    }

    /// Copies the host's file or directory `source` to `destination`, and returns the regular files that were copied.
    ///
    /// `source` itself is followed if it is a link. Inside a directory, links stay links, and sockets, pipes and devices
    /// are left out.
    pub fn copy(&mut self, source: &Path, destination: &Path) -> Result<Vec<PathPair>, Error> {
        let unreadable = |cause| Error::Read { path: source.into(), cause };
        let metadata = source.metadata().map_err(unreadable)?;
        let permissions = metadata.mode() & PERMISSION_BITS;
        if metadata.is_file() {
            if self.bytes + metadata.size() > MAX_BYTES {
                return Err(unreadable(io::Error::other("the files for the guest come to more than 1 GiB")));
            }
            if !self.contains(destination) {
                self.add_file(destination, permissions, std::fs::read(source).map_err(unreadable)?)?;
            }
            return Ok(vec![PathPair { host: source.into(), guest: destination.into() }]);
        }
        if !metadata.is_dir() {
            return Err(unreadable(io::Error::other("it is neither a file nor a directory")));
        }
        self.add_directory(destination, permissions)?;
        let mut files = Vec::new();
        for entry in source.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let file_type = entry.file_type().map_err(unreadable)?;
            let path = destination.join(entry.file_name());
            if file_type.is_symlink() {
                self.add_link(&path, &entry.path().read_link().map_err(unreadable)?)?;
            } else if file_type.is_file() || file_type.is_dir() {
                files.extend(self.copy(&entry.path(), &path)?);
            }
        }
        Ok(files)
    }

    /// Returns the value that `LD_LIBRARY_PATH` needs in the guest, if it needs one.
    pub fn library_path(&self) -> Option<OsString> {
        std::env::join_paths(&self.library_path).ok().filter(|joined| !joined.is_empty())
    }

    /// Turns the tree into an uncompressed cpio archive.
    pub fn into_archive(self) -> Vec<u8> {
        // Each entry has a header and a name besides its data, and there is a trailer at the end.
        let mut archive = Vec::with_capacity(self.bytes as usize + 256 * self.nodes.len() + 512);
        self.write_archive(&mut archive).expect("writing to memory cannot fail");
        archive
    }

    fn write_archive(self, archive: &mut Vec<u8>) -> io::Result<()> {
        for (inode, (path, node)) in (1..).zip(self.nodes) {
            let path = path.to_string_lossy();
            let mut entry = cpio::NewcBuilder::new(path.trim_start_matches('/'))
                .ino(inode)
                .mode(node.mode)
                .rdev_major(node.device_major)
                .rdev_minor(node.device_minor)
                .write(&mut *archive, node.data.len() as u32);
            entry.write_all(&node.data)?;
            entry.finish()?;
        }
        cpio::newc::trailer(archive)?;
        Ok(())
    }
}
