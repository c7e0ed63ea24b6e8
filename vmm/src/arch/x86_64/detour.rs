//! Assembles a detour: the copy of a few of a function's instructions, with sites among them, and the jumps that lead to it.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Register};

use super::trap::{self, INT3, NOP, RET, SHORT_JMP, SITE_LEN, SiteBytes};
use crate::VirtAddr;
use crate::probe::{Detour, MovedInstruction};

const PUSH_IMMEDIATE: u8 = 0x68;
/// A near conditional jump has these two bytes, with its condition in the low bits of the second.
const NEAR_JCC: [u8; 2] = [0x0f, 0x80];
const DISTANCE_LEN: usize = size_of::<i32>();
const SHORT_JUMP_LEN: u64 = 2;
const RETURN_SITE: SiteBytes = [RET, INT3, INT3, INT3, INT3];
pub const MAX_INSTRUCTION_LEN: usize = 15;

/// What a moved instruction becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum Copied {
    /// It stays the same, but for the distance to a variable.
    AsItIs,
    /// It becomes a near jump.
    Jump,
    /// It becomes a near conditional jump.
    Branch,
    /// It becomes a push of the return address that it would have had in its own place, and a jump.
    Call,
    /// It becomes an exit site.
    Exit,
}

impl Copied {
    pub fn of(instruction: MovedInstruction) -> Self {
        match Code::try_from(usize::from(instruction.opcode)).unwrap_or(Code::INVALID) {
            _ if instruction.is_exit => Self::Exit,
            Code::Call_rel32_64 => Self::Call,
            code if code.is_jmp_short_or_near() => Self::Jump,
            code if code.is_jcc_short_or_near() => Self::Branch,
            _ => Self::AsItIs,
        }
    }
}

/// Where the copy of one instruction is.
#[derive(Clone, Copy)]
pub struct Placed {
    pub original: MovedInstruction,
    pub address: VirtAddr,
    /// Where the jump back to the function is, if the next instruction has not been moved.
    pub jump_back: Option<VirtAddr>,
}

/// How many bytes of sites a call passes before it reaches the first instruction.
fn prefix_len(detour: &Detour) -> u64 {
    SITE_LEN * (u64::from(detour.has_entry) + u64::from(detour.has_hook))
}

/// Places each instruction of a copy that begins at `start`. The length of each follows from the plan alone.
pub fn place(detour: &Detour, start: VirtAddr) -> impl Iterator<Item = Placed> {
    let mut next = start + prefix_len(detour);
    detour.moved.iter().enumerate().map(move |(index, &original)| {
        let (address, copied) = (next, Copied::of(original));
        next = next
            + match copied {
                Copied::AsItIs => original.len.into(),
                Copied::Jump | Copied::Exit => SITE_LEN,
                Copied::Branch => (NEAR_JCC.len() + DISTANCE_LEN) as u64,
                Copied::Call => 2 * SITE_LEN,
            };
        let is_last_of_run = detour.moved.get(index + 1).is_none_or(|following| following.address != original.end());
        let jump_back = (is_last_of_run && matches!(copied, Copied::AsItIs | Copied::Branch)).then_some(next);
        next = next + jump_back.map_or(0, |_| SITE_LEN);
        Placed { original, address, jump_back }
    })
}

/// No copy of `detour` is longer than this.
pub fn max_len(detour: &Detour) -> u64 {
    place(detour, VirtAddr(0)).last().map_or(0, |last| last.jump_back.unwrap_or(last.address).0 + 2 * SITE_LEN)
}

/// Assembles the copy for `start` from the guest's own bytes, which `read` gives. Returns `None` if they are not the instructions
/// that were planned for, or if a distance does not fit.
pub fn assemble(
    detour: &Detour,
    start: VirtAddr,
    cpus: u16,
    read: impl Fn(VirtAddr, &mut [u8]) -> Option<()>,
) -> Option<Vec<u8>> {
    let placed = Vec::from_iter(place(detour, start));
    let destination = |instruction: &Instruction| {
        let target = VirtAddr(instruction.near_branch_target());
        placed
            .binary_search_by_key(&target, |moved| moved.original.address)
            .map_or(target, |index| placed[index].address)
    };
    let mut code = NOP.repeat((prefix_len(detour) / SITE_LEN) as usize);
    for &Placed { original, address, jump_back } in &placed {
        let mut buffer = [0; MAX_INSTRUCTION_LEN];
        let bytes = buffer.get_mut(..original.len.into())?;
        read(original.address, bytes)?;
        let mut decoder = Decoder::with_ip(64, bytes, original.address.0, DecoderOptions::NONE);
        let instruction = decoder.decode();
        let fields = decoder.get_constant_offsets(&instruction);
        let is_as_planned = instruction.len() == bytes.len() && instruction.code() as u16 == original.opcode;
        // While only one CPU is up, Linux has `ds` in place of `lock`. It changes that back only where it still finds it.
        let may_become_locked = instruction.segment_prefix() == Register::DS && cpus > 1;
        if !(is_as_planned || original.is_exit) || may_become_locked {
            return None;
        }
        match Copied::of(original) {
            Copied::AsItIs => {
                if instruction.is_ip_rel_memory_operand() {
                    let variable = VirtAddr(instruction.memory_displacement64());
                    let distance = trap::distance(address + u64::from(original.len), variable)?;
                    bytes[fields.displacement_offset()..][..DISTANCE_LEN].copy_from_slice(&distance);
                }
                code.extend_from_slice(bytes);
            }
            Copied::Jump => code.extend(trap::encode_branch(address, destination(&instruction), false)?),
            Copied::Branch => {
                let condition = instruction.condition_code() as u8 - iced_x86::ConditionCode::o as u8;
                code.extend([NEAR_JCC[0], NEAR_JCC[1] | condition]);
                code.extend(trap::distance(
                    address + (NEAR_JCC.len() + DISTANCE_LEN) as u64,
                    destination(&instruction),
                )?);
            }
            Copied::Call => {
                code.push(PUSH_IMMEDIATE);
                code.extend(trap::distance(VirtAddr(0), original.end())?);
                code.extend(trap::encode_branch(
                    address + SITE_LEN,
                    VirtAddr(instruction.near_branch_target()),
                    false,
                )?);
            }
            Copied::Exit => code.extend(match instruction.code() {
                Code::Retnq => RETURN_SITE,
                Code::Jmp_rel32_64 => trap::encode_branch(address, VirtAddr(instruction.near_branch_target()), false)?,
                _ => return None,
            }),
        }
        if let Some(from) = jump_back {
            code.extend(trap::encode_branch(from, original.end(), false)?);
        }
    }
    Some(code)
}

/// Where a vCPU goes from the springboard at `address`.
pub fn landing(detour: &Detour, start: VirtAddr, address: VirtAddr) -> Option<VirtAddr> {
    let (index, placed) = place(detour, start).enumerate().find(|(_, placed)| placed.original.address == address)?;
    Some(if index == 0 { start } else { placed.address })
}

/// The jumps that go into the function, each with its address. Returns `None` if one does not reach.
pub fn springboards(detour: &Detour, start: VirtAddr) -> Option<Vec<(VirtAddr, Vec<u8>)>> {
    let mut jumps = Vec::new();
    for springboard in &detour.springboards {
        if let Some(island) = springboard.island {
            let distance =
                i8::try_from(island.0.wrapping_sub(springboard.address.0 + SHORT_JUMP_LEN).cast_signed()).ok()?;
            jumps.push((springboard.address, vec![SHORT_JMP, distance.cast_unsigned()]));
        }
        let from = springboard.island.unwrap_or(springboard.address);
        jumps.push((from, trap::encode_branch(from, landing(detour, start, springboard.address)?, false)?.into()));
    }
    Some(jumps)
}
