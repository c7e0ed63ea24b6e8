//! From PT packets to a guest's branches.
//!
//! The packets say only what the code cannot: whether a conditional branch was taken, and where an indirect one or an
//! event went. So the decoder walks the guest's code, and never further than the packets in hand vouch for. What the
//! host did between a VM exit and the next entry is passed over.

use guestgraph_graph::Nanos;

use super::timing::{PtClock, Timing};
use super::{Ip, Packet};
use crate::{Branch, Cause, Code, Record, Transfer, arch};

/// Code that runs this long with no packet is a loop of direct jumps, or not what ran.
const LONGEST_WALK: u32 = 1 << 16;

/// What the walk is heading for, once the conditional branches are used up.
#[derive(Clone, Copy)]
enum Goal {
    /// An indirect branch, which went here, or out of what is traced.
    Indirect(Option<u64>),
    /// An event before the instruction at `at`: an interrupt that went `to` its handler, or else a VM exit.
    Event { at: u64, to: Option<u64> },
}

/// Decodes one thread's stream, piece by piece. The stream must have been made with return compression off.
#[derive(Default)]
pub struct Flow {
    timing: Timing,
    last_ip: u64,
    in_psb: bool,
    /// `None` after a loss, until a packet says.
    in_guest: Option<bool>,
    /// Where the guest is, if it is running and that is known.
    ip: Option<u64>,
    /// Where it should go on after the latest VM exit.
    left_at: Option<u64>,
    taken: u128,
    taken_count: u8,
    goal: Option<Goal>,
    /// The address of an event whose target is still to come.
    event_at: Option<u64>,
    /// Whether the next FUP only says where the CPU is.
    fup_is_status: bool,
    walked: u32,
}

/// Whether the CPU is in a guest at the start of `bytes`, as far as the next PIP shows.
fn is_in_guest(mut bytes: &[u8]) -> Option<bool> {
    let (mut in_psb, mut after_fup) = (false, false);
    loop {
        match Packet::take(&mut bytes)? {
            Packet::Overflow => return None,
            Packet::Psb => in_psb = true,
            Packet::PsbEnd => in_psb = false,
            Packet::Pip { in_guest, .. } if in_psb => return Some(in_guest),
            // A VM entry looks like a guest that changes its page tables.
            Packet::Pip { in_guest: true, .. } => return None,
            Packet::Pip { in_guest: false, .. } => return Some(after_fup),
            Packet::Fup(_) => after_fup = true,
            Packet::Tnt { .. } | Packet::Tip(_) | Packet::Enabled(_) | Packet::Disabled(_) => after_fup = false,
            _ => {}
        }
    }
}

impl Flow {
    /// Without a `clock`, only TSC packets tell the time.
    pub fn new(clock: Option<PtClock>) -> Self {
        Self { timing: Timing::new(clock), ..Self::default() }
    }

    /// The host's time-stamp counter at about the latest branch.
    pub fn tsc(&self) -> Option<u64> {
        self.timing.tsc
    }

    /// The stream is broken here.
    pub fn forget_place(&mut self) {
        *self = Self { timing: std::mem::take(&mut self.timing), ..Self::default() };
    }

    /// The VMM has sent the guest to `address`, so that it is no interrupt if the next VM entry is there.
    pub fn expect_at(&mut self, address: u64) {
        self.left_at = Some(address);
    }

    /// Takes packets from `bytes` up to the next record, which has no time; `None` once they are used up.
    pub fn next(&mut self, bytes: &mut &[u8], code: &(impl Code + ?Sized)) -> Option<Record> {
        loop {
            if let Some(record) = self.walk(code) {
                return Some(record);
            }
            if bytes.is_empty() {
                return None;
            }
            let Some(packet) = Packet::take(bytes) else {
                *bytes = &bytes[1..];
                Packet::skip_to_psb(bytes);
                self.forget_place();
                return Some(Cause::Resync.into());
            };
            if let Some(record) = self.take(packet, bytes, code) {
                return Some(record);
            }
        }
    }

    fn address(&mut self, ip: Ip) -> Option<u64> {
        ip.after(self.last_ip).inspect(|&address| self.last_ip = address)
    }

    /// The code does not fit the packets. The next one with an address in it gives a place to go on from.
    fn stray(&mut self) -> Record {
        let (ip, left_at) = match self.goal.take() {
            Some(Goal::Indirect(to) | Goal::Event { to: to @ Some(_), .. }) => (to, None),
            Some(Goal::Event { at, to: None }) => (None, Some(at)),
            None => (None, None),
        };
        (self.ip, self.left_at, self.taken_count) = (ip, left_at, 0);
        Cause::Resync.into()
    }

    fn take(&mut self, packet: Packet, rest: &[u8], code: &(impl Code + ?Sized)) -> Option<Record> {
        self.walked = 0;
        match packet {
            Packet::Psb => (self.in_psb, self.last_ip) = (true, 0),
            Packet::PsbEnd => self.in_psb = false,
            Packet::Pip { in_guest, .. } => {
                if !self.in_psb {
                    self.timing.settle(self.in_guest == Some(false));
                }
                self.in_guest = Some(in_guest);
            }
            Packet::Overflow => {
                self.forget_place();
                (self.in_guest, self.fup_is_status) = (is_in_guest(rest), true);
                return Some(Cause::Overflow.into());
            }
            Packet::Tnt { bits, count } if self.ip.is_some() => {
                if u32::from(self.taken_count + count) > u128::BITS {
                    return Some(self.stray());
                }
                (self.taken, self.taken_count) = (self.taken << count | u128::from(bits), self.taken_count + count);
            }
            Packet::Tsx { aborted: false, .. } | Packet::Other { has_fup: true } => self.fup_is_status = !self.in_psb,
            Packet::Fup(ip) => {
                let address = self.address(ip);
                if !(std::mem::take(&mut self.fup_is_status) || self.in_psb) {
                    self.event_at = address;
                } else if self.ip.is_none() && self.in_guest == Some(true) {
                    self.ip = address;
                }
            }
            Packet::Tip(ip) | Packet::Enabled(ip) | Packet::Disabled(ip) => {
                let is_traced = self.in_guest == Some(true) && !matches!(packet, Packet::Disabled(_));
                let to = self.address(ip).filter(|_| is_traced);
                self.fup_is_status = false;
                match (self.ip, self.event_at.take()) {
                    (Some(_), Some(at)) => self.goal = Some(Goal::Event { at, to }),
                    (Some(_), None) => self.goal = Some(Goal::Indirect(to)),
                    (None, _) => return self.enter_guest(to?, code),
                }
            }
            _ => self.timing.take(packet),
        }
        // Within a PSB, the packet that says whose time it is may come after the time.
        if !self.in_psb && !matches!(packet, Packet::Tsc(_) | Packet::Pad | Packet::Cbr(_)) {
            self.timing.settle(self.in_guest == Some(false));
        }
        None
    }

    fn enter_guest(&mut self, to: u64, code: &(impl Code + ?Sized)) -> Option<Record> {
        self.ip = Some(to);
        // The host may have carried out the instruction. If the guest goes on anywhere else, an event was injected.
        let from = self.left_at.take().filter(|&from| from != to)?;
        let skipped = arch::decode(code, from).is_some_and(|it| from.wrapping_add(it.length.into()) == to);
        (!skipped).then(|| branch(from, to, Transfer::Interrupt, 0))
    }

    /// Goes on to the next taken branch, if the packets in hand reach that far.
    fn walk(&mut self, code: &(impl Code + ?Sized)) -> Option<Record> {
        while let Some(ip) = self.ip.filter(|_| self.taken_count > 0 || self.goal.is_some()) {
            if let Some(Goal::Event { at, to }) = self.goal
                && (at, self.taken_count) == (ip, 0)
            {
                (self.goal, self.ip, self.left_at) = (None, to, to.is_none().then_some(at));
                return to.map(|to| branch(at, to, Transfer::Interrupt, 0));
            }
            self.walked += 1;
            let Some(instruction) = arch::decode(code, ip).filter(|_| self.walked < LONGEST_WALK) else {
                return Some(self.stray());
            };
            self.ip = Some(ip.wrapping_add(instruction.length.into()));
            let Some(transfer) = instruction.transfer else { continue };
            let to = match (instruction.target, self.goal) {
                (Some(_), _) if transfer == Transfer::Conditional && self.taken_count == 0 => {
                    return Some(self.stray());
                }
                (Some(target), _) if transfer == Transfer::Conditional => {
                    self.taken_count -= 1;
                    if self.taken >> self.taken_count & 1 == 0 {
                        continue;
                    }
                    Some(target)
                }
                (Some(target), _) => Some(target),
                (None, Some(Goal::Indirect(to))) => {
                    self.goal = None;
                    to
                }
                (None, Some(Goal::Event { .. })) => return Some(self.stray()),
                // The CPU may put off the target until it has filled a TNT packet.
                (None, None) => {
                    self.ip = Some(ip);
                    return None;
                }
            };
            self.ip = to;
            self.taken_count *= u8::from(to.is_some());
            return to.map(|to| branch(ip, to, transfer, instruction.length));
        }
        None
    }
}

fn branch(from: u64, to: u64, transfer: Transfer, length: u8) -> Record {
    Record::Branch(Branch { transfer, length, ..Branch::new(from, to, Nanos(0)) })
}
