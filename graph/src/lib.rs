//! Call graphs: from probe hits to a trace file, and from a trace file to rows and text.
//!
//! ```no_run
//! use guestgraph_graph::{Selection, Trace, replay};
//!
//! let trace = Trace::open("guestgraph.trace".as_ref())?;
//! let selection = Selection { no_irqs: true, ..Selection::default() };
//! replay::write(&trace, &selection, replay::Style::default(), &mut std::io::stdout())?;
//! # Ok::<(), guestgraph_graph::Error>(())
//! ```
//!
//! While recording, a [`builder::Builder`] turns entries and exits into nested [`Record`]s, which a [`Writer`] stores.
//! Afterwards [`walk`] streams the calls of a [`Trace`] to a [`Visitor`]. Every view is built on that:
//!
//! - An analysis returns typed rows, which a separate renderer formats: [`report`], [`tree`], [`stacks`], [`info`],
//!   [`why`] and [`branch_list::last_rows`].
//! - [`browse`] reads a trace a page at a time, in any order.
//! - A view whose output grows with the trace writes each call as it comes: [`replay`], [`jsonl`],
//!   [`branch_list::write_json`], [`export::perfetto`] and [`export::trace_dat`].

#![forbid(unsafe_code)]

mod arch;
pub mod branch;
pub mod branch_list;
pub mod browse;
pub mod builder;
mod diff;
mod error;
pub mod export;
pub mod info;
pub mod jsonl;
pub mod lines;
pub mod misses;
mod names;
pub mod pattern;
mod record;
pub mod replay;
pub mod report;
mod selection;
pub mod sieve;
mod spill;
pub mod stacks;
mod symbols;
pub mod text;
mod trace;
pub mod tree;
pub mod value;
mod walk;
pub mod warnings;
pub mod why;

pub use arch::Architecture;
pub use error::Error;
pub use record::{Comm, Ending, Event, Field, Identity, Kind, Nanos, Origin, Patch, Record, StackFrame, TaskId};
pub use selection::Selection;
pub use symbols::{Location, Symbol, SymbolId, Symbols};
pub use trace::{
    Annotator, Chunk, Damage, End, FORMAT_VERSION, FileStore, Handover, Header, MemoryFile, ReadProgress, Replace,
    Resolver, Spacing, Store, Summary, Trace, TriggerHit, Whereabouts, Window, Writer,
};
pub use walk::{Branch, Call, Close, Live, Moment, Note, Outcome, Trail, Visitor, walk};
