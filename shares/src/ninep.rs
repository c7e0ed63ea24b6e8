//! Serves a tree to a guest's 9p driver. `rs9p` reads and writes the messages.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::Result;
use std::sync::Arc;

use libc::stat64;
use rs9p::serialize::{read_msg, write_msg};
use rs9p::{
    Data, DirEntry, DirEntryData, FCall, GetAttrMask, Getlock, LockStatus, LockType, Msg, QId, QIdType, SetAttr,
    SetAttrMask, Stat, StatFs,
};
use rustix::io::Errno;

use crate::Owner;
use crate::tree::{Changes, DirectoryEntry, Found, Handle, NewFile, Node, ROOT, Time, Tree, file_type, is_directory};

/// Linux's virtio transport can carry no more than this.
const MAX_MESSAGE_SIZE: u32 = 512 << 10;
/// A message's header, which is its size, its type and its tag.
const HEADER_BYTES: usize = 7;
const SIZE_BYTES: usize = 4;
/// The type that `statfs` gives for 9p.
const V9FS_MAGIC: u32 = 0x0102_1997;

/// What one of the guest's fids stands for.
struct Fid {
    /// Fids that were cloned from each other share one reference to the node.
    node: Arc<Node>,
    /// The user for whom the guest has attached.
    uid: u32,
    handle: Option<Handle>,
    /// The listing of a directory, as it was when the guest last read from its start.
    listing: Vec<DirectoryEntry>,
}

pub struct NineP {
    tree: Box<dyn Tree>,
    fids: HashMap<u32, Fid>,
    reply: Vec<u8>,
}

/// The version never changes. It is not 0, which would make Linux refuse to map the file for writing.
fn qid(stat: &stat64) -> QId {
    let typ = match file_type(stat.st_mode) {
        libc::S_IFDIR => QIdType::DIR,
        libc::S_IFLNK => QIdType::SYMLINK,
        _ => QIdType::FILE,
    };
    QId { typ, version: 1, path: stat.st_ino }
}

fn c_string(text: String) -> Result<CString> {
    Ok(CString::new(text).map_err(|_| Errno::INVAL)?)
}

fn attributes(stat: &stat64) -> Stat {
    let time =
        |seconds: i64, nanoseconds: i64| rs9p::Time { sec: seconds.cast_unsigned(), nsec: nanoseconds.cast_unsigned() };
    Stat {
        mode: stat.st_mode,
        uid: stat.st_uid,
        gid: stat.st_gid,
        nlink: stat.st_nlink,
        rdev: stat.st_rdev,
        size: stat.st_size.cast_unsigned(),
        blksize: stat.st_blksize.cast_unsigned(),
        blocks: stat.st_blocks.cast_unsigned(),
        atime: time(stat.st_atime, stat.st_atime_nsec),
        mtime: time(stat.st_mtime, stat.st_mtime_nsec),
        ctime: time(stat.st_ctime, stat.st_ctime_nsec),
    }
}

fn changes(valid: SetAttrMask, stat: &SetAttr) -> Changes {
    let time = |changes, is_given, time: rs9p::Time| {
        let given = Time::At { seconds: time.sec.cast_signed(), nanoseconds: time.nsec.cast_signed() };
        valid.contains(changes).then_some(if valid.contains(is_given) { given } else { Time::Now })
    };
    Changes {
        permissions: valid.contains(SetAttrMask::MODE).then_some(stat.mode),
        uid: valid.contains(SetAttrMask::UID).then_some(stat.uid),
        gid: valid.contains(SetAttrMask::GID).then_some(stat.gid),
        size: valid.contains(SetAttrMask::SIZE).then_some(stat.size),
        accessed: time(SetAttrMask::ATIME, SetAttrMask::ATIME_SET, stat.atime),
        modified: time(SetAttrMask::MTIME, SetAttrMask::MTIME_SET, stat.mtime),
    }
}

impl NineP {
    pub fn new(tree: Box<dyn Tree>) -> Self {
        Self { tree, fids: HashMap::new(), reply: Vec::new() }
    }

    /// Returns the reply, which is empty if the request does not even have a header.
    pub fn answer(&mut self, request: &[u8]) -> Result<&[u8]> {
        let Some(&[.., tag_low, tag_high]) = request.first_chunk::<HEADER_BYTES>() else { return Ok(&[]) };
        let result = match read_msg(&mut &request[SIZE_BYTES..]) {
            Ok(message) => self.carry_out(message.body),
            // The likeliest reason is a name that is not UTF-8.
            Err(_) => Err(Errno::ILSEQ.into()),
        };
        let body = result.unwrap_or_else(|error| FCall::RlError {
            ecode: error.raw_os_error().unwrap_or(libc::EIO).cast_unsigned(),
        });
        self.reply.clear();
        self.reply.resize(SIZE_BYTES, 0);
        write_msg(&mut self.reply, &Msg { tag: u16::from_le_bytes([tag_low, tag_high]), body })?;
        let size = self.reply.len() as u32;
        self.reply[..SIZE_BYTES].copy_from_slice(&size.to_le_bytes());
        Ok(&self.reply)
    }

    fn fid(&mut self, fid: u32) -> Result<&mut Fid> {
        Ok(self.fids.get_mut(&fid).ok_or(Errno::BADF)?)
    }

    fn node(&mut self, fid: u32) -> Result<Node> {
        Ok(*self.fid(fid)?.node)
    }

    fn open_file(&mut self, fid: u32) -> Result<(Node, Handle)> {
        let fid = self.fid(fid)?;
        Ok((*fid.node, fid.handle.ok_or(Errno::BADF)?))
    }

    fn set_fid(&mut self, number: u32, node: Arc<Node>, uid: u32, handle: Option<Handle>) {
        self.clunk(number);
        self.fids.insert(number, Fid { node, uid, handle, listing: Vec::new() });
    }

    fn release(&mut self, node: Arc<Node>) {
        if let Some(node) = Arc::into_inner(node) {
            self.tree.forget(node, 1);
        }
    }

    fn clunk(&mut self, number: u32) {
        let Some(fid) = self.fids.remove(&number) else { return };
        if let Some(handle) = fid.handle {
            self.tree.close(*fid.node, handle);
        }
        self.release(fid.node);
    }

    /// A walk that fails at its first name is an error. One that fails later says how far it got, and sets no fid.
    fn walk(&mut self, from: u32, to: u32, names: Vec<String>) -> Result<FCall> {
        let Fid { node, uid, .. } = self.fid(from)?;
        let (mut node, uid) = (node.clone(), *uid);
        let mut wqids = Vec::new();
        for name in names {
            let found = c_string(name).and_then(|name| self.tree.lookup(*node, &name));
            self.release(node);
            match found {
                Ok(found) => {
                    wqids.push(qid(&found.stat));
                    node = Arc::new(found.node);
                }
                Err(error) if wqids.is_empty() => return Err(error),
                Err(_) => return Ok(FCall::RWalk { wqids }),
            }
        }
        self.set_fid(to, node, uid, None);
        Ok(FCall::RWalk { wqids })
    }

    fn new_file(&mut self, fid: u32, mode: u32, gid: u32) -> Result<NewFile<'static>> {
        Ok(NewFile::new(mode, Owner { uid: self.fid(fid)?.uid, gid }))
    }

    fn make(&mut self, fid: u32, name: String, file: NewFile<'_>) -> Result<QId> {
        let parent = self.node(fid)?;
        let Found { node, stat } = self.tree.make(parent, &c_string(name)?, file)?;
        self.tree.forget(node, 1);
        Ok(qid(&stat))
    }

    /// Names that are not UTF-8 are left out, since the protocol cannot carry them.
    fn read_directory(&mut self, fid: u32, offset: u64, count: u32) -> Result<FCall> {
        if offset == 0 || self.fid(fid)?.listing.is_empty() {
            let node = self.node(fid)?;
            self.fid(fid)?.listing = self.tree.list(node)?;
        }
        let mut data = DirEntryData::new();
        let mut room = count.min(MAX_MESSAGE_SIZE);
        for (offset, entry) in (1..).zip(&self.fid(fid)?.listing).skip(offset as usize) {
            let Ok(name) = entry.name.to_str() else { continue };
            let qid = QId { path: entry.inode_number, ..QId::default() };
            let entry = DirEntry { qid, offset, typ: entry.file_type, name: name.into() };
            let Some(rest) = room.checked_sub(entry.size()) else { break };
            room = rest;
            data.push(entry);
        }
        Ok(FCall::RReadDir { data })
    }

    fn carry_out(&mut self, request: FCall) -> Result<FCall> {
        Ok(match request {
            FCall::TVersion { msize, version } => {
                let version = if version == rs9p::P92000L { version } else { rs9p::VERSION_UNKNOWN.into() };
                FCall::RVersion { msize: msize.min(MAX_MESSAGE_SIZE), version }
            }
            FCall::TAttach { fid, n_uname, .. } => {
                let uid = if n_uname == rs9p::NONUNAME { 0 } else { n_uname };
                self.set_fid(fid, Arc::new(ROOT), uid, None);
                FCall::RAttach { qid: qid(&self.tree.stat(ROOT)?) }
            }
            FCall::TWalk { fid, newfid, wnames } => self.walk(fid, newfid, wnames)?,
            FCall::TClunk { fid } => {
                self.clunk(fid);
                FCall::RClunk
            }
            // Each request has been answered before the next is read, so there is none to cancel.
            FCall::TFlush { .. } => FCall::RFlush,
            FCall::TStatFs { fid } => {
                let node = self.node(fid)?;
                let space = self.tree.statfs(node)?;
                FCall::RStatFs {
                    statfs: StatFs {
                        typ: V9FS_MAGIC,
                        bsize: space.f_frsize as u32,
                        blocks: space.f_blocks,
                        bfree: space.f_bfree,
                        bavail: space.f_bavail,
                        files: space.f_files,
                        ffree: space.f_ffree,
                        fsid: space.f_fsid,
                        namelen: space.f_namemax as u32,
                    },
                }
            }
            FCall::TGetAttr { fid, .. } => {
                let node = self.node(fid)?;
                let stat = self.tree.stat(node)?;
                FCall::RGetAttr { valid: GetAttrMask::BASIC, qid: qid(&stat), stat: attributes(&stat) }
            }
            FCall::TSetAttr { fid, valid, stat } => {
                let (node, handle) = (self.node(fid)?, self.fid(fid)?.handle);
                // The fid may be open only for reading, and then the file has to be opened anew to be truncated.
                let changes = changes(valid, &stat);
                self.tree.change(node, handle, changes).or_else(|_| self.tree.change(node, None, changes))?;
                FCall::RSetAttr
            }
            FCall::TReadLink { fid } => {
                let node = self.node(fid)?;
                FCall::RReadLink { target: String::from_utf8(self.tree.read_link(node)?).map_err(|_| Errno::ILSEQ)? }
            }
            FCall::TReadDir { fid, offset, count } => self.read_directory(fid, offset, count)?,
            // The protocol's flags are those of Linux on most architectures.
            FCall::TlOpen { fid, flags } => {
                let Fid { node, uid, .. } = self.fid(fid)?;
                let (node, uid) = (node.clone(), *uid);
                let stat = self.tree.stat(*node)?;
                let handle = if is_directory(&stat) { None } else { Some(self.tree.open(*node, flags)?) };
                self.set_fid(fid, node, uid, handle);
                FCall::RlOpen { qid: qid(&stat), iounit: 0 }
            }
            FCall::TlCreate { fid, name, flags, mode, gid } => {
                let (parent, file) = (self.node(fid)?, self.new_file(fid, mode, gid)?);
                let (found, handle) = self.tree.create(parent, &c_string(name)?, file, flags)?;
                self.set_fid(fid, Arc::new(found.node), file.owner.uid, Some(handle));
                FCall::RlCreate { qid: qid(&found.stat), iounit: 0 }
            }
            FCall::TRead { fid, offset, count } => {
                let (node, handle) = self.open_file(fid)?;
                let mut data = vec![0; count.min(MAX_MESSAGE_SIZE) as usize];
                let count = self.tree.read(node, handle, offset, &mut data)?;
                data.truncate(count);
                FCall::RRead { data: Data(data) }
            }
            FCall::TWrite { fid, offset, data } => {
                let (node, handle) = self.open_file(fid)?;
                FCall::RWrite { count: self.tree.write(node, handle, offset, &data.0)? as u32 }
            }
            FCall::TFSync { fid } => {
                let (node, handle) = (self.node(fid)?, self.fid(fid)?.handle);
                self.tree.sync(node, handle)?;
                FCall::RFSync
            }
            FCall::TMkDir { dfid, name, mode, gid } => {
                let file = self.new_file(dfid, mode & !libc::S_IFMT | libc::S_IFDIR, gid)?;
                FCall::RMkDir { qid: self.make(dfid, name, file)? }
            }
            FCall::TSymlink { fid, name, symtgt, gid } => {
                let file = NewFile { target: &c_string(symtgt)?, ..self.new_file(fid, libc::S_IFLNK | 0o777, gid)? };
                FCall::RSymlink { qid: self.make(fid, name, file)? }
            }
            FCall::TMkNod { dfid, name, mode, major, minor, gid } => {
                let file = NewFile { device: rustix::fs::makedev(major, minor), ..self.new_file(dfid, mode, gid)? };
                FCall::RMkNod { qid: self.make(dfid, name, file)? }
            }
            FCall::TLink { dfid, fid, name } => {
                let (node, parent) = (self.node(fid)?, self.node(dfid)?);
                let found = self.tree.link(node, parent, &c_string(name)?)?;
                self.tree.forget(found.node, 1);
                FCall::RLink
            }
            FCall::TRenameAt { olddirfid, oldname, newdirfid, newname } => {
                let (from, to) = (self.node(olddirfid)?, self.node(newdirfid)?);
                self.tree.rename((from, &c_string(oldname)?), (to, &c_string(newname)?), 0)?;
                FCall::RRenameAt
            }
            FCall::TUnlinkAt { dirfd, name, flags } => {
                let parent = self.node(dirfd)?;
                self.tree.remove(parent, &c_string(name)?, flags & libc::AT_REMOVEDIR.cast_unsigned() != 0)?;
                FCall::RUnlinkAt
            }
            // The guest's kernel keeps its own processes apart. Locks are not shared with the host.
            FCall::TLock { .. } => FCall::RLock { status: LockStatus::SUCCESS },
            FCall::TGetLock { flock, .. } => FCall::RGetLock { flock: Getlock { typ: LockType::UNLOCK, ..flock } },
            // A removal ends its fid even if it fails.
            FCall::TRemove { fid } => {
                self.clunk(fid);
                return Err(Errno::OPNOTSUPP.into());
            }
            _ => return Err(Errno::OPNOTSUPP.into()),
        })
    }
}
