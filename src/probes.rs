//! From a filter to what it means for each function, and to the table of probes that it needs.

use guestgraph_guest::{Function, FunctionId, Kernel, Site, linux};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::matching::Candidates;
use crate::{Error, Filter};

/// A function that the tracer watches for its own sake, whatever the filter says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hook {
    Birth,
    Death,
    Patcher,
    /// Tells a branch tracer which task a context switch has led to.
    Resume,
}

/// What a call of one function means.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rule {
    pub root: bool,
    pub shown: bool,
    pub hook: Option<Hook>,
    /// Whether it is for a probe to see the call. Otherwise only a branch record can.
    pub probed: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Entry(FunctionId),
    Exit { ends_patch: bool },
    ReturnStub,
}

/// When a probe has to be armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    Always,
    /// From the first recorded call on.
    OnceStarted,
    /// While any task is inside a recorded call.
    Inside,
    /// From the first time that the guest overwrites a probe.
    OnceLifted,
    /// Not under this filter.
    Never,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// The link address.
    pub address: u64,
    pub role: Role,
    pub when: When,
}

/// What a run has to see calls with.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Means {
    pub probes: bool,
    /// Whether a tracer of the guest's branches is attached, so that patterns may name functions with no site.
    pub branches: bool,
    /// Whether the filter and the tracers can change. Every filter's table then has the same probes in the same order.
    pub live: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    /// By function.
    pub rules: Vec<Rule>,
    /// Entries first.
    pub probes: Vec<Probe>,
    /// Whether probes see every subtree begin, so that there is no need to step outside one.
    pub focused: bool,
    /// Whether a probe is hit whenever a task that is inside a call is switched to.
    pub sees_switches: bool,
}

impl Table {
    /// `still_open` are functions whose returns are wanted, whatever `filter` says.
    pub fn new(kernel: &Kernel, filter: &Filter, means: Means, still_open: &[FunctionId]) -> Result<Self, Error> {
        let sites = if means.probes { kernel.sites() } else { &[] };
        let (rules, focused) = rules(kernel, sites, filter, means)?;
        if !rules.iter().any(|rule| rule.shown && (rule.probed || means.branches || !means.probes)) {
            return Err(Error::Usage("-n hides every function that would be recorded".into()));
        }
        let mut probes: Vec<Probe> =
            sites.iter().map(|site| entry(site, rules[site.function.index()], focused, means)).collect();
        let with = |wanted: fn(&Rule) -> bool| {
            let rules = &rules;
            sites.iter().map(|site| site.function).filter(move |function| wanted(&rules[function.index()]))
        };
        if means.probes {
            let tracked = with(|rule| rule.root || rule.shown).chain(still_open.iter().copied());
            probes.extend(exits(kernel, tracked, with(|rule| rule.hook == Some(Hook::Patcher)))?);
        }
        probes.retain(|probe| means.live || probe.when != When::Never);
        let sees_switches = with(|rule| rule.hook == Some(Hook::Resume)).next().is_some();
        Ok(Self { rules, probes, focused, sees_switches })
    }
}

/// Also says whether every `-g` pattern names a function that is probed.
fn rules(kernel: &Kernel, sites: &[Site], filter: &Filter, means: Means) -> Result<(Vec<Rule>, bool), Error> {
    let functions = kernel.functions();
    let mut rules = vec![Rule::default(); functions.count()];
    sites.iter().for_each(|site| rules[site.function.index()].probed = true);
    let is_real =
        |id: FunctionId| kernel.plumbing(id).is_none() && kernel.text().contains(&functions[id].extent().start);
    let is_probed = |id: FunctionId| rules[id.index()].probed;
    let ids = || functions.iter().map(|(id, _)| id);

    let nameable = ids().filter(|&id| is_probed(id) || ((means.branches || !means.probes) && is_real(id)));
    let mut candidates = Candidates::new(kernel, nameable.collect());
    let (only, hidden) = (candidates.matching(&filter.only)?, candidates.matching(&filter.hidden)?);
    let (mut roots, mut focused) = (FxHashSet::default(), !filter.roots.is_empty());
    for pattern in &filter.roots {
        // A glob that happens to catch some functions with no site must not make the whole run a stepped one.
        let mut found = candidates.matching(std::slice::from_ref(pattern))?;
        let has_probe = found.iter().any(|&id| is_probed(id));
        found.retain(|&id| is_probed(id) || !has_probe);
        focused &= has_probe;
        roots.extend(found);
    }

    for (id, rule) in ids().zip(&mut rules).filter(|(id, rule)| rule.probed || is_real(*id)) {
        rule.shown = (filter.only.is_empty() || only.contains(&id)) && !hidden.contains(&id);
        rule.root = if filter.roots.is_empty() { rule.shown } else { roots.contains(&id) };
        rule.hook = hook(&functions[id]).filter(|&hook| hook != Hook::Resume || means.branches || means.live);
    }
    Ok((rules, focused))
}

fn entry(site: &Site, rule: Rule, focused: bool, means: Means) -> Probe {
    let when = match rule.hook {
        _ if rule.root => When::Always,
        Some(Hook::Patcher) => When::Always,
        Some(Hook::Resume) if focused => When::Inside,
        // Branches belong to tasks that may never make a recorded call.
        Some(_) if means.branches || means.live => When::Always,
        Some(_) => When::OnceStarted,
        None if rule.shown => When::Inside,
        None => When::Never,
    };
    Probe { address: site.address, role: Role::Entry(site.function), when }
}

fn exits(
    kernel: &Kernel,
    tracked: impl Iterator<Item = FunctionId>,
    patchers: impl Iterator<Item = FunctionId>,
) -> Result<Vec<Probe>, Error> {
    let Some(exits) = kernel.exits() else {
        let fix = "build it with return thunks (CONFIG_MITIGATION_RETHUNK), or with aligned functions";
        let address = kernel.spare_text();
        let address = address.ok_or_else(|| Error::lacking("the kernel has no room for a return probe", fix))?;
        return Ok(vec![Probe { address, role: Role::ReturnStub, when: When::Always }]);
    };
    let (tracked, patchers) = (exits.reachable_from(tracked), exits.reachable_from(patchers));
    let probe = |&Site { address, .. }: &Site| {
        let is_among = |sites: &[Site]| sites.binary_search_by_key(&address, |site| site.address).is_ok();
        let ends_patch = is_among(&patchers);
        let otherwise = if ends_patch { When::OnceLifted } else { When::Never };
        Probe {
            address,
            role: Role::Exit { ends_patch },
            when: if is_among(&tracked) { When::Inside } else { otherwise },
        }
    };
    Ok(exits.sites().iter().map(probe).collect())
}

fn hook(function: &Function) -> Option<Hook> {
    function.names().iter().find_map(|name| match name.as_str() {
        linux::TASK_BIRTH => Some(Hook::Birth),
        linux::TASK_DEATH => Some(Hook::Death),
        name if name.split('.').next() == Some(linux::TASK_RESUMES) => Some(Hook::Resume),
        name => linux::PATCHERS.contains(&name).then_some(Hook::Patcher),
    })
}
