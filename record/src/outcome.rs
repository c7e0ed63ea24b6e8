//! The result of a run that got as far as starting its machine.

use std::path::PathBuf;

use guestgraph_graph::{End, Summary};
use serde::{Deserialize, Serialize};

/// How a run ended, and how much it recorded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The summary that ends the trace.
    pub summary: Summary,
    /// The number of calls recorded.
    pub calls: u64,
    /// The number of kernel events recorded.
    pub events: u64,
    /// The number of intervals in which some calls could not be seen.
    pub gaps: u64,
    /// The number of probe hits that could not be recorded.
    pub lost: u64,
    /// The number of calls past the depth limit.
    pub overruns: u64,
    /// The number of branches recorded.
    pub branches: u64,
    /// The number of places where branches are missing.
    pub branch_gaps: u64,
    /// The last lines of the guest's log.
    pub console_tail: Vec<String>,
    /// Whether the console showed the last of those lines.
    pub console_had_log: bool,
    /// What to do about a panic, if the console gave its cause.
    pub advice: Option<String>,
    /// What else the user should know, such as a pattern that selected nothing or a disk that was not written back.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The files that [`Options::snapshot_on`](crate::Options::snapshot_on) has saved.
    #[serde(default)]
    pub snapshots: Vec<PathBuf>,
}

impl Outcome {
    /// Returns the status that the `guestgraph` command exits with after such a run.
    pub fn exit_status(&self) -> u8 {
        let end = match self.summary.end {
            End::Kexec => self.summary.after_kexec.unwrap_or_default(),
            end => end,
        };
        match end {
            End::Exit | End::Poweroff | End::Stopped | End::Trigger => self.summary.exit_status.unwrap_or(0),
            End::Timeout => 124,
            End::Panic | End::Crash => 126,
            End::Interrupted => 130,
            _ => 125,
        }
    }
}
