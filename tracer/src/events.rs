//! Sets up the probes for the events that are wanted, in the kernel and in its modules.
//!
//! These probes are added only once their event is wanted, so a run pays nothing for the others.

use std::ops::Range;

use guestgraph_fetch::Operand;
use guestgraph_guest::events::{Abi, InnerSite, Probes, SYS_ENTER, SYS_EXIT, Syscalls, Tracepoint, TracepointSite};
use guestgraph_guest::{Capability, Kernel};
use guestgraph_values::{EventSource, syscall_number};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::order::Core;
use crate::plan::matching::{names_event, syscall_event_names};
use crate::plan::{ArmWhen, Probe, Replacement, Role};
use crate::recipes::Needs;
use crate::recorder::events::{InnerReadings, Reading, SyscallExits, TaskEvent};
use crate::target::{ProbeId, Target};

/// A tracepoint that is wanted, at the addresses where it runs.
struct Wanted {
    tracepoint: Tracepoint,
    /// The index of the loaded module that defines it.
    module: Option<usize>,
}

#[derive(Default)]
pub struct EventProbes {
    /// The patterns for the events that are wanted.
    patterns: Vec<String>,
    task_events: Vec<TaskEvent>,
    /// Every probe that has been added for an event, by its address.
    by_address: FxHashMap<u64, ProbeId>,
}

impl EventProbes {
    fn wants(&self, event: &str, module: Option<&str>) -> bool {
        self.patterns.iter().any(|pattern| names_event(pattern, event, module))
    }

    fn task_event(&self, tracepoint: &str) -> Option<TaskEvent> {
        self.task_events.iter().copied().find(|event| event.tracepoint() == tracepoint)
    }

    /// Forgets the probes in text that is about to be removed.
    pub fn remove_text(&mut self, text: &Range<u64>) {
        self.by_address.retain(|address, _| !text.contains(address));
    }

    /// Returns the probe of a static branch at `address`, if there is one.
    pub fn switch_at<T>(&self, core: &Core<'_, T>, address: u64) -> Option<ProbeId> {
        let is_switch = |&id: &ProbeId| matches!(core.table.get(id), Some(Probe { role: Role::Switch(_), .. }));
        self.by_address.get(&address).copied().filter(is_switch)
    }
}

/// Returns how to read the pid of the task that is the first argument at `site`. That needs no types.
fn pid_of_first_argument(kernel: &Kernel, site: &TracepointSite) -> Option<Operand> {
    // A callback's first parameter is its own data.
    let task = site.words.get(1)?.clone()?;
    let (pid_offset, _) = kernel.tasks().identity_offsets()?;
    Some(task.plus(pid_offset).load(size_of::<u32>() as u8))
}

/// Succeeds if every occurrence of `event` can be recorded, and otherwise says why not.
pub fn check_task_event(kernel: &Kernel, event: TaskEvent) -> Result<(), String> {
    let name = event.tracepoint();
    let explain = |missing: guestgraph_guest::Missing| format!("{}; {}", missing.reason, missing.fix);
    kernel.capabilities().check(Capability::Event(name)).map_err(explain)?;
    let is_readable = kernel.tracepoints().is_some_and(|tracepoints| {
        let own = tracepoints.all.iter().find(|tracepoint| tracepoint.name == name).map(|found| found.address);
        let mut sites = tracepoints.probes.sites.iter().filter(|site| Some(site.tracepoint) == own).peekable();
        sites.peek().is_some() && sites.all(|site| pid_of_first_argument(kernel, site).is_some())
    });
    if is_readable { Ok(()) } else { Err(format!("the task's pid cannot be read at {name}")) }
}

fn wanted_tracepoints<T>(core: &Core<'_, T>) -> Vec<Wanted> {
    let code = core.recorder.code();
    let mut wanted = Vec::new();
    for tracepoint in code.kernel.tracepoints().iter().flat_map(|tracepoints| &tracepoints.all) {
        if core.events.wants(&tracepoint.name, None) || core.events.task_event(&tracepoint.name).is_some() {
            wanted.push(Wanted { tracepoint: tracepoint.slid(code.slide), module: None });
        }
    }
    for (index, loaded) in code.modules.iter().enumerate() {
        let own = loaded
            .tracepoints
            .iter()
            .filter(|tracepoint| core.events.wants(&tracepoint.name, Some(&loaded.module.name)));
        wanted.extend(own.map(|tracepoint| Wanted { tracepoint: tracepoint.clone(), module: Some(index) }));
    }
    wanted.retain(|wanted| wanted.tracepoint.can_be_probed());
    wanted
}

/// Makes `task_events` and the events that `patterns` name the wanted ones, and sets up the kernel's probes for them. Those of
/// modules are left off, for [`ModuleProbes`]. The probes have to be armed afterwards.
pub fn prepare_kernel<T: Target>(
    core: &mut Core<'_, T>,
    patterns: &[String],
    task_events: Vec<TaskEvent>,
    init_text: Option<Range<u64>>,
) {
    core.events.patterns = patterns.to_vec();
    core.events.task_events = task_events;
    core.events.by_address.values().for_each(|&id| core.table.set_arm_when(id, ArmWhen::Never));
    core.recorder.events_mut().clear();
    if patterns.is_empty() && core.events.task_events.is_empty() {
        return;
    }
    let code = core.recorder.code();
    let (kernel, slide) = (code.kernel, code.slide);
    let texts = [code.running_range(kernel.text()), init_text.unwrap_or_default()];
    if let Some(tracepoints) = kernel.tracepoints() {
        let wanted = wanted_tracepoints(core);
        add_tracepoints(core, &wanted, &tracepoints.probes, slide, &texts);
    }
    if let Some(syscalls) = kernel.syscalls().filter(|_| !patterns.is_empty()) {
        add_syscall_entries(core, syscalls);
        add_syscall_exits(core, syscalls, slide);
    }
}

/// The probes that one loaded module needs for the events that are wanted.
#[derive(Default)]
pub struct ModuleProbes {
    wanted: Vec<Wanted>,
    probes: Probes,
}

impl ModuleProbes {
    /// Searches the text of the loaded module with this index.
    pub fn find<T: Target>(core: &Core<'_, T>, index: usize) -> Self {
        let code = core.recorder.code();
        let loaded = &code.modules[index];
        // Only the scheduler itself has the events of tasks.
        if core.events.patterns.is_empty() {
            return Self::default();
        }
        let wanted = wanted_tracepoints(core);
        if wanted.is_empty() {
            return Self::default();
        }
        let (memory, tracepoints) = (core.target.kernel_memory(), wanted.iter().map(|wanted| &wanted.tracepoint));
        let probes = loaded.module.tracepoint_probes(&memory, code.kernel, tracepoints);
        Self { wanted, probes }
    }

    pub fn is_empty(&self) -> bool {
        self.probes.sites.is_empty() && self.probes.switches.is_empty()
    }

    /// Sets the probes up, once the target has the text of that module. Returns those to arm.
    pub fn add<T: Target>(&self, core: &mut Core<'_, T>, index: usize) -> Vec<ProbeId> {
        let module = &core.recorder.code().modules[index].module;
        let texts = [module.text.clone(), module.init_text.clone()];
        add_tracepoints(core, &self.wanted, &self.probes, 0, &texts)
    }
}

/// Sets up those of `probes` that are in `texts` and belong to a wanted tracepoint. KASLR has moved them by `slide`.
fn add_tracepoints<T: Target>(
    core: &mut Core<'_, T>,
    wanted: &[Wanted],
    probes: &Probes,
    slide: u64,
    texts: &[Range<u64>],
) -> Vec<ProbeId> {
    let running = |address: u64| address.wrapping_add(slide);
    let is_present = |address: u64| texts.iter().any(|text| text.contains(&running(address)));
    let by_address: FxHashMap<u64, &Wanted> = wanted.iter().map(|wanted| (wanted.tracepoint.address, wanted)).collect();
    let keys: FxHashSet<u64> = wanted.iter().flat_map(|wanted| wanted.tracepoint.keys.iter().copied()).collect();

    let mut added = Vec::new();
    for site in probes.sites.iter().filter(|site| is_present(site.site.address)) {
        let Some(Wanted { tracepoint, module }) = by_address.get(&running(site.tracepoint)) else { continue };
        let mut readings = InnerReadings::default();
        if module.is_some() || core.events.wants(&tracepoint.name, None) {
            readings.always = Some(plan_reading(core, &tracepoint.name, *module, EventSource::Tracepoint(&site.words)));
        }
        if let Some(event) = core.events.task_event(&tracepoint.name)
            && let Some(pid) = pid_of_first_argument(core.recorder.code().kernel, site)
        {
            readings.of_task = Some((event, core.recorder.graph.sink.capture_mut().reads.word(pid)));
        }
        added.push(add_inner(core, InnerSite { address: running(site.site.address), ..site.site }, readings));
    }
    for switch in
        probes.switches.iter().filter(|switch| is_present(switch.address) && keys.contains(&running(switch.key)))
    {
        let role = Replacement::new(&switch.replacement).map(Role::Switch);
        added.extend(role.map(|role| add(core, running(switch.address), role)));
    }
    added
}

/// Adds a probe unless there is one at `address`, and marks it as needed.
fn add<T: Target>(core: &mut Core<'_, T>, address: u64, role: Role) -> ProbeId {
    let probe = Probe { address, role, when: ArmWhen::Always };
    let id = *core.events.by_address.entry(address).or_insert_with(|| core.table.add(&mut core.target, probe));
    core.table.replace(id, probe);
    id
}

fn add_inner<T: Target>(core: &mut Core<'_, T>, site: InnerSite, readings: InnerReadings) -> ProbeId {
    let needs = Needs { reads: readings.reads(), ..Needs::default() };
    let capture = core.recorder.graph.sink.capture_mut();
    let recipe = core.table.recipes_mut().add(&mut core.target, &mut capture.reads, needs);
    let id = add(core, site.address, Role::Event { len: site.len, recipe });
    core.recorder.events_mut().set_at_probe(id, readings);
    id
}

fn add_syscall_entries<T: Target>(core: &mut Core<'_, T>, syscalls: &Syscalls) {
    let wants_any = core.events.wants(SYS_ENTER, None);
    for entry in &syscalls.entries {
        let mut readings = Vec::new();
        if wants_any {
            readings.push((plan_reading(core, SYS_ENTER, None, EventSource::AnySyscallEntry(entry)), None));
        }
        if let Some(syscall) = &entry.syscall
            && let Some([name, _]) = syscall_event_names(syscall)
            && core.events.wants(&name, None)
        {
            // A system call of the 32-bit ABI has no event of its own.
            let reads = &mut core.recorder.graph.sink.capture_mut().reads;
            let unless = (entry.abi == Abi::Either).then(|| reads.word(syscalls.is_compat.clone()));
            readings.push((plan_reading(core, &name, None, EventSource::SyscallEntry(syscall)), unless));
        }
        if !readings.is_empty() {
            core.table.policy_mut().rules[entry.function.index()].has_events = true;
            core.recorder.events_mut().set_at_entry(entry.function, readings);
        }
    }
    let has_events =
        |probe: &Probe| matches!(probe.role, Role::Entry(function) if core.table.rule(function).has_events);
    for id in core.table.select(has_events) {
        core.table.set_arm_when(id, ArmWhen::Always);
    }
}

fn add_syscall_exits<T: Target>(core: &mut Core<'_, T>, syscalls: &Syscalls, slide: u64) {
    let Ok(sites) = &syscalls.exits else { return };
    let always =
        core.events.wants(SYS_EXIT, None).then(|| plan_reading(core, SYS_EXIT, None, EventSource::AnySyscallExit));
    let mut by_number = FxHashMap::default();
    for (_, syscall) in syscalls.described() {
        if let Some([_, name]) = syscall_event_names(syscall)
            && let Some(number) =
                syscall_number(core.recorder.code().kernel, syscall).filter(|_| core.events.wants(&name, None))
        {
            by_number.insert(number.into(), plan_reading(core, &name, None, EventSource::SyscallExit(syscall)));
        }
    }
    if always.is_none() && by_number.is_empty() {
        return;
    }
    let reads = &mut core.recorder.graph.sink.capture_mut().reads;
    let by_syscall = (!by_number.is_empty()).then(|| SyscallExits {
        number: reads.word(syscalls.number(&syscalls.saved_registers)),
        is_compat: reads.word(syscalls.is_compat.clone()),
        by_number,
    });
    let readings = InnerReadings { of_task: None, always, by_syscall };
    for site in sites {
        add_inner(core, InnerSite { address: site.address.wrapping_add(slide), ..*site }, readings.clone());
    }
}

/// Plans the values of the event `name` at one site. `module` is the index of the loaded module that defines the event.
fn plan_reading<T>(core: &mut Core<'_, T>, name: &str, module: Option<usize>, source: EventSource<'_>) -> Reading {
    let (code, capture) = core.recorder.graph.sink.code_and_capture();
    let loaded = module.map(|index| &code.modules[index]);
    let requests = capture.requests_for_event(name, loaded.map(|loaded| loaded.module.name.as_str()));
    let values = code.scope(loaded).event_values(name, source, &requests, &mut capture.reads);
    capture.note_outcome(name, &requests, &values.problems);
    Reading { schema: core.recorder.events_mut().add_schema(values.schema), readers: values.readers }
}
