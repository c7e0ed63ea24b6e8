//! Makes hits of the calls and returns in branch records, for the functions that no probe sees.
//!
//! A call is a branch to a function's entry, by whatever route. That takes in tail calls, and folds thunks away.

use guestgraph_graph::branch::Transfer;
use guestgraph_graph::{Nanos, Origin};
use guestgraph_guest::{FunctionId, SpecialCode};

use super::lose_branches;
use crate::arming;
use crate::order::Core;
use crate::recipes::{ExitKind, RecipeId};
use crate::recorder::graph::outside_frames;
use crate::recorder::shadow::Frame;
use crate::target::{Callee, EntryHit, FetchPoint, Fetched, Hit, HitKind, HitTask, StoppedCpu, TakenBranch, Target};

/// Returns the function that `branch` enters, if it is for branch records to show that function's calls.
fn entered_function<T>(core: &Core<'_, T>, branch: &TakenBranch) -> Option<FunctionId> {
    let code = core.recorder.code();
    let entries = code.kernel.arch().entry_offsets();
    let function =
        code.function_at(branch.to).filter(|function| entries.contains(&(branch.to - function.extent.start)))?;
    let is_call = match branch.transfer {
        Transfer::Call => true,
        // A loop may go back to its own function's first byte.
        Transfer::Jump | Transfer::Conditional => !function.extent.contains(&branch.from),
        // A retpoline makes an indirect call by returning to its target.
        Transfer::Return => code.special_code_at(branch.from) == Some(SpecialCode::Dispatcher),
        _ => false,
    };
    let rule = core.table.rule(function.id);
    let is_wanted = !rule.is_probed && (rule.is_traced() || rule.mark.is_some());
    (is_call && is_wanted).then_some(function.id)
}

fn entry(function: FunctionId, return_address: u64, in_interrupt: bool) -> HitKind {
    HitKind::Entry(EntryHit { callee: Callee::Branch(function), return_address, in_interrupt, plain_key: None })
}

/// Records a hit, and arms the probes for a subtree if the hit begins one.
fn record<T: Target>(core: &mut Core<'_, T>, hit: &Hit<'_>) -> Result<(), T::Error> {
    let has_opened = core.recorder.record(&core.table, hit);
    if has_opened
        && let HitKind::Entry(EntryHit { callee: Callee::Branch(function), .. }) = hit.kind
        && core.table.rule(function).begins_recording()
    {
        arming::arm_for_call(core)?;
    }
    Ok(())
}

/// Follows a branch that `vcpu` has only just taken, so that its registers show the frame and the task.
pub fn follow_step<T: Target>(
    core: &mut Core<'_, T>,
    vcpu: &T::Vcpu<'_>,
    branch: &TakenBranch,
) -> Result<(), T::Error> {
    let cpu = T::inspect(vcpu);
    let arch = core.recorder.code().kernel.arch();
    let layout = &core.recorder.graph.layout;
    let recipes = core.table.recipes();
    let entry_slot = arch.slot_after_call(cpu.stack_pointer());

    let (slot, kind, recipe);
    if let Some(function) = entered_function(core, branch)
            && let Some(return_address) = core.target.return_address(vcpu, entry_slot)
            // Assembly also jumps to labels with anything at all on top of its stack.
            && arch.follows_call(&cpu, return_address)
    {
        slot = entry_slot;
        kind = entry(function, return_address, cpu.in_interrupt(layout));
        recipe = core.table.rule(function).recipe;
    } else if branch.transfer == Transfer::Return {
        slot = arch.slot_after_return(cpu.stack_pointer());
        kind = HitKind::Exit(Origin::Branch, arch.has_link_register().then_some(branch.to));
        recipe = recipes.for_exit(ExitKind::ANY_RETURN);
    } else {
        return Ok(());
    }

    let Some(task) = cpu.task(layout, slot) else {
        if matches!(kind, HitKind::Entry(_)) {
            core.recorder.output().note_lost_hit(cpu.index());
        }
        return Ok(());
    };
    // A thunk's return says nothing of where the function was left.
    let site = if core.recorder.code().special_code_at(branch.from).is_some() { 0 } else { branch.from };
    let point = FetchPoint { site, slot, return_address: Some(branch.to) };
    let mut fetched = std::mem::take(&mut core.branch_reader.fetched);
    core.target.fetch(vcpu, point, recipe, &mut fetched);
    let Fetched { words, emitted } = &fetched;
    let recorded = record(core, &Hit { cpu: cpu.index(), time: branch.time, slot, task, kind, recipe, words, emitted });
    core.branch_reader.fetched = fetched;
    recorded
}

/// Follows a branch that the hardware recorded on `cpu` some time ago, by the shadow stack of the running task.
pub fn follow_record<T: Target>(core: &mut Core<'_, T>, cpu: u16, branch: &TakenBranch) -> Result<(), T::Error> {
    follow_context_switch(core, cpu, branch);
    if !core.recorder.shadows.is_task_certain(cpu) {
        return Ok(());
    }
    let Some(latest) = &mut core.recorder.graph.cpu_mut(cpu).latest else { return Ok(()) };
    latest.time = branch.time;
    let task = latest.task;
    let hit_in = |frame: Frame, kind| Hit {
        cpu,
        time: branch.time,
        slot: frame.slot,
        task: HitTask::Unchanged { stack: frame.stack },
        kind,
        recipe: RecipeId::PLAIN,
        words: &[],
        emitted: &[],
    };

    let from = core.recorder.code().special_code_at(branch.from);
    let shadow = core.recorder.shadows.of_task(task);
    let mut ended = None;
    match (branch.transfer, from) {
        // The calls and returns inside a retpoline or a return thunk only steer the CPU's speculation.
        (Transfer::Call | Transfer::Return, Some(SpecialCode::Dispatcher)) => {}
        (Transfer::Call, Some(SpecialCode::ReturnThunk)) => {}
        (Transfer::Call, _) => shadow.push(Some(branch.from.wrapping_add(branch.length.into()))),
        (Transfer::Interrupt, _) => shadow.push(None),
        (Transfer::Return, _) => ended = shadow.pop(Some(branch.to)),
        (Transfer::InterruptReturn, _) => ended = shadow.pop(None),
        _ => {}
    }
    if let Some(frame) = ended {
        record(core, &hit_in(frame, HitKind::Exit(Origin::Branch, None)))?;
    }

    let Some(function) = entered_function(core, branch) else { return Ok(()) };
    let enclosing = core.recorder.graph.builder.innermost(task).map(|(stack, slot)| Frame { stack, slot });
    let Some((return_address, frame)) = core.recorder.shadows.of_task(task).enter_function(enclosing) else {
        return Ok(());
    };
    record(core, &hit_in(frame, entry(function, return_address, false)))
}

/// A branch into the context switch leaves it open which task the branches after it belong to.
fn follow_context_switch<T>(core: &mut Core<'_, T>, cpu: u16, branch: &TakenBranch) {
    let is_switching = core.recorder.code().special_code_at(branch.to) == Some(SpecialCode::ContextSwitch);
    let is_task_certain = core.recorder.shadows.is_task_certain(cpu);
    if is_switching && is_task_certain {
        if !core.table.policy().sees_switches {
            lose_branches(core, cpu, branch.time, None);
        }
        core.recorder.shadows.set_task_certain(cpu, false);
    } else if !is_switching && !is_task_certain && !core.branch_reader.has_probes {
        begin_anonymous_task(core, cpu, branch.time);
    }
}

/// With no probe to say which task is running, each stretch between context switches counts as a task of its own.
fn begin_anonymous_task<T>(core: &mut Core<'_, T>, cpu: u16, time: Nanos) {
    let graph = &mut core.recorder.graph;
    let at = outside_frames(time, cpu, graph.tasks.next_number());
    graph.forget_identity(cpu);
    if let Some(last_hit) = graph.cpu_mut(cpu).latest.replace(at) {
        graph.builder.end_task(&last_hit, &mut graph.sink);
    }
    core.recorder.shadows.set_task_certain(cpu, true);
}
