//! Consumers receive the calls and events of a run as they are recorded. Scripts and your own [`Visitor`]s are
//! consumers, and the trace file holds whatever they subscribe to.
//!
//! ```no_run
//! use guestgraph::consumers::Topic;
//! use guestgraph::graph::{Call, Visitor};
//! use guestgraph::{Options, Recording, Streams};
//!
//! struct Cpus;
//!
//! impl Visitor for Cpus {
//!     fn enter(&mut self, call: &Call) -> std::io::Result<()> {
//!         Ok(println!("hanoi on vCPU {}", call.cpu))
//!     }
//! }
//!
//! let mut options = Options::new("builtin:calls");
//! options.filter.hidden.push("*".into());
//! let consumer = options.consumers.add(Cpus);
//! consumer.subscribe(Topic::Calls("hanoi".into()))?;
//! Recording::prepare(&options)?.run(Streams::new(std::io::sink()))?;
//! consumer.finish()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod registry;
mod topic_filter;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use guestgraph_graph::{Chunk, Store, Visitor};
use tracing::debug;

use self::registry::{ConsumerId, Registry, SharedTopics, Subscriptions};
use self::topic_filter::TopicFilter;
use crate::Error;
use crate::backlog::{Backlog, Spool};
use crate::control::Control;
use crate::sync::lock;

/// What a consumer can subscribe to. The trace file holds whatever any consumer has subscribed to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Topic {
    /// Everything that is recorded, for whatever reason. This topic arms no probe.
    Everything,
    /// The calls of the functions that this pattern names, whatever the filter says.
    Calls(String),
    /// The events that this pattern names.
    Events(String),
}

/// How far the run has got, which decides how a change of topics reaches the probes.
#[derive(Default)]
enum Phase {
    /// The plan has not been made yet, and will take in all topics.
    #[default]
    Unplanned,
    /// The plan has been made, so probes can change only through the run's control, if it has one.
    Prepared(Option<Control>),
    Finished,
}

/// The consumers of one run. Clones share them.
#[derive(Clone, Default)]
pub struct Consumers {
    registry: Arc<Mutex<Registry>>,
    /// This lock is held while topics change. The registry's cannot be, because chunks must keep flowing meanwhile.
    phase: Arc<Mutex<Phase>>,
    /// The number of consumers, which can be read while one of them is blocked with the registry's lock.
    count: Arc<AtomicUsize>,
    /// The chunks that are on their way to the consumers, while the run lasts.
    spool: Arc<Mutex<Option<Arc<Spool<Chunk>>>>>,
}

impl fmt::Debug for Consumers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumers").finish_non_exhaustive()
    }
}

impl Consumers {
    /// Adds a consumer with no topics.
    ///
    /// `visitor` is called on one of the run's threads, so a slow visitor makes the guest wait. If the visitor fails it
    /// receives nothing more, and the run goes on.
    pub fn add(&self, visitor: impl Visitor + Send + 'static) -> Consumer {
        let topics = SharedTopics::default();
        let filter = TopicFilter::new(visitor, topics.clone());
        let id = lock(&self.registry).add(filter, topics.clone());
        self.count.fetch_add(1, Ordering::Relaxed);
        Consumer { consumers: self.clone(), id, topics }
    }

    /// Returns the patterns that any consumer is subscribed to.
    pub(crate) fn subscriptions(&self) -> Subscriptions {
        lock(&self.registry).subscriptions()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Ordering::Relaxed) == 0
    }

    /// Records that a plan has been made from the topics so far.
    pub(crate) fn mark_prepared(&self, control: Option<Control>) {
        *lock(&self.phase) = Phase::Prepared(control);
    }

    /// Records that the run has ended, so that its control is no longer used, once the consumers have received all of it.
    pub(crate) fn mark_finished(&self) {
        self.catch_up();
        if let Some(spool) = lock(&self.spool).take() {
            spool.finish();
        }
        *lock(&self.phase) = Phase::Finished;
    }

    /// Waits until the consumers have received every chunk that the trace has.
    fn catch_up(&self) {
        let spool = lock(&self.spool).clone();
        spool.inspect(|spool| spool.catch_up());
    }

    /// Returns a store that passes each chunk to `trace` and then to every consumer.
    pub(crate) fn fan_out(&self, trace: Box<dyn Store>, backlog: &Backlog) -> impl Store + use<> {
        let registry = self.registry.clone();
        let spool = Spool::start(backlog, move |chunks| chunks.iter().for_each(|chunk| lock(&registry).deliver(chunk)));
        *lock(&self.spool) = Some(spool.clone());
        FanOut { trace, spool, consumers: self.clone() }
    }
}

struct FanOut {
    trace: Box<dyn Store>,
    spool: Arc<Spool<Chunk>>,
    consumers: Consumers,
}

impl Store for FanOut {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if chunk.has_records() && self.consumers.is_empty() {
            return self.trace.put(chunk);
        }
        // The trace comes first, so that nothing that a visitor does can cost it this chunk. Its failure ends the run.
        self.trace.put(chunk.clone())?;
        let bytes = chunk.bytes();
        self.spool.push(chunk, bytes);
        Ok(())
    }
}

/// One consumer. Dropping it gives up its topics.
pub struct Consumer {
    consumers: Consumers,
    id: ConsumerId,
    topics: SharedTopics,
}

impl Consumer {
    /// Subscribes to `topic`, and arms its probes if no other consumer has. It is an error to subscribe twice.
    ///
    /// After [`Recording::prepare`](crate::Recording::prepare), arming probes needs
    /// [`Options::control`](crate::Options::control), and waits for recording to begin.
    pub fn subscribe(&self, topic: Topic) -> Result<(), Error> {
        if lock(&self.topics).contains(&topic) {
            return Err(Error::Usage(format!("this consumer is registered for {topic:?} already")));
        }
        self.change_topics(|topics| topics.push(topic))
    }

    /// Gives up `topic`, and disarms its probes if no other consumer is subscribed to it.
    pub fn unsubscribe(&self, topic: &Topic) -> Result<(), Error> {
        if !lock(&self.topics).contains(topic) {
            return Err(Error::Usage(format!("this consumer is not registered for {topic:?}")));
        }
        self.change_topics(|topics| topics.retain(|other| other != topic))
    }

    /// Removes the consumer. If its visitor has failed, this returns that error.
    pub fn finish(self) -> io::Result<()> {
        self.remove()
    }

    /// Applies `change` to the topics and to the probes. If the probes cannot follow, the topics are put back.
    fn change_topics(&self, change: impl FnOnce(&mut Vec<Topic>)) -> Result<(), Error> {
        let phase = lock(&self.consumers.phase);
        if let Phase::Prepared(Some(control)) = &*phase {
            // What has been recorded so far must be delivered under the old topics. A run that has ended has done so.
            _ = control.flush();
        }
        self.consumers.catch_up();
        let old_subscriptions = self.consumers.subscriptions();
        let old_topics = lock(&self.topics).clone();
        change(&mut lock(&self.topics));

        let subscriptions = self.consumers.subscriptions();
        let result = match &*phase {
            _ if subscriptions == old_subscriptions => Ok(()),
            Phase::Unplanned | Phase::Finished => Ok(()),
            Phase::Prepared(Some(control)) => control.set_topics(subscriptions.calls, subscriptions.events),
            Phase::Prepared(None) => {
                Err(Error::Usage("probes can change during a run only if it has Options::control".into()))
            }
        };
        if result.is_err() {
            *lock(&self.topics) = old_topics;
        }
        result
    }

    fn remove(&self) -> io::Result<()> {
        let arms_probes = lock(&self.topics).iter().any(|topic| *topic != Topic::Everything);
        if arms_probes && let Err(error) = self.change_topics(Vec::clear) {
            debug!(%error, "could not disarm the probes of a consumer that is leaving");
        }
        self.consumers.catch_up();
        // The visitor is told of the end after the lock is released.
        let removed = lock(&self.consumers.registry).remove(self.id);
        match removed {
            Some(entry) => {
                self.consumers.count.fetch_sub(1, Ordering::Relaxed);
                entry.finish()
            }
            None => Ok(()),
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        // A caller who wants the visitor's error calls `finish`.
        _ = self.remove();
    }
}
