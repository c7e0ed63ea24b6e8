//! When recording begins and ends: starting and stopping the tracer, and ending the trace.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use guestgraph_graph::{End, Nanos, Summary, Writer};
use guestgraph_guest::Kernel;
use guestgraph_guest::printk::LastRecord;
use guestgraph_tracer::{ControlError, Counts, KernelLog, KernelMemory, Output, Tracer};
use tracing::debug;

use super::backend::{Backend, Controls, Purpose};
use crate::plan::{Plan, TracingPlan};
use crate::{Error, Filter, Outcome};

/// How often the trace is flushed, which bounds what a killed process can lose.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// How often the trace is flushed while consumers are waiting for its records.
const CONSUMER_FLUSH_INTERVAL: Duration = Duration::from_millis(40);

/// Who holds the trace and the guest's log.
#[expect(clippy::large_enum_variant, reason = "a run has only one")]
enum Stage<'a, T> {
    /// The tracer has not been started, or there is nothing to trace. Only the log goes into the trace.
    Untraced(Output, KernelLog),
    Traced(Tracer<'a, T>),
    /// They are being handed to the tracer. Only a panic can leave this stage behind.
    HandingOver,
}

impl<'a, T> Stage<'a, T> {
    fn tracer(&mut self) -> Option<&mut Tracer<'a, T>> {
        match self {
            Self::Traced(tracer) => Some(tracer),
            _ => None,
        }
    }
}

pub struct Lifecycle<'a, B: Backend<'a>> {
    pub plan: &'a Plan,
    pub backend: B,
    vm: Arc<dyn Controls>,
    stage: Stage<'a, B::Target>,
    /// The counts at which the command under `trace` began, while there is one.
    command_began: Option<Counts>,
    began_at: Option<Nanos>,
    ended_at: Option<Nanos>,
    flushed_at: Instant,
    /// Is told when recording begins. The guest is then held until the receiver releases it.
    on_begin: Option<Sender<()>>,
}

impl<'a, B: Backend<'a>> Lifecycle<'a, B> {
    pub fn new(
        plan: &'a Plan,
        backend: B,
        vm: Arc<dyn Controls>,
        on_begin: Option<Sender<()>>,
        trace: Writer,
    ) -> Result<Self, B::Error> {
        let mut lifecycle = Self {
            plan,
            backend,
            vm,
            stage: Stage::Untraced(Output::new(trace, plan.header.cpus), KernelLog::default()),
            command_began: None,
            began_at: None,
            ended_at: None,
            flushed_at: Instant::now(),
            on_begin,
        };
        // A kernel other than Linux is recorded from its first instruction.
        if !plan.is_linux() || (plan.tracing.is_none() && !plan.has_command()) {
            lifecycle.begin()?;
        }
        Ok(lifecycle)
    }

    /// Returns the tracer, once it has been started.
    pub fn tracer(&mut self) -> Option<&mut Tracer<'a, B::Target>> {
        self.stage.tracer()
    }

    fn output_and_log(&mut self) -> (&mut Output, &mut KernelLog) {
        match &mut self.stage {
            Stage::Untraced(output, log) => (output, log),
            Stage::Traced(tracer) => tracer.output_and_log(),
            Stage::HandingOver => panic!("the tracer could not be made"),
        }
    }

    fn output(&mut self) -> &mut Output {
        let (output, _) = self.output_and_log();
        output
    }

    fn read_printk_ring(&mut self, last_record: LastRecord) {
        let (output, log) = self.output_and_log();
        log.read_ring(output, last_record);
    }

    /// Takes the log from the ring of a kernel that has been found in `memory`, and no longer from the console.
    pub fn use_printk_ring(&mut self, kernel: &Kernel, memory: KernelMemory, slide: u64) {
        let (_, log) = self.output_and_log();
        log.use_printk_ring(kernel, memory, slide);
    }

    /// Returns the instant that the trace's times count from.
    pub fn epoch(&mut self) -> Instant {
        self.output().epoch()
    }

    /// Starts the tracer without recording anything, unless it has started or the run is ending.
    pub fn stand_by(&mut self) -> Result<(), B::Error> {
        self.backend.remove_tripwire(Purpose::FirstModule, self.stage.tracer());
        match &self.plan.tracing {
            Some(tracing) if self.tracer().is_none() && self.ended_at.is_none() => {
                let _pause = self.backend.pause();
                self.make_tracer(tracing)?.start_on_standby()
            }
            _ => Ok(()),
        }
    }

    /// The guest's init is about to run the command, which has this pid.
    pub fn command_starts(&mut self, pid: u32) -> Result<(), B::Error> {
        if self.plan.tracing.as_ref().is_some_and(|tracing| tracing.settings.new_tasks) {
            self.output().note_command(pid);
        }
        if self.plan.has_trace_command { Ok(()) } else { self.begin() }
    }

    /// Begins recording, unless it has begun already.
    pub fn begin(&mut self) -> Result<(), B::Error> {
        let _pause = self.backend.pause();
        for purpose in [Purpose::FirstModule, Purpose::Begin] {
            self.backend.remove_tripwire(purpose, self.stage.tracer());
        }
        if self.began_at.is_some() || self.ended_at.is_some() {
            return Ok(());
        }
        if let Some(tracing) = &self.plan.tracing {
            if self.tracer().is_none() {
                self.make_tracer(tracing)?;
            }
            let Some(tracer) = self.stage.tracer().filter(|tracer| !tracer.is_stopped()) else { return Ok(()) };
            self.backend.start(tracer, tracing)?;
        }
        self.note_beginning();
        Ok(())
    }

    /// Records a command that the guest's `trace` is about to run, and notes `description` in the trace.
    pub fn begin_command(
        &mut self,
        filter: Filter,
        events: Vec<String>,
        description: &str,
    ) -> Result<(), ControlError<B::Error, guestgraph_bts::Error>> {
        self.stand_by().map_err(ControlError::Target)?;
        let spec = self.plan.tracing.as_ref().map(|tracing| tracing.spec_for_command(filter, events));
        let (Some(tracer), Some(spec)) = (self.tracer(), spec) else {
            return Err(guestgraph_tracer::Error::Control("recording has ended".into()).into());
        };
        tracer.begin_command(spec, description)?;
        self.command_began = Some(self.output().counts());
        self.note_beginning();
        Ok(())
    }

    /// Stops recording that command, and returns what to tell the user about it.
    pub fn end_command(&mut self) -> Result<Vec<String>, B::Error> {
        let (Some(began), Some(tracer)) = (self.command_began.take(), self.tracer()) else { return Ok(Vec::new()) };
        let mut lines = tracer.misses();
        // The only other failure is that recording has ended for good.
        if let Err(ControlError::Target(error)) = tracer.end_command() {
            return Err(error);
        }
        let output = self.output();
        // The trace can be read from the host as soon as the user sees this.
        output.writer().sync();
        let (calls, events) = (output.counts().calls - began.calls, output.counts().events - began.events);
        let events = if events > 0 { format!(" and {events} events") } else { String::new() };
        lines.push(format!("recorded {calls} calls{events}"));
        Ok(lines)
    }

    fn note_beginning(&mut self) {
        self.began_at = self.began_at.or(Some(self.output().now()));
        if let Some(on_begin) = self.on_begin.take() {
            self.vm.set_held(true);
            // The receiver is gone only if the run is ending.
            _ = on_begin.send(());
        }
    }

    /// Hands the trace and the log over to a new tracer, which has still to be started.
    fn make_tracer(&mut self, tracing: &'a TracingPlan) -> Result<&mut Tracer<'a, B::Target>, B::Error> {
        self.read_printk_ring(LastRecord::MayGrow);
        let epoch = self.epoch();
        let (target, setup) = self.backend.make_target(tracing, epoch)?;
        let Stage::Untraced(output, log) = std::mem::replace(&mut self.stage, Stage::HandingOver) else {
            unreachable!("the tracer is started only once");
        };
        self.stage = Stage::Traced(Tracer::new(target, setup, output, log));
        Ok(self.tracer().expect("it has just been made"))
    }

    /// Tells whoever waits for recording to begin that it will not, because the machine has stopped.
    pub fn cancel_beginning(&mut self) {
        self.on_begin = None;
    }

    /// Stops recording. The guest runs on.
    pub fn end(&mut self) -> Result<(), B::Error> {
        if self.ended_at.is_none() {
            self.ended_at = Some(self.output().now());
        }
        self.tracer().map_or(Ok(()), |tracer| tracer.stop())
    }

    pub fn console_line(&mut self, line: String) {
        let (output, log) = self.output_and_log();
        log.console_line(output, line);
    }

    pub fn log(&self) -> &KernelLog {
        match &self.stage {
            Stage::Untraced(_, log) => log,
            Stage::Traced(tracer) => tracer.log(),
            Stage::HandingOver => panic!("the tracer could not be made"),
        }
    }

    /// Notes that no vCPU has run for this long, so that the views can take that out of durations.
    pub fn charge_wait(&mut self, wait: Duration) {
        let cpus = self.plan.header.cpus;
        if let Some(tracer) = self.tracer() {
            (0..cpus).for_each(|cpu| tracer.charge_stop(cpu, wait));
        }
    }

    /// Puts everything so far in the store, and returns the summary that the trace would end with now.
    pub fn snapshot(&mut self) -> Summary {
        let summary = self.tracer().map(|tracer| tracer.summary()).unwrap_or_default();
        self.output().writer().sync();
        Summary { end: End::Snapshot, recording_began_ns: self.began_at.map(|time| time.0), ..summary }
    }

    /// Does the work that no exit prompts. Says how soon this should be called again, if sooner than usual.
    pub fn tick(&mut self) -> Result<Option<Duration>, B::Error> {
        let next_tick = self.tracer().map_or(Ok(None), B::tick)?;

        let interval = if self.plan.is_watched { CONSUMER_FLUSH_INTERVAL } else { FLUSH_INTERVAL };
        let is_flush_due = self.flushed_at.elapsed() >= interval;
        if is_flush_due {
            self.flushed_at = Instant::now();
        }
        let has_begun = self.began_at.is_some();
        let (output, log) = self.output_and_log();
        log.read_ring(output, LastRecord::MayGrow);
        if is_flush_due {
            let calls = output.counts().calls;
            output.writer().flush();
            if has_begun {
                output.writer().report_progress(calls);
            }
        }
        if output.writer().has_failed() {
            self.vm.stop();
        }
        Ok(next_tick)
    }

    /// Ends the trace of a machine that has stopped for the reason `end`.
    pub fn finish(self, mut end: End, exit_status: Option<u8>) -> Result<Outcome, Error> {
        let (mut output, mut log, tracer_summary, warnings) = match self.stage {
            Stage::Untraced(output, log) => (output, log, None, Vec::new()),
            Stage::Traced(mut tracer) => {
                B::drain_for_good(&mut tracer);
                let misses = if tracer.is_on_standby() { Vec::new() } else { tracer.misses() };
                let (output, log, summary) = tracer.finish();
                (output, log, Some(summary), misses)
            }
            Stage::HandingOver => panic!("the tracer could not be made"),
        };
        log.read_ring(&mut output, LastRecord::Complete);
        // A panic is how the run ended, whatever stopped the machine afterwards.
        if log.has_panicked() && matches!(end, End::Poweroff | End::Crash | End::Timeout) {
            end = End::Panic;
        }
        let after_kexec = log.end_before_kexec().map(|first_end| std::mem::replace(&mut end, first_end));
        let end_ns = match &tracer_summary {
            Some(summary) => summary.end_ns,
            None => self.ended_at.unwrap_or(output.now()).0,
        };
        let recording_began_ns = self.began_at.map(|time| time.0);
        let summary =
            Summary { end, after_kexec, exit_status, end_ns, recording_began_ns, ..tracer_summary.unwrap_or_default() };

        let counts = output.counts();
        output.finish(&summary).map_err(Error::Trace)?;
        debug!(?end, ?counts, "the trace is finished");
        let tail = log.into_tail();
        Ok(Outcome {
            summary,
            calls: counts.calls,
            events: counts.events,
            gaps: counts.gaps,
            lost: counts.lost,
            overruns: counts.overruns,
            branches: counts.branches,
            branch_gaps: counts.branch_gaps,
            console_tail: tail.lines,
            console_had_log: tail.was_on_console,
            advice: tail.advice.map(String::from),
            warnings,
            snapshots: Vec::new(),
        })
    }
}
