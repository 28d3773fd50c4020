//! Subjects compiled for one policy, in a cache that a decision reads without locking.
//!
//! There is an entry for each rule and subject, which is found by a 64-bit keyed hash, as a counter in
//! memory is. Many subjects have the same terms, so those are interned, and an entry has their index.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

use crossbeam_utils::atomic::AtomicCell;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::Subject;
use super::provider::Provider;
use crate::attribute_slot::Slot;
use crate::clock::Millis;
use crate::lock;
use crate::policy::{Rule, TierId};
use crate::store::Meter;

/// The number of buckets in each table. A table that is a quarter full is replaced by the next.
const BUCKET_COUNTS: [usize; 4] = [1 << 9, 1 << 12, 1 << 15, 1 << 18];
/// An entry is reloaded from its provider this often. That keeps the subject in the provider's own cache,
/// and bounds the effect of a clock that steps back.
const MAX_LIFETIME_MS: u64 = 5_000;
/// Stands for `None` in [`Entry`].
const ABSENT: u64 = u64::MAX;

/// The limits that a subject's plan or override gives it under one rule.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Terms {
    /// Identifies the plan among those of the rule.
    pub tier_id: Option<TierId>,
    pub override_meters: Option<SmallVec<Meter, 1>>,
}

impl Terms {
    /// Returns `None` if `subject` has no plan, and no override that `rule` can take.
    pub fn new(rule: &Rule, subject: &Subject, now: Millis) -> Option<Self> {
        let tier_id = subject.plan.as_deref().map(|plan| rule.find_tier_id(plan));
        let limits = subject.get_override(rule.name(), now);
        let override_meters =
            limits.and_then(|limits| Some(rule.compile_override(limits).ok()?[..].into()));
        (tier_id.is_some() || override_meters.is_some())
            .then_some(Self { tier_id, override_meters })
    }
}

/// What a decision needs of one subject. The default is that of a subject that does not exist.
#[derive(Clone, Copy, Default)]
pub struct CompiledSubject<'t> {
    pub terms: Option<&'t Terms>,
    pub renews: Option<Millis>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    fingerprint: u64,
    expires_at_ms: u64,
    renews_ms: u64,
    revision: u32,
    /// An index into [`Table::terms`]. It is out of range if there are none.
    terms_index: u32,
}

#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicCell<Entry>; 2]);

struct Table {
    buckets: Box<[Bucket]>,
    terms: Box<[OnceLock<Box<Terms>>]>,
    terms_indices: Mutex<HashMap<Terms, u32>>,
    /// How many entries were written for a subject that had none.
    insertion_count: AtomicUsize,
}

#[derive(Default)]
pub struct TermsCache {
    /// Smaller tables stay allocated, as a decision may still be reading one.
    tables: [OnceLock<Table>; BUCKET_COUNTS.len()],
    table_index: AtomicUsize,
}

/// An attribute's name and value, under one rule.
#[derive(Clone, Copy)]
pub struct SubjectKey<'k> {
    pub rule: &'k Rule,
    pub slot: Slot,
    pub attribute: &'k str,
    pub value: &'k [u8],
}

impl TermsCache {
    /// Returns the subject at `key` in `provider`, or `None` if that takes a lookup.
    #[inline(always)]
    pub(super) fn get(
        &self,
        provider: &Provider,
        key: SubjectKey<'_>,
        now: Millis,
    ) -> Option<CompiledSubject<'_>> {
        let attribute_id = match key.slot {
            Slot::Other => provider.hasher.hash(key.attribute),
            slot => slot as u64,
        };
        // A rule from outside the policy has no plans, and may have the name of one that has.
        let rule_id = 2 * key.rule.name.index() as u64 + u64::from(key.rule.has_plans());
        // The hash adds the tweak to a 61-bit number, unchecked.
        let tweak = (attribute_id ^ rule_id << 8) & u64::MAX >> 3;
        let fingerprint = provider.hasher.hash_with_tweak(key.value, tweak);
        let revision = provider.state.revision();
        let table_index = self.table_index.load(Acquire);
        let table = self.tables[table_index].get_or_init(|| Table::new(BUCKET_COUNTS[table_index]));
        for cell in &table.get_bucket(fingerprint).0 {
            let entry = cell.load();
            let is_current = entry.expires_at_ms.wrapping_sub(now.0 + 1) < MAX_LIFETIME_MS;
            if entry.fingerprint == fingerprint && entry.revision == revision && is_current {
                return Some(table.to_subject(&entry));
            }
        }
        let entry = Entry { fingerprint, revision, ..Entry::default() };
        self.load(table_index, provider, key, entry, now)
    }

    /// Completes `entry` from the provider's cache, and inserts it.
    #[cold]
    fn load(
        &self,
        table_index: usize,
        provider: &Provider,
        key: SubjectKey<'_>,
        mut entry: Entry,
        now: Millis,
    ) -> Option<CompiledSubject<'_>> {
        let table = self.tables[table_index].get()?;
        let (subject, max_age_ms) = match str::from_utf8(key.value) {
            Ok(value) if provider.source.has_attribute(key.attribute) => {
                provider.source.get_cached(key.attribute, value)?
            }
            _ => return Some(CompiledSubject::default()),
        };
        entry.expires_at_ms = now.0 + max_age_ms.min(MAX_LIFETIME_MS);
        entry.renews_ms = ABSENT;
        entry.terms_index = ABSENT as u32;
        if let Some(subject) = subject.filter(|subject| !subject.has_expired(now)) {
            let expiries = subject.overrides_expire.values().chain(&subject.expires);
            let future_expiries = expiries.filter(|&&expiry| expiry > now).map(|expiry| expiry.0);
            entry.expires_at_ms = future_expiries.fold(entry.expires_at_ms, u64::min);
            entry.renews_ms = subject.renews.map_or(ABSENT, |time| time.min(Millis::LATEST).0);
            if let Some(terms) = Terms::new(key.rule, &subject, now) {
                entry.terms_index = table.intern_terms(terms)?;
            }
        }
        if table.insert(entry) >= table.buckets.len() / 2 {
            self.table_index.fetch_max((table_index + 1).min(self.tables.len() - 1), Release);
        }
        Some(table.to_subject(&entry))
    }
}

impl Table {
    fn new(bucket_count: usize) -> Self {
        Self {
            buckets: (0..bucket_count).map(|_| Bucket::default()).collect(),
            terms: (0..bucket_count).map(|_| OnceLock::new()).collect(),
            terms_indices: Mutex::default(),
            insertion_count: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    fn get_bucket(&self, fingerprint: u64) -> &Bucket {
        &self.buckets[fingerprint as usize & (self.buckets.len() - 1)]
    }

    #[inline(always)]
    fn to_subject(&self, entry: &Entry) -> CompiledSubject<'_> {
        let terms = self.terms.get(entry.terms_index as usize).and_then(OnceLock::get);
        let renews = (entry.renews_ms != ABSENT).then_some(Millis(entry.renews_ms));
        CompiledSubject { terms: terms.map(|terms| &**terms), renews }
    }

    /// Returns the index of `terms`, or `None` if there is no capacity for new ones.
    fn intern_terms(&self, terms: Terms) -> Option<u32> {
        let mut indices = lock(&self.terms_indices);
        if let Some(&index) = indices.get(&terms) {
            return Some(index);
        }
        let index = indices.len();
        self.terms.get(index)?.get_or_init(|| Box::new(terms.clone()));
        indices.insert(terms, index as u32);
        Some(index as u32)
    }

    /// Replaces the subject's own entry, or else the one that expires first. Returns the larger of the
    /// counts of insertions and of distinct terms.
    fn insert(&self, entry: Entry) -> usize {
        let cells = self.get_bucket(entry.fingerprint).0.iter().map(|cell| (cell, cell.load()));
        let (cell, replaced) = cells
            .min_by_key(|(_, other)| (other.fingerprint != entry.fingerprint, other.expires_at_ms))
            .expect("a bucket has entries");
        cell.store(entry);
        let is_new = replaced.fingerprint != entry.fingerprint;
        let insertion_count = self.insertion_count.fetch_add(is_new.into(), Relaxed);
        insertion_count.max(lock(&self.terms_indices).len())
    }
}
