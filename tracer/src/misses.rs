//! Says at the end of a run which patterns selected nothing, and what the likely cause is.

use std::collections::BTreeMap;

use guestgraph_graph::Symbol;
use guestgraph_graph::pattern::{Pattern, glob, names_event, source_name};
use guestgraph_graph::text::printable;
use guestgraph_guest::{FunctionId, Kernel};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::code::Code;
use crate::modules::Modules;
use crate::plan::TraceSpec;
use crate::plan::matching::{explain_built_in, modules_with_file, names_function};

/// A message lists this many names, and counts the rest.
const MAX_LISTED: usize = 8;

/// The functions and events that have been selected at least once.
#[derive(Default)]
pub struct Selected {
    /// Indexed by [`FunctionId`].
    was_called: Vec<bool>,
    /// Their names are kept, because a module may be gone by the end of the run.
    functions: Vec<(FunctionId, Symbol)>,
    pub events: FxHashSet<String>,
    /// For each pid whose recording has been paused, whether such a task was seen while it was.
    pub paused_pids: BTreeMap<u32, bool>,
}

impl Selected {
    #[inline(always)]
    pub fn note_call(&mut self, function: FunctionId, code: &Code<'_>) {
        if self.was_called.get(function.index()) != Some(&true) {
            self.note_first_call(function, code);
        }
    }

    #[cold]
    fn note_first_call(&mut self, function: FunctionId, code: &Code<'_>) {
        self.add_function(function, code.untyped_symbol(function));
    }

    fn add_function(&mut self, function: FunctionId, symbol: Symbol) {
        self.was_called.resize(self.was_called.len().max(function.index() + 1), false);
        if !std::mem::replace(&mut self.was_called[function.index()], true) {
            self.functions.push((function, symbol));
        }
    }

    /// Takes what a lane has selected since the last such call.
    pub fn take_from(&mut self, lane: &mut Self) {
        lane.functions.drain(..).for_each(|(function, symbol)| self.add_function(function, symbol));
        self.events.extend(lane.events.drain());
        self.paused_pids.extend(lane.paused_pids.iter().filter(|&(_, &was_seen)| was_seen));
    }

    /// Returns those of `patterns` that match no function which was called.
    fn uncalled<'a>(&self, patterns: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
        // There can be thousands of plain names, which must not each take a pass over every function.
        let mut by_source_name = FxHashMap::<&str, Vec<&Symbol>>::default();
        for (_, symbol) in &self.functions {
            for name in symbol.names() {
                by_source_name.entry(source_name(name)).or_default().push(symbol);
            }
        }
        let was_called = |text: &str| {
            let pattern = Pattern::new(text);
            match pattern.literal() {
                Some(name) => {
                    by_source_name.get(source_name(name)).into_iter().flatten().any(|symbol| pattern.names(symbol))
                }
                None => self.functions.iter().any(|(_, symbol)| pattern.names(symbol)),
            }
        };
        patterns.filter(|text| !was_called(text)).collect()
    }
}

/// Quotes the first few of `names`, and counts the others.
fn list(names: &[impl AsRef<str>]) -> String {
    let quoted: Vec<String> =
        names.iter().take(MAX_LISTED).map(|name| format!("'{}'", printable(name.as_ref()))).collect();
    match names.len() - quoted.len() {
        0 => quoted.join(", "),
        others => format!("{} and {others} more", quoted.join(", ")),
    }
}

/// Returns a message for each kind of pattern in `spec` that has selected nothing.
pub fn describe(kernel: &Kernel, spec: &TraceSpec, selected: &Selected, modules: &Modules) -> Vec<String> {
    let mut unmatched = modules.unmatched_patterns(spec);
    let names_own_file = |pattern: &Pattern| {
        pattern.file().is_some()
            && kernel.functions().iter().any(|(_, function)| names_function(pattern, function, None))
    };
    unmatched.retain(|text| !names_own_file(&Pattern::new(text)));
    let mut messages: Vec<String> = unmatched
        .iter()
        .map(|text| format!("'{text}' never matched: {}", explain_unmatched(kernel, &Pattern::new(text), modules)))
        .collect();

    let patterns = [&spec.filter.roots, &spec.filter.only, &spec.standalone_calls].into_iter().flatten();
    let uncalled = selected.uncalled(patterns.filter(|pattern| !unmatched.contains(pattern)));
    if !uncalled.is_empty() {
        messages.push(format!(
            "no call of {} was recorded: it did not run, its caller has it inlined, or another filter left it out",
            list(&uncalled)
        ));
    }

    let has_occurred = |pattern: &str| selected.events.iter().any(|event| names_event(pattern, event));
    let absent: Vec<&String> = spec.events.iter().filter(|pattern| !has_occurred(pattern)).collect();
    if !absent.is_empty() {
        messages.push(format!("no event {} occurred while recording", list(&absent)));
    }

    let unseen = selected.paused_pids.iter().filter(|&(_, was_seen)| !was_seen);
    messages.extend(unseen.map(|(pid, _)| {
        format!("pausing pid {pid} changed nothing: there was no such task, or it made no traced call in that time")
    }));
    messages
}

/// Says why a pattern for a module matched no function.
fn explain_unmatched(kernel: &Kernel, pattern: &Pattern, modules: &Modules) -> String {
    if pattern.file().is_some() {
        return format!("its files are in modules that were not loaded: {}", list(&modules_with_file(kernel, pattern)));
    }
    let wanted = pattern.module().unwrap_or_default();
    let loaded: Vec<&str> = modules.names_so_far().collect();
    if let Some(module) = loaded.iter().find(|module| glob(wanted, module)) {
        return format!("{} was loaded, but has no such function; it may be misspelt, or inlined", printable(module));
    }
    if let Some(explanation) = explain_built_in(kernel, pattern) {
        return explanation;
    }
    let others = if loaded.is_empty() { String::new() } else { format!(", only {}", list(&loaded)) };
    format!("no module {wanted} was loaded{others}; it may be misspelt, or built in")
}
