//! Builds the initramfs that runs one of the host's programs in the guest.

mod request;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use guestgraph_wording::reword;
pub use request::{Buffer, Mailbox, Request};

pub use crate::arch::REQUEST_PORT;
use crate::find_program;
use crate::initramfs::{self, Initramfs, PathPair, normalise};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));
/// The kernel parameter that runs the generated init.
pub const CMDLINE: &str = "rdinit=/.guestgraph/init";
const GUEST_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Init mounts file systems here, which would hide anything that was copied into these directories.
const MOUNT_POINTS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Programs expect to find these on any Linux.
const SYSTEM_FILES: [(&str, &str); 3] = [
    ("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/sh\n"),
    ("/etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    ("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
];
const SYSTEM_LINKS: [(&str, &str); 3] =
    [("/etc/mtab", "/proc/self/mounts"), ("/var/run", "/run"), ("/var/lock", "/run/lock")];
const EXECUTE_BITS: u32 = 0o111;

/// Why a command cannot be run in the guest.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such program.
    #[error("{}: command not found on this host or among the copied files; check its name, or give its path", .0.display())]
    NotFound(OsString),
    /// The file exists, but cannot be executed.
    #[error("{} is not an executable file; if it is a program, `chmod +x` it", .0.display())]
    NotExecutable(PathBuf),
    /// A file could not be added to the initramfs.
    #[error(transparent)]
    Initramfs(#[from] initramfs::Error),
}

/// A file or directory of the host's to copy into the guest.
#[derive(Clone, Debug)]
pub struct Copied {
    /// The path on the host.
    pub source: PathBuf,
    /// The path in the guest, which by default is the same absolute path. With a final slash, it names the directory to
    /// copy into.
    pub destination: Option<PathBuf>,
}

/// Builds the initramfs that runs `argv` in `directory`. Relative paths are taken from that directory too.
pub fn initramfs(argv: &[OsString], copies: &[Copied], directory: &Path) -> Result<Vec<u8>, Error> {
    Ok(build_tree(argv, copies, directory)?.into_archive())
}

fn build_tree(argv: &[OsString], copies: &[Copied], directory: &Path) -> Result<Initramfs, Error> {
    let mut tree = skeleton(directory)?;
    // The user's files come before the host's, because the first file at a path is the one that stays.
    let mut copied_files = Vec::new();
    for copied in copies {
        let destination = destination(&tree, copied, directory)?;
        copied_files.extend(tree.copy(&directory.join(&copied.source), &destination)?);
    }
    let name = argv.first().map_or(OsStr::new(""), OsString::as_os_str);
    let program = add_named_program(&mut tree, name, directory, &copied_files)?;
    add_dependencies_of_copies(&mut tree, &copied_files)?;
    add_busybox(&mut tree)?;
    let program = program.or_else(|| find_in_guest_path(&tree, name)).ok_or_else(|| Error::NotFound(name.into()))?;
    tracing::debug!(program = %program.display(), copied_files = copied_files.len(), "found the guest's command");
    for (path, text) in SYSTEM_FILES {
        tree.add_file(path.as_ref(), 0o644, text.into())?;
    }
    for (path, target) in SYSTEM_LINKS {
        tree.add_link(path.as_ref(), target.as_ref())?;
    }

    // Init expects the directory, the program's path, and then the program's argv.
    let mut command: Vec<OsString> = vec![directory.into()];
    if needs_shell(&tree, &program) {
        tree.add_program("/bin/sh".as_ref())?;
        command.extend(["/bin/sh".into(), "sh".into(), program.into()]);
    } else {
        command.extend([program.into(), name.into()]);
    }
    command.extend(argv.iter().skip(1).cloned());
    tree.add_file("/.guestgraph/command".as_ref(), 0o644, nul_terminated(&command))?;
    tree.add_file("/.guestgraph/environment".as_ref(), 0o644, nul_terminated(&environment(&tree)))?;
    Ok(tree)
}

/// Makes a tree with init, the standard directories, and the command's working `directory`.
fn skeleton(directory: &Path) -> Result<Initramfs, initramfs::Error> {
    let mut tree = Initramfs::default();
    for path in ["/tmp", "/var/tmp", "/run/lock"] {
        tree.add_directory(path.as_ref(), 0o1777)?;
    }
    for path in MOUNT_POINTS.iter().chain(&GUEST_PATH).chain(&["/root", "/home", "/mnt", "/var/log"]) {
        tree.add_directory(path.as_ref(), 0o755)?;
    }
    tree.add_directory(directory, 0o755)?;
    tree.add_file("/.guestgraph/init".as_ref(), 0o755, INIT.into())?;
    // A kernel with no devtmpfs needs these.
    tree.add_device("/dev/null".as_ref(), 1, 3)?;
    tree.add_device("/dev/console".as_ref(), 5, 1)?;
    tree.add_device("/dev/ttyS0".as_ref(), 4, 64)?;
    Ok(tree)
}

/// Works out where `copied` goes in the guest, and checks that it can go there.
fn destination(tree: &Initramfs, copied: &Copied, directory: &Path) -> Result<PathBuf, initramfs::Error> {
    let mut path = normalise(&directory.join(copied.destination.as_ref().unwrap_or(&copied.source)));
    if let Some(given) = &copied.destination {
        let is_file_onto_directory = tree.contains_directory(&path) && !directory.join(&copied.source).is_dir();
        if given.as_os_str().as_bytes().ends_with(b"/") || is_file_onto_directory {
            path.extend(copied.source.file_name());
        }
    }
    if MOUNT_POINTS.iter().any(|mount_point| path.starts_with(mount_point)) {
        let reason = reword("a file system is mounted over it; choose another place with `Copied::destination`");
        return Err(initramfs::Error::Place { path, reason });
    }
    if copied.destination.is_some() && tree.file(&path).is_some() {
        return Err(initramfs::Error::Place { path, reason: reword("another `Copied` has that destination") });
    }
    Ok(path)
}

fn find_in_guest_path(tree: &Initramfs, name: &OsStr) -> Option<PathBuf> {
    let mut candidates = GUEST_PATH.iter().map(|directory| Path::new(directory).join(name));
    candidates.find(|path| tree.contains(path) && !tree.contains_directory(path))
}

/// Finds the program `name` among the copied files or on the host, adds it with its dependencies, and returns its path in
/// the guest. Returns `None` if there is no such program, in which case busybox may still provide it.
fn add_named_program(
    tree: &mut Initramfs,
    name: &OsStr,
    directory: &Path,
    copied_files: &[PathPair],
) -> Result<Option<PathBuf>, Error> {
    let found = if name.as_bytes().contains(&b'/') {
        Some(directory.join(name)).filter(|path| tree.contains(path) || path.exists())
    } else {
        find_in_guest_path(tree, name).or_else(|| find_program(name))
    };
    let Some(path) = found else { return Ok(None) };
    let copy = copied_files.iter().find(|file| normalise(&file.guest) == normalise(&path));
    let host_path = copy.map_or(&path, |copy| &copy.host);
    let is_not_executable = |metadata: std::fs::Metadata| !metadata.is_file() || metadata.mode() & EXECUTE_BITS == 0;
    if tree.contains_directory(&path) || host_path.metadata().is_ok_and(is_not_executable) {
        return Err(Error::NotExecutable(name.into()));
    }
    match copy {
        Some(copy) => tree.add_dependencies(&copy.host, &path)?,
        None => tree.add_program(&path)?,
    }
    Ok(Some(normalise(&path)))
}

/// Adds what the executable files among `copied_files` depend on, as far as the host has it.
fn add_dependencies_of_copies(tree: &mut Initramfs, copied_files: &[PathPair]) -> Result<(), initramfs::Error> {
    for copy in copied_files {
        if tree.file(&copy.guest).is_some_and(|file| file.permissions & EXECUTE_BITS != 0) {
            match tree.add_dependencies(&copy.host, &copy.guest) {
                // The command may never run this file, so that is no reason to refuse.
                Err(error @ initramfs::Error::Missing { .. }) => tracing::debug!(%error, "a copied program cannot run"),
                result => result?,
            }
        }
    }
    Ok(())
}

/// Gives the guest busybox's commands, if the host has busybox.
fn add_busybox(tree: &mut Initramfs) -> Result<(), initramfs::Error> {
    let Some(busybox) = find_program("busybox") else { return Ok(()) };
    let Ok(list) = std::process::Command::new(&busybox).arg("--list").output() else { return Ok(()) };
    tree.add_program(&busybox)?;
    for applet in String::from_utf8_lossy(&list.stdout).lines() {
        let program = find_in_guest_path(tree, applet.as_ref()).unwrap_or_else(|| busybox.clone());
        // Scripts may name either directory, because on many hosts the two are the same.
        for directory in ["/bin", "/usr/bin"] {
            tree.add_link(&Path::new(directory).join(applet), &program)?;
        }
    }
    Ok(())
}

/// Whether `program` is in no format that the kernel knows. A shell would take such a file for a shell script.
fn needs_shell(tree: &Initramfs, program: &Path) -> bool {
    // If `program` is a link on the host, the file was added at the link's target.
    let file = tree.file(program).or_else(|| tree.file(&program.canonicalize().ok()?));
    file.is_some_and(|file| !file.contents.starts_with(b"\x7fELF") && !file.contents.starts_with(b"#!"))
}

fn environment(tree: &Initramfs) -> Vec<OsString> {
    let mut variables = vec![format!("PATH={}", GUEST_PATH.join(":")).into(), "HOME=/root".into()];
    if let Some(library_path) = tree.library_path() {
        let mut variable = OsString::from("LD_LIBRARY_PATH=");
        variable.push(library_path);
        variables.push(variable);
    }
    variables
}

/// Joins `strings` as init reads them, with a NUL after each.
fn nul_terminated(strings: &[OsString]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for string in strings {
        bytes.extend_from_slice(string.as_bytes());
        bytes.push(0);
    }
    bytes
}
