//! Showing the guest's strings, which are untrusted.

use std::borrow::Cow;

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
