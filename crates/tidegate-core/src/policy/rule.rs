//! One rule: which requests it counts, by which key, and against which limit.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::{Arc, Once};

use jiff::tz::TimeZone;
use tidegate_limit::{Algorithm, Calendar, Limit, Quota, parse_integer};

use super::key_builder::KeySource;
use super::time_zone::parse_time_zone;
use super::{
    Attribute, Audit, Ban, BanMeters, By, Engine, Features, Match, Missing, OnFailure, Response,
    Statuses, fold,
};
use crate::base::attribute_slot::Slot;
use crate::base::check::Check;
use crate::base::error::Invalid;
use crate::base::rule_name::RuleName;
use crate::store::Meter;

/// Up to this many plans, comparing with each is faster than folding the name for a binary search.
const MAX_LINEAR_PLANS: usize = 8;

/// A named limit. Each builder method corresponds to the rules file's key of the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    #[doc(hidden)]
    pub name: RuleName,
    #[doc(hidden)]
    pub engine: Engine,
    #[doc(hidden)]
    pub audit: Audit,
    #[doc(hidden)]
    pub charge_on: Vec<Statuses>,
    #[doc(hidden)]
    pub ban: Option<Box<BanMeters>>,
    #[doc(hidden)]
    pub zone: TimeZone,
    /// The algorithm of subjects' overrides.
    #[doc(hidden)]
    pub algorithm: Algorithm,
    pub(super) on_failure: Option<OnFailure>,
    pub(super) response: Option<Response>,
    pub(super) is_by_name: bool,
    /// Whether the rule stands in for a file without a `rules` key.
    pub(super) is_fallback: bool,
    pub(super) matching: Match,
    /// Whether the index of the rule's policy decides the first path of `matching`.
    pub(super) is_path_proven: bool,
    pub(super) except: Vec<Match>,
    pub(super) by: By,
    pub(super) key_source: KeySource,
    pub(super) missing: Missing,
    pub(super) group: Option<RuleName>,
    cost: Option<Cost>,
    features: Features,
    proxy_warning: Arc<Once>,
    base: Tier,
    /// Sorted by plan.
    plans: Vec<Tier>,
}

/// A rule's limit on one plan, or its base limit.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Tier {
    /// In lower case.
    pub plan: Option<Box<str>>,
    /// How many of the rule's plans were added before this one.
    rank: usize,
    limit: Limit,
    pub meters: Box<[Meter]>,
}

/// What a rule charges instead of the check's cost. It parses from a number or an attribute's name.
#[derive(Clone, Debug)]
pub struct Cost(CostSource);

#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum CostSource {
    Constant(u64),
    Attribute(Attribute),
}

impl From<u64> for Cost {
    fn from(constant: u64) -> Self {
        Self(CostSource::Constant(constant))
    }
}

impl FromStr for Cost {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.trim_start().starts_with(char::is_alphabetic) {
            Ok(Self(CostSource::Attribute(text.parse()?)))
        } else {
            parse_integer("cost", text).map(Self::from)
        }
    }
}

impl Rule {
    /// Creates a rule that applies to every request. Its counters are stored under `name`, so renaming a
    /// rule restarts its usage from zero.
    ///
    /// # Errors
    ///
    /// Fails unless `name` is 1 to 256 bytes of printable text.
    pub fn new(name: &str, by: By, limit: Limit) -> Result<Self, Invalid> {
        let is_periodic = |quota: &&Quota| {
            quota.calendar().is_none() && quota.algorithm() != Algorithm::Concurrent
        };
        Ok(Self {
            name: RuleName::new(name)?,
            engine: Engine::default(),
            audit: Audit::default(),
            charge_on: Vec::new(),
            ban: None,
            zone: TimeZone::UTC,
            algorithm: limit.quotas().iter().find(is_periodic).map_or_default(Quota::algorithm),
            on_failure: None,
            response: None,
            is_by_name: false,
            is_fallback: false,
            matching: Match::default(),
            is_path_proven: false,
            except: Vec::new(),
            key_source: by.to_key_source(),
            by,
            missing: Missing::default(),
            group: None,
            cost: None,
            features: Features::NONE,
            proxy_warning: Once::new().into(),
            base: Tier { plan: None, rank: 0, meters: create_meters(name, &limit, None), limit },
            plans: Vec::new(),
        })
    }

    /// Applies the rule only to requests that meet `condition`.
    pub fn matching(self, condition: Match) -> Self {
        Self { matching: condition, ..self }
    }

    /// Applies the rule only to checks that [name](crate::base::check::Check::rule) it.
    pub fn by_name(self) -> Self {
        Self { is_by_name: true, ..self }
    }

    /// Excludes requests that match `exception`. It may be called several times.
    pub fn except(mut self, exception: Match) -> Self {
        self.except.push(exception);
        self
    }

    /// Sets what happens when an attribute of the key is missing.
    pub fn missing(self, missing: Missing) -> Self {
        Self { missing, ..self }
    }

    /// Adds the rule to `group`, of which only the first matching rule applies.
    ///
    /// # Errors
    ///
    /// Fails unless `group` is 1 to 256 bytes of printable text.
    pub fn group(self, group: &str) -> Result<Self, Invalid> {
        Ok(Self { group: Some(RuleName::new(group)?), ..self })
    }

    /// Charges `cost` instead of the check's cost.
    pub fn cost(self, cost: impl Into<Cost>) -> Self {
        Self { cost: Some(cost.into()), ..self }
    }

    /// Applies `limit` to requests on `plan`, in any letter case.
    ///
    /// # Errors
    ///
    /// Fails if the rule already has that plan.
    pub fn plan(mut self, plan: &str, limit: Limit) -> Result<Self, Invalid> {
        let name = fold(plan.trim());
        let Err(index) = self.search_plans(&name) else {
            return Err(Invalid::new(format!("the plan `{plan}` is listed twice")));
        };
        let meters = create_meters(self.name(), &limit, self.ban.as_deref());
        let rank = self.plans.len();
        self.plans.insert(index, Tier { plan: Some(name.into()), rank, limit, meters });
        Ok(self)
    }

    /// Sets the algorithm of subjects' overrides. The default is that of the rule's own limit.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Refunds a request whose hold is settled with a status that is not among `statuses`.
    pub fn charge_on(self, statuses: impl IntoIterator<Item = impl Into<Statuses>>) -> Self {
        let charge_on: Vec<_> = statuses.into_iter().map(Into::into).collect();
        Self {
            features: self.features.with(Features::HOLD, !charge_on.is_empty()),
            charge_on,
            ..self
        }
    }

    /// Bans a key that the rule refuses too often.
    pub fn ban(mut self, ban: Ban) -> Self {
        let name = self.name();
        let ban = ban.into_meters(name);
        for tier in self.plans.iter_mut().chain([&mut self.base]) {
            tier.meters = create_meters(name, &tier.limit, Some(&ban));
        }
        Self { features: self.features | Features::BAN, ban: Some(ban.into()), ..self }
    }

    /// Sets the IANA time zone of the rule's calendar quotas, such as `Europe/Berlin`. The default is UTC.
    ///
    /// # Errors
    ///
    /// Fails if there is no time zone named `name`.
    pub fn timezone(self, name: &str) -> Result<Self, Invalid> {
        Ok(Self { zone: parse_time_zone(name)?, ..self })
    }

    /// Sets which of the rule's decisions are logged.
    pub fn audit(self, audit: Audit) -> Self {
        Self {
            features: self.features.with(Features::AUDIT_ALL, audit == Audit::All),
            audit,
            ..self
        }
    }

    /// With `true`, the rule reports what it would refuse, and refuses nothing.
    pub fn shadow(self, is_shadow: bool) -> Self {
        Self { features: self.features.with(Features::SHADOW, is_shadow), ..self }
    }

    /// Sets where the rule's counters are stored.
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// Sets what the rule does while the store is slow or down.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure: Some(on_failure), ..self }
    }

    /// Sets how middleware responds when a decision describes this rule.
    pub fn response(self, response: Response) -> Self {
        Self { response: Some(response), ..self }
    }

    /// Returns the attributes that make the rule's key. A global rule has none.
    pub fn counts_by(&self) -> impl ExactSizeIterator<Item = &str> {
        self.by.0.iter().map(|attribute| &*attribute.name)
    }

    /// Returns the rule's name.
    #[inline]
    pub fn name(&self) -> &'static str {
        self.name.as_str()
    }

    /// Returns the limit of requests that are on no listed plan.
    pub fn limit(&self) -> &Limit {
        &self.base.limit
    }

    /// Returns each listed plan with its limit, sorted by name.
    pub fn plans(&self) -> impl Iterator<Item = (&str, &Limit)> {
        self.plans.iter().map(|tier| (tier.plan.as_deref().unwrap_or_default(), &tier.limit))
    }

    /// Returns whether the rule applies only to checks that name it.
    pub fn is_by_name(&self) -> bool {
        self.is_by_name
    }

    /// Returns whether a request that ends with `status` stays charged.
    pub fn charges_for(&self, status: u16) -> bool {
        self.charge_on.is_empty() || self.charge_on.iter().any(|range| range.0.contains(&status))
    }

    /// Returns whether the rule only reports.
    #[inline(always)]
    pub fn is_shadow(&self) -> bool {
        self.features.intersects(Features::SHADOW)
    }

    /// Returns the rule's [`engine`](Self::engine()).
    pub fn runs_on(&self) -> Engine {
        self.engine
    }

    /// Returns the maximum length of a period of `quota` under this rule, in milliseconds. Months differ
    /// in length, and daylight saving time can repeat hours.
    pub fn longest_period_ms(&self, quota: &Quota) -> u64 {
        let days = match quota.calendar() {
            None => return quota.period_ms(),
            Some(Calendar::Day) => 1,
            Some(Calendar::Week) => 7,
            Some(Calendar::Month) => 31,
            Some(Calendar::Year) => 366,
        };
        let repeated_hours = if self.zone == TimeZone::UTC { 0 } else { 2 };
        (24 * days + repeated_hours) * 3_600_000
    }
}

#[doc(hidden)]
impl Rule {
    /// Returns `value` as it is in the rule's key, if the rule counts by `attribute`.
    pub fn normalize_value<'v>(&self, attribute: &str, value: &'v str) -> Option<Cow<'v, str>> {
        Some(self.by.0.iter().find(|other| &*other.name == attribute)?.normalize(value))
    }

    #[inline(always)]
    pub fn features(&self) -> Features {
        self.features
    }

    #[inline(always)]
    pub fn base_tier(&self) -> &Tier {
        &self.base
    }

    /// Returns the tier of the plan that `get_plan` returns, in any letter case, or else the base tier.
    #[inline(always)]
    pub fn find_tier(&self, check: &Check<'_>) -> &Tier {
        if !self.has_plans() {
            return &self.base;
        }
        match check.get_non_blank(Slot::Plan, "plan") {
            Some(plan) => self.get_tier(self.find_tier_id(plan)),
            None => check.get_list("plan").map_or(&self.base, |plans| self.find_first_tier(plans)),
        }
    }

    /// Returns the tier that was added first among those of `plans`.
    #[inline(never)]
    fn find_first_tier(&self, plans: &[String]) -> &Tier {
        let tiers = plans.iter().filter_map(|plan| self.plans.get(self.find_tier_id(plan).0));
        tiers.min_by_key(|tier| tier.rank).unwrap_or(&self.base)
    }

    #[inline(always)]
    pub fn has_plans(&self) -> bool {
        !self.plans.is_empty()
    }

    #[inline(always)]
    pub fn get_tier(&self, id: TierId) -> &Tier {
        self.plans.get(id.0).unwrap_or(&self.base)
    }

    pub fn find_tier_id(&self, plan: &str) -> TierId {
        let is_trimmed = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_graphic);
        let bytes = plan.as_bytes();
        let index = if self.plans.len() <= MAX_LINEAR_PLANS
            && is_trimmed(bytes.first())
            && is_trimmed(bytes.last())
            && plan.is_ascii()
        {
            let is_match = |name: &str| name.eq_ignore_ascii_case(plan);
            self.plans.iter().position(|tier| tier.plan.as_deref().is_some_and(is_match))
        } else {
            self.search_plans(&fold(plan.trim())).ok()
        };
        TierId(index.unwrap_or(usize::MAX))
    }

    fn search_plans(&self, folded_name: &str) -> Result<usize, usize> {
        self.plans.binary_search_by(|tier| tier.plan.as_deref().cmp(&Some(folded_name)))
    }

    fn iter_quotas(&self) -> impl Iterator<Item = &Quota> {
        self.plans.iter().chain([&self.base]).flat_map(|tier| tier.limit.quotas())
    }

    /// Returns whether the rule has a time zone, and a limit of a day or longer that ignores it, but no
    /// calendar quota.
    pub fn ignores_time_zone(&self) -> bool {
        self.zone != TimeZone::UTC
            && self.iter_quotas().all(|quota| quota.calendar().is_none())
            && self.iter_quotas().any(|quota| quota.period_ms() >= Calendar::Day.mean_ms())
    }

    pub(super) fn opens_holds(&self) -> bool {
        !self.charge_on.is_empty()
            || self.iter_quotas().any(|quota| quota.algorithm() == Algorithm::Concurrent)
    }

    /// Fails if the rule's engine cannot run its limits.
    pub fn check_engine(&self) -> Result<(), Invalid> {
        if self.engine != Engine::Leased {
            return Ok(());
        }
        if self.ban.is_some() || !self.charge_on.is_empty() {
            return Err(Invalid::new(
                "`ban` and `charge_on` query the store for every request, so they cannot be leased; \
                 use the shared engine",
            ));
        }
        self.iter_quotas().try_for_each(Quota::check_leased)
    }

    #[inline(always)]
    pub fn cost_source(&self) -> Option<&CostSource> {
        self.cost.as_ref().map(|cost| &cost.0)
    }

    pub(super) fn cost_attribute(&self) -> Option<&Attribute> {
        match self.cost_source()? {
            CostSource::Attribute(attribute) => Some(attribute),
            CostSource::Constant(_) => None,
        }
    }

    /// Returns whether settling a hold can change what the rule charged.
    pub fn is_adjustable(&self) -> bool {
        !self.charge_on.is_empty() || !matches!(self.cost_source(), Some(CostSource::Constant(_)))
    }

    /// Logs, once, that the rule cannot be settled behind a proxy.
    pub fn warn_of_proxy(&self) {
        self.proxy_warning.call_once(|| {
            tracing::warn!(
                "a proxy never reports how a request ended, so for its requests rule `{}` charges every \
                 attempt regardless of `charge_on`, starts no ban if it has `charge_on`, and skips any \
                 `concurrent` limit",
                self.name()
            );
        });
    }

    /// Returns the meters of every listed plan.
    pub fn plan_meters(&self) -> impl Iterator<Item = &Meter> {
        self.plans.iter().flat_map(|tier| &tier.meters)
    }

    /// Parses a subject's override into meters.
    pub fn compile_override(&self, limits: &[String]) -> Result<Box<[Meter]>, Invalid> {
        Ok(create_meters(self.name(), &Limit::stack(limits, self.algorithm)?, self.ban.as_deref()))
    }

    /// Returns the names of the attributes that the rule reads.
    pub fn attributes(&self) -> impl Iterator<Item = &str> {
        let conditions = self.except.iter().chain([&self.matching]);
        let key_and_cost = self.by.0.iter().chain(self.cost_attribute());
        let has_calendar = self.iter_quotas().any(|quota| quota.calendar().is_some());
        (conditions.flat_map(Match::attributes))
            .chain(key_and_cost.map(|attribute| &*attribute.name))
            .chain((self.missing == Missing::Ip).then_some("ip"))
            .chain((!self.plans.is_empty()).then_some("plan"))
            .chain(has_calendar.then_some("renews"))
    }
}

/// The index of one of a rule's plans. It is out of range for the base tier.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TierId(usize);

/// A ban's timer comes last. An unlimited tier has no ban.
fn create_meters(rule_name: &str, limit: &Limit, ban: Option<&BanMeters>) -> Box<[Meter]> {
    let timer = ban.filter(|_| *limit != Limit::UNLIMITED).map(|ban| ban.timer);
    limit.quotas().iter().map(|&quota| Meter::new(rule_name, quota)).chain(timer).collect()
}
