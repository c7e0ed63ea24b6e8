//! The time within a PT stream.

use super::Packet;

/// How to read timing packets.
#[derive(Clone, Copy, Debug)]
pub struct PtClock {
    /// There is an MTC packet every 2 to this power of the crystal's ticks.
    pub period: u8,
    /// The time-stamp counter ticks this many times...
    pub tsc_ticks: u32,
    /// ... while the crystal ticks this many, which is not zero.
    pub crystal_ticks: u32,
}

#[derive(Clone, Copy)]
struct Anchor {
    /// The time-stamp counter at a tick of the crystal.
    tsc: u64,
    /// The crystal's ticks since then.
    ticks: u64,
    /// The crystal's low bits now, and which of them are known.
    crystal: u64,
    known: u64,
}

#[derive(Default)]
pub struct Timing {
    clock: Option<PtClock>,
    pub tsc: Option<u64>,
    /// The latest TSC packet, until it is known whose counter that is.
    candidate: Option<(u64, Option<Anchor>)>,
    anchor: Option<Anchor>,
}

impl Timing {
    pub fn new(clock: Option<PtClock>) -> Self {
        Self { clock, ..Self::default() }
    }

    pub fn take(&mut self, packet: Packet) {
        match (packet, &mut self.candidate, &mut self.anchor, self.clock) {
            (Packet::Tsc(tsc), ..) => self.candidate = Some((tsc, None)),
            (Packet::Tma { crystal, fast }, Some((tsc, anchor)), ..) => {
                *anchor = Some(Anchor {
                    tsc: tsc.wrapping_sub(fast.into()),
                    ticks: 0,
                    crystal: crystal.into(),
                    known: 0xffff,
                });
            }
            (Packet::Mtc(bits), _, Some(anchor), Some(clock)) => {
                let (crystal, known) = (u64::from(bits) << clock.period, (0x100 << clock.period) - 1);
                anchor.ticks += crystal.wrapping_sub(anchor.crystal) & known & anchor.known;
                (anchor.crystal, anchor.known) = (crystal, known);
                let since = u128::from(anchor.ticks) * u128::from(clock.tsc_ticks) / u128::from(clock.crystal_ticks);
                self.tsc = self.tsc.max(Some(anchor.tsc.wrapping_add(since as u64)));
            }
            _ => {}
        }
    }

    /// The timing packets so far were made on the host, or else in a guest, whose counter has an offset.
    pub fn settle(&mut self, on_host: bool) {
        if let Some((tsc, anchor)) = self.candidate.take().filter(|_| on_host) {
            (self.tsc, self.anchor) = (self.tsc.max(Some(tsc)), anchor);
        }
    }
}
