//! Formats names and times. Strings that come from the guest are untrusted.

use std::borrow::Cow;

use crate::{Identity, Nanos, TaskId};

/// Returns `comm-pid`, or `<task N>` if those are unknown. The name is neither shortened nor escaped.
pub fn task_name(task: TaskId, identity: Option<Identity>) -> String {
    match identity {
        Some(Identity { pid, comm }) => format!("{}-{pid}", comm.to_text()),
        None => format!("<task {}>", task.0),
    }
}

/// Formats a duration in seconds, milliseconds or microseconds, whichever suits its size.
pub fn short_time(ns: u64) -> String {
    let (scale, unit) = match ns {
        1_000_000_000.. => (1e9, " s"),
        1_000_000.. => (1e6, "ms"),
        _ => (1e3, "us"),
    };
    format!("{:.3} {unit}", ns as f64 / scale)
}

/// Formats an instant in seconds. It drops what is less than a microsecond, so that the time does not lie after the instant.
pub fn timestamp(Nanos(ns): Nanos) -> String {
    format!("{}.{:06}", ns / 1_000_000_000, ns / 1000 % 1_000_000)
}

/// Converts nanoseconds to seconds, for display.
pub(crate) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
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
