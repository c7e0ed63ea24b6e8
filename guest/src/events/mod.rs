//! Where a kernel's events come from: its tracepoints, and its system calls.
//!
//! A tracepoint is a branch that is patched in when it is on, to code that loads its list of callbacks and, unless that is
//! empty, puts the arguments in place and calls them. A tracer forces the branch with a [`Switch`] and probes the load at a
//! [`TracepointSite`]. The guest's list stays empty, so the guest never gets as far as the arguments. The site therefore says
//! how to compute them, which is read from the instructions that would have done it.
//!
//! A kernel that has no static calls leaves all that to the tracepoint's iterator, which it calls with the arguments in place.
//! The entry of that function is then the tracepoint's site, except where the compiler has inlined it.

mod sites;
mod syscalls;
mod tracepoints;

use serde::{Deserialize, Serialize};

pub use self::sites::{Probes, Switch, TracepointSite};
pub(crate) use self::sites::{Targets, TracepointBranch, find_probes};
pub(crate) use self::syscalls::find_exits as find_syscall_exits;
pub use self::syscalls::{Abi, Syscall, SyscallEntry, SyscallParameter, Syscalls};
pub(crate) use self::tracepoints::Layout;
pub use self::tracepoints::{Tracepoint, Tracepoints};

/// The event at the start of every system call. Its tracepoint depends on a flag in each task, so it has probes of its own.
pub const SYS_ENTER: &str = "raw_syscalls:sys_enter";
/// The event at the end of every system call, for which the same holds.
pub const SYS_EXIT: &str = "raw_syscalls:sys_exit";

/// The names of the events at the start and at the end of the system call that the kernel's source calls `name`.
pub fn syscall_events(name: &str) -> [String; 2] {
    ["enter", "exit"].map(|edge| format!("syscalls:sys_{edge}_{name}"))
}

/// The events that a kernel's capabilities are reported for one by one.
pub(crate) const REPORTED: [&str; 14] = [
    "sched:sched_switch",
    "sched:sched_waking",
    "sched:sched_wakeup",
    "sched:sched_process_fork",
    "sched:sched_process_exec",
    "sched:sched_process_exit",
    "irq:irq_handler_entry",
    "irq:irq_handler_exit",
    SYS_ENTER,
    SYS_EXIT,
    "irq:softirq_entry",
    "irq:softirq_exit",
    "irq:softirq_raise",
    "module:module_load",
];

/// An instruction in the middle of a function that a probe can stand in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InnerSite {
    /// The instruction's address.
    pub address: u64,
    /// The instruction's length in bytes.
    pub len: u8,
}

impl InnerSite {
    pub(crate) fn extent(self) -> std::ops::Range<u64> {
        self.address..self.address + u64::from(self.len)
    }
}
