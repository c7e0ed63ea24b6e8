//! Reads the scheduler's events for the exports, whose formats have their own records for them.

use crate::{Event, Field};

/// The letter that ftrace prints for each bit of `prev_state`, from bit 0 up. The last stands for a preemption.
const STATES: [&str; 9] = ["S", "D", "T", "t", "X", "Z", "P", "I", "R+"];

pub const SWITCH: &str = "sched:sched_switch";
pub const WAKING: &str = "sched:sched_waking";
pub const WAKEUP: &str = "sched:sched_wakeup";

/// Returns the `prev_state` that the kernel's own `sched_switch` has where ours has this letter.
pub fn state_bits(letter: &str) -> i64 {
    STATES.iter().position(|&state| state == letter).map_or(0, |bit| 1 << bit)
}

fn field<'a>(event: &'a Event, name: &str) -> Option<&'a Field> {
    event.fields.iter().find(|(own, _)| own == name).map(|(_, field)| field)
}

/// Returns a field that is an `int`, or 0 if it could not be read.
pub fn number(event: &Event, name: &str) -> i32 {
    match field(event, name) {
        Some(&Field::Number(number)) => number as i32,
        _ => 0,
    }
}

/// Returns a field that is text, which is empty if it could not be read.
pub fn text<'a>(event: &'a Event, name: &str) -> &'a str {
    match field(event, name) {
        Some(Field::Text(text)) => text,
        _ => "",
    }
}
