//! The distribution of any number of durations, in bounded memory.

use crate::Nanos;

/// Up to this many durations are kept exactly.
const MAX_EXACT: usize = 1024;
/// Each power of two is divided into 2 to this power of buckets, so a bucket's middle is within 0.8% of its values.
const PRECISION_BITS: u32 = 6;

/// The distribution of a function's durations.
///
/// Up to 1,024 durations are kept exactly. Beyond that they are counted in buckets, and a percentile is within 0.8%.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The durations themselves. This is empty once `counts` is in use.
    exact: Vec<u64>,
    /// The number of durations in each bucket. This is empty until there are too many for `exact`.
    counts: Vec<u64>,
}

/// Lets a report set a histogram aside, which is no part of the type's public interface.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(remote = "Histogram")]
pub(super) struct HistogramDef {
    exact: Vec<u64>,
    counts: Vec<u64>,
}

/// The calls whose durations fall in one range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bucket {
    /// The shortest duration in the range.
    pub min: Nanos,
    /// The longest duration in the range.
    pub max: Nanos,
    /// The number of calls.
    pub calls: u64,
}

#[inline(always)]
fn bucket_index(duration: u64) -> usize {
    let shift = (duration | (1 << PRECISION_BITS)).ilog2() - PRECISION_BITS;
    ((u64::from(shift) << PRECISION_BITS) + (duration >> shift)) as usize
}

impl Bucket {
    fn at_index(index: usize, calls: u64) -> Self {
        let shift = (index >> PRECISION_BITS).saturating_sub(1);
        let min = ((index - (shift << PRECISION_BITS)) as u64) << shift;
        Self { min: Nanos(min), max: Nanos(min + ((1 << shift) - 1)), calls }
    }

    fn middle(&self) -> Nanos {
        Nanos(self.min.0 + (self.max.0 - self.min.0).div_ceil(2))
    }
}

impl Histogram {
    #[inline(always)]
    pub(super) fn add(&mut self, duration: Nanos) {
        match self.counts.get_mut(bucket_index(duration.0)) {
            Some(count) => *count += 1,
            None => self.add_without_bucket(duration.0),
        }
    }

    #[inline(never)]
    fn add_without_bucket(&mut self, duration: u64) {
        self.exact.push(duration);
        if self.counts.is_empty() && self.exact.len() <= MAX_EXACT {
            return;
        }
        for duration in std::mem::take(&mut self.exact) {
            let index = bucket_index(duration);
            self.counts.resize(self.counts.len().max(index + 1), 0);
            self.counts[index] += 1;
        }
    }

    /// Takes in the durations of `other`. The result does not depend on how they were divided between the two.
    pub(super) fn merge(&mut self, mut other: Self) {
        if other.counts.len() > self.counts.len() {
            std::mem::swap(self, &mut other);
        }
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        other.exact.into_iter().for_each(|duration| self.add(Nanos(duration)));
    }

    /// Returns the buckets that hold any calls, shortest first. While durations are exact, each distinct one is a bucket.
    pub fn buckets(&self) -> Vec<Bucket> {
        if self.counts.is_empty() {
            let mut sorted = self.exact.clone();
            sorted.sort_unstable();
            let bucket =
                |equal: &[u64]| Bucket { min: Nanos(equal[0]), max: Nanos(equal[0]), calls: equal.len() as u64 };
            sorted.chunk_by(u64::eq).map(bucket).collect()
        } else {
            self.counted_buckets().collect()
        }
    }

    fn counted_buckets(&self) -> impl Iterator<Item = Bucket> {
        let used = self.counts.iter().enumerate().filter(|&(_, &calls)| calls > 0);
        used.map(|(index, &calls)| Bucket::at_index(index, calls))
    }

    /// Returns the shortest duration that at least `percent` percent of the calls did not exceed, or zero if there were
    /// no calls. A `percent` over 100 counts as 100.
    pub fn percentile(&self, percent: u8) -> Nanos {
        let calls = self.exact.len() as u64 + self.counts.iter().sum::<u64>();
        let rank = (calls * u64::from(percent.min(100))).div_ceil(100).max(1);
        if !self.exact.is_empty() {
            let mut durations = self.exact.clone();
            let (_, duration, _) = durations.select_nth_unstable(rank as usize - 1);
            return Nanos(*duration);
        }
        let mut seen = 0;
        for (index, &count) in self.counts.iter().enumerate() {
            seen += count;
            if seen >= rank {
                return Bucket::at_index(index, count).middle();
            }
        }
        Nanos(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_for_few_and_close_for_many() {
        for (count, step, tolerance) in
            [(1u64, 7, 0.0), (1000, 12345, 0.0), (100_000, 1, 0.008), (100_000, 987_654, 0.008)]
        {
            let mut histogram = Histogram::default();
            for value in (1..=count).rev() {
                histogram.add(Nanos(value * step));
            }
            for percent in [50, 99] {
                let truth = ((count * u64::from(percent)).div_ceil(100) * step) as f64;
                let found = histogram.percentile(percent).0 as f64;
                assert!((found - truth).abs() <= truth * tolerance, "{count} {percent}");
            }
        }
    }

    #[test]
    fn each_bucket_counts_the_durations_in_its_range() {
        for count in [10, 5000] {
            let durations: Vec<Nanos> =
                (0..count).map(|value| Nanos(value / 2 * 37)).chain([Nanos(u64::MAX)]).collect();
            let mut histogram = Histogram::default();
            for &duration in &durations {
                histogram.add(duration);
            }
            let buckets = histogram.buckets();
            assert_eq!(buckets.iter().map(|bucket| bucket.calls).sum::<u64>(), count + 1);
            for Bucket { min, max, calls } in buckets {
                assert_eq!(durations.iter().filter(|&duration| (min..=max).contains(duration)).count() as u64, calls);
            }
        }
    }
}
