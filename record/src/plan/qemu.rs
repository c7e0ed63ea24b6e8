//! The part of a plan that says how QEMU runs the guest, and how its plugin finds the kernel there.

use guestgraph_fetch::{Builder, Input, Operand, Register, UNREADABLE};
use guestgraph_guest::linux::Banner;
use guestgraph_guest::{Architecture, Capability, Kernel, Probing};
use guestgraph_plugin::arch::BookE;
use guestgraph_plugin::protocol::{Landmark, Tasks};
use guestgraph_plugin::{AddressSpace, Cpu, Mmu, Ram};
use guestgraph_wording::reword;

use crate::kernel_file::KernelFile;
use crate::{Engine, Error, HostChoice, Options};

/// KASLR moves an x86-64 or an arm64 kernel by a multiple of this.
const SLIDE_ALIGNMENT: u64 = 2 << 20;
/// A 32-bit kernel starts its linear map at a multiple of this.
const LINEAR_MAP_ALIGNMENT: u64 = 256 << 20;

pub struct QemuPlan {
    pub cpu: Cpu,
    pub mmu: Mmu,
    /// The lowest address of kernel code.
    pub kernel_start: u64,
    /// The kernel's first C function.
    pub landmark: Landmark,
    pub banner: Banner,
    /// An instruction that runs once the console is open, just before the first user process.
    pub before_init: Option<u64>,
    /// How many bytes may wait in each vCPU's ring.
    pub ring_bytes: usize,
    /// The link address of the kernel's own page tables.
    page_tables: u64,
}

/// Says how the kernel in `file` is probed on the host that `options` ask for.
pub fn choose_probing(options: &Options, file: &KernelFile) -> Result<Probing, Error> {
    let arch = file.image.arch();
    let probing = if options.host == HostChoice::Qemu { Probing::Emulated } else { arch.usual_probing() };
    let refusal = if probing == Probing::Patched {
        return Ok(probing);
    } else if matches!(options.host, HostChoice::Native | HostChoice::Emulated) {
        format!("KVM cannot run a kernel for {} here; {}", arch.name(), reword("use `HostChoice::Qemu`"))
    } else if options.engine == Engine::Breakpoint {
        reword("QEMU's plugin puts no breakpoints into the guest; leave out `Engine::Breakpoint`").into()
    } else if options.host_kernel.is_some() {
        reword("QEMU runs this guest by itself, with no kernel around it; leave out `Options::host_kernel`").into()
    } else {
        return Ok(probing);
    };
    Err(Error::Usage(refusal))
}

/// Returns the bytes that QEMU is to load.
pub fn bootable_image(file: KernelFile) -> Result<Vec<u8>, Error> {
    let reason = format!("QEMU cannot load {}", file.image_path.display());
    file.image
        .into_qemu_bootable()
        .ok_or_else(|| Error::lacking(reason, "give its bzImage, or build it with CONFIG_PVH=y"))
}

pub fn cpu_of(architecture: Architecture) -> Cpu {
    match architecture {
        Architecture::X86_64 => Cpu::X86_64,
        Architecture::Arm64 => Cpu::Arm64,
        Architecture::PowerPc32 => Cpu::PowerPc32,
        _ => Cpu::PowerPc64 { is_big_endian: architecture != Architecture::PowerPc64Le },
    }
}

impl QemuPlan {
    /// `is_traced` says whether the plugin will have to tell the kernel's tasks apart.
    pub fn new(options: &Options, kernel: &Kernel, is_traced: bool) -> Result<Self, Error> {
        let check = |capability, what: &str| {
            let checked = kernel.capabilities().check(capability);
            checked.map_err(|missing| {
                Error::lacking(format!("QEMU cannot {what} this kernel: {}", missing.reason), missing.fix)
            })
        };
        check(Capability::Recording, "run")?;
        if is_traced {
            check(Capability::TaskIdentity, "tell apart the tasks of")?;
        }
        let (address, banner) = kernel.boot_start().zip(kernel.banner().cloned()).expect("the kernel can be recorded");
        let (cpu, tables) = (cpu_of(kernel.architecture()), kernel.page_tables().unwrap_or_default());
        let page_tables = tables.start;
        let linear_start = kernel.text().start & !(LINEAR_MAP_ALIGNMENT - 1);
        let (mmu, kernel_start, fixed_bits) = match cpu {
            Cpu::X86_64 => (Mmu::X86_64, 1 << 63, SLIDE_ALIGNMENT - 1),
            Cpu::Arm64 => (Mmu::Arm64, 1 << 63, SLIDE_ALIGNMENT - 1),
            Cpu::PowerPc64 { .. } => (Mmu::Radix(tables.start), 1 << 63, u64::MAX),
            Cpu::PowerPc32 => (Mmu::BookE(BookE::new(linear_start, tables)), linear_start, u64::MAX),
        };
        Ok(Self {
            cpu,
            mmu,
            kernel_start,
            landmark: Landmark { address, fixed_bits },
            banner,
            before_init: kernel.before_init(),
            ring_bytes: options.inline_buffer.unwrap_or(usize::MAX),
            page_tables,
        })
    }

    /// Returns how the plugin finds the current task of `kernel`, once KASLR has moved that by `slide`.
    pub fn tasks(&self, kernel: &Kernel, slide: u64) -> Option<Tasks> {
        let per_cpu_base =
            self.cpu.per_cpu_base().map_or(UNREADABLE.into(), |number| Operand::from(Input::Register(number)));
        let mut builder = Builder::new(slide);
        for operand in kernel.tasks().task_operands(per_cpu_base).ok()? {
            let source = builder.source_of(Register(0), &operand);
            builder.emit(source);
        }
        Some(Tasks { program: builder.finish(), stack_size: kernel.tasks().stack_size() })
    }

    /// Turns the address space of a vCPU that is in the kernel into one that outlasts its process.
    pub fn kernel_space(&self, ram: &Ram, space: AddressSpace, slide: u64) -> AddressSpace {
        space.with_kernel_root(ram, self.page_tables.wrapping_add(slide))
    }
}
