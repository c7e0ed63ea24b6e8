//! The columns of one line, spaced as ftrace spaces them with `funcgraph-proc` on.

use std::io::{self, Write};

use crate::text::{printable, task_name};
use crate::{Identity, Nanos, TaskId};

/// Lines are passed on in batches of about this many bytes.
const BATCH: usize = 32 << 10;
const TASK_WIDTH: usize = 14;
/// The width of a duration with its unit, after the overhead mark.
const DURATION_WIDTH: usize = 12;
/// ftrace's overhead marks: each is for durations over its bound.
const MARKS: [(u64, &str); 6] = [
    (1_000_000_000, "$ "),
    (100_000_000, "@ "),
    (10_000_000, "* "),
    (1_000_000, "# "),
    (100_000, "! "),
    (10_000, "+ "),
];

#[derive(Clone, Copy)]
pub enum Paint {
    Plain,
    Faint,
    Task,
    Interrupt,
    Slow,
    Warning,
}

/// `comm-pid`, centred. The name is cut to fit, never the pid.
pub fn task_label(task: TaskId, identity: Option<Identity>) -> String {
    let label = match identity {
        Some(Identity { pid: 0, .. }) => "<idle>-0".into(),
        Some(Identity { pid, comm }) => {
            let pid = format!("-{pid}");
            printable(&comm.to_text()).chars().take(TASK_WIDTH - pid.len()).chain(pid.chars()).collect()
        }
        None => task_name(task, None),
    };
    format!("{label:^TASK_WIDTH$}")
}

/// Text that is put on many lines. A copy of a fixed size is much quicker than one of the right size.
#[derive(Default)]
pub struct Word {
    pub text: String,
    padded: [u8; 32],
}

impl From<String> for Word {
    fn from(text: String) -> Self {
        Self { padded: std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0)), text }
    }
}

pub struct Line<W> {
    out: W,
    batch: Vec<u8>,
    colour: bool,
}

impl<W: Write> Line<W> {
    pub fn new(out: W, colour: bool) -> Self {
        Self { out, batch: Vec::with_capacity(2 * BATCH), colour }
    }

    #[inline(always)]
    fn text(&mut self, text: &str) {
        self.batch.extend_from_slice(text.as_bytes());
    }

    #[inline(always)]
    pub fn put(&mut self, paint: Paint, text: &str) {
        let code = match paint {
            _ if !self.colour => None,
            Paint::Plain => None,
            Paint::Faint => Some("\x1b[2m"),
            Paint::Task => Some("\x1b[36m"),
            Paint::Interrupt => Some("\x1b[35m"),
            Paint::Slow => Some("\x1b[33m"),
            Paint::Warning => Some("\x1b[31m"),
        };
        match code {
            Some(code) => [code, text, "\x1b[0m"].into_iter().for_each(|part| self.text(part)),
            None => self.text(text),
        }
    }

    #[inline(always)]
    pub fn word(&mut self, paint: Paint, word: &Word) {
        if self.colour || word.text.len() > word.padded.len() {
            return self.put(paint, &word.text);
        }
        let end = self.batch.len() + word.text.len();
        self.batch.extend_from_slice(&word.padded);
        self.batch.truncate(end);
    }

    pub fn heading(&mut self) {
        for line in [
            "# tracer: function_graph",
            "#",
            "# CPU  TASK/PID         DURATION                  FUNCTION CALLS",
            "# |     |    |           |   |                     |   |   |   |",
        ] {
            self.put(Paint::Faint, line);
            self.batch.push(b'\n');
        }
    }

    /// A further line of the heading.
    pub fn aside(&mut self, text: &str) {
        self.put(Paint::Faint, &format!("# {text}"));
        self.batch.push(b'\n');
    }

    /// Everything left of the function's name.
    #[inline(always)]
    pub fn begin(&mut self, cpu: u16, task: &Word, duration: Option<Nanos>, depth: usize) {
        self.cpu_and_task(cpu, task);
        self.text(" | ");
        match duration {
            Some(duration) => self.duration(duration),
            None => self.spaces(2 + DURATION_WIDTH),
        }
        self.batch.push(b'|');
        self.spaces(2 + 2 * depth);
    }

    pub fn comment(&mut self, paint: Paint, text: &str) {
        self.batch.push(b' ');
        self.put(paint, &format!("/* {text} */"));
    }

    #[inline(always)]
    pub fn end(&mut self) -> io::Result<()> {
        self.batch.push(b'\n');
        if self.batch.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    /// Says that `cpu` went from one task to another.
    pub fn banner(&mut self, cpu: u16, from: &Word, to: &str) -> io::Result<()> {
        const RULE: &str = " ------------------------------------------";
        self.put(Paint::Faint, RULE);
        self.batch.push(b'\n');
        self.cpu_and_task(cpu, from);
        self.text(" => ");
        self.put(Paint::Task, to.trim_end());
        self.batch.push(b'\n');
        self.put(Paint::Faint, RULE);
        self.batch.push(b'\n');
        self.end()
    }

    /// Marks the way into an interrupt, or out of it.
    pub fn arrow(&mut self, cpu: u16, task: &Word, inward: bool) -> io::Result<()> {
        self.cpu_and_task(cpu, task);
        self.text(" |   ");
        self.put(Paint::Interrupt, if inward { "==========>" } else { "<==========" });
        self.text(" |");
        self.end()
    }

    /// A line that belongs to no task.
    pub fn remark(&mut self, text: &str) -> io::Result<()> {
        self.put(Paint::Slow, &format!("# {text}"));
        self.end()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.batch)?;
        self.batch.clear();
        self.out.flush()
    }

    #[inline(always)]
    fn cpu_and_task(&mut self, cpu: u16, task: &Word) {
        match cpu {
            0..10 => self.batch.extend_from_slice(&[b' ', b'0' + cpu as u8, b')', b' ']),
            _ => self.text(&format!(" {cpu}) ")),
        }
        self.word(Paint::Task, task);
    }

    /// Microseconds, with as many of three decimals as fit in seven digits.
    #[inline(always)]
    fn duration(&mut self, Nanos(ns): Nanos) {
        // Most are short, and have one digit before the point.
        if ns < 10_000 {
            let digit = |unit: u16| b'0' + (ns as u16 / unit % 10) as u8;
            let digits = [b' ', b' ', digit(1000), b'.', digit(100), digit(10), digit(1), b' '];
            self.batch.extend_from_slice(&digits);
            return self.text("us    ");
        }
        self.long_duration(ns);
    }

    #[inline(never)]
    fn long_duration(&mut self, ns: u64) {
        let mark = MARKS.iter().find(|&&(over, _)| ns > over).map(|&(_, mark)| mark);
        self.put(if mark.is_some() { Paint::Slow } else { Paint::Plain }, mark.unwrap_or("  "));
        let (start, mut digits, count) = (self.batch.len(), [0; 20], ns.ilog10() as usize + 1);
        digits[..count].iter_mut().rev().fold(ns, |left, digit| {
            *digit = b'0' + (left % 10) as u8;
            left / 10
        });
        let (whole, fraction) = digits[..count].split_at(count - 3);
        self.batch.extend_from_slice(whole);
        if whole.len() < 7 {
            self.batch.push(b'.');
            self.batch.extend_from_slice(&fraction[..3.min(7 - whole.len())]);
        }
        self.text(" us ");
        self.spaces(DURATION_WIDTH.saturating_sub(self.batch.len() - start));
    }

    #[inline(always)]
    fn spaces(&mut self, count: usize) {
        let end = self.batch.len() + count;
        if count <= 48 {
            self.batch.extend_from_slice(&[b' '; 48]);
            self.batch.truncate(end);
        } else {
            self.batch.resize(end, b' ');
        }
    }
}
