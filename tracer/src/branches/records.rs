//! Writes branch records to the trace, each under the task that made it.

use guestgraph_graph::branch::{Seen, Source};
use guestgraph_graph::{Kind, Nanos, Record, TaskId};

use super::{calls, lose_branches, tracers};
use crate::order::Core;
use crate::recorder::shadow::needs_shadow_stack;
use crate::target::{BranchRecord, BranchTracers, Fetched, TakenBranch, Target};

pub struct RecordReader {
    /// For each vCPU, the source that was attached last.
    sources: Vec<Option<Source>>,
    /// Whether there are probes to say which task is running.
    pub(super) has_probes: bool,
    /// Room for the words that a step fetches, so that a step allocates nothing.
    pub(super) fetched: Fetched,
}

impl RecordReader {
    pub fn new(cpu_count: u16, has_probes: bool) -> Self {
        Self { sources: vec![None; cpu_count.into()], has_probes, fetched: Fetched::default() }
    }

    /// Notes where the records of `cpu` come from now, and returns where they came from before.
    pub fn replace_source(&mut self, cpu: u16, source: Source) -> Option<Source> {
        self.sources[usize::from(cpu)].replace(source)
    }
}

/// Takes the records of `cpu` that have been collected, as [`take`] does.
pub fn take_all<T: Target>(
    core: &mut Core<'_, T>,
    cpu: u16,
    stepped: Option<&T::Vcpu<'_>>,
    running_task: Option<TaskId>,
) -> Result<(), T::Error> {
    while let Some(record) = tracers(core, cpu).next_record() {
        take(core, cpu, record, stepped, running_task)?;
    }
    Ok(())
}

/// Takes one record. `stepped` is the vCPU, if it has only just taken this branch. `running_task` is the task that it is running
/// now, if that is known.
pub fn take<T: Target>(
    core: &mut Core<'_, T>,
    cpu: u16,
    record: BranchRecord,
    stepped: Option<&T::Vcpu<'_>>,
    running_task: Option<TaskId>,
) -> Result<(), T::Error> {
    let Some(source) = core.branch_reader.sources[usize::from(cpu)] else { return Ok(()) };
    let latest = core.recorder.graph.cpu(cpu).latest;
    let is_task_known = !needs_shadow_stack(source) || core.recorder.shadows.is_task_certain(cpu);
    let task = latest.filter(|_| is_task_known).map_or(TaskId(0), |at| at.task);
    // The hardware's clock is coarser than ours, and must not put a branch before the hit that led to it.
    let earliest = latest.map_or(Nanos(0), |at| at.time);
    match record {
        BranchRecord::Branch(branch) => {
            let own = if source.sees_guest() { core.target.without_detours(branch) } else { Some(branch) };
            let Some(mut branch) = own else { return Ok(()) };
            branch.time = branch.time.max(earliest);
            write_branch(core, cpu, task, source, &branch);
            match stepped {
                Some(vcpu) => calls::follow_step(core, vcpu, &branch),
                None if source.sees_guest() => calls::follow_record(core, cpu, &branch),
                None => Ok(()),
            }
        }
        BranchRecord::Gap(gap) => {
            let output = core.recorder.output();
            let time = if needs_shadow_stack(source) { earliest } else { output.now() };
            output.push(Record::new(time, cpu, task, Kind::Branch(source, Seen::Gap(gap))));
            if source.sees_guest() {
                lose_branches(core, cpu, time, running_task);
            }
            Ok(())
        }
    }
}

fn write_branch<T>(core: &mut Core<'_, T>, cpu: u16, task: TaskId, source: Source, branch: &TakenBranch) {
    let graph = &mut core.recorder.graph;
    if graph.mutes(cpu) {
        return;
    }
    let mut locate =
        |address| if source.sees_guest() { graph.sink.locate(address) } else { graph.sink.locate_in_host(address) };
    let seen = Seen::Branch { transfer: branch.transfer, from: locate(branch.from), to: locate(branch.to) };
    graph.sink.output.push(Record::new(branch.time, cpu, task, Kind::Branch(source, seen)));
}
