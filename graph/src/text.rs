//! Showing names and times. The guest's strings are untrusted.

use std::borrow::Cow;

use crate::{Identity, TaskId};

/// `comm-pid`, whole and as the guest has it.
pub(crate) fn task_name(task: TaskId, identity: Option<Identity>) -> String {
    identity.map_or_else(|| format!("<task {}>", task.0), |it| format!("{}-{}", it.comm.to_text(), it.pid))
}

/// With the unit that suits it.
pub(crate) fn short_time(ns: u64) -> String {
    let (scale, unit) =
        [(1e9, " s"), (1e6, "ms")].into_iter().find(|&(least, _)| ns as f64 >= least).unwrap_or((1e3, "us"));
    format!("{:.3} {unit}", ns as f64 / scale)
}

/// Escapes control characters, so that `text` stays on one line and cannot drive a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if c.is_control() {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_and_newlines_become_visible() {
        assert_eq!(super::printable("a\x1b[2J\nü"), "a\\u{1b}[2J\\nü");
    }
}
