//! Traces modules from just before their init runs until their text is freed.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::OnceLock;

use guestgraph_graph::pattern::Pattern;
use guestgraph_guest::FunctionId;
use guestgraph_guest::loaded::{Module, Sections};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::branches::Branches;
use crate::code::LoadedModule;
use crate::events::ModuleProbes;
use crate::order::Core;
use crate::plan::matching::names_function;
use crate::plan::{ArmWhen, ModuleRules, Probe, Role, Rule, TraceSpec};
use crate::recipes::ExitKind;
use crate::selection::Selection;
use crate::target::{ProbeId, StoppedCpu, Target, TextOwner};
use crate::{arming, capture};

// A guest that goes past either of these has its further modules left untraced.
const MAX_MODULES: usize = 4096;
const MAX_FUNCTIONS: usize = 1 << 22;
/// This many modules can be loading at once.
const MAX_LOADING: usize = 64;

/// What has been seen of a module that is still being loaded. The kernel frees this before the module is ready.
struct LoadingModule {
    /// The address of its `struct module`.
    address: u64,
    sections: Sections,
    btf: Option<Vec<u8>>,
}

/// How much of a module's text is about to be freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FreedText {
    Init,
    All,
}

#[derive(Default)]
pub struct Modules {
    /// Oldest first.
    loading: Vec<LoadingModule>,
    /// The probes for the calls of each module whose text has been added to the target, by the address of its `struct module`.
    /// There are none if only events need the text.
    probes: FxHashMap<u64, Vec<ProbeId>>,
    /// The module patterns that have named a function.
    matched_patterns: FxHashSet<String>,
    /// A pattern for each module that could not be probed.
    untraced: Vec<String>,
    /// The name of each module that has been loaded.
    names: BTreeSet<String>,
}

impl Modules {
    /// Returns the module patterns in `spec` that have named no function of any module so far.
    pub fn unmatched_patterns(&self, spec: &TraceSpec) -> Vec<String> {
        spec.module_patterns().filter(|&pattern| !self.matched_patterns.contains(pattern)).cloned().collect()
    }

    pub fn names_so_far(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    pub fn untraced(&self) -> &[String] {
        &self.untraced
    }

    /// `cpu` is about to patch a module that it has laid out.
    pub fn module_is_laid_out<T>(&mut self, core: &Core<'_, T>, selection: &Selection<'_>, cpu: &impl StoppedCpu) {
        let [file, section_headers, address] = [0, 1, 2].map(|index| cpu.argument(index));
        // An earlier module at this address has failed to load.
        self.loading.retain(|loading| loading.address != address);
        self.loading.drain(..self.loading.len().saturating_sub(MAX_LOADING));
        let model = core.recorder.code().kernel.arch().data_model();
        if let Some(sections) = Sections::read(cpu, model, file, section_headers) {
            let btf = selection.may_need_types().then(|| sections.btf(cpu)).flatten();
            self.loading.push(LoadingModule { address, sections, btf });
        }
    }

    /// The module at `address` is ready, and `cpu` is about to run its init.
    pub fn module_starts<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        branches: &mut Branches,
        selection: &Selection<'_>,
        cpu: &impl StoppedCpu,
        address: u64,
    ) -> Result<(), T::Error> {
        let kernel = core.recorder.code().kernel;
        if !kernel.can_trace_modules() {
            return Ok(());
        }
        // An earlier module at this address may have gone without a hook showing it.
        self.text_is_freed(core, branches, address, FreedText::All)?;
        let Some(loading) = self.loading.extract_if(.., |loading| loading.address == address).next() else {
            self.leave_untraced(core, "?", "its sections cannot be read");
            return Ok(());
        };
        let name = loading.sections.name.clone();
        tracing::debug!("the module {name} is loaded at {address:#x}");
        if self.names.len() < MAX_MODULES {
            self.names.insert(name.clone());
        }

        let code = core.recorder.code();
        let function_count = core.table.policy().rules.len();
        let has_room = |module: &Module| {
            code.modules.len() < MAX_MODULES && function_count + module.functions.count() < MAX_FUNCTIONS
        };
        let module = Module::read(cpu, &loading.sections, kernel, code.slide);
        let Some(module) = module.filter(has_room) else {
            self.leave_untraced(core, &name, "it cannot be read");
            return Ok(());
        };
        let tracepoints = if selection.may_need_types() { module.tracepoints(cpu, kernel) } else { Vec::new() };

        let pause = core.pause();
        core.table.policy_mut().rules.resize(function_count + module.functions.count(), Rule::default());
        let modules = &mut core.recorder.code_mut().modules;
        let first_function = FunctionId(function_count as u32);
        modules.push(LoadedModule {
            address,
            module,
            first_function,
            tracepoints,
            btf: loading.btf,
            types: OnceLock::new(),
        });
        let index = modules.len() - 1;
        if core.arming.standby.is_none() {
            self.apply_spec(core, &pause, selection.spec(), index);
        }
        Ok(())
    }

    fn leave_untraced<T>(&mut self, core: &mut Core<'_, T>, name: &str, reason: &str) {
        core.recorder.output().note_gap(&format!("the module {name} is not traced: {reason}"));
        let pattern = format!("*[{name}]");
        if self.untraced.len() < MAX_MODULES && !self.untraced.contains(&pattern) {
            self.untraced.push(pattern);
        }
    }

    /// Works out what `spec` wants of each loaded module, and arms that.
    pub fn apply_spec_to_all<T: Target>(&mut self, core: &mut Core<'_, T>, pause: &T::Pause, spec: &TraceSpec) {
        for index in 0..core.recorder.code().modules.len() {
            self.apply_spec(core, pause, spec, index);
        }
    }

    /// Works out what `spec` wants of the loaded module with this index, and arms that.
    fn apply_spec<T: Target>(&mut self, core: &mut Core<'_, T>, pause: &T::Pause, spec: &TraceSpec, index: usize) {
        let loaded = &core.recorder.code().modules[index];
        let address = loaded.address;
        let first = loaded.first_function.0;
        let functions = first..first + loaded.module.functions.count() as u32;
        let is_traced = set_rules(&mut core.table.policy_mut().rules, loaded, spec);
        self.note_matched_patterns(&loaded.module, spec);
        let has_changed_exits = capture::prepare_calls(core, functions);

        // A module's function can tail-call any of the kernel's, and so leave through any exit.
        let has_probes = self.probes.get(&address).is_some_and(|probes| !probes.is_empty());
        let enables_every_exit = (is_traced || has_probes) && !core.table.policy().needs_every_exit;
        if enables_every_exit {
            core.table.policy_mut().needs_every_exit = true;
            for exit in core.table.select(Probe::is_unused_exit) {
                core.table.set_arm_when(exit, ArmWhen::InsideCall);
            }
        }
        // By the same token, a traced call of the kernel's can leave through a module of which nothing is traced.
        let needs_probes = core.table.policy().needs_every_exit;
        let for_events = ModuleProbes::find(core, index);
        if !needs_probes && for_events.is_empty() {
            return;
        }
        if let Err(error) = self.add_text(core, pause, index) {
            let name = core.recorder.code().modules[index].module.name.clone();
            return self.leave_untraced(core, &name, &error.to_string());
        }
        if needs_probes && !has_probes {
            self.add_probes(core, index);
        }

        let mut probes = self.probes[&address].clone();
        for &id in &probes {
            let when = match core.table.get(id).map(|probe| probe.role) {
                Some(Role::Entry(function)) => core.table.rule(function).arm_entry_when(false, false),
                _ => ArmWhen::InsideCall,
            };
            core.table.set_arm_when(id, when);
        }
        probes.extend(for_events.add(core, index));
        if enables_every_exit || has_changed_exits {
            arming::apply_to_all(core, pause);
        } else {
            arming::apply(core, pause, &probes);
        }
    }

    fn note_matched_patterns(&mut self, module: &Module, spec: &TraceSpec) {
        for text in spec.module_patterns() {
            let pattern = Pattern::new(text);
            if module
                .sites
                .iter()
                .any(|site| names_function(&pattern, &module.functions[site.function], Some(&module.name)))
            {
                self.matched_patterns.insert(text.clone());
            }
        }
    }

    /// Adds a module's text to the target, unless it has that. After an error it has none of it.
    fn add_text<T: Target>(&mut self, core: &mut Core<'_, T>, pause: &T::Pause, index: usize) -> Result<(), T::Error> {
        let loaded = &core.recorder.code().modules[index];
        if self.probes.contains_key(&loaded.address) {
            return Ok(());
        }
        let module = &loaded.module;
        let texts: Vec<&Range<u64>> =
            [&module.text, &module.init_text].into_iter().filter(|text| !text.is_empty()).collect();
        let mut added = Vec::new();
        let add_all = || {
            for text in texts {
                core.target.add_text(pause, text.clone(), TextOwner::Module)?;
                added.push(text.clone());
            }
            core.target.add_detours(pause, module.detours(), 0)
        };
        if let Err(error) = { add_all }() {
            for text in added {
                if let Err(error) = core.target.remove_text(pause, text) {
                    tracing::warn!("cannot give the module {} its text back: {error}", module.name);
                }
            }
            return Err(error);
        }
        self.probes.insert(loaded.address, Vec::new());
        Ok(())
    }

    /// Adds the probes for a module's calls.
    fn add_probes<T: Target>(&mut self, core: &mut Core<'_, T>, index: usize) {
        let loaded = &core.recorder.code().modules[index];
        let module = &loaded.module;
        let entries = module.sites.iter().map(|site| (site.address, Role::Entry(loaded.global_id(site.function))));
        let exits = module
            .exits
            .iter()
            .map(|exit| (exit.address, Role::Exit(ExitKind { is_return: exit.is_return, ..ExitKind::ANY_RETURN })));
        let mut probes = Vec::new();
        for (address, role) in entries.chain(exits) {
            if module.contains(address) {
                probes.push(core.table.add(&mut core.target, Probe { address, role, when: ArmWhen::Never }));
            }
        }
        self.probes.insert(loaded.address, probes);
    }

    /// The guest is about to free the memory at `start`. If that is a module's text, it gets it back.
    pub fn memory_is_freed<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        branches: &mut Branches,
        start: u64,
    ) -> Result<(), T::Error> {
        let is_freed = |text: &Range<u64>| !text.is_empty() && text.start == start;
        let found = core.recorder.code().modules.iter().find_map(|LoadedModule { address, module, .. }| {
            let is_last = is_freed(&module.text) || (is_freed(&module.init_text) && module.text.is_empty());
            (is_last || is_freed(&module.init_text))
                .then_some((*address, if is_last { FreedText::All } else { FreedText::Init }))
        });
        found.map_or(Ok(()), |(address, freed)| self.text_is_freed(core, branches, address, freed))
    }

    /// Gives the guest back text of the module at `address`, which it is about to free.
    pub fn text_is_freed<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        branches: &mut Branches,
        address: u64,
        freed: FreedText,
    ) -> Result<(), T::Error> {
        let Some(index) = core.recorder.code().modules.iter().position(|loaded| loaded.address == address) else {
            return Ok(());
        };
        let pause = core.pause();
        // The hardware's records have to be decoded while the code that made them is still there.
        branches.poll(core)?;

        let module = &mut core.recorder.code_mut().modules[index].module;
        let mut texts = vec![std::mem::take(&mut module.init_text)];
        if freed == FreedText::All {
            texts.push(std::mem::take(&mut module.text));
        }
        if let Some(probes) = self.probes.get_mut(&address) {
            for text in texts.into_iter().filter(|text| !text.is_empty()) {
                core.remove_text(&pause, text)?;
            }
            probes.retain(|&id| core.table.get(id).is_some());
        }
        if freed == FreedText::All {
            self.probes.remove(&address);
            core.recorder.code_mut().modules.remove(index);
        }
        Ok(())
    }
}

/// Sets the rules for a module's functions, and says whether any that has a site is traced.
fn set_rules(rules: &mut [Rule], loaded: &LoadedModule, spec: &TraceSpec) -> bool {
    let module = &loaded.module;
    let module_rules = ModuleRules::new(spec, &module.name);
    for (local, function) in module.functions.iter() {
        if module.special_code[local.index()].is_none() {
            rules[loaded.global_id(local).index()] = module_rules.rule(function);
        }
    }
    let mut is_traced = false;
    for site in &module.sites {
        let rule = &mut rules[loaded.global_id(site.function).index()];
        rule.is_probed = true;
        rule.has_unseen_return = module.with_unseen_returns().contains(&site.function);
        is_traced |= rule.is_traced();
    }
    is_traced
}
