//! Counts the keys that shadow rules would refuse, for which the audit log has no rows.

use std::sync::Mutex;

use foldhash::HashMap;
use thread_local::ThreadLocal;
use tidegate::{Observation, Observer};

use crate::base::heavy_hitters::HeavyHitters;
use crate::base::mutex::lock;

/// The limit per thread between two samples.
const MAX_KEYS: usize = 256;
const MAX_KEY_BYTES: usize = 256;

/// Counts by rule and key, with each secret replaced by its digest.
pub type KeyCounts = HashMap<RuleKey, u64>;
type RuleKey = (&'static str, String);

#[derive(Default)]
pub struct ShadowObserver(ThreadLocal<Mutex<HeavyHitters<RuleKey, MAX_KEYS>>>);

impl Observer for ShadowObserver {
    fn observe(&self, observation: &Observation<'_>) {
        if observation.decision().shadow().len() == 0 {
            return;
        }
        for rule in observation.rules().filter(|rule| rule.is_shadow() && !rule.had_room()) {
            self.record_key(rule.name(), rule.subject());
        }
    }
}

impl ShadowObserver {
    fn record_key(&self, rule: &'static str, mut key: String) {
        if key.len() > MAX_KEY_BYTES {
            key = format!("{}…", &key[..key.floor_char_boundary(MAX_KEY_BYTES)]);
        }
        lock(self.0.get_or_default()).record((rule, key));
    }

    pub fn take_counts(&self) -> KeyCounts {
        let mut merged = KeyCounts::default();
        for (key, count) in
            self.0.iter().flat_map(|counts| std::mem::take(&mut *lock(counts)).into_counts())
        {
            *merged.entry(key).or_default() += count;
        }
        merged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frequent_key_is_counted_among_many_rare_keys() {
        let observer = ShadowObserver::default();
        for index in 0..100_000 {
            let key = if index % 10 == 9 { "heavy".to_owned() } else { index.to_string() };
            observer.record_key("rule", key);
        }
        let counts = observer.take_counts();
        assert!(counts.len() <= MAX_KEYS);
        assert!((9_600..=10_000).contains(&counts[&("rule", "heavy".to_owned())]));
        assert!(observer.take_counts().is_empty());
    }
}
