//! Utilities that the fuzz targets share.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use arbitrary::{Result, Unstructured};
use tidegate::policy::{Match, Policy, PolicyBuilder};
use tidegate::{Check, CheckError, Decision, Gate, ManualClock, Millis};

/// The initial time of every target's clock.
pub const START_TIME: Millis = Millis(1_800_000_000_000);

/// Defines a fuzz target from a `fn(&mut Unstructured) -> Result<()>` that panics on a failure.
/// Without cargo-fuzz, the binary needs no libFuzzer and runs the input files in its arguments.
#[macro_export]
macro_rules! target {
    ($run:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
            _ = $run(&mut arbitrary::Unstructured::new(bytes));
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for file in std::env::args_os().skip(1) {
                _ = $run(&mut arbitrary::Unstructured::new(&std::fs::read(file)?));
            }
            Ok(())
        }
    };
}

/// Generates text from `input` up to the next 0xff. An ASCII byte is copied, and any other byte
/// selects one of the `|`-separated `dictionary`, so that one mutation can insert a keyword.
pub fn generate_text(input: &mut Unstructured<'_>, dictionary: &str) -> Result<String> {
    let dictionary = Vec::from_iter(dictionary.split('|'));
    let mut text = String::new();
    while !input.is_empty() {
        match input.arbitrary::<u8>()? {
            0xff => break,
            byte @ 0x80.. => text += dictionary[usize::from(byte - 0x80) % dictionary.len()],
            byte => text.push(byte.into()),
        }
    }
    Ok(text)
}

/// Builds an in-memory gate with a frozen clock.
pub fn build_gate(policy: impl Into<std::sync::Arc<Policy>>) -> Gate {
    Gate::builder().policy(policy).clock(ManualClock::starting_at(START_TIME)).build()
}

/// Runs `check` on an in-memory gate, without a runtime.
pub fn decide(gate: &Gate, check: &Check<'_>) -> Result<Decision, CheckError> {
    match pin!(gate.check(check)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => panic!("a check on an in-memory gate returned `Pending`"),
    }
}

/// Returns whether `entry` denies `check`, and asserts that the result is the same in a list that
/// is long enough to be indexed.
pub fn is_denied_by(entry: &Match, check: &Check<'_>) -> bool {
    let other = Match::new("other", ["value"]).unwrap();
    let [unindexed, indexed] = [0, 5].map(|padding_count| {
        let list = std::iter::repeat_n(&other, padding_count).chain([entry]).cloned();
        let policy = list.fold(Policy::builder(), PolicyBuilder::deny).build();
        !decide(&build_gate(policy), check).unwrap().is_allowed()
    });
    assert_eq!(unindexed, indexed, "the index changes what {entry:?} matches");
    unindexed
}
