//! A minimal machine on KVM, and the means to probe the code that runs in it.
//!
//! ```no_run
//! use guestgraph_vmm::{Boot, Host, Machine, Monitor};
//!
//! struct Console;
//!
//! impl Monitor for Console {
//!     fn console(&self, byte: u8) {
//!         print!("{}", char::from(byte));
//!     }
//! }
//!
//! let kernel = std::fs::read("vmlinuz")?;
//! let boot = Boot { kernel: &kernel, initrd: &[], cmdline: "console=ttyS0 panic=-1", cpus: 2, memory: 256 << 20 };
//! let stop = Machine::new(&Host::open()?, &boot, Vec::new(), Vec::new())?.run(&Console)?;
//! println!("{stop:?}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate knows addresses and bytes. What they mean to the guest is up to the crate's user.

mod address;
pub mod arch;
mod area;
mod devices;
mod error;
pub mod fetch;
mod gate;
mod handle;
mod host;
pub mod inline;
mod machine;
mod memory;
mod monitor;
mod prefault;
pub mod probe;
mod runner;
mod slots;
mod space;
mod tripwire;
mod vcpu;
mod vm;

pub use address::{PhysAddr, VirtAddr};
pub use arch::clock::{HiddenWork, SlowClock};
pub use arch::{RegisterWrite, Trap};
pub use devices::virtio::block::Disk;
pub use devices::virtio::share::{FileServer, Share, ShareKind};
pub use error::Error;
pub use gate::{Paused, Stop};
pub use handle::{VcpuHandle, VcpuState};
pub use host::{Host, Speed};
pub use machine::{Boot, MAX_CPUS, MAX_DISKS, MAX_SHARES, Machine};
pub use monitor::{Monitor, Step};
pub use space::AddressSpace;
pub use tripwire::Tripwire;
pub use vcpu::Vcpu;
pub use vm::Vm;

/// Ignores poisoning: a panic on any of a machine's threads stops the machine, and is passed on when that is joined.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
