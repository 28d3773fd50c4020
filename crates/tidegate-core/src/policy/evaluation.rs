//! The state of one decision: the rules that matched, their keys, and their limits' verdicts.

use std::ops::Range;

use smallvec::SmallVec;

use super::derivation::DerivedCheck;
use super::{Features, LimitEntry, Rule, Tier};
use crate::base::arena::{Allocator, Arena};
use crate::base::attribute_slot::Slot;
use crate::base::check::Check;
use crate::base::clock::Millis;
use crate::store::Meter;

/// The keys, meters and derived checks of an [`Evaluation`] that it cannot borrow from a check or the policy.
#[derive(Default)]
pub struct EvaluationArena {
    keys: Arena<u8, 128>,
    meters: Arena<Meter, 2>,
    checks: Option<Box<DerivedCheck>>,
}

/// The policy fills in `rules`, the gate expands those into `limits`, and the stores add the verdicts.
pub struct Evaluation<'a> {
    pub rules: SmallVec<MatchedRule<'a>, 4>,
    /// The limits of all of `rules`, in order. A ban's timer follows its rule's limits.
    pub limits: SmallVec<LimitEntry<'a>, 6>,
    /// The union of the features of `limits` and their rules.
    pub features: Features,
    /// If true, every limit has a verdict that fits. It spares observers a scan.
    pub is_fully_charged: bool,
    /// Whether a check matched `deny`. Its rules are then listed only for the audit log.
    pub is_denied: bool,
    /// Whether the decision lists the outcome of each limit.
    pub has_detail: bool,
    /// The duration of the hold, if one was requested.
    pub hold_for_ms: Option<u64>,
    /// Whether a check's own cost stands in for a missing attribute that a rule takes its cost from.
    pub assumes_cost: bool,
    pub meter_allocator: Allocator<'a, Meter>,
    pub(super) key_allocator: Allocator<'a, u8>,
    /// The end of the arena's list of checks. It is `None` only while one is being added.
    checks_tail: Option<&'a mut Option<Box<DerivedCheck>>>,
}

/// A rule that applies to a check.
pub struct MatchedRule<'a> {
    pub rule: &'a Rule,
    pub tier: &'a Tier,
    /// The meters of `tier`, unless a proxy has supplied others.
    pub meters: &'a [Meter],
    pub key: &'a [u8],
    pub cost: u64,
    /// Whether the limits are only read, as for a check that costs 0 and requests no hold.
    pub is_peek: bool,
    /// Its range of [`Evaluation::limits`].
    pub limits: Range<u32>,
    /// The index of its check, when several make one decision.
    pub check_index: u32,
    pub(super) check: Option<&'a Check<'a>>,
}

/// A matched rule, with its limits.
#[derive(Clone, Copy)]
pub struct RuleView<'e, 'a> {
    pub matched: &'e MatchedRule<'a>,
    pub(super) evaluation: &'e Evaluation<'a>,
}

impl<'a> MatchedRule<'a> {
    #[inline(always)]
    pub(super) fn new(rule: &'a Rule, tier: &'a Tier, key: &'a [u8], cost: u64) -> Self {
        Self {
            rule,
            tier,
            meters: &tier.meters,
            key,
            cost,
            is_peek: cost == 0,
            limits: 0..0,
            check_index: 0,
            check: None,
        }
    }

    #[inline(always)]
    pub fn tenant(&self) -> Option<&'a str> {
        self.check?.get_non_blank(Slot::Tenant, "tenant")
    }

    /// Returns the check's attribute `renews`: a boundary of its calendar periods.
    #[inline]
    pub fn renews(&self) -> Option<Millis> {
        self.check?.get_non_blank(Slot::Other, "renews")?.parse().ok()
    }
}

impl<'a> Evaluation<'a> {
    #[inline(always)]
    pub fn new(arena: &'a mut EvaluationArena) -> Self {
        Self {
            rules: SmallVec::new(),
            limits: SmallVec::new(),
            features: Features::NONE,
            is_fully_charged: false,
            is_denied: false,
            has_detail: false,
            hold_for_ms: None,
            assumes_cost: false,
            meter_allocator: arena.meters.to_allocator(),
            key_allocator: arena.keys.to_allocator(),
            checks_tail: Some(&mut arena.checks),
        }
    }

    /// Moves `check` into the arena.
    pub(super) fn store_check(&mut self, check: Check<'static>) -> &'a Check<'a> {
        let link = self.checks_tail.take().expect("the list has a tail");
        let DerivedCheck { check, next } =
            &mut **link.insert(Box::new(DerivedCheck { check, next: None }));
        self.checks_tail = Some(next);
        check
    }

    /// Adds `rule` with a finished `key`, without testing its `match`.
    #[inline(always)]
    pub fn push_rule(&mut self, rule: &'a Rule, key: &'a [u8], cost: u64) -> &mut MatchedRule<'a> {
        self.rules.push_mut(MatchedRule::new(rule, rule.base_tier(), key, cost))
    }

    #[inline(always)]
    pub fn get_rule(&self, index: usize) -> RuleView<'_, 'a> {
        RuleView { matched: &self.rules[index], evaluation: self }
    }

    #[inline(always)]
    pub fn iter_rules(&self) -> impl Iterator<Item = RuleView<'_, 'a>> + Clone {
        self.rules.iter().map(|matched| RuleView { matched, evaluation: self })
    }
}

impl<'e, 'a> RuleView<'e, 'a> {
    #[inline(always)]
    pub fn rule(&self) -> &'a Rule {
        self.matched.rule
    }

    #[inline(always)]
    pub fn key(&self) -> &'a [u8] {
        self.matched.key
    }

    #[inline(always)]
    pub fn limits(&self) -> &'e [LimitEntry<'a>] {
        let Range { start, end } = self.matched.limits;
        &self.evaluation.limits[start as usize..end as usize]
    }
}
