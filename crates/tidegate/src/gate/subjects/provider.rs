//! The interface to wherever subjects are stored.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use polymur_hash::PolymurHash;

use super::Subject;
use crate::attribute_slot::SlotSet;

/// The result of a successful lookup: `None` if there is no such subject.
pub type Found = Option<Arc<Subject>>;

/// The state of a lookup. `last_known` is an earlier result, which may be out of date.
pub enum Lookup {
    Ready(Found),
    /// It is in progress, whether or not `result` is awaited. That resolves to `None` if it fails.
    Pending {
        result: Pin<Box<dyn Future<Output = Option<Found>> + Send + Sync>>,
        last_known: Option<Found>,
    },
    /// The subject is not cached, and cannot be looked up now.
    Failed {
        last_known: Option<Found>,
    },
}

/// What every decision reads of a provider, without a dynamic call.
#[derive(Default)]
pub struct ProviderState {
    slots: AtomicU16,
    revision: AtomicU32,
}

impl ProviderState {
    /// Returns the slots of the attributes that the provider may have subjects of.
    #[inline(always)]
    pub fn slots(&self) -> SlotSet {
        SlotSet(self.slots.load(Relaxed))
    }

    pub fn set_slots(&self, slots: SlotSet) {
        self.slots.store(slots.0, Relaxed);
    }

    #[inline(always)]
    pub fn revision(&self) -> u32 {
        self.revision.load(Acquire)
    }

    /// Invalidates everything that was derived from the provider's subjects. Call it after the change.
    pub fn increment_revision(&self) {
        self.revision.fetch_add(1, Release);
    }
}

pub trait SubjectProvider: Send + Sync + 'static {
    fn state(&self) -> &Arc<ProviderState>;

    /// Returns whether it may have subjects of `attribute`.
    fn has_attribute(&self, attribute: &str) -> bool;

    /// Returns a cached subject, and for how many more milliseconds that is current. It starts no lookup.
    fn get_cached(&self, attribute: &str, value: &str) -> Option<(Found, u64)>;

    fn look_up(self: Arc<Self>, attribute: &str, value: &str) -> Lookup;

    /// Returns how many of its outages have ended.
    fn count_recoveries(&self) -> u64;
}

pub(super) struct Provider {
    pub source: Arc<dyn SubjectProvider>,
    pub state: Arc<ProviderState>,
    /// Hashes the values of attributes, with a secret key.
    pub hasher: PolymurHash,
}

/// A gate's providers, in order of precedence.
pub struct SubjectProviders(pub(super) Box<[Provider]>);

impl SubjectProviders {
    pub fn new(sources: impl Iterator<Item = Arc<dyn SubjectProvider>>) -> Self {
        let to_provider = |source: Arc<dyn SubjectProvider>| Provider {
            state: source.state().clone(),
            hasher: PolymurHash::new(crate::random_u128()),
            source,
        };
        Self(sources.map(to_provider).collect())
    }

    /// Returns the slots of the attributes that any provider may have subjects of.
    #[inline(always)]
    pub fn slots(&self) -> SlotSet {
        self.0.iter().fold(SlotSet::default(), |slots, provider| slots | provider.state.slots())
    }

    pub fn invalidate_all(&self) {
        self.0.iter().for_each(|provider| provider.state.increment_revision());
    }

    pub fn count_recoveries(&self) -> u64 {
        self.0.iter().map(|provider| provider.source.count_recoveries()).sum()
    }
}
