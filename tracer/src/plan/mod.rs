//! Works out, before anything boots, which probes a recording needs and when each has to be armed.

pub mod matching;
mod requests;
mod rules;

use guestgraph_graph::pattern::{Pattern, source_name};
use guestgraph_guest::{Capability, FunctionId, Hook, HookKind, HookSite, Kernel, Probing, Site, linux};
use guestgraph_values::Request;
use guestgraph_wording::reword;
use serde::{Deserialize, Serialize};

use self::matching::{check_events, names_function};
pub use self::requests::RequestCheck;
use self::rules::KernelRules;
pub use self::rules::{ModuleRules, Rule, TaskMark};
use crate::recipes::ExitKind;
use crate::{Error, Filter, RecipeId, ValueCapture};

/// What a run has to see calls with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RunSettings {
    /// Whether there are probes. Without them only a branch tracer can see calls.
    pub has_probes: bool,
    /// Whether a tracer of the guest's branches is attached, so that patterns may name functions with no mcount site.
    pub has_guest_branches: bool,
    /// Whether the [`TraceSpec`] and the branch tracers can change while the guest runs.
    pub is_live: bool,
    /// Whether the kernel's init text is still there.
    pub has_init_text: bool,
    /// Which values of each call are recorded.
    pub values: ValueCapture,
    /// Whether wake-ups are recorded, for as long as any call is.
    pub wakeups: bool,
    /// Whether the start of each new task is recorded.
    pub new_tasks: bool,
}

/// What is to be recorded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TraceSpec {
    /// Selects the calls that make up the graph.
    pub filter: Filter,
    /// Patterns for functions that are recorded wherever they are called, without what they call.
    pub standalone_calls: Vec<String>,
    /// Patterns for the kernel's events.
    pub events: Vec<String>,
    /// The names of events that modules are known to have, which those patterns may name.
    pub module_events: Vec<String>,
    /// Whether each wake-up and each switch is recorded with its stack. Every call is then followed, whatever the filter says.
    pub wakers: bool,
}

impl TraceSpec {
    pub(crate) fn records_no_calls(&self) -> bool {
        self.filter.hides_everything() && self.standalone_calls.is_empty()
    }

    pub(crate) fn follows_every_call(&self) -> bool {
        self.wakers && !self.records_no_calls()
    }

    /// Returns the function patterns that name a module, or a source file, which may be a module's.
    pub(crate) fn module_patterns(&self) -> impl Iterator<Item = &String> {
        let lists = [&self.filter.roots, &self.filter.only, &self.filter.hidden, &self.standalone_calls];
        lists.into_iter().flatten().filter(|text| {
            let pattern = Pattern::new(text);
            pattern.module().is_some() || pattern.file().is_some()
        })
    }
}

/// What a probe is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It is at this function's mcount site.
    Entry(FunctionId),
    /// It is at an instruction that leaves a function.
    Exit(ExitKind),
    /// It is where swapped return addresses point.
    ReturnStub,
    /// It gives the tracer control for its own sake.
    Hook(HookKind, HookSite),
    /// It gives events, in the middle of a function.
    Event {
        /// The length of its instruction.
        len: u8,
        /// What it fetches.
        recipe: RecipeId,
    },
    /// It makes the guest take the branch that leads to a tracepoint, and reports nothing.
    Switch(Replacement),
}

/// An instruction that takes the place of one of the guest's, which has the same length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    bytes: [u8; 9],
    len: u8,
}

impl Replacement {
    pub(crate) fn new(instruction: &[u8]) -> Option<Self> {
        let mut replacement = Self { bytes: Default::default(), len: instruction.len() as u8 };
        replacement.bytes.get_mut(..instruction.len())?.copy_from_slice(instruction);
        Some(replacement)
    }

    /// The instruction.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// When a probe has to be armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ArmWhen {
    /// It is needed all the time.
    Always,
    /// It is needed from the first recorded call on.
    OnceStarted,
    /// It is needed while any task is inside a recorded call.
    InsideCall,
    /// It is not needed for what is being recorded now.
    Never,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub address: u64,
    pub role: Role,
    pub when: ArmWhen,
}

impl Probe {
    /// Says whether this is an exit that no traced call is known to leave through.
    pub fn is_unused_exit(&self) -> bool {
        matches!(self.role, Role::Exit(_)) && self.when == ArmWhen::Never
    }
}

/// What hits mean under one [`TraceSpec`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Policy {
    /// Indexed by [`FunctionId`].
    pub rules: Vec<Rule>,
    /// Whether probes see every subtree begin, so that there is no need to single-step outside one.
    pub is_focused: bool,
    /// Whether a probe is hit whenever a task that is inside a call is switched to.
    pub sees_switches: bool,
    /// Whether a traced call may leave through any exit, and so through a module's too.
    pub needs_every_exit: bool,
}

/// The probes for the kernel's own calls, and what their hits mean.
///
/// Whatever is to be recorded, all the plans of one run have the same probes in the same order, with those in init text
/// last. Only the times at which they are armed differ.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProbePlan {
    pub(crate) policy: Policy,
    /// Their addresses are link addresses.
    pub(crate) probes: Vec<Probe>,
}

impl ProbePlan {
    /// Makes the plan for `spec`. The returns of the functions in `open_calls` are probed whatever `spec` says.
    pub fn new(
        kernel: &Kernel,
        spec: &TraceSpec,
        settings: RunSettings,
        requests: &[Request],
        open_calls: &[FunctionId],
    ) -> Result<Self, Error> {
        let sites = probed_sites(kernel, settings);
        let KernelRules { rules, is_focused } = KernelRules::new(kernel, &sites, spec, settings)?;
        check_events(kernel, &spec.events, &spec.module_events)?;
        if spec.events.is_empty() && records_no_call(&rules, spec, settings) {
            let message = reword("`Filter::hidden` hides every function that would be recorded");
            return Err(Error::Usage(message.into()));
        }

        let mut probes = Vec::new();
        if settings.has_probes {
            let follows_all_tasks = settings.has_guest_branches
                || settings.is_live
                || settings.wakeups
                || settings.new_tasks
                || !spec.events.is_empty();
            for site in &sites {
                let when = rules[site.function.index()].arm_entry_when(is_focused, follows_all_tasks);
                probes.push(Probe { address: site.address, role: Role::Entry(site.function), when });
            }

            let traced = sites.iter().map(|site| site.function).filter(|function| rules[function.index()].is_traced());
            probes.extend(exit_probes(kernel, traced.chain(open_calls.iter().copied()), requests)?);
            probes.extend(hook_probes(kernel));
        }
        let (mut probes, in_init_text): (Vec<_>, Vec<_>) =
            probes.into_iter().partition(|probe| kernel.text().contains(&probe.address));
        if settings.has_init_text {
            probes.extend(in_init_text);
        }

        let sees_switches = sites.iter().any(|site| rules[site.function.index()].mark == Some(TaskMark::SwitchedIn));
        let needs_every_exit = !probes.iter().any(Probe::is_unused_exit);
        let policy = Policy { rules, is_focused, sees_switches, needs_every_exit };
        Ok(Self { policy, probes })
    }

    /// Says whether probes see every subtree begin, so that a vCPU is single-stepped only inside one.
    pub fn is_focused(&self) -> bool {
        self.policy.is_focused
    }
}

fn probed_sites(kernel: &Kernel, settings: RunSettings) -> Vec<Site> {
    match (settings.has_probes, settings.has_init_text) {
        (false, _) => Vec::new(),
        (true, false) => kernel.sites().to_vec(),
        (true, true) => [kernel.sites(), kernel.init_sites()].concat(),
    }
}

/// Says whether no call can be recorded, neither now nor after a module has loaded or the filter has changed.
fn records_no_call(rules: &[Rule], spec: &TraceSpec, settings: RunSettings) -> bool {
    let sees_unprobed = settings.has_guest_branches || !settings.has_probes;
    let is_recorded = |rule: &Rule| (rule.is_shown || rule.is_standalone) && (rule.is_probed || sees_unprobed);
    let may_record_later =
        spec.module_patterns().next().is_some() || (settings.is_live && spec.filter.hides_everything());
    !rules.iter().any(is_recorded) && !may_record_later
}

/// Plans a probe for every exit site, so that the returns of the `traced` functions are seen.
fn exit_probes(
    kernel: &Kernel,
    mut traced: impl Iterator<Item = FunctionId>,
    requests: &[Request],
) -> Result<Vec<Probe>, Error> {
    if kernel.probing() == Probing::Emulated {
        let when = if traced.next().is_some() { ArmWhen::InsideCall } else { ArmWhen::Never };
        return Ok(vec![Probe { address: kernel.text().start, role: Role::Exit(ExitKind::ANY_RETURN), when }]);
    }
    let Some(exits) = kernel.exits() else {
        // Returns are then seen by swapping return addresses, which needs room for the stub.
        kernel.capabilities().check(Capability::ReturnStub)?;
        return Ok(Vec::new());
    };
    let renamers =
        kernel.functions().iter().filter(|(_, function)| linux::TASK_RENAMERS.contains(&source_name(function.name())));
    let rename_exits = exits.directly_reachable_from(renamers.map(|(id, _)| id));
    let traced_exits = exits.reachable_from(traced);
    let patterns = Vec::from_iter(
        requests.iter().filter(|request| request.needs_result()).map(|request| Pattern::new(&request.pattern)),
    );
    let fetching = kernel
        .functions()
        .iter()
        .filter(|(_, function)| patterns.iter().any(|pattern| names_function(pattern, function, None)));
    let fetching_exits = exits.reachable_from(fetching.map(|(id, _)| id));

    let plan_probe = |&Site { address, .. }: &Site| {
        let is_among = |sites: &[Site]| sites.binary_search_by_key(&address, |site| site.address).is_ok();
        let when = if is_among(&traced_exits) { ArmWhen::InsideCall } else { ArmWhen::Never };
        let role = Role::Exit(ExitKind {
            is_return: exits.is_return(address),
            follows_rename: is_among(&rename_exits),
            follows_fetch: is_among(&fetching_exits),
        });
        Probe { address, role, when }
    };
    Ok(exits.sites().iter().map(plan_probe).collect())
}

/// Plans the probes that the tracer needs for its own sake.
fn hook_probes(kernel: &Kernel) -> Vec<Probe> {
    let mut probes = Vec::new();
    for &Hook { kind, site } in kernel.found_hooks() {
        probes.push(Probe { address: site.address, role: Role::Hook(kind, site), when: ArmWhen::Always });
    }
    if let Some(address) = kernel.spare_text() {
        probes.push(Probe { address, role: Role::ReturnStub, when: ArmWhen::Always });
    }
    probes
}
