//! 64-bit little-endian PowerPC, with the ELFv2 ABI.

use super::{Arch, Code, Conventions, Transfer, sign_extend};
use crate::capabilities::UNKNOWN_RELEASE;
use crate::sites::{EntrySites, SiteFinder};
use crate::tasks::{CurrentTask, TaskVariables};
use crate::{ByteOrder, DataModel, Memory, MemoryReader, Prologue, Site, Types, linux};

const DATA_MODEL: DataModel = DataModel { byte_order: ByteOrder::Little, word_size: 8 };
const INSTRUCTION_LEN: u64 = 4;
const R_PPC64_RELATIVE: u64 = 22;
/// At most the two instructions that set up `r2`, `mflr r0` and a store of `r0` come before a site that precedes the
/// prologue.
const MAX_SITE_OFFSET: u64 = 4 * INSTRUCTION_LEN;

const BLR: u32 = 0x4e80_0020;
// The primary opcodes, in an instruction's top six bits.
const OPCODE_BC: u32 = 16;
const OPCODE_B: u32 = 18;
const OPCODE_XL: u32 = 19;
// The extended opcodes of the branches to the link register and to the count register.
const EXTENDED_BCLR: u32 = 16;
const EXTENDED_BCCTR: u32 = 528;
/// A branch with this bit sets the link register.
const LINK_BIT: u32 = 1;
/// A branch with this bit has an absolute target.
const ABSOLUTE_BIT: u32 = 2;

const CONVENTIONS: Conventions = Conventions {
    mcount: &["_mcount"],
    context_switch: &["_switch"],
    cpu_start_up: &[],
    page_tables: "swapper_pg_dir",
    direct_map: None,
    per_cpu_base: None,
    syscalls: None,
    is_return_thunk: |_| false,
    is_dispatcher: |name| name.starts_with("__SCT__"),
    is_irq_entry: |_| false,
};

fn opcode(instruction: u32) -> u32 {
    instruction >> 26
}

fn extended_opcode(instruction: u32) -> Option<u32> {
    (opcode(instruction) == OPCODE_XL).then_some(instruction >> 1 & 0x3ff)
}

fn is_call(instruction: u32) -> bool {
    let is_branch = matches!(opcode(instruction), OPCODE_B | OPCODE_BC)
        || matches!(extended_opcode(instruction), Some(EXTENDED_BCLR | EXTENDED_BCCTR));
    is_branch && instruction & LINK_BIT != 0
}

fn transfer(address: u64, instruction: u32) -> Option<Transfer> {
    let origin = if instruction & ABSOLUTE_BIT == 0 { address } else { 0 };
    let target = |bits| origin.wrapping_add_signed(sign_extend(instruction & !(LINK_BIT | ABSOLUTE_BIT), bits));
    match (opcode(instruction), is_call(instruction)) {
        (OPCODE_B, true) => Some(Transfer::Call(target(26))),
        (OPCODE_B, false) => Some(Transfer::Jump(target(26))),
        (OPCODE_BC, false) => Some(Transfer::Branch(target(16))),
        (_, false) if extended_opcode(instruction) == Some(EXTENDED_BCCTR) => Some(Transfer::Indirect),
        _ => None,
    }
}

pub struct PowerPc64Le;

impl Arch for PowerPc64Le {
    fn name(&self) -> &'static str {
        "ppc64le"
    }

    fn can_record(&self) -> bool {
        false
    }

    fn data_model(&self) -> DataModel {
        DATA_MODEL
    }

    fn site_len(&self) -> u64 {
        INSTRUCTION_LEN
    }

    fn argument_registers(&self) -> &'static [&'static str] {
        &["r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10"]
    }

    fn slot_after_call(&self, stack_pointer: u64) -> u64 {
        stack_pointer
    }

    fn slot_after_return(&self, stack_pointer: u64) -> u64 {
        stack_pointer
    }

    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool {
        MemoryReader::new(memory, DATA_MODEL)
            .read_u32(return_address.wrapping_sub(INSTRUCTION_LEN))
            .is_some_and(is_call)
    }

    fn return_instruction(&self) -> &'static [u8] {
        const { &BLR.to_le_bytes() }
    }

    fn conventions(&self) -> &'static Conventions {
        &CONVENTIONS
    }

    fn relative_relocation(&self) -> Option<u64> {
        Some(R_PPC64_RELATIVE)
    }

    fn entry_sites(&self, finder: &SiteFinder<'_>) -> EntrySites {
        let mut sites = finder.sites_at(finder.mcount_table().unwrap_or_else(|| finder.calls_to_mcount()));
        let is_before_prologue =
            |site: &Site| site.address - finder.functions[site.function].extent().start <= MAX_SITE_OFFSET;
        let prologue = if 2 * sites.iter().filter(|site| is_before_prologue(site)).count() >= sites.len() {
            Prologue::Fentry
        } else {
            Prologue::Classic
        };
        // The linker keeps the code of an overridden weak function and drops its symbol, so its site seems to be a
        // later one in the function before it. It never runs, and is dropped only if the kernel's ftrace drops it too.
        if finder.symbols.address(linux::WEAK_SITE_CHECK).is_some() {
            sites.retain(is_before_prologue);
        }
        EntrySites { sites, prologue }
    }

    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
        for (address, instruction) in function.fixed_width_instructions(DATA_MODEL) {
            if let Some(transfer) = transfer(address, instruction) {
                visit(address, transfer);
            }
        }
    }

    /// The per-CPU base is `r13`, which points to the CPU's `struct paca_struct`.
    fn task_variables(&self, _: &SiteFinder<'_>, types: &dyn Types) -> TaskVariables {
        let current = types.offset("paca_struct", "__current").map_err(|error| error.into_missing(UNKNOWN_RELEASE));
        TaskVariables::only_current(current.map(CurrentTask::PerCpu))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_decoded() {
        assert_eq!(transfer(0x1000, 0x4bff_fff1), Some(Transfer::Call(0xff0)), "bl .-16");
        assert_eq!(transfer(0x1000, 0x4800_0100), Some(Transfer::Jump(0x1100)), "b .+256");
        assert_eq!(transfer(0x1000, 0x4182_fff8), Some(Transfer::Branch(0xff8)), "beq .-8");
        assert_eq!(transfer(0x1000, 0x4e80_0420), Some(Transfer::Indirect), "bctr");
        assert_eq!(transfer(0x1000, BLR), None);
        assert!(is_call(0x4e80_0421), "bctrl");
        assert!(!is_call(0x3860_0001), "li r3, 1");
    }
}
