//! Everything that differs by CPU. No code outside this folder names a register or decodes an instruction.

pub(crate) mod arm64;
mod powerpc;
pub(crate) mod x86_64;

use serde::{Deserialize, Serialize};

use crate::events::{InnerSite, Probes, Targets};
use crate::sites::{EntrySites, SiteFinder};
use crate::tasks::TaskVariables;
use crate::{DataModel, Error, HookSite, Memory, Types};

/// One CPU architecture, with the ABI that Linux uses on it. [`crate::Image::arch`] chooses it from the image.
///
/// Calls through this trait are not inlined, so what a tracer needs for every hit is copied into plain values, such as
/// [`crate::tasks::Layout`].
///
/// The methods that have a default body are needed only for recording.
pub trait Arch: Sync {
    /// The architecture's usual name: `x86_64`, `ppc64le` or `arm64`.
    fn name(&self) -> &'static str;

    /// Whether guestgraph can run and record such a kernel. Otherwise it can only read the image.
    fn can_record(&self) -> bool;

    /// The byte order and the word size.
    fn data_model(&self) -> DataModel;

    /// The length in bytes of an mcount site, and of a return site.
    fn site_len(&self) -> u64;

    /// The registers that hold a function's first integer arguments, in order.
    fn argument_registers(&self) -> &'static [&'static str];

    /// How many arguments are passed in registers.
    fn argument_count(&self) -> usize {
        self.argument_registers().len()
    }

    /// Says where each of a function's arguments is when the function is entered. `None` stands for one that is in no
    /// place that a probe reads. `result_size` is the size of the function's result in bytes.
    ///
    /// The default knows only the arguments that lead the list and take one register each.
    fn locate_arguments(&self, arguments: &[ArgumentShape], result_size: u32) -> Vec<Option<ArgumentPlace>> {
        let word_size = self.data_model().word_size as u32;
        let is_plain = |shape: &&ArgumentShape| !shape.is_floating && (1..=word_size).contains(&shape.size);
        // The address for a large result can be a hidden first argument, which moves all the others.
        let known = if result_size > word_size { 0 } else { arguments.iter().take_while(is_plain).count() };
        let place = |index| (index < known.min(self.argument_count())).then_some(ArgumentPlace::Register(index));
        (0..arguments.len()).map(place).collect()
    }

    /// The slot that identifies a frame, given the stack pointer just after the call that opened it.
    ///
    /// Where a call leaves its return address in a link register, a function can share its caller's slot, and only the
    /// slot and the return address together identify the frame.
    fn slot_after_call(&self, stack_pointer: u64) -> u64;

    /// The slot of the frame that has just closed, given the stack pointer just after its return.
    fn slot_after_return(&self, stack_pointer: u64) -> u64;

    /// Whether a call instruction ends at `return_address`. Memory that cannot be read holds none.
    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool;

    /// The bytes of a plain return instruction.
    fn return_instruction(&self) -> &'static [u8];

    /// The offset of `addr` in `struct kprobe`. Two list nodes of two words each and a counter come before it.
    fn kprobe_address_offset(&self) -> u64 {
        5 * self.data_model().word_size as u64
    }

    /// The parameters that guestgraph boots Linux with, ahead of the user's.
    fn boot_parameters(&self) -> &'static str {
        ""
    }

    /// The names that Linux gives to the architecture's own code.
    fn conventions(&self) -> &'static Conventions;

    /// The type of the ELF relocation that only adds the load address, if the linker leaves such words for the kernel
    /// to fill in as it boots.
    fn relative_relocation(&self) -> Option<u64>;

    /// Finds every mcount site, those in init text included, in address order.
    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites;

    /// Calls `visit` with the address and the kind of each transfer of control in `function`, returns aside.
    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer));

    /// Finds where the kernel keeps the current task, and the other per-CPU state that a tracer reads.
    fn task_variables(&self, finder: &SiteFinder<'_>, types: &dyn Types) -> TaskVariables;

    /// Every distance by which KASLR can move the kernel.
    fn possible_slides(&self) -> Vec<u64> {
        vec![0]
    }

    /// Finds where `function` can be hooked. `callee` says what kind of code is at the target of a call.
    fn hook_site(&self, _function: Code<'_>, _callee: &dyn Fn(u64) -> Callee) -> Option<HookSite> {
        None
    }

    /// Finds an instruction at the start of `function` that the guest neither patches nor checks as it boots.
    fn first_unpatched_instruction(&self, _function: Code<'_>) -> Option<u64> {
        None
    }

    /// Adds to `probes` the places in `function` that load the callbacks of one of `targets`, or that read its key.
    fn find_tracepoints(&self, _function: Code<'_>, _targets: &Targets, _probes: &mut Probes) {}

    /// Returns the instruction that can take the place of the static branch at `address`, and that jumps to `target` or
    /// else does nothing.
    fn static_branch(&self, _memory: &dyn Memory, _address: u64, _target: Option<u64>) -> Option<Vec<u8>> {
        None
    }

    /// Returns the constant that `function` passes to a callee that `is_wanted`, if it does nothing else.
    fn sole_argument(&self, _function: Code<'_>, _is_wanted: &dyn Fn(u64) -> bool) -> Option<u64> {
        None
    }

    /// Finds the first load of a per-CPU variable in `function`, if no branch comes before it.
    fn first_per_cpu_load(&self, _function: Code<'_>) -> Option<InnerSite> {
        None
    }

    /// For each conditional branch in `function` that decides on a call of one of `callees`, finds a site that is passed
    /// whichever way the branch goes. It is `None` if there is no such site.
    fn guards_of_calls(&self, _function: Code<'_>, _callees: &[u64]) -> Vec<Option<InnerSite>> {
        Vec::new()
    }

    /// Finds [`Self::site_len`] bytes of padding after the last instruction of `function`, which nothing ever runs.
    fn dead_padding(&self, _function: Code<'_>) -> Option<u64> {
        None
    }
}

/// What a calling convention needs to know about an argument.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArgumentShape {
    /// The size in bytes.
    pub size: u32,
    /// The alignment in bytes.
    pub alignment: u32,
    /// Whether it is a floating-point number, or a structure that has one.
    pub is_floating: bool,
    /// Whether it is a packed structure with a member that is not aligned.
    pub is_unaligned: bool,
}

/// Where the first word of an argument is. Its other words follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArgumentPlace {
    /// In the register with this index in [`Arch::argument_registers`].
    Register(usize),
    /// On the stack, with this many words between it and the frame's slot.
    Stack(usize),
}

/// Names an [`Arch`] in a form that can be serialised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    X86_64,
    PowerPc64Le,
    Arm64,
}

impl Architecture {
    pub fn get(self) -> &'static dyn Arch {
        match self {
            Self::X86_64 => &x86_64::X86_64,
            Self::PowerPc64Le => &powerpc::PowerPc64Le,
            Self::Arm64 => &arm64::Arm64,
        }
    }

    /// Chooses the architecture that an ELF header names.
    pub fn of_elf(file: &object::File<'_>) -> Result<Self, Error> {
        use object::{Architecture as Machine, Object};
        let unsupported = match (file.architecture(), file.is_little_endian()) {
            (Machine::X86_64, true) => return Ok(Self::X86_64),
            (Machine::PowerPc64, true) => return Ok(Self::PowerPc64Le),
            (Machine::Aarch64, true) => return Ok(Self::Arm64),
            (Machine::I386 | Machine::X86_64_X32, _) => "32-bit x86".into(),
            (Machine::Aarch64, false) => "big-endian arm64".into(),
            (Machine::PowerPc64, false) => "big-endian powerpc64".into(),
            (other, _) => format!("{other:?}").to_lowercase(),
        };
        Err(Error::Architecture(unsupported))
    }
}

/// The machine code of one function.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub bytes: &'a [u8],
    /// The address of the first byte.
    pub address: u64,
}

impl Code<'_> {
    /// The code after the first `len` bytes. Returns `None` if there are fewer.
    fn skip(self, len: u64) -> Option<Self> {
        Some(Self { bytes: self.bytes.get(len as usize..)?, address: self.address + len })
    }

    /// Splits the code of an architecture whose instructions all have 32 bits, and gives each with its address.
    fn fixed_width_instructions(self, model: DataModel) -> impl Iterator<Item = (u64, u32)> {
        let offsets = (0..self.bytes.len()).step_by(size_of::<u32>());
        offsets.filter_map(move |offset| {
            Some((self.address + offset as u64, model.byte_order.read_u32(self.bytes, offset)?))
        })
    }
}

/// Extends the sign of a number that has `bits` bits.
fn sign_extend(value: u32, bits: u32) -> i64 {
    let unused_bits = u32::BITS - bits;
    ((value << unused_bits).cast_signed() >> unused_bits).into()
}

/// A transfer of control, with its target if the instruction gives one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// A direct call that is as long as a site.
    Call(u64),
    /// An unconditional jump that is as long as a site, so that a probe can replace it.
    Jump(u64),
    /// Any other direct jump.
    Branch(u64),
    /// A jump through a register or through memory.
    Indirect,
    /// The function's last instruction runs on into whatever follows it.
    FallThrough,
}

/// What a direct call leads to. The guest rewrites calls to all but ordinary functions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callee {
    Ordinary,
    Mcount,
    Dispatcher,
}

/// The names that Linux gives to one architecture's own code.
pub struct Conventions {
    /// The stubs that an mcount site calls until the kernel makes it a NOP.
    pub mcount: &'static [&'static str],
    /// The functions that change stacks in a context switch.
    pub context_switch: &'static [&'static str],
    /// The functions that a starting CPU calls at their physical addresses, where no trampoline is in reach.
    pub cpu_start_up: &'static [&'static str],
    /// The root of the page tables that map the whole kernel.
    pub page_tables: &'static str,
    /// The variable that says where the kernel maps all of RAM, in a kernel that can move that mapping.
    pub direct_map: Option<&'static str>,
    /// The per-CPU variable that holds the CPU's own per-CPU base.
    pub per_cpu_base: Option<&'static str>,
    /// How system calls are made, if guestgraph knows that.
    pub syscalls: Option<SyscallConventions>,
    pub is_return_thunk: fn(&str) -> bool,
    /// Recognises retpolines and the trampolines of static calls.
    pub is_dispatcher: fn(&str) -> bool,
    /// Recognises the C entry points of interrupts and NMIs. They have no sites, and they call traced functions before
    /// they raise `preempt_count` and after they lower it.
    pub is_irq_entry: fn(&str) -> bool,
}

/// How one architecture's system calls reach their functions.
pub struct SyscallConventions {
    /// What the name of a system call's function starts with.
    pub prefix: &'static str,
    /// The same for the functions of the 32-bit ABI, and for those of other ABIs that pass arguments in the usual way.
    pub compat_prefixes: &'static [&'static str],
    pub other_prefixes: &'static [&'static str],
    /// The array of the functions, by number.
    pub table: &'static str,
    /// The functions that call those.
    pub dispatchers: &'static [&'static str],
    /// The symbol of the first task's `struct pt_regs`, in the releases that have one.
    pub first_saved_registers: &'static str,
    /// The member of a task, and the bit in it, that mark a system call of the 32-bit ABI.
    pub compat_flag: (&'static str, u64),
    // The rest are members of `struct pt_regs`.
    pub number: &'static str,
    pub result: &'static str,
    pub arguments: [&'static str; 6],
    pub compat_arguments: [&'static str; 6],
}

/// The tops of the stacks that a CPU switches to by itself, for NMIs and some other exceptions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExceptionStacks {
    /// An unused entry is 0. Only x86 has such stacks, and names them in its TSS.
    tops: [u64; x86_64::tasks::IST_COUNT],
}

impl ExceptionStacks {
    /// Takes the tops as the CPU holds them. A top of 0 stands for no stack.
    pub fn new(tops: impl IntoIterator<Item = u64>) -> Self {
        let mut stacks = Self::default();
        for (entry, top) in stacks.tops.iter_mut().zip(tops) {
            *entry = top;
        }
        stacks
    }

    /// If `address` is on one of the stacks, returns where that stack holds the interrupted stack pointer.
    pub(crate) fn saved_stack_pointer(&self, address: u64) -> Option<u64> {
        x86_64::tasks::ist_saved_stack_pointer(&self.tops, address)
    }
}
