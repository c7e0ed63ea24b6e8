//! When recording begins and ends: finding the kernel in memory, starting and stopping the tracer, and ending the trace.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use guestgraph_graph::{End, Nanos, Summary, Writer};
use guestgraph_guest::printk::LastRecord;
use guestgraph_tracer::{KernelLog, KernelMemory, Output, Tracer};
use guestgraph_vmm::{self as vmm, AddressSpace, PhysAddr, RegisterWrite, Speed, Trap, Tripwire, Vcpu, VirtAddr, Vm};
use tracing::debug;

use crate::kvm::{InlineEngine, KernelSpace, KvmSetup, KvmTarget, KvmTracer, Placement};
use crate::plan::{Plan, TracingPlan};
use crate::{Error, Outcome};

/// How often the trace is flushed, which bounds what a killed process can lose.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// How often the trace is flushed while consumers are waiting for its records.
const CONSUMER_FLUSH_INTERVAL: Duration = Duration::from_millis(40);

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
    /// Recording has not begun, or there is nothing to trace. Only the log goes into the trace.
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
    /// Begins the recording of a boot, or of a guest that has no command.
    tripwire: Option<Tripwire>,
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
            tripwire: None,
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

    /// Returns the tracer, if recording has begun and there is anything to trace.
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
        let (Some(TracingPlan { kernel, settings, .. }), None) = (&plan.tracing, self.placement) else { return Ok(()) };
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

        let begins_at = if settings.has_init_text {
            kernel.boot_start()
        } else if plan.has_command() {
            // The guest's init says when the command starts.
            None
        } else {
            kernel.before_init()
        };
        if let Some(address) = begins_at {
            self.tripwire = Tripwire::set(vcpu, &vcpu.vm().pause(), VirtAddr(address) + slide);
        }
        vcpu.vm().watch_kernel_start(false)
    }

    /// Handles a trap that reached the VMM at `began`.
    pub fn trap(&mut self, vcpu: &mut Vcpu<'_>, trap: Trap, began: Instant) -> Result<(), vmm::Error> {
        if self.tripwire.as_mut().is_some_and(|tripwire| tripwire.tripped(vcpu, trap)) {
            return self.begin();
        }
        self.tracer().map_or(Ok(()), |tracer| tracer.trap(vcpu, trap, began))
    }

    /// Begins recording, unless it has begun already.
    pub fn begin(&mut self) -> Result<(), vmm::Error> {
        if self.began_at.is_some() || self.ended_at.is_some() || self.tracer().is_some() {
            return Ok(());
        }
        if let Some(tracing) = &self.guest.plan.tracing {
            self.start_tracer(tracing)?;
        }
        self.began_at = Some(self.output().now());
        if let Some(on_begin) = self.on_begin.take() {
            self.guest.vm.hold();
            // The receiver is gone only if the run is ending.
            _ = on_begin.send(());
        }
        Ok(())
    }

    fn start_tracer(&mut self, tracing: &'a TracingPlan) -> Result<(), vmm::Error> {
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
        let mut tracer = KvmTracer::new(Tracer::new(target, setup, output, log));
        // Taking the clock over is slow the first time, and would bring a timer tick into the first call. But the guest
        // can be told that it was held only while KVM has the clock, and a kernel that is just starting has no clock.
        let hides_time = settings.has_probes && inline.is_none() && !settings.is_live && !settings.has_init_text;
        let started = tracer.start(hides_time);
        self.stage = Stage::Traced(tracer);
        started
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
                let misses = kvm.tracer.misses();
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
