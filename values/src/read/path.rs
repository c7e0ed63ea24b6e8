//! Reads a file's path, by following its dentry's parents and its mount's mount points as the kernel's `d_path` does.
//!
//! A probe emits a tag for each step, and after [`NAME`] the bytes of a name. It takes no lock, so a path that is being renamed
//! on another CPU may be read as a mixture of the old one and the new.

use guestgraph_fetch::{Builder, Comparison, Operand, Operator, Register, UNREADABLE};
use guestgraph_graph::value::Value;
use linux_raw_sys::general::{ANON_INODE_FS_MAGIC, NAME_MAX, PIPEFS_MAGIC, SOCKFS_MAGIC};

use super::Words;
use super::bytes::{self, ADDRESS, LEN};
use crate::MAX_PATH_STEPS;

pub const MAX_WORDS: usize = 3 + MAX_PATH_STEPS as usize * (1 + bytes::max_words(NAME_MAX));

const NAME: u64 = 0;
/// The root has been reached.
const ROOT: u64 = 1;
/// The last dentry is its own parent. The magic number of its file system and the number of its inode follow.
const ORPHAN: u64 = 2;
const TOO_DEEP: u64 = 3;

const SCRATCH: Register = Register(2);
const DENTRY: Register = Register(3);
/// This points to a `struct vfsmount`.
const MOUNT: Register = Register(4);
const STEPS_LEFT: Register = Register(5);

/// The offsets that lead from a dentry to its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathLayout {
    // In `struct dentry`:
    pub parent: u64,
    pub name: u64,
    pub name_len: u64,
    pub inode: u64,
    pub super_block: u64,
    // In those two:
    pub inode_number: u64,
    pub magic: u64,
}

/// What it takes to cross mounts. The offsets count from a `struct vfsmount`, and may lead to the `struct mount` around it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mounts {
    pub root: u64,
    pub parent: u64,
    pub mount_point: u64,
    /// The offset of the `struct vfsmount` in a `struct mount`.
    pub position: u64,
    /// The dentry and the mount of the current task's root directory.
    pub task_root: Option<[Operand; 2]>,
}

pub fn build(
    builder: &mut Builder,
    word_size: u8,
    dentry: &Operand,
    mounts: Option<&(Operand, Mounts)>,
    layout: &PathLayout,
) {
    let [step, in_file_system, counted, root, failed, end] = [(); 6].map(|()| builder.label());
    builder.compute(ADDRESS, dentry);
    if let Some((mount, _)) = mounts {
        builder.compute(LEN, mount);
        builder.set(MOUNT, LEN);
    }
    builder.set(DENTRY, ADDRESS);
    builder.set(STEPS_LEFT, u64::from(MAX_PATH_STEPS));

    builder.place(step);
    if let Some((_, mounts)) = mounts {
        builder.load(SCRATCH, MOUNT, mounts.root, word_size);
        builder.branch(SCRATCH, Comparison::Equal, UNREADABLE, failed);
        if let Some([root_dentry, root_mount]) = &mounts.task_root {
            let elsewhere = builder.label();
            builder.compute(ADDRESS, root_dentry);
            builder.branch(ADDRESS, Comparison::NotEqual, DENTRY, elsewhere);
            builder.compute(ADDRESS, root_mount);
            builder.branch(ADDRESS, Comparison::Equal, MOUNT, root);
            builder.place(elsewhere);
        }
        builder.branch(SCRATCH, Comparison::NotEqual, DENTRY, in_file_system);
        builder.load(SCRATCH, MOUNT, mounts.parent, word_size);
        builder.apply(Operator::Add, SCRATCH, mounts.position);
        builder.branch(SCRATCH, Comparison::Equal, MOUNT, root);
        builder.load(DENTRY, MOUNT, mounts.mount_point, word_size);
        builder.set(MOUNT, SCRATCH);
        builder.jump(counted);
    }

    let has_parent = builder.label();
    builder.place(in_file_system);
    builder.load(ADDRESS, DENTRY, layout.name, word_size);
    builder.branch(ADDRESS, Comparison::Equal, UNREADABLE, failed);
    builder.load(LEN, DENTRY, layout.name_len, size_of::<u32>() as u8);
    builder.emit(NAME);
    bytes::emit_bytes(builder, NAME_MAX);
    builder.load(SCRATCH, DENTRY, layout.parent, word_size);
    builder.branch(SCRATCH, Comparison::NotEqual, DENTRY, has_parent);
    builder.emit(ORPHAN);
    for (pointer, member) in [(layout.super_block, layout.magic), (layout.inode, layout.inode_number)] {
        builder.load(SCRATCH, DENTRY, pointer, word_size);
        builder.load(SCRATCH, SCRATCH, member, word_size);
        builder.emit(SCRATCH);
    }
    builder.jump(end);
    builder.place(has_parent);
    builder.set(DENTRY, SCRATCH);

    builder.place(counted);
    builder.apply(Operator::Subtract, STEPS_LEFT, 1);
    builder.branch(STEPS_LEFT, Comparison::NotEqual, 0, step);
    builder.emit(TOO_DEEP);
    builder.jump(end);
    builder.place(failed);
    builder.emit(UNREADABLE);
    builder.jump(end);
    builder.place(root);
    builder.emit(ROOT);
    builder.place(end);
}

pub fn parse(words: &mut Words<'_>) -> Value {
    let mut names = Vec::new();
    let mut is_readable = true;
    let ending = loop {
        match words.next() {
            NAME => match bytes::parse_bytes(words, NAME_MAX) {
                Value::Bytes { bytes, is_cut: false } => names.push(bytes),
                _ => is_readable = false,
            },
            ending => break ending,
        }
    };
    if ending == ORPHAN {
        let (magic, inode) = (words.next(), words.next());
        match (u32::try_from(magic), &names[..]) {
            _ if !is_readable => {}
            // The root of a file system has this name.
            (_, [.., last]) if **last == *b"/" => drop(names.pop()),
            (Ok(PIPEFS_MAGIC), _) => return Value::text(format!("pipe:[{inode}]")),
            (Ok(SOCKFS_MAGIC), _) => return Value::text(format!("socket:[{inode}]")),
            (Ok(ANON_INODE_FS_MAGIC), [name]) => return Value::text([b"anon_inode:", &**name].concat()),
            _ => {}
        }
    }
    if !is_readable || ![ROOT, ORPHAN, TOO_DEEP].contains(&ending) {
        return Value::Unknown;
    }
    let path: Box<[u8]> = names.iter().rev().flat_map(|name| b"/".iter().chain(name)).copied().collect();
    Value::Bytes { bytes: if path.is_empty() { (*b"/").into() } else { path }, is_cut: ending == TOO_DEEP }
}
