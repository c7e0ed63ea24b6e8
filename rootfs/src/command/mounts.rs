//! Works out which of the host's folders the guest mounts, and where.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guestgraph_wording::reword;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{Error, MOUNT_POINTS, OWN_DIRECTORY};
use crate::initramfs::{self, normalise};

/// A folder of the host's that the guest sees live.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The folder's path on the host.
    pub source: PathBuf,
    /// Its path in the guest, which by default is the same absolute path. With a final slash, it names the directory
    /// above that.
    pub destination: Option<PathBuf>,
    /// Whether the guest is forbidden to write to the folder.
    pub read_only: bool,
}

impl Share {
    /// Returns a share that the guest may write to, at the same path as on the host.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), destination: None, read_only: false }
    }
}

/// A folder that has a device of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The folder's canonical path on the host.
    pub source: PathBuf,
    /// Where it is mounted in the guest.
    pub target: PathBuf,
    /// Whether the guest is forbidden to change the host's files.
    pub read_only: bool,
}

impl Mount {
    /// Whether this is the guest's root.
    pub fn is_root(&self) -> bool {
        self.target.parent().is_none()
    }

    /// The tag of the device for the mount with this index. The guest's `mount` shows it as the source.
    pub fn tag(&self, index: usize) -> String {
        if self.is_root() { "host-root".into() } else { format!("host-share{index}") }
    }
}

/// A guest's mounts, with each after those that it is inside. A root therefore comes first.
#[derive(Clone, Debug, Default)]
pub struct Mounts(Vec<Mount>);

fn canonical_directory(path: &Path) -> Result<PathBuf, Error> {
    let unusable = |cause| Error::Folder { path: path.into(), cause };
    let directory = path.canonicalize().map_err(unusable)?;
    if !directory.is_dir() {
        return Err(unusable(io::Error::other(reword("it is no directory; a single file goes in with `Copied`"))));
    }
    Ok(directory)
}

impl Mounts {
    /// Places `root` and `shares`. Relative paths are taken from `directory`.
    pub fn new(root: Option<&Path>, shares: &[Share], directory: &Path) -> Result<Self, Error> {
        let mut mounts = Self::default();
        if let Some(root) = root {
            mounts.0.push(Mount {
                source: canonical_directory(&directory.join(root))?,
                target: "/".into(),
                read_only: true,
            });
        }
        for share in shares {
            let source = canonical_directory(&directory.join(&share.source))?;
            let mut target = normalise(&directory.join(share.destination.as_ref().unwrap_or(&share.source)));
            if share.destination.as_ref().is_some_and(|given| given.as_os_str().as_bytes().ends_with(b"/")) {
                target.extend(normalise(&directory.join(&share.source)).file_name());
            }
            mounts.add(Mount { source, target, read_only: share.read_only })?;
        }
        Ok(mounts)
    }

    /// Adds a mount other than the root.
    pub fn add(&mut self, mount: Mount) -> Result<(), Error> {
        let reason = if mount.is_root() {
            Some(reword("only `Options::root` can be the guest's root; choose another place with `Share::destination`"))
        } else if MOUNT_POINTS.iter().chain([&OWN_DIRECTORY]).any(|taken| mount.target.starts_with(taken)) {
            Some(reword("the guest has its own files there; choose another place with `Share::destination`"))
        } else if self.0.iter().any(|other| other.target == mount.target && *other != mount) {
            Some(reword("another `Share` has that destination"))
        } else {
            None
        };
        if let Some(reason) = reason {
            return Err(initramfs::Error::Place { path: mount.target, reason }.into());
        }
        if !self.0.contains(&mount) {
            self.0.push(mount);
            self.0.sort_by_key(|mount| mount.target.components().count());
        }
        Ok(())
    }

    /// Every mount, in the order of their devices.
    pub fn all(&self) -> &[Mount] {
        &self.0
    }

    /// The host's directory that is the guest's root, if there is one.
    pub fn root(&self) -> Option<&Path> {
        self.0.first().filter(|mount| mount.is_root()).map(|mount| mount.source.as_path())
    }

    /// Returns the mount that holds the guest's normalised `path`.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        self.0.iter().rev().find(|mount| path.starts_with(&mount.target))
    }

    /// Whether the guest's normalised `path` is in a share, and not just in the root.
    pub fn is_in_share(&self, path: &Path) -> bool {
        self.holding(path).is_some_and(|mount| !mount.is_root())
    }

    /// Returns the path at which the guest's root shows the host's canonical `path`.
    pub fn path_in_root(&self, path: &Path) -> Option<PathBuf> {
        Some(Path::new("/").join(path.strip_prefix(self.root()?).ok()?))
    }

    /// Opens the host's file that the guest has at `path`, to read it.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let path = normalise(path);
        let mount = self.holding(&path).ok_or(io::ErrorKind::NotFound)?;
        let inside = Path::new(".").join(path.strip_prefix(&mount.target).expect("the mount holds the path"));
        // A link to an absolute path means the guest's root, and not the host's.
        let resolve = if mount.is_root() { ResolveFlags::IN_ROOT } else { ResolveFlags::empty() };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(openat2(File::open(&mount.source)?, inside, flags, Mode::empty(), resolve)?.into())
    }

    /// Returns the path on the host of what the guest has at the normalised `path` in a share.
    pub fn source_in_share(&self, path: &Path) -> Option<PathBuf> {
        let mount = self.holding(path).filter(|mount| !mount.is_root())?;
        Some(mount.source.join(path.strip_prefix(&mount.target).ok()?))
    }
}
