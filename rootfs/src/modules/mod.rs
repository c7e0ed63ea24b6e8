//! Finds a kernel's loadable modules on the host, and puts them in the order that they must be loaded in.
//!
//! Neither a build tree nor an unpacked package has the indexes that depmod makes, so those are never needed.

mod aliases;
mod info;
mod locate;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use guestgraph_guest::decompress;

use self::aliases::Aliases;
use self::info::ModuleInfo;
use self::locate::Source;

/// Why modules could not be loaded. Each message is written to follow the kernel's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No directory of modules was found for the release that is named here.
    #[error("its modules are not installed in lib/modules/{0}")]
    NotInstalled(String),
    /// The module is neither installed nor built in.
    #[error("it has no {0} module")]
    Missing(String),
    /// A directory that the user has named holds no module for the kernel.
    #[error("{} holds no modules for {release}{}", directory.display(), found.as_ref().map(|found| format!(", only for {found}")).unwrap_or_default())]
    NoneForRelease {
        /// The directory.
        directory: PathBuf,
        /// The kernel's release.
        release: String,
        /// The release that its modules are for, if it has any.
        found: Option<String>,
    },
    /// A module's file cannot be read or unpacked.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The reason.
        cause: io::Error,
    },
}

/// The modules of one kernel.
#[derive(Default)]
pub struct Modules {
    files: BTreeMap<String, PathBuf>,
    built_in: HashSet<String>,
    /// The kernel's `lib/modules/RELEASE`, if it has one.
    installed_in: Option<PathBuf>,
    aliases: Aliases,
}

impl Modules {
    /// Finds the modules that are installed beside `kernel` or on the host, or that were built in the same tree.
    pub fn of(kernel: &Path, release: &str) -> Result<Self, Error> {
        let mut modules = Self::default();
        modules.add(Source::of_kernel(kernel, release).ok_or_else(|| Error::NotInstalled(release.into()))?);
        Ok(modules)
    }

    /// Adds the modules in a directory that the user has named. They take the place of any with the same names.
    pub fn add_directory(&mut self, directory: &Path, release: &str) -> Result<(), Error> {
        directory.read_dir().map_err(|cause| Error::Read { path: directory.into(), cause })?;
        let source = Source::in_directory(directory, release);
        let built_for = match source.files.values().next() {
            Some(path) => ModuleInfo::of(&read_unpacked(path)?).release().map(String::from),
            None => None,
        };
        let is_empty = source.files.is_empty() && source.built_in.is_empty();
        if is_empty || built_for.as_ref().is_some_and(|built_for| built_for != release) {
            return Err(Error::NoneForRelease {
                directory: directory.into(),
                release: release.into(),
                found: built_for,
            });
        }
        self.add(source);
        Ok(())
    }

    fn add(&mut self, source: Source) {
        self.aliases.add_index(&source);
        self.installed_in = source.is_installed.then_some(source.directory).or(self.installed_in.take());
        self.files.extend(source.files);
        self.built_in.extend(source.built_in);
    }

    /// Keeps the aliases in the file `cache` once they have been read, if that takes unpacking every module. The file is
    /// opened now, since the process may not be allowed to by then.
    pub fn cache_aliases_in(&mut self, cache: &Path) {
        self.aliases.open_cache(cache, &self.files);
    }

    /// Whether there is no module to load.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The kernel's `lib/modules/RELEASE`, if its modules are installed or unpacked from a package.
    pub fn installed_in(&self) -> Option<&Path> {
        self.installed_in.as_deref()
    }

    /// The name of each module that can be loaded, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// Adds the module in the file at `path`, if that is named as a module's file is.
    pub fn add_file(&mut self, path: &Path) {
        self.files.extend(module_name(path).map(|name| (name, path.into())));
    }

    /// Whether the module with this name can be loaded.
    pub fn is_loadable(&self, name: &str) -> bool {
        self.files.contains_key(&normalise_name(name))
    }

    /// Whether the kernel's list of its built-in modules has this name.
    pub fn is_built_in(&self, name: &str) -> bool {
        self.built_in.contains(&normalise_name(name))
    }

    /// The file of a module.
    pub fn path(&self, name: &str) -> Option<&Path> {
        self.files.get(name).map(PathBuf::as_path)
    }

    /// The unpacked contents of a module.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        read_unpacked(self.files.get(name).ok_or_else(|| Error::Missing(name.into()))?)
    }

    /// The name and the unpacked contents of each of the `wanted` modules, after those that it depends on.
    pub fn in_load_order(&self, wanted: &[&str]) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let mut order = LoadOrder::default();
        wanted.iter().try_for_each(|name| self.add_in_order(name, &mut order))?;
        Ok(order.modules)
    }

    /// Does the same for what `modprobe` is given, which is a module's name or an alias. It also takes in the modules that
    /// those would like to have loaded first.
    pub fn to_probe(&self, name: &str) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let names = self.named_by(name);
        if names.is_empty() {
            return Err(Error::Missing(name.into()));
        }
        let mut order = LoadOrder { has_soft_dependencies: true, ..LoadOrder::default() };
        names.iter().try_for_each(|name| self.add_in_order(name, &mut order))?;
        Ok(order.modules)
    }

    fn named_by(&self, name: &str) -> Vec<String> {
        if self.is_loadable(name) || self.is_built_in(name) {
            return vec![name.into()];
        }
        self.aliases.modules_for(name, &self.files)
    }

    fn add_in_order(&self, name: &str, order: &mut LoadOrder) -> Result<(), Error> {
        let name = normalise_name(name);
        if self.built_in.contains(&name) || !order.seen.insert(name.clone()) {
            return Ok(());
        }
        let module = self.read(&name)?;
        let info = ModuleInfo::of(&module);
        if order.has_soft_dependencies {
            for wanted in info.soft_dependencies().flat_map(|wanted| self.named_by(wanted)) {
                self.add_in_order(&wanted, order)?;
            }
        }
        info.dependencies().try_for_each(|dependency| self.add_in_order(dependency, order))?;
        order.modules.push((name, module));
        Ok(())
    }
}

#[derive(Default)]
struct LoadOrder {
    has_soft_dependencies: bool,
    seen: HashSet<String>,
    modules: Vec<(String, Vec<u8>)>,
}

/// Returns the parameters that the kernel's command line has for a module, as modprobe passes them on.
pub fn boot_parameters(cmdline: &str, module: &str) -> String {
    let mut is_quoted = false;
    let words = cmdline.split(|character| {
        is_quoted ^= character == '"';
        character == ' ' && !is_quoted
    });
    let parameters = words.filter_map(|word| word.split_once('.')).filter(|(name, _)| normalise_name(name) == module);
    parameters.map(|(_, parameter)| parameter).collect::<Vec<_>>().join(" ")
}

/// Linux treats `-` and `_` in a module's name as the same character.
fn normalise_name(name: &str) -> String {
    name.replace('-', "_")
}

/// Returns the name of the module in the file at `path`, if that is named as a module's file is.
pub(crate) fn module_name(path: &Path) -> Option<String> {
    let (name, compression) = path.file_name()?.to_str()?.rsplit_once(".ko")?;
    matches!(compression, "" | ".gz" | ".xz" | ".zst").then(|| normalise_name(name))
}

fn read_unpacked(path: &Path) -> Result<Vec<u8>, Error> {
    let unpacked = fs::read(path).and_then(|file| Ok(decompress(&file)?.unwrap_or(file)));
    unpacked.map_err(|cause| Error::Read { path: path.into(), cause })
}
