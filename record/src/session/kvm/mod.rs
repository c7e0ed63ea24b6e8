//! A session in our own VMM, on a KVM that this process has open.

mod backend;
mod monitor;
mod tripwires;

use std::fs::File;
use std::io::Write;

use guestgraph_bts::Source;
use guestgraph_graph::{End, Store};
use guestgraph_guest::Prologue;
use guestgraph_shares::{Connection, Protocol};
use guestgraph_tracer::hardware_needs_traps;
use guestgraph_vmm::inline::Costs;
use guestgraph_vmm::{self as vmm, Boot, FileServer, Host, Machine, ShareKind, Speed, Stop};
use tracing::debug;

use self::backend::Kvm;
use super::sources::{SourceCheck, Sources};
use super::{Launch, notify, open_disks};
use crate::control::Inbox;
use crate::kvm::InlineEngine;
use crate::plan::{Plan, TracingPlan, without_inline};
use crate::{Error, Outcome, Streams};

/// The host that a session runs on.
#[derive(Clone, Copy)]
pub struct SessionHost<'a> {
    pub kvm: &'a Host,
    pub speed: Speed,
    pub check_source: SourceCheck<'a>,
}

/// Runs `plan` to its end. The trace goes to `store`, and not to the one in `streams`.
pub fn run(
    plan: &Plan,
    host: SessionHost<'_>,
    store: impl Store + 'static,
    mut streams: Streams,
    inbox: Option<&Inbox>,
) -> Result<Outcome, Error> {
    let mut sources = Sources::new(plan, host.check_source);
    let launch_source = sources.choose_for_launch(&mut streams.notices)?;
    let inline = try_inline_engine(plan, host.kvm, launch_source, &mut streams.notices)?;
    let mut header = plan.header.clone();
    if inline.is_none() && plan.has_probes() {
        header.engine = "breakpoint".into();
    }
    debug!(engine = header.engine, cpus = header.cpus, cmdline = header.cmdline, "booting the guest");

    let disks = open_disks(plan)?;
    let machine = build_machine(plan, host.kvm, &disks, std::mem::take(&mut streams.channels.shares))?;
    let vm = &machine.vm().clone();
    choose_prefaulting(plan, vm, &mut streams.notices);
    let launch = Launch { plan, header: &header, vm: vm.clone(), disks: &disks, sources, launch_source };
    launch.run(Kvm::new(plan, vm, host.speed, inline)?, store, streams, inbox, |session| {
        Ok(match machine.run(session)? {
            Stop::PowerOff | Stop::Reset => End::Poweroff,
            Stop::TripleFault => End::Crash,
            Stop::Requested => End::Unknown,
        })
    })
}

/// Has all of a Linux guest's RAM faulted in before it is recorded, unless that would leave the host short. The emulated host's
/// times say nothing of hardware, and there it would take seconds.
fn choose_prefaulting(plan: &Plan, vm: &vmm::Vm, notices: &mut dyn Write) {
    if !plan.is_linux() || !plan.has_probes() || plan.header.host != crate::host::NATIVE {
        return;
    }
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available_kib =
        meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next()?.parse().ok());
    if available_kib.is_none_or(|kib: u64| plan.memory / 1024 <= kib / 2) {
        vm.prefault_all_ram();
    } else {
        let notice = "the guest's memory is more than half of what this machine has free, so it is not faulted in ahead, \
                      and a call that is the first to touch a page will seem slow";
        notify(notices, notice);
    }
}

/// Tries the inline engine's trampolines on this host, if the plan has that engine and `launch_source` allows it.
fn try_inline_engine(
    plan: &Plan,
    kvm: &Host,
    launch_source: Option<Source>,
    notices: &mut dyn Write,
) -> Result<Option<InlineEngine>, Error> {
    let Some(TracingPlan { inline: Some(request), kernel, .. }) = &plan.tracing else { return Ok(None) };
    // All entries are charged the same, so what counts is the kind of site that most of them have.
    let moved_entries = kernel.detours(false).iter().filter(|detour| detour.has_entry).count();
    let has_fentry_sites = kernel.prologue() == Prologue::Fentry && moved_entries < kernel.sites().len() / 2;
    let notice = match launch_source {
        Some(source) if source != Source::Step => without_inline(&hardware_needs_traps(source), false)?,
        _ => match Costs::measure(kvm, plan.header.cpus, has_fentry_sites) {
            Ok(costs) => {
                debug!(?costs, "measured the trampolines, in nanoseconds");
                return Ok(Some(InlineEngine {
                    costs,
                    ring_bytes: request.ring_bytes,
                    is_required: request.is_required,
                }));
            }
            Err(error) => without_inline(&error.to_string(), request.is_required)?,
        },
    };
    notify(notices, &notice);
    Ok(None)
}

/// A file server in another process.
struct RemoteServer(Connection);

impl FileServer for RemoteServer {
    fn answer(&mut self, request: &[u8]) -> std::io::Result<&[u8]> {
        self.0.exchange(request)
    }
}

fn build_machine(plan: &Plan, kvm: &Host, images: &[(File, bool)], servers: Vec<File>) -> Result<Machine, Error> {
    let mut disks = Vec::new();
    for (disk, &(ref image, read_only)) in plan.disks.iter().zip(images) {
        let file = image.try_clone().map_err(|cause| Error::Read { path: disk.path.clone(), cause })?;
        disks.push(vmm::Disk { file, read_only });
    }
    let boot = Boot {
        kernel: &plan.image,
        initrd: &plan.initrd,
        cmdline: &plan.header.cmdline,
        cpus: plan.header.cpus,
        memory: plan.memory,
    };
    let shares = plan.shares.iter().zip(servers).map(|(share, stream)| vmm::Share {
        kind: if share.protocol == Protocol::Fuse { ShareKind::VirtioFs } else { ShareKind::NineP },
        tag: share.tag.clone(),
        is_writable: share.is_writable,
        server: Box::new(RemoteServer(Connection::new(stream))),
    });
    let machine = Machine::new(kvm, &boot, disks, shares.collect())?;
    if plan.may_branch() {
        machine.enable_branch_records(kvm)?;
    }
    Ok(machine)
}
