//! Runs and times commands in a temporary directory.

use std::process::{Command, Stdio};
use std::time::Instant;

use serde::Deserialize;

const BINARY: &str = env!("CARGO_BIN_EXE_guestgraph");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// A working directory that holds the workloads, and Debian's Linux 6.12 as `vmlinuz`.
pub struct Workdir(tempfile::TempDir);

/// What one run of a command took.
pub struct Usage {
    pub seconds: f64,
    pub peak_megabytes: f64,
}

/// The fields of `guestgraph info --json` that the figures use.
#[derive(Deserialize)]
pub struct TraceInfo {
    pub calls: f64,
    pub vm_exits: f64,
    pub bytes: f64,
    pub tasks: u64,
    pub recording_began_ns: Option<u64>,
    pub end_ns: u64,
    lost: u64,
    truncated: bool,
}

impl Workdir {
    pub fn new() -> Self {
        let workdir = Self(tempfile::tempdir().unwrap());
        workdir.shell(&format!(
            "cp -r '{REPOSITORY}'/benches/figures/programs/* .
             gcc -O2 -Wall -Wextra -Werror -static load.c -o load
             ln -s \"${{XDG_CACHE_HOME:-$HOME/.cache}}/guestgraph/kernels/6.12/vmlinuz\" ."
        ));
        workdir
    }

    pub fn contains(&self, file_name: &str) -> bool {
        self.0.path().join(file_name).exists()
    }

    /// Prepares a shell script in which `$G` is guestgraph.
    pub fn command(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.0).env("G", BINARY).args(["-ec", script]);
        shell
    }

    /// Runs such a script, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        let output = self.command(script).stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a command with its output discarded, and returns what that took.
    pub fn time(&self, command: &str) -> Usage {
        let start = Instant::now();
        let peak_kib = self.shell(&format!("/usr/bin/time -o peak -f %M {command} >/dev/null; cat peak"));
        let seconds = start.elapsed().as_secs_f64();
        Usage { seconds, peak_megabytes: peak_kib.trim().parse::<f64>().unwrap() * 1024.0 / 1e6 }
    }

    /// Describes a trace, after checking that it is complete.
    pub fn info(&self, trace: &str) -> TraceInfo {
        let info: TraceInfo = serde_json::from_str(&self.shell(&format!("$G info --json {trace}"))).unwrap();
        assert_eq!(info.lost, 0);
        assert!(!info.truncated);
        info
    }
}
