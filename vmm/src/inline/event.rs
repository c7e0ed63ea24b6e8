//! The events that the rings deliver.

use super::{Batch, RecipeId};
use crate::VirtAddr;
use crate::arch::trap::SITE_LEN;

/// The part of an event that only a function's entry has, or a probe inside a function.
#[derive(Clone, Copy, Debug)]
pub struct FunctionEntry {
    /// The address of the probe.
    pub site: VirtAddr,
    /// The address that the frame's slot held.
    pub return_address: VirtAddr,
    /// The value of the variable at [`super::PerCpu::sample`].
    pub per_cpu_sample: u32,
}

impl FunctionEntry {
    /// Decodes the fields of a [`super::format::Unit`]. Returns `None` if the event is an exit.
    #[inline(always)]
    pub(super) fn decode(sample_and_site: u64, return_and_tag: u64) -> Option<Self> {
        // The kernel's text is in the top 2 GiB, so the low half of an address determines the rest.
        let sign_extend = |half: u64| VirtAddr(i64::from(half as i32).cast_unsigned());
        (sample_and_site != 0).then_some(Self {
            site: sign_extend(sample_and_site >> 32) - SITE_LEN,
            return_address: sign_extend(return_and_tag),
            per_cpu_sample: sample_and_site as u32,
        })
    }

    /// One number that identifies the pair of site and return address.
    #[inline(always)]
    pub fn key(self) -> u64 {
        self.site.0 << 32 | u64::from(self.return_address.0 as u32)
    }
}

/// One hit of an inline probe.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// The vCPU that hit the probe.
    pub cpu: u16,
    /// Nanoseconds since the epoch. This is never less than the time of the previous event.
    pub time: u64,
    /// The address of the frame's return address.
    pub slot: VirtAddr,
    /// The details of an entry, or `None` for an exit.
    pub entry: Option<FunctionEntry>,
    /// The probe's recipe.
    pub recipe: RecipeId,
    /// The words that the recipe fetched.
    pub words: &'a [u64],
    /// The words that its programs emitted, and up to three more that mean nothing.
    pub emitted: &'a [u64],
    /// The vCPU's context, if that has been recorded since its last event.
    pub context: Option<&'a [u64]>,
}

/// Receives what is in the rings.
pub trait Drain {
    /// Receives one event. Events come in the order of their times, across all vCPUs that this drain is for.
    fn event(&mut self, event: &Event<'_>);
    /// May consume the first events of `batch`, which then do not come to [`Self::event`].
    fn batch(&mut self, batch: &mut Batch<'_>);
    /// Reports that so many units of this vCPU's ring were invalid, because the guest has written to it.
    fn corrupted(&mut self, cpu: u16, units: u64);
}
