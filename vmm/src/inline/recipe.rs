//! What trampolines are asked to record.

use std::sync::Arc;

use guestgraph_fetch::Program;

use crate::VirtAddr;
use crate::arch::trap::Displaced;
use crate::fetch::{Base, Fetch};

/// The index of a [`Recipe`] among [`super::Setup::recipes`] and those that are added later. Recipe 0 must be the default one.
pub type RecipeId = u16;

/// The per-CPU variables that trampolines read, as offsets from the CPU's per-CPU base.
#[derive(Clone, Debug)]
pub struct PerCpu {
    /// The 32-bit number of the CPU, which selects its ring. A kernel for one CPU has none, and then the offsets are addresses.
    pub cpu_number: Option<i32>,
    /// A 32-bit variable that every entry records.
    pub sample: i32,
    /// A word that identifies what is running. An entry that finds it changed records the context first.
    pub context_key: i32,
    /// The words that make up the context. The first is the key.
    pub context: Vec<Fetch>,
    /// A word of the context that is 0 until the CPU has been set up. Until then, every entry records the context.
    pub set_up_late: Option<i32>,
}

/// What a probe records besides its event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// The words to fetch.
    pub fetches: Vec<Fetch>,
    /// The programs to run after that, in order. A program that several recipes share is compiled only once.
    pub programs: Vec<Arc<Program>>,
    /// Whether the context is recorded even if its key is unchanged, here and at the next entry on every other vCPU.
    pub renews_context: bool,
}

impl Recipe {
    /// Whether the trampoline has to know which site it has come from.
    pub(crate) fn fetches_site(&self) -> bool {
        self.fetches.iter().any(|fetch| fetch.base == Base::Site)
    }
}

/// The place in a function that a trampoline is made for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Point {
    Entry,
    /// An entry at which the compiler has put a call of `__fentry__`, and so keeps nothing in the scratch registers.
    Fentry,
    EntryAfterPrologue,
    Exit,
    /// Any other instruction. The trampoline serves only this site, and carries out the instruction itself.
    Inside {
        site: VirtAddr,
        len: u8,
        displaced: Displaced,
    },
}
