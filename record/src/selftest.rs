//! Runs each engine and each branch source on this machine's own hardware, against what the built-in kernel's source says that
//! it does.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use guestgraph_bts::Source;
use guestgraph_graph::{Call, Close, End, Ending, MemoryFile, Selection, Symbols, TaskId, Trace, Visitor, walk};
use serde::Serialize;

use crate::native::NativeHost;
use crate::trial::{self, Pattern};
use crate::{Branches, Engine, Error, HostChoice, Options, Recording, Streams};

const TIMEOUT: Duration = Duration::from_secs(120);
/// The scenario `calls` has workers with these pids. Each works this many rounds, which count from its pid.
const WORKERS: std::ops::Range<u32> = 2..8;
const ROUNDS: u32 = 3;

/// How one part of the self-test has come out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It gave the known truth.
    Passed,
    /// It ran, and gave something else.
    Failed,
    /// This machine does not have what it takes.
    Skipped,
}

/// One part of the self-test.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTest {
    /// The engine or the branch source, and what was asked of it.
    pub name: &'static str,
    /// How it has come out.
    pub verdict: Verdict,
    /// What was seen, or why nothing was.
    pub detail: String,
}

/// Describes this machine for a bug report, as pairs of a label and a value.
pub fn machine() -> Vec<(&'static str, String)> {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(label, _)| label.trim() == name).map_or("?", |(_, value)| value.trim())
    };
    let [name, family, model, stepping] = ["model name", "cpu family", "model", "stepping"].map(field);
    let is_virtual = field("flags").split(' ').any(|flag| flag == "hypervisor");
    let place = if is_virtual { ", itself in a virtual machine" } else { "" };
    let kvm = NativeHost::open().map_or_else(
        |error| error.into_reason_and_fix().0,
        |host| {
            format!(
                "{:.0} MIPS or more in a guest's kernel, and {:.1?} for a VM exit",
                host.speed.mips, host.speed.exit
            )
        },
    );
    vec![
        ("guestgraph", env!("CARGO_PKG_VERSION").into()),
        ("cpu", format!("{name} (family {family}, model {model}, stepping {stepping}){place}")),
        ("linux", rustix::system::uname().release().to_string_lossy().into()),
        ("kvm", kvm),
    ]
}

/// Runs every part, each when the iterator gets to it. None uses the emulated host, which says nothing of the hardware.
pub fn run() -> impl Iterator<Item = SelfTest> {
    type Check = fn(&NativeHost) -> Result<Pattern, Error>;
    let parts: [(_, Check); 9] = [
        ("breakpoint", |_| check_graph(Engine::Breakpoint, false, None)),
        ("breakpoint, no sites", |_| check_graph(Engine::Breakpoint, true, None)),
        ("inline", |_| check_graph(Engine::Inline, false, None)),
        ("inline, no sites", |_| check_graph(Engine::Inline, true, None)),
        ("step", |host| check_source(host, Source::Step)),
        ("lbr", |host| check_source(host, Source::Lbr)),
        ("pt", |host| check_source(host, Source::Pt)),
        ("bts", |host| check_source(host, Source::Bts)),
        ("host-lbr", |host| check_source(host, Source::HostLbr)),
    ];
    parts.into_iter().map(|(name, check)| {
        let (verdict, detail) = match NativeHost::open().and_then(|host| check(&host)) {
            Ok(Pattern::Right(detail)) => (Verdict::Passed, detail),
            Ok(Pattern::Wrong(detail)) => (Verdict::Failed, detail),
            Err(error) => (Verdict::Skipped, error.into_reason_and_fix().0),
        };
        SelfTest { name, verdict, detail }
    })
}

fn check_source(host: &NativeHost, source: Source) -> Result<Pattern, Error> {
    match trial::record_pattern(source, &host.kvm, host.speed)? {
        // Stepping has to follow tasks through preemption too, which the hardware's sources leave to probes.
        Pattern::Right(_) if source == Source::Step => check_graph(Engine::Breakpoint, false, Some(source)),
        pattern => Ok(pattern),
    }
}

/// Records workers that are preempted and that migrate, and compares the calls of each with those in the source.
fn check_graph(engine: Engine, all_functions: bool, source: Option<Source>) -> Result<Pattern, Error> {
    let mut options = Options::new("builtin:calls");
    options.filter.roots = ["hanoi", "is_even", "square_next", "count_down"].map(String::from).into();
    (options.host, options.engine, options.all_functions) = (HostChoice::Native, engine, all_functions);
    options.timeout = Some(TIMEOUT);
    options.branches = source.map(|source| Branches { source: Some(source), ..Branches::default() });
    let (recording, file) = (Recording::prepare(&options)?, MemoryFile::default());
    let end = match recording.run(Streams::new(file.clone())) {
        Ok(outcome) => outcome.summary.end,
        Err(error @ (Error::Lacking { .. } | Error::Branches(_))) => return Err(error),
        Err(error) => return Ok(Pattern::Wrong(error.into_reason_and_fix().0)),
    };

    let mut found = Outlines::default();
    let outside_interrupts = Selection { no_irqs: true, ..Selection::default() };
    if let Err(error) = Trace::from_bytes(file.to_vec()).and_then(|trace| walk(&trace, &outside_interrupts, &mut found))
    {
        return Ok(Pattern::Wrong(format!("its trace cannot be read: {error}")));
    }
    Ok(match compare(found.whole, all_functions || source.is_some()) {
        Ok(count) if end == End::Poweroff => {
            Pattern::Right(format!("{count} trees of calls on 2 vCPUs are as the source has them"))
        }
        Ok(_) => Pattern::Wrong(format!("the built-in kernel ended with '{}'", end.name())),
        Err(difference) => Pattern::Wrong(difference),
    })
}

/// Returns how many outermost calls there are, or else the first difference.
fn compare(mut found: Vec<(Option<u32>, String)>, sees_siteless: bool) -> Result<usize, String> {
    let rounds = WORKERS.flat_map(|pid| (pid..pid + ROUNDS).map(move |round| (pid, round)));
    let mut count = 0;
    for (pid, round) in rounds {
        let square_next = if sees_siteless { "square_next(lib_apply(square()))" } else { "square_next(square())" };
        for tree in [hanoi(2 + round % 2), parity(3 + round % 4, true), square_next.into(), count_down(2)] {
            // A kernel that gcc could not give BTF has no pids.
            let index =
                found.iter().position(|(owner, outline)| owner.is_none_or(|owner| owner == pid) && *outline == tree);
            found.remove(index.ok_or_else(|| format!("the task {pid} lacks {tree}"))?);
            count += 1;
        }
    }
    found.first().map_or(Ok(count), |(_, outline)| Err(format!("no task should have made {outline}")))
}

fn hanoi(discs: u32) -> String {
    discs.checked_sub(1).map_or("hanoi()".into(), |rest| format!("hanoi({0}move_disc(){0})", hanoi(rest)))
}

fn parity(value: u32, is_even: bool) -> String {
    let callee = value.checked_sub(1).map(|rest| parity(rest, !is_even)).unwrap_or_default();
    format!("{}({callee})", if is_even { "is_even" } else { "is_odd" })
}

fn count_down(count: u32) -> String {
    format!("count_down({})", count.checked_sub(1).map(count_down).unwrap_or_default())
}

/// Spells each outermost call as `caller(callee()callee())`.
#[derive(Default)]
struct Outlines {
    symbols: Symbols,
    open: BTreeMap<TaskId, String>,
    /// Each with its task's pid.
    whole: Vec<(Option<u32>, String)>,
}

impl Visitor for Outlines {
    fn symbols(&mut self, symbols: &Symbols) {
        self.symbols = symbols.clone();
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        *self.open.entry(call.task).or_default() += &format!("{}(", self.symbols[call.function].name);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let outline = self.open.entry(call.task).or_default();
        *outline += if close.ending == Ending::Returned { ")" } else { "...)" };
        if call.depth == 0 {
            self.whole.push((call.identity.map(|identity| identity.pid), std::mem::take(outline)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn truth() -> Vec<(Option<u32>, String)> {
        let trees = |round: u32| {
            [hanoi(2 + round % 2), parity(3 + round % 4, true), "square_next(square())".into(), count_down(2)]
        };
        WORKERS.flat_map(|pid| (pid..pid + ROUNDS).flat_map(trees).map(move |tree| (Some(pid), tree))).collect()
    }

    #[test]
    fn a_call_that_is_missing_extra_or_in_the_wrong_task_fails() {
        assert_eq!(compare(truth(), false), Ok(72));
        assert_eq!(compare(truth()[1..].to_vec(), false), Err(format!("the task 2 lacks {}", hanoi(2))));
        let extra = [truth(), vec![(Some(2), "hanoi(...)".into())]].concat();
        assert_eq!(compare(extra, false), Err("no task should have made hanoi(...)".into()));
        let mut misplaced = truth();
        misplaced[0].0 = Some(3);
        assert!(compare(misplaced, false).is_err());
    }
}
