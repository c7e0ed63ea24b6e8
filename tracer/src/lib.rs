//! Decides what to probe and when, and what each hit means.
//!
//! A [`ProbePlan`] is worked out from a kernel image and a [`TraceSpec`] before anything boots. A [`Tracer`] then carries
//! the plan out on a [`Target`], which is whatever runs the guest, and writes the trace to an [`Output`]. This crate knows
//! nothing of KVM or of any CPU's registers, so its rules are tested against a scripted target with no VM.
//!
//! | Part | What it owns |
//! |---|---|
//! | `order` | the draining of buffered hits, which keeps the trace in order |
//! | `probes` | the probes that the target holds, and the rule for each function |
//! | `arming` | which probes are armed, and whether they are traps or inline |
//! | `capture` | the values that each function's calls have, and `recipes` what each probe fetches for them |
//! | `events` | the probes for tracepoints and system calls |
//! | `recorder` | tasks, frames and events: every [`Hit`] ends there |
//! | `traps` | the handling of a vCPU that has stopped at an entry or an exit |
//! | `branches` | the branch tracers, whose records become hits too |
//! | `modules` | text that comes and goes |
//! | `misses` | the patterns that selected nothing, and why |
//! | `patching` | the probes that are hidden while the guest patches its own text |
//! | `log` | the kernel's log, and whether that shows a panic |

#![forbid(unsafe_code)]

mod arming;
mod branches;
mod capture;
mod code;
mod error;
mod events;
mod filter;
mod log;
mod misses;
mod modules;
mod order;
mod output;
mod patching;
mod plan;
mod probes;
mod recipes;
mod recorder;
mod selection;
mod summary;
mod symbolizer;
mod target;
mod tracer;
mod traps;

pub use branches::hardware_needs_traps;
pub use error::{ControlError, Error};
pub use events::check_task_event;
pub use filter::{Filter, event_words, fetch_words, filter_words};
pub use log::{KernelLog, LogTail};
pub use output::{Counts, Output};
pub use plan::matching::{Candidates, event_names, explain_no_event, names_event, names_function};
pub use plan::{ProbePlan, Replacement, RequestCheck, RunSettings, TraceSpec};
pub use recipes::{Fetch, MAX_EMITTED_WORDS, Recipe, RecipeId, ValueCapture};
pub use recorder::RecorderSink;
pub use recorder::events::TaskEvent;
pub use target::{
    BranchRecord, BranchTracers, Callee, CollectReason, CpuSnapshot, EntryHit, FetchPoint, Fetched, Hit, HitKind,
    HitSink, HitTask, HostSymbols, InlineSupport, KernelMemory, Overhead, PlainEntry, PlainHit, PlainHits, ProbeCosts,
    ProbeForm, ProbeId, ProbeKind, Step, StoppedCpu, TakenBranch, Target, TextOwner, stored_identity,
};
pub use tracer::{CpuRecording, Setup, Tracer};
