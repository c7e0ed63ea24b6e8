//! The calls and branches that `dump` prints, and helpers that compare them.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A line of `dump --format jsonl`.
#[derive(Clone, Debug, Deserialize)]
pub struct Call {
    #[serde(rename = "fn")]
    pub name: String,
    pub sympos: Option<u32>,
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
    /// Returns the source address and the target address.
    pub fn ends(&self) -> (u64, u64) {
        let address = |text: &str| u64::from_str_radix(&text[2..], 16).unwrap();
        (address(&self.from), address(&self.to))
    }
}

impl Call {
    /// Returns the name of the function that holds the return address.
    pub fn calling_function(&self) -> &str {
        self.caller.split('+').next().unwrap()
    }

    pub fn end_ns(&self) -> u64 {
        self.start_ns + self.dur_ns
    }
}

pub fn by_task(calls: &[Call]) -> BTreeMap<u32, Vec<&Call>> {
    let mut tasks = BTreeMap::<_, Vec<_>>::new();
    for call in calls {
        tasks.entry(call.task).or_default().push(call);
    }
    tasks
}

pub fn named<'a>(calls: &'a [Call], name: &str) -> Vec<&'a Call> {
    calls.iter().filter(|call| call.name == name).collect()
}

/// Writes calls on one line, as in `a .b ..c?`. A name has a dot for each level of depth. `?` follows it if the return
/// was inferred, and `+` if the call is still open.
pub fn outline<'a>(calls: impl IntoIterator<Item = &'a Call>) -> String {
    let line = |call: &Call| {
        let mark = if call.inferred {
            "?"
        } else if call.open {
            "+"
        } else {
            ""
        };
        format!("{}{}{mark}", ".".repeat(call.depth), call.name)
    };
    calls.into_iter().map(line).collect::<Vec<_>>().join(" ")
}

/// Checks that each call's time lies within its parent's, and starts after the previous call at its depth has ended.
pub fn assert_times_nest(calls: &[Call]) {
    for calls in by_task(calls).into_values() {
        let mut open: Vec<&Call> = Vec::new();
        for call in calls {
            assert!(call.self_ns <= call.dur_ns && call.depth <= open.len(), "{call:?}");
            assert!(open.drain(call.depth..).all(|done| done.end_ns() <= call.start_ns), "{call:?}");
            if let Some(parent) = open.last() {
                assert!(parent.start_ns <= call.start_ns && call.end_ns() <= parent.end_ns(), "{call:?}");
            }
            open.push(call);
        }
    }
}
