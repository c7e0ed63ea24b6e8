//! Intel PT's packets, as the "Intel Processor Trace" chapter of Intel's manual defines them.

/// An address that is given as its difference from the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The packet's `IPBytes` field.
    form: u8,
    /// What the packet holds of the address.
    pub payload: u64,
}

impl Ip {
    /// The whole address; `None` if the packet leaves it out.
    pub fn after(self, last: u64) -> Option<u64> {
        let low = |bits: u32| last >> bits << bits | self.payload;
        match self.form {
            0 => None,
            1 => Some(low(16)),
            2 => Some(low(32)),
            3 => Some(((self.payload << 16).cast_signed() >> 16).cast_unsigned()),
            4 => Some(low(48)),
            _ => Some(self.payload),
        }
    }
}

/// One packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packet {
    /// Padding.
    Pad,
    /// Whether conditional branches were taken.
    Tnt {
        /// One for each, the oldest highest.
        bits: u64,
        /// How many.
        count: u8,
    },
    /// The target of an indirect branch, or of an event.
    Tip(Ip),
    /// Tracing begins here.
    Enabled(Ip),
    /// Tracing ends.
    Disabled(Ip),
    /// Where an event happened; the packets around it say which.
    Fup(Ip),
    /// The page tables have changed, or the CPU has entered or left a guest.
    Pip {
        /// The new CR3.
        cr3: u64,
        /// Whether the CPU is now in a guest.
        in_guest: bool,
    },
    /// A point to start decoding at. What follows, up to [`Self::PsbEnd`], is state and not events.
    Psb,
    /// The end of that state.
    PsbEnd,
    /// The CPU has dropped packets.
    Overflow,
    /// The low 56 bits of the time-stamp counter.
    Tsc(u64),
    /// The crystal clock at the [`Self::Tsc`] before.
    Tma {
        /// Its low 16 bits.
        crystal: u16,
        /// Ticks of the time-stamp counter since its last tick.
        fast: u16,
    },
    /// Eight bits of the crystal clock.
    Mtc(u8),
    /// The core's clock, as a multiple of the bus's.
    Cbr(u8),
    /// The width of the code: the byte that follows the header.
    Exec(u8),
    /// A transaction has begun, been committed or been aborted.
    Tsx {
        /// Whether the CPU is inside one.
        inside: bool,
        /// Whether it aborted.
        aborted: bool,
    },
    /// One that says nothing about branches.
    Other {
        /// Whether the next [`Self::Fup`] belongs to it.
        has_fup: bool,
    },
}

const PSB: [u8; 16] = 0x8202_8202_8202_8202_8202_8202_8202_8202_u128.to_le_bytes();

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The highest set bit is only a marker.
fn tnt(marked: u64) -> Option<Packet> {
    let count = marked.checked_ilog2()?;
    Some(Packet::Tnt { bits: marked ^ 1 << count, count: count as u8 })
}

impl Packet {
    /// Takes a packet from the start of `bytes`. If there is no whole one there, it takes nothing.
    pub fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (packet, len) = match **bytes {
            [] => return None,
            [0x02, second, ref rest @ ..] => Self::extended(second, rest).map(|(packet, len)| (packet, 2 + len))?,
            [first, ref rest @ ..] => Self::plain(first, rest).map(|(packet, len)| (packet, 1 + len))?,
        };
        *bytes = bytes.get(len..)?;
        Some(packet)
    }

    /// Skips to the next [`Self::Psb`], or to the end.
    pub fn skip_to_psb(bytes: &mut &[u8]) {
        *bytes = &bytes[bytes.windows(PSB.len()).position(|window| window == PSB).unwrap_or(bytes.len())..];
    }

    /// Gives the length of what follows the first byte, too.
    fn plain(first: u8, rest: &[u8]) -> Option<(Self, usize)> {
        let payload = |len: usize| rest.get(..len).map(number);
        Some(match first {
            0 => (Self::Pad, 0),
            _ if first & 1 == 0 => (tnt((first >> 1).into())?, 0),
            // A cycle count, which goes on for as long as its bytes say.
            _ if first & 7 == 3 => (Self::Other { has_fup: false }, 0),
            _ if first & 7 == 7 => (Self::Other { has_fup: false }, 1 + rest.iter().position(|byte| byte & 1 == 0)?),
            0x19 => (Self::Tsc(payload(7)?), 7),
            0x59 => (Self::Mtc(*rest.first()?), 1),
            0x99 => match *rest.first()? {
                mode @ 0x00..0x20 => (Self::Exec(mode), 1),
                mode @ 0x20..0x40 => (Self::Tsx { inside: mode & 1 != 0, aborted: mode & 2 != 0 }, 1),
                _ => return None,
            },
            _ => {
                let form = first >> 5;
                let len = [Some(0), Some(2), Some(4), Some(6), Some(6), None, Some(8), None][usize::from(form)]?;
                let ip = Ip { form, payload: payload(len)? };
                let packet = match first & 0x1f {
                    0x0d => Self::Tip(ip),
                    0x11 => Self::Enabled(ip),
                    0x01 => Self::Disabled(ip),
                    0x1d => Self::Fup(ip),
                    _ => return None,
                };
                (packet, len)
            }
        })
    }

    fn extended(second: u8, rest: &[u8]) -> Option<(Self, usize)> {
        let payload = |len: usize| rest.get(..len).map(number);
        let other = |len: usize| (Self::Other { has_fup: false }, len);
        Some(match second {
            0x82 if rest.starts_with(&PSB[2..]) => (Self::Psb, 14),
            0x23 => (Self::PsbEnd, 0),
            0xf3 => (Self::Overflow, 0),
            0xa3 => (tnt(payload(6)?)?, 6),
            0x43 => payload(6).map(|it| (Self::Pip { cr3: it >> 1 << 5, in_guest: it & 1 != 0 }, 6))?,
            0x73 => payload(5).map(|it| (Self::Tma { crystal: it as u16, fast: (it >> 24) as u16 & 0x1ff }, 5))?,
            0x03 => (Self::Cbr(*rest.first()?), 2),
            // TraceStop, VMCS, MNT, MWAIT, PWRE and PWRX.
            0x83 => other(0),
            0xc8 | 0xa2 => other(5),
            0xc3 => other(9),
            0xc2 => other(8),
            0x22 => other(2),
            // EXSTOP, and PTW with four bytes and with eight.
            0x62 | 0xe2 => (Self::Other { has_fup: second >= 0x80 }, 0),
            0x12 | 0x92 => (Self::Other { has_fup: second >= 0x80 }, 4),
            0x32 | 0xb2 => (Self::Other { has_fup: second >= 0x80 }, 8),
            _ => return None,
        })
    }
}
