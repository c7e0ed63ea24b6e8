//! Code that has a symbol and is branched to, but is not a function that anyone called.

use serde::{Deserialize, Serialize};

use crate::symbols::SymbolTable;
use crate::{Arch, Function, Functions, linux};

/// The kinds of code that a call graph leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpecialCode {
    /// A return thunk: a jump to it is a return.
    ReturnThunk,
    /// A retpoline or a static call's trampoline. It goes on to the real target, perhaps by a return instruction.
    Dispatcher,
    /// The context switch, which changes stacks and returns as another task.
    ContextSwitch,
    /// What a sanitizer or KCOV has the compiler call.
    Instrumentation,
    /// Entry code for interrupts and user mode, the cold part of a function, or the stub that an mcount site calls.
    Other,
}

impl SpecialCode {
    /// Whether the code only passes control on, so that the kernel may rewrite the jumps that lead to it.
    pub fn is_thunk(self) -> bool {
        matches!(self, Self::ReturnThunk | Self::Dispatcher)
    }
}

/// Classifies each of `functions`, in order. An ordinary function gives `None`.
pub(crate) fn classify(arch: &dyn Arch, symbols: &SymbolTable, functions: &Functions) -> Vec<Option<SpecialCode>> {
    let conventions = arch.conventions();
    let entry_text = symbols.range(linux::ENTRY_TEXT).unwrap_or_default();
    let classify = |function: &Function| {
        let names = || function.names().iter().map(String::as_str);
        if names().any(conventions.is_return_thunk) {
            Some(SpecialCode::ReturnThunk)
        } else if names().any(conventions.is_dispatcher) {
            Some(SpecialCode::Dispatcher)
        } else if names().any(|name| conventions.context_switch.contains(&name)) {
            Some(SpecialCode::ContextSwitch)
        } else if names().any(linux::is_instrumentation) {
            Some(SpecialCode::Instrumentation)
        } else if names().any(|name| name.contains(linux::COLD_SUFFIX) || conventions.mcount.contains(&name))
            || names().any(conventions.is_stub)
            || entry_text.contains(&function.extent().start)
        {
            Some(SpecialCode::Other)
        } else {
            None
        }
    };
    functions.iter().map(|(_, function)| classify(function)).collect()
}
