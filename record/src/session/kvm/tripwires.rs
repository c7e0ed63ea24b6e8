//! The one-shot traps that wake the tracer in a booting Linux.

use guestgraph_vmm::{PhysAddr, Trap, Tripwire, Vcpu, VirtAddr, Vm};

use crate::plan::{Plan, TracingPlan};
use crate::session::backend::Purpose;

#[derive(Default)]
pub struct Tripwires(Vec<(Purpose, Tripwire)>);

impl Tripwires {
    /// Sets those that `plan` needs in a kernel that KASLR has moved by `slide`.
    pub fn set(vcpu: &Vcpu<'_>, plan: &Plan, tracing: &TracingPlan, slide: u64) -> Self {
        let TracingPlan { kernel, settings, .. } = tracing;
        let places = if settings.has_init_text {
            vec![(Purpose::Begin, kernel.boot_start())]
        } else {
            let traces_modules = settings.has_probes && kernel.can_trace_modules();
            vec![
                (Purpose::Begin, kernel.before_init().filter(|_| !plan.has_command())),
                (Purpose::FirstModule, kernel.before_module().filter(|_| traces_modules)),
            ]
        };
        let pause = vcpu.vm().pause();
        let set = |(purpose, address): (_, Option<u64>)| {
            Some((purpose, Tripwire::set(vcpu, &pause, VirtAddr(address?) + slide)?))
        };
        Self(places.into_iter().filter_map(set).collect())
    }

    /// If one of them made the trap, has the vCPU run its instruction again. Returns its purpose unless it has been removed.
    pub fn tripped(&self, vcpu: &mut Vcpu<'_>, trap: Trap) -> Option<Purpose> {
        self.0.iter().find(|(_, tripwire)| tripwire.tripped(vcpu, trap)).map(|&(purpose, _)| purpose)
    }

    /// Removes one, and returns the bytes that guarded text would need too.
    pub fn remove(&mut self, vm: &Vm, wanted: Purpose) -> Vec<(PhysAddr, u8)> {
        let found = self.0.iter_mut().find(|(purpose, _)| *purpose == wanted);
        found.map(|(_, tripwire)| tripwire.remove(vm, &vm.pause())).unwrap_or_default()
    }
}
