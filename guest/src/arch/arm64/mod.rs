//! Little-endian arm64.

pub(crate) mod image;
mod sites;
mod tracking;
mod variables;

use super::tracking::Tracker;
use super::{
    Arch, ArgumentPlace, ArgumentShape, Code, Conventions, SavedRegisters, SyscallConventions, SyscallExit, Transfer,
    sign_extend,
};
use crate::events::{Probes, TracepointBranch};
use crate::image::Vmlinux;
use crate::sites::{EntrySites, SiteFinder};
use crate::symbols::{Symbol, SymbolTable};
use crate::tasks::{CurrentTask, TaskVariables};
use crate::{ByteOrder, DataModel, Functions, Memory, MemoryReader, Types};

const DATA_MODEL: DataModel = DataModel { byte_order: ByteOrder::Little, word_size: 8 };
const INSTRUCTION_LEN: u64 = 4;
const R_AARCH64_RELATIVE: u64 = 1027;
const NOP: u32 = 0xd503_201f;
const BTI_C: u32 = 0xd503_245f;
/// The number that probes know `SP_EL0` by.
const SP_EL0: u8 = 32;

/// A class of instructions: those whose bits under `mask` equal `bits`.
struct Encoding {
    mask: u32,
    bits: u32,
}

impl Encoding {
    fn matches(&self, instruction: u32) -> bool {
        instruction & self.mask == self.bits
    }
}

const B: Encoding = Encoding { mask: 0xfc00_0000, bits: 0x1400_0000 };
const BL: Encoding = Encoding { mask: 0xfc00_0000, bits: 0x9400_0000 };
const B_COND: Encoding = Encoding { mask: 0xff00_0000, bits: 0x5400_0000 };
const CBZ_OR_CBNZ: Encoding = Encoding { mask: 0x7e00_0000, bits: 0x3400_0000 };
const TBZ_OR_TBNZ: Encoding = Encoding { mask: 0x7e00_0000, bits: 0x3600_0000 };
const ADRP: Encoding = Encoding { mask: 0x9f00_0000, bits: 0x9000_0000 };
// These two include the forms that authenticate their target.
const BR: Encoding = Encoding { mask: 0xfeff_f000, bits: 0xd61f_0000 };
const BLR: Encoding = Encoding { mask: 0xfeff_f000, bits: 0xd63f_0000 };

const CONVENTIONS: Conventions = Conventions {
    boot_parameters: "console=ttyAMA0 panic=-1",
    console: (204, 64),
    requirements: &[],
    mcount: &["_mcount"],
    context_switch: &["cpu_switch_to"],
    cpu_start_up: &[],
    page_tables: "swapper_pg_dir",
    direct_map: None,
    per_cpu_base: None,
    syscalls: SyscallConventions {
        prefix: "__arm64_sys_",
        is_prefix_shared: false,
        compat_prefixes: &["__arm64_compat_sys_"],
        other_prefixes: &[],
        tables: &["sys_call_table"],
        dispatchers: &["invoke_syscall", "el0_svc_common", "do_el0_svc"],
        saved_registers: SavedRegisters::OnStack(""),
        // This is `TIF_32BIT`.
        compat_dispatchers: &[],
        register_names: &[],
        compat_flag: Some(("thread_info.flags", 1 << 22)),
        exit: SyscallExit::AfterCallsOf(&["do_el0_svc", "do_el0_svc_compat"]),
        number: ("syscallno", 0),
        result: Some(("regs", 0)),
        arguments: [("orig_x0", 0), ("regs", 1), ("regs", 2), ("regs", 3), ("regs", 4), ("regs", 5)],
        compat_arguments: None,
    },
    is_return_thunk: |_| false,
    is_dispatcher: |name| name.starts_with("__SCT__"),
    // These work around erratum 843419 of the Cortex-A53.
    is_stub: |name| name.starts_with("e843419@"),
    must_stay_whole: |_| false,
    is_irq_entry: |name| {
        matches!(name, "el0_interrupt" | "el1_interrupt" | "do_interrupt_handler" | "call_on_irq_stack")
    },
};

fn transfer(address: u64, instruction: u32) -> Option<Transfer> {
    // A branch holds its distance as a signed number of instructions.
    let target = |field, bits| address.wrapping_add_signed(sign_extend(field, bits) * INSTRUCTION_LEN.cast_signed());
    if BL.matches(instruction) {
        Some(Transfer::Call(target(instruction, 26)))
    } else if B.matches(instruction) {
        Some(Transfer::Jump(target(instruction, 26)))
    } else if B_COND.matches(instruction) || CBZ_OR_CBNZ.matches(instruction) {
        Some(Transfer::Branch(target(instruction >> 5, 19)))
    } else if TBZ_OR_TBNZ.matches(instruction) {
        Some(Transfer::Branch(target(instruction >> 5, 14)))
    } else if BR.matches(instruction) {
        Some(Transfer::Indirect)
    } else {
        None
    }
}

/// Returns the address that the instruction at `address` makes, if it is an `adrp`.
fn page_address(address: u64, instruction: u32) -> Option<u64> {
    let pages = sign_extend(instruction >> 3 & !3 | instruction >> 29 & 3, 21);
    ADRP.matches(instruction).then(|| (address & !0xfff).wrapping_add_signed(pages << 12))
}

pub struct Arm64;

impl Arch for Arm64 {
    fn name(&self) -> &'static str {
        "arm64"
    }

    fn data_model(&self) -> DataModel {
        DATA_MODEL
    }

    fn site_len(&self) -> u64 {
        INSTRUCTION_LEN
    }

    fn argument_registers(&self) -> &'static [&'static str] {
        &["x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7"]
    }

    /// The address for a large result has a register of its own, so the result moves no argument.
    fn locate_arguments(&self, arguments: &[ArgumentShape], _: ArgumentShape) -> Vec<Option<ArgumentPlace>> {
        let (mut next, mut places) = (0_usize, Vec::new());
        for shape in arguments.iter().take_while(|shape| !shape.is_floating) {
            // The caller passes the address of a copy of anything larger than two words.
            let is_copied = shape.size > 16;
            let words = if is_copied { 1 } else { shape.size.div_ceil(8) as usize };
            // An argument is never split between the last register and the stack.
            if words == 2 && (shape.alignment > 8 || next + 1 == self.argument_count()) {
                next = next.next_multiple_of(2);
            }
            places.push((!is_copied).then_some(ArgumentPlace::of_word(next, self.argument_count())));
            next += words;
        }
        places.resize(arguments.len(), None);
        places
    }

    fn entry_point(&self, function: Code<'_>) -> u64 {
        let has_landing_pad = DATA_MODEL.byte_order.read_u32(function.bytes, 0) == Some(BTI_C);
        function.address + if has_landing_pad { INSTRUCTION_LEN } else { 0 }
    }

    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool {
        let before = MemoryReader::new(memory, DATA_MODEL).read_u32(return_address.wrapping_sub(INSTRUCTION_LEN));
        before.is_some_and(|instruction| BL.matches(instruction) || BLR.matches(instruction))
    }

    fn conventions(&self) -> &'static Conventions {
        &CONVENTIONS
    }

    fn relative_relocation(&self) -> Option<u64> {
        Some(R_AARCH64_RELATIVE)
    }

    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites {
        sites::find(finder)
    }

    fn listed_site(&self, functions: &Functions, entry: u64) -> u64 {
        Some(entry.wrapping_add(sites::NOP_PAIR_LEN)).filter(|&start| functions.starts_at(start)).unwrap_or(entry)
    }

    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
        for (address, instruction) in function.fixed_width_instructions(DATA_MODEL) {
            if let Some(transfer) = transfer(address, instruction) {
                visit(address, transfer);
            }
        }
    }

    /// The kernel keeps the current task in `sp_el0`.
    fn task_variables(&self, _: &SiteFinder<'_>, _: &dyn Types) -> TaskVariables {
        TaskVariables::only_current(Ok(CurrentTask::Register(SP_EL0)))
    }

    fn find_inlined_iterator(&self, function: Code<'_>, branch: TracepointBranch, probes: &mut Probes) {
        Tracker { instructions: &tracking::INSTRUCTIONS, model: DATA_MODEL, function, is_running: branch.is_running }
            .find_inlined_iterator(branch, probes);
    }

    fn recover_symbols(&self, vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Vec<Symbol> {
        variables::recover(vmlinux, symbols)
    }

    fn static_branch(&self, _: &dyn Memory, address: u64, target: Option<u64>) -> Option<Vec<u8>> {
        let Some(target) = target else { return Some(NOP.to_le_bytes().into()) };
        let jump = B.bits | (target.wrapping_sub(address) / INSTRUCTION_LEN) as u32 & !B.mask;
        (transfer(address, jump) == Some(Transfer::Jump(target))).then(|| jump.to_le_bytes().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_decoded() {
        assert_eq!(transfer(0x1000, 0x97ff_fffc), Some(Transfer::Call(0xff0)), "bl .-16");
        assert_eq!(transfer(0x1000, 0x1400_0040), Some(Transfer::Jump(0x1100)), "b .+256");
        assert_eq!(transfer(0x1000, 0x54ff_ffc0), Some(Transfer::Branch(0xff8)), "b.eq .-8");
        assert_eq!(transfer(0x1000, 0xb400_0040), Some(Transfer::Branch(0x1008)), "cbz x0, .+8");
        assert_eq!(transfer(0x1000, 0x3707_ffc0), Some(Transfer::Branch(0xff8)), "tbnz w0, #0, .-8");
        assert_eq!(transfer(0x1000, 0xd61f_0200), Some(Transfer::Indirect), "br x16");
        assert_eq!(transfer(0x1000, 0xd65f_03c0), None);
        assert!(BLR.matches(0xd63f_0020), "blr x1");
    }
}
