//! Summarises repeated measurements, and prints them.

/// Measurements of one quantity.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }

    pub fn map(&self, convert: impl Fn(f64) -> f64) -> Self {
        self.0.iter().copied().map(convert).collect()
    }

    /// Formats the median and the range, to about three digits.
    fn format(&self, unit: &str) -> String {
        let median = self.median();
        let decimals = match median.abs() {
            ..10.0 => 2,
            10.0..100.0 => 1,
            _ => 0,
        };
        let min = self.0.iter().copied().fold(f64::INFINITY, f64::min);
        let max = self.0.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let range = if min == max { String::new() } else { format!(" ({min:.decimals$} to {max:.decimals$})") };
        format!("{median:.decimals$} {unit}{range}")
    }
}

/// Prints a row of the table, which compares `ours` with the same measure of a `peer`.
pub fn print_row(measure: &str, unit: &str, ours: &Samples, peer: &str, theirs: &Samples) {
    let ratio = ours.median() / theirs.median();
    println!("| {measure} | {} | {peer}: {} | {ratio:.3} |", ours.format(unit), theirs.format(unit));
}
