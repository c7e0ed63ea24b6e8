//! Little-endian arm64.

pub(crate) mod image;
mod sites;

use super::{Arch, Code, Conventions, Transfer, sign_extend};
use crate::sites::{EntrySites, SiteFinder};
use crate::tasks::{CurrentTask, TaskVariables};
use crate::{ByteOrder, DataModel, Memory, MemoryReader, Types};

const DATA_MODEL: DataModel = DataModel { byte_order: ByteOrder::Little, word_size: 8 };
const INSTRUCTION_LEN: u64 = 4;
const R_AARCH64_RELATIVE: u64 = 1027;
const RET: u32 = 0xd65f_03c0;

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
// These two include the forms that authenticate their target.
const BR: Encoding = Encoding { mask: 0xfeff_f000, bits: 0xd61f_0000 };
const BLR: Encoding = Encoding { mask: 0xfeff_f000, bits: 0xd63f_0000 };

const CONVENTIONS: Conventions = Conventions {
    mcount: &["_mcount"],
    context_switch: &["cpu_switch_to"],
    cpu_start_up: &[],
    page_tables: "swapper_pg_dir",
    direct_map: None,
    per_cpu_base: None,
    syscalls: None,
    is_return_thunk: |_| false,
    is_dispatcher: |name| name.starts_with("__SCT__"),
    is_irq_entry: |_| false,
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

pub struct Arm64;

impl Arch for Arm64 {
    fn name(&self) -> &'static str {
        "arm64"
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
        &["x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7"]
    }

    fn slot_after_call(&self, stack_pointer: u64) -> u64 {
        stack_pointer
    }

    fn slot_after_return(&self, stack_pointer: u64) -> u64 {
        stack_pointer
    }

    fn follows_call(&self, memory: &dyn Memory, return_address: u64) -> bool {
        let before = MemoryReader::new(memory, DATA_MODEL).read_u32(return_address.wrapping_sub(INSTRUCTION_LEN));
        before.is_some_and(|instruction| BL.matches(instruction) || BLR.matches(instruction))
    }

    fn return_instruction(&self) -> &'static [u8] {
        const { &RET.to_le_bytes() }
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

    fn for_each_transfer(&self, function: Code<'_>, visit: &mut dyn FnMut(u64, Transfer)) {
        for (address, instruction) in function.fixed_width_instructions(DATA_MODEL) {
            if let Some(transfer) = transfer(address, instruction) {
                visit(address, transfer);
            }
        }
    }

    /// The kernel keeps the current task in `sp_el0`.
    fn task_variables(&self, _: &SiteFinder<'_>, _: &dyn Types) -> TaskVariables {
        TaskVariables::only_current(Ok(CurrentTask::Register))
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
        assert_eq!(transfer(0x1000, RET), None);
        assert!(BLR.matches(0xd63f_0020), "blr x1");
    }
}
