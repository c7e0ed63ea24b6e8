//! The warnings that the guest's kernel has given, and when it began to report each.
//!
//! A kernel makes thousands of calls to print a report, and some of those come before the line that names the problem. They did
//! not lead to it, so a report begins where its task entered the first of the functions that make it.

use std::io;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::pattern::{glob, source_name};
use crate::walk::walk_spans_with_log;
use crate::{Call, Close, Error, Nanos, Note, Selection, Symbols, TaskId, Trace, Visitor, walk};

/// The functions that make a report, or print a part of one.
const REPORTERS: [&str; 17] = [
    "*printk",
    "vprintk_*",
    "report_bug*",
    "__warn",
    "warn_slowpath_fmt",
    "kasan_report*",
    "kfence_report_error",
    "kcsan_report_*",
    "kmsan_report",
    "__ubsan_handle_*",
    "print_*_bug",
    "lockdep_rcu_suspicious",
    "page_fault_oops",
    "no_context",
    "oops_begin",
    "die",
    "die_addr",
];
/// Most reports start with a rule that has one of these in it. A `WARN` prints its own message between that and its title.
const RULES: [&str; 2] = ["[ cut here ]", "========"];

/// A `WARN`, an oops, or the report of a sanitizer or of lockdep.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Warning {
    /// The line of the log that says what is wrong, without its timestamp.
    pub title: String,
    /// When the kernel began to report it, in real time.
    pub began_ns: u64,
    /// When the kernel logged the title.
    pub time_ns: u64,
    /// The vCPU that logged it. This is 0 if only the console has shown it.
    pub cpu: u16,
    /// The pid of the task that logged it, where known.
    pub pid: Option<u32>,
    /// That task's name, where known.
    pub comm: Option<String>,
}

impl Warning {
    /// Returns the warnings of `trace` in order.
    pub fn all(trace: &Trace) -> Result<Vec<Self>, Error> {
        let mut finder = Finder::default();
        if walk_spans_with_log(trace, &mut finder, Finder::forget_open_calls)? {
            return Ok(finder.found);
        }
        let mut finder = Finder::default();
        walk(trace, &Selection::everything(), &mut finder)?;
        Ok(finder.found)
    }

    /// Narrows `selection` to what came before the report. Unless it names tasks or vCPUs itself, it keeps only the task that
    /// gave the warning, or its vCPU if that was idle.
    pub fn select_calls_before(&self, selection: &mut Selection) {
        let range = selection.range.get_or_insert(Nanos(0)..Nanos(u64::MAX));
        range.end = range.end.min(Nanos(self.began_ns));
        match self.pid {
            _ if selection.filters_tasks_or_cpus() => {}
            Some(0) => selection.cpus.push(self.cpu),
            Some(pid) => selection.pids.push(pid),
            None => {}
        }
    }
}

/// The outermost call of a reporting function that a task is in.
#[derive(Clone, Copy)]
struct Reporting {
    call: u64,
    since: Nanos,
}

#[derive(Default)]
pub(crate) struct Finder {
    pub found: Vec<Warning>,
    /// By symbol.
    is_reporter: Vec<bool>,
    reporting: FxHashMap<TaskId, Reporting>,
    /// The tasks that were in such a call when the log last had a rule, unless that rule has ended a report.
    reporting_at_rule: FxHashMap<TaskId, Reporting>,
    is_inside_report: bool,
}

impl Finder {
    pub fn forget_open_calls(&mut self) {
        self.reporting.clear();
    }
}

impl Visitor for Finder {
    fn symbols(&mut self, symbols: &Symbols) {
        let is_reporter = |name: &str| REPORTERS.iter().any(|pattern| glob(pattern, source_name(name)));
        let added = symbols.iter().skip(self.is_reporter.len());
        self.is_reporter.extend(added.map(|symbol| is_reporter(&symbol.name)));
    }

    #[inline]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if self.is_reporter[call.function.0 as usize] {
            self.reporting.entry(call.task).or_insert(Reporting { call: call.index, since: call.real_start });
        }
        Ok(())
    }

    #[inline]
    fn leave(&mut self, call: &Call, _: &Close) -> io::Result<()> {
        if self.is_reporter[call.function.0 as usize]
            && self.reporting.get(&call.task).is_some_and(|reporting| reporting.call == call.index)
        {
            self.reporting.remove(&call.task);
        }
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Log(line) if RULES.iter().any(|rule| line.contains(rule)) => {
                // A sanitizer's report ends with the same rule that it starts with.
                let is_end = std::mem::take(&mut self.is_inside_report) && !line.contains(RULES[0]);
                self.reporting_at_rule = if is_end { FxHashMap::default() } else { self.reporting.clone() };
            }
            Note::Warning(moment, title) => {
                let reporting =
                    self.reporting_at_rule.remove(&moment.task).or(self.reporting.get(&moment.task).copied());
                self.is_inside_report = title.contains("SAN: ") || title.contains("KFENCE: ");
                self.found.push(Warning {
                    title: title.into(),
                    began_ns: reporting.map_or(time, |reporting| reporting.since).0,
                    time_ns: time.0,
                    cpu: moment.cpu,
                    pid: moment.identity.map(|identity| identity.pid),
                    comm: moment.identity.map(|identity| identity.comm.to_text().into()),
                });
            }
            _ => {}
        }
        Ok(())
    }
}
