//! Decides how often the plugin's rings are drained.
//!
//! A drain that shares a core with QEMU finds its tables gone from the CPU's caches, and pushes QEMU's code out of them. So the
//! drains are as few as they can be without making the guest wait for room.

use std::time::{Duration, Instant};

use guestgraph_plugin::ring::RING_WORDS;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_INTERVAL: Duration = Duration::from_millis(20);

pub struct Pace {
    /// When the rings were looked at last, and the position that each had been written up to.
    time: Instant,
    written: Vec<u64>,
}

impl Pace {
    pub fn new(time: Instant, ring_count: usize) -> Self {
        Self { time, written: vec![0; ring_count] }
    }

    /// Returns the time that the busiest ring will take to become half full, or `None` if none has been written to.
    pub fn next_interval(&mut self, time: Instant, written: impl Iterator<Item = u64>) -> Option<Duration> {
        let elapsed = time - std::mem::replace(&mut self.time, time);
        let words = written.zip(&mut self.written).map(|(new, old)| new - std::mem::replace(old, new)).max();
        let half_full = elapsed.mul_f64((RING_WORDS / 2) as f64 / words.filter(|&words| words > 0)? as f64);
        Some(half_full.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_ring_is_drained_when_it_is_half_full() {
        let (start, ring) = (Instant::now(), RING_WORDS as u64);
        let mut pace = Pace::new(start, 2);
        let mut interval_at =
            |millis, written: [u64; 2]| pace.next_interval(start + Duration::from_millis(millis), written.into_iter());
        assert_eq!(interval_at(4, [8, ring / 4]), Some(Duration::from_millis(8)));
        assert_eq!(interval_at(12, [8, ring / 4]), None);
        assert_eq!(interval_at(13, [ring, ring / 4]), Some(SHORTEST_INTERVAL));
        assert_eq!(interval_at(15, [ring + 4, ring / 4]), Some(LONGEST_INTERVAL));
    }
}
