//! Serves a tree to a guest's virtio-fs driver. `fuse-backend-rs` speaks the protocol.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Result, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::CreateIn;
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader, ZeroCopyWriter,
};
use fuse_backend_rs::api::server::{MAX_BUFFER_SIZE, Server};
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use libc::{stat64, statvfs64};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::tree::{Changes, DirectoryEntry, Found, Handle, NewFile, Node, Time, Tree, is_directory};
use crate::{MAX_MESSAGE_BYTES, Owner};

/// How long the guest may rely on what it knows of a directory, or of any file in a tree that is cached.
const CACHE_TIME: Duration = Duration::from_secs(1);

pub struct Fuse {
    server: Server<Adapter>,
    /// The server can only write its replies to a descriptor, as it would to `/dev/fuse`. They are read back from here.
    replies: File,
    buffer: Vec<u8>,
}

impl Fuse {
    pub fn new(tree: Box<dyn Tree>, is_cached: bool) -> Result<Self> {
        let adapter = Adapter { tree: Mutex::new(tree), listings: Mutex::default(), is_cached };
        let replies = memfd_create("replies", MemfdFlags::CLOEXEC)?.into();
        Ok(Self { server: Server::new(adapter), replies, buffer: vec![0; MAX_MESSAGE_BYTES] })
    }

    /// Returns the reply, which is empty for a request that takes none or that makes no sense.
    pub fn answer(&mut self, request: &mut [u8]) -> Result<&[u8]> {
        self.replies.rewind()?;
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request)).map_err(invalid)?;
        let writer = FuseDevWriter::new(self.replies.as_raw_fd(), &mut self.buffer).map_err(invalid)?;
        // An error is the guest's, and the guest has had whatever reply is due.
        _ = self.server.handle_message(reader, writer.into(), None, None);
        let length = self.replies.stream_position()? as usize;
        self.replies.read_exact_at(&mut self.buffer[..length], 0)?;
        Ok(&self.buffer[..length])
    }
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::other(error.to_string())
}

/// The listing of each open directory, as it was when the guest last read from its start.
#[derive(Default)]
struct Listings {
    by_handle: HashMap<Handle, Vec<DirectoryEntry>>,
    last_handle: Handle,
}

/// There is only one thread. The locks are there because the server's methods take `&self`.
struct Adapter {
    tree: Mutex<Box<dyn Tree>>,
    listings: Mutex<Listings>,
    is_cached: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

fn new_file(caller: &Context, mode: u32) -> NewFile<'static> {
    NewFile::new(mode, Owner { uid: caller.uid, gid: caller.gid })
}

impl Adapter {
    fn cache_time(&self, stat: &stat64) -> Duration {
        if self.is_cached || is_directory(stat) { CACHE_TIME } else { Duration::ZERO }
    }

    fn entry(&self, found: Found) -> Entry {
        let time = self.cache_time(&found.stat);
        Entry { inode: found.node, attr: found.stat, attr_timeout: time, entry_timeout: time, ..Entry::default() }
    }

    fn make(&self, parent: Node, name: &CStr, file: NewFile<'_>) -> Result<Entry> {
        Ok(self.entry(lock(&self.tree).make(parent, name, file)?))
    }

    /// Unless the tree is cached, opening a file drops what the guest has of its contents.
    fn open_options(&self) -> OpenOptions {
        if self.is_cached { OpenOptions::KEEP_CACHE } else { OpenOptions::empty() }
    }
}

/// The guest's kernel does without the operations that are left out, or does them itself, as it does locks.
impl FileSystem for Adapter {
    type Inode = Node;
    type Handle = Handle;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        // There is no write-back cache, so the host has each write as soon as it returns.
        let mut options = FsOptions::ASYNC_READ | FsOptions::BIG_WRITES | FsOptions::MAX_PAGES;
        options.set(FsOptions::AUTO_INVAL_DATA | FsOptions::CACHE_SYMLINKS, self.is_cached);
        Ok(options)
    }

    fn lookup(&self, _: &Context, parent: Node, name: &CStr) -> Result<Entry> {
        match lock(&self.tree).lookup(parent, name) {
            // Node 0 lets the guest remember that there is no such file.
            Err(error) if self.is_cached && error.raw_os_error() == Some(libc::ENOENT) => {
                Ok(Entry { entry_timeout: CACHE_TIME, ..Entry::default() })
            }
            found => Ok(self.entry(found?)),
        }
    }

    fn forget(&self, _: &Context, node: Node, references: u64) {
        lock(&self.tree).forget(node, references);
    }

    fn getattr(&self, _: &Context, node: Node, _: Option<Handle>) -> Result<(stat64, Duration)> {
        let stat = lock(&self.tree).stat(node)?;
        Ok((stat, self.cache_time(&stat)))
    }

    fn setattr(
        &self,
        _: &Context,
        node: Node,
        stat: stat64,
        handle: Option<Handle>,
        valid: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        let time = |given, now, seconds, nanoseconds| {
            let time = if valid.contains(now) { Time::Now } else { Time::At { seconds, nanoseconds } };
            valid.contains(given).then_some(time)
        };
        let changes = Changes {
            permissions: valid.contains(SetattrValid::MODE).then_some(stat.st_mode),
            uid: valid.contains(SetattrValid::UID).then_some(stat.st_uid),
            gid: valid.contains(SetattrValid::GID).then_some(stat.st_gid),
            size: valid.contains(SetattrValid::SIZE).then_some(stat.st_size.cast_unsigned()),
            accessed: time(SetattrValid::ATIME, SetattrValid::ATIME_NOW, stat.st_atime, stat.st_atime_nsec),
            modified: time(SetattrValid::MTIME, SetattrValid::MTIME_NOW, stat.st_mtime, stat.st_mtime_nsec),
        };
        let stat = lock(&self.tree).change(node, handle, changes)?;
        Ok((stat, self.cache_time(&stat)))
    }

    fn readlink(&self, _: &Context, node: Node) -> Result<Vec<u8>> {
        lock(&self.tree).read_link(node)
    }

    fn symlink(&self, caller: &Context, target: &CStr, parent: Node, name: &CStr) -> Result<Entry> {
        self.make(parent, name, NewFile { target, ..new_file(caller, libc::S_IFLNK | 0o777) })
    }

    fn mknod(&self, caller: &Context, parent: Node, name: &CStr, mode: u32, device: u32, _: u32) -> Result<Entry> {
        self.make(parent, name, NewFile { device: device.into(), ..new_file(caller, mode) })
    }

    fn mkdir(&self, caller: &Context, parent: Node, name: &CStr, mode: u32, _: u32) -> Result<Entry> {
        self.make(parent, name, new_file(caller, mode & !libc::S_IFMT | libc::S_IFDIR))
    }

    fn unlink(&self, _: &Context, parent: Node, name: &CStr) -> Result<()> {
        lock(&self.tree).remove(parent, name, false)
    }

    fn rmdir(&self, _: &Context, parent: Node, name: &CStr) -> Result<()> {
        lock(&self.tree).remove(parent, name, true)
    }

    fn rename(&self, _: &Context, from: Node, name: &CStr, to: Node, new_name: &CStr, flags: u32) -> Result<()> {
        lock(&self.tree).rename((from, name), (to, new_name), flags)
    }

    fn link(&self, _: &Context, node: Node, parent: Node, name: &CStr) -> Result<Entry> {
        Ok(self.entry(lock(&self.tree).link(node, parent, name)?))
    }

    fn open(&self, _: &Context, node: Node, flags: u32, _: u32) -> Result<(Option<Handle>, OpenOptions, Option<u32>)> {
        Ok((Some(lock(&self.tree).open(node, flags)?), self.open_options(), None))
    }

    fn create(
        &self,
        caller: &Context,
        parent: Node,
        name: &CStr,
        arguments: CreateIn,
    ) -> Result<(Entry, Option<Handle>, OpenOptions, Option<u32>)> {
        let (found, handle) =
            lock(&self.tree).create(parent, name, new_file(caller, arguments.mode), arguments.flags)?;
        Ok((self.entry(found), Some(handle), self.open_options(), None))
    }

    fn read(
        &self,
        _: &Context,
        node: Node,
        handle: Handle,
        to_guest: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> Result<usize> {
        let mut data = vec![0; size.min(MAX_BUFFER_SIZE) as usize];
        let count = lock(&self.tree).read(node, handle, offset, &mut data)?;
        to_guest.write_all(&data[..count])?;
        Ok(count)
    }

    fn write(
        &self,
        _: &Context,
        node: Node,
        handle: Handle,
        from_guest: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: bool,
        _: u32,
        _: u32,
    ) -> Result<usize> {
        let mut data = vec![0; size.min(MAX_BUFFER_SIZE) as usize];
        from_guest.read_exact(&mut data)?;
        lock(&self.tree).write(node, handle, offset, &data)
    }

    fn fsync(&self, _: &Context, node: Node, _: bool, handle: Handle) -> Result<()> {
        lock(&self.tree).sync(node, Some(handle))
    }

    fn fallocate(&self, _: &Context, node: Node, handle: Handle, mode: u32, offset: u64, length: u64) -> Result<()> {
        lock(&self.tree).allocate(node, handle, mode, offset, length)
    }

    fn release(&self, _: &Context, node: Node, _: u32, handle: Handle, _: bool, _: bool, _: Option<u64>) -> Result<()> {
        lock(&self.tree).close(node, handle);
        Ok(())
    }

    fn statfs(&self, _: &Context, node: Node) -> Result<statvfs64> {
        lock(&self.tree).statfs(node)
    }

    fn opendir(&self, _: &Context, _: Node, _: u32) -> Result<(Option<Handle>, OpenOptions)> {
        let mut listings = lock(&self.listings);
        listings.last_handle += 1;
        Ok((Some(listings.last_handle), OpenOptions::empty()))
    }

    fn readdir(
        &self,
        _: &Context,
        node: Node,
        handle: Handle,
        _: u32,
        offset: u64,
        add_entry: &mut dyn FnMut(DirEntry<'_>) -> Result<usize>,
    ) -> Result<()> {
        let listings = &mut lock(&self.listings).by_handle;
        if offset == 0 || !listings.contains_key(&handle) {
            listings.insert(handle, lock(&self.tree).list(node)?);
        }
        for (offset, entry) in (1..).zip(&listings[&handle]).skip(offset as usize) {
            let (ino, type_, name) = (entry.inode_number, entry.file_type.into(), entry.name.to_bytes());
            if add_entry(DirEntry { ino, offset, type_, name })? == 0 {
                break;
            }
        }
        Ok(())
    }

    fn fsyncdir(&self, _: &Context, node: Node, _: bool, _: Handle) -> Result<()> {
        lock(&self.tree).sync(node, None)
    }

    fn releasedir(&self, _: &Context, _: Node, _: u32, handle: Handle) -> Result<()> {
        lock(&self.listings).by_handle.remove(&handle);
        Ok(())
    }
}
