//! Checks before anything boots that each expression to be fetched can be read somewhere.

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::btf::TypeIndex;
use guestgraph_guest::events::{SYS_ENTER, SYS_EXIT, Tracepoint};
use guestgraph_guest::{Function, FunctionId, Functions};
use guestgraph_values::{EventSource, Problem, Reads, Request, Scope};

use super::matching::{names_event, names_function, syscall_event_names};

/// Gathers how one request fares at each function and event that its pattern names.
pub struct RequestCheck<'r> {
    request: &'r Request,
    pattern: Pattern,
    /// The name of each of those, and the problems there.
    outcomes: Vec<(String, Vec<Problem>)>,
}

impl<'r> RequestCheck<'r> {
    /// Starts a check that has tried nothing.
    pub fn new(request: &'r Request) -> Self {
        Self { request, pattern: Pattern::new(&request.pattern), outcomes: Vec::new() }
    }

    /// How many functions and events the pattern has named so far.
    pub fn len(&self) -> usize {
        self.outcomes.len()
    }

    /// Whether the pattern has named nothing so far.
    pub fn is_empty(&self) -> bool {
        self.outcomes.is_empty()
    }

    /// Tries the functions among `candidates` that the pattern names. `types` has their prototypes.
    pub fn try_functions(
        &mut self,
        scope: &Scope<'_>,
        types: Option<&TypeIndex>,
        functions: &Functions,
        candidates: impl Iterator<Item = FunctionId>,
        module: Option<&str>,
    ) {
        let mut reads = Reads::new(0, scope.kernel.arch().data_model());
        for id in candidates {
            let function: &Function = &functions[id];
            if names_function(&self.pattern, function, module) {
                let prototype = types.and_then(|types| types.of_function(function));
                let syscall =
                    scope.kernel.syscalls().filter(|_| module.is_none()).and_then(|syscalls| syscalls.entry(id));
                let values =
                    scope.call_values(function.name(), prototype.as_ref(), syscall, false, &[self.request], &mut reads);
                self.outcomes.push((function.name().into(), values.problems));
            }
        }
    }

    fn try_event(&mut self, scope: &Scope<'_>, name: &str, source: EventSource<'_>, module: Option<&str>) {
        if names_event(&self.request.pattern, name, module) {
            let values =
                scope.event_values(name, source, &[self.request], &mut Reads::new(0, scope.kernel.arch().data_model()));
            self.outcomes.push((name.into(), values.problems));
        }
    }

    /// Tries those of `tracepoints` that the pattern names.
    pub fn try_tracepoints(&mut self, scope: &Scope<'_>, tracepoints: &[Tracepoint], module: Option<&str>) {
        for tracepoint in tracepoints.iter().filter(|tracepoint| tracepoint.can_be_probed()) {
            self.try_event(scope, &tracepoint.name, EventSource::Tracepoint(&[]), module);
        }
    }

    /// Tries the kernel's own events that the pattern names.
    pub fn try_kernel_events(&mut self, scope: &Scope<'_>) {
        self.try_tracepoints(scope, scope.kernel.tracepoints().map_or(&[], |tracepoints| &tracepoints.all), None);
        let Some(syscalls) = scope.kernel.syscalls() else { return };
        self.try_event(scope, SYS_ENTER, EventSource::AnySyscallEntry(&syscalls.entries[0]), None);
        self.try_event(scope, SYS_EXIT, EventSource::AnySyscallExit, None);
        for (_, syscall) in syscalls.described() {
            let sources = [EventSource::SyscallEntry(syscall), EventSource::SyscallExit(syscall)];
            for (name, source) in syscall_event_names(syscall).into_iter().flatten().zip(sources) {
                self.try_event(scope, &name, source, None);
            }
        }
    }

    /// Returns what the user should know, or else the mistake in an expression that can be read nowhere.
    pub fn finish(self) -> Result<Vec<String>, String> {
        let mut notices = Vec::new();
        for text in self.request.expressions() {
            let own = |is_assumption| {
                let all = self
                    .outcomes
                    .iter()
                    .flat_map(|(place, problems)| problems.iter().map(move |problem| (place, problem)));
                all.filter(move |(_, problem)| problem.expression == text && problem.is_assumption == is_assumption)
            };
            let (failures, places) = (own(false).count(), self.outcomes.len());
            // A place that has the name which the expression starts from says more about what is wrong with it.
            if let Some((place, problem)) =
                own(false).min_by_key(|(_, problem)| problem.message.starts_with("there is no param"))
            {
                if failures == places {
                    let others = if places > 1 {
                        format!(" (or at the {} others that match)", places - 1)
                    } else {
                        String::new()
                    };
                    return Err(format!("cannot fetch '{text}' at {place}{others}: {}", problem.message));
                }
                notices.push(format!(
                    "'{text}' is not fetched at {failures} of the {places} places that match '{}'; at {place}, {}",
                    self.pattern, problem.message
                ));
            }
            notices.extend(own(true).next().map(|(_, problem)| problem.message.clone()));
        }
        Ok(notices)
    }
}
