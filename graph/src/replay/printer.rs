//! Prints the columns of a line, spaced as ftrace spaces them with `funcgraph-proc` on.

use std::io::{self, Write};

use crate::text::{printable, task_name, timestamp};
use crate::{Identity, Nanos, TaskId};

/// Output is buffered until it is about this long.
const BUFFER_LEN: usize = 32 << 10;
const TASK_WIDTH: usize = 14;
/// The width of an overhead mark, with its space.
const MARK_WIDTH: usize = 2;
/// The width of a duration with its unit, after the overhead mark.
const DURATION_WIDTH: usize = 12;
/// ftrace drops decimals from a duration to keep it within this many digits.
const MAX_DURATION_DIGITS: usize = 7;
/// ftrace's overhead marks. Each is for durations over this many nanoseconds.
const MARKS: [(u64, &str); 6] = [
    (1_000_000_000, "$ "),
    (100_000_000, "@ "),
    (10_000_000, "* "),
    (1_000_000, "# "),
    (100_000, "! "),
    (10_000, "+ "),
];
/// A line that is deeper than this takes a slower way.
const MAX_FIXED_DEPTH: usize = 29;
const TIMESTAMP_WIDTH: usize = 12;
const RESET_COLOUR: &str = "\x1b[0m";

/// The colour of a piece of text, by its purpose.
#[derive(Clone, Copy)]
pub enum Colour {
    Plain,
    Faint,
    Task,
    Interrupt,
    Highlight,
    Warning,
}

impl Colour {
    #[inline(always)]
    fn escape_sequence(self) -> Option<&'static str> {
        match self {
            Self::Plain => None,
            Self::Faint => Some("\x1b[2m"),
            Self::Task => Some("\x1b[36m"),
            Self::Interrupt => Some("\x1b[35m"),
            Self::Highlight => Some("\x1b[33m"),
            Self::Warning => Some("\x1b[31m"),
        }
    }
}

/// Text that appears on many lines. It keeps a padded copy, because copying a fixed length is much faster.
#[derive(Clone, Default)]
pub struct Label {
    pub text: String,
    padded: [u8; 32],
}

impl Label {
    pub fn new(text: String) -> Self {
        Self { padded: std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0)), text }
    }

    /// Returns `comm-pid`, centred in its column. A name that is too long for that moves its task's lines to the right.
    pub fn for_task(task: TaskId, identity: Option<Identity>) -> Self {
        let text: String = match identity {
            Some(Identity { pid: 0, .. }) => "<idle>-0".into(),
            _ => printable(&task_name(task, identity)).into(),
        };
        Self::new(format!("{text:^TASK_WIDTH$}"))
    }
}

/// Formats a duration of under 10 µs.
#[inline(always)]
fn short_duration(ns: u64) -> [u8; 8] {
    let digit = |unit: u16| b'0' + (ns as u16 / unit % 10) as u8;
    [digit(1000), b'.', digit(100), digit(10), digit(1), b' ', b'u', b's']
}

pub struct Printer<W> {
    out: W,
    buffer: Vec<u8>,
    uses_colour: bool,
    has_timestamps: bool,
    /// The timestamp of the next lines.
    pub time: Nanos,
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, uses_colour: bool, has_timestamps: bool) -> Self {
        Self { out, buffer: Vec::with_capacity(2 * BUFFER_LEN), uses_colour, has_timestamps, time: Nanos(0) }
    }

    #[inline(always)]
    pub fn plain(&mut self, text: &str) {
        self.buffer.extend_from_slice(text.as_bytes());
    }

    #[inline(always)]
    pub fn coloured(&mut self, colour: Colour, text: &str) {
        if self.uses_colour
            && let Some(escape_sequence) = colour.escape_sequence()
        {
            self.plain(escape_sequence);
            self.plain(text);
            self.plain(RESET_COLOUR);
        } else {
            self.plain(text);
        }
    }

    #[inline(always)]
    pub fn label(&mut self, colour: Colour, label: &Label) {
        if self.uses_colour || label.text.len() > label.padded.len() {
            return self.coloured(colour, &label.text);
        }
        let end = self.buffer.len() + label.text.len();
        self.buffer.extend_from_slice(&label.padded);
        self.buffer.truncate(end);
    }

    /// Adds a C comment to the end of the current line.
    pub fn comment(&mut self, colour: Colour, text: &str) {
        self.plain(" ");
        self.coloured(colour, &format!("/* {text} */"));
    }

    /// Prints a whole line of the heading.
    pub fn heading_line(&mut self, text: &str) {
        self.coloured(Colour::Faint, text);
        self.plain("\n");
    }

    pub fn heading(&mut self) {
        self.heading_line("# tracer: function_graph");
        self.heading_line("#");
        let [title, rule] = if self.has_timestamps { ["    TIME       ", "     |         "] } else { [""; 2] };
        self.heading_line(&format!("#{title} CPU  TASK/PID         DURATION                  FUNCTION CALLS"));
        self.heading_line(&format!("#{rule} |     |    |           |   |                     |   |   |   |"));
    }

    /// Prints the column of ftrace's `funcgraph-abstime`, if that is wanted.
    #[inline(always)]
    fn timestamp(&mut self) {
        if self.has_timestamps {
            self.plain(&format!("{:>TIMESTAMP_WIDTH$} | ", timestamp(self.time)));
        }
    }

    /// Prints everything to the left of the function's name.
    #[inline(always)]
    pub fn begin_line(&mut self, cpu: u16, task: &Label, duration: Option<Nanos>, depth: usize) {
        const INDENT: usize = " 0) ".len() + TASK_WIDTH + " | ".len() + MARK_WIDTH + DURATION_WIDTH + "|  ".len();
        self.timestamp();
        // Most lines have no colour, no overhead mark and one digit before the point, and so have a fixed layout.
        if let (false, 0..10, TASK_WIDTH, ..=MAX_FIXED_DEPTH, None | Some(Nanos(..10_000))) =
            (self.uses_colour, cpu, task.text.len(), depth, duration)
        {
            let start = self.buffer.len();
            self.buffer.extend_from_slice(&[b' '; INDENT + 2 * MAX_FIXED_DEPTH]);
            let line = &mut self.buffer[start..start + INDENT];
            line[1..3].copy_from_slice(&[b'0' + cpu as u8, b')']);
            line[4..][..TASK_WIDTH].copy_from_slice(&task.padded[..TASK_WIDTH]);
            (line[TASK_WIDTH + 5], line[INDENT - 3]) = (b'|', b'|');
            if let Some(Nanos(ns)) = duration {
                line[TASK_WIDTH + 7 + MARK_WIDTH..][..8].copy_from_slice(&short_duration(ns));
            }
            return self.buffer.truncate(start + INDENT + 2 * depth);
        }

        self.cpu_and_task(cpu, task);
        self.plain(" | ");
        match duration {
            Some(duration) => self.duration(duration),
            None => self.spaces(MARK_WIDTH + DURATION_WIDTH),
        }
        self.buffer.push(b'|');
        self.spaces(2 + 2 * depth);
    }

    #[inline(always)]
    pub fn end_line(&mut self) -> io::Result<()> {
        self.buffer.push(b'\n');
        if self.buffer.len() >= BUFFER_LEN { self.flush() } else { Ok(()) }
    }

    /// Prints the banner that says that `cpu` went from one task to another.
    pub fn task_switch_banner(&mut self, cpu: u16, from: &Label, to: &Label) -> io::Result<()> {
        const RULE: &str = " ------------------------------------------";
        self.heading_line(RULE);
        self.cpu_and_task(cpu, from);
        self.plain(" => ");
        self.coloured(Colour::Task, to.text.trim_end());
        self.plain("\n");
        self.heading_line(RULE);
        self.end_line()
    }

    /// Prints the arrow that marks the entry into an interrupt, or the return from one.
    pub fn interrupt_arrow(&mut self, cpu: u16, task: &Label, is_entry: bool) -> io::Result<()> {
        self.timestamp();
        self.cpu_and_task(cpu, task);
        self.plain(" |   ");
        self.coloured(Colour::Interrupt, if is_entry { "==========>" } else { "<==========" });
        self.plain(" |");
        self.end_line()
    }

    /// Prints a line that belongs to no task.
    pub fn remark(&mut self, text: &str) -> io::Result<()> {
        self.coloured(Colour::Highlight, &format!("# {text}"));
        self.end_line()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.buffer)?;
        self.buffer.clear();
        self.out.flush()
    }

    #[inline(always)]
    fn cpu_and_task(&mut self, cpu: u16, task: &Label) {
        match cpu {
            0..10 => self.buffer.extend_from_slice(&[b' ', b'0' + cpu as u8, b')', b' ']),
            _ => self.plain(&format!(" {cpu}) ")),
        }
        self.label(Colour::Task, task);
    }

    /// Prints an overhead mark and a duration in microseconds, with up to three decimals.
    #[inline(always)]
    fn duration(&mut self, Nanos(ns): Nanos) {
        if ns < 10_000 {
            self.plain("  ");
            self.buffer.extend_from_slice(&short_duration(ns));
            self.plain("    ");
        } else {
            self.long_duration(ns);
        }
    }

    #[inline(never)]
    fn long_duration(&mut self, ns: u64) {
        match MARKS.iter().find(|&&(threshold, _)| ns > threshold) {
            Some((_, mark)) => self.coloured(Colour::Highlight, mark),
            None => self.spaces(MARK_WIDTH),
        }
        let mut digits = [0; u64::MAX.ilog10() as usize + 1];
        let digits = &mut digits[..ns.ilog10() as usize + 1];
        let mut rest = ns;
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (rest % 10) as u8;
            rest /= 10;
        }

        let start = self.buffer.len();
        let (micros, decimals) = digits.split_at(digits.len() - 3);
        self.buffer.extend_from_slice(micros);
        if micros.len() < MAX_DURATION_DIGITS {
            self.buffer.push(b'.');
            self.buffer.extend_from_slice(&decimals[..decimals.len().min(MAX_DURATION_DIGITS - micros.len())]);
        }
        self.plain(" us ");
        self.spaces(DURATION_WIDTH.saturating_sub(self.buffer.len() - start));
    }

    #[inline(always)]
    fn spaces(&mut self, count: usize) {
        // As with a label, a copy of a fixed length is faster.
        const SPACES: [u8; 48] = [b' '; 48];
        let end = self.buffer.len() + count;
        if count <= SPACES.len() {
            self.buffer.extend_from_slice(&SPACES);
            self.buffer.truncate(end);
        } else {
            self.buffer.resize(end, b' ');
        }
    }
}
