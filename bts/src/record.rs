//! The one record type of every source.

use guestgraph_graph::Nanos;

use crate::{Cause, Gap, Transfer};

/// A taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// The branch instruction, or the one that was interrupted.
    pub from: u64,
    /// Its target.
    pub to: u64,
    /// When it was taken. A source with no clock gives the time at which it was read.
    pub time: Nanos,
    /// What kind it is.
    pub transfer: Transfer,
    /// The length of the instruction at `from`; 0 where that is not known.
    pub length: u8,
    /// Whether the hardware says that it was mispredicted.
    pub mispredicted: bool,
    /// Core cycles since the branch before; 0 where the hardware does not say.
    pub cycles: u16,
}

impl Branch {
    pub(crate) fn new(from: u64, to: u64, time: Nanos) -> Self {
        Self { from, to, time, transfer: Transfer::Unknown, length: 0, mispredicted: false, cycles: 0 }
    }
}

/// What a tracer records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// A branch was taken.
    Branch(Branch),
    /// Branches are missing between the record before and the record after.
    Gap(Gap),
}

impl From<Cause> for Record {
    fn from(cause: Cause) -> Self {
        Self::Gap(cause.into())
    }
}
