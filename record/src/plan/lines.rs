//! The part of a plan that gives a trace its source lines, and patterns their source files.

use std::path::Path;

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::{Function, Kernel, SourceFiles};
use guestgraph_lines::{Dwarf, IsRecorded, Object, Sources};
use guestgraph_rootfs::modules::Modules;
use guestgraph_tracer::names_function;
use guestgraph_values::Request;

use super::environment::modules_at_hand;
use crate::debug_info::DebugFiles;
use crate::kernel_file::KernelFile;
use crate::{Error, Filter, Options};

/// An installed module's path has this before that of its source.
const INSTALLED_PREFIX: &str = "/kernel/";

pub struct LinePlan {
    kernel: Object,
    files: DebugFiles,
    modules: Modules,
}

impl LinePlan {
    /// Returns `None` if the kernel's DWARF is not at hand, or is not wanted.
    pub fn new(options: &Options, file: &KernelFile, kernel: &Kernel) -> Result<Option<Self>, Error> {
        let files = DebugFiles::new(file, options.debug_info.as_deref());
        let found = if options.no_lines { None } else { files.kernel(file, kernel)? };
        let Some(object) = found else { return Ok(None) };
        Ok(Some(Self { kernel: object, files, modules: modules_at_hand(options, file)? }))
    }

    /// Tells `kernel` the files of its functions, and of those in the modules that one of `patterns` may name by their file.
    pub fn add_files(&self, kernel: &mut Kernel, patterns: &[String]) {
        let files_of = |object: &Object| SourceFiles::from_iter(object.files());
        kernel.set_source_files(&files_of(&self.kernel));
        let patterns =
            Vec::from_iter(patterns.iter().map(|text| Pattern::new(text)).filter(|pattern| pattern.file().is_some()));
        for name in
            self.modules.names().filter(|name| patterns.iter().any(|pattern| self.may_be_in_module(pattern, name)))
        {
            if let Some(module) = self.files.module(&self.modules, name, self.kernel.dwarf(), kernel.arch()) {
                kernel.add_module_source_files(name, files_of(&module));
            }
        }
    }

    /// To read every module would take minutes, so one of the kernel's own is read only if its directory fits the pattern.
    fn may_be_in_module(&self, pattern: &Pattern, name: &str) -> bool {
        if pattern.module().is_some() {
            return pattern.allows_module(Some(name));
        }
        let directory = self
            .modules
            .path(name)
            .and_then(Path::parent)
            .map(|path| format!("{}/", path.display()))
            .unwrap_or_default();
        let root = format!("{}/", self.kernel.dwarf().root());
        let in_tree = directory.split_once(INSTALLED_PREFIX).filter(|(before, _)| before.contains("lib/modules/"));
        let Some(directory) = in_tree.map(|(_, rest)| rest).or_else(|| directory.strip_prefix(&root)) else {
            return true;
        };
        let start = pattern.file().and_then(|file| file.split(['*', '?']).next()).unwrap_or_default();
        !start.is_empty() && (directory.starts_with(start) || start.starts_with(directory))
    }

    /// `filter` is `None` if it can change while the guest runs.
    pub fn into_sources(self, kernel: &Kernel, filter: Option<&Filter>) -> Sources {
        let (Self { kernel: object, files, modules }, arch) = (self, kernel.arch());
        let load = move |name: &str, kernel: &Dwarf| files.module(&modules, name, kernel, arch);
        Sources::new(object, Box::new(load), is_recorded(filter))
    }
}

/// Returns the test of whether the filter is sure to record a call that a recorded function makes.
fn is_recorded(filter: Option<&Filter>) -> IsRecorded {
    let parse = |patterns: &[String]| Vec::from_iter(patterns.iter().map(|text| Pattern::new(text)));
    let lists =
        filter.filter(|filter| filter.depth.is_none()).map(|filter| (parse(&filter.only), parse(&filter.hidden)));
    // The functions that this is asked about do not know their files.
    let lists = lists.filter(|(_, hidden)| hidden.iter().all(|pattern| pattern.file().is_none()));
    Box::new(move |function: &Function, module: Option<&str>| {
        let names_it = |patterns: &[Pattern]| patterns.iter().any(|pattern| names_function(pattern, function, module));
        lists.as_ref().is_some_and(|(only, hidden)| (only.is_empty() || names_it(only)) && !names_it(hidden))
    })
}

pub fn names_any_file(patterns: &[String]) -> bool {
    patterns.iter().any(|text| Pattern::new(text).file().is_some())
}

/// Returns every pattern for functions that the run starts with.
pub fn function_patterns(options: &Options, subscribed: &[String]) -> Vec<String> {
    let Filter { roots, only, hidden, .. } = &options.filter;
    let of_requests = options.fetch.iter().filter_map(|text| Some(Request::parse(text).ok()?.pattern));
    [roots, only, hidden, subscribed].into_iter().flatten().cloned().chain(of_requests).collect()
}
