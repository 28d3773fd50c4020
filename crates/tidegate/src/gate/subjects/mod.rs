//! Subjects: the plan and overrides of one user, tenant or key, and where a gate looks them up.

#[cfg(feature = "tokio")]
mod cache;
#[cfg(feature = "tokio")]
mod plan_source;
mod provider;
mod resolve;
mod terms;

use std::collections::BTreeMap;

#[cfg(feature = "tokio")]
pub use cache::{LOOKUP_TIMEOUT, MAX_CACHED_SUBJECTS, SubjectCache, SubjectId};
#[cfg(feature = "tokio")]
pub use plan_source::{PlanSource, SourceError};
pub use provider::{Found, Lookup, ProviderState, SubjectProvider, SubjectProviders};
pub use terms::TermsCache;

use crate::clock::Millis;

/// The plan and overrides of one user, tenant or key. The default has none.
///
/// ```
/// let subject = tidegate::Subject::on_plan("business").with_override("exports", ["5/1m", "100/1d"]);
/// assert_eq!(subject.plan.as_deref(), Some("business"));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Subject {
    /// Its plan. A rule that does not list the plan applies its base limit.
    pub plan: Option<String>,
    /// For a rule's name, the limits that replace those of the plan under that rule.
    pub overrides: BTreeMap<String, Vec<String>>,
    /// For a rule's name, when its override expires, if that is before the subject does.
    pub overrides_expire: BTreeMap<String, Millis>,
    /// When the plan and all overrides stop applying.
    pub expires: Option<Millis>,
    /// Any time at which a period of its calendar quotas starts.
    pub renews: Option<Millis>,
}

impl Subject {
    /// Creates a subject on `plan`.
    pub fn on_plan(plan: impl Into<String>) -> Self {
        Self { plan: Some(plan.into()), ..Self::default() }
    }

    /// Replaces the subject's limits under `rule` with `limits`.
    pub fn with_override<L: Into<String>>(
        mut self,
        rule: impl Into<String>,
        limits: impl IntoIterator<Item = L>,
    ) -> Self {
        self.overrides.insert(rule.into(), limits.into_iter().map(Into::into).collect());
        self
    }

    /// Makes the plan and overrides expire at `time`.
    pub fn expiring(self, time: Millis) -> Self {
        Self { expires: Some(time), ..self }
    }

    /// Starts the periods of its calendar quotas on the day and at the time of day of `time`.
    pub fn renewing(self, time: Millis) -> Self {
        Self { renews: Some(time), ..self }
    }

    pub(crate) fn has_expired(&self, now: Millis) -> bool {
        self.expires.is_some_and(|expiry| now >= expiry)
    }

    /// Returns the override under `rule`, unless that has expired by itself.
    pub(crate) fn get_override(&self, rule: &str, now: Millis) -> Option<&[String]> {
        let limits = self.overrides.get(rule)?;
        self.overrides_expire.get(rule).is_none_or(|&expiry| now < expiry).then_some(limits)
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.plan.is_none() && self.overrides.is_empty() && self.renews.is_none()
    }
}
