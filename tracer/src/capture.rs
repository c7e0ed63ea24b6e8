//! Plans the values of the functions that are traced, and gives their probes the recipes for them.

use std::ops::Range;
use std::sync::Arc;

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::FunctionId;
use guestgraph_guest::btf::TypeId;
use guestgraph_values::{CallValues, Problem, ReadId, Reads, Request, Scope, SyscallReturns};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::code::{Code, RunningFunction};
use crate::order::Core;
use crate::plan::TaskMark;
use crate::plan::matching::{names_event, names_function};
use crate::recipes::{ExitKind, Fetch, Needs, ValueCapture};
use crate::target::Target;

/// What is fetched for the calls of one function.
#[derive(Default)]
pub struct CallPlan {
    pub values: CallValues,
    /// The words of its arguments, if those are recorded.
    arguments: Vec<Fetch>,
}

/// The plans that functions share, by their prototype.
type SharedPlans = FxHashMap<Option<TypeId>, Arc<CallPlan>>;

pub struct Capture<'k> {
    pub settings: ValueCapture,
    requests: Vec<(Pattern, &'k Request)>,
    pub reads: Reads,
    /// Indexed by [`FunctionId`]. A function has a plan from the time that it is first traced.
    plans: Vec<Option<Arc<CallPlan>>>,
    /// This is set once a system call's arguments are recorded.
    pub syscall_returns: Option<SyscallReturns>,
    /// What has to be read at the returns of all functions together.
    return_reads: Vec<ReadId>,
    /// Whether any exit can be that of a function for which some of those are read.
    any_exit_follows_fetch: bool,
    /// The expressions that can be read somewhere, and for the others what was wrong with them first.
    usable: FxHashSet<String>,
    problems: FxHashMap<String, String>,
}

impl<'k> Capture<'k> {
    pub fn new(settings: ValueCapture, requests: &'k [Request], reads: Reads) -> Self {
        Self {
            settings,
            requests: requests.iter().map(|request| (Pattern::new(&request.pattern), request)).collect(),
            reads,
            plans: Vec::new(),
            syscall_returns: None,
            return_reads: Vec::new(),
            any_exit_follows_fetch: false,
            usable: FxHashSet::default(),
            problems: FxHashMap::default(),
        }
    }

    /// Says whether any call can have values.
    fn is_on(&self) -> bool {
        self.settings.arguments || !self.requests.is_empty()
    }

    #[inline]
    pub fn plan(&self, function: FunctionId) -> Option<&CallPlan> {
        self.plans.get(function.index())?.as_deref()
    }

    pub fn requests_for_event(&self, event: &str, module: Option<&str>) -> Vec<&'k Request> {
        let all = self.requests.iter().map(|&(_, request)| request);
        all.filter(|request| names_event(&request.pattern, event, module)).collect()
    }

    /// Notes which expressions of `requests` can be read at `place`.
    pub fn note_outcome(&mut self, place: &str, requests: &[&Request], problems: &[Problem]) {
        for text in requests.iter().flat_map(|request| request.expressions()) {
            match problems.iter().find(|problem| problem.expression == text && !problem.is_assumption) {
                Some(problem) => {
                    _ = self.problems.entry(text.into()).or_insert_with(|| format!("at {place}, {}", problem.message))
                }
                None => _ = self.usable.insert(text.into()),
            }
        }
    }

    /// Returns a message for each expression that no probe has been set to read.
    pub fn misses(&self) -> impl Iterator<Item = String> {
        self.requests.iter().flat_map(move |(pattern, request)| {
            request.expressions().filter(|&text| !self.usable.contains(text)).map(move |text| {
                let unmatched = || format!("nothing that was recorded matches '{pattern}'");
                format!("'{text}' was never fetched: {}", self.problems.get(text).cloned().unwrap_or_else(unmatched))
            })
        })
    }

    fn make_plan(&mut self, code: &Code<'k>, found: &RunningFunction<'_>, shared: &mut SharedPlans) -> Arc<CallPlan> {
        let scope = code.scope(found.module);
        let module = found.module.map(|loaded| loaded.module.name.as_str());
        let matching = self.requests.iter().filter(|(pattern, _)| names_function(pattern, found.function, module));
        let requests: Vec<&Request> = matching.map(|&(_, request)| request).collect();
        if requests.is_empty() && !self.settings.arguments {
            return shared.entry(None).or_default().clone();
        }
        let name = found.function.name();
        let types = code.own_types(found.module);
        let prototype_id = types.and_then(|types| types.prototype_id(found.function));
        let syscall = code.kernel.syscalls().and_then(|syscalls| syscalls.entry(found.id));
        let can_share = requests.is_empty() && syscall.is_none() && !CallValues::depend_on_name(name);
        if let Some(plan) = shared.get(&prototype_id).filter(|_| can_share) {
            return plan.clone();
        }

        let prototype = types.zip(prototype_id).and_then(|(types, id)| types.prototype(id));
        let values =
            scope.call_values(name, prototype.as_ref(), syscall, self.settings.arguments, &requests, &mut self.reads);
        self.note_outcome(name, &requests, &values.problems);
        self.note_return_reads(&scope, &values, module.is_some());

        let mut arguments = Vec::new();
        if self.settings.arguments {
            let arch = code.kernel.arch();
            let ends =
                prototype.iter().flat_map(|prototype| &prototype.parameters).map(|parameter| parameter.words.end);
            let stack_words = ends.max().unwrap_or(0).saturating_sub(arch.argument_count());
            arguments.extend((0..arch.argument_count() as u8).map(Fetch::Argument));
            arguments.extend((0..stack_words).map(|index| Fetch::Stack(arch.stack_argument_offset(index))));
        }
        let plan = Arc::new(CallPlan { values, arguments });
        if can_share {
            shared.insert(prototype_id, plan.clone());
        }
        plan
    }

    fn note_return_reads(&mut self, scope: &Scope<'_>, values: &CallValues, is_in_module: bool) {
        if values.syscall.is_some() && self.syscall_returns.is_none() {
            self.syscall_returns = SyscallReturns::new(scope, &mut self.reads);
        }
        for read in &values.return_reads {
            // Which exits a module's function can reach is not known.
            self.any_exit_follows_fetch |= is_in_module;
            if !self.return_reads.contains(read) {
                self.return_reads.push(*read);
            }
        }
    }

    fn exit_needs(&self, kind: ExitKind) -> Needs {
        let mut needs = Needs { rereads_task: kind.follows_rename, ..Needs::default() };
        // A jump into text that is never probed has no result yet.
        if kind.is_return {
            needs.fetches.extend(self.settings.results.then_some(Fetch::Result));
            needs.reads.extend(self.syscall_returns.map(|returns| returns.switch));
            if kind.follows_fetch || self.any_exit_follows_fetch {
                needs.reads.extend(&self.return_reads);
            }
        }
        needs.fetches.extend(self.settings.exit_sites.then_some(Fetch::Site));
        needs
    }
}

/// Sets the recipe in the rule of each of `functions`, which are the kernel's or one module's. Returns whether that has changed
/// the recipes of exits too, so that all of those have to be armed again.
pub fn prepare_calls<T: Target>(core: &mut Core<'_, T>, functions: Range<u32>) -> bool {
    let Core { target, table, recorder, .. } = core;
    let (code, capture, events) = recorder.plans_mut();
    let mut shared = SharedPlans::default();
    // Functions that share a plan share a recipe, which is slow to look up.
    let mut recipes = FxHashMap::default();
    for id in functions.map(FunctionId) {
        let rule = table.rule(id);
        let needs_plan = capture.is_on() && rule.is_traced();
        // A new task may have the address of one that has exited.
        let rereads_task = rule.mark == Some(TaskMark::Started);
        if !needs_plan && !rule.has_events && !rereads_task {
            continue;
        }
        let Some(found) = code.function(id) else { continue };
        if needs_plan && capture.plan(id).is_none() {
            let plan = capture.make_plan(code, &found, &mut shared);
            capture.plans.resize(capture.plans.len().max(id.index() + 1), None);
            capture.plans[id.index()] = Some(plan);
        }

        let plan = capture.plans.get(id.index()).cloned().flatten().filter(|_| needs_plan);
        let key = (plan.as_ref().map(Arc::as_ptr), rereads_task, rule.has_events.then_some(id));
        let recipe = *recipes.entry(key).or_insert_with(|| {
            let mut needs = Needs { rereads_task, ..Needs::default() };
            if let Some(plan) = &plan {
                needs.fetches.clone_from(&plan.arguments);
                plan.values.at_entry.iter().for_each(|reader| reader.add_reads(&mut needs.reads));
            }
            events.add_reads_at_entry(id, &mut needs.reads);
            table.recipes_mut().add(target, &mut capture.reads, needs)
        });
        table.policy_mut().rules[id.index()].recipe = recipe;
    }

    let mut has_changed = false;
    for kind in ExitKind::all() {
        let needs = capture.exit_needs(kind);
        let recipe = table.recipes_mut().add(target, &mut capture.reads, needs);
        has_changed |= table.recipes_mut().set_for_exit(kind, recipe);
    }
    has_changed
}
