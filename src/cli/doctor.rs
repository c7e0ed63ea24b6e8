use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::doctor::checks;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object, with {ok, reason, fix} for each check
    #[arg(long)]
    json: bool,
    /// The kernel to try the emulated host with
    #[arg(long, value_name = "FILE")]
    host_kernel: Option<PathBuf>,
}

/// A report is a success, whatever it says.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let (checks, mut out) = (checks(args.host_kernel.as_deref()), io::stdout());
    if args.json {
        let by_name: BTreeMap<_, _> = checks.map(|check| (check.name, check)).collect();
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&by_name)?)?);
    }
    for check in checks {
        writeln!(out, "{:<4}{:<15}{}", if check.ok { "ok" } else { "no" }, check.name, check.reason)?;
        check.fix.iter().try_for_each(|fix| writeln!(out, "{:19}fix: {fix}", ""))?;
    }
    Ok(())
}
