//! The options of `record` that catch one call among many.

use std::time::Duration;

use guestgraph::Options;

use super::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Catching a call")]
pub struct CatchingArgs {
    /// Keep only the outermost calls that took at least this long, each with all that it called
    #[arg(short, long, value_name = "TIME", value_parser = values::threshold)]
    time: Option<Duration>,
    /// Keep only the outermost calls that failed, or failed with one of these errors; this implies --retval
    #[arg(long, value_name = "ERRNO", num_args = 0..=1, require_equals = true, value_parser = values::errors)]
    errors: Option<Vec<Vec<u16>>>,
    /// Keep only the calls of tasks with these names
    #[arg(long, value_name = "GLOB", value_parser = values::names)]
    comm: Vec<Vec<String>>,
    /// Keep only the calls of CMD and of the tasks that descend from it
    #[arg(long)]
    only_cmd: bool,
    /// End the trace at such a call or event, as in 'vfs_write: retval == -EFAULT' or 'vfs_fsync: duration > 100ms'
    #[arg(long, value_name = "GLOB[:CONDITION]")]
    stop_on: Vec<String>,
    /// At each such call or event, save what led up to it as FILE.1, FILE.2 and so on
    #[arg(long, value_name = "GLOB[:CONDITION]")]
    snapshot_on: Vec<String>,
    /// Record each wait and each wake-up with its stack, which `why` needs if not every call is recorded
    #[arg(long)]
    wakers: bool,
}

impl CatchingArgs {
    pub fn apply_to(self, options: &mut Options) {
        options.keep.min_duration = self.time.unwrap_or_default().into();
        options.keep.errors_only = self.errors.is_some();
        options.keep.error_numbers = self.errors.unwrap_or_default().concat();
        options.keep.comms = self.comm.concat();
        options.keep.only_command = self.only_cmd;
        options.stop_on = self.stop_on;
        options.snapshot_on = self.snapshot_on;
        options.wakers = self.wakers;
    }
}
