//! Single-stepping. The VMM does that, and reports each branch as it is taken, so there is nothing to fetch.

use super::{Context, Feed};
use crate::{Error, Source};

pub struct Step;

impl Step {
    pub fn open(context: Context<'_>) -> Result<Self, Error> {
        context.vcpu.set_stepping(false).map(|()| Self).map_err(|cause| Error::lacking(Source::Step, cause))
    }
}

impl Feed for Step {
    fn set_focus(&mut self, context: Context<'_>, focused: bool) {
        // It fails only where it cannot be done at all, which `open` has ruled out.
        _ = context.vcpu.set_stepping(focused);
    }
}
