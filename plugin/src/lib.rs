//! The TCG plugin through which guestgraph probes a guest that QEMU emulates, and what it shares with the recorder.
//!
//! As QEMU translates a block, the plugin asks for a callback on each instruction that has a probe, and on each return. A
//! callback is conditional on a word for its probe, so arming one takes no new translation. It appends a record to its
//! vCPU's [`ring`], or else stops the vCPU until the recorder answers, as the [`protocol`] describes.
//!
//! Both processes map the guest's RAM, and walk its page tables by themselves. QEMU's own way to read memory works only on a
//! vCPU's thread, finds only what is in the TLB of some CPUs, and would read the registers of devices too.
//!
//! This crate knows CPUs and their page tables, but no symbol and no structure of the guest's.

pub mod arch;
mod clock;
#[cfg(feature = "library")]
mod library;
mod memory;
mod probed;
pub mod protocol;
pub mod ring;

pub use arch::{Cpu, Mmu, Registers};
pub use clock::{Clock, now};
pub use memory::{AddressSpace, Ram, RamRegion};
pub use probed::Probed;
