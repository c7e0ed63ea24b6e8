//! Answers questions about a kernel's capabilities, one at a time or all at once.

use std::sync::LazyLock;

use super::{Capabilities, Missing, SiteCount, UNKNOWN_RELEASE, enable};
use crate::events::{REPORTED, SYS_ENTER, SYS_EXIT};
use crate::hooks::HOOKS;
use crate::{HookKind, Probing};

const NOT_NEEDED: &str = "not needed for this kernel, as it is probed";

/// Something that a kernel may or may not support.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    /// The kernel can run on the machine that guestgraph has for its architecture.
    Recording,
    /// The kernel's functions have names.
    Symbols,
    /// Functions have entry sites, so that probes see their calls.
    Sites,
    /// Returns have room for a probe.
    ReturnSites,
    /// There is room for the trap that swapped return addresses point to.
    ReturnStub,
    /// The kernel describes its types.
    Btf,
    /// The pids and names of tasks can be read.
    TaskIdentity,
    /// Trampolines can record calls without leaving the guest.
    InlineProbes,
    /// Loaded modules can be read.
    Modules,
    /// The log can be read from the kernel's ring buffer.
    Log,
    /// Recording can begin at `start_kernel`.
    TraceFromBoot,
    /// Recording can begin just before the first user process, with no help from that process.
    TraceFromInit,
    /// The kernel has a place for this kind of hook.
    Hook(HookKind),
    /// The kernel's tracepoints can be found.
    Tracepoints,
    /// The kernel describes the parameters of its system calls.
    SyscallTypes,
    /// The kernel can give the event with this name, which includes its system.
    Event(&'static str),
}

/// The state of one capability.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The capability's name, such as `btf`, `hook:panic` or `event:sched:sched_switch`.
    pub name: &'static str,
    /// A description of what was found, or else the reason why the capability is off.
    pub result: Result<String, Missing>,
}

struct NamedCapability {
    name: String,
    capability: Capability,
}

/// Every capability, in the order of the report.
static ALL: LazyLock<Vec<NamedCapability>> = LazyLock::new(|| {
    let mut all = Vec::new();
    let mut add = |name: &str, capability| all.push(NamedCapability { name: name.into(), capability });
    add("recording", Capability::Recording);
    add("symbols", Capability::Symbols);
    add("sites", Capability::Sites);
    add("return_sites", Capability::ReturnSites);
    add("return_stub", Capability::ReturnStub);
    add("btf", Capability::Btf);
    add("task_identity", Capability::TaskIdentity);
    add("inline_probes", Capability::InlineProbes);
    add("modules", Capability::Modules);
    add("log", Capability::Log);
    add("trace_from_boot", Capability::TraceFromBoot);
    add("trace_from_init", Capability::TraceFromInit);
    add("tracepoints", Capability::Tracepoints);
    add("syscall_types", Capability::SyscallTypes);
    for hook in HOOKS {
        add(&format!("hook:{}", hook.name), Capability::Hook(hook.kind));
    }
    for event in REPORTED {
        add(&format!("event:{event}"), Capability::Event(event));
    }
    all
});

fn available<T>(part: &Result<T, Missing>) -> Result<&T, Missing> {
    part.as_ref().map_err(Missing::clone)
}

impl Capabilities {
    /// Succeeds if the kernel has `capability`, and otherwise says why it does not and what would turn it on.
    pub fn check(&self, capability: Capability) -> Result<(), Missing> {
        self.describe(capability).map(drop)
    }

    /// The kernel's own events that cannot be recorded, each with the reason. If the kernel cannot say which events it has,
    /// those are some that every Linux has.
    pub fn missing_events(&self) -> Vec<(&str, Missing)> {
        let all = self.tracepoints.iter().flat_map(|tracepoints| &tracepoints.all);
        let obstructed = all.filter_map(|tracepoint| Some((tracepoint.name.as_str(), tracepoint.obstacle.clone()?)));
        REPORTED
            .into_iter()
            .filter_map(|name| Some((name, self.describe_event(name).err()?)))
            .chain(obstructed)
            .collect()
    }

    /// The state of every capability. The names are the same for every kernel.
    pub fn findings(&self) -> Vec<Finding> {
        ALL.iter().map(|named| Finding { name: &named.name, result: self.describe(named.capability) }).collect()
    }

    fn describe(&self, capability: Capability) -> Result<String, Missing> {
        let arch = self.architecture.get();
        Ok(match capability {
            Capability::Recording => {
                available(&self.recording)?;
                let place = if self.probing == Probing::Emulated { " under QEMU" } else { "" };
                format!("{} kernels can be recorded{place}", arch.name())
            }
            Capability::Symbols => format!("{} functions", available(&self.function_count)?),
            Capability::Sites => match *available(&self.site_count)? {
                SiteCount { mcount, added: 0 } => format!("{mcount} mcount sites"),
                SiteCount { mcount, added } => {
                    format!("{mcount} mcount sites, and {added} entries that are probed without one")
                }
            },
            Capability::ReturnSites => match available(&self.exits)? {
                Some(exits) => match (exits.sites().len(), exits.with_unseen_returns().len()) {
                    (sites, 0) => format!("{sites} exit sites"),
                    (sites, unseen) => format!(
                        "{sites} exit sites; {unseen} functions can also return where there is no room for one, \
                         which the inline engine has to infer"
                    ),
                },
                None => "QEMU's plugin sees every return".into(),
            },
            Capability::ReturnStub => match available(&self.spare_text)? {
                Some(address) => format!("padding at {address:#x}"),
                None => NOT_NEEDED.into(),
            },
            Capability::Btf => format!("{} types", available(&self.btf)?.type_count()),
            Capability::TaskIdentity => match self.tasks.why_no_identities() {
                Some(missing) => return Err(missing.clone()),
                None if self.btf.is_err() => {
                    "the pid and the name of each task can be read, at inferred offsets".into()
                }
                None => "the pid and the name of each task can be read".into(),
            },
            Capability::InlineProbes if self.probing == Probing::Emulated => {
                available(&self.site_count)?;
                self.describe(Capability::TaskIdentity)?;
                "QEMU's plugin can find the current task".into()
            }
            Capability::InlineProbes => {
                available(&self.exits)?;
                self.tasks.offsets_or_reason()?;
                available(&self.site_count)?;
                "trampolines can find the current task".into()
            }
            Capability::Modules => {
                available(&self.modules)?;
                "loaded modules can be read".into()
            }
            Capability::Log => {
                available(&self.log)?;
                "the log can be read from its ring buffer".into()
            }
            Capability::TraceFromBoot => format!("a trap at {:#x}", available(&self.boot_start)?),
            Capability::TraceFromInit => format!("a trap at {:#x}", available(&self.before_init)?),
            Capability::Hook(kind) => self.describe_hook(kind)?,
            Capability::Tracepoints => {
                let tracepoints = available(&self.tracepoints)?;
                format!("{} tracepoints at {} sites", tracepoints.all.len(), tracepoints.probes.sites.len())
            }
            Capability::SyscallTypes => {
                let syscalls = available(&self.syscalls)?;
                syscalls.check_described()?;
                format!("{} system calls", syscalls.described().count())
            }
            Capability::Event(name) => self.describe_event(name)?,
        })
    }

    fn describe_hook(&self, kind: HookKind) -> Result<String, Missing> {
        if let Some(missing) = self.hooks.why_missing(kind) {
            return Err(missing.clone());
        }
        Ok(match self.hooks.found.iter().filter(|hook| hook.kind == kind).count() {
            0 => NOT_NEEDED.into(),
            count => count_probes(count),
        })
    }

    fn describe_event(&self, name: &str) -> Result<String, Missing> {
        Ok(count_probes(match name {
            SYS_ENTER => available(&self.syscalls)?.entries.len(),
            SYS_EXIT => available(&available(&self.syscalls)?.exits)?.len(),
            _ => {
                let tracepoints = available(&self.tracepoints)?;
                let Some(tracepoint) = tracepoints.all.iter().find(|tracepoint| tracepoint.name == name) else {
                    let fix = if name.starts_with("module:") { &enable("CONFIG_MODULES=y") } else { UNKNOWN_RELEASE };
                    return Err(Missing::new(format!("the kernel has no tracepoint {name}"), fix));
                };
                tracepoint.obstacle.clone().map_or(Ok(()), Err)?;
                tracepoints.probes.sites.iter().filter(|site| site.tracepoint == tracepoint.address).count()
            }
        }))
    }
}

fn count_probes(count: usize) -> String {
    if count == 1 { "1 probe".into() } else { format!("{count} probes") }
}
