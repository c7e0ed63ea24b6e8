//! When recording begins and ends: finding the kernel in memory, and starting and stopping the tracer.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use guestgraph_graph::{End, Nanos, Summary, Writer};
use guestgraph_vmm::{self as vmm, MSR_GS_BASE, PhysAddr, Speed, Step, Tripwire, Vcpu, VirtAddr, Vm};

use crate::plan::Plan;
use crate::tracer::{Output, Placement, Tracer};
use crate::{Error, Outcome};

/// What a recorder that is killed can lose.
const FLUSH_EVERY: Duration = Duration::from_millis(500);

pub struct Recorder<'a> {
    plan: &'a Plan,
    vm: &'a Arc<Vm>,
    speed: Speed,
    output: Output<'a>,
    flushed: Instant,
    /// Where the kernel is, once that is known.
    placement: Option<Placement>,
    /// Begins the recording of a guest that has no command.
    tripwire: Option<Tripwire>,
    tracer: Option<Tracer<'a>>,
    began: Option<Nanos>,
    ended: Option<Nanos>,
    /// Is told when recording begins. The guest is then held, for the listener to let go.
    on_begin: Option<Sender<()>>,
}

impl<'a> Recorder<'a> {
    /// `open_trace` comes after all that a user could get wrong, so a run that cannot start writes nothing.
    pub fn new(
        plan: &'a Plan,
        vm: &'a Arc<Vm>,
        speed: Speed,
        on_begin: Option<Sender<()>>,
        open_trace: impl FnOnce() -> Result<Writer, Error>,
    ) -> Result<Self, Error> {
        // Linux sets this on each CPU as soon as it runs at its final address, and no byte has to change to see it.
        if plan.is_linux() && plan.tracing.is_some() {
            vm.watch_msrs(&[MSR_GS_BASE])?;
        }
        // Any other kernel stays where it was loaded, and is recorded from its first instruction.
        let placement = plan.tracing.as_ref().filter(|_| !plan.is_linux());
        let placement = placement.map(|it| Placement { slide: 0, text: PhysAddr(it.kernel.text_physical()) });
        let (output, flushed, (tripwire, tracer, began, ended)) =
            (Output::new(open_trace()?), Instant::now(), Default::default());
        let mut recorder =
            Self { plan, vm, speed, output, flushed, placement, tripwire, tracer, began, ended, on_begin };
        if !plan.is_linux() || (plan.tracing.is_none() && !plan.has_command()) {
            recorder.begin()?;
        }
        Ok(recorder)
    }

    /// The time that the trace counts from.
    pub fn started(&self) -> Instant {
        self.output.epoch()
    }

    pub fn msr_write(&mut self, vcpu: &mut Vcpu<'_>, index: u32, value: u64) -> Result<(), vmm::Error> {
        match &mut self.tracer {
            Some(tracer) => tracer.msr_write(vcpu, index, value),
            None => vcpu.write_msr(index, value).and_then(|()| self.look_for_kernel(vcpu)),
        }
    }

    /// Checks whether `vcpu` can see Linux where KASLR has put it.
    fn look_for_kernel(&mut self, vcpu: &Vcpu<'_>) -> Result<(), vmm::Error> {
        let Some(tracing) = self.plan.tracing.as_ref().filter(|_| self.placement.is_none()) else { return Ok(()) };
        let kernel = &tracing.kernel;
        let read = |address, into: &mut [u8]| vcpu.read(VirtAddr(address), into).is_some();
        let Some(slide) = kernel.banner().and_then(|banner| banner.find_slide(read)) else { return Ok(()) };
        // The physical slide has nothing to do with the virtual one.
        let Some(text) = vcpu.translate(VirtAddr(kernel.text().start) + slide) else { return Ok(()) };
        self.placement = Some(Placement { slide, text });
        if let Some(address) = kernel.before_init().filter(|_| !self.plan.has_command()) {
            self.tripwire = Tripwire::set(vcpu, &vcpu.vm().pause(), VirtAddr(address) + slide);
        }
        vcpu.vm().watch_msrs(&[])
    }

    /// Starts recording, unless that has been done.
    pub fn begin(&mut self) -> Result<(), vmm::Error> {
        if self.began.is_none() {
            if let Some(tracing) = &self.plan.tracing {
                let placement = self.placement.ok_or(vmm::Error::TextOutsideRam)?;
                self.output.name_guest(tracing.kernel.functions(), placement.slide);
                self.tracer = Some(Tracer::new(tracing, self.vm, placement, self.speed, self.output.epoch())?);
            }
            self.began = Some(self.output.now());
            if let Some(listener) = self.on_begin.take() {
                self.vm.hold();
                _ = listener.send(());
            }
        }
        Ok(())
    }

    /// The machine has stopped, so recording will not begin if it has not.
    pub fn give_up_beginning(&mut self) {
        self.on_begin = None;
    }

    /// Does nothing before recording has begun.
    fn tell<T: Default>(
        &mut self,
        job: impl FnOnce(&mut Tracer<'a>, &mut Output<'a>) -> Result<T, vmm::Error>,
    ) -> Result<T, vmm::Error> {
        self.tracer.as_mut().map_or(Ok(T::default()), |tracer| job(tracer, &mut self.output))
    }

    pub fn with_tracer<T>(
        &mut self,
        job: impl FnOnce(&mut Tracer<'a>, &mut Output<'a>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        job(self.tracer.as_mut().expect("a controller starts once there is a tracer"), &mut self.output)
    }

    /// Stops recording. The guest runs on.
    pub fn end(&mut self) -> Result<(), vmm::Error> {
        self.ended.get_or_insert(self.output.now());
        self.tell(Tracer::stop)
    }

    pub fn port_write(&mut self, vcpu: &mut Vcpu<'_>, port: u16) -> Result<(), vmm::Error> {
        if self.tripwire.as_mut().is_some_and(|wire| wire.tripped(vcpu, port)) {
            return self.begin();
        }
        self.tell(|tracer, output| tracer.port_write(vcpu, port, output))
    }

    pub fn memory_write(&mut self, address: PhysAddr, bytes: &[u8]) -> Result<(), vmm::Error> {
        self.tell(|tracer, output| tracer.memory_write(address, bytes, output))
    }

    pub fn stepped(&mut self, vcpu: &Vcpu<'_>, step: Step) -> Result<(), vmm::Error> {
        self.tell(|tracer, output| tracer.stepped(vcpu, step, output))
    }

    pub fn woken(&mut self, cpu: u16) -> Result<(), vmm::Error> {
        self.tell(|tracer, output| tracer.woken(cpu, output))
    }

    pub fn log(&mut self, line: String) {
        self.output.log(line);
    }

    /// Says how soon it needs the next call, if it cares.
    pub fn tick(&mut self) -> Result<Option<Duration>, vmm::Error> {
        if self.flushed.elapsed() >= FLUSH_EVERY {
            self.flushed = Instant::now();
            self.output.writer.flush();
        }
        if self.output.writer.has_failed() {
            self.vm.stop();
        }
        self.tell(Tracer::tick)
    }

    pub fn finish(mut self, end: End, exit_status: Option<u8>) -> Result<Outcome, Error> {
        let counts = self.tracer.map(|tracer| tracer.finish(&mut self.output)).unwrap_or_default();
        let (Nanos(end_ns), recording_began_ns) = (self.ended.unwrap_or(self.output.now()), self.began.map(|it| it.0));
        self.output.finish(Summary { end, exit_status, end_ns, recording_began_ns, ..counts }).map_err(Error::Trace)
    }
}
