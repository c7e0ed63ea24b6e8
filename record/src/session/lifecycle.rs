//! When recording begins and ends: finding the kernel in memory, starting and stopping the tracer, and ending the trace.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use guestgraph_graph::{End, Nanos, Summary, Writer};
use guestgraph_guest::printk::LastRecord;
use guestgraph_tracer::{ControlError, Counts, KernelLog, KernelMemory, Output, Tracer};
use guestgraph_vmm::{self as vmm, AddressSpace, PhysAddr, RegisterWrite, Speed, Trap, Vcpu, VirtAddr, Vm};
use tracing::debug;

use super::tripwires::{Purpose, Tripwires};
use crate::kvm::{InlineEngine, KernelSpace, KvmSetup, KvmTarget, KvmTracer, Placement};
use crate::plan::{Plan, TracingPlan};
use crate::{Error, Filter, Outcome};

/// How often the trace is flushed, which bounds what a killed process can lose.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// How often the trace is flushed while consumers are waiting for its records.
const CONSUMER_FLUSH_INTERVAL: Duration = Duration::from_millis(40);

/// Why a command of the guest's `trace` cannot be recorded.
type CommandError = ControlError<vmm::Error, guestgraph_bts::Error>;

/// The machine that a plan runs on.
#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub plan: &'a Plan,
    pub vm: &'a Arc<Vm>,
    pub speed: Speed,
    /// `None` if the run has no inline probes.
    pub inline: Option<InlineEngine>,
}

/// Who holds the trace and the guest's log.
#[expect(clippy::large_enum_variant, reason = "a run has only one")]
enum Stage<'a> {
    /// The tracer has not been started, or there is nothing to trace. Only the log goes into the trace.
    Untraced(Output, KernelLog),
    Traced(KvmTracer<'a>),
    /// They are being handed to the tracer. Only a panic can leave this stage behind.
    HandingOver,
}

pub struct Lifecycle<'a> {
    guest: Guest<'a>,
    stage: Stage<'a>,
    /// Where the kernel is, once that is known.
    placement: Option<Placement>,
    kernel_space: KernelSpace,
    tripwires: Tripwires,
    /// The counts at which the command under `trace` began, while there is one.
    command_began: Option<Counts>,
    began_at: Option<Nanos>,
    ended_at: Option<Nanos>,
    flushed_at: Instant,
    /// Is told when recording begins. The guest is then held until the receiver releases it.
    on_begin: Option<Sender<()>>,
}

impl<'a> Lifecycle<'a> {
    /// Calls `open_trace` only after everything that a user could get wrong, so a run that cannot start writes nothing.
    pub fn new(
        guest: Guest<'a>,
        on_begin: Option<Sender<()>>,
        open_trace: impl FnOnce() -> Result<Writer, Error>,
    ) -> Result<Self, Error> {
        let Guest { plan, vm, .. } = guest;
        if plan.is_linux() && plan.tracing.is_some() {
            vm.watch_kernel_start(true)?;
        }
        let mut lifecycle = Self {
            guest,
            stage: Stage::Untraced(Output::new(open_trace()?, vm.cpus()), KernelLog::default()),
            placement: None,
            kernel_space: KernelSpace::default(),
            tripwires: Tripwires::default(),
            command_began: None,
            began_at: None,
            ended_at: None,
            flushed_at: Instant::now(),
            on_begin,
        };
        if !plan.is_linux() {
            // Any other kernel stays where it was loaded, and is recorded from its first instruction.
            if let Some(TracingPlan { kernel, .. }) = &plan.tracing {
                lifecycle.placement = Some(Placement { slide: 0, text: PhysAddr(kernel.text_physical()) });
            }
            lifecycle.begin()?;
        } else if plan.tracing.is_none() && !plan.has_command() {
            lifecycle.begin()?;
        }
        Ok(lifecycle)
    }

    /// Returns the tracer, once it has been started.
    pub fn tracer(&mut self) -> Option<&mut KvmTracer<'a>> {
        match &mut self.stage {
            Stage::Traced(tracer) => Some(tracer),
            _ => None,
        }
    }

    fn output_and_log(&mut self) -> (&mut Output, &mut KernelLog) {
        match &mut self.stage {
            Stage::Untraced(output, log) => (output, log),
            Stage::Traced(kvm) => kvm.tracer.output_and_log(),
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

    /// Returns the instant that the trace's times count from.
    pub fn epoch(&mut self) -> Instant {
        self.output().epoch()
    }

    /// Before recording begins, the only watched write is one that each of Linux's CPUs makes as it starts.
    pub fn register_write(&mut self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), vmm::Error> {
        if let Some(tracer) = self.tracer() {
            return tracer.register_write(vcpu, write);
        }
        vcpu.apply_register_write(write)?;
        self.look_for_kernel(vcpu)
    }

    /// Checks whether `vcpu` can see Linux where KASLR has put it, and if so prepares for recording to begin.
    fn look_for_kernel(&mut self, vcpu: &Vcpu<'_>) -> Result<(), vmm::Error> {
        let plan = self.guest.plan;
        let (Some(tracing @ TracingPlan { kernel, .. }), None) = (&plan.tracing, self.placement) else { return Ok(()) };
        let read = |address, into: &mut [u8]| vcpu.read(VirtAddr(address), into).is_some();
        let Some(slide) = kernel.banner().and_then(|banner| banner.find_slide(read)) else { return Ok(()) };
        // The physical slide has nothing to do with the virtual one.
        let Some(text) = vcpu.translate(VirtAddr(kernel.text().start) + slide) else { return Ok(()) };
        debug!("the kernel runs at a KASLR slide of {slide:#x}, with its text at the physical address {:#x}", text.0);

        let placement = Placement { slide, text };
        self.placement = Some(placement);
        self.kernel_space =
            KernelSpace(kernel.page_tables().map(|root| AddressSpace::new(vcpu, placement.physical(kernel, root))));
        let memory = KernelMemory::new(self.kernel_space.clone());
        let (_, log) = self.output_and_log();
        log.use_printk_ring(kernel, memory, slide);

        self.tripwires = Tripwires::set(vcpu, plan, tracing, slide);
        vcpu.vm().watch_kernel_start(false)
    }

    /// Handles a trap that reached the VMM at `began`.
    pub fn trap(&mut self, vcpu: &mut Vcpu<'_>, trap: Trap, began: Instant) -> Result<(), vmm::Error> {
        match self.tripwires.tripped(vcpu, trap) {
            Some(Purpose::Begin) => self.begin(),
            Some(Purpose::FirstModule) => self.stand_by(),
            None => self.tracer().map_or(Ok(()), |tracer| tracer.trap(vcpu, trap, began)),
        }
    }

    /// Starts the tracer without recording anything, unless it has started or the run is ending.
    fn stand_by(&mut self) -> Result<(), vmm::Error> {
        self.tripwires.remove(self.guest.vm, Purpose::FirstModule);
        match &self.guest.plan.tracing {
            Some(tracing) if self.tracer().is_none() && self.ended_at.is_none() => {
                let _pause = self.guest.vm.pause();
                self.make_tracer(tracing)?.tracer.start_on_standby()
            }
            _ => Ok(()),
        }
    }

    /// The guest's init is about to run the command.
    pub fn command_starts(&mut self) -> Result<(), vmm::Error> {
        if self.guest.plan.has_trace_command { Ok(()) } else { self.begin() }
    }

    /// Begins recording, unless it has begun already.
    fn begin(&mut self) -> Result<(), vmm::Error> {
        let Guest { plan, vm, inline, .. } = self.guest;
        let _pause = vm.pause();
        self.tripwires.remove(vm, Purpose::FirstModule);
        for (address, byte) in self.tripwires.remove(vm, Purpose::Begin) {
            self.tracer().into_iter().for_each(|tracer| tracer.restore_text(address, byte));
        }
        if self.began_at.is_some() || self.ended_at.is_some() {
            return Ok(());
        }
        if let Some(tracing @ TracingPlan { settings, .. }) = &plan.tracing {
            // Taking the clock over is slow the first time, and would bring a timer tick into the first call. But the guest
            // can be told that it was held only while KVM has the clock, and a kernel that is just starting has no clock.
            let hides_time = settings.has_probes && inline.is_none() && !settings.is_live && !settings.has_init_text;
            match self.tracer() {
                Some(kvm) if kvm.tracer.is_stopped() => return Ok(()),
                Some(kvm) => kvm.start(hides_time)?,
                None => self.make_tracer(tracing)?.start(hides_time)?,
            }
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
    ) -> Result<(), CommandError> {
        self.stand_by().map_err(ControlError::Target)?;
        let spec = self.guest.plan.tracing.as_ref().map(|tracing| tracing.spec_for_command(filter, events));
        let (Some(kvm), Some(spec)) = (self.tracer(), spec) else {
            return Err(guestgraph_tracer::Error::Control("recording has ended".into()).into());
        };
        kvm.tracer.begin_command(spec, description)?;
        self.command_began = Some(self.output().counts());
        self.note_beginning();
        Ok(())
    }

    /// Stops recording that command, and returns what to tell the user about it.
    pub fn end_command(&mut self) -> Result<Vec<String>, vmm::Error> {
        let (Some(began), Some(kvm)) = (self.command_began.take(), self.tracer()) else { return Ok(Vec::new()) };
        let mut lines = kvm.tracer.misses();
        // The only other failure is that recording has ended for good.
        if let Err(ControlError::Target(error)) = kvm.tracer.end_command() {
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
            self.guest.vm.hold();
            // The receiver is gone only if the run is ending.
            _ = on_begin.send(());
        }
    }

    /// Hands the trace and the log over to a new tracer, which has still to be started.
    fn make_tracer(&mut self, tracing: &'a TracingPlan) -> Result<&mut KvmTracer<'a>, vmm::Error> {
        let Guest { vm, speed, inline, .. } = self.guest;
        let settings = tracing.settings;
        let placement = self.placement.ok_or(vmm::Error::TextOutsideRam)?;
        self.read_printk_ring(LastRecord::MayGrow);
        let target = KvmTarget::new(KvmSetup {
            vm,
            speed,
            kernel: &tracing.kernel,
            placement,
            kernel_space: self.kernel_space.clone(),
            inline,
            has_probes: settings.has_probes,
            may_attach_branch_tracers: tracing.may_branch,
            epoch: self.epoch(),
        })?;

        let Stage::Untraced(output, log) = std::mem::replace(&mut self.stage, Stage::HandingOver) else {
            unreachable!("the tracer is started only once");
        };
        let setup = tracing.tracer_setup(placement.slide, inline.is_some());
        self.stage = Stage::Traced(KvmTracer::new(Tracer::new(target, setup, output, log)));
        Ok(self.tracer().expect("it has just been made"))
    }

    /// Tells whoever waits for recording to begin that it will not, because the machine has stopped.
    pub fn cancel_beginning(&mut self) {
        self.on_begin = None;
    }

    /// Stops recording. The guest runs on.
    pub fn end(&mut self) -> Result<(), vmm::Error> {
        if self.ended_at.is_none() {
            self.ended_at = Some(self.output().now());
        }
        self.tracer().map_or(Ok(()), |kvm| kvm.tracer.stop())
    }

    pub fn console_line(&mut self, line: String) {
        let (output, log) = self.output_and_log();
        log.console_line(output, line);
    }

    pub fn log(&self) -> &KernelLog {
        match &self.stage {
            Stage::Untraced(_, log) => log,
            Stage::Traced(kvm) => kvm.tracer.log(),
            Stage::HandingOver => panic!("the tracer could not be made"),
        }
    }

    /// Notes that no vCPU has run for this long, so that the views can take that out of durations.
    pub fn charge_wait(&mut self, wait: Duration) {
        let cpus = self.guest.vm.cpus();
        if let Some(kvm) = self.tracer() {
            (0..cpus).for_each(|cpu| kvm.tracer.charge_stop(cpu, wait));
        }
    }

    /// Puts everything so far in the store, and returns the summary that the trace would end with now.
    pub fn snapshot(&mut self) -> Summary {
        let summary = self.tracer().map(|kvm| kvm.tracer.summary()).unwrap_or_default();
        self.output().writer().sync();
        Summary { end: End::Snapshot, recording_began_ns: self.began_at.map(|time| time.0), ..summary }
    }

    /// Does the work that no exit prompts. Says how soon this should be called again, if sooner than usual.
    pub fn tick(&mut self) -> Result<Option<Duration>, vmm::Error> {
        let next_tick = self.tracer().map_or(Ok(None), KvmTracer::tick)?;

        let interval = if self.guest.plan.has_consumers { CONSUMER_FLUSH_INTERVAL } else { FLUSH_INTERVAL };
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
            self.guest.vm.stop();
        }
        Ok(next_tick)
    }

    /// Ends the trace of a machine that has stopped for the reason `end`.
    pub fn finish(self, mut end: End, exit_status: Option<u8>) -> Result<Outcome, Error> {
        let (mut output, mut log, tracer_summary, warnings) = match self.stage {
            Stage::Untraced(output, log) => (output, log, None, Vec::new()),
            Stage::Traced(mut kvm) => {
                kvm.drain_for_good();
                let misses = if kvm.tracer.is_on_standby() { Vec::new() } else { kvm.tracer.misses() };
                let (output, log, summary) = kvm.tracer.finish();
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
        })
    }
}
