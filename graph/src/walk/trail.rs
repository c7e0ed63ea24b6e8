//! Gathers what a trace shows of the way that each call took to its return.
//!
//! The recorder works out a source line for each trail that occurs, and stores it under that trail. A reader gathers the same
//! trails in order to look the lines up, so what goes into one is part of the trace's format.

use serde::{Deserialize, Serialize};

use super::Call;
use crate::branch::{Seen, Transfer};
use crate::value::MAX_ERRNO;
use crate::{Kind, Location, SymbolId, Symbols};

const MAX_BRANCHES: usize = 8;
/// A word below this, as a signed number, is taken for a kernel pointer.
const POINTERS_END: i64 = -(1 << 16);

/// A result, as far as the code that follows is likely to depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// This word, which is 0, 1, or an error of 32 or 64 bits.
    Exactly(u64),
    /// A greater number that fits in an `int`.
    Positive,
    /// A negative word that is far from any error.
    Pointer,
    /// Any other word.
    Other,
}

impl Outcome {
    /// Classifies a result.
    pub fn of(word: u64) -> Self {
        let as_int = u32::try_from(word).map(|low| i64::from(low.cast_signed()));
        match as_int.unwrap_or(word.cast_signed()) {
            number if (-MAX_ERRNO..=1).contains(&number) => Self::Exactly(word),
            2.. if as_int.is_ok() => Self::Positive,
            ..POINTERS_END if as_int.is_err() => Self::Pointer,
            _ => Self::Other,
        }
    }
}

/// What is known of the way that a call took to its return.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Trail {
    /// The function.
    pub function: SymbolId,
    /// The return address of the last recorded call that it made, and that call's result.
    pub last_call: Option<(Location, Option<Outcome>)>,
    /// The two ends of its last few branches since then, if branches are recorded.
    pub branches: Vec<(Location, Location)>,
    /// The recorded function that it left by a jump to.
    pub tail_callee: Option<SymbolId>,
    /// The instruction that it, or the last of its tail calls, left through.
    pub exit: Option<Location>,
    /// Its result.
    pub result: Option<Outcome>,
    /// Whether it may have made later calls that the filter selects, and that the trace does not have.
    pub may_miss_calls: bool,
}

/// The part of a [`Call`] that a [`Follower`] keeps.
#[derive(Clone, Debug)]
pub struct Followed {
    trail: Trail,
    is_tail_call: bool,
    /// The value of [`Follower::changes`] at the call's entry, or at its last call.
    changes: u64,
}

impl Call {
    pub(crate) fn trail(&self) -> Option<&Trail> {
        self.followed.as_ref().map(|followed| &followed.trail)
    }

    pub(crate) fn is_tail_call(&self) -> bool {
        self.followed.as_ref().is_some_and(|followed| followed.is_tail_call)
    }
}

/// Whether `location` is in `function`, or in the cold part that the compiler has split from it.
fn is_in(symbols: &Symbols, location: Location, function: SymbolId) -> bool {
    let is_cold_part = |id: SymbolId| {
        symbols[id].name.strip_prefix(&symbols[function].name).is_some_and(|suffix| suffix.starts_with(".cold"))
    };
    location.symbol.is_some_and(|id| id == function || is_cold_part(id))
}

#[derive(Default)]
pub struct Follower {
    /// How often what is being recorded has changed.
    changes: u64,
    /// Nothing marks the end of a gap.
    is_after_gap: bool,
}

impl Follower {
    pub fn enter(&self, symbols: &Symbols, call: &mut Call, parent: Option<&mut Call>) {
        let mut is_tail_call = false;
        if let Some(Call { followed: Some(parent), function, caller, irq, .. }) = parent {
            if is_in(symbols, call.caller, *function) {
                parent.trail.last_call = Some((call.caller, None));
                parent.trail.branches.clear();
                parent.changes = self.changes;
            } else if (call.caller, call.irq) == (*caller, *irq) {
                parent.trail.tail_callee = Some(call.function);
                is_tail_call = true;
            }
        }
        let trail = Trail {
            function: call.function,
            last_call: None,
            branches: Vec::new(),
            tail_callee: None,
            exit: None,
            result: None,
            may_miss_calls: false,
        };
        let followed = Followed { trail, is_tail_call, changes: self.changes };
        // A frame is used again for later calls, and so is its allocation.
        match &mut call.followed {
            Some(earlier) => **earlier = followed,
            None => call.followed = Some(Box::new(followed)),
        }
    }

    pub fn leave(&self, call: &mut Call, parent: Option<&mut Call>, result: Option<u64>, exit: Option<Location>) {
        let result = result.map(Outcome::of);
        if let Some(Followed { trail, changes, .. }) = call.followed.as_deref_mut() {
            (trail.result, trail.exit) = (result, exit);
            trail.may_miss_calls |= self.is_after_gap || *changes != self.changes;
        }
        if let Some(Call { followed: Some(parent), .. }) = parent
            && let Some((_, outcome)) = parent.trail.last_call.as_mut().filter(|(address, _)| *address == call.caller)
        {
            *outcome = result;
        }
    }

    /// Takes account of any other record. `innermost` is the innermost call of its task.
    pub fn note(&mut self, symbols: &Symbols, kind: &Kind, innermost: Option<&mut Call>) {
        let trail = innermost.and_then(|call| call.followed.as_mut()).map(|followed| &mut followed.trail);
        match (kind, trail) {
            (Kind::Change(_), _) => self.changes += 1,
            (Kind::Gap(_) | Kind::Lost, _) => self.is_after_gap = true,
            (Kind::Overrun, Some(trail)) => trail.may_miss_calls = true,
            (Kind::Branch(source, Seen::Gap(_)), Some(trail)) if source.sees_guest() => trail.branches.clear(),
            (&Kind::Branch(source, Seen::Branch { transfer, from, to }), Some(trail)) if source.sees_guest() => {
                let is_jump = matches!(transfer, Transfer::Jump | Transfer::Conditional | Transfer::Unknown);
                if is_jump && is_in(symbols, from, trail.function) && is_in(symbols, to, trail.function) {
                    trail.branches.drain(..(trail.branches.len() + 1).saturating_sub(MAX_BRANCHES));
                    trail.branches.push((from, to));
                }
            }
            _ => {}
        }
    }
}
