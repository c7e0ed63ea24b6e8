//! The true call graph of the built-in kernel, from a build that logs its own calls with `-finstrument-functions`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::graph::Call;
use crate::harness::Desk;
use crate::listing::Code;

/// A call that the kernel logged.
#[derive(Clone, Debug)]
pub struct LoggedCall {
    name: String,
    /// The function whose source code makes the call.
    called_in: String,
    depth: usize,
}

#[derive(Default)]
struct TaskLog {
    calls: Vec<LoggedCall>,
    /// The names of the calls that have not returned, outermost first.
    stack: Vec<String>,
}

/// Runs the kernel named `logging`, and returns what it printed.
///
/// Printing the log takes most of a minute on an emulated CPU, so tests share the output of each build of the kernel.
fn console_of_logging_kernel(desk: &Desk) -> String {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let saved = directory.join(format!("self-log-{}", &desk.shell("sha256sum logging")[..16]));
    if let Ok(console) = fs::read_to_string(&saved) {
        return console;
    }
    let console = desk.record("logging", "--engine none --cpus 2 --append scenario=calls").exits(0).stdout;
    let file = tempfile::NamedTempFile::new_in(directory).unwrap();
    fs::write(&file, &console).unwrap();
    file.persist(saved).unwrap();
    console
}

/// Builds and runs the logging kernel, and returns each task's calls outside interrupts, by pid.
pub fn logged_calls(desk: &Desk) -> BTreeMap<u32, Vec<LoggedCall>> {
    desk.build_kernel("logging", "-DSELF_LOG -finstrument-functions");
    // The log has only the low half of each address.
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap() as u32;
    let listing = desk.shell("nm logging | grep ' [tT] ' | grep -v -e ' _[es]*text' -e '_text_'");
    let mut symbols = BTreeMap::new();
    for line in listing.lines() {
        let [address, _kind, name] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        symbols.insert(hex(address), name);
    }
    let function_at = |address: u32| symbols.range(..=address).next_back().unwrap().1.to_string();

    let console = console_of_logging_kernel(desk);
    let mut tasks = BTreeMap::<u32, TaskLog>::new();
    for line in console.lines().filter_map(|line| line.strip_prefix("@ ")) {
        let [pid, function, call_site] = line.split(' ').map(hex).collect::<Vec<_>>()[..] else { panic!("{line}") };
        let task = tasks.entry(pid).or_default();
        let name = function_at(function);
        let is_return = call_site == 0;
        if is_return {
            assert_eq!(task.stack.pop(), Some(name));
            continue;
        }
        let depth = task.stack.len();
        task.stack.push(name.clone());
        let in_interrupt = task.stack.iter().any(|name| name == "common_interrupt" || name == "exc_nmi");
        if !in_interrupt {
            task.calls.push(LoggedCall { name, called_in: function_at(call_site - 1), depth });
        }
    }
    assert_eq!(tasks.len(), 7, "init and two waves of three workers");
    tasks.into_iter().map(|(pid, task)| (pid, task.calls)).collect()
}

/// A call as a tracer should show it.
#[derive(Debug)]
pub struct ExpectedCall {
    depth: usize,
    name: String,
    /// The function that holds the return address.
    caller: String,
    /// The function that `caller` called. It differs from `name` if tail calls led from it to this one.
    chain_start: String,
}

impl ExpectedCall {
    pub fn matches(&self, call: &Call, code: &Code) -> bool {
        let is_same_call = call.depth == self.depth && call.name == self.name && call.calling_function() == self.caller;
        let callee = &code.calls[&call.caller];
        is_same_call && (*callee == self.chain_start || callee == "*")
    }
}

/// A recording's filter, which can be given to guestgraph and also applied to the log.
#[derive(Default)]
pub struct Filter {
    pub roots: &'static [&'static str],
    pub only: &'static [&'static str],
    pub hidden: &'static [&'static str],
    pub depth: Option<usize>,
    /// Whether functions that have no site are seen. Their names start with `lib_`.
    pub sees_siteless: bool,
    /// The functions that cannot be probed.
    pub unprobed: &'static [&'static str],
}

/// A call that is open while the log is filtered.
struct Frame {
    caller: String,
    chain_start: String,
    in_root: bool,
    /// The depth at which its callees are shown.
    callee_depth: usize,
}

fn matches_any(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *pattern,
    })
}

impl Filter {
    /// Returns the options of `record` that ask for this filter.
    pub fn options(&self) -> String {
        let mut options = Vec::new();
        for (flag, patterns) in [("-g", self.roots), ("-l", self.only), ("-n", self.hidden)] {
            if !patterns.is_empty() {
                options.push(format!("{flag} {}", patterns.join(",")));
            }
        }
        if let Some(depth) = self.depth {
            options.push(format!("-D {depth}"));
        }
        options.join(" ")
    }

    fn shows(&self, name: &str, depth: usize) -> bool {
        (self.sees_siteless || !name.starts_with("lib_"))
            && !self.unprobed.contains(&name)
            && (self.only.is_empty() || matches_any(self.only, name))
            && !matches_any(self.hidden, name)
            && self.depth.is_none_or(|limit| depth < limit)
    }

    /// Works out what a trace of one task should hold. `code` is the traced build, and says which calls are jumps.
    pub fn apply(&self, code: &Code, log: &[LoggedCall]) -> Vec<ExpectedCall> {
        let mut stack = Vec::<Frame>::new();
        let mut expected = Vec::new();
        for call in log {
            stack.truncate(call.depth);
            let parent = stack.last();
            let (caller, chain_start) = match parent {
                Some(parent) if code.is_tail_call(&call.called_in, &call.name) => {
                    (parent.caller.clone(), parent.chain_start.clone())
                }
                _ => (call.called_in.clone(), call.name.clone()),
            };
            let in_root = self.roots.is_empty()
                || parent.is_some_and(|parent| parent.in_root)
                || matches_any(self.roots, &call.name);
            let depth = parent.map_or(0, |parent| parent.callee_depth);
            let mut frame =
                Frame { caller: caller.clone(), chain_start: chain_start.clone(), in_root, callee_depth: depth };
            if in_root && self.shows(&call.name, depth) {
                expected.push(ExpectedCall { depth, name: call.name.clone(), caller, chain_start });
                frame.callee_depth += 1;
            }
            stack.push(frame);
        }
        expected
    }
}
