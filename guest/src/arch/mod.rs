//! Everything that differs by CPU. No code outside this folder names a register or decodes an instruction.

pub(crate) mod arm64;
mod powerpc;
mod tracking;
pub(crate) mod x86_64;

use serde::{Deserialize, Serialize};

use crate::events::{InnerSite, Probes, Targets, TracepointBranch};
use crate::image::Vmlinux;
use crate::inferred::Access;
use crate::sites::{EntrySites, SiteFinder};
use crate::symbols::{Symbol, SymbolTable};
use crate::tasks::TaskVariables;
use crate::{DataModel, Error, Functions, HookSite, Memory, Probing, Types};

/// One CPU architecture, with the ABI that Linux uses on it. [`crate::Image::arch`] chooses it from the image.
///
/// Calls through this trait are not inlined, so what a tracer needs for every hit is copied into plain values, such as
/// [`crate::tasks::Layout`].
///
/// The default methods suit a CPU that has a link register, and whose probes are never in its text.
pub trait Arch: Sync {
    /// The architecture's usual name: `x86_64`, `ppc64le`, `ppc64`, `ppc` or `arm64`.
    fn name(&self) -> &'static str;

    /// How such a kernel is probed, unless the user chooses an emulator.
    fn usual_probing(&self) -> Probing {
        Probing::Emulated
    }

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
    /// place that a probe reads.
    fn locate_arguments(&self, arguments: &[ArgumentShape], result: ArgumentShape) -> Vec<Option<ArgumentPlace>>;

    /// Whether the result register holds such a result, or its first word.
    fn has_result_in_register(&self, result: ArgumentShape) -> bool {
        result.size as usize <= 2 * self.data_model().word_size && !result.is_floating && !result.is_unaligned
    }

    /// The distance from a frame's slot to an argument that is passed on the stack, in the word with this `index`.
    fn stack_argument_offset(&self, index: usize) -> i32 {
        (((1 + index) * self.data_model().word_size) as u32).cast_signed()
    }

    /// Whether a pointer to a function leads to a descriptor, whose first word is the address of the code.
    fn has_function_descriptors(&self) -> bool {
        false
    }

    /// The offsets in a function at which a call can enter it.
    fn entry_offsets(&self) -> &'static [u64] {
        &[0]
    }

    /// The first instruction of `function` that every call runs.
    fn entry_point(&self, function: Code<'_>) -> u64;

    /// Whether a call leaves its return address in a register. A function can then share its caller's slot, and only the slot
    /// and the return address together identify a frame.
    fn has_link_register(&self) -> bool {
        true
    }

    /// The slot that identifies a frame, given the stack pointer just after the call that opened it. With a link register, that
    /// is where the call would have pushed its return address.
    fn slot_after_call(&self, stack_pointer: u64) -> u64 {
        self.slot_after_return(stack_pointer)
    }

    /// The slot of the frame that has just closed, given the stack pointer just after its return.
    fn slot_after_return(&self, stack_pointer: u64) -> u64 {
        stack_pointer.wrapping_sub(self.data_model().word_size as u64)
    }

    /// Whether a call instruction ends at `return_address`. Memory that cannot be read holds none.
    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool;

    /// The bytes that the stub for swapped return addresses is to read as.
    fn return_instruction(&self) -> &'static [u8] {
        &[]
    }

    /// The offset of `addr` in `struct kprobe`. Two list nodes of two words each and a counter come before it.
    fn kprobe_address_offset(&self) -> u64 {
        5 * self.data_model().word_size as u64
    }

    /// What Linux does in its own way on this architecture.
    fn conventions(&self) -> &'static Conventions;

    /// The type of the ELF relocation that only adds the load address, if the linker leaves such words for the kernel
    /// to fill in as it boots.
    fn relative_relocation(&self) -> Option<u64>;

    /// Finds every mcount site, those in init text included, in address order.
    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites;

    /// Turns an entry of a module's table of mcount sites into an address in the function that it stands for.
    fn listed_site(&self, _functions: &Functions, entry: u64) -> u64 {
        entry
    }

    /// Calls `visit` with the address and the kind of each transfer of control in `function`, returns aside.
    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer));

    /// Lists the instructions of `function`, on an architecture whose instructions can be moved out of line.
    fn instructions(&self, _function: Code<'_>) -> Vec<Instruction> {
        Vec::new()
    }

    /// Returns what `function` reads and writes, on any of its paths, if it is called with these arguments.
    fn accesses(&self, _function: Code<'_>, _arguments: &[u64]) -> Vec<Access> {
        Vec::new()
    }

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

    /// Adds to `probes` the places in `function` that test the callbacks of one of `targets`, or that read its key.
    fn find_tracepoints(&self, _memory: &dyn Memory, _function: Code<'_>, _targets: &Targets, _probes: &mut Probes) {}

    /// Adds to `probes` the sites behind a static branch in `function`, if the tracepoint's iterator has been inlined there.
    fn find_inlined_iterator(&self, _function: Code<'_>, _branch: TracepointBranch, _probes: &mut Probes) {}

    /// Returns symbols for data that `symbols` lacks, and that the kernel's code leads to.
    fn recover_symbols(&self, _vmlinux: &Vmlinux<'_>, _symbols: &SymbolTable) -> Vec<Symbol> {
        Vec::new()
    }

    /// Returns the instruction that can take the place of the static branch at `address`, and that jumps to `target` or
    /// else does nothing.
    fn static_branch(&self, memory: &dyn Memory, address: u64, target: Option<u64>) -> Option<Vec<u8>>;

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

    /// Does the same for each branch that tests a mask which `is_wanted`, if `function` calls one of `callees` at all.
    fn guards_by_mask(
        &self,
        _function: Code<'_>,
        _callees: &[u64],
        _is_wanted: fn(u64) -> bool,
    ) -> Vec<Option<InnerSite>> {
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
    /// Whether it is a structure or a union.
    pub is_aggregate: bool,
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
    /// On the stack, after this many words of other arguments.
    Stack(usize),
}

impl ArgumentPlace {
    /// The place of the word with this index, in a convention where the stack simply goes on from the registers.
    fn of_word(index: usize, register_count: usize) -> Self {
        index.checked_sub(register_count).map_or(Self::Register(index), Self::Stack)
    }
}

/// Names an [`Arch`] in a form that can be serialised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Architecture {
    #[default]
    X86_64,
    PowerPc64Le,
    PowerPc64ElfV1,
    PowerPc64ElfV2,
    PowerPc32,
    Arm64,
}

impl Architecture {
    /// Returns the architecture itself.
    pub fn get(self) -> &'static dyn Arch {
        match self {
            Self::X86_64 => &x86_64::X86_64,
            Self::PowerPc64Le => &powerpc::LITTLE_ENDIAN,
            Self::PowerPc64ElfV1 => &powerpc::ELF_V1,
            Self::PowerPc64ElfV2 => &powerpc::ELF_V2,
            Self::PowerPc32 => &powerpc::NARROW,
            Self::Arm64 => &arm64::Arm64,
        }
    }

    /// Chooses the architecture that an ELF header names.
    pub fn of_elf(file: &object::File<'_>) -> Result<Self, Error> {
        use object::{Architecture as Machine, FileFlags, Object};
        let is_elf_v2 = matches!(file.flags(), FileFlags::Elf { e_flags, .. } if e_flags.0 & 3 == 2);
        let unsupported = match (file.architecture(), file.is_little_endian()) {
            (Machine::X86_64, true) => return Ok(Self::X86_64),
            (Machine::PowerPc64, true) => return Ok(Self::PowerPc64Le),
            (Machine::PowerPc64, false) => {
                return Ok(if is_elf_v2 { Self::PowerPc64ElfV2 } else { Self::PowerPc64ElfV1 });
            }
            (Machine::PowerPc, false) => return Ok(Self::PowerPc32),
            (Machine::Aarch64, true) => return Ok(Self::Arm64),
            (Machine::I386 | Machine::X86_64_X32, _) => "32-bit x86".into(),
            (Machine::Aarch64, false) => "big-endian arm64".into(),
            (Machine::PowerPc, true) => "little-endian 32-bit PowerPC".into(),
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
    /// An unconditional jump that is at least as long as a site, so that a probe can replace it.
    Jump(u64),
    /// Any other direct jump.
    Branch(u64),
    /// A jump through a register or through memory.
    Indirect,
    /// The function's last instruction runs on into whatever follows it.
    FallThrough,
}

/// One instruction, as far as it matters for moving it out of line.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    /// The disassembler's number for its form.
    pub opcode: u16,
    pub flow: Flow,
    /// A constant that it loads, which may be an address.
    pub constant: Option<u64>,
    /// Whether it would do the same elsewhere, unless a table of the kernel's lists it.
    pub can_move: bool,
    /// Whether it is one of those that fill the gaps between functions.
    pub is_padding: bool,
}

impl Instruction {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.len)
    }
}

/// Where an [`Instruction`] leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction, perhaps by way of an indirect call or of a trap.
    Next,
    Call(u64),
    Jump(u64),
    /// To this address or else to the next instruction.
    Branch(u64),
    Return,
    /// To an address that is known only as it runs.
    Elsewhere,
    /// The bytes are no instruction.
    Invalid,
}

impl Flow {
    pub fn target(self) -> Option<u64> {
        match self {
            Self::Call(target) | Self::Jump(target) | Self::Branch(target) => Some(target),
            _ => None,
        }
    }

    pub fn falls_through(self) -> bool {
        !matches!(self, Self::Jump(_) | Self::Return | Self::Elsewhere)
    }
}

/// What a direct call leads to. The guest rewrites calls to all but ordinary functions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callee {
    Ordinary,
    Mcount,
    Dispatcher,
}

/// Something without which a kernel cannot run on the machine that guestgraph gives it.
pub struct Requirement {
    /// A function that the kernel has if it meets the requirement.
    pub symbol: &'static str,
    /// What that is support for.
    pub purpose: &'static str,
    pub config: &'static str,
}

/// What Linux does in its own way on one architecture, and the names that it gives to that architecture's own code.
pub struct Conventions {
    /// The parameters that guestgraph boots Linux with, ahead of the user's.
    pub boot_parameters: &'static str,
    /// The major and the minor number of the console that those name.
    pub console: (u32, u32),
    pub requirements: &'static [Requirement],
    /// The stubs that an mcount site calls until the kernel makes it a NOP.
    pub mcount: &'static [&'static str],
    /// The functions that change stacks in a context switch.
    pub context_switch: &'static [&'static str],
    /// The functions that a starting CPU calls at their physical addresses, where no trampoline is in reach.
    pub cpu_start_up: &'static [&'static str],
    /// The root of the page tables that map the whole kernel. With PowerPC's radix MMU it is the pointer to the process table.
    pub page_tables: &'static str,
    /// The variable that says where the kernel maps all of RAM, in a kernel that can move that mapping.
    pub direct_map: Option<&'static str>,
    /// The per-CPU variable that holds the CPU's own per-CPU base.
    pub per_cpu_base: Option<&'static str>,
    pub syscalls: SyscallConventions,
    pub is_return_thunk: fn(&str) -> bool,
    /// Recognises retpolines and the trampolines of static calls.
    pub is_dispatcher: fn(&str) -> bool,
    /// Recognises other code that is no function: entry code that has no section of its own, and the linker's veneers.
    pub is_stub: fn(&str) -> bool,
    /// Recognises the assembly that is copied, or that runs at another address or on other page tables.
    pub must_stay_whole: fn(&str) -> bool,
    /// Recognises the C entry points of interrupts and NMIs. They have no sites, and they call traced functions before
    /// they raise `preempt_count` and after they lower it.
    pub is_irq_entry: fn(&str) -> bool,
}

/// How one architecture's system calls reach their functions.
pub struct SyscallConventions {
    /// What the name of a system call's function starts with.
    pub prefix: &'static str,
    /// Whether the names of other functions start with that too, so that only the tables can tell.
    pub is_prefix_shared: bool,
    /// The same for the functions of the 32-bit ABI, and for those of other ABIs that pass arguments in the usual way.
    pub compat_prefixes: &'static [&'static str],
    pub other_prefixes: &'static [&'static str],
    /// The arrays of the functions, by number. That of the kernel's own ABI comes first.
    pub tables: &'static [&'static str],
    /// The functions that call those.
    pub dispatchers: &'static [&'static str],
    /// The same for the 32-bit ABI, if each of them sets [`Self::compat_flag`].
    pub compat_dispatchers: &'static [&'static str],
    /// The members of `struct pt_regs` in order, if they are all words and have never changed.
    pub register_names: &'static [&'static str],
    pub saved_registers: SavedRegisters,
    /// The member of a task, and the bit in it, that mark a system call of the 32-bit ABI.
    pub compat_flag: Option<(&'static str, u64)>,
    pub exit: SyscallExit,
    pub number: SavedRegister,
    /// This is `None` if the result is not saved yet at the exit, but is the first argument there.
    pub result: Option<SavedRegister>,
    pub arguments: [SavedRegister; 6],
    /// This is `None` if the 32-bit ABI has the same registers, and so calls the same functions.
    pub compat_arguments: Option<[SavedRegister; 6]>,
}

/// A member of `struct pt_regs`, and the index of a word in it.
pub type SavedRegister = (&'static str, u64);

/// Where a task's `struct pt_regs` is.
pub enum SavedRegisters {
    /// At the top of its stack, and each system call's function gets a pointer to it. In the releases that leave room above it,
    /// the first task's has this symbol.
    OnStack(&'static str),
    /// Where this member of the task points.
    PointedToBy(&'static str),
}

/// The places that every system call passes once it has its result.
pub enum SyscallExit {
    /// Those where the generic entry code decides whether there is more work to do.
    BeforeWork,
    /// The entry of this function.
    EntryOf(&'static str),
    /// The instruction after each call of these functions.
    AfterCallsOf(&'static [&'static str]),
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
    pub(crate) fn saved_stack_pointer(&self, address: u64, task_stack_size: u64) -> Option<u64> {
        x86_64::tasks::ist_saved_stack_pointer(&self.tops, address, task_stack_size)
    }
}
