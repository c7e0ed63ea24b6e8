//! A breakpoint has been hit.

use std::time::Instant;

use guestgraph_bts::{Occasion, Source};
use guestgraph_graph::Origin;
use guestgraph_guest::FunctionId;
use guestgraph_guest::tasks::Whereabouts;
use guestgraph_vmm::breakpoint::{Hit, ProbeId};
use guestgraph_vmm::{Error, Vcpu, VirtAddr};

use super::calls::Call;
use super::{Output, Stopped, Tracer};
use crate::probes::{Hook, Role, Rule};

/// The function, and its return address.
type Entered = (FunctionId, u64);

impl Tracer<'_> {
    pub fn port_write(&mut self, vcpu: &mut Vcpu<'_>, port: u16, output: &mut Output<'_>) -> Result<(), Error> {
        let Some(hit) = self.engine.hit(vcpu, port).filter(|_| !self.stopped) else { return Ok(()) };
        self.totals.vm_exits += 1;
        let (probe, slot, return_address) = match hit {
            Hit::Entry { probe, slot, return_address } => (probe, slot, Some(return_address.0)),
            Hit::Exit { probe, slot } => (probe, slot, None),
            Hit::Lost => {
                output.lost(vcpu.index());
                return Ok(());
            }
            Hit::Stale => return Ok(()),
        };
        let entered = match self.table.probes[probe as usize].role {
            Role::Entry(function) => return_address.map(|address| (function, address)),
            Role::Exit { .. } | Role::ReturnStub => None,
        };
        let rule = entered.map(|(function, _)| self.rule(function)).unwrap_or_default();
        if rule.root {
            self.arm_for_call()?;
        }
        if rule.hook == Some(Hook::Patcher) && self.engine.swap_return(vcpu, slot) {
            self.patching = Some(slot);
        }

        // The host's branches go under the call that made this exit, and the guest's under whatever came before it.
        let (cpu, place) = (vcpu.index(), self.layout.locate(&Stopped(vcpu), slot.0));
        let hardware = self.lanes.get(usize::from(cpu)).and_then(|lane| lane.tracers.recording());
        let hardware = hardware.filter(|&source| source != Source::Step);
        if hardware.is_some_and(|source| source.sees_guest() || entered.is_none()) {
            self.collect(cpu, Occasion::Hit, place.and_then(|place| self.calls.tasks.known(&place)), output)?;
        }
        if hardware.is_some() && entered.is_none() {
            self.report_carried_out(vcpu, probe, output)?;
        }
        let now = Instant::now();
        if place.and_then(|place| self.record(vcpu, now, (&place, slot), entered, rule, output)).is_none() {
            output.lost(cpu);
        }
        match hardware.filter(|_| entered.is_some()) {
            Some(source) if source.sees_guest() => self.report_carried_out(vcpu, probe, output)?,
            Some(_) => self.collect(cpu, Occasion::Hit, None, output)?,
            None => {}
        }

        if entered.is_none() && self.patching.take_if(|frame| *frame == slot).is_some() {
            self.engine.rearm_lifted(&self.vm);
        }
        self.refocus(cpu);
        self.arming.after_hit(&self.table.probes, &mut self.engine, &self.vm, probe, self.calls.builder.any_open());
        self.clock.hit(vcpu, now)
    }

    /// No hardware sees the branch that a probe displaced.
    fn report_carried_out(&mut self, vcpu: &Vcpu<'_>, probe: ProbeId, output: &mut Output<'_>) -> Result<(), Error> {
        let Some(VirtAddr(to)) = vcpu.jumped_to() else { return Ok(()) };
        let site = self.table.probes[probe as usize].address.wrapping_add(self.slide);
        self.lanes[usize::from(vcpu.index())].tracers.moved(site, to, false);
        self.read_branches(vcpu.index(), None, None, output)
    }

    /// Takes an entry, or else an exit. `None` if the guest's state is not what it should be.
    fn record(
        &mut self,
        vcpu: &Vcpu<'_>,
        now: Instant,
        (place, slot): (&Whereabouts, VirtAddr),
        entered: Option<Entered>,
        rule: Rule,
        output: &mut Output<'_>,
    ) -> Option<()> {
        let cpu = vcpu.index();
        if rule.hook == Some(Hook::Birth) && place.other_stack.is_none() {
            // What the stack's last owner left. Its death is only inferred, and to forget a live frame would crash the
            // guest; but nothing below a running frame is live.
            self.engine.forget_stack(VirtAddr(place.task_stack)..slot);
        }
        let source = self.lanes.get(usize::from(cpu)).and_then(|lane| lane.source());
        let time = (now - output.epoch()).into();
        let at = self.calls.place((time, cpu), (place, slot.0), rule.hook, rule.root || source.is_some(), output);
        let Some(at) = at else { return Some(()) };
        if entered.is_some() || source.is_some() {
            self.identify(vcpu, place);
        }
        if self.totals.branch_tracers > 0 {
            self.merge_hit(&at, source, entered.map(|(_, return_address)| return_address), output);
        }

        let Some((function, return_address)) = entered else {
            match source {
                Some(Source::Step) if vcpu.is_stepped() => self.calls.builder.begin_exit(&at),
                _ => self.calls.builder.exit(&at, output),
            }
            return Some(());
        };
        let in_interrupt = self.layout.in_interrupt(&Stopped(vcpu));
        let opened =
            self.calls.enter(at, &Call { function, rule, return_address, in_interrupt, origin: Origin::Probe }, output);
        (!opened || self.engine.swap_return(vcpu, slot)).then_some(())
    }
}
