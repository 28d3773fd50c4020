//! Derives a suggested limit from the peak usage of each key.

use std::fmt;
use std::str::FromStr;

use indicatif::HumanCount;
use serde::Serialize;
use tidegate::{Algorithm, Limit, Quota};

use super::peaks::Peaks;
use crate::replay::format::{escape_unprintable, format_count};

#[derive(Clone, Copy, Serialize)]
pub struct Percentile(f64);

impl Percentile {
    pub fn is_all(self) -> bool {
        self.0 == 100.0
    }

    /// Returns the smallest value in `sorted` that this percentage of the values do not exceed.
    fn select_from(self, sorted: &[u64]) -> u64 {
        // Integer millionths are used, because 99.9% of 1,000 is slightly above 999 in floating
        // point.
        let rank = ((self.0 * 1e4).round() as u64 * sorted.len() as u64).div_ceil(1_000_000);
        sorted[rank.max(1) as usize - 1]
    }
}

impl FromStr for Percentile {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().trim_start_matches(['p', 'P']).trim_end_matches('%').parse();
        // A value below 1, such as 0.99, was probably meant as 99.
        let number = number.ok().filter(|percent| (1.0..=100.0).contains(percent));
        number.map(Self).ok_or("expected a percentile from 1 to 100, such as `99.9`")
    }
}

impl fmt::Display for Percentile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Serialize)]
pub struct LimitSuggestion {
    pub rule: &'static str,
    plan: Option<String>,
    pub period: String,
    pub limit: String,
    keys: u64,
    /// Whether `keys` are a sample, which may lack the busiest.
    sampled: bool,
    p50: u64,
    p90: u64,
    p99: u64,
    max: u64,
    /// Key counts for peaks of 1, 2, 3 to 4, 5 to 8 and so on, each split into within and above the
    /// limit.
    #[serde(skip)]
    pub histogram: Vec<[u64; 2]>,
}

impl LimitSuggestion {
    pub const HEADINGS: [&str; 7] = ["Rule", "Keys", "Median", "p90", "p99", "Max", "Suggested"];

    pub fn new(
        rule: &'static str,
        plan: Option<&str>,
        quota: &Quota,
        peaks: &Peaks,
        percentile: Percentile,
    ) -> Self {
        let sorted = peaks.sorted();
        let quota_text = quota.to_string();
        let period = quota_text.split(['/', ' ']).nth(1).unwrap_or_default();
        let count = round_up(percentile.select_from(&sorted));
        let limit = match quota.algorithm() {
            // The default queue of one second's quota could not absorb the peak.
            Algorithm::LeakyBucket => format!("{count}/{period} burst {count}"),
            _ => format!("{count}/{period}"),
        };
        // If the algorithm cannot represent the suggestion, the current limit is retained.
        let limit = Limit::new(&limit, quota.algorithm()).map_or(*quota, |limit| limit.quotas()[0]);
        let [p50, p90, p99, max] =
            [50.0, 90.0, 99.0, 100.0].map(|percent| Percentile(percent).select_from(&sorted));
        let bucket_index = |peak: u64| peak.saturating_sub(1).bit_width() as usize;
        let mut histogram = vec![[0; 2]; bucket_index(max) + 1];
        for &peak in &sorted {
            histogram[bucket_index(peak)][usize::from(peak > limit.count())] += 1;
        }
        Self {
            rule,
            plan: plan.map(str::to_owned),
            period: period.to_owned(),
            limit: limit.to_string(),
            keys: sorted.len() as u64,
            sampled: peaks.is_sampled(),
            p50,
            p90,
            p99,
            max,
            histogram,
        }
    }

    pub fn name(&self) -> String {
        let plan = self.plan.as_ref().map(|plan| format!(", plan {}", escape_unprintable(plan)));
        format!("{}{}", self.rule, plan.unwrap_or_default())
    }

    /// Returns the table cells for [`Self::HEADINGS`].
    pub fn cells(&self) -> [String; 7] {
        let [p50, p90, p99] =
            [self.p50, self.p90, self.p99].map(|peak| HumanCount(peak).to_string());
        let [keys, max] = [self.keys, self.max].map(|count| format_count(count, self.sampled));
        [self.name(), keys, p50, p90, p99, max, self.limit.clone()]
    }
}

/// Rounds `count` up to a round number, such as 12, 150 or 2,500.
fn round_up(count: u64) -> u64 {
    if count <= 10 {
        return count;
    }
    let scale = 10u64.pow(count.ilog10() - 1);
    let round =
        [10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100].map(|factor| scale.saturating_mul(factor));
    round.into_iter().find(|&round| round >= count).unwrap_or(count)
}
