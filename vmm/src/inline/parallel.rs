//! Drains all rings at the same time, each on a thread of its own.
//!
//! The events of different vCPUs need an order only where a task moves from one to another. Every switch of tasks records a context,
//! whose first word says what is running. So the threads first look for those, and then each waits only at a task that another ring
//! has had, until that ring has been read past the switch away from it.

use std::sync::{Condvar, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::Drain;
use super::delivery::Delivery;
use super::format::UNIT_SIZE;
use super::ring::{Ring, Switch};
use crate::lock;

/// One thread for each vCPU.
pub trait Threads {
    /// Runs `job` on all of them at the same time, with the number of the vCPU, and waits until all have returned.
    fn run(&self, job: &(dyn Fn(usize) + Sync));
}

/// What a thread does once it has delivered the events before some position.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// It waits until another ring has been read past this many of its switches.
    Await { cpu: usize, switches: usize },
    /// It says that its own has been.
    Announce { switches: usize },
}

/// The plan for one ring.
#[derive(Clone, Debug, Default, PartialEq)]
struct Route {
    steps: Vec<(u32, Step)>,
    /// The position of the first switch that is left for later.
    end: Option<u32>,
}

/// Plans the order of `switches`, given the tasks that are `running` before those. Also returns the time up to which events can be
/// delivered. That is before `until` if some task seems to be on two vCPUs at once, as it does when their counters disagree.
fn plan(running: &[u64], switches: &[Vec<Switch>], mut until: u64) -> (Vec<Route>, u64) {
    let mut routes = vec![Route::default(); switches.len()];
    let mut running = running.to_vec();
    let mut passed = vec![0; switches.len()];
    // For each task that has been switched out: its vCPU, and the index of that switch.
    let mut released = FxHashMap::<u64, (usize, usize)>::default();

    let next_on = |cpu: usize, passed: &[usize]| Some((switches[cpu].get(passed[cpu])?.ticks, cpu));
    while let Some((ticks, cpu)) = (0..switches.len()).filter_map(|cpu| next_on(cpu, &passed)).min()
        && ticks <= until
    {
        let Switch { position, task, .. } = switches[cpu][passed[cpu]];
        if (0..running.len()).any(|other| other != cpu && running[other] == task) {
            until = ticks.saturating_sub(1);
            break;
        }
        released.insert(std::mem::replace(&mut running[cpu], task), (cpu, passed[cpu]));
        if let Some((other, index)) = released.remove(&task).filter(|&(other, _)| other != cpu) {
            let after_switch = switches[other][index].position.wrapping_add(UNIT_SIZE);
            routes[other].steps.push((after_switch, Step::Announce { switches: index + 1 }));
            routes[cpu].steps.push((position, Step::Await { cpu: other, switches: index + 1 }));
        }
        passed[cpu] += 1;
    }

    for ((route, switches), passed) in routes.iter_mut().zip(switches).zip(passed) {
        let start = switches.first().map_or(0, |first| first.position);
        route.steps.sort_by_key(|&(position, step)| (position.wrapping_sub(start), matches!(step, Step::Await { .. })));
        route.end = switches.get(passed).map(|switch| switch.position);
    }
    (routes, until)
}

/// How far each thread has got.
struct Board {
    /// For each ring, the last number of switches that was announced, and whether its thread has stopped.
    progress: Mutex<Vec<(usize, bool)>>,
    changed: Condvar,
}

/// A thread's place on the [`Board`]. However the thread stops, no other is left waiting for it.
struct Place<'a> {
    board: &'a Board,
    cpu: usize,
}

impl Place<'_> {
    /// Returns `false` if the thread has to stop.
    fn take(&self, step: Step) -> bool {
        let mut progress = lock(&self.board.progress);
        match step {
            Step::Announce { switches } => {
                progress[self.cpu].0 = switches;
                self.board.changed.notify_all();
                true
            }
            Step::Await { cpu, switches } => {
                let is_on_its_way = |progress: &mut Vec<(usize, bool)>| progress[cpu].0 < switches && !progress[cpu].1;
                self.board.changed.wait_while(progress, is_on_its_way).unwrap_or_else(PoisonError::into_inner)[cpu].0
                    >= switches
            }
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.board.progress)[self.cpu].1 = true;
        self.board.changed.notify_all();
    }
}

/// One ring, and where its events go.
struct Lane<'a, D> {
    ring: &'a mut Ring,
    drain: &'a mut D,
    /// The time of its last event.
    time: u64,
}

impl<D: Drain> Lane<'_, D> {
    /// Delivers the events before `end`, and says whether those were all early enough.
    fn deliver_before(&mut self, delivery: &Delivery, cpu: usize, end: u32, until: u64) -> bool {
        self.ring.end = end;
        self.ring.find_next_event(delivery.context_len);
        delivery.deliver_until(cpu as u16, self.ring, &mut self.time, until, self.drain);
        self.ring.tail == end
    }
}

/// Gives each of `drains` the events of its ring up to the ring's end and the time `until`, or fewer. `time` is that of the latest
/// event.
pub fn deliver<D: Drain + Send>(
    delivery: &Delivery,
    rings: &mut [Ring],
    (running, drains): (&[u64], &mut [D]),
    threads: &impl Threads,
    time: &mut u64,
    until: u64,
) {
    let lanes =
        Vec::from_iter(rings.iter_mut().zip(drains).map(|(ring, drain)| Mutex::new(Lane { ring, drain, time: *time })));
    let switches = Mutex::new(vec![Vec::new(); lanes.len()]);
    threads.run(&|cpu| {
        let found = lock(&lanes[cpu]).ring.find_switches(delivery.context_len);
        lock(&switches)[cpu] = found;
    });

    let (routes, until) = plan(running, &lock(&switches), until);
    let board = &Board { progress: Mutex::new(vec![(0, false); lanes.len()]), changed: Condvar::new() };
    threads.run(&|cpu| {
        let (place, mut lane, route) = (Place { board, cpu }, lock(&lanes[cpu]), &routes[cpu]);
        let end = route.end.unwrap_or(lane.ring.end);
        if route
            .steps
            .iter()
            .all(|&(position, step)| lane.deliver_before(delivery, cpu, position, until) && place.take(step))
        {
            lane.deliver_before(delivery, cpu, end, until);
        }
    });
    *time = lanes.iter().map(|lane| lock(lane).time).fold(*time, u64::max);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn switches(list: &[(u64, u64)]) -> Vec<Switch> {
        (0..)
            .zip(list)
            .map(|(index, &(ticks, task))| Switch { position: 10 * UNIT_SIZE * index, ticks, task })
            .collect()
    }

    #[test]
    fn only_a_task_that_migrates_makes_a_thread_wait() {
        let (routes, until) =
            plan(&[1, 2], &[switches(&[(10, 3), (20, 1), (30, 4)]), switches(&[(15, 5), (25, 3)])], 99);
        assert_eq!(routes[0], Route { steps: vec![(11 * UNIT_SIZE, Step::Announce { switches: 2 })], end: None });
        assert_eq!(routes[1], Route { steps: vec![(10 * UNIT_SIZE, Step::Await { cpu: 0, switches: 2 })], end: None });
        assert_eq!(until, 99);
    }

    #[test]
    fn task_on_two_vcpus_at_once_ends_the_plan() {
        let (routes, until) = plan(&[1, 2], &[switches(&[(10, 3), (30, 4)]), switches(&[(20, 3)])], 99);
        assert_eq!(Vec::from_iter(routes.iter().map(|route| route.end)), [Some(10 * UNIT_SIZE), Some(0)]);
        assert_eq!(until, 19);
    }
}
