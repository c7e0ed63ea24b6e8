//! Boots an unmodified kernel in a minimal KVM machine or in QEMU, and records its function graph from the host.
//!
//! ```no_run
//! # #[cfg(feature = "record")] {
//! use guestgraph::graph::{Selection, Trace, replay};
//! use guestgraph::{Options, Recording, Streams};
//!
//! guestgraph::serve_emulated_host();
//!
//! let mut options = Options::new("builtin:calls");
//! options.filter.roots.push("hanoi".into());
//! let streams = Streams::new(std::fs::File::create("hanoi.trace")?);
//! let outcome = Recording::prepare(&options)?.run(streams)?;
//! println!("{} calls", outcome.calls);
//!
//! let trace = Trace::open("hanoi.trace".as_ref())?;
//! replay::write(&trace, &Selection::default(), replay::Style::default(), &mut std::io::stdout())?;
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | none | the [`graph`] module, which reads and analyses traces without KVM |
//! | `record` | everything that boots and records a guest, which needs x86-64 Linux |
//! | `script` | `record`, and the `script` module with its rhai interpreter |
//! | `cli` (the default) | `script`, the `guestgraph` command, and `clap::ValueEnum` for `Engine` and `HostChoice` |
//!
//! # Logging
//!
//! The library logs through the `tracing` crate, under targets that start with `guestgraph`. Events from inside the
//! emulated host are emitted again, with their level and target, on the thread that called `Recording::run`.

#[cfg(feature = "record")]
pub use guestgraph_graph::sieve::Keep;
#[cfg(feature = "script")]
pub use guestgraph_record::script;
#[cfg(feature = "record")]
pub use guestgraph_record::{
    Branches, CommandError, CommandErrorKind, Copied, Disk, Engine, Error, Filter, HostChoice, KernelError,
    KernelErrorKind, MAX_CPUS, MachineError, MachineErrorKind, Options, Outcome, Progress, Recording, SCENARIOS,
    Scenario, Share, Stage, Streams, Terminal, TraceCommand, TraceFile, TraceWords, TraceableSite, UntraceableFunction,
    consumers, control, doctor, selftest, serve_emulated_host, traceable_events, traceable_functions, traceable_sites,
    traceable_sites_with, untraceable_functions,
};

/// The handles and buffers of branch tracers, for [`control::Control::request`].
#[cfg(feature = "record")]
pub mod bts {
    pub use guestgraph_bts::{
        Branch, Buffer, Cause, Counts, Error, Gap, Handle, Mode, Record, Refused, Source, Transfer,
    };
}

/// Reads and analyses traces. The structs here may gain fields, so make them with `..Default::default()`.
///
/// Each analysis returns typed rows, and rendering them is a separate step:
///
/// ```
/// use guestgraph::graph::report::{self, Format, FunctionRow, Sort, Table};
/// use guestgraph::graph::tree::CallTree;
/// use guestgraph::graph::{Architecture, Selection, Trace, export};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/traces/v1/linux.trace");
/// let trace = Trace::open(path.as_ref())?;
/// assert_eq!(trace.architecture(), &Architecture::X86_64);
///
/// let mut rows: Vec<FunctionRow> = report::function_rows(&trace, &Selection::default(), Sort::SelfTime, false)?;
/// rows.retain(|row| row.function.ends_with("_mkdir"));
/// assert_eq!(rows[0].function, "shmem_mkdir");
/// Table::of_functions(&rows).write(Format::Text, &mut std::io::stdout())?;
///
/// let tree = CallTree::by_task_name(&trace, &Selection::default())?;
/// export::write_folded(&tree, &mut std::io::stdout())?;
/// # Ok::<(), guestgraph::graph::Error>(())
/// ```
///
/// For an analysis of your own, pass a [`Visitor`](graph::Visitor) to [`walk`](graph::walk).
pub mod graph {
    pub use guestgraph_graph::{
        Architecture, Branch, Call, Close, Comm, Damage, End, Ending, Error, Event, FORMAT_VERSION, Field, Header,
        Identity, Location, Moment, Nanos, Note, Origin, Patch, ReadProgress, Selection, StackFrame, Summary, Symbol,
        SymbolId, Symbols, TaskId, Trace, TriggerHit, Visitor, Whereabouts, branch, branch_list, export, info, jsonl,
        lines, pattern, replay, report, stacks, text, tree, value, walk, warnings, why,
    };
}
