//! Scripts in the rhai language, which consume a live trace or a saved one. docs/scripts.md describes their interface.

mod interpreter;
mod memory;
mod unsigned;
mod values;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use guestgraph_graph::pattern::{Pattern, names_event};
use guestgraph_graph::value::Occurrence;
use guestgraph_graph::{Call, Close, Event, Moment, Nanos, Note, Symbols, Visitor};

use self::interpreter::{Callback, Interpreter, Trigger};
pub use self::memory::{MEMORY_LIMIT, MeteringAllocator};
use crate::Error;
use crate::consumers::Topic;
use crate::sync::lock;

/// A script that has registered its callbacks.
///
/// Clones share the script, so one clone can be given away as the [`Visitor`] while another is kept for [`Self::end`].
#[derive(Clone)]
pub struct Script {
    state: Arc<Mutex<State>>,
}

struct State {
    interpreter: Interpreter,
    callbacks: Vec<Callback>,
    symbols: Symbols,
    /// For each symbol's id, the indices of the callbacks whose pattern names that symbol.
    callbacks_by_symbol: Vec<Vec<usize>>,
}

impl Script {
    /// Runs the top level of the script at `path`. What the script prints, then and later, goes to `out`.
    pub fn load(path: &Path, out: impl Write + Send + 'static) -> Result<Self, Error> {
        let (interpreter, callbacks) = Interpreter::load(path, Box::new(out))?;
        if callbacks.is_empty() {
            let message = format!("{} registers no callback; call on_call, on_enter or on_event", path.display());
            return Err(Error::Script(message));
        }
        tracing::debug!(path = %path.display(), callbacks = callbacks.len(), "loaded a script");
        let state = State { interpreter, callbacks, symbols: Symbols::default(), callbacks_by_symbol: Vec::new() };
        Ok(Self { state: Arc::new(Mutex::new(state)) })
    }

    /// Returns the topics that the script has to be subscribed to.
    pub fn topics(&self) -> BTreeSet<Topic> {
        let mut topics = BTreeSet::new();
        for Callback { trigger, patterns, .. } in &lock(&self.state).callbacks {
            match trigger {
                Trigger::TraceEnd => {}
                _ if patterns.is_empty() => topics.extend([Topic::Everything]),
                Trigger::Event => topics.extend(patterns.iter().cloned().map(Topic::Events)),
                Trigger::CallEntry | Trigger::CallEnd => topics.extend(patterns.iter().cloned().map(Topic::Calls)),
            }
        }
        topics
    }

    /// Says whether the script has an `on_event` callback with no pattern, which wants events and arms none.
    pub fn takes_any_event(&self) -> bool {
        lock(&self.state)
            .callbacks
            .iter()
            .any(|callback| callback.trigger == Trigger::Event && callback.patterns.is_empty())
    }

    /// Runs the script's `on_end` callbacks, unless it has failed, and flushes its output.
    pub fn end(&self) -> io::Result<()> {
        let State { interpreter, callbacks, .. } = &mut *lock(&self.state);
        if !interpreter.has_failed() {
            for callback in callbacks.iter().filter(|callback| callback.trigger == Trigger::TraceEnd) {
                interpreter.call(callback, || ())?;
            }
        }
        interpreter.flush()
    }
}

impl State {
    /// Runs the callbacks for the entry of `call`, or with `close` those for its end.
    fn dispatch_call(&mut self, call: &Call, close: Option<&Close>) -> io::Result<()> {
        let trigger = if close.is_some() { Trigger::CallEnd } else { Trigger::CallEntry };
        for &index in &self.callbacks_by_symbol[call.function.0 as usize] {
            let callback = &self.callbacks[index];
            if callback.trigger == trigger {
                self.interpreter.call(callback, || (values::call_map(&self.symbols, call, close),))?;
            }
        }
        Ok(())
    }
}

impl Visitor for Script {
    fn symbols(&mut self, symbols: &Symbols) {
        let state = &mut *lock(&self.state);
        for symbol in symbols.iter().skip(state.callbacks_by_symbol.len()) {
            let mut indices = Vec::new();
            for (index, callback) in state.callbacks.iter().enumerate() {
                if callback.wants(|pattern| Pattern::new(pattern).names(symbol)) {
                    indices.push(index);
                }
            }
            state.callbacks_by_symbol.push(indices);
        }
        state.symbols = symbols.clone();
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        lock(&self.state).dispatch_call(call, None)
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        lock(&self.state).dispatch_call(call, Some(close))
    }

    /// A visitor that wraps a script may pass events on as notes, without their values.
    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let Note::Event(moment, event) = note else { return Ok(()) };
        self.event(moment, event, None)
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        let State { interpreter, callbacks, .. } = &mut *lock(&self.state);
        for callback in callbacks.iter().filter(|callback| callback.trigger == Trigger::Event) {
            if callback.wants(|pattern| names_event(pattern, &event.name)) {
                interpreter.call(callback, || (values::event_map(moment, event, occurrence),))?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        lock(&self.state).interpreter.flush()
    }
}
