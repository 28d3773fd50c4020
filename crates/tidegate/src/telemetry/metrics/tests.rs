//! The counters of removed rules are released, whether or not snapshots are taken.

use super::*;
use crate::check::Check;
use crate::gate::{ProxyCheck, ProxyOptions};
use crate::policy::By;

const RULE_COUNT: usize = 2_000;

fn create_rule(name: &str) -> Rule {
    Rule::new(name, By::GLOBAL, "1000/1h".parse().unwrap()).unwrap().by_name()
}

fn build_policy(names: &[String]) -> Policy {
    let mut rules = names.iter().map(|name| create_rule(name));
    rules.try_fold(Policy::builder(), |builder, rule| builder.rule(rule)).unwrap().build()
}

async fn charge_rule(gate: &Gate, name: &str) {
    assert!(gate.check(&Check::new().rule(name)).await.unwrap().is_allowed());
}

async fn charge_outside_policy(gate: &Gate, rule: &Rule) {
    let checks = [ProxyCheck::Charge { rule, quota: None, key: "alice", cost: 1 }];
    assert!(gate.check_for_proxy(&checks, ProxyOptions::default()).await.unwrap().is_allowed());
}

#[tokio::test]
async fn reloads_with_new_names_release_the_old_counters() {
    let mut builder = Gate::builder();
    let metrics = builder.metrics();
    let gate = builder.build();
    let unlisted_rule = create_rule("unlisted");
    for reload in 0..30 {
        let names = (0..RULE_COUNT).map(|index| format!("reload-{reload}-{index}"));
        let names = Vec::from_iter(names.chain(["unchanged".to_owned()]));
        gate.set_policy(build_policy(&names));
        for name in &names {
            charge_rule(&gate, name).await;
        }
        charge_outside_policy(&gate, &unlisted_rule).await;
        let cached_count = metrics.threads.get().unwrap().rules.borrow().by_number.len();
        assert!(cached_count.max(lock(&metrics.registry).rules.len()) < 3 * RULE_COUNT);
    }
    let snapshot = metrics.snapshot();
    assert_eq!(snapshot.rules.len(), RULE_COUNT + 2);
    assert_eq!(["unchanged", "unlisted"].map(|name| snapshot.rules[name].passed), [30, 30]);
    assert_eq!(snapshot.decisions(), 30 * (RULE_COUNT as u64 + 2));
    let families = snapshot.list_metric_families(&gate);
    let rule_checks = families.iter().find(|family| family.name == "rule_checks").unwrap();
    assert_eq!(rule_checks.series.len(), 2 * (RULE_COUNT + 1) + 1);
}

#[tokio::test]
async fn rule_that_returns_is_counted_from_zero() {
    let mut builder = Gate::builder();
    let metrics = builder.metrics();
    let gate = builder.build();
    let external_rule = create_rule("external");
    for _ in 0..2 {
        gate.set_policy(build_policy(&["api".to_owned()]));
        metrics.set_external_rules([("external", external_rule.clone())].into());
        charge_rule(&gate, "api").await;
        charge_outside_policy(&gate, &external_rule).await;
        assert!(metrics.snapshot().rules.values().map(|counts| counts.passed).eq([1, 1]));

        gate.set_policy(Policy::default());
        metrics.set_external_rules(RulesByName::new());
        assert!(metrics.snapshot().rules.is_empty());
        // This decision started before its rule was removed.
        charge_outside_policy(&gate, &external_rule).await;
        assert!(metrics.snapshot().rules.is_empty());
    }
}
