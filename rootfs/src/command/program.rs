//! Finds the command's program as the guest will see it, and adds whatever the guest lacks in order to run it.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::mounts::Mounts;
use super::{Error, GUEST_PATH, OWN_DIRECTORY};
use crate::find_program;
use crate::initramfs::{self, Initramfs, PathPair, convert_from_windows, normalise};

pub const EXECUTE_BITS: u32 = 0o111;
/// Linux reads no more than this of a script's first line.
const HEAD_BYTES: u64 = 256;

/// The program that init is to execute.
pub struct Program {
    /// Its path in the guest.
    pub path: PathBuf,
    /// Whether it is in no format that the kernel knows. A shell would take such a file for a shell script.
    pub needs_shell: bool,
}

fn is_known_format(contents: &[u8]) -> bool {
    contents.starts_with(b"\x7fELF") || contents.starts_with(b"#!")
}

/// Where the command is looked for.
pub struct Search<'a> {
    pub name: &'a OsStr,
    /// The command's working directory in the guest.
    pub directory: &'a Path,
    /// The command's `PATH`.
    pub path: &'a OsStr,
    pub mounts: &'a Mounts,
    /// The files that the user has had copied, with the paths that the command sees them at.
    pub copied_files: &'a [PathPair],
}

impl Search<'_> {
    fn is_path(&self) -> bool {
        self.name.as_bytes().contains(&b'/')
    }

    fn candidates(&self) -> Vec<PathBuf> {
        let directories =
            if self.is_path() { vec![PathBuf::new()] } else { std::env::split_paths(self.path).collect() };
        directories.into_iter().map(|directory| normalise(&self.directory.join(directory).join(self.name))).collect()
    }

    /// Opens the host's file that the guest has at `path`: a copy that lies over the host's root, or else a file in a mount.
    pub fn open(&self, path: &Path) -> std::io::Result<std::fs::File> {
        match self.copied_files.iter().find(|file| file.guest == path && self.mounts.root().is_some()) {
            Some(copy) => std::fs::File::open(&copy.host),
            None => self.mounts.open(path),
        }
    }

    /// Looks among the copies that lie over the host's root, in that root, and in the shares. Nothing is copied.
    pub fn in_mounts(&self, tree: &mut Initramfs) -> Result<Option<Program>, Error> {
        for path in self.candidates() {
            let Ok(mut file) = self.open(&path) else { continue };
            if !file.metadata().is_ok_and(|file| file.is_file() && file.mode() & EXECUTE_BITS != 0) {
                if self.is_path() {
                    return Err(Error::NotExecutable(self.name.into()));
                }
                continue;
            }
            let unreadable = |cause| initramfs::Error::Read { path: path.clone(), cause };
            let mut contents = Vec::new();
            (&mut file).take(HEAD_BYTES).read_to_end(&mut contents).map_err(unreadable)?;
            if let Some(source) = self.mounts.source_in_share(&path).filter(|_| self.mounts.root().is_none()) {
                // The guest has no libraries or interpreters but those that are copied for it.
                tree.copy(&source, &path)?;
                tree.add_dependencies(&source, &path)?;
            }
            if convert_from_windows(&contents).is_none() {
                return Ok(Some(Program { path, needs_shell: !is_known_format(&contents) }));
            }
            // The host's file has to stay as it is.
            file.read_to_end(&mut contents).map_err(unreadable)?;
            let path = Path::new(OWN_DIRECTORY).join("script").join(path.file_name().unwrap_or_default());
            tree.add_file(&path, 0o755, convert_from_windows(&contents).unwrap_or(contents))?;
            return Ok(Some(Program { path, needs_shell: false }));
        }
        Ok(None)
    }

    /// Finds the program among the copied files or on the host, adds it with its dependencies, and returns its path in the
    /// guest. Returns `None` if there is no such program, in which case busybox may still provide it.
    pub fn copy_from_host(&self, tree: &mut Initramfs) -> Result<Option<PathBuf>, Error> {
        let found = if self.is_path() {
            Some(self.directory.join(self.name)).filter(|path| tree.contains(path) || path.exists())
        } else {
            self.in_initramfs(tree).or_else(|| find_program(self.name))
        };
        let Some(path) = found else { return Ok(None) };
        let copy = self.copied_files.iter().find(|file| normalise(&file.guest) == normalise(&path));
        let host_path = copy.map_or(&path, |copy| &copy.host);
        let is_not_executable =
            |metadata: std::fs::Metadata| !metadata.is_file() || metadata.mode() & EXECUTE_BITS == 0;
        if tree.contains_directory(&path) || host_path.metadata().is_ok_and(is_not_executable) {
            return Err(Error::NotExecutable(self.name.into()));
        }
        match copy {
            Some(copy) => tree.add_dependencies(&copy.host, &path)?,
            None => tree.add_program(&path)?,
        }
        Ok(Some(normalise(&path)))
    }

    /// Looks for a plain name in the command's `PATH`, and then where busybox's commands are.
    pub fn in_initramfs(&self, tree: &Initramfs) -> Option<PathBuf> {
        let is_there = |path: &PathBuf| tree.contains(path) && !tree.contains_directory(path);
        self.candidates().into_iter().find(is_there).or_else(|| find_in_guest_path(tree, self.name))
    }
}

impl Program {
    /// Describes the program that `tree` has at `path`.
    pub fn in_initramfs(tree: &Initramfs, path: PathBuf) -> Self {
        Self { needs_shell: tree.linked_file(&path).is_some_and(|file| !is_known_format(file.contents)), path }
    }

    /// Returns the path to execute, and then the argv.
    pub fn command_line(self, argv: &[OsString]) -> Vec<OsString> {
        let mut words: Vec<OsString> = if self.needs_shell {
            vec!["/bin/sh".into(), "sh".into(), self.path.into()]
        } else {
            vec![self.path.into(), argv[0].clone()]
        };
        words.extend_from_slice(&argv[1..]);
        words
    }
}

fn find_in_guest_path(tree: &Initramfs, name: &OsStr) -> Option<PathBuf> {
    let mut candidates = GUEST_PATH.iter().map(|directory| Path::new(directory).join(name));
    candidates.find(|path| tree.contains(path) && !tree.contains_directory(path))
}

/// Adds what the executable files among `copied_files` depend on, as far as the host has it.
pub fn add_dependencies_of_copies(tree: &mut Initramfs, copied_files: &[PathPair]) -> Result<(), initramfs::Error> {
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
pub fn add_busybox(tree: &mut Initramfs) -> Result<(), initramfs::Error> {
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
