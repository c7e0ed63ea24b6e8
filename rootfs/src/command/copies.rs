//! Puts the files that the user has named into the initramfs.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guestgraph_wording::reword;

use super::{MOUNT_POINTS, OWN_DIRECTORY, Spec};
use crate::initramfs::{self, Initramfs, PathPair, normalise};

/// A file or directory of the host's to copy into the guest.
#[derive(Clone, Debug)]
pub struct Copied {
    /// The path on the host.
    pub source: PathBuf,
    /// The path in the guest, which by default is the same absolute path. With a final slash, it names the directory to
    /// copy into.
    pub destination: Option<PathBuf>,
}

#[derive(Default)]
pub struct Copies {
    /// Each regular file, with the path at which the command sees it.
    pub files: Vec<PathPair>,
    /// For each copy that has to be mounted over the host's root: where it is in the initramfs, and where it belongs.
    pub bound: Vec<(PathBuf, PathBuf)>,
}

pub fn add_copies(tree: &mut Initramfs, spec: &Spec<'_>) -> Result<Copies, initramfs::Error> {
    let mut copies = Copies::default();
    for (index, copied) in spec.copies.iter().enumerate() {
        let source = spec.directory.join(&copied.source);
        let destination = destination(tree, &copies, copied, spec)?;
        if spec.mounts.root().is_none() {
            copies.files.extend(tree.copy(&source, &destination)?);
            continue;
        }
        let hidden_place = Path::new(OWN_DIRECTORY).join(format!("copy{index}"));
        for PathPair { host, guest } in tree.copy(&source, &hidden_place)? {
            let inside = guest.strip_prefix(&hidden_place).expect("that is where it was copied to");
            copies.files.push(PathPair { host, guest: normalise(&destination.join(inside)) });
        }
        copies.bound.push((hidden_place, destination));
    }
    copies.bound.sort_by_key(|(_, destination)| destination.components().count());
    Ok(copies)
}

/// Works out where `copied` goes in the guest, and checks that it can go there.
fn destination(
    tree: &Initramfs,
    earlier: &Copies,
    copied: &Copied,
    spec: &Spec<'_>,
) -> Result<PathBuf, initramfs::Error> {
    let mut path = normalise(&spec.directory.join(copied.destination.as_ref().unwrap_or(&copied.source)));
    if let Some(given) = &copied.destination {
        let is_directory = tree.contains_directory(&path)
            || spec.mounts.open(&path).and_then(|file| file.metadata()).is_ok_and(|file| file.is_dir());
        let is_file_onto_directory = is_directory && !spec.directory.join(&copied.source).is_dir();
        if given.as_os_str().as_bytes().ends_with(b"/") || is_file_onto_directory {
            path.extend(copied.source.file_name());
        }
    }
    let covers_root = path.parent().is_none() && spec.mounts.root().is_some();
    if MOUNT_POINTS.iter().any(|mount_point| path.starts_with(mount_point))
        || spec.mounts.is_in_share(&path)
        || covers_root
    {
        let reason = reword("a file system is mounted over it; choose another place with `Copied::destination`");
        return Err(initramfs::Error::Place { path, reason });
    }
    if copied.destination.is_some()
        && (tree.file(&path).is_some() || earlier.files.iter().any(|file| file.guest == path))
    {
        return Err(initramfs::Error::Place { path, reason: reword("another `Copied` has that destination") });
    }
    Ok(path)
}
