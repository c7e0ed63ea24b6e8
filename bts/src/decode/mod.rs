//! The hardware's formats, apart from any hardware.

mod flow;
mod packet;
mod sample;
mod stitch;
mod timing;

pub use flow::Flow;
pub use packet::{Ip, Packet};
pub use sample::branch_stack;
pub(crate) use stitch::LBR_DEPTH_LIMIT;
pub use stitch::{LbrEntry, Stitcher};
pub use timing::PtClock;
