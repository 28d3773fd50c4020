//! The result of a check, and how the verdicts of several limits are combined into one.

use std::mem::ManuallyDrop;
use std::time::Duration;

use tidegate_limit::Quota;

use super::clock::Millis;
use super::rule_name::RuleName;
use super::verdict::{Fit, Verdict};

/// The retry time of a refusal that is due to a fault, and not to the key's own usage.
pub const DEGRADED_RETRY_MS: u64 = 2_000;

/// The reason for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// A limit is exhausted until [`Decision::retry_after`].
    Limit,
    /// The cost exceeds a limit's capacity, so waiting does not help.
    Never,
    /// A rule has refused the key too often, and bans it until [`Decision::retry_after`].
    Banned,
    /// The request matches a `deny` entry.
    Denied,
    /// The request could not be decided: the store is overloaded, or it is down and a rule does not
    /// admit the request without it.
    Unavailable,
}

impl Reason {
    /// Returns the reason's name in the HTTP API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Never => "never",
            Self::Banned => "banned",
            Self::Denied => "denied",
            Self::Unavailable => "unavailable",
        }
    }
}

/// Whether a request is allowed.
///
/// If several limits apply, the decision describes the one that refuses for longest, or else the one
/// with the least remaining.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the request may have been refused"]
pub struct Decision {
    reason: Option<Reason>,
    is_degraded: bool,
    remaining: u64,
    /// The retry time of a refusal, or the delay of an admission.
    wait_ms: u64,
    described: Option<DescribedLimit>,
    details: OptionalDetails,
}

/// The compiler's drop glue is a call that saves six registers before it finds nothing to free, which
/// would cost a `Limiter` 5% of each check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct OptionalDetails(ManuallyDrop<Option<Box<Details>>>);

impl Drop for OptionalDetails {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn drop_details(_: Box<Details>) {}

        if let Some(details) = self.0.take() {
            drop_details(details);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct DescribedLimit {
    rule: Option<RuleName>,
    capacity: u64,
    reset_ms: u64,
    at: Millis,
}

/// The parts that few decisions have. They are boxed, so that other decisions allocate nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    pub shadow_rules: Vec<RuleName>,
    pub limits: Vec<LimitOutcome>,
    hold_id: Option<String>,
}

/// The outcome of one limit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitOutcome {
    /// The limit.
    pub quota: Quota,
    /// The index of its check, when several checks made one decision.
    pub check: usize,
    /// Whether its rule is a shadow rule, which only reports.
    pub is_shadow: bool,
    /// The decision of this limit alone. If another limit refused, it shows nothing charged.
    pub decision: Decision,
}

#[doc(hidden)]
impl Decision {
    /// Creates the admission of a request to which no limit applies.
    #[inline]
    pub fn unlimited() -> Self {
        Self {
            reason: None,
            is_degraded: false,
            remaining: u64::MAX,
            wait_ms: 0,
            described: None,
            details: OptionalDetails::default(),
        }
    }

    /// Creates a refusal that describes no limit.
    pub fn refused(reason: Reason, retry_after_ms: u64) -> Self {
        Self { reason: Some(reason), remaining: 0, wait_ms: retry_after_ms, ..Self::unlimited() }
    }

    /// Creates the decision of a single limit.
    #[inline(always)]
    pub fn from_verdict(rule: Option<RuleName>, quota: &Quota, verdict: &Verdict) -> Self {
        let Verdict { fit, remaining, wait_ms, reset_ms, at, degraded } = *verdict;
        let reason = match fit {
            Fit::Now => None,
            Fit::Later => Some(Reason::Limit),
            Fit::Never => Some(Reason::Never),
        };
        Self {
            reason,
            is_degraded: degraded,
            remaining,
            wait_ms,
            described: Some(DescribedLimit { rule, capacity: quota.capacity(), reset_ms, at }),
            details: OptionalDetails::default(),
        }
    }

    /// Combines the verdicts of `limits`.
    #[inline(always)]
    pub fn from_verdicts<'v>(
        mut limits: impl Iterator<Item = (Option<RuleName>, &'v Quota, &'v Verdict)>,
    ) -> Self {
        let Some((rule, quota, verdict)) = limits.next() else { return Self::unlimited() };
        let mut decision = Self::from_verdict(rule, quota, verdict);
        for (rule, quota, verdict) in limits {
            decision.include(rule, quota, verdict);
        }
        decision
    }

    /// Combines the verdict of one more limit into the decision.
    #[inline(always)]
    pub(crate) fn include(&mut self, rule: Option<RuleName>, quota: &Quota, verdict: &Verdict) {
        let other = Self::from_verdict(rule, quota, verdict);
        let max_wait_ms = self.wait_ms.max(other.wait_ms);
        if self.described.is_none() || other.severity() > self.severity() {
            self.reason = other.reason;
            self.wait_ms = other.wait_ms;
            self.described = other.described;
        }
        if self.is_allowed() {
            self.wait_ms = max_wait_ms;
        }
        self.remaining = self.remaining.min(other.remaining);
        self.is_degraded |= other.is_degraded;
    }

    #[inline(always)]
    fn severity(&self) -> (u8, u64, u64) {
        let reset_ms = self.described.map_or(0, |limit| limit.reset_ms);
        match self.reason {
            None => (0, u64::MAX - self.remaining, reset_ms),
            Some(Reason::Limit) => (1, self.wait_ms, 0),
            Some(_) => (2, 0, 0),
        }
    }

    /// Combines a running ban into the decision. `ban` is a refusal that lasts as long as the ban.
    pub(crate) fn include_ban(&mut self, ban: &Self) {
        if ban.severity() > self.severity() {
            self.wait_ms = ban.wait_ms;
            self.described = ban.described;
        }
        if self.reason != Some(Reason::Never) {
            self.reason = Some(Reason::Banned);
        }
        self.remaining = 0;
        self.is_degraded |= ban.is_degraded;
    }

    pub fn without_delay(self) -> Self {
        Self { wait_ms: 0, ..self }
    }

    #[inline]
    pub fn mark_degraded(&mut self) {
        self.is_degraded = true;
    }

    pub fn set_hold_id(&mut self, hold_id: String) {
        self.details_mut().hold_id = Some(hold_id);
    }

    pub(crate) fn details_mut(&mut self) -> &mut Details {
        self.details.0.get_or_insert_default()
    }
}

impl Decision {
    /// Returns whether the request may proceed, after its [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.reason.is_none()
    }

    /// Returns the reason for a refusal.
    #[inline]
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// Returns the units that remain in the tightest limit, or `u64::MAX` if no limit applies.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// Returns the described limit's capacity, if a limit applies.
    #[inline]
    pub fn limit(&self) -> Option<u64> {
        self.described.map(|limit| limit.capacity)
    }

    /// Returns the name of the described limit's rule.
    #[inline]
    pub fn rule(&self) -> Option<&'static str> {
        Some(self.described?.rule?.as_str())
    }

    /// Returns the minimum wait after which the same request is allowed, or `None` if it was allowed
    /// or waiting does not help. For [`Reason::Unavailable`] it is only a suggestion.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        let has_retry_time = match self.reason? {
            Reason::Limit | Reason::Banned => true,
            Reason::Unavailable => self.wait_ms > 0,
            Reason::Never | Reason::Denied => false,
        };
        has_retry_time.then(|| Duration::from_millis(self.wait_ms))
    }

    /// Returns how long an allowed request should wait before it proceeds. It is zero except under a
    /// leaky bucket.
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_millis(if self.is_allowed() { self.wait_ms } else { 0 })
    }

    /// Returns the time until the described limit is fully replenished.
    #[inline]
    pub fn reset_after(&self) -> Option<Duration> {
        self.described.map(|limit| Duration::from_millis(limit.reset_ms))
    }

    /// Returns when the described limit is fully replenished, by its store's clock.
    #[inline]
    pub fn reset_at(&self) -> Option<Millis> {
        self.described.map(|limit| limit.at + limit.reset_ms)
    }

    /// Returns whether the decision came from something other than the key's own counter in the store.
    #[inline]
    pub fn is_degraded(&self) -> bool {
        self.is_degraded
    }

    /// Returns the id of the hold that the check opened, for `Gate::settle` and `Gate::renew` on any
    /// node. A check opens a hold if it requests one, or matches a `concurrent` limit or `charge_on`,
    /// and there is something to settle.
    #[inline]
    pub fn hold(&self) -> Option<&str> {
        self.details.0.as_ref()?.hold_id.as_deref()
    }

    /// Returns the names of the shadow rules that would have refused.
    pub fn shadow(&self) -> impl ExactSizeIterator<Item = &'static str> {
        let rules = self.details.0.as_ref().map_or(&[][..], |details| &details.shadow_rules);
        rules.iter().map(|rule| rule.as_str())
    }

    /// Returns the outcome of each limit, if the check requested
    /// [`detail`](super::check::Check::detail).
    #[inline]
    pub fn limits(&self) -> &[LimitOutcome] {
        self.details.0.as_ref().map_or(&[], |details| &details.limits)
    }
}
