//! End-to-end tests, through the binary and the public library.
//!
//! They need QEMU and the kernels that `scripts/setup` fetches, and fail rather than skip without them. On a machine
//! without KVM, run them with `scripts/test`, which moves those that need KVM into an emulated host.

mod architectures;
mod boot;
mod branch_decoders;
mod builtin;
mod capabilities;
mod command;
mod consumers;
mod control;
mod disks;
mod emulator;
mod endings;
mod endurance;
mod engines;
mod environment;
mod errors;
mod events;
mod everyday;
mod exports;
mod files;
mod ftrace;
mod graph;
mod harness;
mod host_kernel;
mod hostile;
mod images;
mod install;
mod kernels;
mod kexec;
mod library;
mod lines;
mod linux;
mod listing;
mod logging;
mod misses;
mod modules;
mod overwriting;
mod own_kernel;
mod panics;
mod process;
mod qemu;
mod readers;
mod reports;
mod self_log;
mod selftests;
mod shell;
mod simulated;
mod step;
mod strace;
mod terminal;
mod tracers;
mod truth;
mod values;
