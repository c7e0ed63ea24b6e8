//! Opens the kernel that the user has named, and lists what can be traced in it.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::{
    self as guest, Capabilities, Capability, Function, FunctionId, Image, Kernel, Probing, Reading,
};
use guestgraph_rootfs::builtin::{self, SCENARIOS, Scenario};
use guestgraph_rootfs::modules::Modules;
use guestgraph_tracer::{Candidates, event_names, names_event, names_function};

use crate::debug_info::DebugFiles;
use crate::module_files::ModuleFiles;
use crate::plan::lines::{LinePlan, names_any_file};
use crate::{Error, Options};

/// A vmlinux with full debug information is about a third of this.
const MAX_FILE_SIZE: u64 = 2 << 30;

const VMLINUX: &str = "vmlinux";
const IMAGES_IN_TREE: [&str; 2] = ["arch/x86/boot/bzImage", VMLINUX];

/// Reads a kernel or an initramfs.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    read_up_to_limit(path).map_err(|cause| Error::Read { path: path.into(), cause })
}

fn read_up_to_limit(path: &Path) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other("it is larger than 2 GiB");
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_SIZE {
        return Err(too_large());
    }
    // A pipe has no length until it has been read.
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_SIZE {
        return Err(too_large());
    }
    Ok(bytes)
}

/// A kernel image, with the name that errors about it should give.
pub struct KernelFile {
    path: PathBuf,
    /// The file that is booted, which differs from `path` for a build tree.
    pub image_path: PathBuf,
    pub image: Image,
    /// How the kernel is going to be probed, which decides what is read of it.
    pub probing: Probing,
    /// What the user should know about the choice of that file.
    pub notice: Option<String>,
    /// The scenario to run, if this is the built-in kernel.
    pub scenario: Option<&'static Scenario>,
}

impl KernelFile {
    /// `builtin` and `builtin:SCENARIO` name the built-in kernel.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let scenario = match path.to_str().and_then(|name| name.strip_prefix("builtin")) {
            Some("") => Some(&SCENARIOS[0]),
            Some(rest) => rest.strip_prefix(':').map(find_scenario).transpose()?,
            None => None,
        };
        if scenario.is_none() && path.is_dir() {
            return Self::open_tree(path);
        }
        let bytes = if scenario.is_some() { builtin::IMAGE.to_vec() } else { read_file(path)? };
        let image = Image::parse(bytes).map_err(|cause| Error::kernel(path, cause))?;
        Ok(Self {
            path: path.into(),
            image_path: path.into(),
            probing: image.arch().usual_probing(),
            image,
            notice: None,
            scenario,
        })
    }

    /// Opens the kernel that has been built in `tree`. Its bzImage is booted, with the symbols of its vmlinux.
    fn open_tree(tree: &Path) -> Result<Self, Error> {
        let mut paths: Vec<_> =
            IMAGES_IN_TREE.iter().map(|name| tree.join(name)).filter(|path| path.is_file()).collect();
        // The bzImage is made from the vmlinux, so it comes first unless it is left from an earlier build.
        paths.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|file| file.modified()).ok()));
        let Some((newest, others)) = paths.split_first() else {
            let reason = format!(
                "it is a directory with no {}; run `make` there, or give the directory that `make O=` has built in",
                IMAGES_IN_TREE.join(" and no ")
            );
            return Err(Error::Read { path: tree.into(), cause: io::Error::new(io::ErrorKind::IsADirectory, reason) });
        };
        let mut file = Self::open(newest)?;
        let Some(other) = others.first() else { return Ok(file) };
        let (bzimage, vmlinux) = if newest.ends_with(VMLINUX) { (other, newest) } else { (newest, other) };
        let is_paired = Self::open(other).is_ok_and(|mut other| {
            if newest != vmlinux {
                return file.image.adopt_vmlinux(&mut other.image);
            }
            let is_paired = other.image.adopt_vmlinux(&mut file.image);
            if is_paired {
                file = other;
            }
            is_paired
        });
        if !is_paired {
            let (bzimage, vmlinux, newest) = (bzimage.display(), vmlinux.display(), newest.display());
            file.notice = Some(format!("{bzimage} was not made from {vmlinux}, so only the newer {newest} is used"));
        }
        Ok(file)
    }

    fn error(&self, cause: guest::Error) -> Error {
        Error::kernel(&self.path, cause)
    }

    /// Reads the kernel, whether or not it has sites.
    pub fn symbols(&self, options: &Options) -> Result<Kernel, Error> {
        let types = DebugFiles::new(self, options.debug_info.as_deref()).types(self)?;
        let reading = Reading { probing: self.probing, all_functions: options.all_functions, types };
        Kernel::read_for(&self.image, reading).map_err(|cause| self.error(cause))
    }

    /// Reads the kernel. It is an error if it has no sites.
    pub fn traceable(&self, options: &Options) -> Result<Kernel, Error> {
        let kernel = self.symbols(options)?;
        match kernel.capabilities().check(Capability::Sites) {
            Ok(()) => Ok(kernel),
            Err(_) => Err(self.error(guest::Error::NoSites)),
        }
    }

    /// Finds what the kernel supports, whether or not it has symbols.
    pub fn capabilities(&self) -> Result<Capabilities, Error> {
        Capabilities::of(&self.image).map_err(|cause| self.error(cause))
    }
}

fn find_scenario(name: &str) -> Result<&'static Scenario, Error> {
    SCENARIOS.iter().find(|scenario| scenario.name == name).ok_or_else(|| {
        let lines = SCENARIOS.iter().map(|scenario| format!("\n  {:<9}{}", scenario.name, scenario.about));
        Error::Usage(format!("the built-in kernel has no scenario '{name}'; it has:{}", lines.collect::<String>()))
    })
}

/// The name at each of `kernel`'s mcount sites that one of `patterns` matches, or at every site if there are none.
/// `with_init` adds the sites in text that is freed after boot.
pub fn traceable_functions(kernel: &Path, patterns: &[String], with_init: bool) -> Result<Vec<String>, Error> {
    Ok(traceable_sites(kernel, patterns, with_init)?.into_iter().map(|site| site.name).collect())
}

/// The function at an mcount site.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceableSite {
    /// The function's name.
    pub name: String,
    /// The function's [`Symbol::sympos`](guestgraph_graph::Symbol::sympos).
    pub sympos: Option<u32>,
    /// The function's link address.
    pub address: u64,
    /// If the function shares its name, the nearest one that does not. That is usually from the same source file.
    pub neighbour: Option<String>,
}

/// Does what [`traceable_functions`] does, and gives what tells functions of one name apart.
pub fn traceable_sites(kernel: &Path, patterns: &[String], with_init: bool) -> Result<Vec<TraceableSite>, Error> {
    traceable_sites_with(&Options { boot: with_init, ..Options::new(kernel) }, patterns)
}

/// Does the same for the kernel of `options`. It heeds their [`Options::boot`] and [`Options::debug_info`].
pub fn traceable_sites_with(options: &Options, patterns: &[String]) -> Result<Vec<TraceableSite>, Error> {
    let file = KernelFile::open(&options.kernel)?;
    let (mut kernel, with_init) = (file.traceable(options)?, options.boot);
    if (options.debug_info.is_some() || names_any_file(patterns))
        && let Some(lines) = LinePlan::new(options, &file, &kernel)?
    {
        lines.add_files(&mut kernel, &[]);
    }
    let init_sites = if with_init { kernel.init_sites() } else { &[] };
    let mut functions: Vec<_> = kernel.sites().iter().chain(init_sites).map(|site| site.function).collect();
    if !patterns.is_empty() {
        let matched = Candidates::new(&kernel, functions.clone(), with_init).matching(patterns)?;
        functions.retain(|function| matched.contains(function));
    }
    let all = kernel.functions();
    let unique: Vec<_> = all.iter().filter(|(_, function)| function.sympos().is_none()).map(|(id, _)| id).collect();
    let describe = |id: FunctionId| {
        let after = unique.partition_point(|&other| other < id);
        let around = unique[after.saturating_sub(1)..].iter().take(2);
        let nearest = around.min_by_key(|other| other.0.abs_diff(id.0)).filter(|_| all[id].sympos().is_some());
        TraceableSite {
            name: all[id].name().into(),
            sympos: all[id].sympos(),
            address: all[id].extent().start,
            neighbour: nearest.map(|&other| all[other].name().into()),
        }
    };
    Ok(functions.into_iter().map(describe).collect())
}

/// A function that has no probe at its entry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UntraceableFunction {
    /// The function's name.
    pub name: String,
    /// Why it has none, as the rest of a sentence that starts with the name.
    pub reason: String,
}

/// The functions that [`traceable_sites_with`] leaves out, or those of them that one of `patterns` matches.
pub fn untraceable_functions(options: &Options, patterns: &[String]) -> Result<Vec<UntraceableFunction>, Error> {
    let kernel = KernelFile::open(&options.kernel)?.symbols(options)?;
    let patterns = Vec::from_iter(patterns.iter().map(|text| Pattern::new(text)));
    let is_listed = |function: &Function| {
        (options.boot || kernel.text().contains(&function.extent().start))
            && (patterns.is_empty() || patterns.iter().any(|pattern| names_function(pattern, function, None)))
    };
    let describe = |(id, function): (FunctionId, &Function)| {
        Some(UntraceableFunction { name: function.name().into(), reason: kernel.why_unprobed(id)?.to_string() })
    };
    Ok(kernel.functions().iter().filter(|(_, function)| is_listed(function)).filter_map(describe).collect())
}

/// The events that `kernel` can give and that one of `patterns` matches, or all of its own if there are no patterns. A pattern
/// that matches none of its own is looked for in its modules.
pub fn traceable_events(kernel: &Path, patterns: &[String]) -> Result<Vec<String>, Error> {
    let file = KernelFile::open(kernel)?;
    let kernel = file.traceable(&Options::new(kernel))?;
    let own = event_names(&kernel);
    if patterns.is_empty() {
        return Ok(own);
    }
    let installed = file.image.release().and_then(|release| Modules::of(&file.image_path, &release).ok());
    let modules = ModuleFiles::new(installed.unwrap_or_default());
    let mut names = Vec::new();
    for pattern in patterns {
        let count = names.len();
        names.extend(own.iter().filter(|event| names_event(pattern, event, None)).cloned());
        if names.len() == count {
            names.extend(modules.find_events(&kernel, &own, pattern)?.into_iter().flat_map(|(_, events)| events));
        }
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}
