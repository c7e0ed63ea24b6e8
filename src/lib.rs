//! Boots an unmodified kernel in a minimal KVM machine, and records its function graph from the host.
//!
//! ```no_run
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
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod branches;
pub mod consumers;
pub mod control;
mod disk;
pub mod doctor;
mod emulated;
mod error;
mod kernel_file;
mod matching;
mod options;
mod plan;
mod probes;
mod progress;
mod recording;
pub mod script;
mod session;
mod trace_file;
mod tracer;

pub use disk::Disk;
pub use emulated::serve_emulated_host;
pub use error::Error;
pub use guestgraph_guest::builtin::{SCENARIOS, Scenario};
pub use guestgraph_guest::command::Copied;
pub use guestgraph_vmm::MAX_CPUS;
pub use kernel_file::{traceable_events, traceable_functions};
pub use options::{Branches, Engine, Filter, HostChoice, Options};
pub use progress::{Progress, Stage};
pub use recording::{Outcome, Recording, Streams};
pub use trace_file::TraceFile;

/// Branch tracers' handles and buffers, for [`control::Control::request`].
pub mod bts {
    pub use guestgraph_bts::{
        Branch, Buffer, Cause, Counts, Error, Gap, Handle, Mode, Record, Refused, Source, Transfer,
    };
}

/// Reading traces. Its structures may gain fields, so make them with `..Default::default()`.
pub mod graph {
    pub use guestgraph_graph::{
        Branch, Call, Close, Comm, Damage, End, Ending, Error, Event, FORMAT_VERSION, Field, Header, Identity,
        Location, Moment, Nanos, Note, Origin, Patch, Selection, Summary, Symbol, SymbolId, Symbols, TaskId, Trace,
        Visitor, Whereabouts, branch, branch_list, export, info, jsonl, pattern, replay, report, stacks, text, value,
        walk,
    };
}
