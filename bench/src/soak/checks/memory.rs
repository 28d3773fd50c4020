//! Checks that the nodes' memory does not grow.

use std::time::Duration;

use tidegate_bench::read_memory_bytes;

use super::{CheckResult, compute_median};
use crate::history::{History, Sample, Span, read_unix_ms};
use crate::nodes::{Balancer, SURVIVOR};

const MIB: f64 = 1_048_576.0;
/// Over a full run, that is a leak of about 17 bytes for each of the survivor's decisions.
const MAX_GROWTH: f64 = 4.0 * MIB;
/// Requests accumulate while Redis hangs, and each takes a connection.
const MAX_TRANSIENT_GROWTH: f64 = 48.0 * MIB;

/// A burst has 100,000 checks in progress.
const MAX_BURST_GROWTH: f64 = 256.0 * MIB;

/// Samples each node's anonymous memory. File-backed pages are excluded, because they vary with the
/// page cache.
pub async fn collect_samples(balancer: Balancer, span: Span) -> Vec<Sample> {
    let mut samples = Vec::new();
    while read_unix_ms() < span.end {
        for target in balancer.list_targets() {
            let bytes = read_memory_bytes(&target.process.to_string(), "RssAnon");
            samples.extend(bytes.map(|bytes| Sample {
                instance: target.instance,
                time_ms: read_unix_ms(),
                bytes,
            }));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    samples
}

/// Compares the last fifth of the run with the second. The first fifth is the warm-up.
pub fn check_memory(history: &History) -> CheckResult {
    let fifths = [0, 1, 2, 3, 4].map(|fifth| {
        let is_in_fifth = |sample: &&Sample| {
            sample.instance.node == SURVIVOR
                && (sample.time_ms - history.span.start) * 5 / history.span.length() == fifth
        };
        compute_median(history.memory.iter().filter(is_in_fifth).map(|sample| sample.bytes))
            .unwrap_or(0.0)
    });
    let follows_burst = |sample: &Sample| {
        let mut bursts = history.bursts.iter();
        bursts.any(|burst| burst.instance == sample.instance && burst.span.start <= sample.time_ms)
    };
    let [peak, burst_peak] = [false, true].map(|is_after_burst| {
        let samples =
            history.memory.iter().filter(|sample| follows_burst(sample) == is_after_burst);
        samples.map(|sample| sample.bytes).fold(0.0, f64::max)
    });
    let [_, baseline, .., last] = fifths;
    let format_mib = |bytes: f64| format!("{:.1}", bytes / MIB);
    let violations = [
        fifths.contains(&0.0).then(|| "the survivor has no samples in part of the run".to_owned()),
        (last > baseline + MAX_GROWTH)
            .then(|| format!("the survivor grew by {} MiB", format_mib(last - baseline))),
        (peak > baseline + MAX_TRANSIENT_GROWTH)
            .then(|| format!("a node reached {} MiB", format_mib(peak))),
        (burst_peak > baseline + MAX_BURST_GROWTH)
            .then(|| format!("a node reached {} MiB after a burst", format_mib(burst_peak))),
    ];
    CheckResult {
        name: "Memory".into(),
        summary: format!(
            "{} MiB in each fifth of the run; {} at most on any node, and {} after a burst",
            fifths.map(format_mib).join(", "),
            format_mib(peak),
            format_mib(burst_peak)
        ),
        violations: violations.into_iter().flatten().collect(),
    }
}
