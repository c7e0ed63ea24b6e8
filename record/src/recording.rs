//! Joins a plan, a host, the consumers and the trace's destination into one run.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use guestgraph_graph::{Annotator, End, FileStore, Store, Window};
use tracing::{debug, info};

use crate::backlog::spool_outputs;
use crate::catching::{Catcher, Surroundings};
use crate::consumers::Consumers;
use crate::control::{Control, Inbox};
use crate::host::{self, ChosenHost, Host};
use crate::plan::Plan;
use crate::progress::{CountingStore, CountingWriter, Progress};
use crate::streams::Destination;
use crate::sync::lock;
use crate::{Error, Options, Outcome, Streams};

/// A run that has been checked, and is ready to boot.
pub struct Recording {
    plan: Plan,
    host: Host,
    host_notice: Option<String>,
    inbox: Option<Inbox>,
    consumers: Consumers,
    /// The size of the flight recorder's window, if there is one.
    ring_bytes: Option<usize>,
    catcher: Option<Catcher>,
    progress: Arc<Progress>,
    inputs: Vec<PathBuf>,
}

impl Recording {
    /// Reads the kernel, resolves the filter, gathers the guest's files and chooses a host. It boots nothing.
    pub fn prepare(options: &Options) -> Result<Self, Error> {
        // The inbox is taken first, because dropping it tells whoever waits on the control that the run has failed.
        let inbox = options.control.as_ref().map(Control::take_inbox).transpose()?;
        let mut plan = Plan::new(options)?;
        debug!(
            kernel = %options.kernel.display(),
            memory_mib = plan.memory >> 20,
            initramfs_kib = plan.initrd.len() >> 10,
            disks = plan.disks.len(),
            "made the plan"
        );
        let ChosenHost { host, notice } = host::choose(options, &plan)?;
        plan.header.host = host.name().into();
        options.consumers.mark_prepared(options.control.clone());
        Ok(Self {
            catcher: Catcher::new(&options.keep, &plan.triggers),
            plan,
            host,
            host_notice: notice,
            inbox,
            consumers: options.consumers.clone(),
            ring_bytes: options.ring,
            progress: Arc::default(),
            inputs: options.inputs(),
        })
    }

    /// Returns one line about the choice of host, if the user should know of it.
    pub fn notice(&self) -> Option<&str> {
        self.host_notice.as_deref()
    }

    /// Returns counters from which another thread can see how the run is going.
    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    /// Boots the guest, and records until the run ends. The trace is finished however the run ends.
    pub fn run(self, mut streams: Streams) -> Result<Outcome, Error> {
        let Self { mut plan, host, inbox, consumers, ring_bytes, catcher, progress, inputs, .. } = self;
        let mut trace_path = None;
        if let Destination::File(file) = &mut streams.trace {
            file.protect(&inputs)?;
            trace_path = Some(file.path().to_owned());
        }
        let (channels, _servers) =
            std::mem::take(&mut plan.services).start(trace_path.as_deref(), &mut streams.notices)?;
        streams.channels = channels;
        progress.set_limits(streams.interrupt.clone(), plan.timeout);
        let window = ring_bytes.map(Window::new);
        if let Some(inbox) = &inbox
            && let Some(window) = &window
        {
            inbox.allow_snapshots_of(window.clone(), inputs.clone());
        }
        let mut store = trace_store(streams.take_trace(), window.clone(), progress.clone());
        let mut surroundings = Surroundings { halt: streams.halt.clone(), path: trace_path, window, inputs };
        if let Some(catcher) = &catcher {
            store = catcher.add_window(store, &mut surroundings)?;
        }
        store = Box::new(consumers.fan_out(store, &streams.backlog));
        // Lines come after the sieve, because those of returns depend on the records that a reader will see.
        if let Some(sources) = plan.tracing.as_ref().and_then(|tracing| lock(&tracing.sources).take()) {
            store = Box::new(Annotator::new(store, sources));
        }
        if let Some(catcher) = &catcher {
            store = catcher.sieve(store, &plan.header, surroundings);
        }
        let store = CountingStore { store, progress: progress.clone() };
        let outputs = spool_outputs(&mut streams);
        for notice in &plan.notices {
            // A notice that cannot be written is no reason to give up the run.
            _ = streams.notices.write_all(format!("{notice}\n").as_bytes());
        }

        let header = &plan.header;
        info!(kernel = header.kernel, engine = header.engine, cpus = header.cpus, "starting the run");
        let mut result = host.run(plan, store, streams, inbox.as_ref());
        if let (Some(catcher), Ok(outcome)) = (&catcher, &mut result) {
            catcher.amend(outcome);
        }
        match &result {
            Ok(outcome) => info!(end = outcome.summary.end.name(), calls = outcome.calls, "the run has ended"),
            Err(error) => info!(?error, "the run has failed"),
        }
        if result.as_ref().is_ok_and(|outcome| outcome.summary.end == End::Stopped) {
            progress.note_stop();
        }
        drop(inbox);
        consumers.mark_finished();
        outputs.finish();
        result
    }
}

/// Returns the store that writes the trace to `destination`: all of it, or only what `window` keeps.
fn trace_store(destination: Destination, window: Option<Window>, progress: Arc<Progress>) -> Box<dyn Store> {
    match (destination, window) {
        (Destination::File(writer), Some(window)) => Box::new(window.mirror(CountingWriter { writer, progress })),
        (Destination::Stream(writer), Some(window)) => Box::new(window.store(CountingWriter { writer, progress })),
        (Destination::File(writer), None) => Box::new(FileStore::new(CountingWriter { writer, progress })),
        (Destination::Stream(writer), None) => Box::new(FileStore::new(CountingWriter { writer, progress })),
    }
}
