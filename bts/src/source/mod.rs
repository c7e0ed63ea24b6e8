//! The sources, behind one interface.

mod bts;
mod host_lbr;
mod lbr;
mod pt;
mod step;

use std::time::Instant;

use guestgraph_graph::Nanos;

use crate::{Error, Occasion, Record, Source, Vcpu, arch};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub vcpu: &'a dyn Vcpu,
    pub epoch: Instant,
}

impl Context<'_> {
    pub fn now(self) -> Nanos {
        self.epoch.elapsed().into()
    }
}

/// A source that is open on one vCPU. It starts inactive, and is made so again before it is dropped.
#[expect(unused_variables, reason = "the names document the parameters")]
pub trait Feed: Send {
    fn set_active(&mut self, context: Context<'_>, active: bool) {}
    /// Whether it is active, and the vCPU is doing something of interest too.
    fn set_focus(&mut self, context: Context<'_>, focused: bool) {}
    /// Takes what the hardware holds, for [`Self::next`] to give out.
    fn fetch(&mut self, context: Context<'_>, occasion: Occasion) {}
    fn next(&mut self, context: Context<'_>) -> Option<Record> {
        None
    }
    /// The VMM has carried out a branch to `address`.
    fn expect_at(&mut self, address: u64) {}
    /// Whether it has to do something on the vCPU's own thread before it is dropped.
    fn must_retire(&self) -> bool {
        false
    }
    fn retire(&mut self, context: Context<'_>) {}
}

/// `bytes` is a fitting size for any ring that the source needs.
pub fn open(source: Source, context: Context<'_>, bytes: usize) -> Result<Box<dyn Feed>, Error> {
    arch::prepare_decoder();
    Ok(match source {
        Source::Step => Box::new(step::Step::open(context)?),
        Source::Lbr => Box::new(lbr::Lbr::open(context)?),
        Source::Pt => Box::new(pt::Pt::open(context, bytes)?),
        Source::Bts => Box::new(bts::Bts::open(context, bytes)?),
        Source::HostLbr => Box::new(host_lbr::HostLbr::open(context, bytes)?),
        other => return Err(Error::lacking(other, "this release cannot record it")),
    })
}
