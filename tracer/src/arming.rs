//! Decides which probes are armed at any moment, and in which form.
//!
//! Most probes matter only while some task is inside a recorded call. The first such call arms them, and inline probes
//! then stay. Traps cost too much for that, but to arm a hundred thousand of them for each call would cost more than the
//! call does. So traps are lifted as they prove useless: code that runs outside recorded calls soon runs at full speed,
//! and the next recorded call has only those probes to arm again. The same goes for code that runs below the depth limit.

use guestgraph_guest::{HookKind, Probing};

use crate::order::Core;
use crate::plan::{ArmWhen, Probe, Role, Rule, TaskMark};
use crate::probes::ProbeTable;
use crate::recipes::ExitKind;
use crate::target::{InlineSupport, ProbeForm, ProbeId, Target};

/// Lifting probes stops every vCPU, so it waits for this many useless traps in a row.
pub const USELESS_TRAPS_BEFORE_LIFTING: usize = 64;

/// The form that probes take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Every probe is a trap.
    Traps,
    /// Probes are traps until the first entry or event, which shows the kernel's page tables. Then they become inline.
    InlinePending,
    /// Every probe that can be is inline.
    Inline,
}

/// Why nothing is being recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standby {
    /// Recording has not begun. Only the hooks are armed, so that the modules which load meanwhile become known.
    BeforeRecording,
    /// The filter selects nothing until the next command is recorded. Tasks are still followed as they come and go.
    BetweenCommands,
}

/// What the trap at a function's entry has to do before it is recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryTrap {
    /// Nothing has changed.
    Record,
    /// Probes have been armed, and the time that took is no part of the call.
    RecordFromNow,
    /// The site may have become an inline probe, so the vCPU must run it again.
    Retry,
}

pub struct Arming {
    pub standby: Option<Standby>,
    mode: Mode,
    /// Why a run that was to have inline probes goes on with traps.
    fallback_reason: Option<String>,
    /// Whether some vCPU is single-stepped inside roots, whose entries must then stop the guest.
    is_stepping: bool,
    /// Whether a recorded call has begun since the policy last changed.
    has_started: bool,
    /// Whether a recorded call has ever begun.
    has_ever_started: bool,
    /// The probes that were lifted for being useless, which the next recorded call arms again.
    lifted: Vec<ProbeId>,
    /// The probes of the useless traps since the last useful one.
    useless: Vec<ProbeId>,
}

impl Arming {
    pub fn new(mode: Mode) -> Self {
        Self {
            standby: None,
            mode,
            fallback_reason: None,
            is_stepping: false,
            has_started: false,
            has_ever_started: false,
            lifted: Vec::new(),
            useless: Vec::with_capacity(USELESS_TRAPS_BEFORE_LIFTING),
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// Notes whether any vCPU is single-stepped, and says whether that is a change.
    pub fn set_stepping(&mut self, is_stepping: bool) -> bool {
        std::mem::replace(&mut self.is_stepping, is_stepping) != is_stepping
    }

    /// Starts again under a new policy. [`apply_to_all`] must follow.
    pub fn restart(&mut self, any_call_is_open: bool) {
        // A task may be on its way into an inline probe, and so into a call, with no hit buffered to show that yet.
        self.has_started = any_call_is_open || (self.has_started && self.mode == Mode::Inline);
        self.has_ever_started |= any_call_is_open;
    }

    /// Says whether a recorded call that began now would need more probes than are armed.
    fn has_probes_to_arm(&self) -> bool {
        !self.has_started || !self.lifted.is_empty()
    }

    fn should_be_armed(&self, probe: &Probe) -> bool {
        if self.standby == Some(Standby::BeforeRecording) {
            return matches!(probe.role, Role::Hook(..) | Role::ReturnStub);
        }
        // An inline probe reads a task's name only when it has a reason to, so it must see every rename.
        let reports_rename = matches!(probe.role, Role::Exit(ExitKind { follows_rename: true, .. }));
        if reports_rename && self.mode == Mode::Inline {
            return true;
        }
        match probe.when {
            ArmWhen::Always => true,
            ArmWhen::OnceStarted => self.has_ever_started,
            ArmWhen::InsideCall => self.has_started,
            ArmWhen::Never => false,
        }
    }

    /// Says whether the tracer has to act at this function's entry before the guest goes on.
    fn entry_must_trap(&self, table: &ProbeTable, rule: Rule) -> bool {
        let arms_the_rest = rule.begins_recording() && !self.has_started;
        let may_begin_stepping =
            self.is_stepping && table.policy().is_focused && (rule.is_root || rule.mark == Some(TaskMark::SwitchedIn));
        arms_the_rest || may_begin_stepping
    }

    fn form(&self, table: &ProbeTable, probe: &Probe) -> Option<ProbeForm> {
        if !self.should_be_armed(probe) {
            return None;
        }
        if self.mode != Mode::Inline {
            return Some(ProbeForm::Trap);
        }
        Some(match probe.role {
            Role::Entry(function) if !self.entry_must_trap(table, table.rule(function)) => {
                ProbeForm::Inline(table.rule(function).recipe)
            }
            Role::Exit(kind) => ProbeForm::Inline(table.recipes().for_exit(kind)),
            Role::Event { recipe, .. } => ProbeForm::Inline(recipe),
            _ => ProbeForm::Trap,
        })
    }
}

/// Arms or disarms these probes, as the policy and the state of the run require.
pub fn apply<T: Target>(core: &mut Core<'_, T>, pause: &T::Pause, probes: &[ProbeId]) {
    for &id in probes {
        if let Some(probe) = core.table.get(id) {
            core.target.set_probe(pause, id, core.arming.form(&core.table, probe));
        }
    }
}

/// Says whether some vCPU's steps are read only after it has gone on.
pub fn has_buffered_steps<T>(core: &Core<'_, T>) -> bool {
    core.arming.is_stepping && core.recorder.code().kernel.probing() == Probing::Emulated
}

/// Arms or disarms every probe, as the policy and the state of the run require.
pub fn apply_to_all<T: Target>(core: &mut Core<'_, T>, pause: &T::Pause) {
    // Such a step can begin a call, and it would then be too late to arm the probes for what that calls.
    if has_buffered_steps(core) && !core.table.policy().is_focused {
        core.arming.restart(true);
    }
    core.arming.lifted.clear();
    core.arming.useless.clear();
    for (id, probe) in core.table.iter() {
        core.target.set_probe(pause, id, core.arming.form(&core.table, probe));
    }
}

/// Disarms every probe but two. Open frames may still return to the stub, and a guest that has panicked may kexec.
pub fn disarm_all<T: Target>(core: &mut Core<'_, T>, pause: &T::Pause) {
    for (id, probe) in core.table.iter() {
        if !matches!(probe.role, Role::ReturnStub | Role::Hook(HookKind::Kexec, _)) {
            core.target.set_probe(pause, id, None);
        }
    }
    core.target.remove_unused_detours(pause);
}

/// Warns the target of a burst of traps, if probes are traps.
pub fn expect_traps<T: Target>(core: &mut Core<'_, T>) -> Result<(), T::Error> {
    if core.arming.mode == Mode::Traps { core.target.expect_traps() } else { Ok(()) }
}

/// Arms whatever is missing for a recorded call that is beginning.
pub fn arm_for_call<T: Target>(core: &mut Core<'_, T>) -> Result<(), T::Error> {
    if !core.arming.has_probes_to_arm() {
        return Ok(());
    }
    // Arming can take longer than a timer tick. It must neither count towards the call nor bring an interrupt into it.
    expect_traps(core)?;
    let pause = core.pause();
    if core.arming.has_started {
        let lifted = std::mem::take(&mut core.arming.lifted);
        apply(core, &pause, &lifted);
    } else {
        core.arming.restart(true);
        apply_to_all(core, &pause);
    }
    drop(pause);
    expect_traps(core)
}

/// Arms what a call needs when `vcpu` has trapped at the entry of a function with this rule. At an event, which
/// can only make probes inline, the rule is the default one.
pub fn prepare_entry<T: Target>(
    core: &mut Core<'_, T>,
    vcpu: &mut T::Vcpu<'_>,
    rule: Rule,
) -> Result<EntryTrap, T::Error> {
    let must_arm = rule.begins_recording() && core.arming.has_probes_to_arm();
    match core.arming.mode {
        Mode::Traps | Mode::Inline if !must_arm => return Ok(EntryTrap::Record),
        Mode::Traps => {
            arm_for_call(core)?;
            return Ok(EntryTrap::RecordFromNow);
        }
        Mode::Inline | Mode::InlinePending => {}
    }

    let pause = core.pause();
    if core.arming.mode == Mode::InlinePending {
        match core.target.enable_inline_probes(&pause, vcpu)? {
            InlineSupport::Enabled { time_unit } => {
                tracing::debug!("probes are inline from here on, with a clock that has steps of {time_unit} ns");
                core.recorder.output().writer().set_time_unit(time_unit);
                core.arming.mode = Mode::Inline;
            }
            InlineSupport::Unavailable(reason) => fall_back_to_traps(core, reason),
        }
    }
    if must_arm {
        core.arming.restart(true);
    }
    apply_to_all(core, &pause);
    Ok(EntryTrap::Retry)
}

/// Gives up inline probes for the rest of the run. [`apply_to_all`] must follow.
pub fn fall_back_to_traps<T: Target>(core: &mut Core<'_, T>, reason: String) {
    if core.arming.mode != Mode::Traps {
        core.arming.mode = Mode::Traps;
        core.recorder.output().note_change(&format!("probes are breakpoints from here on: {reason}"));
        core.arming.fallback_reason = Some(reason);
    }
}

/// Counts a trap at an entry or an exit, and lifts the probes behind a long enough row of useless ones.
pub fn count_trap<T: Target>(core: &mut Core<'_, T>, id: ProbeId, was_useful: bool) {
    if was_useful {
        core.arming.useless.clear();
        return;
    }
    if core.table.get(id).is_some_and(|probe| probe.when == ArmWhen::InsideCall) {
        core.arming.useless.push(id);
    }
    if core.arming.useless.len() == USELESS_TRAPS_BEFORE_LIFTING {
        let pause = core.pause();
        for &useless in &core.arming.useless {
            core.target.set_probe(&pause, useless, None);
        }
        core.arming.lifted.append(&mut core.arming.useless);
    }
}
