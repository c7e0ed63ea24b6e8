//! Running things, and summing up their times.

use std::process::{Command, Stdio};

pub const BINARY: &str = env!("CARGO_BIN_EXE_guestgraph");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// A working directory, with the programs and Debian's 6.12 as `vmlinuz`.
pub struct Desk(tempfile::TempDir);

impl Desk {
    pub fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.shell(&format!(
            "cp '{REPOSITORY}'/benches/figures/programs/* .; gcc -O2 -Wall -Wextra -Werror -static load.c -o load
             ln -s \"${{XDG_CACHE_HOME:-$HOME/.cache}}/guestgraph/kernels/6.12/vmlinuz\" ."
        ));
        desk
    }

    /// Runs a line of shell, in which `$G` is guestgraph, and gives its output.
    pub fn shell(&self, line: &str) -> String {
        let mut shell = Command::new("sh");
        let output =
            shell.current_dir(&self.0).env("G", BINARY).args(["-ec", line]).stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{line}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The seconds and the peak megabytes of a command whose output is dropped.
    pub fn time(&self, command: &str) -> (f64, f64) {
        let start = std::time::Instant::now();
        let kib = self.shell(&format!("/usr/bin/time -o peak -f %M {command} >/dev/null; cat peak"));
        (start.elapsed().as_secs_f64(), kib.trim().parse::<f64>().unwrap() * 1024.0 / 1e6)
    }

    /// These numbers from a trace's `info`.
    pub fn info<const N: usize>(&self, trace: &str, fields: [&str; N]) -> [f64; N] {
        let info: serde_json::Value = serde_json::from_str(&self.shell(&format!("$G info --json {trace}"))).unwrap();
        assert_eq!((&info["lost"], &info["truncated"]), (&0.into(), &false.into()));
        fields.map(|field| info[field].as_f64().unwrap())
    }
}

/// Measurements of one thing.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self(self.0.iter().copied().map(change).collect())
    }

    /// To about three digits.
    pub fn show(&self, unit: &str) -> String {
        let decimals = [100.0, 10.0].iter().filter(|&&bound| self.median().abs() < bound).count();
        let [least, most] = [f64::min, f64::max].map(|pick| self.0.iter().copied().reduce(pick).unwrap());
        let range = if least == most { String::new() } else { format!(" ({least:.decimals$} to {most:.decimals$})") };
        format!("{:.decimals$} {unit}{range}", self.median())
    }
}

/// Prints a row of the table.
pub fn compare(what: &str, unit: &str, ours: &Samples, peer: &str, theirs: &Samples) {
    let ratio = ours.median() / theirs.median();
    println!("| {what} | {} | {peer}: {} | {ratio:.3} |", ours.show(unit), theirs.show(unit));
}
