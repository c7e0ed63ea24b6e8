//! Each hardware source on this machine's own CPU.

use std::time::Duration;

use guestgraph::bts::Source;
use guestgraph::graph::info::Info;
use guestgraph::graph::{Selection, Trace, jsonl};
use guestgraph::{Branches, Error, HostChoice, Options, Recording, Streams};
use libtest_mimic::{Completion, Trial};

pub fn trials() -> Vec<Trial> {
    let trial = |source: Source| {
        let name = format!("hardware::{}_records_a_known_pattern", source.name().replace('-', "_"));
        Trial::ignorable_test(name, move || match record(source) {
            // A source that starts and then records the wrong thing is not one that is missing.
            Err(Error::Lacking { reason, .. }) if may_skip() && !reason.contains("it starts, but") => {
                Ok(Completion::ignored_with(reason))
            }
            result => Ok(result.map(|()| Completion::Completed)?),
        })
    };
    [Source::Lbr, Source::Pt, Source::Bts, Source::HostLbr].map(trial).into()
}

fn may_skip() -> bool {
    std::env::var_os("GUESTGRAPH_HARDWARE").is_none()
}

fn record(source: Source) -> Result<(), Error> {
    let (mut options, mut branches) = (Options::new("builtin:pattern"), Branches::default());
    branches.source = Some(source);
    (options.branches, options.host) = (Some(branches), HostChoice::Native);
    (options.cpus, options.timeout) = (Some(1), Some(Duration::from_secs(400)));
    options.filter.roots.push("scenario_pattern".into());
    let file = tempfile::NamedTempFile::new().unwrap();
    Recording::prepare(&options)?.run(Streams::new(file.reopen().unwrap()))?;

    let (trace, mut calls) = (Trace::open(file.path()).unwrap(), Vec::new());
    let counts = Info::of(&trace, false).unwrap().counts;
    assert!(counts.branches > 0 && counts.branch_sources.contains(&source));
    jsonl::write(&trace, &Selection::default(), &mut calls).unwrap();
    let zigs = String::from_utf8(calls).unwrap().matches(r#""fn":"lib_zig""#).count();
    let check = guestgraph::doctor::checks(None).find(|check| check.name == source.name()).unwrap();
    assert!(check.ok, "{}", check.reason);
    // AMD's record is one branch deep.
    assert_eq!(zigs, if source.sees_guest() && !check.reason.contains("last branch") { 2 } else { 0 });
    Ok(())
}
