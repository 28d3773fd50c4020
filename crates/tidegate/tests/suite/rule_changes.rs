//! Which changes of policy are reported as restarting usage.

use tidegate::config::Reader;
use tidegate::{Gate, UsageLossKind};

use crate::fixture::{Fixture, StoreKind};

const PERIOD: Option<&str> = Some("rule `a`, as its period or algorithm changed");

fn create_file(rules: &str) -> String {
    format!("defaults: {{ by: user, limit: 5/1h }}\nrules: [{rules}]")
}

/// Activates each of `rule_lists` in order, and returns what is reported.
async fn get_report(rule_lists: &[&str]) -> Option<String> {
    let fixture = Fixture::new(StoreKind::Memory, "").await;
    fixture.load(&create_file(rule_lists[0]));
    // The first load adds rules, which must not count as the start of a rename.
    fixture.at(3_600_000);
    rule_lists[1..].iter().for_each(|rules| fixture.load(&create_file(rules)));
    let loss = fixture.gate.usage_losses().pop()?;
    assert_eq!(loss.kind, UsageLossKind::RuleChanged);
    Some(loss.message.strip_prefix("usage restarts from zero for ").unwrap().to_owned())
}

#[tokio::test]
async fn only_a_change_that_restarts_usage_is_reported() {
    for (old, new, expected) in [
        ("{ name: a }", "{ name: a, limit: 9/1h burst 20, match: { path: /a } }", None),
        ("{ name: a }", "{ name: a, limit: 5/60m }", None),
        ("{ name: a }", "{ name: a, limit: [1/1s, 5/1h] }", None),
        ("{ name: a, limit: [1/1s, 5/1h] }", "{ name: a }", None),
        ("{ name: a }", "{ name: a, plans: { pro: 50/1h, staff: unlimited } }", None),
        ("{ name: a }", "{ name: a, ban: { after: 1/1m, for: 1h }, engine: local }", None),
        ("{ name: a }", "{ name: a }, { name: b }", None),
        ("{ name: a }, { name: b }", "{ name: a }", None),
        ("{ name: a }", "{ name: a, limit: 5/2h }", PERIOD),
        ("{ name: a }", "{ name: a, algorithm: fixed-window }", PERIOD),
        ("{ name: a }", "{ name: a, refill: interval }", PERIOD),
        ("{ name: a, plans: { pro: 9/month } }", "{ name: a, plans: { pro: 9/week } }", PERIOD),
        ("{ name: a }", "{ name: a, by: tenant }", Some("rule `a`, as its `by` changed")),
        ("{ name: a }", "{ name: b, limit: 1/1d }", Some("rule `b`, as it appears to replace `a`")),
        (
            "{ name: a }, { name: b, by: ip }",
            "{ name: c, by: ip }, { name: d, by: tenant }",
            Some("rule `c`, as it appears to replace `b`"),
        ),
    ] {
        assert_eq!(get_report(&[old, new]).await.as_deref(), expected, "{old} to {new}");
    }
}

#[tokio::test]
async fn a_rename_in_two_changes_is_reported() {
    let renamed = Some("rule `b`, as it appears to replace `a`");
    for (rule_lists, expected) in [
        (&["{ name: a }", "{ name: a }, { name: b }", "{ name: b }"][..], renamed),
        (&["{ name: a }", "", "{ name: b }"], renamed),
        (&["{ name: a }", "{ name: a }, { name: b, by: ip }", "{ name: b, by: ip }"], None),
        (&["{ name: a }", "{ name: a }, { name: b }", "{ name: a }", ""], None),
        (&["{ name: a }", "", "{ name: a }", "{ name: a }, { name: b }"], None),
    ] {
        assert_eq!(get_report(rule_lists).await.as_deref(), expected, "{rule_lists:?}");
    }
}

#[tokio::test]
async fn a_report_names_five_rules() {
    let [old, new] = ["1h", "2h"].map(|period| {
        let rules = (0..8).map(|index| format!("{{ name: r{index}, limit: 5/{period} }}"));
        Vec::from_iter(rules).join(", ")
    });
    let report = get_report(&[&old, &new]).await.unwrap();
    assert!(report.matches("rule `").count() == 5 && report.ends_with("and 3 more"), "{report}");
}

#[tokio::test]
async fn a_move_to_the_shared_store_is_reported() {
    let redis = tidegate_testkit::Redis::start();
    let fixture =
        Fixture::new(StoreKind::Redis(redis.url().leak()), &create_file("{ name: a }")).await;
    fixture.load(&create_file("{ name: a, engine: leased }"));
    assert_eq!(fixture.gate.usage_losses(), []);
    fixture.load(&create_file("{ name: a, engine: local }"));
    assert!(fixture.gate.usage_losses()[0].message.contains("between memory and the shared store"));
}

#[test]
fn a_report_shows_no_name_from_a_variable() {
    let reader = Reader::default().variables(|_| Some("SEKname".to_owned()));
    let read_policy = |rules| reader.yaml(&create_file(rules)).unwrap().policy;
    let gate = Gate::builder().policy(read_policy("{ name: '${NAME}' }")).build();
    for rules in ["{ name: '${NAME}', limit: 5/1d }", "{ name: a }", "{ name: '${NAME}' }"] {
        gate.set_policy(read_policy(rules));
        let message = &gate.usage_losses()[0].message;
        assert!(message.contains("`${NAME}`") && !message.contains("SEK"), "{message}");
    }
}
