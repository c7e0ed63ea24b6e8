//! The native host: this machine's own KVM, used from this process.

use guestgraph_graph::Store;
use guestgraph_vmm::{Host, Speed};
use tracing::debug;

use crate::control::Inbox;
use crate::plan::Plan;
use crate::session::kvm::{self as session, SessionHost};
use crate::{Error, Outcome, Streams, trial};

/// This machine's KVM, open and timed.
pub struct NativeHost {
    pub kvm: Host,
    pub speed: Speed,
}

impl NativeHost {
    /// Opens the KVM device, and measures how fast it runs a guest.
    pub fn open() -> Result<Self, Error> {
        let kvm = Host::open()?;
        let speed = kvm.measure()?;
        debug!(device = %Host::path().display(), mips = speed.mips.round(), exit = ?speed.exit, "measured KVM");
        Ok(Self { kvm, speed })
    }

    /// Says why this KVM is too slow for Linux, if it is.
    pub fn too_slow_for_linux(&self) -> Option<String> {
        if self.speed.runs_linux() { None } else { Some(too_slow(self.speed)) }
    }

    /// Runs `plan` to its end. The trace goes to `store`.
    pub fn run(
        &self,
        plan: &Plan,
        store: impl Store + 'static,
        streams: Streams,
        inbox: Option<&Inbox>,
    ) -> Result<Outcome, Error> {
        let check_source = |source| trial::check(source, &self.kvm, self.speed);
        let host = SessionHost { kvm: &self.kvm, speed: self.speed, check_source: &check_source };
        session::run(plan, host, store, streams, inbox)
    }
}

pub fn too_slow(speed: Speed) -> String {
    format!("{} runs guest kernels at {:.1} MIPS, which is too slow for Linux", Host::path().display(), speed.mips)
}
