//! A limit round-trips through its string form, and admits exactly its capacity.
#![cfg_attr(fuzzing, no_main)]

use arbitrary::{Result, Unstructured};
use tidegate::{Algorithm, Clock, Limit, Limiter, ManualClock, Millis};
use tidegate_fuzz::{START_TIME, generate_text, target};

const DICTIONARY: &str = "/|1/|ms|s|m|h|d|w|min|hours|day|week|month|year| per |k|.|,|rps|daily| burst | concurrent|unlimited|\
                     000|000000|9007199254740992|18446744073709551615|é|İ|\u{a0}";
const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::IntervalBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowCounter,
    Algorithm::SlidingWindowLog,
];

target!(fuzz_limit);

fn fuzz_limit(input: &mut Unstructured<'_>) -> Result<()> {
    let algorithm = *input.choose(&ALGORITHMS)?;
    let text = generate_text(input, DICTIONARY)?;
    let limit = match Limit::new(&text, algorithm) {
        Ok(limit) => limit,
        Err(error) => {
            assert!(
                !error.to_string().contains(char::is_control),
                "{error:?} contains a control character"
            );
            return Ok(());
        }
    };
    for variant in [limit.to_string(), format!(" {}\r\n", text.to_ascii_lowercase())] {
        assert_eq!(Limit::new(&variant, algorithm).as_ref(), Ok(&limit), "{variant:?}");
    }
    if let [quota] = limit.quotas()
        && quota.algorithm() != Algorithm::Concurrent
        && quota.capacity() > 0
    {
        assert_capacity(limit.clone(), quota.capacity());
    }
    Ok(())
}

fn assert_capacity(limit: Limit, capacity: u64) {
    let clock = ManualClock::starting_at(START_TIME);
    let limiter = Limiter::with_clock(limit.clone(), clock.clone());
    assert_eq!(limiter.check_n("key", capacity + 1).retry_after(), None, "{limit:?}");
    assert!(limiter.check_n("key", capacity).is_allowed(), "{limit:?}");
    let wait = limiter.check("key").retry_after().expect("the limit is exhausted");
    let retry_time = Millis(clock.now().0 + wait.as_millis() as u64);
    if retry_time <= Millis::LATEST {
        clock.set(Millis(retry_time.0 - 1));
        assert!(!limiter.check("key").is_allowed(), "{limit:?} admits before the retry time");
        clock.set(retry_time);
        assert!(limiter.check("key").is_allowed(), "{limit:?} refuses at the retry time");
    }
}
