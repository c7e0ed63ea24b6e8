//! Finds the kernel in a guest of our own VMM, and starts the tracer there.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guestgraph_tracer::{KernelMemory, Setup, Tracer};
use guestgraph_vmm::{AddressSpace, Error, Paused, PhysAddr, RegisterWrite, Speed, Trap, Vcpu, VirtAddr, Vm};
use tracing::debug;

use super::tripwires::Tripwires;
use crate::kvm::{InlineEngine, KernelSpace, KvmSetup, KvmTarget, KvmTracer, Placement};
use crate::plan::{Plan, TracingPlan};
use crate::session::backend::{Backend, Purpose};
use crate::session::lifecycle::Lifecycle;

pub struct Kvm<'a> {
    vm: &'a Arc<Vm>,
    speed: Speed,
    /// `None` if the run has no inline probes.
    inline: Option<InlineEngine>,
    /// Where the kernel is, once that is known.
    placement: Option<Placement>,
    kernel_space: KernelSpace,
    tripwires: Tripwires,
}

impl<'a> Kvm<'a> {
    pub fn new(plan: &Plan, vm: &'a Arc<Vm>, speed: Speed, inline: Option<InlineEngine>) -> Result<Self, Error> {
        let (mut placement, mut kernel_space) = (None, KernelSpace::default());
        match &plan.tracing {
            Some(_) if plan.is_linux() => vm.watch_kernel_start(true)?,
            // Any other kernel stays where it was loaded.
            Some(TracingPlan { kernel, .. }) => {
                let loaded = placement.insert(Placement { slide: 0, text: PhysAddr(kernel.text_physical()) });
                kernel_space.0 =
                    kernel.page_tables().map(|root| AddressSpace::before_boot(vm, loaded.physical(kernel, root.start)));
            }
            None => {}
        }
        Ok(Self { vm, speed, inline, placement, kernel_space, tripwires: Tripwires::default() })
    }
}

impl<'a> Backend<'a> for Kvm<'a> {
    type Error = Error;
    type Target = KvmTarget<'a>;

    fn system_error(what: &'static str, cause: io::Error) -> Error {
        Error::System { what, cause }
    }

    fn pause(&self) -> Paused<'a> {
        self.vm.pause()
    }

    fn make_target(&self, tracing: &'a TracingPlan, epoch: Instant) -> Result<(KvmTarget<'a>, Setup<'a>), Error> {
        let placement = self.placement.ok_or(Error::TextOutsideRam)?;
        let target = KvmTarget::new(KvmSetup {
            vm: self.vm,
            speed: self.speed,
            kernel: &tracing.kernel,
            placement,
            kernel_space: self.kernel_space.clone(),
            inline: self.inline,
            has_probes: tracing.settings.has_probes,
            may_attach_branch_tracers: tracing.may_branch,
            epoch,
        })?;
        Ok((target, tracing.tracer_setup(placement.slide, self.inline.is_some())))
    }

    fn remove_tripwire(&mut self, purpose: Purpose, tracer: Option<&mut Tracer<'a, KvmTarget<'a>>>) {
        let restored = self.tripwires.remove(self.vm, purpose);
        if let Some(mut kvm) = tracer.map(KvmTracer) {
            restored.into_iter().for_each(|(address, byte)| kvm.restore_text(address, byte));
        }
    }

    fn start(
        &self,
        tracer: &mut Tracer<'a, KvmTarget<'a>>,
        TracingPlan { settings, .. }: &TracingPlan,
    ) -> Result<(), Error> {
        // Taking the clock over is slow the first time, and would bring a timer tick into the first call. But the guest can be
        // told that it was held only while KVM has the clock, and a kernel that is just starting has no clock.
        let hides_time = settings.has_probes && self.inline.is_none() && !settings.is_live && !settings.has_init_text;
        KvmTracer(tracer).start(hides_time)
    }

    fn tick(tracer: &mut Tracer<'a, KvmTarget<'a>>) -> Result<Option<Duration>, Error> {
        KvmTracer(tracer).tick()
    }

    fn drain_for_good(tracer: &mut Tracer<'a, KvmTarget<'a>>) {
        KvmTracer(tracer).drain_for_good();
    }
}

impl<'a> Lifecycle<'a, Kvm<'a>> {
    /// Returns what passes the machine's exits to the tracer, once that has been started.
    pub fn kvm_tracer(&mut self) -> Option<KvmTracer<'_, 'a>> {
        self.tracer().map(KvmTracer)
    }

    /// Before recording begins, the only watched write is one that each of Linux's CPUs makes as it starts.
    pub fn register_write(&mut self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        if let Some(mut tracer) = self.kvm_tracer() {
            return tracer.register_write(vcpu, write);
        }
        vcpu.apply_register_write(write)?;
        self.look_for_kernel(vcpu)
    }

    /// Checks whether `vcpu` can see Linux where KASLR has put it, and if so prepares for recording to begin.
    fn look_for_kernel(&mut self, vcpu: &Vcpu<'_>) -> Result<(), Error> {
        let (plan, kvm) = (self.plan, &mut self.backend);
        let (Some(tracing @ TracingPlan { kernel, .. }), None) = (&plan.tracing, kvm.placement) else { return Ok(()) };
        let read = |address, into: &mut [u8]| vcpu.read(VirtAddr(address), into).is_some();
        let Some(slide) = kernel.banner().and_then(|banner| banner.find_slide(read)) else { return Ok(()) };
        // The physical slide has nothing to do with the virtual one.
        let Some(text) = vcpu.translate(VirtAddr(kernel.text().start) + slide) else { return Ok(()) };
        debug!("the kernel runs at a KASLR slide of {slide:#x}, with its text at the physical address {:#x}", text.0);

        let placement = Placement { slide, text };
        kvm.placement = Some(placement);
        kvm.kernel_space = KernelSpace(
            kernel.page_tables().map(|root| AddressSpace::new(vcpu, placement.physical(kernel, root.start))),
        );
        kvm.tripwires = Tripwires::set(vcpu, plan, tracing, slide);
        let memory = KernelMemory::new(kvm.kernel_space.clone());
        self.use_printk_ring(kernel, memory, slide);
        vcpu.vm().watch_kernel_start(false)
    }

    /// Handles a trap that reached the VMM at `began`.
    pub fn trap(&mut self, vcpu: &mut Vcpu<'_>, trap: Trap, began: Instant) -> Result<(), Error> {
        match self.backend.tripwires.tripped(vcpu, trap) {
            Some(Purpose::Begin) => self.begin(),
            Some(Purpose::FirstModule) => self.stand_by(),
            None => self.kvm_tracer().map_or(Ok(()), |mut tracer| tracer.trap(vcpu, trap, began)),
        }
    }
}
