//! A trace's metadata: the header at its start, and the summary at its end.

use serde::{Deserialize, Serialize};

/// What is known when a run begins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The probe engine: `inline`, `breakpoint`, QEMU's `plugin` or `none`.
    pub engine: String,
    /// How returns were seen: `sites` or `swap`.
    pub returns: Option<String>,
    /// Where the guest ran: `native`, `emulated` or `qemu`.
    pub host: String,
    /// The kernel as the user named it.
    pub kernel: String,
    /// What `uname -r` says in the guest.
    pub kernel_release: Option<String>,
    /// The kernel's command line.
    pub cmdline: String,
    /// The command that ran in the guest, if any.
    pub command: Vec<String>,
    /// The filter options, as they would be typed.
    pub filter: Vec<String>,
    /// Whether arguments were recorded.
    pub args: bool,
    /// Whether results were recorded.
    pub retval: bool,
    /// Whether wake-ups were recorded, without which runnable time cannot be told from blocked time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wakeups: bool,
    /// Whether each wake-up and each switch has its stack, even outside the recorded calls.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wakers: bool,
    /// Whether outermost calls were held back until they had qualified. One then comes after the later records of other tasks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held_back: bool,
    /// The number of vCPUs.
    pub cpus: u16,
    /// The maximum number of calls that one task could have open.
    pub depth_limit: usize,
}

impl Header {
    /// Returns what a reader has to know about the trace's times, if there is anything.
    pub fn time_caveat(&self) -> Option<&'static str> {
        (self.host == "qemu").then_some("durations are those of an emulated CPU, and not of real hardware")
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum End {
    /// The command finished.
    Exit,
    /// The guest powered off or rebooted.
    Poweroff,
    /// A stop request on the control socket ended the run.
    Stopped,
    /// The run had not ended: this trace is a snapshot of it.
    Snapshot,
    /// The call or the event came that the run was to stop on.
    Trigger,
    /// The time limit ran out.
    Timeout,
    /// The guest's kernel panicked.
    Panic,
    /// The guest triple-faulted.
    Crash,
    /// The guest started another kernel, which is not traced. [`Summary::after_kexec`] says how that one ended.
    Kexec,
    /// The user pressed Ctrl-C, or sent a signal to the same effect.
    Interrupted,
    /// The recorder failed, or the trace is truncated.
    #[default]
    Unknown,
}

impl End {
    /// Returns the name that the views show.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exit => "exit",
            Self::Poweroff => "poweroff",
            Self::Stopped => "stopped",
            Self::Snapshot => "snapshot",
            Self::Trigger => "trigger",
            Self::Timeout => "timeout",
            Self::Panic => "panic",
            Self::Crash => "crash",
            Self::Kexec => "kexec",
            Self::Interrupted => "interrupted",
            Self::Unknown => "unknown",
        }
    }
}

/// Where a vCPU was when recording ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Whereabouts {
    /// The vCPU's program counter, or `None` if it was not running 64-bit code or KVM had reset it.
    pub rip: Option<u64>,
    /// The program counter as `function+0x1f`, if it is in a kernel function.
    pub symbol: Option<String>,
    /// The source of the instruction there, if the trace has lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<crate::lines::Site>,
    /// Whether the vCPU was in user mode.
    pub user_mode: bool,
    /// The [`TaskId`](crate::TaskId) of the task that the vCPU was running, if that task has one.
    pub task: Option<u32>,
    /// That task's pid, where known.
    pub pid: Option<u32>,
    /// That task's name, where known.
    pub comm: Option<String>,
}

/// The call or the event that has ended a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TriggerHit {
    /// The trigger, as it was typed.
    pub text: String,
    /// The [`TaskId`](crate::TaskId) of the task that it fired in.
    pub task: u32,
    /// The real time of the call's entry, or of the event.
    pub start_ns: u64,
    /// The number of calls around it.
    pub depth: usize,
}

/// What is known only once a run is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// How the run ended.
    pub end: End,
    /// If the guest started another kernel, how that one ended. `end` is then [`End::Kexec`], or after a panic
    /// [`End::Panic`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_kexec: Option<End>,
    /// What has ended the trace, if `end` is [`End::Trigger`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<TriggerHit>,
    /// The command's exit status, or 128 plus the signal that killed it.
    pub exit_status: Option<u8>,
    /// When the run ended, counted from the guest's first instruction.
    pub end_ns: u64,
    /// When recording began, or `None` if the guest never got that far.
    pub recording_began_ns: Option<u64>,
    /// The number of VM exits that tracing caused.
    pub vm_exits: u64,
    /// Real time divided by the guest's time, while recording.
    pub clock_dilation: f64,
    /// Functions that were wanted, but whose site held code that a probe cannot replace.
    pub unprobed: Vec<String>,
    /// The number of writes by the guest to its guarded text.
    pub text_writes: u64,
    /// How many times such a write lifted a probe.
    pub probes_lifted: u64,
    /// How many branch tracers were attached during the run.
    pub branch_tracers: u64,
    /// Why a run that began with the inline engine went on with breakpoints, if it did.
    pub engine_fallback: Option<String>,
    /// The measured cost of one call's probes. The views subtract the probes' cost from durations.
    pub probe_cost_ns: u64,
    /// How many parts of the inline engine's rings were corrupt, because the guest wrote to them.
    pub spoiled: u64,
    /// The patterns for modules that no module matched.
    pub unmatched: Vec<String>,
    /// When the flight recorder's window begins, if the flight recorder dropped anything.
    pub window_began_ns: Option<u64>,
    /// Where each vCPU was at the end, by vCPU number.
    pub vcpus: Vec<Whereabouts>,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            end: End::Unknown,
            after_kexec: None,
            trigger: None,
            exit_status: None,
            end_ns: 0,
            recording_began_ns: None,
            vm_exits: 0,
            clock_dilation: 1.0,
            unprobed: Vec::new(),
            text_writes: 0,
            probes_lifted: 0,
            branch_tracers: 0,
            engine_fallback: None,
            probe_cost_ns: 0,
            spoiled: 0,
            unmatched: Vec::new(),
            window_began_ns: None,
            vcpus: Vec::new(),
        }
    }
}
