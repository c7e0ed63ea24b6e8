//! The columns of one line, spaced as ftrace spaces them with `funcgraph-proc` on.

use std::io::{self, Write};

use crate::text::printable;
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
        None => format!("<task {}>", task.0),
    };
    format!("{label:^TASK_WIDTH$}")
}

pub struct Line<'a> {
    out: &'a mut dyn Write,
    batch: String,
    colour: bool,
}

impl<'a> Line<'a> {
    pub fn new(out: &'a mut dyn Write, colour: bool) -> Self {
        Self { out, batch: String::with_capacity(2 * BATCH), colour }
    }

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
            Some(code) => self.batch.extend([code, text, "\x1b[0m"]),
            None => self.batch.push_str(text),
        }
    }

    pub fn heading(&mut self) {
        for line in [
            "# tracer: function_graph",
            "#",
            "# CPU  TASK/PID         DURATION                  FUNCTION CALLS",
            "# |     |    |           |   |                     |   |   |   |",
        ] {
            self.put(Paint::Faint, line);
            self.batch.push('\n');
        }
    }

    /// Everything left of the function's name.
    pub fn begin(&mut self, cpu: u16, task: &str, duration: Option<Nanos>, depth: usize) {
        self.cpu_and_task(cpu, task);
        self.batch.push_str(" | ");
        match duration {
            Some(duration) => self.duration(duration),
            None => self.spaces(2 + DURATION_WIDTH),
        }
        self.batch.push('|');
        self.spaces(2 + 2 * depth);
    }

    pub fn comment(&mut self, paint: Paint, text: &str) {
        self.batch.push(' ');
        self.put(paint, &format!("/* {text} */"));
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.batch.push('\n');
        if self.batch.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    /// Says that `cpu` went from one task to another.
    pub fn banner(&mut self, cpu: u16, from: &str, to: &str) -> io::Result<()> {
        const RULE: &str = " ------------------------------------------";
        self.put(Paint::Faint, RULE);
        self.batch.push('\n');
        self.cpu_and_task(cpu, from);
        self.batch.push_str(" => ");
        self.put(Paint::Task, to.trim_end());
        self.batch.push('\n');
        self.put(Paint::Faint, RULE);
        self.batch.push('\n');
        self.end()
    }

    /// Marks the way into an interrupt, or out of it.
    pub fn arrow(&mut self, cpu: u16, task: &str, inward: bool) -> io::Result<()> {
        self.cpu_and_task(cpu, task);
        self.batch.push_str(" |   ");
        self.put(Paint::Interrupt, if inward { "==========>" } else { "<==========" });
        self.batch.push_str(" |");
        self.end()
    }

    /// A line that belongs to no task.
    pub fn remark(&mut self, text: &str) -> io::Result<()> {
        self.put(Paint::Slow, &format!("# {text}"));
        self.end()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(self.batch.as_bytes())?;
        self.batch.clear();
        self.out.flush()
    }

    fn cpu_and_task(&mut self, cpu: u16, task: &str) {
        self.batch.push(' ');
        self.batch.push_str(decimal(cpu.into(), 1, &mut [0; 20]));
        self.batch.push_str(") ");
        self.put(Paint::Task, task);
    }

    /// Microseconds, with as many of three decimals as fit in seven digits.
    fn duration(&mut self, Nanos(ns): Nanos) {
        let mark = MARKS.iter().find(|&&(over, _)| ns > over).map(|&(_, mark)| mark);
        self.put(if mark.is_some() { Paint::Slow } else { Paint::Plain }, mark.unwrap_or("  "));
        let start = self.batch.len();
        let mut digits = [0; 20];
        let digits = decimal(ns, 4, &mut digits);
        let (whole, fraction) = digits.split_at(digits.len() - 3);
        self.batch.push_str(whole);
        if whole.len() < 7 {
            self.batch.push('.');
            self.batch.push_str(&fraction[..3.min(7 - whole.len())]);
        }
        self.batch.push_str(" us ");
        self.spaces(DURATION_WIDTH.saturating_sub(self.batch.len() - start));
    }

    fn spaces(&mut self, count: usize) {
        self.batch.extend(std::iter::repeat_n(' ', count));
    }
}

/// `value` with leading zeros up to `width` digits.
fn decimal(mut value: u64, width: usize, digits: &mut [u8; 20]) -> &str {
    let mut start = digits.len();
    while value > 0 || digits.len() - start < width {
        start -= 1;
        digits[start] = b'0' + (value % 10) as u8;
        value /= 10;
    }
    str::from_utf8(&digits[start..]).expect("digits are ASCII")
}
