//! The times in which the tracer follows the guest but records nothing: before recording begins, and between commands.

use super::Tracer;
use crate::arming::{self, Standby};
use crate::error::{ControlError, ControlResult};
use crate::misses::Selected;
use crate::plan::TraceSpec;
use crate::target::Target;
use crate::{Filter, branches};

impl<T: Target> Tracer<'_, T> {
    /// Does what [`Self::start`] does, but arms only the hooks. A module can be read only while it loads, so this has to
    /// come before the first one that is to be traced.
    pub fn start_on_standby(&mut self) -> Result<(), T::Error> {
        self.core.catch_up().arming.standby = Some(Standby::BeforeRecording);
        self.start()
    }

    /// Says whether the tracer has started, and waits to be told what to record or when.
    pub fn is_on_standby(&self) -> bool {
        self.core.peek().arming.standby.is_some()
    }

    /// Begins the recording that was planned, whether or not [`Self::start_on_standby`] has been called.
    pub fn begin(&mut self) -> Result<(), T::Error> {
        if !self.is_on_standby() {
            return self.start();
        }
        let core = self.core.catch_up();
        let pause = core.pause();
        core.arming.standby = None;
        core.recorder.output().forget_costs();
        self.modules.apply_spec_to_all(core, &pause, self.selection.spec());
        arming::apply_to_all(core, &pause);
        for cpu in 0..core.target.cpu_count() {
            branches::update_focus(core, cpu);
        }
        Ok(())
    }

    /// Records what `spec` says until [`Self::end_command`], and notes `description` in the trace. If `spec` is refused,
    /// nothing changes.
    pub fn begin_command(&mut self, spec: TraceSpec, description: &str) -> ControlResult<(), T> {
        let _pause = self.core.catch_up().pause();
        let standby = self.core.catch_up().arming.standby.take();
        if let Err(error) = self.set_spec(spec, description) {
            self.core.catch_up().arming.standby = standby;
            return Err(error);
        }
        let core = self.core.catch_up();
        core.recorder.output().forget_costs();
        core.recorder.graph.selected = Selected::default();
        self.branches.set_all_paused(core, false).map_err(ControlError::Target)
    }

    /// Records nothing until the next [`Self::begin_command`]. The calls that are open end here, as inferred.
    pub fn end_command(&mut self) -> ControlResult<(), T> {
        let _pause = self.core.catch_up().pause();
        let nothing =
            TraceSpec { filter: Filter { hidden: vec!["*".into()], ..Filter::default() }, ..TraceSpec::default() };
        self.set_spec(nothing, "the command has ended, and recording is off")?;
        let core = self.core.catch_up();
        core.arming.standby = Some(Standby::BetweenCommands);
        self.branches.set_all_paused(core, true).map_err(ControlError::Target)
    }
}
