//! The instructions that probes put in the guest's text, and those that they stand in for.
//!
//! A trap is a port write, because that exits on every host: `int3` and debug registers do not.

use super::layout::{PROBE_PORT, TRIPWIRE_PORT};
use crate::VirtAddr;

/// The size of a site.
pub const LEN: u64 = 5;
pub type Bytes = [u8; LEN as usize];

const OUT: u8 = 0xe6;
const CS_PREFIX: u8 = 0x2e;

pub const TRIPWIRE: [u8; 2] = [OUT, TRIPWIRE_PORT];

/// The trap for the site at `address`.
///
/// Prefixes make it one instruction as long as the site. With a trap and a NOP, a task could be preempted between the
/// two, and resume in the middle of the restored instruction.
pub fn probe(address: VirtAddr) -> Bytes {
    [CS_PREFIX, CS_PREFIX, CS_PREFIX, OUT, PROBE_PORT + (address.0 & 1) as u8]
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
}

impl Displaced {
    pub fn decode(bytes: Bytes) -> Option<Self> {
        match bytes {
            [0x0f, 0x1f, 0x44, 0, 0] | [0x66, 0x66, 0x66, 0x66, 0x90] => Some(Self::Nop),
            [0xc3, 0xcc, 0xcc, 0xcc, 0xcc] => Some(Self::Return),
            [0xe8, distance @ ..] => Some(Self::Call(i32::from_le_bytes(distance))),
            [0xe9, distance @ ..] => Some(Self::Jump(i32::from_le_bytes(distance))),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_sites_are_told_apart_wherever_the_host_leaves_rip() {
        for site in [0x1000, 0x1005].map(VirtAddr) {
            let port = probe(site)[4].into();
            assert_eq!(probe_address(port, site), Some(site));
            assert_eq!(probe_address(port, site + LEN), Some(site));
        }
        assert_eq!(probe_address(TRIPWIRE_PORT.into(), VirtAddr(0x1000)), None);
    }
}
