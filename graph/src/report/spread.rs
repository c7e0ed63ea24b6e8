//! Percentiles of any number of durations, in bounded memory.

/// So many are kept as they are.
const EXACT: usize = 1024;
/// After that each power of two has 2 to this power of buckets, so a percentile is within 0.8%.
const BITS: u32 = 6;

#[derive(Default)]
pub struct Spread {
    /// The durations; or once there are too many, the count in each bucket.
    values: Vec<u64>,
    is_counted: bool,
}

#[inline(always)]
fn bucket(value: u64) -> usize {
    let shift = (value | 1 << BITS).ilog2() - BITS;
    ((u64::from(shift) << BITS) + (value >> shift)) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> BITS).saturating_sub(1);
    (((bucket - (shift << BITS)) as u64) << shift) + (1 << shift) / 2
}

impl Spread {
    #[inline(always)]
    pub fn add(&mut self, value: u64) {
        match self.values.get_mut(bucket(value)).filter(|_| self.is_counted) {
            Some(count) => *count += 1,
            None => self.add_slowly(value),
        }
    }

    #[inline(never)]
    fn add_slowly(&mut self, value: u64) {
        if self.is_counted {
            self.values.resize(bucket(value), 0);
            self.values.push(1);
        } else if self.values.len() < EXACT {
            self.values.push(value);
        } else {
            self.is_counted = true;
            std::mem::take(&mut self.values).into_iter().chain([value]).for_each(|value| self.add(value));
        }
    }

    /// The least value that so many percent of all are no more than.
    pub fn percentile(&mut self, percent: u64) -> u64 {
        let count = if self.is_counted { self.values.iter().sum() } else { self.values.len() as u64 };
        let mut before = (count * percent).div_ceil(100).saturating_sub(1);
        if self.is_counted {
            return self
                .values
                .iter()
                .position(|&count| before.checked_sub(count).map(|left| before = left).is_none())
                .map_or(0, middle);
        }
        self.values.sort_unstable();
        self.values.get(before as usize).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_for_few_and_close_for_many() {
        for (count, step, tolerance) in
            [(1, 7, 0.0), (1000, 12345, 0.0), (100_000, 1, 0.008), (100_000, 987_654, 0.008)]
        {
            let mut spread = Spread::default();
            (1..=count).rev().for_each(|value| spread.add(value * step));
            for percent in [50, 99] {
                let truth = ((count * percent).div_ceil(100) * step) as f64;
                assert!((spread.percentile(percent) as f64 - truth).abs() <= truth * tolerance, "{count} {percent}");
            }
        }
    }
}
