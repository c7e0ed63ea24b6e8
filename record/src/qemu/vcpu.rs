//! A vCPU of QEMU's, as the tracer reads it.

use guestgraph_guest::Memory;
use guestgraph_guest::tasks::{Cpu, ExceptionStacks, Layout};
use guestgraph_plugin::ring::{MAX_REGISTERS, Parked};
use guestgraph_plugin::{AddressSpace, Mmu, Probed};
use guestgraph_qemu::Vm;
use guestgraph_tracer::{FetchPoint, HitTask, StoppedCpu};

use super::rings::RunningTask;

/// A vCPU that has stopped, or else what a record says about one that has taken a branch and has gone on since.
pub struct QemuVcpu<'a> {
    pub(super) vm: &'a Vm,
    pub(super) index: u16,
    pub(super) address: u64,
    pub(super) registers: [u64; MAX_REGISTERS],
    pub space: AddressSpace,
    pub(super) recorded: Option<Recorded>,
    /// Whether it is to hit its probe again.
    pub retries: bool,
}

/// What was in memory as a branch was taken.
pub(super) struct Recorded {
    pub task: Option<RunningTask>,
    pub in_interrupt: bool,
    pub return_address: u64,
}

impl<'a> QemuVcpu<'a> {
    /// Takes the vCPU with this index, which is not running.
    pub fn parked(vm: &'a Vm, index: u16, Parked { address, registers }: Parked, mmu: Mmu) -> Self {
        let space = AddressSpace::of(mmu, &registers[..]);
        Self { vm, index, address, registers, space, recorded: None, retries: false }
    }

    pub(super) fn probed(&self, point: FetchPoint) -> Probed<'_, [u64]> {
        let memory = self.recorded.is_none().then_some((self.vm.ram(), self.space));
        Probed { cpu: self.vm.cpu(), registers: &self.registers, memory, site: point.site, slot: point.slot }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.space.write(self.vm.ram(), address, bytes)
    }
}

impl Memory for &QemuVcpu<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.space.read(self.vm.ram(), address, into)
    }
}

impl Cpu for &QemuVcpu<'_> {
    fn per_cpu_base(&self) -> u64 {
        self.vm.cpu().per_cpu_base().and_then(|number| self.register(number)).unwrap_or(0)
    }

    /// The plugin cannot see x86's TSS. A slot on such a stack is still known not to be on its task's.
    fn exception_stacks(&self) -> ExceptionStacks {
        ExceptionStacks::default()
    }

    fn register(&self, number: u8) -> Option<u64> {
        self.registers[..].get(usize::from(number)).copied()
    }
}

impl StoppedCpu for &QemuVcpu<'_> {
    fn index(&self) -> u16 {
        self.index
    }

    fn stack_pointer(&self) -> u64 {
        self.registers[usize::from(self.vm.cpu().stack_pointer())]
    }

    fn instruction_pointer(&self) -> u64 {
        self.address
    }

    fn argument(&self, index: usize) -> u64 {
        self.registers[usize::from(self.vm.cpu().arguments()[index])]
    }

    fn is_stepped(&self) -> bool {
        false
    }

    fn jump_target(&self) -> Option<u64> {
        None
    }

    fn task(&self, layout: &Layout, slot: u64) -> Option<HitTask> {
        match &self.recorded {
            Some(recorded) => Some(recorded.task?.at(layout, slot)),
            None => Some(HitTask::read(layout, self, layout.locate(self, slot)?)),
        }
    }

    fn in_interrupt(&self, layout: &Layout) -> bool {
        self.recorded.as_ref().map_or_else(|| layout.in_interrupt(self), |recorded| recorded.in_interrupt)
    }
}
