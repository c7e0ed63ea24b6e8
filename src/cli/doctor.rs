//! `guestgraph doctor` prints what this machine can do, and what a kernel supports.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::doctor::{self, Check};
use guestgraph::selftest::{self, Verdict};

/// The width of the column that holds `ok` or `no`.
const VERDICT_WIDTH: usize = 4;
/// The machine's checks are printed as they finish, so the width of their names cannot be measured first.
const MACHINE_NAME_WIDTH: usize = 15;
const COLUMN_GAP: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Also show what this kernel supports, and the config option for each thing that it lacks
    #[arg(short, long)]
    kernel: Option<PathBuf>,
    /// Instead, check each engine and each branch source on this machine's own hardware, for a bug report. The status is 1 if
    /// one of them gives a wrong result
    #[arg(long, conflicts_with_all = ["kernel", "host_kernel"])]
    selftest: bool,
    /// Print one JSON object, with {ok, reason, fix} for each check
    #[arg(long)]
    json: bool,
    /// The kernel to try the emulated host with
    #[arg(long, value_name = "FILE")]
    host_kernel: Option<PathBuf>,
}

/// Prints the report. The command succeeds whatever that says, unless it is of the self-test.
pub fn run(args: &Args) -> anyhow::Result<u8> {
    if args.selftest {
        return run_selftest(args.json);
    }
    report(args).map(|()| 0)
}

fn run_selftest(as_json: bool) -> anyhow::Result<u8> {
    let (mut out, machine, mut parts) = (io::stdout(), selftest::machine(), Vec::new());
    for (label, value) in machine.iter().filter(|_| !as_json) {
        writeln!(out, "{label:<MACHINE_NAME_WIDTH$}{value}")?;
    }
    for part in selftest::run() {
        let verdict = match part.verdict {
            Verdict::Passed => "passed",
            Verdict::Skipped => "skipped",
            _ => "FAILED",
        };
        if !as_json {
            writeln!(out, "{verdict:<MACHINE_NAME_WIDTH$}{}: {}", part.name, part.detail)?;
        }
        parts.push(part);
    }
    if as_json {
        writeln!(out, "{:#}", serde_json::json!({ "machine": BTreeMap::from_iter(machine), "tests": parts }))?;
    }
    Ok(parts.iter().any(|part| part.verdict == Verdict::Failed).into())
}

fn report(args: &Args) -> anyhow::Result<()> {
    let kernel_checks = match &args.kernel {
        Some(kernel) => doctor::kernel_checks(kernel)?,
        None => Vec::new(),
    };
    let machine_checks = doctor::checks(args.host_kernel.as_deref());
    let mut out = io::stdout();
    if args.json {
        let checks = kernel_checks.into_iter().chain(machine_checks);
        let by_name: BTreeMap<_, _> = checks.map(|check| (check.name, check)).collect();
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&by_name)?)?);
    }
    if let Some(longest_name) = kernel_checks.iter().map(|check| check.name.len()).max() {
        writeln!(out, "The kernel:")?;
        for check in &kernel_checks {
            write_check(&mut out, check, longest_name + COLUMN_GAP)?;
        }
        writeln!(out, "\nThis machine:")?;
    }
    for check in machine_checks {
        write_check(&mut out, &check, MACHINE_NAME_WIDTH)?;
    }
    Ok(())
}

fn write_check(out: &mut impl Write, check: &Check, name_width: usize) -> io::Result<()> {
    let verdict = if check.ok { "ok" } else { "no" };
    writeln!(out, "{verdict:<VERDICT_WIDTH$}{:<name_width$}{}", check.name, check.reason)?;
    if let Some(fix) = &check.fix {
        writeln!(out, "{:indent$}fix: {fix}", "", indent = VERDICT_WIDTH + name_width)?;
    }
    Ok(())
}
