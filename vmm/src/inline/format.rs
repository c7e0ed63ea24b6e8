//! The format of the rings, on which the trampolines and the reader agree.
//!
//! Each vCPU has one ring: a header page, and then units of equal size. A position counts bytes since the start of
//! the run and wraps only at 32 bits. An event's unit follows the units of the words that were fetched for it.

use std::sync::atomic::AtomicU64;

/// In the header: the next position to be reserved.
pub const HEAD_OFFSET: u64 = 0;
/// In the upper half of that word: that position minus the known limit. One `xadd` moves both, and its sign says whether there is room.
pub const EXCESS_OFFSET: u64 = 4;
/// In the header: the limit as a trampoline has last seen it. Only the guest uses this and the excess.
pub const KNOWN_LIMIT_OFFSET: u64 = 16;
/// In the header: the context key at the time that the context was last recorded, or 0 if that context may be stale.
pub const LAST_KEY_OFFSET: u64 = 8;
/// This bit is set in that key until a complete context has been recorded. A key is an aligned address, and never has it.
pub const KEY_PENDING: i32 = 1;
/// In the header: the first position that may not be written. The host moves it, so it has a cache line of its own.
pub const LIMIT_OFFSET: u64 = 64;
pub const HEADER_SIZE: u64 = 4096;

pub const UNIT_SIZE: u32 = size_of::<Unit>() as u32;
/// A unit of fetched words has them in place of every field but the commit word.
pub const WORDS_PER_UNIT: usize = 3;

/// The commit word of a unit that is free or is still being written.
pub const UNCOMMITTED: u64 = 0;
/// The commit word of a unit of fetched words.
pub const COMMIT_FETCHED: u64 = 1;
/// The commit word of the last unit of a context's fetched words.
pub const COMMIT_CONTEXT: u64 = 2;
/// The last unit of the words that a recipe's programs have emitted has this plus the number of those units.
pub const COMMIT_EMITTED: u64 = 2;
/// Every greater commit word than this commits an event.
pub const MAX_COMMIT_OF_WORDS: u64 = COMMIT_EMITTED + (MAX_EMITTED_WORDS / WORDS_PER_UNIT) as u64;
/// The programs of one recipe may emit this many words together.
pub const MAX_EMITTED_WORDS: usize = 3 << 16;

/// One record in a ring. A trampoline writes only the fields that it has a value for, and the others stay 0.
#[repr(C)]
pub struct Unit {
    /// This is written last. For an event it is an address at a fixed distance from the frame's slot.
    pub commit: AtomicU64,
    /// The vCPU's counter.
    pub ticks: AtomicU64,
    /// For an entry: the per-CPU sample in the low half, and the low 32 bits of the site's end in the high half.
    pub sample_and_site: AtomicU64,
    /// The low 32 bits of an entry's return address in the low half, and the recipe's id in the high half.
    pub return_and_tag: AtomicU64,
}

impl Unit {
    /// Views `words` as units.
    #[inline(always)]
    pub fn slice(words: &[AtomicU64]) -> &[Self] {
        // SAFETY: a `Unit` is `repr(C)` and has only `AtomicU64` fields, so it has their alignment and no padding. The
        // length is rounded down, so the result lies within `words`, whose lifetime it has.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words) / size_of::<Self>()) }
    }
}

/// Where the rings are, as the guest sees them.
#[derive(Clone, Copy)]
pub struct RingLayout {
    /// The address of the first ring's header. It must fit in a sign-extended 32-bit displacement.
    pub start: u64,
    /// The number of rings.
    pub count: u16,
    /// The distance from one vCPU's ring to the next.
    pub stride: u32,
    /// The bytes of units in one ring, which is a power of two.
    pub size: u32,
}

/// Whether position `a` comes before position `b`.
#[inline(always)]
pub fn precedes(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() < 0
}
