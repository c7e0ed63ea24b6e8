//! What a trace ends with: the tracer's counts, and where each vCPU is.

use guestgraph_graph::{Nanos, Summary, Whereabouts};

use crate::arming::Mode;
use crate::branches::Branches;
use crate::modules::Modules;
use crate::order::Core;
use crate::patching::Patching;
use crate::plan::{Role, TraceSpec};
use crate::target::Target;

/// Returns the summary of a trace that ended now. How the run ended is left for the caller to fill in.
pub fn summarize<T: Target>(
    core: &mut Core<'_, T>,
    spec: &TraceSpec,
    branches: &Branches,
    modules: &Modules,
    patching: &Patching,
) -> Summary {
    let pause = core.pause();
    let overhead = core.target.overhead();
    let call_cost = match overhead.inline_call {
        Some(cost) if core.arming.mode() != Mode::Traps => cost,
        _ => overhead.trapped_call,
    };
    let mut unprobed = blocked_functions(core);
    unprobed.extend_from_slice(modules.untraced());
    Summary {
        end_ns: core.recorder.output().now().0,
        vm_exits: overhead.vm_exits,
        clock_dilation: overhead.clock_dilation,
        probe_cost_ns: Nanos::from(call_cost).0,
        unprobed,
        unmatched: modules.unmatched_patterns(spec),
        text_writes: patching.text_writes,
        probes_lifted: patching.overwritten_probes,
        branch_tracers: branches.attached_count(),
        engine_fallback: core.arming.fallback_reason().map(String::from),
        spoiled: core.recorder.corrupt_units(),
        vcpus: (0..core.target.cpu_count()).map(|cpu| whereabouts(core, &pause, cpu)).collect(),
        ..Summary::default()
    }
}

/// Returns the names of the functions that should be shown, but whose sites cannot be probed.
fn blocked_functions<T: Target>(core: &Core<'_, T>) -> Vec<String> {
    let mut names = Vec::new();
    for id in core.target.blocked_probes() {
        if let Some(probe) = core.table.get(id)
            && let Role::Entry(function) = probe.role
            && core.table.rule(function).is_shown
        {
            names.push(core.recorder.code().untyped_symbol(function).numbered_name());
        }
    }
    names
}

fn whereabouts<T: Target>(core: &Core<'_, T>, pause: &T::Pause, cpu: u16) -> Whereabouts {
    let graph = &core.recorder.graph;
    let mut whereabouts = Whereabouts::default();
    // Without a snapshot, the last hit says which task the vCPU was running.
    let mut task = graph.cpu(cpu).task();
    let mut identity = graph.cpu(cpu).identity;
    if let Some(snapshot) = core.target.snapshot(pause, cpu) {
        task = snapshot.task.and_then(|location| graph.tasks.with_address(location.task));
        identity = snapshot
            .identity
            .zip(snapshot.task)
            .map(|(read, location)| graph.whole_identity(task, location.task, read));
        whereabouts.rip = Some(snapshot.instruction_pointer);
        whereabouts.user_mode = snapshot.user_mode;
        whereabouts.symbol = match core.recorder.code().describe(snapshot.instruction_pointer) {
            None if snapshot.in_inline_probe => Some("an inline probe".into()),
            symbol => symbol,
        };
    }
    whereabouts.task = task.map(|task| task.0);
    whereabouts.pid = identity.map(|identity| identity.pid);
    whereabouts.comm = identity.map(|identity| identity.comm.to_text().into());
    whereabouts
}
