//! What the sources need of a VMM.

use std::io;

/// A guest's instructions.
pub trait Code {
    /// Fills as much of `into` as is mapped at `address`, and says how much that is. A breakpoint reads as the
    /// instruction that it stands in for.
    fn read(&self, address: u64, into: &mut [u8]) -> usize;
}

/// One vCPU. Any thread may call these, the vCPU's own included, so none may wait for that thread.
pub trait Vcpu: Code + Send + Sync {
    /// The host's id of the thread that runs it.
    fn thread(&self) -> i32;
    /// Runs `job` while the vCPU is out of the guest.
    fn while_stopped(&self, job: &mut dyn FnMut());
    /// Has its thread call [`crate::Tracers::collect`] with [`crate::Occasion::Woken`] soon.
    fn wake(&self);
    /// Starts or stops single-stepping. The VMM reports the steps to [`crate::Tracers::moved`].
    fn set_stepping(&self, on: bool) -> io::Result<()>;
    /// Reads MSRs in order up to the first that it lacks, and says how many that was.
    fn read_msrs(&self, indices: &[u32], values: &mut [u64]) -> usize;
    /// Returns whether it took the value.
    fn write_msr(&self, index: u32, value: u64) -> bool;
}
