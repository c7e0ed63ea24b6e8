//! Tests the server with no VM, on folders that the tests make. They ask for what a guest's kernel never would.

mod folder;
mod sandbox;
mod scratch;
mod wire;

use std::ffi::CString;
use std::fs;
use std::io::Result;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::tree::{NewFile, Node, ROOT, Tree};
use crate::{Export, Owner, Writes};

/// A directory that has `inside/file`, `inside/sub/deep` and `outside/secret`. Only `inside` is exported.
struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(site.path("inside/sub")).unwrap();
        fs::create_dir(site.path("outside")).unwrap();
        for name in ["inside/file", "inside/sub/deep", "outside/secret"] {
            fs::write(site.path(name), name).unwrap();
            // Opening a folder clears the umask, as another test may just have done.
            fs::set_permissions(site.path(name), fs::Permissions::from_mode(0o644)).unwrap();
        }
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn export(&self, writes: Writes) -> Export {
        Export {
            directory: self.path("inside").into(),
            writes,
            is_cached: false,
            owner: None,
            private_files: Vec::new(),
        }
    }
}

fn c(name: &str) -> CString {
    CString::new(name).unwrap()
}

fn new_file(mode: u32) -> NewFile<'static> {
    NewFile::new(mode, Owner::default())
}

fn find(tree: &mut dyn Tree, path: &str) -> Result<Node> {
    path.split_terminator('/').try_fold(ROOT, |parent, name| Ok(tree.lookup(parent, &c(name))?.node))
}

fn read(tree: &mut dyn Tree, node: Node) -> Result<Vec<u8>> {
    let handle = tree.open(node, 0)?;
    let mut contents = vec![0; 4096];
    let count = tree.read(node, handle, 0, &mut contents);
    tree.close(node, handle);
    contents.truncate(count?);
    Ok(contents)
}

/// Returns the sorted names in a directory, without `.` and `..`.
fn names(tree: &mut dyn Tree, node: Node) -> Vec<String> {
    let entries = tree.list(node).unwrap().into_iter().map(|entry| entry.name.into_string().unwrap());
    let mut names: Vec<_> = entries.filter(|name| name != "." && name != "..").collect();
    names.sort();
    names
}

/// Returns the number of the error, or 0 for success.
fn errno<T>(result: Result<T>) -> i32 {
    result.map_or_else(|error| error.raw_os_error().unwrap(), |_| 0)
}
