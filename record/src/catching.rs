//! Puts a sieve before a run's trace, carries out what its triggers ask for, and reports what has come of it.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use guestgraph_graph::sieve::{Action, Actor, Counts, Findings, Keep, MAX_HELD_BYTES, MAX_SNAPSHOTS, Sieve, Trigger};
use guestgraph_graph::text::printable;
use guestgraph_graph::{Chunk, Header, Store, Summary, Window};
use guestgraph_wording::reword;

use crate::sync::lock;
use crate::{Error, Outcome, TraceFile};

/// A snapshot has this many of the newest bytes of a trace that is not itself a flight recorder's window.
const DEFAULT_SNAPSHOT_BYTES: usize = 16 << 20;

/// What a run keeps, and what it acts on.
pub struct Catcher {
    keep: Keep,
    triggers: Vec<Trigger>,
    findings: Arc<Mutex<Findings>>,
    saved: Arc<Mutex<Saved>>,
}

/// The snapshots that have been saved, and why any others were not.
#[derive(Default)]
struct Saved {
    paths: Vec<PathBuf>,
    failures: Vec<String>,
}

/// What the actions of triggers work on.
pub struct Surroundings {
    /// Setting this flag ends the run.
    pub halt: Arc<AtomicBool>,
    /// The trace's file, unless it is a stream.
    pub path: Option<PathBuf>,
    pub window: Option<Window>,
    /// The files that no snapshot may replace.
    pub inputs: Vec<PathBuf>,
}

struct Actions {
    surroundings: Surroundings,
    saved: Arc<Mutex<Saved>>,
}

impl Actor for Actions {
    fn stop(&mut self) {
        self.surroundings.halt.store(true, Ordering::Relaxed);
    }

    fn snapshot(&mut self, summary: &Summary) {
        let Surroundings { path: Some(path), window: Some(window), inputs, .. } = &self.surroundings else { return };
        let saved = &mut *lock(&self.saved);
        let path = path.with_added_extension((saved.paths.len() + saved.failures.len() + 1).to_string());
        let save = || {
            let mut file = TraceFile::new(&path)?;
            file.protect(inputs)?;
            window.save(file, summary).map_err(Error::Trace)
        };
        match save() {
            Ok(()) => saved.paths.push(path),
            Err(error) => saved.failures.push(format!("a snapshot is lost: {error}")),
        }
    }
}

/// Gives each chunk to two stores.
struct Tee<A, B>(A, B);

impl<A: Store, B: Store> Store for Tee<A, B> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        self.0.put(chunk.clone())?;
        self.1.put(chunk)
    }
}

impl Catcher {
    /// Returns `None` if the run keeps every call, and has no triggers.
    pub fn new(keep: &Keep, triggers: &[Trigger]) -> Option<Self> {
        (!keep.keeps_everything() || !triggers.is_empty()).then(|| Self {
            keep: keep.clone(),
            triggers: triggers.into(),
            findings: Arc::default(),
            saved: Arc::default(),
        })
    }

    /// Returns a store that fills a window for the snapshots as well as `trace`, if they need one of their own.
    pub fn add_window(&self, trace: Box<dyn Store>, surroundings: &mut Surroundings) -> Result<Box<dyn Store>, Error> {
        if self.triggers.iter().all(|trigger| trigger.action != Action::Snapshot) {
            return Ok(trace);
        }
        if surroundings.path.is_none() {
            let message = reword("`Options::snapshot_on` saves its files beside the trace, so that must be a file too");
            return Err(Error::Usage(message.into()));
        }
        if surroundings.window.is_some() {
            return Ok(trace);
        }
        let window = surroundings.window.insert(Window::new(DEFAULT_SNAPSHOT_BYTES));
        Ok(Box::new(Tee(trace, window.store(io::sink()))))
    }

    pub fn sieve(&self, store: Box<dyn Store>, header: &Header, surroundings: Surroundings) -> Box<dyn Store> {
        let actions = Actions { surroundings, saved: self.saved.clone() };
        Box::new(Sieve::new(store, actions, header, self.keep.clone(), self.triggers.clone(), self.findings.clone()))
    }

    /// Makes `outcome` describe the trace that was written, and not all that the guest did.
    pub fn amend(&self, outcome: &mut Outcome) {
        let Findings { counts, kept_undecided, firings, summary } = lock(&self.findings).clone();
        let Saved { paths, failures } = std::mem::take(&mut *lock(&self.saved));
        let seen = outcome.calls;
        let Counts { calls, events, gaps, lost, overruns, branches, branch_gaps } = counts;
        *outcome = Outcome { calls, events, gaps, lost, overruns, branches, branch_gaps, ..std::mem::take(outcome) };
        outcome.snapshots = paths;

        let warnings = &mut outcome.warnings;
        warnings.extend(failures);
        if calls == 0 && seen > 0 && !self.keep.keeps_everything() {
            warnings.push(format!("no outermost call qualified, so none of the {seen} calls was kept"));
        }
        if kept_undecided > 0 {
            warnings.push(format!(
                "{kept_undecided} outermost calls were kept whether or not they qualify, since no more than {} MiB are held back",
                MAX_HELD_BYTES >> 20
            ));
        }
        for (trigger, &count) in self.triggers.iter().zip(&firings) {
            let text = printable(&trigger.text);
            if count == 0 && summary.is_none() {
                warnings.push(format!("the trigger '{text}' never fired"));
            } else if count > MAX_SNAPSHOTS {
                warnings.push(format!("'{text}' fired {count} times, and a run saves only {MAX_SNAPSHOTS} snapshots"));
            }
        }
        if let Some(summary) = summary {
            (outcome.summary, outcome.advice) = (summary, None);
        }
    }
}
