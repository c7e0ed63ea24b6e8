//! Finds shared libraries as the dynamic loader does.
//!
//! `ldd` would do that by running the program's own loader on the host, and the program may be hostile.

use std::fs;
use std::path::{Path, PathBuf};

use super::elf::Dependencies;
use super::{Error, Initramfs, PathPair, normalise};
use crate::arch::DEFAULT_LIBRARY_PATH;

/// Only some loaders search these after [`DEFAULT_LIBRARY_PATH`].
const OTHER_LIBRARY_PATH: [&str; 2] = ["/lib", "/usr/lib"];

const GLIBC: &str = "libc.so.6";
/// glibc loads these by itself when it needs them: the first to unwind a thread that exits or is cancelled, and before
/// version 2.34 the second to look up users and hosts.
const LOADED_BY_GLIBC: [&str; 2] = ["libgcc_s.so.1", "libnss_files.so.2"];

/// Expands `$ORIGIN` in a `directory` from the search path of `file`.
fn expand_origin(directory: &str, file: &PathPair) -> PathPair {
    let expand = |file: &Path| {
        let origin = file.parent().unwrap_or(file).to_string_lossy();
        PathBuf::from(directory.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin))
    };
    PathPair { host: expand(&file.host), guest: expand(&file.guest) }
}

/// Lists the directories in `/etc/ld.so.conf`, and in the files that it usually includes.
fn configured_path() -> Vec<PathBuf> {
    let mut files = Vec::new();
    if let Ok(entries) = fs::read_dir("/etc/ld.so.conf.d") {
        files.extend(entries.flatten().map(|entry| entry.path()));
        files.sort();
    }
    files.insert(0, "/etc/ld.so.conf".into());

    let mut directories = Vec::new();
    for file in files {
        let text = fs::read_to_string(file).unwrap_or_default();
        directories.extend(text.lines().map(str::trim).filter(|line| line.starts_with('/')).map(PathBuf::from));
    }
    directories
}

/// Lists the directories that the host's loader searches for any program, in order.
fn system_path() -> Vec<PathPair> {
    let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut directories: Vec<PathBuf> =
        std::env::split_paths(&variable).filter_map(|directory| std::path::absolute(directory).ok()).collect();
    directories.extend(configured_path());
    directories.extend(DEFAULT_LIBRARY_PATH.iter().chain(&OTHER_LIBRARY_PATH).map(PathBuf::from));
    directories.into_iter().map(|directory| PathPair { host: directory.clone(), guest: directory }).collect()
}

/// Whether the host has a library at `path` that the guest can load. One for another architecture does not count.
fn is_usable_library(path: &Path) -> bool {
    path.is_file() && fs::read(path).is_ok_and(|file| Dependencies::parse(&file).is_some())
}

impl Initramfs {
    /// Adds the libraries that `file` needs, and theirs in turn. `inherited_path` is the search path of the files that led
    /// to this one.
    pub(super) fn add_libraries(
        &mut self,
        file: &PathPair,
        dependencies: &Dependencies,
        inherited_path: &[PathPair],
    ) -> Result<(), Error> {
        let mut own_path: Vec<PathPair> =
            dependencies.search_path.iter().map(|directory| expand_origin(directory, file)).collect();
        own_path.extend_from_slice(inherited_path);
        let system_path = system_path();

        let mut names: Vec<&Path> = dependencies.libraries.iter().map(AsRef::as_ref).collect();
        if file.guest.ends_with(GLIBC) {
            let optional = LOADED_BY_GLIBC.map(Path::new).into_iter();
            names.extend(optional.filter(|name| self.find_library(name, &system_path).is_some()));
        }
        for name in names {
            let directory = if let Some(directory) = self.find_library(name, &own_path) {
                directory
            } else if let Some(directory) = self.find_library(name, &system_path) {
                // The guest's loader has neither the host's configuration nor its cache.
                if !DEFAULT_LIBRARY_PATH.iter().any(|default| directory.guest == Path::new(default)) {
                    self.library_path.insert(directory.guest.clone());
                }
                directory
            } else {
                return Err(Error::Missing { program: file.host.clone(), needs: name.display().to_string() });
            };

            let library = PathPair { host: directory.host.join(name), guest: normalise(&directory.guest.join(name)) };
            if !self.contains(&library.guest) {
                self.copy(&library.host, &library.guest)?;
            }
            let is_new = self.resolved.insert(library.guest.clone());
            if is_new
                && let Some(added) = self.file(&library.guest)
                && let Some(dependencies) = Dependencies::parse(added.contents)
            {
                self.add_libraries(&library, &dependencies, &own_path)?;
            }
        }
        Ok(())
    }

    /// Returns the first of `directories` that has the library `name`, either in this tree or on the host.
    fn find_library<'a>(&self, name: &Path, directories: &'a [PathPair]) -> Option<&'a PathPair> {
        directories.iter().find(|directory| {
            self.contains(&directory.guest.join(name)) || is_usable_library(&directory.host.join(name))
        })
    }
}
