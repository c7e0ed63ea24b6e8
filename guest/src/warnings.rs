//! Recognises the lines of a kernel's log with which it says that something is wrong with itself.

/// A line that starts with one of these is the title of a report.
const TITLES: [&str; 3] = ["BUG: ", "UBSAN: ", "kernel BUG at "];
/// These titles are followed by the first line of an oops, which belongs to the same report.
const BEFORE_OOPS: [&str; 4] = ["kernel NULL pointer", "unable to handle", "stack guard page", "kernel BUG at "];
/// Drivers also start harmless messages with `WARNING: `. That of a `WARN` names its CPU, and lockdep's have set phrases.
const OF_WARNINGS: [&str; 11] = [
    "CPU: ",
    ", CPU#",
    "possible ",
    "suspicious RCU usage",
    "inconsistent lock state",
    "lock order detected",
    "bad unlock balance",
    "held lock freed",
    "lock held when returning",
    "still has locks held",
    "Nested lock was not taken",
];

/// Reads a log line by line.
#[derive(Default)]
pub struct WarningTitles {
    expects_oops: bool,
}

impl WarningTitles {
    /// If `line` is the title of a `WARN`, an oops, or the report of a sanitizer or of lockdep, returns it without its timestamp.
    pub fn title<'a>(&mut self, line: &'a str) -> Option<&'a str> {
        let mut message = line;
        // The time may be followed by the caller's id, as in `[  T123]`.
        while let Some((_, rest)) = message.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            message = rest;
        }
        let message = message.trim();
        let is_title = if TITLES.iter().any(|start| message.starts_with(start)) {
            self.expects_oops = BEFORE_OOPS.iter().any(|words| message.contains(words));
            true
        } else if let Some(rest) = message.strip_prefix("WARNING: ") {
            OF_WARNINGS.iter().any(|words| rest.contains(words))
        } else {
            counts_an_oops(message) && !std::mem::take(&mut self.expects_oops)
        };
        is_title.then_some(message)
    }
}

/// The first line of an oops has its number, as in `Oops: 0002 [#1] SMP`.
fn counts_an_oops(message: &str) -> bool {
    let number = message.split_once(" [#").and_then(|(_, rest)| rest.split_once(']'));
    number.is_some_and(|(number, _)| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_report_has_one_title_and_a_drivers_warning_has_none() {
        let log = [
            (true, "[    1.000000] WARNING: CPU: 0 PID: 7 at fs/open.c:1 vfs_open+0x1/0x2"),
            (true, "[    1.000000][   T7] WARNING: fs/open.c:1 at vfs_open+0x1/0x2, CPU#1: sh/7"),
            (false, "[    1.000000] WARNING: Unprivileged eBPF is enabled with eIBRS on"),
            (true, "WARNING: possible circular locking dependency detected"),
            (true, "[    2.000000] BUG: KASAN: slab-use-after-free in vfs_read+0x1/0x2"),
            (true, "[    3.000000] BUG: kernel NULL pointer dereference, address: 0000000000000000"),
            (false, "[    3.000000] Oops: Oops: 0002 [#1] SMP"),
            (true, "[    4.000000] Oops: general protection fault, maybe for address 0x1: 0000 [#2] SMP"),
            (false, "[    5.000000] smp: Bringing up secondary CPUs [#x]"),
            (false, "[    5.000000] a DEBUG: line"),
        ];
        let mut titles = WarningTitles::default();
        for (is_title, line) in log {
            let title = titles.title(line);
            assert_eq!(title.is_some(), is_title, "{line}");
            assert!(title.is_none_or(|title| !title.starts_with(['[', ' ']) && line.ends_with(title)));
        }
    }
}
