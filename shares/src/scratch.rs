//! Keeps a guest's changes to a read-only tree in memory, for a kernel that has no overlayfs to do that itself.
//!
//! A file that the guest changes keeps its node, and from then on is served from here. A changed directory holds only
//! the names that differ from the host's, so the host's further changes to it still show.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString};
use std::io::Result;
use std::time::SystemTime;

use fuse_backend_rs::api::filesystem::Entry;
use libc::{stat64, statvfs64};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use crate::tree::{
    Changes, DirectoryEntry, Found, Handle, NewFile, Node, Time, Tree, check_name, entry_type, file_type, is_directory,
};

/// New files are numbered from here, which is above the host's nodes.
const FIRST_NEW_NODE: Node = 1 << 62;
/// What each file and each name counts towards the limit, apart from its contents.
const OVERHEAD_BYTES: u64 = 512;
/// The handle of a file whose contents are here.
const NO_HANDLE: Handle = u64::MAX;
const BLOCK_BYTES: i64 = 512;

/// A file that the guest has made or changed.
struct Changed {
    stat: stat64,
    /// The contents of a regular file or the target of a link, unless they are still the host's.
    contents: Option<Vec<u8>>,
    /// The names that differ from the host's in a directory. `None` is for one that has been removed.
    names: BTreeMap<CString, Option<Node>>,
}

pub struct Scratch<T> {
    host: T,
    changed: HashMap<Node, Changed>,
    /// How many references the guest holds to each node. The host's tree is held to one for each node here or in `changed`.
    references: HashMap<Node, u64>,
    next_node: Node,
    free_bytes: u64,
}

fn resolve(time: Time) -> (i64, i64) {
    match time {
        Time::At { seconds, nanoseconds } => (seconds, nanoseconds),
        Time::Now => {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            (now.as_secs().cast_signed(), now.subsec_nanos().into())
        }
    }
}

fn mark_modified(stat: &mut stat64) {
    (stat.st_mtime, stat.st_mtime_nsec) = resolve(Time::Now);
    (stat.st_ctime, stat.st_ctime_nsec) = (stat.st_mtime, stat.st_mtime_nsec);
}

fn is_new(node: Node) -> bool {
    node >= FIRST_NEW_NODE
}

impl<T: Tree> Scratch<T> {
    pub fn new(host: T, max_bytes: u64) -> Self {
        Self {
            host,
            changed: HashMap::new(),
            references: HashMap::new(),
            next_node: FIRST_NEW_NODE,
            free_bytes: max_bytes,
        }
    }

    fn reserve(&mut self, bytes: u64) -> Result<()> {
        self.free_bytes = self.free_bytes.checked_sub(bytes).ok_or(Errno::NOSPC)?;
        Ok(())
    }

    /// Takes a file over from the host, unless that has been done.
    fn changed(&mut self, node: Node) -> Result<&mut Changed> {
        if !self.changed.contains_key(&node) {
            let stat = self.host.stat(node)?;
            self.reserve(OVERHEAD_BYTES)?;
            self.changed.insert(node, Changed { stat, contents: None, names: BTreeMap::new() });
        }
        Ok(self.changed.get_mut(&node).expect("it is there by now"))
    }

    fn contents(&self, node: Node) -> Option<&[u8]> {
        self.changed.get(&node)?.contents.as_deref()
    }

    /// Gives a regular file this size, and returns its contents to be changed.
    fn resize(&mut self, node: Node, size: u64) -> Result<&mut [u8]> {
        if file_type(self.changed(node)?.stat.st_mode) != libc::S_IFREG {
            return Err(Errno::INVAL.into());
        }
        let old_size = self.contents(node).map_or(0, |contents| contents.len() as u64);
        if size > self.free_bytes + old_size {
            return Err(Errno::NOSPC.into());
        }
        let mut contents = match self.changed(node)?.contents.take() {
            Some(contents) => contents,
            None => self.read_from_host(node, size as usize)?,
        };
        self.free_bytes = self.free_bytes + old_size - size;
        contents.resize(size as usize, 0);
        if size < old_size {
            contents.shrink_to_fit();
        }
        let file = self.changed(node)?;
        file.stat.st_size = size.cast_signed();
        file.stat.st_blocks = (file.stat.st_size + BLOCK_BYTES - 1) / BLOCK_BYTES;
        mark_modified(&mut file.stat);
        Ok(file.contents.insert(contents))
    }

    fn read_from_host(&mut self, node: Node, size: usize) -> Result<Vec<u8>> {
        let mut contents = vec![0; size];
        if size == 0 {
            return Ok(contents);
        }
        let handle = self.host.open(node, 0)?;
        let mut filled = 0;
        let result = loop {
            match self.host.read(node, handle, filled as u64, &mut contents[filled..]) {
                Ok(0) => break Ok(contents),
                Ok(count) => filled += count,
                Err(error) => break Err(error),
            }
        };
        self.host.close(node, handle);
        result
    }

    fn grow_to(&mut self, node: Node, offset: u64, length: u64) -> Result<&mut [u8]> {
        let end = offset.checked_add(length).ok_or(Errno::FBIG)?;
        let size = self.stat(node)?.st_size.cast_unsigned();
        self.resize(node, size.max(end))
    }

    fn set_name(&mut self, parent: Node, name: &CStr, node: Option<Node>) -> Result<()> {
        let is_listed = self.changed(parent)?.names.contains_key(name);
        let is_on_host = !is_new(parent) && self.host.peek(parent, name).is_ok();
        let needs_listing = node.is_some() || is_on_host;
        if needs_listing && !is_listed {
            self.reserve(OVERHEAD_BYTES)?;
        } else if is_listed && !needs_listing {
            self.free_bytes += OVERHEAD_BYTES;
        }
        let directory = self.changed(parent)?;
        if needs_listing {
            directory.names.insert(name.into(), node);
        } else {
            directory.names.remove(name);
        }
        mark_modified(&mut directory.stat);
        // Programs take 1 to mean that the count says nothing about the subdirectories.
        directory.stat.st_nlink = 1;
        Ok(())
    }

    fn check_is_free(&mut self, parent: Node, name: &CStr) -> Result<()> {
        match self.peek(parent, name) {
            Ok(_) => Err(Errno::EXIST.into()),
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Runs `job` on the file with this name, and holds a reference to the file meanwhile.
    fn with_file<R>(
        &mut self,
        parent: Node,
        name: &CStr,
        job: impl FnOnce(&mut Self, Found) -> Result<R>,
    ) -> Result<R> {
        let found = self.lookup(parent, name)?;
        let result = job(self, found);
        self.forget(found.node, 1);
        result
    }

    fn add_reference(&mut self, node: Node) -> Result<Found> {
        let stat = self.stat(node)?;
        *self.references.entry(node).or_default() += 1;
        Ok(Found { node, stat })
    }
}

impl<T: Tree> Tree for Scratch<T> {
    fn lookup(&mut self, parent: Node, name: &CStr) -> Result<Found> {
        check_name(name)?;
        let directory = self.changed.get(&parent);
        if directory.is_some_and(|directory| !is_directory(&directory.stat)) {
            return Err(Errno::NOTDIR.into());
        }
        let node = match directory.and_then(|directory| directory.names.get(name)) {
            Some(listed) => listed.ok_or(Errno::NOENT)?,
            None if is_new(parent) => return Err(Errno::NOENT.into()),
            None => {
                let node = self.host.lookup(parent, name)?.node;
                if self.references.contains_key(&node) || self.changed.contains_key(&node) {
                    self.host.forget(node, 1);
                }
                node
            }
        };
        self.add_reference(node)
    }

    fn forget(&mut self, node: Node, references: u64) {
        let Some(held) = self.references.get_mut(&node) else { return };
        *held = held.saturating_sub(references);
        if *held > 0 {
            return;
        }
        self.references.remove(&node);
        if self.changed.get(&node).is_some_and(|file| file.stat.st_nlink > 0) {
            return;
        }
        if let Some(file) = self.changed.remove(&node) {
            self.free_bytes += OVERHEAD_BYTES * (1 + file.names.len() as u64);
            self.free_bytes += file.contents.map_or(0, |contents| contents.len() as u64);
        }
        self.host.forget(node, 1);
    }

    fn stat(&mut self, node: Node) -> Result<stat64> {
        self.changed.get(&node).map_or_else(|| self.host.stat(node), |file| Ok(file.stat))
    }

    fn statfs(&mut self, _: Node) -> Result<statvfs64> {
        let mut space = self.host.statfs(crate::tree::ROOT)?;
        space.f_bfree = self.free_bytes / space.f_frsize.max(1);
        space.f_bavail = space.f_bfree;
        Ok(space)
    }

    fn read_link(&mut self, node: Node) -> Result<Vec<u8>> {
        self.contents(node).map(Vec::from).map_or_else(|| self.host.read_link(node), Ok)
    }

    fn list(&mut self, node: Node) -> Result<Vec<DirectoryEntry>> {
        let dot = |name: &CStr| DirectoryEntry { name: name.into(), inode_number: node, file_type: libc::DT_DIR };
        let mut entries = if is_new(node) { vec![dot(c"."), dot(c"..")] } else { self.host.list(node)? };
        if let Some(directory) = self.changed.get(&node) {
            entries.retain(|entry| !directory.names.contains_key(&entry.name));
            entries.extend(directory.names.iter().filter_map(|(name, node)| {
                let stat = self.changed.get(&(*node)?)?.stat;
                Some(DirectoryEntry {
                    name: name.clone(),
                    inode_number: stat.st_ino,
                    file_type: entry_type(stat.st_mode),
                })
            }));
        }
        Ok(entries)
    }

    fn open(&mut self, node: Node, flags: u32) -> Result<Handle> {
        if flags & libc::O_TRUNC.cast_unsigned() != 0 {
            self.resize(node, 0)?;
        }
        if self.contents(node).is_some() { Ok(NO_HANDLE) } else { self.host.open(node, 0) }
    }

    fn read(&mut self, node: Node, handle: Handle, offset: u64, into: &mut [u8]) -> Result<usize> {
        match self.contents(node) {
            Some(contents) => std::io::Read::read(&mut contents.get(offset as usize..).unwrap_or_default(), into),
            None => self.host.read(node, handle, offset, into),
        }
    }

    fn write(&mut self, node: Node, _: Handle, offset: u64, data: &[u8]) -> Result<usize> {
        self.grow_to(node, offset, data.len() as u64)?[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(data.len())
    }

    fn allocate(&mut self, node: Node, _: Handle, mode: u32, offset: u64, length: u64) -> Result<()> {
        if mode == 0 { self.grow_to(node, offset, length).map(drop) } else { Err(Errno::OPNOTSUPP.into()) }
    }

    fn sync(&mut self, _: Node, _: Option<Handle>) -> Result<()> {
        Ok(())
    }

    fn close(&mut self, node: Node, handle: Handle) {
        self.host.close(node, handle);
    }

    fn create(&mut self, parent: Node, name: &CStr, file: NewFile<'_>, _: u32) -> Result<(Found, Handle)> {
        let mode = file.mode & !libc::S_IFMT | libc::S_IFREG;
        Ok((self.make(parent, name, NewFile { mode, ..file })?, NO_HANDLE))
    }

    fn make(&mut self, parent: Node, name: &CStr, file: NewFile<'_>) -> Result<Found> {
        self.check_is_free(parent, name)?;
        let contents = file.target.to_bytes().to_vec();
        self.reserve(OVERHEAD_BYTES + contents.len() as u64)?;
        let node = self.next_node;
        self.next_node += 1;

        let mut stat = Entry::default().attr;
        stat.st_ino = node;
        stat.st_mode = file.mode;
        stat.st_uid = file.owner.uid;
        stat.st_gid = file.owner.gid;
        stat.st_rdev = file.device;
        stat.st_size = contents.len().cast_signed() as i64;
        stat.st_blksize = self.stat(parent)?.st_blksize;
        mark_modified(&mut stat);
        (stat.st_atime, stat.st_atime_nsec) = (stat.st_mtime, stat.st_mtime_nsec);
        self.changed.insert(node, Changed { stat, contents: Some(contents), names: BTreeMap::new() });

        // If there is no room for the name, forgetting this reference frees the file.
        self.add_reference(node)?;
        let linked = self.link(node, parent, name);
        self.forget(node, 1);
        linked
    }

    fn link(&mut self, node: Node, parent: Node, name: &CStr) -> Result<Found> {
        self.check_is_free(parent, name)?;
        self.changed(node)?;
        self.set_name(parent, name, Some(node))?;
        self.changed(node)?.stat.st_nlink += 1;
        self.add_reference(node)
    }

    fn remove(&mut self, parent: Node, name: &CStr, wants_directory: bool) -> Result<()> {
        self.with_file(parent, name, |tree, Found { node, stat }| {
            match (wants_directory, is_directory(&stat)) {
                (true, false) => return Err(Errno::NOTDIR.into()),
                (false, true) => return Err(Errno::ISDIR.into()),
                (true, true) if tree.list(node)?.iter().any(|entry| check_name(&entry.name).is_ok()) => {
                    return Err(Errno::NOTEMPTY.into());
                }
                _ => {}
            }
            tree.changed(node)?;
            tree.set_name(parent, name, None)?;
            tree.changed(node)?.stat.st_nlink = if wants_directory { 0 } else { stat.st_nlink.saturating_sub(1) };
            Ok(())
        })
    }

    fn rename(&mut self, from: (Node, &CStr), to: (Node, &CStr), flags: u32) -> Result<()> {
        if flags == RenameFlags::NOREPLACE.bits() {
            self.check_is_free(to.0, to.1)?;
        } else if flags != 0 {
            return Err(Errno::INVAL.into());
        }
        self.with_file(from.0, from.1, |tree, Found { node, stat }| {
            match tree.peek(to.0, to.1) {
                Ok(replaced) if replaced.st_ino == stat.st_ino => return Ok(()),
                Ok(_) => tree.remove(to.0, to.1, is_directory(&stat))?,
                Err(_) => tree.check_is_free(to.0, to.1)?,
            }
            tree.changed(node)?;
            tree.set_name(to.0, to.1, Some(node))?;
            tree.set_name(from.0, from.1, None)
        })
    }

    fn change(&mut self, node: Node, _: Option<Handle>, changes: Changes) -> Result<stat64> {
        if let Some(size) = changes.size {
            self.resize(node, size)?;
        }
        let stat = &mut self.changed(node)?.stat;
        if let Some(permissions) = changes.permissions {
            stat.st_mode = file_type(stat.st_mode) | permissions & !libc::S_IFMT;
        }
        stat.st_uid = changes.uid.unwrap_or(stat.st_uid);
        stat.st_gid = changes.gid.unwrap_or(stat.st_gid);
        if let Some(time) = changes.accessed {
            (stat.st_atime, stat.st_atime_nsec) = resolve(time);
        }
        if let Some(time) = changes.modified {
            (stat.st_mtime, stat.st_mtime_nsec) = resolve(time);
        }
        (stat.st_ctime, stat.st_ctime_nsec) = resolve(Time::Now);
        Ok(*stat)
    }
}
