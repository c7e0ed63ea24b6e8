//! Call graphs: from probe events to a trace file, and from a trace file to something to read.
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
//! While recording, a [`builder::Builder`] turns entry and exit events into nested [`Record`]s, which a [`Writer`]
//! stores. Afterwards [`walk`] streams the calls of a [`Trace`] to a view: [`replay`], [`jsonl`],
//! [`branch_list`], [`info`], [`stacks`], a [`report`] or an [`export`].

#![forbid(unsafe_code)]

pub mod branch;
pub mod branch_list;
pub mod builder;
mod error;
pub mod export;
pub mod info;
pub mod jsonl;
pub mod pattern;
mod record;
pub mod replay;
pub mod report;
mod selection;
pub mod stacks;
mod symbols;
pub mod text;
mod trace;
mod tree;
pub mod value;
mod walk;

pub use error::Error;
pub use record::{Comm, Ending, Event, Field, Identity, Kind, Nanos, Origin, Patch, Record, TaskId};
pub use selection::Selection;
pub use symbols::{Location, Symbol, SymbolId, Symbols};
pub use trace::{
    Chunk, Damage, End, FORMAT_VERSION, FileStore, Header, Replace, Store, Summary, Trace, Whereabouts, Window, Writer,
};
pub use walk::{Branch, Call, Close, Live, Moment, Note, Visitor, walk};
