//! The instructions that probes put in the guest's text, and the instructions that they displace.
//!
//! A trap is a port write, because that exits on every host, while `int3` and debug registers do not.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::Trap;
use super::layout::{HOOK_PORT, PROBE_PORT, TRIPWIRE_PORT};
use super::registers::STACK_WORD;
use crate::{Vcpu, VirtAddr};

/// The size of an entry or exit site.
pub const SITE_LEN: u64 = 5;
/// The size of the shortest trap, and so of the shortest instruction that a hook can displace.
pub const MIN_TRAP_LEN: usize = 2;
/// The size of the longest instruction that any probe can displace.
pub const MAX_TRAP_LEN: usize = 9;
pub type SiteBytes = [u8; SITE_LEN as usize];

const OUT: u8 = 0xe6;
const CALL: u8 = 0xe8;
const JMP: u8 = 0xe9;
pub(super) const RET: u8 = 0xc3;
pub(super) const SHORT_JMP: u8 = 0xeb;
pub(super) const NOP: SiteBytes = [0x0f, 0x1f, 0x44, 0, 0];
pub const INT3: u8 = 0xcc;
const ZERO_FLAG: u64 = 1 << 6;
const CS_PREFIX: u8 = 0x2e;

pub const TRIPWIRE: [u8; MIN_TRAP_LEN] = [OUT, TRIPWIRE_PORT];

/// Fills `bytes` with the trap for the site at `address`.
///
/// Prefixes make it one instruction that is as long as the site. With a trap and a NOP, a task could be preempted
/// between the two, and resume in the middle of the restored instruction.
pub fn encode_trap(bytes: &mut [u8], address: VirtAddr, is_hook: bool) {
    let port = if is_hook { HOOK_PORT } else { PROBE_PORT + (address.0 & 1) as u8 };
    let (prefixes, instruction) = bytes.split_at_mut(bytes.len() - MIN_TRAP_LEN);
    prefixes.fill(CS_PREFIX);
    instruction.copy_from_slice(&[OUT, port]);
}

/// Encodes a call or a jump from `site` to `target`. Returns `None` if the target is out of reach.
pub fn encode_branch(site: VirtAddr, target: VirtAddr, is_call: bool) -> Option<SiteBytes> {
    let [a, b, c, d] = distance(site + SITE_LEN, target)?;
    Some([if is_call { CALL } else { JMP }, a, b, c, d])
}

/// Encodes the distance to `target` for an instruction that ends at `next`. Returns `None` if it is out of reach.
pub(super) fn distance(next: VirtAddr, target: VirtAddr) -> Option<[u8; 4]> {
    Some(i32::try_from(target.0.wrapping_sub(next.0).cast_signed()).ok()?.to_le_bytes())
}

/// The target of a relative branch that ends at `next`.
pub(super) fn relative_target(next: VirtAddr, distance: i32) -> VirtAddr {
    VirtAddr(next.0.wrapping_add_signed(distance.into()))
}

/// Finds the site whose trap this is. `hook_len` gives the length of the hook at an address, if there is one.
///
/// Some hosts report `%rip` on the trap, and some after it, where another site may begin. The length of an entry or
/// exit site is odd, so the two addresses differ in parity, and the port says which is meant. No hook begins where
/// another ends.
#[inline]
pub fn find_site(trap: Trap, rip: VirtAddr, hook_len: impl Fn(VirtAddr) -> Option<usize>) -> Option<VirtAddr> {
    if trap.is_hook() {
        let is_hook_at = |back: usize| hook_len(rip - back as u64).is_some_and(|len| back == 0 || back == len);
        let back = (0..=MAX_TRAP_LEN).find(|&back| is_hook_at(back))?;
        return Some(rip - back as u64);
    }
    let parity = trap.port.checked_sub(PROBE_PORT.into()).filter(|&parity| parity < 2)?;
    Some(if rip.0 & 1 == u64::from(parity) { rip } else { rip - SITE_LEN })
}

/// Whether the tripwire at `address` made this trap.
pub fn is_from_tripwire(trap: Trap, rip: VirtAddr, address: VirtAddr) -> bool {
    trap.port == u16::from(TRIPWIRE_PORT) && (rip == address || rip == address + TRIPWIRE.len() as u64)
}

/// The instruction that a site held before its probe. Distances count from the end of the site, and registers go by
/// the numbers that instructions encode them with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Displaced {
    Nop,
    Call(i32),
    /// A `ret` that is padded with `int3`.
    Return,
    Jump(i32),
    Push(u8),
    MoveRegister {
        to: u8,
        from: u8,
        is_64_bit: bool,
    },
    MoveImmediate {
        to: u8,
        value: i32,
        is_64_bit: bool,
    },
    /// A load of 64 bits from a variable, whose address counts from the per-CPU base if it is a per-CPU one.
    Load {
        to: u8,
        address: i32,
        is_per_cpu: bool,
    },
    /// A jump that is taken only if the zero flag has this value.
    JumpIf {
        zero: bool,
        distance: i32,
    },
}

impl Displaced {
    /// Decodes the instructions that an entry or exit site may hold.
    pub fn decode_site(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [0x0f, 0x1f, 0x44, 0, 0] | [0x66, 0x66, 0x66, 0x66, 0x90] => Some(Self::Nop),
            [RET, INT3, INT3, INT3, INT3] => Some(Self::Return),
            [CALL, a, b, c, d] => Some(Self::Call(i32::from_le_bytes([a, b, c, d]))),
            [JMP, a, b, c, d] => Some(Self::Jump(i32::from_le_bytes([a, b, c, d]))),
            _ => None,
        }
    }

    /// Decodes the instructions that an exit site may hold, given its bytes and the one after them. Until the kernel has
    /// patched it, clang's jump to a return thunk has a prefix.
    pub fn decode_exit(bytes: [u8; SITE_LEN as usize + 1]) -> Option<Self> {
        match bytes {
            [CS_PREFIX, JMP, distance @ ..] => Some(Self::Jump(i32::from_le_bytes(distance).checked_add(1)?)),
            [site @ .., _] => Self::decode_site(&site).filter(|found| matches!(found, Self::Return | Self::Jump(_))),
        }
    }

    /// Decodes the instructions that a hook may displace.
    pub fn decode_hook(bytes: &[u8]) -> Option<Self> {
        let instruction = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
        if instruction.len() != bytes.len() {
            return None;
        }
        let register = |operand| {
            let register = instruction.op_register(operand);
            (register.is_gpr32() || register.is_gpr64()).then(|| register.number() as u8)
        };
        let is_64_bit = instruction.op0_register().is_gpr64();
        match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Push, _) => register(0).map(Self::Push),
            (Mnemonic::Mov, OpKind::Register) => {
                Some(Self::MoveRegister { to: register(0)?, from: register(1)?, is_64_bit })
            }
            (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                Some(Self::MoveImmediate { to: register(0)?, value: instruction.immediate(1) as i32, is_64_bit })
            }
            _ => Self::decode_site(bytes),
        }
    }

    /// Decodes the instructions that a probe inside a function may displace, at the address `site`.
    pub fn decode_inside(bytes: &[u8], site: VirtAddr) -> Option<Self> {
        let instruction = Decoder::with_ip(64, bytes, site.0, DecoderOptions::NONE).decode();
        if instruction.len() != bytes.len() {
            return None;
        }
        let names_variable = instruction.op1_kind() == OpKind::Memory
            && matches!(instruction.memory_base(), Register::RIP | Register::None)
            && instruction.memory_index() == Register::None;
        match instruction.code() {
            Code::Mov_r64_rm64 if names_variable => Some(Self::Load {
                to: instruction.op0_register().number() as u8,
                address: instruction.memory_displacement64().cast_signed().try_into().ok()?,
                is_per_cpu: instruction.segment_prefix() == Register::GS,
            }),
            code @ (Code::Je_rel32_64 | Code::Jne_rel32_64) => Some(Self::JumpIf {
                zero: code == Code::Je_rel32_64,
                distance: instruction.near_branch_target().wrapping_sub(instruction.next_ip()) as i32,
            }),
            _ => None,
        }
    }

    /// Decodes the jump in `bytes`, if they are one.
    pub fn decode_jump(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [SHORT_JMP, distance] => Some(Self::Jump(distance.cast_signed().into())),
            [JMP, ..] => Self::decode_site(bytes),
            _ => None,
        }
    }

    /// The target of a call or a jump at the entry or exit site `site`.
    pub fn branch_target(self, site: VirtAddr) -> Option<VirtAddr> {
        match self {
            Self::Call(distance) | Self::Jump(distance) => Some(relative_target(site + SITE_LEN, distance)),
            _ => None,
        }
    }

    /// Does what the instruction that ends at `next` would have done. If the stack is not mapped, it does nothing and
    /// returns `None`.
    pub fn emulate(self, vcpu: &mut Vcpu<'_>, next: VirtAddr) -> Option<()> {
        let truncate = |value: u64, is_64_bit| if is_64_bit { value } else { u64::from(value as u32) };
        match self {
            Self::Nop => {}
            Self::Jump(distance) => vcpu.jump(relative_target(next, distance)),
            Self::Return => {
                let rsp = vcpu.stack_pointer();
                vcpu.jump(VirtAddr(vcpu.read_word(rsp)?));
                vcpu.registers.set_stack_pointer(rsp + STACK_WORD);
            }
            Self::Call(distance) => {
                push(vcpu, next.0)?;
                vcpu.jump(relative_target(next, distance));
            }
            Self::Push(from) => push(vcpu, vcpu.registers.get(from))?,
            Self::MoveRegister { to, from, is_64_bit } => {
                vcpu.registers.set(to, truncate(vcpu.registers.get(from), is_64_bit));
            }
            Self::MoveImmediate { to, value, is_64_bit } => {
                vcpu.registers.set(to, truncate(i64::from(value).cast_unsigned(), is_64_bit));
            }
            Self::Load { to, address, is_per_cpu } => {
                let base = if is_per_cpu { vcpu.per_cpu_base() } else { 0 };
                vcpu.registers.set(to, vcpu.read_word(VirtAddr(base.wrapping_add_signed(address.into())))?);
            }
            Self::JumpIf { zero, distance } => {
                if (vcpu.registers.general.rflags & ZERO_FLAG != 0) == zero {
                    vcpu.jump(relative_target(next, distance));
                }
            }
        }
        Some(())
    }
}

fn push(vcpu: &mut Vcpu<'_>, value: u64) -> Option<()> {
    let top = vcpu.stack_pointer() - STACK_WORD;
    vcpu.write(top, &value.to_le_bytes())?;
    vcpu.registers.set_stack_pointer(top);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_sites_are_told_apart_wherever_the_host_leaves_rip() {
        let no_hooks = |_| None;
        for site in [0x1000, 0x1005].map(VirtAddr) {
            let mut bytes = SiteBytes::default();
            encode_trap(&mut bytes, site, false);
            let [.., port] = bytes;
            let trap = Trap { port: port.into() };
            assert_eq!(find_site(trap, site, no_hooks), Some(site));
            assert_eq!(find_site(trap, site + SITE_LEN, no_hooks), Some(site));
        }
        assert_eq!(find_site(Trap { port: TRIPWIRE_PORT.into() }, VirtAddr(0x1000), no_hooks), None);
    }

    #[test]
    fn hook_is_found_from_its_start_or_its_end_only() {
        let hook = VirtAddr(0x1000);
        let find = |rip| find_site(Trap { port: HOOK_PORT.into() }, rip, |address| (address == hook).then_some(3));
        assert_eq!(find(hook), Some(hook));
        assert_eq!(find(hook + 3), Some(hook));
        assert_eq!(find(hook + 2), None);
    }
}
