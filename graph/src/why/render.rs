//! An explanation as text. Waits that are alike are shown once, and the small ones only as a sum.

use std::cmp::Reverse;
use std::fmt;

use rustc_hash::FxHashMap;

use super::{Explanation, Wait, Waker, Who};
use crate::Nanos;
use crate::arch::landmarks::{interrupt_handler, is_scheduler, is_wakeup};
use crate::text::{printable, short_time, timestamp};

/// A stack is broken into lines of this width, unless the formatter has another.
const WIDTH: usize = 100;
const INDENT: usize = 4;
/// At most this many kinds of wait are shown for the call, and for each waker.
const MAX_KINDS: usize = 5;
const MAX_KINDS_OF_WAKER: usize = 3;
/// Apart from the longest, a kind of wait is shown only if it has at least this percentage of the call's duration.
const MIN_PERCENTAGE: u64 = 3;
const MAX_LISTED: usize = 3;

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.pid, &self.comm) {
            (Some(0), _) => write!(f, "<idle>-0"),
            (Some(pid), Some(comm)) => write!(f, "{}-{pid}", printable(comm)),
            _ => write!(f, "<task {}>", self.task),
        }
    }
}

fn time(ns: u64) -> String {
    short_time(ns).replace("  ", " ")
}

/// Returns the function that has called the scheduler.
fn waiting_function(stack: &[String]) -> Option<&String> {
    stack.iter().rposition(|name| is_scheduler(name)).and_then(|outermost| stack.get(outermost + 1)).or(stack.first())
}

/// Returns an interrupt's handler, or else the innermost function that does more than pass a wake-up on.
fn waking_function(Waker { stack, irq, .. }: &Waker) -> Option<&String> {
    interrupt_handler(stack).filter(|_| *irq).or(stack.iter().find(|name| !is_wakeup(name))).or(stack.last())
}

fn inside(function: Option<&String>) -> String {
    function.map_or(String::new(), |name| format!(" in {}", printable(name)))
}

/// Waits that have the same stack, and the same kind of waker.
struct Kind<'a> {
    longest: &'a Wait,
    count: usize,
    total_ns: u64,
}

/// `waits` must have the longest first, as the result does.
fn kinds(waits: &[Wait]) -> Vec<Kind<'_>> {
    let (mut kinds, mut indices) = (Vec::new(), FxHashMap::default());
    for wait in waits {
        let waker = wait.waker.as_ref().map(|waker| (waking_function(waker), (!waker.irq).then_some(waker.who.task)));
        let index = *indices.entry((&wait.stack, waker)).or_insert_with(|| {
            kinds.push(Kind { longest: wait, count: 0, total_ns: 0 });
            kinds.len() - 1
        });
        kinds[index].count += 1;
        kinds[index].total_ns = kinds[index].total_ns.saturating_add(wait.dur_ns);
    }
    kinds.sort_by_key(|kind| Reverse(kind.total_ns));
    kinds
}

struct Writer<'a, 'f> {
    f: &'a mut fmt::Formatter<'f>,
    /// The least total for which a kind of wait is shown.
    min_ns: u64,
}

impl Writer<'_, '_> {
    fn line(&mut self, level: usize, text: impl fmt::Display) -> fmt::Result {
        writeln!(self.f, "{}{text}", " ".repeat(level * INDENT))
    }

    fn stack(&mut self, level: usize, stack: &[String]) -> fmt::Result {
        let mut line = String::new();
        for (index, name) in stack.iter().enumerate() {
            let word = format!("{}{}", if index == 0 { "at " } else { " < " }, printable(name));
            if index > 0 && level * INDENT + line.len() + word.len() > self.f.width().unwrap_or(WIDTH) {
                self.line(level, std::mem::take(&mut line))?;
            }
            line += &word;
        }
        if line.is_empty() { Ok(()) } else { self.line(level, line) }
    }

    fn waits(&mut self, level: usize, waits: &[Wait]) -> fmt::Result {
        let kinds = kinds(waits);
        let limit = if level == 0 { MAX_KINDS } else { MAX_KINDS_OF_WAKER };
        let large = kinds.iter().take(limit).take_while(|kind| kind.total_ns >= self.min_ns).count();
        let (shown, rest) = kinds.split_at(large.max(usize::from(level == 0)).min(kinds.len()));
        for kind in shown {
            if level == 0 {
                writeln!(self.f)?;
            }
            self.kind(level, kind)?;
        }
        let count: usize = rest.iter().map(|kind| kind.count).sum();
        if count == 0 {
            return Ok(());
        }
        let total = time(rest.iter().map(|kind| kind.total_ns).fold(0, u64::saturating_add));
        let (gap, noun) = (if level == 0 { "\n" } else { "" }, if count == 1 { "wait" } else { "waits" });
        self.line(level, format_args!("{gap}{total} in {count} shorter {noun}"))
    }

    fn kind(&mut self, level: usize, &Kind { longest: wait, count, total_ns }: &Kind<'_>) -> fmt::Result {
        let state = match (wait.blocked_ns, &wait.waker) {
            (None, _) => "off the CPU",
            (Some(0), None) => "runnable",
            _ => "waiting",
        };
        let repeats = match count {
            1 => String::new(),
            _ => format!(", {count} times; the longest took {}", time(wait.dur_ns)),
        };
        let place = match waiting_function(&wait.stack) {
            None => " in a call that was not recorded".into(),
            function => inside(function),
        };
        self.line(level, format_args!("{} {state}{place}{repeats}", time(total_ns)))?;
        self.stack(level + 1, &wait.stack)?;
        match (&wait.waker, wait.blocked_ns) {
            (Some(waker), Some(blocked_ns)) => self.waker(level + 1, waker, blocked_ns)?,
            (None, Some(1..)) if wait.runnable_ns == Some(0) => {
                self.line(level + 1, "not woken when the trace ended")?
            }
            (None, Some(1..)) => self.line(level + 1, "woken before the ring's window begins")?,
            _ => {}
        }
        if let Some(runnable_ns) = wait.runnable_ns.filter(|&ns| ns >= self.min_ns || wait.waker.is_none())
            && !wait.ran_instead.is_empty()
        {
            let rivals = wait
                .ran_instead
                .iter()
                .take(MAX_LISTED)
                .map(|rival| format!("{} for {}", rival.who, time(rival.dur_ns)));
            let start = if wait.waker.is_some() {
                format!("then runnable for {}, while", time(runnable_ns))
            } else {
                "while".into()
            };
            self.line(level + 1, format_args!("{start} its CPU ran {}", Vec::from_iter(rivals).join(", ")))?;
        }
        Ok(())
    }

    fn waker(&mut self, level: usize, waker: &Waker, blocked_ns: u64) -> fmt::Result {
        let who = if waker.irq { "an interrupt".into() } else { waker.who.to_string() };
        self.line(level, format_args!("woken after {} by {who}{}", time(blocked_ns), inside(waking_function(waker))))?;
        self.stack(level + 1, &waker.stack)?;
        self.waits(level + 1, &waker.waits)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (function, duration) = (printable(&self.function), time(self.dur_ns));
        let outcome = if self.open { format!("was still open after {duration}") } else { format!("took {duration}") };
        write!(f, "{function} in {} {outcome}, from {}s", self.who, timestamp(Nanos(self.start_ns)))?;
        match self.candidates {
            0 | 1 => writeln!(f)?,
            count => writeln!(f, ", out of {count} calls")?,
        }

        let busiest = Vec::from_iter(self.running_in.iter().take(MAX_LISTED).map(|part| printable(&part.function)));
        let where_it_ran = if busiest.is_empty() { String::new() } else { format!("  most in {}", busiest.join(", ")) };
        let parts = [
            ("running", Some(self.running_ns), where_it_ran.as_str()),
            ("in interrupts", Some(self.irq_ns), ""),
            ("runnable", self.runnable_ns, ""),
            ("blocked", self.blocked_ns, ""),
            ("off the CPU", self.blocked_ns.is_none().then_some(self.off_cpu_ns), ""),
        ];
        for (label, ns, remark) in parts.into_iter().filter_map(|(label, ns, remark)| Some((label, ns?, remark))) {
            let share = 100.0 * ns as f64 / self.dur_ns.max(1) as f64;
            writeln!(f, "{:INDENT$}{label:<14}{:>11} {share:5.1}%{remark}", "", short_time(ns))?;
        }
        if self.before_window_ns > 0 {
            let dropped = time(self.before_window_ns);
            writeln!(
                f,
                "The ring has dropped its first {dropped}, so any waits that ended in those count as running."
            )?;
        }
        Writer { f, min_ns: self.dur_ns / 100 * MIN_PERCENTAGE }.waits(0, &self.waits)
    }
}
