//! Compiles a script, collects the callbacks that it registers, and calls them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use guestgraph_graph::pattern::split_patterns;
use guestgraph_graph::text::printable;
use rhai::{AST, Dynamic, Engine, EvalAltResult, FnPtr, FuncArgs, NativeCallContext, Position};

use super::memory::{self, metered};
use crate::Error;
use crate::sync::lock;

/// A callback that takes more steps than this has hung, and would hang the guest too.
const MAX_STEPS: u64 = 50_000_000;
const MAX_EXPRESSION_DEPTH: usize = 128;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// When a callback is called.
#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    CallEntry,
    CallEnd,
    Event,
    TraceEnd,
}

/// The functions with which a script registers its callbacks.
const REGISTRATION_FUNCTIONS: [(&str, Trigger); 4] = [
    ("on_enter", Trigger::CallEntry),
    ("on_call", Trigger::CallEnd),
    ("on_event", Trigger::Event),
    ("on_end", Trigger::TraceEnd),
];

pub struct Callback {
    pub trigger: Trigger,
    /// A callback with no patterns receives whatever is recorded.
    pub patterns: Vec<String>,
    function: FnPtr,
    /// Where it was registered, which stands in for the place of an error that has none.
    position: Position,
}

impl Callback {
    /// Says whether the callback has no patterns, or one that `matches`.
    pub fn wants(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.patterns.is_empty() || self.patterns.iter().any(|pattern| matches(pattern))
    }
}

/// Where a script's `print` goes.
struct Output {
    writer: Box<dyn Write + Send>,
    /// `print` cannot fail in rhai, so its error is kept here until the callback returns.
    error: Option<io::Error>,
}

impl Output {
    fn print(&mut self, text: &str) {
        if self.error.is_none() {
            let written = text.split('\n').try_for_each(|line| writeln!(self.writer, "{}", printable(line)));
            self.error = written.err();
        }
    }
}

/// A compiled script.
pub struct Interpreter {
    path: PathBuf,
    engine: Engine,
    code: AST,
    output: Arc<Mutex<Output>>,
    has_failed: bool,
    /// The bytes of memory that the script holds.
    held: isize,
}

impl Interpreter {
    /// Compiles the script at `path` and runs its top level. Returns it with the callbacks that it registered.
    pub fn load(path: &Path, writer: Box<dyn Write + Send>) -> Result<(Self, Vec<Callback>), Error> {
        let source = std::fs::read_to_string(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
        let source = source.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n");
        let output = Arc::new(Mutex::new(Output { writer, error: None }));
        let registered = Arc::default();
        let engine = new_engine(output.clone(), &registered);
        let code = engine.compile(source).map_err(|error| script_error(path, error.into()))?;
        let mut held = 0;
        metered(&mut held, || engine.run_ast(&code)).map_err(|error| script_error(path, *error))?;
        let callbacks = std::mem::take(&mut *lock(&registered));
        Ok((Self { path: path.into(), engine, code, output, has_failed: false, held }, callbacks))
    }

    /// Calls `callback`. It fails if the script has a mistake, or if what it printed could not be written.
    ///
    /// The script frees its arguments, so they are made where they count as its memory.
    pub fn call<A: FuncArgs>(&mut self, callback: &Callback, arguments: impl FnOnce() -> A) -> io::Result<()> {
        let call = || callback.function.call::<Dynamic>(&self.engine, &self.code, arguments()).map(drop);
        let result = metered(&mut self.held, call);
        let print_error = lock(&self.output).error.take();
        let error = match result {
            Ok(()) => print_error,
            Err(mut error) => {
                if error.position().is_none() {
                    error.set_position(callback.position);
                }
                Some(io::Error::other(script_error(&self.path, *error)))
            }
        };
        self.has_failed |= error.is_some();
        error.map_or(Ok(()), Err)
    }

    /// Returns whether any call has failed.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn flush(&self) -> io::Result<()> {
        lock(&self.output).writer.flush()
    }
}

/// Returns an engine that prints to `output`, and adds the callbacks that a script registers to `registered`.
fn new_engine(output: Arc<Mutex<Output>>, registered: &Arc<Mutex<Vec<Callback>>>) -> Engine {
    let mut engine = Engine::new();
    engine.set_max_operations(MAX_STEPS);
    engine.set_max_expr_depths(MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_DEPTH);
    memory::limit(&mut engine);
    super::unsigned::register(&mut engine);
    // What the output allocates is not the script's.
    engine.on_print(move |text| metered(&mut 0, || lock(&output).print(text)));
    for (name, trigger) in REGISTRATION_FUNCTIONS {
        let callbacks = registered.clone();
        engine.register_fn(name, move |context: NativeCallContext<'_>, function: FnPtr| {
            lock(&callbacks).push(Callback {
                trigger,
                patterns: Vec::new(),
                function,
                position: context.call_position(),
            });
        });
        if trigger != Trigger::TraceEnd {
            let callbacks = registered.clone();
            engine.register_fn(
                name,
                move |context: NativeCallContext<'_>, list: &str, function: FnPtr| -> Result<(), Box<EvalAltResult>> {
                    let patterns = split_patterns(list);
                    if patterns.is_empty() {
                        return Err(format!("{name} was given an empty pattern; leave it out to get everything").into());
                    }
                    lock(&callbacks).push(Callback { trigger, patterns, function, position: context.call_position() });
                    Ok(())
                },
            );
        }
    }
    engine
}

/// Words `error` as `FILE:LINE: message`, for the innermost line that is known.
fn script_error(path: &Path, mut error: EvalAltResult) -> Error {
    let mut line = error.take_position().line();
    while let EvalAltResult::ErrorInFunctionCall(.., inner, _) = error {
        error = *inner;
        line = error.take_position().line().or(line);
    }
    let message = match error {
        EvalAltResult::ErrorTerminated(reason, _) => reason.to_string(),
        error => error.to_string(),
    };
    Error::Script(format!("{}:{}: {}", path.display(), line.unwrap_or(1), printable(&message)))
}
