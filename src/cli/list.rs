//! `guestgraph list` prints the functions or the events that can be traced in a kernel.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use guestgraph::TraceableSite;
use guestgraph::graph::text::printable;

use super::{say, values};

#[derive(clap::Args)]
pub struct Args {
    /// A bzImage, an ELF vmlinux, an arm64 Image, or builtin
    #[arg(short, long)]
    kernel: PathBuf,
    /// Add the functions in init text, which is freed after boot
    #[arg(long)]
    boot: bool,
    /// List the events that -e can record instead
    #[arg(long, conflicts_with = "boot")]
    events: bool,
    /// Add each function's address, and what tells it from others of its name
    #[arg(long, conflicts_with = "events")]
    long: bool,
    /// The vmlinux or the unpacked debug package that has the kernel's DWARF, for patterns such as '@fs/ext4/*'
    #[arg(long, value_name = "FILE", conflicts_with = "events")]
    debug_info: Option<PathBuf>,
    /// Add the functions that have no mcount site, as `record --all-functions` does
    #[arg(long, conflicts_with = "events")]
    all_functions: bool,
    /// List the functions that cannot be traced instead, each with the reason
    #[arg(long, conflicts_with_all = ["events", "long", "debug_info"])]
    untraceable: bool,
    /// List only those that match
    #[arg(value_name = "GLOB", value_parser = values::patterns)]
    patterns: Vec<Vec<String>>,
}

fn describe(TraceableSite { name, sympos, address, neighbour, .. }: TraceableSite) -> String {
    let sympos = sympos.map(|sympos| format!("#{sympos}")).unwrap_or_default();
    let neighbour = neighbour.map(|neighbour| format!(" (beside {neighbour})")).unwrap_or_default();
    format!("{address:016x} {name}{sympos}{neighbour}")
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let patterns = args.patterns.concat();
    let mut options = guestgraph::Options::new(&args.kernel);
    (options.boot, options.all_functions) = (args.boot, args.all_functions);
    options.debug_info = args.debug_info.clone();
    let names = if args.events {
        guestgraph::traceable_events(&args.kernel, &patterns)?
    } else if args.untraceable {
        let functions = guestgraph::untraceable_functions(&options, &patterns)?;
        functions.iter().map(|function| format!("{} {}", function.name, function.reason)).collect()
    } else {
        let sites = guestgraph::traceable_sites_with(&options, &patterns)?;
        let is_typed = |site: &&TraceableSite| site.sympos.is_some() && patterns.contains(&site.name);
        if let Some(TraceableSite { name, .. }) = sites.iter().find(is_typed).filter(|_| !args.long) {
            say(format_args!("several functions are named {name}; --long tells them apart, and '{name}#N' picks one"));
        }
        sites.into_iter().map(|site| if args.long { describe(site) } else { site.name }).collect()
    };
    let mut out = BufWriter::new(io::stdout().lock());
    for name in &names {
        writeln!(out, "{}", printable(name))?;
    }
    Ok(out.flush()?)
}
