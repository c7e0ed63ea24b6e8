//! Code that has a symbol and is branched to, but is no function that anyone called.

use serde::{Deserialize, Serialize};

use crate::symbols::SymbolTable;
use crate::{Function, Functions, linux};

/// What such code is. A call graph leaves it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Plumbing {
    /// A jump to it is a return.
    ReturnThunk,
    /// A retpoline or a static call's trampoline: it goes on to the real target, perhaps by a `ret`.
    Dispatcher,
    /// It changes stacks, and returns as another task.
    ContextSwitch,
    /// The way in from an interrupt or user mode, a function's cold part, or what an mcount site calls.
    Other,
}

/// For each of `functions`, in order.
pub(crate) fn classify(symbols: &SymbolTable, functions: &Functions) -> Vec<Option<Plumbing>> {
    let entry_text = symbols.between(linux::ENTRY_TEXT.0, linux::ENTRY_TEXT.1).unwrap_or_default();
    let classify = |function: &Function| {
        let named = |test: fn(&str) -> bool| function.names().iter().any(|name| test(name));
        if named(linux::is_return_thunk) {
            Some(Plumbing::ReturnThunk)
        } else if named(linux::is_dispatcher) {
            Some(Plumbing::Dispatcher)
        } else if named(|name| linux::CONTEXT_SWITCH.contains(&name)) {
            Some(Plumbing::ContextSwitch)
        } else {
            let is_part = named(|name| name.contains(".cold") || linux::MCOUNT.contains(&name));
            (is_part || entry_text.contains(&function.extent().start)).then_some(Plumbing::Other)
        }
    };
    functions.iter().map(|(_, function)| classify(function)).collect()
}
