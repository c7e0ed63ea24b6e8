//! What each probe fetches when it is hit, because it may be gone by the time that the hit is read.

use guestgraph_guest::Kernel;
use guestgraph_guest::btf::MAX_STACK_WORDS;
use guestgraph_guest::events::{self, EventId};
use serde::{Deserialize, Serialize};

use crate::plan::{Policy, Rule, TaskMark};

/// Which values of each call are recorded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ValueCapture {
    /// Whether each call's arguments are recorded.
    pub arguments: bool,
    /// Whether each call's result is recorded.
    pub results: bool,
}

/// The value that a [`Fetch`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchBase {
    /// One of the arguments that come in registers, counting from 0.
    Argument(u8),
    /// The function's result.
    Result,
    /// The slot of the function that is being entered.
    Slot,
    /// The address of the running task.
    CurrentTask,
}

/// One word to fetch. A pointer on the way that is not a kernel address, such as NULL, makes the word 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The first value.
    pub base: FetchBase,
    /// Each of these in turn is added to the value, and the word at that address becomes the value.
    pub offsets: Vec<i32>,
}

impl From<FetchBase> for Fetch {
    fn from(base: FetchBase) -> Self {
        Self { base, offsets: Vec::new() }
    }
}

/// What a probe does besides reporting its hit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// The words that it fetches.
    pub fetches: Vec<Fetch>,
    /// Whether the task's pid and name must be read again on every vCPU, even if the task's address has not changed.
    pub rereads_task: bool,
}

/// The index of a [`Recipe`] in the list that [`crate::Target::define_recipes`] was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecipeId(pub u16);

impl RecipeId {
    /// The recipe that does nothing.
    pub const PLAIN: Self = Self(0);
    const RESULT: Self = Self(1);
    const RENAME: Self = Self(2);
    const RESULT_AND_RENAME: Self = Self(3);
    const NEW_TASK: Self = Self(4);
    /// This fetches the argument registers. Each of the recipes after it fetches one more word from the stack.
    const ARGUMENTS: Self = Self(5);
    /// The recipes of the kernel's event sources follow in their order.
    const FIRST_EVENT: Self = Self(Self::ARGUMENTS.0 + MAX_STACK_WORDS as u16 + 1);
}

/// The words that were fetched at a function's entry.
#[derive(Clone, Copy)]
pub struct EntryWords<'a> {
    /// The call's arguments, if those are recorded.
    pub arguments: Option<&'a [u64]>,
    /// The words that the function's event source asked for.
    pub event: &'a [u64],
}

/// The recipes of one run.
pub struct Recipes {
    all: Vec<Recipe>,
    /// For each event source, whether it reads memory that is soon gone, so that the guest has to wait for it.
    event_needs_trap: Vec<bool>,
    values: ValueCapture,
    argument_count: usize,
}

impl Recipes {
    pub fn new(kernel: &Kernel, values: ValueCapture) -> Self {
        let argument_count = kernel.arch().argument_count();
        let mut arguments = Vec::new();
        if values.arguments {
            arguments.extend((0..argument_count as u8).map(|index| Fetch::from(FetchBase::Argument(index))));
        }
        let result = vec![Fetch::from(FetchBase::Result)];

        let mut all = vec![Recipe::default(); RecipeId::FIRST_EVENT.0.into()];
        let mut define = |id: RecipeId, fetches: &[Fetch], rereads_task| {
            all[usize::from(id.0)] = Recipe { fetches: fetches.to_vec(), rereads_task };
        };
        define(RecipeId::RESULT, &result, false);
        define(RecipeId::RENAME, &[], true);
        define(RecipeId::RESULT_AND_RENAME, &result, true);
        define(RecipeId::NEW_TASK, &arguments, true);
        let word_size = i32::from(kernel.arch().data_model().word_size as u8);
        let mut with_stack = arguments.clone();
        for stack_words in 0..=MAX_STACK_WORDS as u16 {
            define(RecipeId(RecipeId::ARGUMENTS.0 + stack_words), &with_stack, false);
            with_stack.push(Fetch { base: FetchBase::Slot, offsets: vec![word_size * i32::from(stack_words + 1)] });
        }
        for source in kernel.events() {
            let fetches = arguments.iter().cloned().chain(source.fetches.iter().map(event_fetch)).collect();
            all.push(Recipe { fetches, rereads_task: false });
        }

        let event_needs_trap = kernel.events().iter().map(events::Source::needs_stop).collect();
        Self { all, event_needs_trap, values, argument_count }
    }

    pub fn all(&self) -> &[Recipe] {
        &self.all
    }

    #[inline(always)]
    pub fn records_results(&self) -> bool {
        self.values.results
    }

    pub fn for_event(event: EventId) -> RecipeId {
        RecipeId(RecipeId::FIRST_EVENT.0 + event.0)
    }

    /// Returns the event source that a recipe fetches for.
    #[inline(always)]
    pub fn event_of(recipe: RecipeId) -> Option<EventId> {
        recipe.0.checked_sub(RecipeId::FIRST_EVENT.0).map(EventId)
    }

    /// Says whether the event that this rule wants cannot be had from an inline probe.
    pub fn event_needs_trap(&self, rule: Rule) -> bool {
        rule.event.is_some_and(|event| self.event_needs_trap[event.index()])
    }

    pub fn for_entry(&self, rule: Rule) -> RecipeId {
        match rule.event {
            Some(event) => Self::for_event(event),
            // A new task may have the address of one that has exited.
            None if rule.mark == Some(TaskMark::Started) => RecipeId::NEW_TASK,
            None if self.values.arguments => RecipeId(RecipeId::ARGUMENTS.0 + u16::from(rule.stack_words)),
            None => RecipeId::PLAIN,
        }
    }

    /// Returns the recipe for an exit probe. A jump into text that is never probed has no result yet.
    pub fn for_exit(&self, policy: &Policy, is_return: bool, follows_rename: bool) -> RecipeId {
        let fetches_result = is_return && (self.values.results || policy.awaits_returns);
        match (fetches_result, follows_rename) {
            (false, false) => RecipeId::PLAIN,
            (true, false) => RecipeId::RESULT,
            (false, true) => RecipeId::RENAME,
            (true, true) => RecipeId::RESULT_AND_RENAME,
        }
    }

    #[inline]
    pub fn split_entry_words<'a>(&self, recipe: RecipeId, words: &'a [u64]) -> EntryWords<'a> {
        if self.values.arguments && words.len() >= self.argument_count {
            let argument_words = if Self::event_of(recipe).is_some() { self.argument_count } else { words.len() };
            let (arguments, event) = words.split_at(argument_words);
            return EntryWords { arguments: Some(arguments), event };
        }
        EntryWords { arguments: None, event: words }
    }
}

fn event_fetch(fetch: &events::Fetch) -> Fetch {
    let base = match fetch.base {
        events::FetchBase::Argument(index) => FetchBase::Argument(index),
        events::FetchBase::CurrentTask => FetchBase::CurrentTask,
    };
    Fetch { base, offsets: fetch.offsets.clone() }
}
