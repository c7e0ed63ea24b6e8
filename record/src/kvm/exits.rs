//! Passes the machine's exits and ticks to the tracer, and charges the guest's time to them.

use std::time::{Duration, Instant};

use guestgraph_tracer::{ProbeId, Step, Target, Tracer};
use guestgraph_vmm::{self as vmm, Error, PhysAddr, RegisterWrite, Trap, Vcpu, VirtAddr};

use super::KvmTarget;
use super::meter::StopKind;

/// How often busy rings are drained, on a host that has a CPU to spare for that.
const RING_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// After a wait this long the guest is told that it was stopped, or its watchdogs would report a lockup.
const LONG_WAIT: Duration = Duration::from_millis(500);

/// A tracer whose guest runs in our own VMM.
pub struct KvmTracer<'t, 'a>(pub &'t mut Tracer<'a, KvmTarget<'a>>);

impl<'a> KvmTracer<'_, 'a> {
    /// Arms the first probes. With `hides_time`, the guest's clock nearly stands still meanwhile.
    pub fn start(&mut self, hides_time: bool) -> Result<(), Error> {
        let vm = self.0.target().vm();
        let pause = vm.pause();
        let work = hides_time.then(|| self.0.target_mut().clock.begin_hidden_work(vm, &pause)).transpose()?;
        self.0.begin()?;
        work.map_or(Ok(()), |work| self.0.target_mut().clock.end_hidden_work(vm, &pause, work))
    }

    /// Writes a byte of guarded text on the host's own behalf, so that nothing is recorded of it.
    pub fn restore_text(&mut self, address: PhysAddr, byte: u8) {
        let target = self.0.target_mut();
        target.probes.guest_write(target.vm(), address, &[byte]);
    }

    fn count_exit(&mut self) {
        if !self.0.is_stopped() && !self.0.is_on_standby() {
            self.0.target_mut().vm_exits += 1;
        }
    }

    /// Charges `cpu` for a stop that reached the VMM at `began` and ends now, and returns the cost.
    fn end_stop(&mut self, kind: StopKind, cpu: u16, began: Instant) -> Duration {
        let cost = self.0.target_mut().meter.end_stop(kind, cpu, began);
        self.0.charge_stop(cpu, cost);
        cost
    }

    /// Handles a trap that reached the VMM at `began`. One that is not a probe's or a ring's is ignored.
    pub fn trap(&mut self, vcpu: &mut Vcpu<'_>, trap: Trap, began: Instant) -> Result<(), Error> {
        if trap.is_ring_full() {
            self.make_room_in_ring(vcpu, began);
            return Ok(());
        }
        let Some(probe) = self.0.target_mut().probes.probe_for_trap(vcpu, trap) else { return Ok(()) };
        self.count_exit();
        self.0.trap(vcpu, ProbeId(probe), began)?;
        let cost = self.end_stop(StopKind::Trap, vcpu.index(), began);
        if self.0.is_trapping() {
            self.0.target_mut().clock.count_hit(vcpu, began, cost)?;
        }
        Ok(())
    }

    /// The guest waits for room rather than lose an event.
    fn make_room_in_ring(&mut self, vcpu: &Vcpu<'_>, began: Instant) {
        self.count_exit();
        self.0.drain_with(|target, sink| target.read_rings(|rings, guest| rings.make_room(vcpu, guest, sink)));
        if let Some(rings) = &mut self.0.target_mut().rings {
            rings.note_wait(vcpu.index(), began);
        }
        if began.elapsed() > LONG_WAIT {
            vcpu.vm().notify_guest_of_pause();
        }
    }

    /// If a stepped vCPU is about to run an inline probe, takes that as a trap instead, and likewise carries out a
    /// springboard. Says whether it has done either.
    pub fn about_to_step(&mut self, vcpu: &mut Vcpu<'_>) -> Result<bool, Error> {
        let probes = &self.0.target().probes;
        let Some(probe) = probes.inline_probe_at_step(vcpu) else { return Ok(probes.step_through_springboard(vcpu)) };
        self.0.trap(vcpu, ProbeId(probe), Instant::now())?;
        Ok(true)
    }

    /// Handles a single step that reached the VMM at `began`.
    pub fn stepped(&mut self, vcpu: &Vcpu<'_>, step: vmm::Step, began: Instant) -> Result<(), Error> {
        if self.0.target().branch_tracers().is_empty() || self.0.is_stopped() {
            return Ok(());
        }
        self.count_exit();
        match step {
            vmm::Step::Straight => {}
            vmm::Step::Branch { from, to, interrupted } => {
                self.0.stepped(vcpu, Step::Branch { from: from.0, to: to.0, interrupted })?;
            }
            vmm::Step::Lost => self.0.stepped(vcpu, Step::Lost)?,
        }
        let cost = self.end_stop(StopKind::Step, vcpu.index(), began);
        self.0.target_mut().clock.count_step(vcpu, began, cost)
    }

    /// Handles a write that KVM has not carried out. Only a write to guarded text is carried out here.
    pub fn memory_write(&mut self, vcpu: &Vcpu<'_>, address: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
        let began = Instant::now();
        let Some(VirtAddr(text_address)) = self.0.target().probes.guarded_address(address) else { return Ok(()) };
        let land = |target: &mut KvmTarget<'_>| target.probes.guest_write(vcpu.vm(), address, bytes).unwrap_or(0);
        self.0.text_write(vcpu, text_address, bytes, land)?;
        if !self.0.is_stopped() {
            self.count_exit();
            self.end_stop(StopKind::Trap, vcpu.index(), began);
        }
        Ok(())
    }

    /// Handles a write to one of the registers that the slowed clock watches.
    pub fn register_write(&mut self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        self.count_exit();
        self.0.target_mut().clock.register_write(vcpu, write)
    }

    /// Does the work that no exit prompts. Says how soon this should be called again, if sooner than usual.
    pub fn tick(&mut self) -> Result<Option<Duration>, Error> {
        let vm = self.0.target().vm();
        let rings = self.poll_rings();
        let branches = self.0.poll_branches()?;
        let clock = self.0.target_mut().clock.tick(vm)?;
        Ok([rings, branches, clock].into_iter().flatten().min())
    }

    fn poll_rings(&mut self) -> Option<Duration> {
        let began = Instant::now();
        let fullness = self.0.drain_with(|target, sink| target.read_rings(|rings, guest| rings.drain(guest, sink)))?;
        if fullness == 0.0 {
            return None;
        }
        if !self.0.target().shares_cpu_with_guest {
            return Some(RING_POLL_INTERVAL);
        }
        let target = self.0.target_mut();
        for cpu in 0..target.cpu_count() {
            target.rings.as_mut()?.note_wait(cpu, began);
        }
        None
    }

    /// Takes what is left in the rings of a machine that has stopped.
    pub fn drain_for_good(&mut self) {
        self.0.drain_with(|target, sink| target.read_rings(|rings, guest| rings.finish(guest, sink)));
    }
}
