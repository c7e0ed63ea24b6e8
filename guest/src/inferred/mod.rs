//! Stands in for the types of a kernel that has none. The few offsets that a tracer cannot do without are inferred from the
//! kernel's own code and from what its image holds.

mod events;
mod log;
mod task;

use std::collections::BTreeMap;

pub use self::log::find_pointer as find_log_pointer;
pub use self::task::{first_stack_size, holds_first_task};
use crate::sites::SiteFinder;
use crate::{Missing, TypeError, Types};

/// A function's arguments are made-up addresses this far apart, so that each access shows which one it is through.
const ARGUMENT_SPACING: u64 = 1 << 24;
/// In [`Inferred`], the member that stands for the size of its structure.
pub const SIZE: &str = "";

/// A read or a write that a function would make.
#[derive(Clone, Copy)]
pub struct Access {
    pub address: u64,
    pub is_write: bool,
    /// What a read has been taken to give, or the constant that a write stores or combines.
    pub value: Option<u64>,
}

impl Access {
    /// The offset of the access, if it is in what `base` points to.
    fn offset_from(self, base: u64) -> Option<u64> {
        Some(self.address.wrapping_sub(base)).filter(|&offset| offset < ARGUMENT_SPACING / 2)
    }
}

/// The made-up address that is passed as the argument with this index.
const fn pointer_argument(index: u64) -> u64 {
    (index + 1) * ARGUMENT_SPACING
}

impl SiteFinder<'_> {
    /// Returns what the function `name` accesses, on any path, if it is called with these arguments.
    fn accesses(&self, name: &str, arguments: &[u64]) -> Vec<Access> {
        self.functions.named(name).map(|id| self.arch.accesses(self.code(id), arguments)).unwrap_or_default()
    }
}

pub struct Inferred {
    /// By structure and member.
    pub offsets: BTreeMap<(&'static str, &'static str), u64>,
    /// Why the kernel's types are not known.
    reason: Missing,
}

impl Inferred {
    pub fn find(finder: &SiteFinder<'_>, reason: Missing) -> Self {
        let mut inferred = Self { offsets: BTreeMap::new(), reason };
        if finder.is_linux {
            task::infer(finder, &mut inferred);
            log::infer(finder, &mut inferred);
            events::infer(finder, &mut inferred);
        }
        inferred
    }

    fn add(&mut self, structure: &'static str, members: impl IntoIterator<Item = (&'static str, u64)>) {
        self.offsets.extend(members.into_iter().map(|(member, offset)| ((structure, member), offset)));
    }

    fn unknown(&self, what: String) -> TypeError {
        let Missing { reason, fix } = &self.reason;
        TypeError::NoTypes(Missing::new(format!("{reason}, and {what} cannot be inferred"), fix))
    }
}

impl Types for Inferred {
    fn offset(&self, structure: &str, path: &str) -> Result<u64, TypeError> {
        let found = self.offsets.iter().find(|(key, _)| **key == (structure, path)).map(|(_, &offset)| offset);
        found.ok_or_else(|| self.unknown(format!("the layout of its struct {structure}")))
    }

    fn size(&self, structure: &str) -> Result<u64, TypeError> {
        self.offset(structure, SIZE)
    }
}
