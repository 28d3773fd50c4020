//! Tests that use one node.

use super::{Harness, RATE_ALGORITHMS, TestResult, expect_eq};
use crate::store::Action::{Charge, Look};
use crate::store::{Fit, Meter, Verdicts};
use tidegate_limit::Algorithm;

fn get_fits_and_remaining(verdicts: &Verdicts) -> Vec<(Fit, u64)> {
    verdicts.iter().map(|verdict| (verdict.fit, verdict.remaining)).collect()
}

pub async fn test_counter_isolation(harness: &Harness) -> TestResult {
    let long = |last| [&[b'k'; 8_191][..], &[last]].concat();
    let keys = [&b""[..], b"a", b"A", b"a ", b"a\0", b"\xff'{}", &long(0), &long(1)];
    let meters = [
        harness.create_rate_meter(5, "1h", Algorithm::TokenBucket),
        harness.create_rate_meter(5, "2h", Algorithm::TokenBucket),
        harness.create_rate_meter(5, "1h", Algorithm::FixedWindow),
    ];
    let renamed = Meter::new(&format!("{}2", harness.rule), meters[0].quota);
    for remaining in [3, 1] {
        for (index, key) in keys.iter().enumerate() {
            for meter in meters.into_iter().chain([renamed]) {
                let actual = harness.send(0, key, &[(meter, Charge(2))]).await?[0].remaining;
                expect_eq(
                    format!("the remaining quota of key {index} under {}", meter.quota),
                    actual,
                    remaining,
                )?;
            }
        }
    }
    Ok(())
}

pub async fn test_atomicity(harness: &Harness) -> TestResult {
    use Fit::{Later, Never, Now};
    for algorithm in RATE_ALGORITHMS {
        let (wide, narrow) = (
            harness.create_rate_meter(10, "1h", algorithm),
            harness.create_rate_meter(3, "2h", algorithm),
        );
        for (operations, expected) in [
            ([(wide, Charge(2)), (narrow, Charge(2))], [(Now, 8), (Now, 1)]),
            ([(wide, Charge(2)), (narrow, Charge(2))], [(Now, 8), (Later, 1)]),
            ([(narrow, Charge(4)), (wide, Charge(1))], [(Never, 1), (Now, 8)]),
            // Charges to one counter are evaluated by their sum.
            ([(wide, Charge(5)), (wide, Charge(5))], [(Later, 8), (Later, 8)]),
            ([(wide, Charge(3)), (wide, Charge(3))], [(Now, 2), (Now, 2)]),
            ([(wide, Look(2)), (narrow, Look(1))], [(Now, 2), (Now, 1)]),
        ] {
            let actual = get_fits_and_remaining(&harness.send(0, b"key", &operations).await?);
            let subject = format!(
                "the result of {:?} on a {}",
                operations.map(|(_, action)| action),
                algorithm.name()
            );
            expect_eq(subject, &actual[..], &expected)?;
        }
    }
    Ok(())
}

/// The replies are awaited in reverse order, which must not affect the order of the transactions.
pub async fn test_ordering(harness: &Harness) -> TestResult {
    let meter = harness.create_rate_meter(50, "1h", Algorithm::TokenBucket);
    let sent: Vec<_> = (0..50).map(|_| harness.send(0, b"key", &[(meter, Charge(1))])).collect();
    for (remaining, reply) in (0..).zip(sent.into_iter().rev()) {
        expect_eq(
            format!("the remaining quota after charge {} of 50", 50 - remaining),
            reply.await?[0].remaining,
            remaining,
        )?;
    }
    Ok(())
}

pub async fn test_retention(harness: &Harness) -> TestResult {
    const THREE_YEARS_MS: usize = 3 * 366 * 86_400_000;
    let rates = ["1h", "53w"]
        .into_iter()
        .flat_map(|period| RATE_ALGORITHMS.map(|algorithm| (algorithm, period)));
    for ((algorithm, period), start) in rates.zip((0..).step_by(THREE_YEARS_MS)) {
        let (meter, name) = (harness.create_rate_meter(4, period, algorithm), algorithm.name());
        let reset_at = start
            + harness.set_time(start).send(0, b"key", &[(meter, Charge(4))]).await?[0].reset_ms;
        for (time, fit) in [(reset_at - 1, Fit::Later), (reset_at, Fit::Now)] {
            // Some stores delete expired counters when they write.
            harness.set_time(time).send(0, b"other", &[(meter, Charge(1))]).await?;
            let actual = harness.send(0, b"key", &[(meter, Look(4))]).await?[0].fit;
            expect_eq(
                format!("the fit of the full capacity of a {name} after {} ms", time - start),
                actual,
                fit,
            )?;
        }
        harness.send(0, b"key", &[(meter, Charge(4))]).await?;
        let actual = harness.set_time(start).send(0, b"key", &[(meter, Charge(1))]).await?[0].fit;
        expect_eq(
            format!("the fit of an exhausted {name} after the clock stepped back"),
            actual,
            Fit::Later,
        )?;
    }
    Ok(())
}

/// The encoded log exceeds the 255 bytes of a short column.
pub async fn test_large_counter(harness: &Harness) -> TestResult {
    const HITS: u64 = 100;
    let meter = harness.create_rate_meter(100_000, "52w", Algorithm::SlidingWindowLog);
    for hit in 1..=HITS {
        let actual = harness.set_time(hit << 24).send(0, b"key", &[(meter, Charge(999))]).await?[0]
            .remaining;
        expect_eq(
            format!("the remaining quota of a log with {hit} hits"),
            actual,
            100_000 - 999 * hit,
        )?;
    }
    Ok(())
}
