//! Seeing returns without exit sites: a frame's return address is swapped for a trap's, and kept on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Vcpu, VirtAddr};

/// Bounds what a guest can make the host keep, by abandoning frames at ever new addresses.
const MOST_KEPT: usize = 1 << 20;

#[derive(Default)]
pub struct SwappedReturns {
    pub stub: Option<VirtAddr>,
    /// By slot. No two live frames share one, whatever their tasks, so getting the guest back to the right place does
    /// not depend on telling its tasks apart.
    real: BTreeMap<VirtAddr, VirtAddr>,
}

impl SwappedReturns {
    /// Where the frame returns to, given what its slot holds. After a tail call that is the stub already.
    #[inline]
    pub fn real(&self, slot: VirtAddr, found: VirtAddr) -> VirtAddr {
        if self.stub == Some(found) { self.real.get(&slot).copied().unwrap_or(found) } else { found }
    }

    pub fn swap(&mut self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> Option<()> {
        let (stub, found) = (self.stub?, VirtAddr(vcpu.read_word(slot)?));
        if found != stub {
            (self.real.len() < MOST_KEPT).then_some(())?;
            vcpu.write(slot, &stub.0.to_le_bytes())?;
            self.real.insert(slot, found);
        }
        Some(())
    }

    /// Sends a vCPU that has returned to the stub on its way.
    pub fn resume(&mut self, vcpu: &mut Vcpu<'_>) -> Option<()> {
        let slot = VirtAddr(vcpu.regs.rsp.wrapping_sub(8));
        self.real.remove(&slot).map(|real| vcpu.jump(real))
    }

    pub fn forget(&mut self, stack: Range<VirtAddr>) {
        if !stack.is_empty() {
            self.real.extract_if(stack, |_, _| true).for_each(drop);
        }
    }
}
