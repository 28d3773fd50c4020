//! A policy that was derived by a series of changes behaves like one that was built at once.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{By, Evaluation, Match, Policy, PolicyChanges, Position, Rule};
use crate::base::check::Check;

fn generate_match(rng: &mut Rng) -> Match {
    let number = rng.u8(..40);
    let (attribute, pattern) = match rng.u8(..4) {
        0 => ("path", format!("/api/{number}/**")),
        1 => ("ip", format!("192.0.2.{number}")),
        2 => ("user", format!("*@{number}.example")),
        _ => ("tenant", format!("tenant-{number}")),
    };
    Match::new(attribute, [pattern]).unwrap()
}

fn generate_rule(rng: &mut Rng, position: Position) -> Rule {
    let rule = Rule::new(&format!("rule-{}", position.0), By::GLOBAL, "1/1s".parse().unwrap());
    rule.unwrap().matching(generate_match(rng)).group(&format!("group-{}", rng.u8(..30))).unwrap()
}

/// Inserts, replaces or removes some items, in both `items` and the returned changes.
fn generate_changes<T: Clone>(
    rng: &mut Rng,
    items: &mut BTreeMap<Position, T>,
    generate_item: fn(&mut Rng, Position) -> T,
) -> BTreeMap<Position, Option<T>> {
    let change_count = [0, 1, 1, 1, 1, 2, 5, 300][rng.usize(..8)];
    let removal_percentage = [0, 30, 95][rng.usize(..3)];
    let mut changes = BTreeMap::new();
    for _ in 0..change_count {
        let position = Position(rng.u128(..400));
        let item = (rng.u8(..100) >= removal_percentage).then(|| generate_item(rng, position));
        match item.clone() {
            Some(item) => items.insert(position, item),
            None => items.remove(&position),
        };
        changes.insert(position, item);
    }
    changes
}

fn evaluate_check(policy: &Policy, check: &Check<'_>) -> (bool, Vec<&'static str>) {
    let mut arena = super::EvaluationArena::default();
    let mut evaluation = Evaluation::new(&mut arena);
    policy.evaluate(check, 0, &mut evaluation).unwrap();
    (evaluation.is_denied, evaluation.rules.iter().map(|matched| matched.rule.name()).collect())
}

#[test]
fn changed_policy_equals_rebuilt_policy() {
    let rng = &mut Rng::with_seed(1);
    let mut policy = Policy::default();
    let (mut rules, mut deny_entries) = (BTreeMap::new(), BTreeMap::new());
    for step in 0..150 {
        let previous = policy;
        policy = previous.with_changes(PolicyChanges {
            rules: generate_changes(rng, &mut rules, generate_rule),
            deny: generate_changes(rng, &mut deny_entries, |rng, _| generate_match(rng)),
            ..PolicyChanges::default()
        });
        for (policy, other) in [(&policy, &previous), (&previous, &policy)] {
            let is_shared = |rule: &&Rule| {
                other.rule(rule.name()).is_some_and(|other| std::ptr::eq(*rule, other))
            };
            let expected = policy.iter_rules().filter(|rule| !is_shared(rule)).map(Rule::name);
            assert!(policy.iter_unshared_rules(other).map(Rule::name).eq(expected), "step {step}");
        }
        let builder = deny_entries
            .values()
            .cloned()
            .fold(Policy::builder(), |builder, entry| builder.deny(entry));
        let expected =
            rules.values().cloned().try_fold(builder, |builder, rule| builder.rule(rule));
        let expected = expected.unwrap().build();

        let list_names = |policy: &Policy| Vec::from_iter(policy.rules().iter().map(Rule::name));
        assert_eq!(list_names(&policy), list_names(&expected), "step {step}");
        assert_eq!(policy.attributes(), expected.attributes(), "step {step}");
        for (&position, rule) in &rules {
            assert_eq!(policy.rule_position(rule.name()), Some(position), "step {step}");
        }
        for _ in 0..20 {
            let check = Check::new()
                .with("path", format!("/api/{}/orders", rng.u8(..60)))
                .with("ip", format!("192.0.2.{}", rng.u8(..60)))
                .with("user", format!("alice@{}.example", rng.u8(..60)))
                .with("tenant", format!("tenant-{}", rng.u8(..60)));
            assert_eq!(
                evaluate_check(&policy, &check),
                evaluate_check(&expected, &check),
                "step {step}"
            );
        }
    }
}
