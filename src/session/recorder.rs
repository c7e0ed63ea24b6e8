//! When recording begins and ends: finding the kernel in memory, and starting and stopping the tracer.

use std::time::{Duration, Instant};

use guestgraph_graph::{End, Nanos, Summary, Writer};
use guestgraph_vmm::{self as vmm, MSR_GS_BASE, PhysAddr, Speed, Tripwire, Vcpu, VirtAddr, Vm};

use crate::plan::Plan;
use crate::tracer::{Output, Placement, Tracer};
use crate::{Error, Outcome};

/// What a recorder that is killed can lose.
const FLUSH_EVERY: Duration = Duration::from_millis(500);

pub struct Recorder<'a> {
    plan: &'a Plan,
    speed: Speed,
    output: Output,
    flushed: Instant,
    /// Where the kernel is, once that is known.
    placement: Option<Placement>,
    /// Begins the recording of a guest that has no command.
    tripwire: Option<Tripwire>,
    tracer: Option<Tracer<'a>>,
    began: Option<Nanos>,
    ended: Option<Nanos>,
}

impl<'a> Recorder<'a> {
    /// `open_trace` is the last thing that can fail, so a run that cannot start writes nothing.
    pub fn new(
        plan: &'a Plan,
        vm: &Vm,
        speed: Speed,
        open_trace: impl FnOnce() -> Result<Writer, Error>,
    ) -> Result<Self, Error> {
        let (mut placement, mut tracer) = (None, None);
        match &plan.tracing {
            // Linux sets this on each CPU as soon as it runs at its final address, and no byte has to change to see it.
            Some(_) if plan.is_linux() => vm.watch_msrs(&[MSR_GS_BASE])?,
            // Any other kernel stays where it was loaded, and is recorded from its first instruction.
            Some(tracing) => {
                let loaded = Placement { slide: 0, text: PhysAddr(tracing.kernel.text_physical()) };
                (placement, tracer) = (Some(loaded), Some(Tracer::new(tracing, vm, loaded, speed)?));
            }
            None => {}
        }
        let began = (!plan.is_linux() || (plan.tracing.is_none() && !plan.has_command())).then_some(Nanos(0));
        let (output, flushed) = (Output::new(open_trace()?), Instant::now());
        Ok(Self { plan, speed, output, flushed, placement, tripwire: None, tracer, began, ended: None })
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
    pub fn begin(&mut self, vm: &Vm) -> Result<(), vmm::Error> {
        if self.began.is_none() {
            if let Some(tracing) = &self.plan.tracing {
                let placement = self.placement.ok_or(vmm::Error::TextOutsideRam)?;
                self.tracer = Some(Tracer::new(tracing, vm, placement, self.speed)?);
            }
            self.began = Some(self.output.now());
        }
        Ok(())
    }

    /// Stops recording. The guest runs on.
    pub fn end(&mut self, vm: &Vm) {
        self.ended.get_or_insert(self.output.now());
        self.tracer.iter_mut().for_each(|tracer| tracer.stop(vm));
    }

    pub fn port_write(&mut self, vcpu: &mut Vcpu<'_>, port: u16) -> Result<(), vmm::Error> {
        if self.tripwire.as_mut().is_some_and(|wire| wire.tripped(vcpu, port)) {
            return self.begin(vcpu.vm());
        }
        self.tracer.as_mut().map_or(Ok(()), |tracer| tracer.port_write(vcpu, port, &mut self.output))
    }

    pub fn memory_write(&mut self, vm: &Vm, address: PhysAddr, bytes: &[u8]) {
        self.tracer.iter_mut().for_each(|tracer| tracer.memory_write(vm, address, bytes));
    }

    pub fn log(&mut self, line: String) {
        self.output.log(line);
    }

    /// Says how soon it needs the next call, if it cares.
    pub fn tick(&mut self, vm: &Vm) -> Result<Option<Duration>, vmm::Error> {
        if self.flushed.elapsed() >= FLUSH_EVERY {
            self.flushed = Instant::now();
            self.output.writer.flush();
        }
        if self.output.writer.has_failed() {
            vm.stop();
        }
        self.tracer.as_mut().map_or(Ok(None), |tracer| tracer.tick(vm))
    }

    pub fn finish(mut self, end: End, exit_status: Option<u8>) -> Result<Outcome, Error> {
        let ended = self.ended.unwrap_or(self.output.now());
        let began = self.began.map(|began| began.0);
        let mut summary =
            Summary { end, exit_status, end_ns: ended.0, recording_began_ns: began, ..Summary::default() };
        if let Some(tracer) = self.tracer {
            tracer.finish(&mut self.output, &mut summary);
        }
        self.output.finish(summary).map_err(Error::Trace)
    }
}
