//! End-to-end tests, through the binary and the public library.
//!
//! They need KVM, QEMU and the kernels that `scripts/setup` fetches. None of them skips: without those they fail.

mod builtin;
mod command;
mod control;
mod endings;
mod errors;
mod ftrace;
mod graph;
mod harness;
mod images;
mod linux;
mod listing;
mod simulated;
mod step;
mod terminal;
mod truth;
