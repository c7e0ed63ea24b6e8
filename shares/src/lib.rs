//! The file server through which a guest sees a folder of the host's.
//!
//! Each folder has a [`Server`], which is a process of its own. The guest's device passes it the guest's requests over
//! a [`Connection`], and understands none of them. Inside the server there are three layers:
//!
//! - `fuse` or `ninep` turns a request into calls of a `Tree`'s methods.
//! - `folder` is the tree of the host's files, and decides what the guest may see and do. `scratch` can lie over it.
//! - `sandbox` has the host's kernel hold the whole process to the same rules.

mod connection;
mod folder;
mod fuse;
mod hidden;
mod ninep;
mod process;
mod sandbox;
mod scratch;
#[cfg(test)]
mod tests;
mod tree;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use self::connection::{Connection, MAX_MESSAGE_BYTES};
pub use self::hidden::why_never_exported;
pub use self::process::{Server, serve_if_asked};

/// The protocol that the guest's driver speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// FUSE, as virtio-fs carries it.
    Fuse,
    /// 9P2000.L.
    NineP,
}

/// What happens to the guest's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Writes {
    /// They fail.
    Refused,
    /// They change the host's files.
    ToHost,
    /// They are kept in the server's memory, up to this many bytes, and never reach the host's files.
    ToMemory(u64),
}

/// A user and a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The user's id.
    pub uid: u32,
    /// The group's id.
    pub gid: u32,
}

/// A folder, and the terms on which the guest gets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    /// The folder's path on the host.
    pub directory: OsString,
    /// What happens to the guest's writes.
    pub writes: Writes,
    /// Whether the guest may use a file's name and attributes for a second without asking again. That suits a root, whose
    /// files are looked up all the time and seldom change.
    pub is_cached: bool,
    /// Who the guest sees as the owner of the files that belong to the host's user. By default that is the same id.
    pub owner: Option<Owner>,
    /// The absolute paths of files that the guest can neither see nor replace. They need not exist yet.
    pub private_files: Vec<OsString>,
}
