//! The VMM's vCPUs and memory, as the tracer reads them.

use guestgraph_guest::Memory;
use guestgraph_guest::tasks::{Cpu, ExceptionStacks, Layout};
use guestgraph_tracer::{CpuSnapshot, StoppedCpu, stored_identity};
use guestgraph_vmm::probe::Probes;
use guestgraph_vmm::{AddressSpace, PhysAddr, Vcpu, VcpuHandle, VirtAddr};

/// The kernel's address space. Nothing is mapped in it if the kernel does not say where its page tables are.
#[derive(Clone, Default)]
pub struct KernelSpace(pub Option<AddressSpace>);

impl KernelSpace {
    pub fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        self.0.as_ref()?.translate(address)
    }
}

impl Memory for KernelSpace {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.as_ref()?.read(VirtAddr(address), into)
    }
}

/// A vCPU that has made an exit, seen from its own thread.
pub struct ExitedVcpu<'a, 'vm>(pub &'a Vcpu<'vm>);

impl Memory for ExitedVcpu<'_, '_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.read(VirtAddr(address), into)
    }
}

impl Cpu for ExitedVcpu<'_, '_> {
    fn per_cpu_base(&self) -> u64 {
        self.0.per_cpu_base()
    }

    fn exception_stacks(&self) -> ExceptionStacks {
        ExceptionStacks::new(self.0.exception_stacks())
    }
}

impl StoppedCpu for ExitedVcpu<'_, '_> {
    fn index(&self) -> u16 {
        self.0.index()
    }

    fn stack_pointer(&self) -> u64 {
        self.0.stack_pointer().0
    }

    fn instruction_pointer(&self) -> u64 {
        self.0.instruction_pointer().0
    }

    fn argument(&self, index: usize) -> u64 {
        self.0.arguments()[index]
    }

    fn is_stepped(&self) -> bool {
        self.0.is_stepped()
    }

    fn jump_target(&self) -> Option<u64> {
        self.0.jumped_to().map(|address| address.0)
    }
}

/// A vCPU that a pause has taken out of the guest. It may be in user mode, where the kernel need not be mapped.
struct PausedVcpu<'a> {
    handle: VcpuHandle<'a>,
    kernel_space: &'a KernelSpace,
    per_cpu_base: u64,
}

impl Memory for PausedVcpu<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        if self.kernel_space.read(address, into).is_some() {
            return Some(());
        }
        (self.handle.read(VirtAddr(address), into) == into.len()).then_some(())
    }
}

impl Cpu for PausedVcpu<'_> {
    fn per_cpu_base(&self) -> u64 {
        self.per_cpu_base
    }

    fn exception_stacks(&self) -> ExceptionStacks {
        ExceptionStacks::new(self.handle.exception_stacks())
    }
}

/// Says where a paused vCPU is, or returns `None` if it has not reached the kernel's mode yet.
pub fn snapshot(
    handle: VcpuHandle<'_>,
    kernel_space: &KernelSpace,
    layout: &Layout,
    probes: &Probes,
) -> Option<CpuSnapshot> {
    let state = handle.state()?;
    let vcpu = PausedVcpu { handle, kernel_space, per_cpu_base: state.per_cpu_base };
    let task = layout.locate(&vcpu, state.stack_pointer.0);
    Some(CpuSnapshot {
        instruction_pointer: probes
            .origin(state.instruction_pointer)
            .map_or(state.instruction_pointer, |origin| origin.address)
            .0,
        user_mode: state.user_mode,
        in_inline_probe: probes.is_in_trampoline(state.instruction_pointer),
        task,
        identity: task.and_then(|location| layout.identity(&vcpu, location.task)).map(stored_identity),
    })
}
