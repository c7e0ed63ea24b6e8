//! Reads the tracepoints that have an event, from the tables that a kernel or a module registers them with.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Probes, SYS_ENTER, SYS_EXIT, Targets, find_probes};
use crate::capabilities::{UNKNOWN_RELEASE, enable};
use crate::sites::SiteFinder;
use crate::{Architecture, Memory, MemoryReader, Missing, Probing, TypeError, Types, linux};

/// No kernel or module has this many events, or names this long.
const MAX_TABLE_SIZE: u64 = 1 << 20;
const MAX_NAME_LEN: u64 = 128;

const RECORD_ITS_FUNCTION: &str = "no config option controls this; record the function that the tracepoint is in";

/// A tracepoint that has an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tracepoint {
    /// The event's name, as `SYSTEM:NAME`.
    pub name: String,
    /// The address of its `struct tracepoint`.
    pub address: u64,
    /// Why it cannot be recorded, if it cannot.
    pub obstacle: Option<Missing>,
    /// The addresses of the static keys that have to be on for it to fire. Its own comes first.
    pub keys: Vec<u64>,
    /// The address of its name, which is a positive number when it is read as one.
    pub(super) name_address: u64,
    /// The function that calls each of its callbacks.
    pub(super) iterator: u64,
    /// The trampoline of the static call that its sites make in place of a call of that, in a kernel that has those.
    pub(super) trampoline: Option<u64>,
    /// The function that the kernel calls before it turns the tracepoint on, or 0.
    registration: u64,
}

impl Tracepoint {
    /// Whether its event is recorded at its own sites. Those at the start and the end of every system call are not.
    pub fn can_be_probed(&self) -> bool {
        self.obstacle.is_none() && ![SYS_ENTER, SYS_EXIT].contains(&self.name.as_str())
    }

    /// The same tracepoint in a kernel that KASLR has moved by `slide`.
    pub fn slid(&self, slide: u64) -> Self {
        let moved = |address: u64| address.wrapping_add(slide);
        Self {
            address: moved(self.address),
            keys: self.keys.iter().copied().map(moved).collect(),
            name_address: moved(self.name_address),
            iterator: moved(self.iterator),
            trampoline: self.trampoline.map(moved),
            ..self.clone()
        }
    }
}

/// Where a tracepoint keeps the pointer to its registration function.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Registration {
    offset: u64,
    /// Since Linux 6.13 that offset has a pointer to another structure, which has the function at this offset.
    inner_offset: Option<u64>,
}

/// The offsets of what is read from the kernel's structures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    architecture: Architecture,
    // In `struct trace_event_call`:
    class: u64,
    tracepoint: u64,
    // In `struct trace_event_class`:
    system: u64,
    // In `struct tracepoint`:
    name: u64,
    key: u64,
    iterator: u64,
    trampoline: u64,
    registration: Registration,
    pub(super) callbacks: u64,
    /// Whether static keys are patched into the text. Otherwise the code reads them.
    pub(super) has_jump_labels: bool,
}

impl Layout {
    fn read(architecture: Architecture, types: &dyn Types) -> Result<Self, TypeError> {
        let registration = match types.offset("tracepoint", "regfunc") {
            Ok(offset) => Registration { offset, inner_offset: None },
            Err(_) => Registration {
                offset: types.offset("tracepoint", "ext")?,
                inner_offset: Some(types.offset("tracepoint_ext", "regfunc")?),
            },
        };
        Ok(Self {
            architecture,
            class: types.offset("trace_event_call", "class")?,
            tracepoint: types.offset("trace_event_call", "tp")?,
            system: types.offset("trace_event_class", "system")?,
            name: types.offset("tracepoint", "name")?,
            key: types.offset("tracepoint", "key")?,
            iterator: types.offset("tracepoint", "iterator")?,
            trampoline: types.offset("tracepoint", "static_call_tramp")?,
            registration,
            callbacks: types.offset("tracepoint", "funcs")?,
            has_jump_labels: types.offset("static_key", "entries").is_ok(),
        })
    }

    /// Reads the tracepoints of the events that `table` points to.
    pub fn read_table(&self, memory: &impl Memory, table: Range<u64>) -> Vec<Tracepoint> {
        let model = self.architecture.get().data_model();
        let reader = MemoryReader::new(memory, model);
        let table = reader.read_block(table.start, table.end.wrapping_sub(table.start), MAX_TABLE_SIZE);
        model.words(&table.unwrap_or_default()).filter_map(|event| self.read_event(&reader, event)).collect()
    }

    fn read_event(&self, reader: &MemoryReader<'_, impl Memory>, event: u64) -> Option<Tracepoint> {
        let member = |structure: u64, offset| reader.read_word(structure.wrapping_add(offset));
        let address = member(event, self.tracepoint)?;
        let system = reader.read_string(member(member(event, self.class)?, self.system)?, MAX_NAME_LEN);
        // An event with no tracepoint has its name in that member, and text is no pointer.
        let name_address = member(address, self.name).filter(|&name| reader.read_array::<1>(name).is_some())?;
        let name = format!("{system}:{}", reader.read_string(name_address, MAX_NAME_LEN));
        let registration = match (member(address, self.registration.offset)?, self.registration.inner_offset) {
            (structure @ 1.., Some(offset)) => member(structure, offset)?,
            (function, _) => function,
        };
        let obstacle = (registration != 0).then(|| {
            let reason = "its registration function sets up state that it may depend on";
            Missing::new(reason, RECORD_ITS_FUNCTION)
        });
        let keys = vec![address.wrapping_add(self.key)];
        let code = |pointer| reader.code_address(self.architecture.get(), pointer);
        Some(Tracepoint {
            name,
            address,
            obstacle,
            keys,
            name_address,
            iterator: code(member(address, self.iterator)?),
            trampoline: Some(member(address, self.trampoline)?).filter(|&trampoline| trampoline != 0),
            registration: code(registration),
        })
    }
}

/// The tracepoints of a kernel itself, and the probes for them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tracepoints {
    pub(crate) layout: Layout,
    /// Every tracepoint that has an event.
    pub all: Vec<Tracepoint>,
    /// The probes in the kernel's own text.
    pub probes: Probes,
}

impl Tracepoints {
    pub(crate) fn find(finder: &SiteFinder<'_>, types: &dyn Types) -> Result<Self, Missing> {
        let no_events = || {
            Missing::new(
                "the kernel has no table of events",
                enable("CONFIG_EVENT_TRACING=y, and before Linux 5.17 with CONFIG_KALLSYMS_ALL=y"),
            )
        };
        let layout = Layout::read(finder.vmlinux.architecture, types);
        let table = finder.symbols.range(linux::EVENT_TABLE);
        let layout = layout.map_err(|error| match (error, &table) {
            (_, None) => no_events(),
            (error, _) => error.into_missing(UNKNOWN_RELEASE),
        })?;
        // Only on x86 can an instruction that reads a key be made to read something else.
        if !layout.has_jump_labels && finder.arch.usual_probing() == Probing::Emulated {
            return Err(Missing::new(
                "the kernel's tracepoints have no static branches",
                enable("CONFIG_JUMP_LABEL=y"),
            ));
        }
        let mut all = layout.read_table(finder.vmlinux, table.ok_or_else(no_events)?);
        for tracepoint in all.iter_mut().filter(|tracepoint| tracepoint.registration != 0) {
            see_past_registration(finder, tracepoint);
        }

        let image = finder.text.start..finder.text.start.saturating_add(linux::MAX_IMAGE_SIZE);
        let targets = Targets::new(&layout, all.iter(), image);
        let jump_table = finder.symbols.range(linux::JUMP_TABLE).unwrap_or_default();
        let functions = finder.functions.iter().map(|(id, _)| finder.code(id));
        let mut probes = find_probes(finder.arch, finder.vmlinux, &targets, functions, jump_table);
        // A site may call a copy of the iterator that the compiler has given other parameters.
        let names = finder.functions.iter().map(|(_, function)| function.name());
        for (copied, _) in names.filter_map(|name| name.strip_prefix("__traceiter_")?.split_once('.')) {
            let is_it = |tracepoint: &&Tracepoint| {
                tracepoint.trampoline.is_none() && tracepoint.name.ends_with(&format!(":{copied}"))
            };
            probes.unreached.extend(all.iter().filter(is_it).map(|tracepoint| tracepoint.address));
        }
        for tracepoint in all.iter_mut().filter(|tracepoint| probes.unreached.contains(&tracepoint.address)) {
            let reason = "one of its sites branches as it works out its arguments, and has no place for a probe";
            tracepoint.obstacle = Some(Missing::new(reason, RECORD_ITS_FUNCTION));
        }
        Ok(Self { layout, all, probes })
    }

    /// Whether the switches are static branches, which the guest checks before it patches them.
    pub fn has_jump_labels(&self) -> bool {
        self.layout.has_jump_labels
    }
}

/// Clears the obstacle of a tracepoint whose registration function is not needed, or only turns on another key.
fn see_past_registration(finder: &SiteFinder<'_>, tracepoint: &mut Tracepoint) {
    let Some(function) = finder.functions.at(tracepoint.registration) else { return };
    let is_named = |id, names: &[&str]| finder.functions[id].names().iter().any(|name| names.contains(&name.as_str()));
    let enables_key = |callee| finder.functions.at(callee).is_some_and(|id| is_named(id, linux::KEY_ENABLERS));
    if let Some(key) = finder.arch.sole_argument(finder.code(function), &enables_key) {
        tracepoint.keys.push(key);
    } else if !is_named(function, linux::NEEDLESS_REGISTRATIONS) {
        return;
    }
    tracepoint.obstacle = None;
}
