//! Looks into the files of a kernel's modules before any is loaded, so that mistakes about them show before the boot.

use guestgraph_graph::pattern::{Pattern, glob};
use guestgraph_guest::{Kernel, ModuleFile};
use guestgraph_rootfs::modules::Modules;
use guestgraph_tracer::{explain_no_event, names_event};

use crate::Error;

pub struct ModuleFiles(Modules);

impl ModuleFiles {
    pub fn new(modules: Modules) -> Self {
        Self(modules)
    }

    /// The names of the modules that `pattern`, for functions or for events, is limited to.
    pub fn named_by(&self, pattern: &str) -> Vec<&str> {
        let pattern = Pattern::new(pattern);
        self.0.names().filter(|name| pattern.module().is_some_and(|wanted| glob(wanted, name))).collect()
    }

    /// Returns the contents of a module, unless they cannot be read.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        self.0.read(name).inspect_err(|error| tracing::debug!("{error}")).ok()
    }

    /// Finds the events that `pattern` names in modules, by module. It is an error if there are none, unless the pattern names a
    /// module that has no file here. `own` are the kernel's own events.
    ///
    /// Unpacking every module takes seconds, so that is done only if those that are named like the event have nothing.
    pub fn find_events(
        &self,
        kernel: &Kernel,
        own: &[String],
        pattern: &str,
    ) -> Result<Vec<(String, Vec<String>)>, Error> {
        let mut seen = own.to_vec();
        let mut search = |names: &[&str]| {
            let mut found = Vec::new();
            for &name in names.iter().filter(|_| kernel.tracepoints().is_some()) {
                let tracepoints =
                    self.read(name).and_then(|bytes| Some(ModuleFile::parse(&bytes)?.tracepoints(kernel)));
                let usable = tracepoints.into_iter().flatten().filter(|tracepoint| tracepoint.can_be_probed());
                let (events, others): (Vec<_>, Vec<_>) =
                    usable.map(|tracepoint| tracepoint.name).partition(|event| names_event(pattern, event, Some(name)));
                seen.extend(others);
                found.extend((!events.is_empty()).then(|| (name.to_owned(), events)));
            }
            found
        };

        let found = if pattern.contains('[') {
            let named = self.named_by(pattern);
            if named.is_empty() && kernel.can_trace_modules() && kernel.tracepoints().is_some() {
                return Ok(Vec::new());
            }
            search(&named)
        } else {
            let start = pattern.split([':', '/', '*', '?']).next().unwrap_or_default();
            let is_of_own_system =
                own.iter().any(|event| event.split(':').next() == Some(start)) && start.len() < pattern.len();
            let is_alike = |name: &&str| !start.is_empty() && (name.starts_with(start) || start.starts_with(name));
            let (alike, others): (Vec<_>, Vec<_>) = self.0.names().partition(is_alike);
            match search(&alike) {
                found if found.is_empty() && !is_of_own_system => search(&others),
                found => found,
            }
        };
        if found.is_empty() {
            let advice = if pattern.contains('[') || kernel.tracepoints().is_none() {
                ""
            } else {
                ". In a module that is not among its files, name it as 'EVENT[MODULE]'"
            };
            return Err(Error::Usage(explain_no_event(kernel, &seen, pattern) + advice));
        }
        Ok(found)
    }
}
