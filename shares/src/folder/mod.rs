//! A folder of the host's, as far as the guest may see and change it.
//!
//! The passthrough file system of `fuse-backend-rs` does the work. It holds each file by a descriptor, and goes down one
//! name at a time without following links. So no link, rename or race can lead it out of the folder. This file adds the
//! rules that it lacks.

mod buffers;

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::io::Result;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use fuse_backend_rs::abi::fuse_abi::CreateIn;
use fuse_backend_rs::api::filesystem::{Context, Entry, FileSystem, SetattrValid};
use fuse_backend_rs::passthrough::{Config, PassthroughFs};
use libc::{stat64, statvfs64};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::path::Arg;

use self::buffers::{ReadInto, WriteFrom};
use crate::hidden::{Hidden, is_kernel_file_system, is_socket_or_device};
use crate::tree::{
    Changes, DirectoryEntry, Found, Handle, NewFile, Node, ROOT, Time, Tree, check_name, entry_type, file_type,
    is_directory,
};
use crate::{Export, Owner, Writes};

/// With these ids the passthrough keeps the process's own, so that is who owns what the guest makes.
const CALLER: &Context = &Context { uid: 0, gid: 0, pid: 0 };
/// The flags of `open` that are passed on. The guest gives each write's offset, so `O_APPEND` would only misplace some.
const OPEN_FLAGS: u32 = (libc::O_ACCMODE | libc::O_TRUNC | libc::O_SYNC | libc::O_DSYNC).cast_unsigned();
const OPEN_TO_CHANGE: u32 = (libc::O_ACCMODE | libc::O_TRUNC).cast_unsigned();
const PERMISSION_BITS: u32 = 0o7777;
const SET_ID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;
/// A guest looks a file up just before it links it, so this need only cover what its other tasks do in between.
const MAX_RECENT_NAMES: usize = 1024;

struct RecentName {
    node: Node,
    parent: Node,
    name: CString,
}

pub struct Folder {
    files: PassthroughFs,
    is_writable: bool,
    hidden: Hidden,
    /// Whether each file system that has been met shows the host kernel's own state.
    is_kernel_state: HashMap<u64, bool>,
    /// The latest lookups, oldest first.
    recent_names: VecDeque<RecentName>,
    root_device: u64,
    host_user: Owner,
    shown_owner: Option<Owner>,
}

fn require(condition: bool, error: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(error.into()) }
}

/// A directory may pass its group on, but nothing that the guest leaves behind may change the ids of whoever runs it.
fn forbidden_bits(mode: u32) -> u32 {
    if file_type(mode) == libc::S_IFDIR { libc::S_ISUID } else { SET_ID_BITS }
}

impl Folder {
    /// Opens the folder. This sets the process's umask to 0, since the guest has applied its own.
    pub fn open(export: &Export) -> Result<Self> {
        // The passthrough takes its root as text, and a path need not be that.
        let root =
            rustix::fs::open(&export.directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let root_dir = format!("/proc/self/fd/{}/.", root.as_raw_fd());
        let files = PassthroughFs::new(Config { root_dir, ..Config::default() })?;
        files.import()?;
        Ok(Self {
            root_device: files.getattr(CALLER, ROOT, None)?.0.st_dev,
            files,
            is_writable: export.writes == Writes::ToHost,
            hidden: Hidden::new(&export.private_files),
            is_kernel_state: HashMap::new(),
            recent_names: VecDeque::new(),
            host_user: Owner { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() },
            shown_owner: export.owner,
        })
    }

    fn host_stat(&self, node: Node) -> Result<stat64> {
        Ok(self.files.getattr(CALLER, node, None)?.0)
    }

    /// Gives a descriptor for a file, which the passthrough keeps to itself. The file's path could lead elsewhere by
    /// now, so what it leads to is checked.
    fn descriptor(&self, node: Node) -> Result<OwnedFd> {
        self.descriptor_at(CWD, self.files.readlinkat_proc_file(node)?, node)
    }

    /// Does the same for a file that may have lost the name by which the passthrough found it, but has another.
    fn descriptor_by_any_name(&self, node: Node) -> Result<OwnedFd> {
        self.descriptor(node).or_else(|error| {
            let mut names = self.recent_names.iter().rev().filter(|named| named.node == node);
            let open =
                |named: &RecentName| self.descriptor_at(self.descriptor(named.parent).ok()?, &named.name, node).ok();
            names.find_map(open).ok_or(error)
        })
    }

    fn descriptor_at(&self, directory: impl AsFd, path: impl Arg, node: Node) -> Result<OwnedFd> {
        let file =
            rustix::fs::openat(directory, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let (found, wanted) = (rustix::fs::fstat(&file)?, self.host_stat(node)?);
        require((found.st_dev, found.st_ino) == (wanted.st_dev, wanted.st_ino), Errno::STALE)?;
        Ok(file)
    }

    fn open_directory(&self, node: Node) -> Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(self.descriptor(node)?, c".", flags, Mode::empty())?)
    }

    /// Whether the file's contents are never exported. Such a directory shows as an empty one, to mount something on.
    fn is_sealed(&mut self, node: Node, stat: &stat64) -> Result<bool> {
        if !self.is_kernel_state.contains_key(&stat.st_dev) {
            let magic = rustix::fs::fstatfs(self.descriptor(node)?)?.f_type;
            self.is_kernel_state.insert(stat.st_dev, is_kernel_file_system(magic));
        }
        Ok(self.is_kernel_state[&stat.st_dev] || self.hidden.is_system_file(stat))
    }

    /// Fails with `error` unless the guest may use this name in `parent`.
    fn check_place(&mut self, parent: Node, name: &CStr, error: Errno) -> Result<()> {
        check_name(name)?;
        let directory = self.host_stat(parent)?;
        require(!self.is_sealed(parent, &directory)? && !self.hidden.is_private(&directory, name), error)
    }

    fn check_new_name(&mut self, parent: Node, name: &CStr) -> Result<()> {
        require(self.is_writable, Errno::ROFS)?;
        self.check_place(parent, name, Errno::PERM)
    }

    /// Fails unless the guest may take this name from the file that has it, if any has.
    fn check_old_name(&mut self, parent: Node, name: &CStr) -> Result<()> {
        self.check_new_name(parent, name)?;
        let Ok(entry) = self.files.lookup(CALLER, parent, name) else { return Ok(()) };
        self.files.forget(CALLER, entry.inode, 1);
        let stat = &entry.attr;
        require(!is_socket_or_device(stat.st_mode) && !self.hidden.is_system_file(stat), Errno::PERM)?;
        require(!self.hidden.is_pinned(stat), Errno::BUSY)
    }

    /// The guest sees one file system, in which no two files may have the same number.
    fn inode_number(&self, device: u64, number: u64) -> u64 {
        number ^ (device ^ self.root_device).rotate_left(40)
    }

    fn as_shown(&self, mut stat: stat64) -> stat64 {
        stat.st_ino = self.inode_number(stat.st_dev, stat.st_ino);
        if let Some(owner) = self.shown_owner {
            if stat.st_uid == self.host_user.uid {
                stat.st_uid = owner.uid;
            }
            if stat.st_gid == self.host_user.gid {
                stat.st_gid = owner.gid;
            }
        }
        stat
    }

    /// Hands a file to the guest, unless it is one that the guest must not see.
    fn reveal(&mut self, entry: Entry) -> Result<Found> {
        let Entry { inode: node, attr: stat, .. } = entry;
        if is_socket_or_device(stat.st_mode)
            || !(is_directory(&stat) || self.is_sealed(node, &stat).is_ok_and(|is| !is))
        {
            self.forget(node, 1);
            return Err(Errno::NOENT.into());
        }
        Ok(Found { node, stat: self.as_shown(stat) })
    }
}

impl Tree for Folder {
    fn lookup(&mut self, parent: Node, name: &CStr) -> Result<Found> {
        self.check_place(parent, name, Errno::NOENT)?;
        let found = self.reveal(self.files.lookup(CALLER, parent, name)?)?;
        if self.is_writable && !is_directory(&found.stat) {
            self.recent_names.drain(..self.recent_names.len().saturating_sub(MAX_RECENT_NAMES));
            self.recent_names.push_back(RecentName { node: found.node, parent, name: name.into() });
        }
        Ok(found)
    }

    fn forget(&mut self, node: Node, references: u64) {
        self.files.forget(CALLER, node, references);
    }

    fn stat(&mut self, node: Node) -> Result<stat64> {
        Ok(self.as_shown(self.host_stat(node)?))
    }

    fn statfs(&mut self, node: Node) -> Result<statvfs64> {
        self.files.statfs(CALLER, node)
    }

    fn read_link(&mut self, node: Node) -> Result<Vec<u8>> {
        self.files.readlink(CALLER, node)
    }

    /// The passthrough's own listing looks up every name, and ends at the first that it cannot.
    fn list(&mut self, node: Node) -> Result<Vec<DirectoryEntry>> {
        let stat = self.host_stat(node)?;
        let mut entries = Vec::new();
        if self.is_sealed(node, &stat)? {
            return Ok(entries);
        }
        for entry in Dir::new(self.open_directory(node)?)? {
            let entry = entry?;
            let name = entry.file_name();
            let mode = if entry.file_type() == FileType::Unknown { 0 } else { entry.file_type().as_raw_mode() };
            if !is_socket_or_device(mode) && !self.hidden.is_private(&stat, name) {
                let inode_number = self.inode_number(stat.st_dev, entry.ino());
                entries.push(DirectoryEntry { name: name.into(), inode_number, file_type: entry_type(mode) });
            }
        }
        Ok(entries)
    }

    fn open(&mut self, node: Node, flags: u32) -> Result<Handle> {
        require(self.is_writable || flags & OPEN_TO_CHANGE == 0, Errno::ROFS)?;
        require(file_type(self.host_stat(node)?.st_mode) == libc::S_IFREG, Errno::INVAL)?;
        let (handle, ..) = self.files.open(CALLER, node, flags & OPEN_FLAGS, 0)?;
        Ok(handle.ok_or(Errno::IO)?)
    }

    fn read(&mut self, node: Node, handle: Handle, offset: u64, into: &mut [u8]) -> Result<usize> {
        let size = into.len() as u32;
        self.files.read(CALLER, node, handle, &mut ReadInto(into), size, offset, None, 0)
    }

    fn write(&mut self, node: Node, handle: Handle, offset: u64, data: &[u8]) -> Result<usize> {
        self.files.write(CALLER, node, handle, &mut WriteFrom(data), data.len() as u32, offset, None, false, 0, 0)
    }

    fn allocate(&mut self, node: Node, handle: Handle, mode: u32, offset: u64, length: u64) -> Result<()> {
        self.files.fallocate(CALLER, node, handle, mode, offset, length)
    }

    fn sync(&mut self, node: Node, handle: Option<Handle>) -> Result<()> {
        match handle {
            _ if !self.is_writable => Ok(()),
            Some(handle) => self.files.fsync(CALLER, node, false, handle),
            None => Ok(rustix::fs::fsync(self.open_directory(node)?)?),
        }
    }

    fn close(&mut self, node: Node, handle: Handle) {
        // This fails only if the guest has made the handle up.
        _ = self.files.release(CALLER, node, 0, handle, false, false, None);
    }

    fn create(&mut self, parent: Node, name: &CStr, file: NewFile<'_>, flags: u32) -> Result<(Found, Handle)> {
        self.check_new_name(parent, name)?;
        let flags = flags & OPEN_FLAGS | libc::O_EXCL.cast_unsigned();
        let arguments = CreateIn { flags, mode: file.mode & PERMISSION_BITS & !SET_ID_BITS, umask: 0, fuse_flags: 0 };
        let (entry, handle, ..) = self.files.create(CALLER, parent, name, arguments)?;
        Ok((self.reveal(entry)?, handle.ok_or(Errno::IO)?))
    }

    fn make(&mut self, parent: Node, name: &CStr, file: NewFile<'_>) -> Result<Found> {
        self.check_new_name(parent, name)?;
        let permissions = file.mode & PERMISSION_BITS & !SET_ID_BITS;
        let entry = match file_type(file.mode) {
            libc::S_IFDIR => self.files.mkdir(CALLER, parent, name, permissions, 0),
            libc::S_IFLNK => self.files.symlink(CALLER, file.target, parent, name),
            kind @ (libc::S_IFREG | libc::S_IFIFO) => self.files.mknod(CALLER, parent, name, kind | permissions, 0, 0),
            _ => Err(Errno::PERM.into()),
        };
        self.reveal(entry?)
    }

    /// The passthrough's own way to link needs a capability before Linux 6.10.
    fn link(&mut self, node: Node, parent: Node, name: &CStr) -> Result<Found> {
        self.check_new_name(parent, name)?;
        require(self.host_stat(node)?.st_mode & SET_ID_BITS == 0, Errno::PERM)?;
        let file = self.descriptor_by_any_name(node)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        rustix::fs::linkat(CWD, path, self.descriptor(parent)?, name, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(parent, name)
    }

    fn remove(&mut self, parent: Node, name: &CStr, is_directory: bool) -> Result<()> {
        self.check_old_name(parent, name)?;
        if is_directory { self.files.rmdir(CALLER, parent, name) } else { self.files.unlink(CALLER, parent, name) }
    }

    fn rename(&mut self, from: (Node, &CStr), to: (Node, &CStr), flags: u32) -> Result<()> {
        self.check_old_name(from.0, from.1)?;
        self.check_old_name(to.0, to.1)?;
        // The remaining flag leaves a whiteout, which is a device node.
        require(flags & !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).bits() == 0, Errno::INVAL)?;
        self.files.rename(CALLER, from.0, from.1, to.0, to.1, flags)
    }

    /// A change of owner succeeds and does nothing, so that `tar` and `cp -a` work for the guest's root.
    fn change(&mut self, node: Node, handle: Option<Handle>, changes: Changes) -> Result<stat64> {
        let mut stat = self.host_stat(node)?;
        require(self.is_writable, Errno::ROFS)?;
        require(!self.is_sealed(node, &stat)?, Errno::PERM)?;
        let mut valid = SetattrValid::empty();
        if let Some(permissions) = changes.permissions {
            require(file_type(stat.st_mode) != libc::S_IFLNK, Errno::OPNOTSUPP)?;
            require(permissions & forbidden_bits(stat.st_mode) == 0, Errno::PERM)?;
            stat.st_mode = permissions & PERMISSION_BITS;
            valid |= SetattrValid::MODE;
        }
        if let Some(size) = changes.size {
            stat.st_size = size.try_into().map_err(|_| Errno::FBIG)?;
            valid |= SetattrValid::SIZE;
        }
        if let Some(time) = changes.accessed {
            (stat.st_atime, stat.st_atime_nsec) = as_timespec(time);
            valid |= SetattrValid::ATIME;
        }
        if let Some(time) = changes.modified {
            (stat.st_mtime, stat.st_mtime_nsec) = as_timespec(time);
            valid |= SetattrValid::MTIME;
        }
        Ok(self.as_shown(self.files.setattr(CALLER, node, stat, handle, valid)?.0))
    }
}

/// Returns the seconds and nanoseconds that stand for `time` in a call of `utimensat`.
fn as_timespec(time: Time) -> (i64, i64) {
    match time {
        Time::Now => (0, libc::UTIME_NOW),
        Time::At { seconds, nanoseconds } => (seconds, nanoseconds),
    }
}
