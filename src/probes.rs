//! From a filter to the table of probes that it needs.

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::{Function, FunctionId, Kernel, Site, linux};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Error, Filter};

/// A function that the tracer watches for its own sake, whatever the filter says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hook {
    Birth,
    Death,
    Patcher,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Entry { function: FunctionId, root: bool, shown: bool, hook: Option<Hook> },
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
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// The link address.
    pub address: u64,
    pub role: Role,
    pub when: When,
}

/// The probes for `filter`, entries first.
pub fn table(kernel: &Kernel, filter: &Filter) -> Result<Vec<Probe>, Error> {
    let sites = kernel.sites();
    let [roots, only, hidden] = [&filter.roots, &filter.only, &filter.hidden].map(|list| matching(kernel, sites, list));
    let (roots, only, hidden) = (roots?, only?, hidden?);

    let (mut probes, mut tracked, mut patchers) = (Vec::new(), Vec::new(), Vec::new());
    for (index, &Site { address, function }) in sites.iter().enumerate() {
        let shown = (filter.only.is_empty() || only[index]) && !hidden[index];
        let root = if filter.roots.is_empty() { shown } else { roots[index] };
        let hook = hook(&kernel.functions()[function]);
        let when = match hook {
            _ if root => When::Always,
            Some(Hook::Patcher) => When::Always,
            Some(Hook::Birth | Hook::Death) => When::OnceStarted,
            None if shown => When::Inside,
            None => continue,
        };
        probes.push(Probe { address, role: Role::Entry { function, root, shown, hook }, when });
        tracked.extend((root || shown).then_some(function));
        patchers.extend((hook == Some(Hook::Patcher)).then_some(function));
    }
    if !probes.iter().any(|probe| matches!(probe.role, Role::Entry { shown: true, .. })) {
        return Err(Error::Usage("-n hides every function that would be recorded".into()));
    }

    let Some(exits) = kernel.exits() else {
        let fix = "build it with return thunks (CONFIG_MITIGATION_RETHUNK), or with aligned functions";
        let address = kernel.spare_text();
        let address = address.ok_or_else(|| Error::lacking("the kernel has no room for a return probe", fix))?;
        probes.push(Probe { address, role: Role::ReturnStub, when: When::Always });
        return Ok(probes);
    };
    let mut wanted = std::collections::BTreeMap::new();
    for site in exits.reachable_from(tracked) {
        wanted.insert(site.address, (When::Inside, false));
    }
    for site in exits.reachable_from(patchers) {
        wanted.entry(site.address).or_insert((When::OnceLifted, true)).1 = true;
    }
    probes.extend(wanted.into_iter().map(|(address, (when, ends_patch))| Probe {
        address,
        role: Role::Exit { ends_patch },
        when,
    }));
    Ok(probes)
}

fn hook(function: &Function) -> Option<Hook> {
    function.names().iter().find_map(|name| match name.as_str() {
        linux::TASK_BIRTH => Some(Hook::Birth),
        linux::TASK_DEATH => Some(Hook::Death),
        name => linux::PATCHERS.contains(&name).then_some(Hook::Patcher),
    })
}

/// For each of `sites`, whether one of `patterns` names its function. A pattern that names none is an error.
pub fn matching(kernel: &Kernel, sites: &[Site], patterns: &[String]) -> Result<Vec<bool>, Error> {
    let mut matched = vec![false; sites.len()];
    // Thousands of plain names must not each take a pass over every function.
    let mut by_name = FxHashMap::<&str, Vec<usize>>::default();
    for (index, site) in sites.iter().enumerate().filter(|_| !patterns.is_empty()) {
        kernel.functions()[site.function].names().iter().for_each(|name| by_name.entry(name).or_default().push(index));
    }
    for pattern in patterns.iter().map(|text| Pattern::new(text)) {
        let found: Vec<&Vec<usize>> = match pattern.literal() {
            Some(name) => by_name.get(name).into_iter().collect(),
            None => by_name.iter().filter(|(name, _)| pattern.matches(name, None)).map(|(_, found)| found).collect(),
        };
        if found.is_empty() {
            return Err(no_match(kernel, &pattern, by_name.into_keys()));
        }
        found.into_iter().flatten().for_each(|&index| matched[index] = true);
    }
    Ok(matched)
}

fn no_match<'a>(kernel: &Kernel, pattern: &Pattern, traceable: impl Iterator<Item = &'a str>) -> Error {
    let named = |function: &Function| function.names().iter().find(|name| pattern.matches(name, None)).cloned();
    let in_init = kernel.init_sites().iter().find_map(|site| named(&kernel.functions()[site.function]));
    let why = if pattern.module().is_some() {
        ": only the kernel proper is traced, not its modules".into()
    } else if let Some(name) = in_init {
        format!(": {name} is in init text, which is freed before recording begins")
    } else if let Some(name) = kernel.functions().iter().find_map(|(_, function)| named(function)) {
        format!(
            ": {name} exists, but has no mcount site (it is notrace, assembly or built without -pg); trace its caller"
        )
    } else {
        match pattern.suggest(traceable) {
            near if near.is_empty() => "; it may have been inlined, and `guestgraph list` shows what is there".into(),
            near => near,
        }
    };
    Error::Usage(format!("no traceable function matches '{pattern}'{why}"))
}
