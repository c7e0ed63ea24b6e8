//! Turns the scheduler's events into those of Perfetto's own ftrace source, from which it makes a slice for each time that a
//! task ran. It also ties each wake-up to the context switch that it led to.

use rustc_hash::FxHashMap;

use super::schema::{FtraceBundle, FtraceEvent, Switch, Wakeup};
use crate::export::scheduler::{SWITCH, WAKEUP, WAKING, number, state_bits, text};
use crate::text::printable;
use crate::{Event, Moment};

/// Returns `event` as ftrace would have recorded it, if it is one of the scheduler's.
pub fn bundle(moment: &Moment, event: &Event) -> Option<FtraceBundle> {
    let name = |field| printable(text(event, field)).into_owned();
    let wakeup = || Wakeup {
        comm: name("comm"),
        pid: Some(number(event, "pid")),
        prio: number(event, "prio"),
        target_cpu: Some(number(event, "target_cpu")),
    };
    let pid = Some(moment.identity.map_or(0, |identity| identity.pid));
    let mut converted = FtraceEvent { timestamp: moment.real_time.0, pid, ..FtraceEvent::default() };
    match event.name.as_str() {
        SWITCH => {
            converted.switch = Some(Switch {
                prev_comm: name("prev_comm"),
                prev_pid: Some(number(event, "prev_pid")),
                prev_prio: number(event, "prev_prio"),
                prev_state: Some(state_bits(text(event, "prev_state"))),
                next_comm: name("next_comm"),
                next_pid: Some(number(event, "next_pid")),
                next_prio: number(event, "next_prio"),
            });
        }
        WAKING => converted.waking = Some(wakeup()),
        WAKEUP => converted.wakeup = Some(wakeup()),
        _ => return None,
    }
    Some(FtraceBundle { cpu: Some(moment.cpu.into()), events: vec![converted] })
}

/// The flows that have begun at a wake-up, by the pid of the task that has not run since.
#[derive(Default)]
pub struct Flows {
    waiting: FxHashMap<i32, u64>,
    last_id: u64,
}

impl Flows {
    /// Returns the id of the flow that `event` begins, if it wakes a task.
    pub fn begin(&mut self, event: &Event) -> Option<u64> {
        let pid = || number(event, "pid");
        // `sched_waking` is in the waker, so it is the better start if the trace has both.
        let begins = event.name == WAKING || (event.name == WAKEUP && !self.waiting.contains_key(&pid()));
        begins.then(|| {
            self.last_id += 1;
            self.waiting.insert(pid(), self.last_id);
            self.last_id
        })
    }

    /// Returns the id of the flow that `event` ends, if it switches to a task that has been woken.
    pub fn end(&mut self, event: &Event) -> Option<u64> {
        if event.name != SWITCH {
            return None;
        }
        // A task that is woken before it has left its CPU needs no switch.
        if text(event, "prev_state") != "R+" {
            self.waiting.remove(&number(event, "prev_pid"));
        }
        self.waiting.remove(&number(event, "next_pid"))
    }
}
