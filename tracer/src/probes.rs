//! The probes that the target holds, and what each of them is for.

use std::ops::Range;

use guestgraph_guest::FunctionId;

use crate::plan::{ArmWhen, Policy, Probe, ProbePlan, Role, Rule};
use crate::recipes::Recipes;
use crate::target::{ProbeId, ProbeKind, Target};

/// The kernel's probes, those of its modules, and the policy that gives their hits a meaning.
pub struct ProbeTable {
    /// The rules for modules' functions come after those for the kernel's.
    policy: Policy,
    recipes: Recipes,
    /// Indexed by [`ProbeId`]. The addresses are those at which the guest runs.
    probes: Vec<Option<Probe>>,
    /// The id of each probe in the kernel's [`ProbePlan`], in the plan's order.
    planned: Vec<ProbeId>,
    /// Counts the changes to rules and probes, so that whatever is derived from them can tell when it is stale.
    generation: u64,
}

impl ProbeTable {
    /// Starts a table with no probes.
    pub fn new(policy: Policy) -> Self {
        Self { policy, recipes: Recipes::default(), probes: Vec::new(), planned: Vec::new(), generation: 0 }
    }

    #[inline(always)]
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn policy_mut(&mut self) -> &mut Policy {
        self.generation += 1;
        &mut self.policy
    }

    #[inline(always)]
    pub fn recipes(&self) -> &Recipes {
        &self.recipes
    }

    pub fn recipes_mut(&mut self) -> &mut Recipes {
        &mut self.recipes
    }

    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    #[inline(always)]
    pub fn rule(&self, function: FunctionId) -> Rule {
        self.policy.rules[function.index()]
    }

    /// Returns a probe, or `None` if its text has been removed.
    #[inline(always)]
    pub fn get(&self, id: ProbeId) -> Option<&Probe> {
        self.probes.get(id.0 as usize)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ProbeId, &Probe)> {
        (0..).zip(&self.probes).filter_map(|(id, probe)| Some((ProbeId(id), probe.as_ref()?)))
    }

    /// Returns the ids of the probes that pass `test`.
    pub fn select(&self, test: impl Fn(&Probe) -> bool) -> Vec<ProbeId> {
        self.iter().filter(|(_, probe)| test(probe)).map(|(id, _)| id).collect()
    }

    /// Changes when a probe has to be armed. That takes effect once the arming is applied to it.
    pub fn set_arm_when(&mut self, id: ProbeId, when: ArmWhen) {
        if let Some(probe) = &mut self.probes[id.0 as usize] {
            probe.when = when;
        }
    }

    /// Changes what a probe fetches and when it has to be armed. Its address and its kind must stay the same.
    pub fn replace(&mut self, id: ProbeId, probe: Probe) {
        self.probes[id.0 as usize] = Some(probe);
    }

    /// Adds a probe to the target, and leaves it disarmed.
    pub fn add(&mut self, target: &mut impl Target, probe: Probe) -> ProbeId {
        let kind = match probe.role {
            Role::Entry(_) => ProbeKind::Entry,
            Role::Exit(kind) => ProbeKind::Exit { is_return: kind.is_return },
            Role::ReturnStub => ProbeKind::ReturnStub,
            Role::Hook(_, site) => ProbeKind::Hook(site),
            Role::Event { len, .. } => ProbeKind::Inside { len },
            Role::Switch(replacement) => ProbeKind::Replacement(replacement),
        };
        let id = target.add_probe(probe.address, kind);
        let index = id.0 as usize;
        if self.probes.len() <= index {
            self.probes.resize(index + 1, None);
        }
        self.probes[index] = Some(probe);
        id
    }

    /// Adds the probes of a kernel that KASLR has moved by `slide`.
    pub fn add_planned(&mut self, target: &mut impl Target, probes: &[Probe], slide: u64) {
        self.probes.reserve(probes.len());
        self.planned.reserve(probes.len());
        for probe in probes {
            let id = self.add(target, Probe { address: probe.address.wrapping_add(slide), ..*probe });
            self.planned.push(id);
        }
    }

    /// Forgets the probes in text that the target is about to remove.
    pub fn remove_text(&mut self, text: &Range<u64>) {
        self.generation += 1;
        let is_in_text = |probe: &Probe| text.contains(&probe.address);
        // The kernel loses its init text, whose probes are the plan's last, before it loses any other.
        while self.planned.last().is_some_and(|&id| self.get(id).is_some_and(is_in_text)) {
            self.planned.pop();
        }
        for probe in &mut self.probes {
            probe.take_if(|probe| is_in_text(probe));
        }
    }

    /// Takes a new plan for the kernel. The rules and probes of modules stay as they are.
    pub fn replace_plan(&mut self, plan: ProbePlan) {
        let ProbePlan { mut policy, probes } = plan;
        policy.rules.extend(&self.policy.rules[policy.rules.len()..]);
        *self.policy_mut() = policy;
        // Every plan of a run has the same probes in the same order.
        for (id, planned) in self.planned.iter().zip(probes) {
            if let Some(probe) = &mut self.probes[id.0 as usize] {
                probe.when = planned.when;
            }
        }
    }
}
