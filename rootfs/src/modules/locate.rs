//! Finds the directories that hold a kernel's modules, and the modules in them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::module_name;

/// The list of the modules that are built into the kernel. Installed modules and build trees both have one.
const BUILT_IN_LIST: &str = "modules.builtin";
/// Only a build tree has this file, which holds what `uname -r` will say.
const RELEASE_OF_TREE: &str = "include/config/kernel.release";
const MODULE_DIRECTORIES: [&str; 2] = ["lib/modules", "usr/lib/modules"];
/// An image is at most this far below the top of its build tree, as `arch/x86/boot/bzImage` is.
const DEPTH_IN_TREE: usize = 4;

/// The modules in one directory.
pub struct Source {
    pub directory: PathBuf,
    /// Whether the directory is laid out as `make modules_install` leaves it.
    pub is_installed: bool,
    pub files: BTreeMap<String, PathBuf>,
    pub built_in: Vec<String>,
}

impl Source {
    /// Looks for a build tree around `kernel`. Then it looks for installed modules in the directory that holds `kernel`,
    /// in that directory's parent, and in the host's own root.
    pub fn of_kernel(kernel: &Path, release: &str) -> Option<Self> {
        let kernel = kernel.canonicalize().unwrap_or_else(|_| kernel.into());
        let above = kernel.ancestors().skip(1);
        let is_its_tree =
            |tree: &&Path| fs::read_to_string(tree.join(RELEASE_OF_TREE)).is_ok_and(|text| text.trim() == release);
        if let Some(tree) = above.clone().take(DEPTH_IN_TREE).find(is_its_tree) {
            return Some(Self::read(tree));
        }
        // Some distributions keep the image among its modules.
        let own_directory = kernel.parent().filter(|parent| parent.ends_with(release)).map(PathBuf::from);
        let roots = above.take(2).chain([Path::new("/")]);
        let mut candidates = own_directory.into_iter().chain(roots.flat_map(|root| installed_below(root, release)));
        candidates.find(|directory| directory.join(BUILT_IN_LIST).is_file()).map(|directory| Self::read(&directory))
    }

    /// Takes a root with `lib/modules` in it, that directory, one release's directory, a build tree, or any other
    /// directory with modules somewhere in it.
    pub fn in_directory(directory: &Path, release: &str) -> Self {
        let installed = installed_below(directory, release).chain([directory.join(release)]).find(|path| path.is_dir());
        let directory = installed.as_deref().unwrap_or(directory);
        Self::read(&directory.canonicalize().unwrap_or_else(|_| directory.into()))
    }

    fn read(directory: &Path) -> Self {
        let list = |name| fs::read_to_string(directory.join(name)).unwrap_or_default();
        let is_tree = directory.join(RELEASE_OF_TREE).is_file();
        let files = if is_tree { built_in_tree(directory, &list("modules.order")) } else { files_below(directory) };
        Self {
            directory: directory.into(),
            is_installed: !is_tree && directory.join(BUILT_IN_LIST).is_file(),
            files: files.into_iter().filter_map(|path| Some((module_name(&path)?, path))).collect(),
            built_in: list(BUILT_IN_LIST).lines().filter_map(|line| module_name(line.as_ref())).collect(),
        }
    }
}

fn installed_below(root: &Path, release: &str) -> impl Iterator<Item = PathBuf> + use<> {
    MODULE_DIRECTORIES.map(|modules| root.join(modules).join(release)).into_iter()
}

/// A tree keeps the modules of earlier configurations too, so only those in its `modules.order` count. That names a
/// module's object file since Linux 6.2, and the module itself before.
fn built_in_tree(tree: &Path, order: &str) -> Vec<PathBuf> {
    order.lines().map(|line| tree.join(line).with_extension("ko")).filter(|path| path.is_file()).collect()
}

/// Lists the files at any depth below `top`, with those in `updates` last, since they replace the kernel's own. A
/// directory that cannot be read counts as empty.
fn files_below(top: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut pending = vec![top.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_directory { &mut pending } else { &mut files }.push(entry.path());
        }
    }
    let updates = top.join("updates");
    files.sort_by_cached_key(|path| (path.starts_with(&updates), path.clone()));
    files
}
