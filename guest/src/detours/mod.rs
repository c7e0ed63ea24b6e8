//! Makes room for probes where the compiler has left none: at the entry of a function with no mcount site, and at a
//! one-byte return.
//!
//! A function's *detour* is a copy of a few of its instructions, which runs out of line and has ordinary sites in it. Each
//! place where the function reaches one of those instructions gets a *springboard*, which is a jump to the copy.

mod landmarks;
mod layout;
mod set;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use self::landmarks::{Landmarks, Table};
use self::layout::{Body, Probe};
pub(crate) use self::set::{DetourSet, Text};
use crate::arch::{Code, Flow, Instruction};
use crate::{Arch, reword};

/// The instructions that one function runs out of line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detour {
    /// The instructions, in address order.
    pub moved: Vec<MovedInstruction>,
    /// The jumps that lead to them.
    pub springboards: Vec<Springboard>,
    /// Whether a call of the function comes to the first instruction, and passes an entry site on its way there.
    pub has_entry: bool,
    /// Whether such a call passes the site of a hook too.
    pub has_hook: bool,
}

/// An instruction of a [`Detour`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MovedInstruction {
    /// Its address in the function.
    pub address: u64,
    /// Its length in bytes.
    pub len: u8,
    /// The number that the disassembler gives its form. KASLR changes an instruction's bytes, but not this.
    pub opcode: u16,
    /// Whether its copy is an exit site. It is then a return, or an exit site already, which the kernel may have patched.
    pub is_exit: bool,
}

/// A jump that takes the place of the moved instruction at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Springboard {
    /// The instruction's address.
    pub address: u64,
    /// If there is room only for a short jump, the unused bytes nearby from which a long one goes on.
    pub island: Option<u64>,
}

/// Why a function has no probe at its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Unprobeable {
    NoSite,
    NotAFunction,
    Instrumentation,
    Unsafe,
    Undecodable,
    FixedEntry,
    NoRoomAtEntry,
    NoRoomAtReturn,
    NoPageTables,
}

impl fmt::Display for Unprobeable {
    /// Writes the rest of a sentence that starts with the function's name.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::NoSite => reword(
                "has no mcount site (it is notrace, assembly or built without -pg), and so needs `Options::all_functions`",
            ),
            Self::NotAFunction => "is a thunk, entry code or part of another function, which no graph shows",
            Self::Instrumentation => "is called by the compiler's instrumentation, which no graph shows",
            Self::Unsafe => "is noinstr, or code that runs before its CPU is set up or at another address",
            Self::Undecodable => "has bytes in it that are no instructions",
            Self::FixedEntry => "starts with an instruction that the kernel patches or looks up by its address",
            Self::NoRoomAtEntry => "has no room for a jump before a jump target, or an instruction that has to stay",
            Self::NoRoomAtReturn => "has a return with no room for a jump",
            Self::NoPageTables => "has no mcount site, and the kernel's page tables, which would map its probe, cannot be found",
        })
    }
}

/// What a function's detour is to give it.
#[derive(Clone, Default)]
struct Wanted {
    pub entry: bool,
    pub hook: bool,
    /// The instruction that the hook stays on, unless it becomes a part of the entry.
    pub hook_in_place: Option<Range<u64>>,
}

/// What has come of that.
struct Planned {
    pub detour: Option<Detour>,
    /// Why the entry has no probe, if it was to have one.
    pub obstacle: Option<Unprobeable>,
    /// The addresses of the returns that have a copy.
    pub returns: Vec<u64>,
    /// Whether every path out of the function passes an exit site.
    pub has_all_returns: bool,
}

/// Plans the detour of `function`. It takes in every return that is too short to be a site, as far as that is possible.
fn plan(arch: &dyn Arch, function: Code<'_>, landmarks: &Landmarks<'_>, wanted: &Wanted) -> Planned {
    let mut instructions = arch.instructions(function);
    // A return that the kernel has put in a site has padding after it, which belongs to the site.
    instructions.dedup_by(|next, site| {
        let is_part = u64::from(site.len) < arch.site_len() && landmarks.is_exit_site(site.address);
        site.len += if is_part { next.len } else { 0 };
        is_part
    });
    if instructions.iter().any(|instruction| instruction.flow == Flow::Invalid) {
        let obstacle = wanted.entry.then_some(Unprobeable::Undecodable);
        return Planned { detour: None, obstacle, returns: Vec::new(), has_all_returns: false };
    }
    let mut body = Body::new(&instructions, landmarks);
    let entry = instructions.iter().position(|instruction| instruction.address == arch.entry_point(function));
    let obstacle = match entry.filter(|&entry| body.can_move(entry)) {
        _ if !wanted.entry => None,
        Some(entry) => (!body.add(Probe::Entry(entry))).then_some(Unprobeable::NoRoomAtEntry),
        None => Some(Unprobeable::FixedEntry),
    };
    let has_entry = wanted.entry && obstacle.is_none();
    if let Some(hook) = wanted.hook_in_place.as_ref().filter(|_| !has_entry) {
        body.fix(hook);
    }

    let is_wanted =
        |instruction: &Instruction| instruction.flow == Flow::Return && !landmarks.is_exit_site(instruction.address);
    let returns = Vec::from_iter((0..instructions.len()).filter(|&index| is_wanted(&instructions[index])));
    returns.iter().for_each(|&index| _ = body.add(Probe::Return(index)));
    let stuck = Vec::from_iter(returns.iter().copied().filter(|&index| !body.is_moved(index)));
    stuck.iter().for_each(|&index| body.duplicate_return(index));
    let has_all_returns = stuck.is_empty();
    let copied = returns.into_iter().filter(|&index| body.is_moved(index));
    let returns = copied.map(|index| instructions[index].address).collect();
    let (moved, springboards) = body.finish();
    let detour = Detour { moved, springboards, has_entry, has_hook: has_entry && wanted.hook };
    Planned { detour: (!detour.moved.is_empty()).then_some(detour), obstacle, returns, has_all_returns }
}
