//! Which calls the user asked for.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

/// Selects the calls that are recorded. Each pattern is a glob with `*` and `?`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Filter {
    /// Records only these functions and what they call.
    pub roots: Vec<String>,
    /// Records only these functions.
    pub only: Vec<String>,
    /// Leaves out these functions, but still records what they call.
    pub hidden: Vec<String>,
    /// Records only the calls whose depth is less than this. The outermost calls have depth 0.
    pub depth: Option<usize>,
}

impl Filter {
    /// Adds the patterns of `other` that this filter lacks.
    pub(crate) fn extend(&mut self, other: Self) {
        add_missing(&mut self.roots, other.roots);
        add_missing(&mut self.only, other.only);
        add_missing(&mut self.hidden, other.hidden);
    }

    /// Says whether the filter is the one that turns all recording of calls off.
    pub(crate) fn hides_everything(&self) -> bool {
        self.hidden == ["*"]
    }
}

fn add_missing(patterns: &mut Vec<String>, more: Vec<String>) {
    let mut known: FxHashSet<String> = patterns.iter().cloned().collect();
    patterns.extend(more.into_iter().filter(|pattern| known.insert(pattern.clone())));
}

/// Spells a filter in the way that a trace's header and a run's status store it, which is as it would be typed.
pub fn filter_words(filter: &Filter) -> Vec<String> {
    let mut words = Vec::new();
    for (option, patterns) in [("-g", &filter.roots), ("-l", &filter.only), ("-n", &filter.hidden)] {
        if !patterns.is_empty() {
            words.extend([option.into(), patterns.join(",")]);
        }
    }
    if let Some(depth) = filter.depth {
        words.extend(["-D".into(), depth.to_string()]);
    }
    words
}

/// Spells an event pattern in the same way.
pub fn event_words(pattern: &str) -> [String; 2] {
    ["-e".into(), pattern.into()]
}

/// Spells a request to fetch in the same way.
pub fn fetch_words(request: &str) -> [String; 2] {
    ["--fetch".into(), request.into()]
}
