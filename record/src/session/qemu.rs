//! A session in QEMU: it finds the kernel there, and sorts the stops of the vCPUs between the guest's command and the tracer.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guestgraph_bts::{self as bts, Source};
use guestgraph_graph::{End, Store};
use guestgraph_guest::Memory;
use guestgraph_plugin::protocol::{Change, Form, ProbeKind, Reason};
use guestgraph_plugin::ring::Parked;
use guestgraph_qemu::{Boot, Error, Machine, Monitor, Paused, Program, Stop, Vm};
use guestgraph_rootfs::command::Request;
use guestgraph_tracer::{KernelMemory, ProbeId, Setup, StoppedCpu, Tracer};
use tracing::debug;

use super::backend::{Backend, Caller};
use super::lifecycle::Lifecycle;
use super::monitor::Session;
use super::sources::Sources;
use super::{Launch, open_disks};
use crate::control::Inbox;
use crate::plan::{Plan, QemuPlan, TracingPlan};
use crate::qemu::{KernelSpace, QemuTarget, QemuVcpu, TRIPWIRE};
use crate::sync::lock;
use crate::{Outcome, Streams};

/// Runs `plan` to its end in the QEMU `program`. The trace goes to `store`, and not to the one in `streams`.
pub fn run(
    plan: &Plan,
    program: &Program,
    store: impl Store + 'static,
    mut streams: Streams,
    inbox: Option<&Inbox>,
) -> Result<Outcome, crate::Error> {
    let qemu = plan.qemu.as_ref().expect("this host is chosen only for such a plan");
    let mut sources = Sources::new(plan, &check_source);
    let launch_source = sources.choose_for_launch(&mut streams.notices)?;
    let disks = open_disks(plan)?;
    debug!(program = %program.path.display(), cmdline = plan.header.cmdline, "booting the guest in QEMU");
    let boot = Boot {
        cpu: qemu.cpu,
        kernel: &plan.image,
        initrd: &plan.initrd,
        cmdline: &plan.header.cmdline,
        cpus: plan.header.cpus,
        memory: plan.memory,
        disks: &disks,
        ring_bytes: qemu.ring_bytes,
        kernel_start: qemu.kernel_start,
        landmark: Some(qemu.landmark),
    };
    let machine = Machine::new(program, &boot)?;
    let vm = &machine.vm().clone();
    let launch = Launch { plan, header: &plan.header, vm: vm.clone(), disks: &disks, sources, launch_source };
    launch.run(Qemu { vm, plan: qemu, running: None }, store, streams, inbox, |session| {
        Ok(match machine.run(&QemuMonitor { session, vm })? {
            Stop::ByGuest => End::Poweroff,
            Stop::TripleFault => End::Crash,
            Stop::Requested | Stop::QemuEnded => End::Unknown,
        })
    })
}

fn check_source(source: Source) -> Result<(), crate::Error> {
    if source == Source::Step {
        return Ok(());
    }
    let reason =
        format!("{source} is not available: QEMU emulates the guest's CPU, and no hardware to trace its branches");
    Err(bts::Error::Unavailable { reason, fix: "use step, which is fast there".into() }.into())
}

struct Qemu<'a> {
    vm: &'a Arc<Vm>,
    plan: &'a QemuPlan,
    /// How far KASLR has moved the kernel, and its address space, once those are known.
    running: Option<(u64, KernelSpace)>,
}

impl<'a> Backend<'a> for Qemu<'a> {
    type Error = Error;
    type Target = QemuTarget<'a>;

    fn system_error(what: &'static str, cause: io::Error) -> Error {
        Error::System { what, cause }
    }

    fn pause(&self) -> Paused<'a> {
        self.vm.pause()
    }

    fn make_target(&self, tracing: &'a TracingPlan, epoch: Instant) -> Result<(QemuTarget<'a>, Setup<'a>), Error> {
        let (slide, space) = self.running.clone().ok_or(Error::KernelNotFound)?;
        let layout = tracing.kernel.tasks().slid(slide);
        Ok((QemuTarget::new(self.vm, space, layout, tracing.may_branch, epoch), tracing.tracer_setup(slide, true)))
    }

    fn tick(tracer: &mut Tracer<'a, QemuTarget<'a>>) -> Result<Option<Duration>, Error> {
        tracer.poll()?;
        Ok(tracer.target_mut().time_until_drain())
    }
}

impl<'a> Qemu<'a> {
    /// Returns a vCPU that has stopped, unless the kernel has not been found.
    fn vcpu(&self, cpu: u16, state: Parked) -> Option<QemuVcpu<'a>> {
        let (slide, kernel_space) = self.running.as_ref()?;
        let vcpu = QemuVcpu::parked(self.vm, cpu, state, kernel_space.get().mmu());
        if state.address >= self.vm.kernel_start() {
            kernel_space.set(self.plan.kernel_space(self.vm.ram(), vcpu.space, *slide));
        }
        Some(vcpu)
    }
}

impl<'a> Lifecycle<'a, Qemu<'a>> {
    /// Checks whether the first vCPU is about to enter Linux's first C function, and if so prepares for recording to begin.
    fn look_for_kernel(&mut self, state: Parked) -> Result<(), Error> {
        let (plan, Qemu { vm, plan: qemu, .. }) = (self.plan, &self.backend);
        let slide = state.address.wrapping_sub(qemu.landmark.address);
        let Some((mmu, space)) = qemu.mmu.completed(vm.ram(), &state.registers) else { return Ok(()) };
        if !qemu.banner.is_at(slide, |address, into| space.read(vm.ram(), address, into).is_some()) {
            return Ok(());
        }
        debug!("the kernel runs at a KASLR slide of {slide:#x}");

        let _pause = vm.pause();
        vm.change(Change::Start(mmu, plan.tracing.as_ref().and_then(|tracing| qemu.tasks(&tracing.kernel, slide))));
        if let Some(address) = qemu.before_init {
            vm.change(Change::AddProbe(TRIPWIRE, address.wrapping_add(slide), ProbeKind::Inside));
            vm.change(Change::SetProbe(TRIPWIRE, Some(Form::Trap)));
        }
        let kernel_space = KernelSpace::new(Arc::clone(vm), space);
        self.backend.running = Some((slide, kernel_space.clone()));
        let Some(TracingPlan { kernel, settings, .. }) = &plan.tracing else { return Ok(()) };
        self.use_printk_ring(kernel, KernelMemory::new(kernel_space), slide);
        // Probes that are added before their code has been translated cost no new translation.
        if settings.has_init_text { self.begin() } else { self.stand_by() }
    }

    /// The kernel is about to run its first process.
    fn reach_init(&mut self) -> Result<(), Error> {
        self.backend.vm.change(Change::SetProbe(TRIPWIRE, None));
        self.backend.vm.open_console();
        if self.plan.has_command() { Ok(()) } else { self.begin() }
    }

    /// Handles a trap that reached us at `began`, and returns whether the probe is to be hit again.
    fn trap(&mut self, cpu: u16, state: Parked, probe: ProbeId, began: Instant) -> Result<bool, Error> {
        let Some(mut vcpu) = self.backend.vcpu(cpu, state) else { return Ok(false) };
        if probe.0 == TRIPWIRE {
            return self.reach_init().map(|()| false);
        }
        let Some(tracer) = self.tracer().filter(|tracer| tracer.target().holds(probe, &vcpu)) else { return Ok(false) };
        tracer.target_mut().stops += u64::from(!tracer.is_stopped() && !tracer.is_on_standby());
        tracer.trap(&mut vcpu, probe, began)?;
        Ok(vcpu.retries)
    }
}

impl Caller for QemuVcpu<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        Memory::read(&self, address, into)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        QemuVcpu::write(self, address, bytes)
    }
}

struct QemuMonitor<'s, 'a> {
    session: &'s Session<'a, Qemu<'a>>,
    vm: &'a Vm,
}

impl QemuMonitor<'_, '_> {
    /// The arguments of a request are its operation, a buffer, a number, and the address of the word that takes the answer.
    fn serve_request(&self, cpu: u16, state: Parked) -> Result<(), Error> {
        let Some(vcpu) = lock(&self.session.lifecycle).backend.vcpu(cpu, state) else { return Ok(()) };
        let [operation, address, number, answer_address] = [0, 1, 2, 3].map(|index| (&vcpu).argument(index));
        let request = Request::decode(operation, address, number);
        if let Some(Request::Share(index, _)) = request
            && self.session.plan.shares.get(index).is_some_and(|share| share.is_writable)
        {
            self.vm.count_share_request();
        }
        if let Some(answer) = self.session.serve_request(&vcpu, request)? {
            vcpu.write(answer_address, &self.session.guest_integer(answer, self.vm.cpu().word_size().into()));
        }
        Ok(())
    }
}

impl Monitor for QemuMonitor<'_, '_> {
    fn console(&self, byte: u8) {
        self.session.console_byte(byte);
    }

    fn stopped(&self, cpu: u16, reason: Reason, state: Parked) -> Result<bool, Error> {
        let (began, lifecycle) = (Instant::now(), || lock(&self.session.lifecycle));
        match reason {
            Reason::Probe(probe) => return lifecycle().trap(cpu, state, ProbeId(probe), began),
            Reason::Landmark => lifecycle().look_for_kernel(state)?,
            Reason::Request => self.serve_request(cpu, state)?,
            Reason::RingFull | Reason::Gate => {
                if let Some(tracer) = lifecycle().tracer() {
                    tracer.target_mut().stops += 1;
                    tracer.poll()?;
                }
                // The rings have to be drained more often from now on.
                self.vm.request_tick();
            }
        }
        Ok(false)
    }

    fn tick(&self) -> Result<Duration, Error> {
        self.session.tick()
    }
}
