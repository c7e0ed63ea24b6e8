//! Finds the functions or events that a pattern names, and explains why it names none.

use guestgraph_graph::pattern::{self, Pattern, glob, source_name};
use guestgraph_guest::events::{SYS_ENTER, SYS_EXIT, Syscall, syscall_events};
use guestgraph_guest::{Capability, Function, FunctionId, Kernel};
use guestgraph_wording::reword;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;

/// A module is taken to be built in if this many of the kernel's functions start with its name.
const MIN_FUNCTIONS_OF_BUILT_IN: usize = 8;

/// Says whether `pattern` matches one of the names of `function`, which is in `module`.
pub fn names_function(pattern: &Pattern, function: &Function, module: Option<&str>) -> bool {
    if pattern.file().is_some() {
        return function.file().is_some_and(|file| pattern.matches_file(file, module));
    }
    function.names().iter().any(|name| pattern.matches_at(name, function.sympos(), module))
}

/// Returns the modules that are known to have a source file which `pattern` names.
pub fn modules_with_file<'a>(kernel: &'a Kernel, pattern: &Pattern) -> Vec<&'a str> {
    let all = kernel.module_source_files().iter().filter(|_| pattern.file().is_some());
    let named = all.filter(|(module, files)| files.files().any(|file| pattern.matches_file(file, Some(module))));
    named.map(|(module, _)| module.as_str()).collect()
}

/// If the module of `pattern` is built into `kernel`, or seems to be, says so and what to write in its place.
pub fn explain_built_in(kernel: &Kernel, pattern: &Pattern) -> Option<String> {
    let module = pattern.module()?;
    let in_kernel = |pattern: &Pattern| {
        kernel.functions().iter().filter(|(_, function)| names_function(pattern, function, None)).count()
    };
    let by_prefix = Pattern::new(&format!("{}_*", module.trim_end_matches(['*', '_'])));
    let has_prefix = !module.starts_with('*') && in_kernel(&by_prefix) >= MIN_FUNCTIONS_OF_BUILT_IN;
    let bare = pattern.without_module();
    let is_wide = bare.to_string().starts_with('*');

    let certainty = if !module.starts_with('*') && kernel.built_in_modules().any(|name| glob(module, name)) {
        "is"
    } else if has_prefix || (!is_wide && in_kernel(&bare) > 0) {
        "may be"
    } else {
        return None;
    };
    let advice = match (is_wide, has_prefix) {
        (false, _) => format!("; try '{bare}'"),
        (true, true) => format!("; try '{by_prefix}'"),
        (true, false) => String::new(),
    };
    Some(format!("{module} {certainty} built into this kernel, where a function has no module{advice}"))
}

/// The functions that patterns may name.
pub struct Candidates<'a> {
    kernel: &'a Kernel,
    /// The functions that are not in `by_source_name` yet. A run with no patterns never needs that index.
    unindexed: Vec<FunctionId>,
    /// This index keeps thousands of plain names from each taking a pass over every function.
    by_source_name: FxHashMap<&'a str, Vec<FunctionId>>,
    allows_module_patterns: bool,
    has_init_text: bool,
}

impl<'a> Candidates<'a> {
    /// Takes the `functions` that patterns may name. `has_init_text` says whether those in init text are among them.
    pub fn new(kernel: &'a Kernel, functions: Vec<FunctionId>, has_init_text: bool) -> Self {
        Self {
            kernel,
            unindexed: functions,
            by_source_name: FxHashMap::default(),
            allows_module_patterns: false,
            has_init_text,
        }
    }

    /// Lets a pattern that names a module match nothing, since the module may be loaded later.
    pub fn allow_module_patterns(&mut self) {
        self.allows_module_patterns = true;
    }

    /// Returns the functions that one of `patterns` names. A pattern that names none is an error.
    pub fn matching(&mut self, patterns: &[String]) -> Result<FxHashSet<FunctionId>, Error> {
        let mut matched = FxHashSet::default();
        for text in patterns {
            self.build_index();
            let pattern = Pattern::new(text);
            let found = self.named_by(&pattern);
            let may_match_later = self.allows_module_patterns
                && match pattern.file() {
                    Some(_) => !modules_with_file(self.kernel, &pattern).is_empty(),
                    None => pattern.module().is_some(),
                };
            if found.is_empty() && !may_match_later {
                let explanation = self.explain_no_match(&pattern);
                return Err(Error::Usage(format!("no traceable function matches '{pattern}'{explanation}")));
            }
            matched.extend(found);
        }
        Ok(matched)
    }

    fn build_index(&mut self) {
        for id in self.unindexed.drain(..) {
            for name in self.kernel.functions()[id].names() {
                self.by_source_name.entry(source_name(name)).or_default().push(id);
            }
        }
    }

    fn named_by(&self, pattern: &Pattern) -> Vec<FunctionId> {
        let is_named = |id: &FunctionId| names_function(pattern, &self.kernel.functions()[*id], None);
        match pattern.literal() {
            Some(name) => {
                self.by_source_name.get(source_name(name)).into_iter().flatten().copied().filter(is_named).collect()
            }
            None => self.by_source_name.values().flatten().copied().filter(is_named).collect(),
        }
    }

    /// Returns the end of the message for a pattern that names no candidate.
    fn explain_no_match(&self, pattern: &Pattern) -> String {
        if pattern.file().is_some() {
            let mut files = self.kernel.functions().iter().filter_map(|(_, function)| function.file()).peekable();
            if files.peek().is_none() {
                return reword(
                    ": a source file can be named only with the kernel's DWARF; give `Options::debug_info` its vmlinux",
                )
                .into();
            }
            let advice = "; a path starts at the top of the tree. For a file of a module, try '@FILE[MODULE]'";
            return pattern.suggest(files) + advice;
        }
        let built_in = explain_built_in(self.kernel, pattern);
        if pattern.module().is_some()
            && self.kernel.banner().is_some()
            && let Err(missing) = self.kernel.capabilities().check(Capability::Modules)
        {
            let built_in = built_in.map(|explanation| format!(". Besides, {explanation}")).unwrap_or_default();
            return format!(": modules cannot be traced, because {}; {}{built_in}", missing.reason, missing.fix);
        }
        if let Some(explanation) = built_in {
            return format!(": {explanation}");
        }
        if pattern.module().is_some() {
            return ": a module's functions are not in the kernel's image. \
                    They are found as the module loads, by a run that has probes in a Linux"
                .into();
        }
        let namesakes = self.named_by(&pattern.without_sympos());
        if let Some(last) = namesakes.iter().filter_map(|&id| self.kernel.functions()[id].sympos()).max() {
            return format!(": the last traceable function of that name is #{last}");
        }
        for (id, function) in self.kernel.functions().iter() {
            let Some(name) = function.names().iter().find(|name| pattern.matches_at(name, function.sympos(), None))
            else {
                continue;
            };
            if !self.has_init_text && !self.kernel.text().contains(&function.extent().start) {
                let reason = reword("is in init text, which is freed before recording begins; use `Options::boot`");
                return format!(": {name} {reason}");
            }
            let Some(reason) = self.kernel.why_unprobed(id) else { continue };
            let advice = match self.kernel.special_code(id) {
                Some(_) => "",
                None => reword("; trace its caller, or attach a branch tracer with `Options::branches`"),
            };
            return format!(": {name} {reason}{advice}");
        }
        let suggestion = pattern.suggest(self.by_source_name.keys().copied());
        let advice = reword(
            "; it may have been inlined, and `traceable_functions` shows what is there. \
             In a module, name it as 'NAME[MODULE]'",
        );
        suggestion + advice
    }
}

fn without_system(event: &str) -> Option<&str> {
    event.split_once(':').map(|(_, name)| name)
}

/// Says whether `pattern` names `event`, which `module` defines.
pub fn names_event(pattern: &str, event: &str, module: Option<&str>) -> bool {
    let is_in_module = || match pattern.find('[') {
        Some(start) => Pattern::new(&pattern[start..]).matches("", module),
        None => true,
    };
    pattern::names_event(pattern, event) && is_in_module()
}

/// The names of the events at the start and at the end of `syscall`, if it has its own.
pub fn syscall_event_names(syscall: &Syscall) -> Option<[String; 2]> {
    syscall.parameters.as_ref()?;
    Some(syscall_events(&syscall.name))
}

/// The sorted names of the kernel's own events that can be recorded.
pub fn event_names(kernel: &Kernel) -> Vec<String> {
    let has = |event| kernel.capabilities().check(Capability::Event(event)).is_ok();
    let tracepoints = kernel.tracepoints().into_iter().flat_map(|tracepoints| &tracepoints.all);
    let mut names = Vec::from_iter(
        tracepoints.filter(|tracepoint| tracepoint.can_be_probed()).map(|tracepoint| tracepoint.name.clone()),
    );
    names.extend([SYS_ENTER, SYS_EXIT].into_iter().filter(|&event| has(event)).map(String::from));
    let described = kernel.syscalls().into_iter().flat_map(|syscalls| syscalls.described());
    let edges = 1 + usize::from(has(SYS_EXIT));
    names.extend(
        described
            .filter_map(|(_, syscall)| syscall_event_names(syscall))
            .flat_map(|names| names.into_iter().take(edges)),
    );
    names.sort_unstable();
    names
}

/// Fails if one of `patterns` names no event of the kernel's or among `in_modules`, and can name none of another module's.
pub fn check_events(kernel: &Kernel, patterns: &[String], in_modules: &[String]) -> Result<(), Error> {
    if patterns.is_empty() {
        return Ok(());
    }
    let known = event_names(kernel);
    for pattern in patterns {
        let is_of_other_system = || {
            let system = pattern.split_once([':', '/']).map(|(system, _)| format!("{system}:*"));
            system.is_some_and(|system| !known.iter().any(|event| pattern::names_event(&system, event)))
        };
        let may_be_in_module = || {
            let can_read_modules = kernel.can_trace_modules() && kernel.tracepoints().is_some();
            can_read_modules && (pattern.contains('[') || is_of_other_system())
        };
        let is_known = known.iter().any(|event| names_event(pattern, event, None))
            || in_modules.iter().any(|event| pattern::names_event(pattern, event));
        if !is_known && !may_be_in_module() {
            return Err(Error::Usage(explain_no_event(kernel, &known, pattern)));
        }
    }
    Ok(())
}

/// Returns the message for a pattern that names none of the `known` events.
pub fn explain_no_event(kernel: &Kernel, known: &[String], pattern: &str) -> String {
    format!(
        "no event matches '{pattern}'{}",
        why_no_event(kernel, &Vec::from_iter(known.iter().map(String::as_str)), pattern)
    )
}

fn why_no_event(kernel: &Kernel, known: &[&str], pattern: &str) -> String {
    for (event, missing) in kernel.capabilities().missing_events() {
        if pattern::names_event(pattern, event) {
            return format!(": {event} is off, because {}; {}", missing.reason, missing.fix);
        }
    }
    for name in kernel.syscalls().iter().flat_map(|syscalls| &syscalls.unprobed) {
        if syscall_events(name).iter().any(|event| pattern::names_event(pattern, event)) {
            return format!(": the events of {name} are off, because its function has no entry site");
        }
    }
    let is_of_syscall =
        ["syscalls:", "syscalls/", "sys_enter_", "sys_exit_"].iter().any(|start| pattern.starts_with(start));
    let needed = if is_of_syscall { Capability::SyscallTypes } else { Capability::Tracepoints };
    if let Err(missing) = kernel.capabilities().check(needed) {
        return format!(": {}; {}", missing.reason, missing.fix);
    }
    let short_names = known.iter().filter_map(|event| without_system(event));
    let suggestion = Pattern::new(pattern).suggest(known.iter().copied().chain(short_names));
    let hint = reword("`traceable_events` shows this kernel's");
    format!("{suggestion}; {hint}")
}
