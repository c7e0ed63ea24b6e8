//! The guest's log, and what its last lines say about how the run is going.
//!
//! Lines come from the kernel's own printk ring where that can be read, and from the console otherwise.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use guestgraph_graph::text::printable;
use guestgraph_graph::{End, Kind};
use guestgraph_guest::printk::{LastRecord, Log};
use guestgraph_guest::{Kernel, WarningTitles, linux};
use guestgraph_wording::reword;

use crate::output::Output;
use crate::target::KernelMemory;

/// How many lines are kept before a panic, which is enough for an oops.
const TAIL_LINES: usize = 40;
/// How many lines are kept once there is a panic, which leaves room for the backtrace after its message.
const TAIL_LINES_IN_PANIC: usize = 200;
/// A kernel that has neither restarted nor finished its message this long after a panic is not going to.
const PANIC_TIMEOUT: Duration = Duration::from_secs(15);

/// The end of the guest's log.
#[derive(Clone, Debug, Default)]
pub struct LogTail {
    /// The last lines, oldest first.
    pub lines: Vec<String>,
    /// Whether the console showed the last of them.
    pub was_on_console: bool,
    /// What to do about a panic, if the log gave its cause.
    pub advice: Option<&'static str>,
}

struct PrintkRing {
    reader: Log,
    memory: KernelMemory,
    slide: u64,
    /// Once the ring has been read, the console's copies of its lines are dropped.
    has_been_read: bool,
}

/// Writes the guest's log to the trace, and watches it for a panic.
#[derive(Default)]
pub struct KernelLog {
    ring: Option<PrintkRing>,
    tail: VecDeque<String>,
    tail_was_on_console: bool,
    /// When the guest entered its panic function, or else announced a panic.
    panicked_at: Option<Instant>,
    panic_message_has_ended: bool,
    init_has_failed: bool,
    advice: Option<&'static str>,
    has_announced_kexec: bool,
    titles: WarningTitles,
    /// The title of the first warning that the user has yet to be told of, and how many there have been.
    untold_warnings: Option<(String, usize)>,
    /// How the first kernel ended, once another has replaced it. The fields above are then about the latest kernel.
    first_end: Option<End>,
    /// The end of the first kernel's log, if it panicked before it was replaced.
    first_panic: Vec<String>,
}

impl KernelLog {
    /// Reads the printk ring from now on, if `kernel` says where that is. KASLR has moved the kernel by `slide`.
    pub fn use_printk_ring(&mut self, kernel: &Kernel, memory: KernelMemory, slide: u64) {
        self.ring =
            kernel.log().map(|reader| PrintkRing { reader: reader.clone(), memory, slide, has_been_read: false });
    }

    /// Takes the lines that are new in the printk ring, if that can be read.
    pub fn read_ring(&mut self, output: &mut Output, last_record: LastRecord) {
        for title in self.read_ring_for_task(output, last_record) {
            output.push_now(0, Kind::Warning(title));
        }
    }

    /// Does the same, but returns the titles of the warnings among them, for a caller that knows which task has logged those.
    pub(crate) fn read_ring_for_task(&mut self, output: &mut Output, last_record: LastRecord) -> Vec<Box<str>> {
        let Some(ring) = &mut self.ring else { return Vec::new() };
        let mut lines = Vec::new();
        ring.has_been_read |=
            ring.reader.new_lines(&ring.memory, ring.slide, last_record, |line| lines.push(line)).is_some();
        self.tail_was_on_console &= lines.is_empty();
        lines.into_iter().filter_map(|line| self.write_line(output, line)).collect()
    }

    /// Returns a message about the warnings since the last call, if there have been any.
    pub(crate) fn take_warning_notice(&mut self) -> Option<String> {
        let (title, count) = self.untold_warnings.take().filter(|_| !self.has_panicked())?;
        let times = if count == 1 { String::new() } else { format!(" {count} times, first") };
        Some(format!(
            "the guest's kernel warned{times}: {}; {}",
            printable(&title),
            reword("`Warning::all` finds the calls before that")
        ))
    }

    /// Takes the last of the kernel's lines. Those of the kernel that replaces it can come only from the console.
    pub(crate) fn kernel_is_replaced(&mut self, output: &mut Output) {
        self.read_ring(output, LastRecord::Complete);
        let old = std::mem::take(self);
        self.first_end = old.first_end.or(Some(if old.has_panicked() { End::Panic } else { End::Kexec }));
        if old.has_panicked() && old.first_end.is_none() {
            self.first_panic = old.tail.into();
        } else {
            self.first_panic = old.first_panic;
            self.tail = old.tail;
        }
    }

    /// If kexec has replaced the kernel, says whether that is how it ended, or whether it had panicked first.
    pub fn end_before_kexec(&self) -> Option<End> {
        self.first_end.or(self.has_announced_kexec.then_some(End::Kexec))
    }

    /// Says whether a recent line ends with `text`.
    pub fn has_said(&self, text: &str) -> bool {
        self.tail.iter().any(|line| line.ends_with(text))
    }

    /// Takes a line from the console, unless the printk ring has given it already.
    pub fn console_line(&mut self, output: &mut Output, line: String) {
        if self.has_announced_kexec && linux::is_banner(&line) {
            // No probe has seen the kexec.
            self.ring = None;
            self.kernel_is_replaced(output);
        }
        self.read_ring(output, LastRecord::MayGrow);
        let ring_is_readable = self.ring.as_ref().is_some_and(|ring| ring.has_been_read);
        let is_copy = ring_is_readable && (Log::is_log_line(&line) || self.tail_has_message(&line));
        if !is_copy && let Some(title) = self.write_line(output, line) {
            output.push_now(0, Kind::Warning(title));
        }
        self.tail_was_on_console = true;
    }

    /// Says whether a recent line has this text after its timestamp.
    fn tail_has_message(&self, text: &str) -> bool {
        self.tail.iter().any(|line| line.split_once("] ").is_some_and(|(_, message)| message == text))
    }

    /// Returns the line's title, if it is that of a warning.
    fn write_line(&mut self, output: &mut Output, line: String) -> Option<Box<str>> {
        self.watch_line(&line);
        let title = self.titles.title(&line).map(Box::<str>::from);
        if let Some(title) = &title {
            self.untold_warnings.get_or_insert_with(|| (title.to_string(), 0)).1 += 1;
        }
        output.push_now(0, Kind::Log(line.into()));
        title
    }

    fn watch_line(&mut self, line: &str) {
        self.init_has_failed |= linux::announces_initramfs_failure(line);
        if linux::announces_panic(line) || self.init_has_failed {
            self.note_panic();
        } else if linux::announces_reboot(line) {
            self.panicked_at = None;
        }
        self.panic_message_has_ended |= linux::ends_panic(line);
        self.has_announced_kexec |= linux::announces_kexec(line);
        self.advice = self.advice.or(linux::advice(line));

        let capacity = if self.has_panicked() { TAIL_LINES_IN_PANIC } else { TAIL_LINES };
        if self.tail.len() >= capacity {
            self.tail.pop_front();
        }
        self.tail.push_back(line.into());
    }

    pub(crate) fn note_panic(&mut self) {
        self.panicked_at.get_or_insert_with(Instant::now);
    }

    /// Says whether the guest has panicked.
    pub fn has_panicked(&self) -> bool {
        self.panicked_at.is_some()
    }

    /// Says whether the guest has panicked and has nothing more to say.
    pub fn panic_is_over(&self) -> bool {
        self.panicked_at.is_some_and(|since| self.panic_message_has_ended || since.elapsed() > PANIC_TIMEOUT)
    }

    /// Returns the end of the log.
    pub fn into_tail(self) -> LogTail {
        LogTail {
            lines: self.first_panic.into_iter().chain(self.tail).collect(),
            was_on_console: self.tail_was_on_console,
            advice: self.advice,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_backtrace_does_not_push_the_panics_message_out_of_the_tail() {
        let mut log = KernelLog::default();
        let text = format!("{}Kernel panic - not syncing: why\n{}", "boot\n".repeat(100), " ? frame\n".repeat(100));
        for line in text.lines() {
            log.watch_line(line);
        }
        assert_eq!(log.into_tail().lines[TAIL_LINES], "Kernel panic - not syncing: why");
    }
}
