//! The guest's virtual last-branch record, driven from outside through its MSRs.
//!
//! Any access to Intel's stack makes KVM claim the hardware for the calling thread. So everything but the first check
//! waits until the vCPU's own thread comes by.

use super::{Context, Feed};
use crate::decode::{LBR_DEPTH_LIMIT, LbrEntry, Stitcher};
use crate::{Branch, Cause, Error, Occasion, Record, Source, Vcpu, arch};

const PERF_CAPABILITIES: u32 = 0x345;
const FORMAT_MASK: u64 = 0x3f;
const DEBUGCTL: u32 = 0x1d9;
const DEBUGCTL_LBR: u64 = 1;
const SELECT: u32 = 0x1c8;
/// A set bit leaves branches out.
const SELECT_NOT_USER: u64 = 1 << 1;
const TOP_OF_STACK: u32 = 0x1c9;
/// The first FROM and TO registers: since Nehalem, and on Core 2 and the early Atoms.
const STACKS: [(u32, u32); 2] = [(0x680, 0x6c0), (0x40, 0x60)];
const AMD_LAST_BRANCH: (u32, u32) = (0x1db, 0x1dc);

/// Intel's formats 1 to 7 hold whole addresses. 0 means no LBR, and 63 the architectural one that KVM does not offer.
const FORMATS: std::ops::RangeInclusive<u64> = 1..=7;
/// These keep "mispredicted" in the top bit of FROM.
const FORMATS_WITH_FLAGS: [u64; 3] = [3, 4, 6];
/// This keeps a cycle count in the top 16 bits of TO.
const FORMAT_WITH_CYCLES: u64 = 6;

/// The most MSRs that one snapshot reads: DEBUGCTL, the top of the stack, and the entries.
const SNAPSHOT: usize = 2 + 2 * LBR_DEPTH_LIMIT;

pub struct Lbr {
    /// Intel's format, or `None` on AMD.
    format: Option<u64>,
    /// What a snapshot reads: DEBUGCTL, each FROM, each TO and, on Intel, the top of the stack. Empty until armed.
    msrs: Vec<u32>,
    depth: usize,
    armed: bool,
    /// Whether the next snapshot only shows where the record stands.
    stale: bool,
    gap: Option<Cause>,
    stitcher: Stitcher,
}

fn read(vcpu: &dyn Vcpu, index: u32) -> Option<u64> {
    let mut value = [0];
    (vcpu.read_msrs(&[index], &mut value) == 1).then_some(value[0])
}

/// Sets or clears the bit, and says whether that took.
fn switch(vcpu: &dyn Vcpu, on: bool) -> bool {
    let wanted = read(vcpu, DEBUGCTL).unwrap_or(0) & !DEBUGCTL_LBR | u64::from(on);
    vcpu.write_msr(DEBUGCTL, wanted) && read(vcpu, DEBUGCTL) == Some(wanted)
}

impl Lbr {
    pub fn open(Context { vcpu, .. }: Context<'_>) -> Result<Self, Error> {
        let (mut format, mut found) = (None, false);
        vcpu.while_stopped(&mut || {
            format = read(vcpu, PERF_CAPABILITIES).map(|it| it & FORMAT_MASK).filter(|it| FORMATS.contains(it));
            found = format.is_some() || (switch(vcpu, true) && switch(vcpu, false));
        });
        if !found {
            let reason = "KVM offers this guest no last-branch record, which takes Intel's legacy LBR or AMD's LBRV";
            return Err(Error::lacking(Source::Lbr, reason));
        }
        let msrs = Vec::with_capacity(SNAPSHOT);
        Ok(Self { format, msrs, depth: 0, armed: false, stale: true, gap: None, stitcher: Stitcher::default() })
    }

    fn arm(&mut self, vcpu: &dyn Vcpu) {
        self.armed = switch(vcpu, true);
        self.stale = true;
        let (mut registers, mut depth) = (AMD_LAST_BRANCH, 1);
        if self.format.is_some() {
            vcpu.write_msr(SELECT, SELECT_NOT_USER);
            // KVM has as many registers as the hardware, and no CPUID leaf says how many that is.
            let count = |first: u32| {
                let indices: [u32; LBR_DEPTH_LIMIT] = std::array::from_fn(|index| first + index as u32);
                vcpu.read_msrs(&indices, &mut [0; LBR_DEPTH_LIMIT])
            };
            let mut stacks = STACKS.into_iter().map(|stack| (stack, count(stack.0)));
            (registers, depth) = stacks.find(|&(_, depth)| depth > 0).unwrap_or_default();
        }
        self.depth = depth;
        self.msrs.clear();
        self.msrs.push(DEBUGCTL);
        self.msrs.extend([registers.0, registers.1].into_iter().flat_map(|first| (first..).take(depth)));
        self.msrs.extend(self.format.map(|_| TOP_OF_STACK));
    }

    /// `Err` says why branches are missing.
    fn snapshot(&mut self, vcpu: &dyn Vcpu) -> Result<(), Cause> {
        let mut values = [0; SNAPSHOT];
        if self.depth == 0 || vcpu.read_msrs(&self.msrs, &mut values[..self.msrs.len()]) != self.msrs.len() {
            return Err(Cause::Unavailable);
        }
        // Linux clears the bit as each CPU starts.
        if values[0] & DEBUGCTL_LBR == 0 {
            self.armed = false;
            return Err(Cause::Unavailable);
        }
        let mut entries = [LbrEntry::default(); LBR_DEPTH_LIMIT];
        for (index, entry) in entries[..self.depth].iter_mut().enumerate() {
            *entry = (values[1 + index], values[1 + self.depth + index]);
        }
        self.stitcher.load(values[1 + 2 * self.depth] as usize, &entries[..self.depth]);
        // While an event of the host's has the hardware, every register reads as 0.
        let is_blank = entries.iter().all(|&entry| entry == (0, 0));
        if std::mem::take(&mut self.stale) {
            self.stitcher.skip_snapshot();
        } else if is_blank {
            return Err(Cause::Unavailable);
        }
        Ok(())
    }

    fn branch(&self, (from, to): LbrEntry, context: Context<'_>) -> Branch {
        // Flags take the place of sign bits. Bit 56 is the top of the widest address, and bit 47 of one beside a count.
        let extend = |value: u64, spare: u32| ((value << spare).cast_signed() >> spare).cast_unsigned();
        let has_cycles = self.format == Some(FORMAT_WITH_CYCLES);
        Branch {
            mispredicted: self.format.is_some_and(|it| FORMATS_WITH_FLAGS.contains(&it)) && from >> 63 != 0,
            cycles: if has_cycles { (to >> 48) as u16 } else { 0 },
            ..Branch::new(extend(from, 7), extend(to, if has_cycles { 16 } else { 7 }), context.now())
        }
    }
}

impl Feed for Lbr {
    fn set_active(&mut self, context: Context<'_>, active: bool) {
        self.stale = true;
        if active {
            context.vcpu.wake();
        }
    }

    fn fetch(&mut self, Context { vcpu, .. }: Context<'_>, occasion: Occasion) {
        if self.armed && !self.stale && occasion == Occasion::Hit {
            self.gap = self.snapshot(vcpu).err();
        }
        if (!self.armed || self.stale) && occasion != Occasion::Poll {
            self.arm(vcpu);
            self.gap = self.gap.or(self.snapshot(vcpu).err());
        }
    }

    fn next(&mut self, context: Context<'_>) -> Option<Record> {
        if let Some(cause) = self.gap.take() {
            self.stitcher.skip_snapshot();
            return Some(cause.into());
        }
        Some(match self.stitcher.next()? {
            Ok(entry) => Record::Branch(arch::classify(context.vcpu, self.branch(entry, context))),
            Err(cause) => cause.into(),
        })
    }

    fn must_retire(&self) -> bool {
        self.armed
    }

    fn retire(&mut self, context: Context<'_>) {
        switch(context.vcpu, false);
    }
}
