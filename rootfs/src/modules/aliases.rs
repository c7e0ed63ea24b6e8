//! The other names of modules, such as `fs-xfs`, by which the kernel asks for them.
//!
//! Where depmod has made no index of them, they are read from every module when the first one is asked for.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::info::ModuleInfo;
use super::locate::Source;
use super::{normalise_name, read_unpacked};

type Files = BTreeMap<String, PathBuf>;

#[derive(Default)]
pub struct Aliases {
    /// The `modules.alias` files that depmod has made.
    indexes: Vec<PathBuf>,
    /// The modules that those cover.
    indexed: HashSet<PathBuf>,
    cache: Option<File>,
    /// A line `alias PATTERN MODULE` for each alias, as `modules.alias` has them.
    lines: OnceLock<String>,
}

impl Aliases {
    pub fn add_index(&mut self, source: &Source) {
        let index = source.directory.join("modules.alias");
        if index.is_file() {
            self.indexes.push(index);
            self.indexed.extend(source.files.values().cloned());
        }
    }

    /// The cache only saves time, so a failure to open it is none.
    pub fn open_cache(&mut self, path: &Path, files: &Files) {
        if self.unindexed(files).any(|(_, file)| file.extension().is_some_and(|extension| extension != "ko")) {
            _ = path.parent().map(fs::create_dir_all);
            self.cache = File::options().read(true).write(true).create(true).truncate(false).open(path).ok();
        }
    }

    fn unindexed<'a>(&'a self, files: &'a Files) -> impl Iterator<Item = (&'a String, &'a PathBuf)> {
        files.iter().filter(|(_, path)| !self.indexed.contains(*path))
    }

    /// Returns the modules among `files` that have an alias which matches `name`.
    pub fn modules_for(&self, name: &str, files: &Files) -> Vec<String> {
        let lines = self.lines.get_or_init(|| {
            let indexes = self.indexes.iter().filter_map(|index| fs::read_to_string(index).ok());
            indexes.chain([self.read_from_modules(files)]).collect()
        });
        let name = normalise_name(name);
        let aliases = lines.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
        let matching = aliases.filter(|(pattern, module)| matches(pattern, &name) && files.contains_key(*module));
        matching.map(|(_, module)| module.into()).collect()
    }

    /// The cached text starts and ends with a line that stands for the state of the files, so a part of it is never used.
    fn read_from_modules(&self, files: &Files) -> String {
        let mut hasher = DefaultHasher::new();
        for (_, path) in self.unindexed(files) {
            (path, path.metadata().ok().map(|file| (file.len(), file.modified().ok()))).hash(&mut hasher);
        }
        let stamp = format!("# {:x}\n", hasher.finish());
        let mut cached = String::new();
        if self.cache.as_ref().is_some_and(|mut cache| cache.read_to_string(&mut cached).is_ok())
            && let Some((lines, _)) = cached.strip_prefix(&stamp).and_then(|rest| rest.split_once(&stamp))
        {
            return lines.into();
        }

        tracing::debug!("reading the aliases of every module");
        let mut lines = String::new();
        for (name, path) in self.unindexed(files) {
            for alias in ModuleInfo::of(&read_unpacked(path).unwrap_or_default()).aliases() {
                writeln!(lines, "alias {alias} {name}").expect("a string has room");
            }
        }
        if let Some(cache) = &self.cache {
            _ = cache.write_all_at(format!("{stamp}{lines}{stamp}").as_bytes(), 0);
        }
        lines
    }
}

/// Whether a shell pattern matches a normalised name. Most differ from it in their first few characters.
fn matches(pattern: &str, name: &str) -> bool {
    let (literal, rest) = pattern.split_at(pattern.find(['*', '?', '[']).unwrap_or(pattern.len()));
    name.strip_prefix(&normalise_name(literal)).is_some_and(|name| {
        // A hyphen between brackets is a range.
        let rest = if rest.contains('[') { rest.into() } else { normalise_name(rest) };
        glob::Pattern::new(&rest).is_ok_and(|rest| rest.matches(name))
    })
}
