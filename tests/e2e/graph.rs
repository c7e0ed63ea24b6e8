//! Graphs as the tests compare them.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A line of `dump --format jsonl`.
#[derive(Clone, Debug, Deserialize)]
pub struct Call {
    #[serde(rename = "fn")]
    pub name: String,
    pub module: Option<String>,
    pub caller: String,
    pub depth: usize,
    pub cpu: u16,
    pub task: u32,
    pub pid: Option<u32>,
    pub comm: Option<String>,
    pub start_ns: u64,
    pub dur_ns: u64,
    pub self_ns: u64,
    pub sleep_ns: u64,
    pub irq_ns: u64,
    pub irq: bool,
    pub open: bool,
    pub inferred: bool,
    pub source: String,
    pub args: Option<BTreeMap<String, String>>,
    pub ret: Option<String>,
}

/// A line of `dump --format branches`. A gap has only its first three fields.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Branch {
    pub vcpu: u16,
    pub source: String,
    pub gap: Option<String>,
    pub side: String,
    pub from: String,
    pub to: String,
    pub from_sym: Option<String>,
    pub to_sym: Option<String>,
    pub kind: String,
}

impl Branch {
    pub fn ends(&self) -> (u64, u64) {
        let address = |text: &str| u64::from_str_radix(&text[2..], 16).unwrap();
        (address(&self.from), address(&self.to))
    }
}

impl Call {
    /// The function that holds its return address.
    pub fn calling_function(&self) -> &str {
        self.caller.split('+').next().unwrap()
    }
}

pub fn by_task(calls: &[Call]) -> BTreeMap<u32, Vec<&Call>> {
    let mut tasks = BTreeMap::<_, Vec<_>>::new();
    calls.iter().for_each(|call| tasks.entry(call.task).or_default().push(call));
    tasks
}

pub fn named<'a>(calls: &'a [Call], name: &str) -> Vec<&'a Call> {
    calls.iter().filter(|call| call.name == name).collect()
}

/// Each call as its name, after a dot for each level, with `?` if its end was inferred and `+` if it is open.
pub fn outline<'a>(calls: impl IntoIterator<Item = &'a Call>) -> String {
    let line = |call: &Call| {
        let mark = if call.inferred { "?" } else { ["", "+"][usize::from(call.open)] };
        format!("{}{}{mark}", ".".repeat(call.depth), call.name)
    };
    calls.into_iter().map(line).collect::<Vec<_>>().join(" ")
}

/// Checks that each call lies within its parent, and after its elder sibling, in time as well.
pub fn assert_times_nest(calls: &[Call]) {
    for calls in by_task(calls).into_values() {
        let mut open: Vec<&Call> = Vec::new();
        for call in calls {
            assert!(call.self_ns <= call.dur_ns && call.depth <= open.len(), "{call:?}");
            assert!(open.drain(call.depth..).all(|done| done.start_ns + done.dur_ns <= call.start_ns), "{call:?}");
            let inside =
                |it: &&Call| it.start_ns <= call.start_ns && call.start_ns + call.dur_ns <= it.start_ns + it.dur_ns;
            assert!(open.last().is_none_or(inside), "{call:?}");
            open.push(call);
        }
    }
}
