//! Works out what a call of each function means under a [`TraceSpec`].

use guestgraph_graph::pattern::{Pattern, source_name};
use guestgraph_guest::{Function, FunctionId, Kernel, Site, linux};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::matching::{Candidates, names_function};
use super::{ArmWhen, RunSettings, TraceSpec};
use crate::{Error, RecipeId};

/// What a call of some function says about the calling task. Such a function is watched whatever the filter says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskMark {
    /// The task is new, and this is its first call.
    Started,
    /// The task is exiting, and will not run again after its next context switch.
    Exiting,
    /// A context switch has just led to the task.
    SwitchedIn,
}

impl TaskMark {
    fn of(function: &Function) -> Option<Self> {
        function.names().iter().find_map(|name| match name.as_str() {
            linux::TASK_BIRTH => Some(Self::Started),
            linux::TASK_DEATH => Some(Self::Exiting),
            // The compiler often makes a clone of this one, with a suffix such as `.isra.0`.
            name if source_name(name) == linux::TASK_RESUMES => Some(Self::SwitchedIn),
            _ => None,
        })
    }
}

/// What a call of one function means.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rule {
    /// Whether the call begins a subtree, in which the calls that it makes are recorded.
    pub is_root: bool,
    /// Whether the call appears in the trace when it is a root or inside one.
    pub is_shown: bool,
    /// Whether the call appears wherever it is made. That does not make the calls inside it appear.
    pub is_standalone: bool,
    /// Whether the call gets a frame even where it does not appear, for the stacks of waits and wake-ups.
    pub is_followed: bool,
    /// Whether a probe sees the call. Otherwise only a branch record can.
    pub is_probed: bool,
    /// Whether a call can end without passing an exit site. A trap then swaps its return address. An inline probe cannot, so
    /// there the end of the call may be inferred.
    pub has_unseen_return: bool,
    /// Whether only interrupts call the function.
    pub is_interrupt_only: bool,
    /// What the call says about its task.
    pub mark: Option<TaskMark>,
    /// Whether events are wanted at its entry. This is set only as the guest runs, and so is the next field.
    pub has_events: bool,
    /// What its entry fetches.
    pub recipe: RecipeId,
}

impl Rule {
    /// Says whether the call opens a frame even outside any other.
    #[inline(always)]
    pub fn begins_recording(self) -> bool {
        self.is_root || self.is_standalone || self.is_followed
    }

    /// Says whether the call can open a frame, whose return must then be seen.
    pub fn is_traced(self) -> bool {
        self.begins_recording() || self.is_shown
    }

    /// Says when the function's entry probe has to be armed. `follows_all_tasks` is set if tasks matter that may never
    /// make a recorded call.
    pub fn arm_entry_when(self, is_focused: bool, follows_all_tasks: bool) -> ArmWhen {
        if self.begins_recording() {
            return ArmWhen::Always;
        }
        match self.mark {
            Some(TaskMark::SwitchedIn) if is_focused || !follows_all_tasks => ArmWhen::InsideCall,
            Some(_) if follows_all_tasks => ArmWhen::Always,
            Some(_) => ArmWhen::OnceStarted,
            None if self.is_shown => ArmWhen::InsideCall,
            None => ArmWhen::Never,
        }
    }
}

/// Which of a [`TraceSpec`]'s lists of patterns name a function.
struct Matches {
    roots: bool,
    only: bool,
    hidden: bool,
    standalone: bool,
}

impl Matches {
    fn rule(self, spec: &TraceSpec) -> Rule {
        let is_shown = (self.only || spec.filter.only.is_empty()) && !self.hidden;
        let is_root = if spec.filter.roots.is_empty() { is_shown } else { self.roots };
        Rule {
            is_root,
            is_shown,
            is_standalone: self.standalone,
            is_followed: spec.follows_every_call(),
            ..Rule::default()
        }
    }
}

/// The rules for the kernel's own functions.
pub struct KernelRules {
    /// Indexed by [`FunctionId`].
    pub rules: Vec<Rule>,
    /// Whether there are root patterns, and each of them names a function that is probed.
    pub is_focused: bool,
}

impl KernelRules {
    /// Makes the rules, given the `sites` that have probes. A pattern that names no function is an error.
    pub fn new(kernel: &Kernel, sites: &[Site], spec: &TraceSpec, settings: RunSettings) -> Result<Self, Error> {
        let functions = kernel.functions();
        let mut rules = vec![Rule::default(); functions.count()];
        for site in sites {
            rules[site.function.index()].is_probed = true;
        }
        let is_present =
            |id: FunctionId| settings.has_init_text || kernel.text().contains(&functions[id].extent().start);
        let is_real = |id: FunctionId| kernel.special_code(id).is_none() && is_present(id);
        let is_probed = |id: FunctionId| rules[id.index()].is_probed;

        let sees_unprobed = settings.has_guest_branches || !settings.has_probes;
        let nameable = functions.iter().map(|(id, _)| id).filter(|&id| is_probed(id) || (sees_unprobed && is_real(id)));
        let mut candidates = Candidates::new(kernel, nameable.collect(), settings.has_init_text);
        if settings.has_probes && kernel.can_trace_modules() {
            candidates.allow_module_patterns();
        }
        let only = candidates.matching(&spec.filter.only)?;
        let hidden = candidates.matching(&spec.filter.hidden)?;
        let standalone = candidates.matching(&spec.standalone_calls)?;

        let mut roots = FxHashSet::default();
        let mut is_focused = !spec.filter.roots.is_empty();
        for pattern in &spec.filter.roots {
            let mut found = candidates.matching(std::slice::from_ref(pattern))?;
            if found.is_empty() || found.iter().any(|&id| is_probed(id)) {
                // A glob that happens to catch some functions with no site must not make the whole run a stepped one.
                found.retain(|&id| is_probed(id));
            } else {
                is_focused = false;
            }
            roots.extend(found);
        }

        for ((id, function), rule) in functions.iter().zip(&mut rules) {
            if rule.is_probed || is_real(id) {
                let matches = Matches {
                    roots: roots.contains(&id),
                    only: only.contains(&id),
                    hidden: hidden.contains(&id),
                    standalone: standalone.contains(&id),
                };
                *rule = Rule {
                    is_probed: rule.is_probed,
                    is_followed: rule.is_probed && spec.follows_every_call(),
                    is_interrupt_only: kernel.is_irq_text(function.extent().start),
                    mark: TaskMark::of(function),
                    ..matches.rule(spec)
                };
            }
        }
        for function in kernel.exits().into_iter().flat_map(|exits| exits.with_unseen_returns()) {
            rules[function.index()].has_unseen_return = true;
        }
        Ok(Self { rules, is_focused })
    }
}

/// Gives the rules for one module's functions, which have neither marks nor events.
pub struct ModuleRules<'a> {
    spec: &'a TraceSpec,
    module: &'a str,
    roots: Vec<Pattern>,
    only: Vec<Pattern>,
    hidden: Vec<Pattern>,
    standalone: Vec<Pattern>,
}

impl<'a> ModuleRules<'a> {
    pub fn new(spec: &'a TraceSpec, module: &'a str) -> Self {
        let parse = |patterns: &[String]| patterns.iter().map(|pattern| Pattern::new(pattern)).collect();
        Self {
            spec,
            module,
            roots: parse(&spec.filter.roots),
            only: parse(&spec.filter.only),
            hidden: parse(&spec.filter.hidden),
            standalone: parse(&spec.standalone_calls),
        }
    }

    pub fn rule(&self, function: &Function) -> Rule {
        let names_it = |pattern: &Pattern| names_function(pattern, function, Some(self.module));
        let matches = Matches {
            roots: self.roots.iter().any(names_it),
            only: self.only.iter().any(names_it),
            hidden: self.hidden.iter().any(names_it),
            standalone: self.standalone.iter().any(names_it),
        };
        matches.rule(self.spec)
    }
}
