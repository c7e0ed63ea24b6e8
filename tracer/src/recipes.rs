//! What each probe fetches when it is hit, because it may be gone by the time that the hit is read.

use std::sync::Arc;

use guestgraph_fetch::Program;
use guestgraph_values::{ReadId, Reads};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::target::Target;

/// The programs of one recipe emit at most this many words together. Further values are left unread.
pub const MAX_EMITTED_WORDS: usize = 1 << 17;

/// Which values of each call are recorded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ValueCapture {
    /// Whether each call's arguments are recorded, with what they point to.
    pub arguments: bool,
    /// Whether each call's result is recorded.
    pub results: bool,
    /// Whether the instruction that each call leaves through is recorded.
    pub exit_sites: bool,
}

/// A word that a probe has at hand, and that is therefore fetched without a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fetch {
    /// One of the arguments that come in registers, counting from 0.
    Argument(u8),
    /// The word at this offset from the slot of the function that is being entered.
    Stack(i32),
    /// The function's result.
    Result,
    /// The address of the exit that the function leaves through.
    Site,
}

/// What a probe does besides reporting its hit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// The words that it fetches.
    pub fetches: Vec<Fetch>,
    /// The programs that it runs then.
    pub programs: Vec<Arc<Program>>,
    /// Whether the task's pid and name must be read again on every vCPU, even if the task's address has not changed.
    pub rereads_task: bool,
}

/// The number of a [`Recipe`], in the order that [`crate::Target::add_recipe`] was given them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecipeId(pub u16);

impl RecipeId {
    /// The recipe that does nothing.
    pub const PLAIN: Self = Self(0);
    const REREADS_TASK: Self = Self(1);
}

/// A recipe in the tracer's own terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    pub fetches: Vec<Fetch>,
    pub reads: Vec<ReadId>,
    pub rereads_task: bool,
}

/// What an exit's recipe depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitKind {
    /// Whether the instruction is a return. Otherwise it is a jump into text that is never probed.
    pub is_return: bool,
    /// Whether a function that renames a task can leave through it.
    pub follows_rename: bool,
    /// Whether a function can leave through it of whose result something is to be fetched.
    pub follows_fetch: bool,
}

impl ExitKind {
    /// A return that is not known to belong to any function in particular.
    pub const ANY_RETURN: Self = Self { is_return: true, follows_rename: false, follows_fetch: true };

    pub fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|bits| Self {
            is_return: bits & 1 != 0,
            follows_rename: bits & 2 != 0,
            follows_fetch: bits & 4 != 0,
        })
    }

    fn index(self) -> usize {
        usize::from(self.is_return) | usize::from(self.follows_rename) << 1 | usize::from(self.follows_fetch) << 2
    }
}

/// The recipes of one run. One that has been added keeps its meaning, since a hit may be on its way.
#[derive(Default)]
pub struct Recipes {
    all: Vec<Needs>,
    ids: FxHashMap<Needs, RecipeId>,
    /// By [`ExitKind::index`].
    for_exits: [RecipeId; 8],
}

impl Recipes {
    /// Gives the target the recipes that every run has.
    pub fn start(&mut self, target: &mut impl Target, reads: &mut Reads) {
        self.add(target, reads, Needs::default());
        self.add(target, reads, Needs { rereads_task: true, ..Needs::default() });
    }

    /// Returns the recipe for `needs`, and gives it to the target if it is new.
    pub fn add(&mut self, target: &mut impl Target, reads: &mut Reads, mut needs: Needs) -> RecipeId {
        // A trampoline reads single words fastest while nothing of unknown length has come before them.
        needs.reads.sort_by_key(|&read| reads.max_words(read) > 1);
        let mut words = 0;
        needs.reads.retain(|&read| {
            words += reads.max_words(read);
            words <= MAX_EMITTED_WORDS
        });
        if let Some(&id) = self.ids.get(&needs) {
            return id;
        }
        // Once the ids have run out, a probe's values are shown as unread.
        let Ok(id) = self.all.len().try_into().map(RecipeId) else {
            return if needs.rereads_task { RecipeId::REREADS_TASK } else { RecipeId::PLAIN };
        };
        let programs = needs.reads.iter().map(|&read| reads.program(read)).collect();
        target.add_recipe(Recipe { fetches: needs.fetches.clone(), programs, rereads_task: needs.rereads_task });
        self.all.push(needs.clone());
        self.ids.insert(needs, id);
        id
    }

    /// Returns what a recipe fetches. The id may come from the guest, and an unknown one fetches nothing.
    #[inline(always)]
    pub fn get(&self, id: RecipeId) -> &Needs {
        self.all.get(usize::from(id.0)).unwrap_or(&self.all[0])
    }

    pub fn for_exit(&self, kind: ExitKind) -> RecipeId {
        self.for_exits[kind.index()]
    }

    /// Sets the recipe for one kind of exit, and says whether that is a change.
    pub fn set_for_exit(&mut self, kind: ExitKind, recipe: RecipeId) -> bool {
        std::mem::replace(&mut self.for_exits[kind.index()], recipe) != recipe
    }
}
