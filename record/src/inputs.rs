//! The files that a run reads, none of which an output may replace.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use guestgraph_rootfs::find_program;

use crate::Options;

impl Options {
    /// Returns the paths of the files and directories that these options name for the run to read.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let is_builtin = self.kernel.to_str().is_some_and(|name| name.split(':').next() == Some("builtin"));
        let program = self.command.first().and_then(|name| {
            if name.as_encoded_bytes().contains(&b'/') { Some(name.into()) } else { find_program(name) }
        });
        let single = [
            (!is_builtin).then(|| self.kernel.clone()),
            self.initrd.clone(),
            self.host_kernel.clone(),
            self.debug_info.clone(),
            program,
        ];
        let disks = self.disks.iter().map(|disk| disk.path.clone());
        single.into_iter().flatten().chain(disks).chain(self.copies.iter().map(|copy| copy.source.clone())).collect()
    }
}

/// Says whether two names lead to the same data.
pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    let are_block_devices = one.file_type().is_block_device() && other.file_type().is_block_device();
    if are_block_devices { one.rdev() == other.rdev() } else { (one.dev(), one.ino()) == (other.dev(), other.ino()) }
}

/// Returns the one among `inputs` that is the file at `path`.
pub fn find<'a>(inputs: &'a [PathBuf], path: &Path) -> Option<&'a PathBuf> {
    let file = path.metadata().ok().filter(|file| file.is_file() || file.file_type().is_block_device())?;
    inputs.iter().find(|input| input.metadata().is_ok_and(|input| is_same_file(&input, &file)))
}

/// Returns the directory among `inputs` that holds the file at `path`.
pub fn find_around<'a>(inputs: &'a [PathBuf], path: &Path) -> Option<&'a PathBuf> {
    let path = path.canonicalize().ok()?;
    inputs.iter().find(|input| input.canonicalize().is_ok_and(|input| path.starts_with(input)))
}
