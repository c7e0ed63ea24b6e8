//! What a guest never gets, whichever folder is exported.

use std::collections::HashSet;
use std::ffi::{CStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use libc::stat64;

use crate::tree::file_type;

/// These hold the host's processes, devices, sockets and secrets, and not its files.
pub const SYSTEM_DIRECTORIES: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];

/// The file systems that show the host kernel's own state, wherever they are mounted.
const KERNEL_FILE_SYSTEMS: [libc::c_long; 11] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::DEVPTS_SUPER_MAGIC,
    libc::DEBUGFS_MAGIC,
    libc::TRACEFS_MAGIC,
    libc::SECURITYFS_MAGIC,
    libc::SELINUX_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::BPF_FS_MAGIC,
    libc::NSFS_MAGIC,
];

/// A file's device and inode numbers.
type FileId = (u64, u64);

fn id_at(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn id_of(stat: &stat64) -> FileId {
    (stat.st_dev, stat.st_ino)
}

pub fn is_kernel_file_system(magic: libc::c_long) -> bool {
    KERNEL_FILE_SYSTEMS.contains(&magic)
}

/// Says why the directory at this canonical path cannot be exported, if it cannot.
pub fn why_never_exported(directory: &Path) -> Option<String> {
    let hidden = Hidden::new(&[]);
    let system = SYSTEM_DIRECTORIES.iter().find(|&system| {
        let is_same = |ancestor| id_at(ancestor).is_some_and(|id| id_at(system.as_ref()) == Some(id));
        directory.ancestors().any(is_same)
    });
    if let Some(system) = system {
        return Some(format!("the host's {system} is never exported"));
    }
    let is_kernel_state = rustix::fs::statfs(directory).is_ok_and(|found| is_kernel_file_system(found.f_type))
        || id_at(directory).is_some_and(|(device, _)| hidden.system_devices.contains(&device));
    is_kernel_state.then(|| "it is a mount of the host's /proc, /sys, /dev or /run, which are never exported".into())
}

/// Knows the host's system directories and the run's private files, by their ids and not by their paths.
pub struct Hidden {
    system_directories: HashSet<FileId>,
    /// The file systems in memory that are mounted on those directories, which may be mounted elsewhere too.
    system_devices: HashSet<u64>,
    /// The directory and the name of each private file.
    private_files: Vec<(FileId, OsString)>,
    /// The directories that lead to those files. The host finds the files by their paths, so these must stay put.
    pinned_directories: HashSet<FileId>,
}

impl Hidden {
    pub fn new(private_files: &[OsString]) -> Self {
        let system_directories: HashSet<FileId> =
            SYSTEM_DIRECTORIES.iter().filter_map(|path| id_at(path.as_ref())).collect();
        let root_device = id_at("/".as_ref()).map(|(device, _)| device);
        // In a container, /run can be a directory on a disk that holds the user's files too.
        let is_in_memory = |path: &&str| rustix::fs::statfs(*path).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC);
        let in_memory = SYSTEM_DIRECTORIES.into_iter().filter(is_in_memory);
        let devices = in_memory.filter_map(|path| id_at(path.as_ref())).map(|(device, _)| device);
        let paths = private_files.iter().map(Path::new);
        let place = |path: &Path| Some((id_at(path.parent()?)?, path.file_name()?.into()));
        Self {
            system_devices: devices.filter(|&device| Some(device) != root_device).collect(),
            system_directories,
            private_files: paths.clone().filter_map(place).collect(),
            pinned_directories: paths.flat_map(|path| path.ancestors().skip(1)).filter_map(id_at).collect(),
        }
    }

    /// Whether the file is one of the system directories, or is on a file system that is mounted on one.
    pub fn is_system_file(&self, stat: &stat64) -> bool {
        self.system_directories.contains(&id_of(stat)) || self.system_devices.contains(&stat.st_dev)
    }

    /// Whether `name` is a private file's, or that with a further extension, as its backups and replacements have.
    pub fn is_private(&self, directory: &stat64, name: &CStr) -> bool {
        self.private_files.iter().any(|(id, private)| {
            let extension = name.to_bytes().strip_prefix(private.as_bytes());
            *id == id_of(directory) && extension.is_some_and(is_extension_of_ours)
        })
    }

    pub fn is_pinned(&self, stat: &stat64) -> bool {
        self.pinned_directories.contains(&id_of(stat))
    }
}

fn is_extension_of_ours(extension: &[u8]) -> bool {
    extension.is_empty()
        || extension.starts_with(b".old")
        || (extension.starts_with(b".") && extension.ends_with(b".new"))
}

/// Whether files of this mode lead to something other than their own contents.
pub fn is_socket_or_device(mode: u32) -> bool {
    matches!(file_type(mode), libc::S_IFSOCK | libc::S_IFCHR | libc::S_IFBLK)
}
