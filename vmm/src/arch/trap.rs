//! The instructions that probes put in the guest's text, and those that they stand in for.
//!
//! A trap is a port write, because that exits on every host: `int3` and debug registers do not.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};

use super::layout::{HOOK_PORT, PROBE_PORT, TRIPWIRE_PORT};
use crate::{Vcpu, VirtAddr};

/// The size of a site.
pub const LEN: u64 = 5;
/// The size of the longest instruction that a hook stands in for.
pub const LONGEST: usize = 7;
pub type Bytes = [u8; LEN as usize];

const OUT: u8 = 0xe6;
const CS_PREFIX: u8 = 0x2e;

pub const TRIPWIRE: [u8; 2] = [OUT, TRIPWIRE_PORT];

/// Makes `bytes` the trap for the site at `address`.
///
/// Prefixes make it one instruction as long as the site. With a trap and a NOP, a task could be preempted between the
/// two, and resume in the middle of the restored instruction.
pub fn fill(bytes: &mut [u8], address: VirtAddr, is_hook: bool) {
    let (prefixes, write) = bytes.split_at_mut(bytes.len() - 2);
    prefixes.fill(CS_PREFIX);
    write.copy_from_slice(&[OUT, if is_hook { HOOK_PORT } else { PROBE_PORT + (address.0 & 1) as u8 }]);
}

pub fn is_hook_port(port: u16) -> bool {
    port == u16::from(HOOK_PORT)
}

/// A call or a jump from `site` to `target`, if that is within reach.
pub fn branch(site: VirtAddr, target: VirtAddr, is_call: bool) -> Option<Bytes> {
    let [a, b, c, d] = i32::try_from(target.0.wrapping_sub((site + LEN).0).cast_signed()).ok()?.to_le_bytes();
    Some([if is_call { 0xe8 } else { 0xe9 }, a, b, c, d])
}

/// Where a branch that ends at `next` goes.
pub fn beyond(next: VirtAddr, distance: i32) -> VirtAddr {
    VirtAddr(next.0.wrapping_add_signed(distance.into()))
}

/// Where the trap is that wrote to `port`, if that is a probe's port.
///
/// Some hosts report `rip` on the trap, and some after it, where another site may begin. A site's length is odd, so
/// the two differ in parity, and the port says which is meant.
pub fn probe_address(port: u16, rip: VirtAddr) -> Option<VirtAddr> {
    let parity = port.checked_sub(PROBE_PORT.into()).filter(|&parity| parity < 2)?;
    Some(if rip.0 & 1 == u64::from(parity) { rip } else { rip + LEN.wrapping_neg() })
}

/// What a site held before its trap. Distances count from the end of the site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Displaced {
    Nop,
    Call(i32),
    /// A `ret`, padded with `int3`.
    Return,
    Jump(i32),
    // Registers go by their numbers.
    Push(u8),
    Copy {
        to: u8,
        from: u8,
        is_wide: bool,
    },
    Load {
        to: u8,
        value: i32,
        is_wide: bool,
    },
}

impl Displaced {
    /// What a five-byte site may hold.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [0x0f, 0x1f, 0x44, 0, 0] | [0x66, 0x66, 0x66, 0x66, 0x90] => Some(Self::Nop),
            [0xc3, 0xcc, 0xcc, 0xcc, 0xcc] => Some(Self::Return),
            [0xe8, a, b, c, d] => Some(Self::Call(i32::from_le_bytes([a, b, c, d]))),
            [0xe9, a, b, c, d] => Some(Self::Jump(i32::from_le_bytes([a, b, c, d]))),
            _ => None,
        }
    }

    /// What a hook may stand in for.
    pub fn decode_any(bytes: &[u8]) -> Option<Self> {
        let found = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
        let register = |operand| Some(found.op_register(operand)).filter(|it| it.is_gpr32() || it.is_gpr64());
        let number = |operand| register(operand).map(|it| it.number() as u8);
        let is_wide = found.op0_register().is_gpr64();
        match (found.mnemonic(), found.op1_kind()) {
            _ if found.len() != bytes.len() => None,
            (Mnemonic::Push, _) => number(0).map(Self::Push),
            (Mnemonic::Mov, OpKind::Register) => Some(Self::Copy { to: number(0)?, from: number(1)?, is_wide }),
            (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                Some(Self::Load { to: number(0)?, value: found.immediate(1) as i32, is_wide })
            }
            _ => Self::decode(bytes),
        }
    }

    /// Does what the instruction that ends at `next` would have; `None`, with nothing done, if the stack is not mapped.
    pub fn carry_out(self, vcpu: &mut Vcpu<'_>, next: VirtAddr) -> Option<()> {
        const RSP: u8 = 4;
        let rsp = vcpu.stack_pointer();
        let push = |vcpu: &mut Vcpu<'_>, value: u64| {
            let top = rsp + 8u64.wrapping_neg();
            vcpu.write(top, &value.to_le_bytes()).map(|()| vcpu.set_register(RSP, top.0))
        };
        let narrowed = |value: u64, is_wide| if is_wide { value } else { (value as u32).into() };
        match self {
            Self::Nop => {}
            Self::Jump(distance) => vcpu.jump(beyond(next, distance)),
            Self::Return => {
                vcpu.jump(VirtAddr(vcpu.read_word(rsp)?));
                vcpu.set_register(RSP, (rsp + 8).0);
            }
            Self::Call(distance) => push(vcpu, next.0).map(|()| vcpu.jump(beyond(next, distance)))?,
            Self::Push(from) => push(vcpu, vcpu.register(from))?,
            Self::Copy { to, from, is_wide } => vcpu.set_register(to, narrowed(vcpu.register(from), is_wide)),
            Self::Load { to, value, is_wide } => {
                vcpu.set_register(to, narrowed(i64::from(value).cast_unsigned(), is_wide));
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_sites_are_told_apart_wherever_the_host_leaves_rip() {
        for site in [0x1000, 0x1005].map(VirtAddr) {
            let mut bytes = Bytes::default();
            fill(&mut bytes, site, false);
            let port = bytes[4].into();
            assert_eq!(probe_address(port, site), Some(site));
            assert_eq!(probe_address(port, site + LEN), Some(site));
        }
        assert_eq!(probe_address(TRIPWIRE_PORT.into(), VirtAddr(0x1000)), None);
    }
}
