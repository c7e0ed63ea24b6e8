//! Chooses a source of branch records that works on this host.

use std::io::Write;

use guestgraph_bts::Source;
use guestgraph_wording::reword;

use super::notify;
use crate::Error;
use crate::plan::Plan;

/// Tries a source on this host, and says why it does not work.
pub type SourceCheck<'a> = &'a (dyn Fn(Source) -> Result<(), Error> + Sync);

/// The hardware that sees the guest's branches, best first. Single-stepping is the last resort.
const GUEST_HARDWARE: [Source; 2] = [Source::Pt, Source::Lbr];

pub struct Sources<'a> {
    plan: &'a Plan,
    try_source: SourceCheck<'a>,
    /// The sources that have worked, which are not tried again.
    working: Vec<Source>,
    /// The best source, once it has been looked for.
    best: Option<Source>,
}

impl<'a> Sources<'a> {
    pub fn new(plan: &'a Plan, try_source: SourceCheck<'a>) -> Self {
        Self { plan, try_source, working: Vec::new(), best: None }
    }

    fn check(&mut self, source: Source) -> Result<(), Error> {
        if source == Source::Lbr && self.plan.qemu.is_none() && !self.plan.may_have_breakpoints() {
            return Err(Error::lbr_needs_breakpoints());
        }
        if !self.working.contains(&source) {
            (self.try_source)(source)?;
            self.working.push(source);
        }
        Ok(())
    }

    /// Returns `wanted` if it works. If none is wanted, returns the best source that works and sees the guest.
    pub fn choose(&mut self, wanted: Option<Source>) -> Result<Source, Error> {
        let source = match wanted.or(self.best) {
            Some(source) => source,
            None => GUEST_HARDWARE.into_iter().find(|&source| self.check(source).is_ok()).unwrap_or(Source::Step),
        };
        self.check(source)?;
        if wanted.is_none() {
            self.best = Some(source);
        }
        Ok(source)
    }

    /// Returns the source that the run starts with, if it has one.
    pub fn choose_for_launch(&mut self, notices: &mut dyn Write) -> Result<Option<Source>, Error> {
        let Some(branches) = &self.plan.branches else { return Ok(None) };
        let source = self.choose(branches.source)?;
        if branches.source.is_none() {
            notify(notices, &format!("{} picked {source}", reword("`Options::branches` with no source")));
        }
        let is_slow = source == Source::Step && self.plan.qemu.is_none();
        if is_slow && self.plan.tracing.as_ref().is_some_and(|tracing| !tracing.probes.is_focused()) {
            let warning = reword(
                "stepping every instruction, which slows the guest thousands of times; \
                 `Filter::roots` on a probed function steps only inside it",
            );
            notify(notices, warning);
        }
        Ok(Some(source))
    }
}
