//! Branch tracers for a vCPU, each a handle over a buffer that its caller allocated.
//!
//! ```
//! use guestgraph_bts::{Buffer, Error, Mode, Record, Source, Tracers};
//!
//! fn last_branches(vcpu: &Tracers, run_guest: impl FnOnce()) -> Result<Vec<Record>, Error> {
//!     let handle = vcpu.request(Source::Step, Buffer::new(1024), Mode::Overwrite)?;
//!     run_guest();
//!     handle.pause();
//!     Ok(handle.read().collect())
//! }
//! ```
//!
//! A VMM makes one [`Tracers`] for each vCPU, gives it the means to reach that [`Vcpu`], and tells it of exits. Nothing
//! allocates between a handle's request and its release.

mod arch;
mod buffer;
pub mod decode;
mod error;
mod handle;
mod perf;
mod record;
mod source;
mod tracers;
mod vcpu;

pub use buffer::{Buffer, Counts, Mode};
pub use error::{Error, Refused};
pub use guestgraph_graph::branch::{Cause, Gap, Source, Transfer};
pub use handle::Handle;
pub use record::{Branch, Record};
pub use tracers::{Occasion, Tracers};
pub use vcpu::{Code, Vcpu};
