//! The operations on files that both protocols come down to.

use std::ffi::{CStr, CString};
use std::io::Result;

use fuse_backend_rs::api::filesystem::ROOT_ID;
use libc::{stat64, statvfs64};
use rustix::io::Errno;

use crate::Owner;

/// Names a file for as long as the guest holds a reference to it.
pub type Node = u64;
/// Names an open file.
pub type Handle = u64;

/// The top of a tree, which needs no reference.
pub const ROOT: Node = ROOT_ID;

/// A file that has been found or made. The guest holds one more reference to it, until [`Tree::forget`].
#[derive(Clone, Copy)]
pub struct Found {
    pub node: Node,
    pub stat: stat64,
}

pub struct DirectoryEntry {
    pub name: CString,
    pub inode_number: u64,
    /// One of the `DT_*` values.
    pub file_type: u8,
}

/// A file to make.
#[derive(Clone, Copy)]
pub struct NewFile<'a> {
    /// Its type and permissions.
    pub mode: u32,
    pub owner: Owner,
    /// The device number, for a device node.
    pub device: u64,
    /// The target, for a symbolic link.
    pub target: &'a CStr,
}

impl NewFile<'_> {
    pub fn new(mode: u32, owner: Owner) -> Self {
        Self { mode, owner, device: 0, target: c"" }
    }
}

#[derive(Clone, Copy)]
pub enum Time {
    Now,
    At { seconds: i64, nanoseconds: i64 },
}

/// The attributes to change.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub permissions: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
}

/// A tree of files. Every argument comes from the guest, and is untrusted.
pub trait Tree: Send {
    fn lookup(&mut self, parent: Node, name: &CStr) -> Result<Found>;
    fn forget(&mut self, node: Node, references: u64);
    fn stat(&mut self, node: Node) -> Result<stat64>;
    fn statfs(&mut self, node: Node) -> Result<statvfs64>;
    fn read_link(&mut self, node: Node) -> Result<Vec<u8>>;
    /// Lists a directory, with `.` and `..`.
    fn list(&mut self, node: Node) -> Result<Vec<DirectoryEntry>>;

    /// Opens a regular file with the `flags` of `open(2)`.
    fn open(&mut self, node: Node, flags: u32) -> Result<Handle>;
    fn read(&mut self, node: Node, handle: Handle, offset: u64, into: &mut [u8]) -> Result<usize>;
    fn write(&mut self, node: Node, handle: Handle, offset: u64, data: &[u8]) -> Result<usize>;
    fn allocate(&mut self, node: Node, handle: Handle, mode: u32, offset: u64, length: u64) -> Result<()>;
    /// Syncs an open file, or with no handle a directory.
    fn sync(&mut self, node: Node, handle: Option<Handle>) -> Result<()>;
    fn close(&mut self, node: Node, handle: Handle);

    /// Makes a regular file that does not exist, and opens it whatever its permissions are.
    fn create(&mut self, parent: Node, name: &CStr, file: NewFile<'_>, flags: u32) -> Result<(Found, Handle)>;
    /// Makes a file of any type.
    fn make(&mut self, parent: Node, name: &CStr, file: NewFile<'_>) -> Result<Found>;
    fn link(&mut self, node: Node, parent: Node, name: &CStr) -> Result<Found>;
    fn remove(&mut self, parent: Node, name: &CStr, is_directory: bool) -> Result<()>;
    /// Renames with the `flags` of `renameat2(2)`.
    fn rename(&mut self, from: (Node, &CStr), to: (Node, &CStr), flags: u32) -> Result<()>;
    fn change(&mut self, node: Node, handle: Option<Handle>, changes: Changes) -> Result<stat64>;

    /// Returns the attributes of the file with this name, without keeping a reference to it.
    fn peek(&mut self, parent: Node, name: &CStr) -> Result<stat64> {
        let found = self.lookup(parent, name)?;
        self.forget(found.node, 1);
        Ok(found.stat)
    }
}

/// Returns the `S_IF*` bits of a mode.
pub fn file_type(mode: u32) -> u32 {
    mode & libc::S_IFMT
}

pub fn is_directory(stat: &stat64) -> bool {
    file_type(stat.st_mode) == libc::S_IFDIR
}

/// Returns the `DT_*` value for a mode.
pub fn entry_type(mode: u32) -> u8 {
    (file_type(mode) >> 12) as u8
}

/// Refuses a name that would lead anywhere but one step down. A guest's kernel resolves `.`, `..` and links itself.
pub fn check_name(name: &CStr) -> Result<()> {
    let name = name.to_bytes();
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') { Err(Errno::INVAL.into()) } else { Ok(()) }
}
