//! Explanations of checks.

use tidegate::database::AuditQuery;
use tidegate::{Millis, Subject};
use tidegate_testkit::{Proxy, SqlKind, SqlServer};

use crate::database::TestDatabase;
use crate::fixture::{EPOCH, check};

const RULES: &str = "
defaults: { algorithm: fixed-window, audit: all }
exempt: [{ path: /health }, { path: /health }, { user: boss }]
deny: [{ user: mallory }]
rules:
  - { name: login, group: g, match: { path: /login, method: POST }, by: user, limit: [1/1h, 2 concurrent],
      charge_on: 401, ban: { after: 1/1m, for: 2h } }
  - { name: api, group: g, except: { path: /free }, by: user, limit: [2/1h, 9/1d], plans: { business: 4/1h } }
  - { name: flood, by: ip, missing: skip, limit: 1/1h, shadow: true }
  - { name: named, match: by-name, by: user, limit: 1/1h }";

#[tokio::test]
async fn explain_predicts_each_decision_and_charges_nothing() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    node.assign_subject("tenant", "acme", Subject::on_plan("business")).await;
    let login = "user=eve|path=/login|method=POST";
    for (attributes, summary) in [
        ("user=al|ip=10.0.0.1", "Allowed: under rule `api`, `al` has 2 left of 2/1h."),
        ("user=al|ip=10.0.0.1", "Allowed: under rule `api`, `al` has 1 left of 2/1h."),
        ("user=al", "Refused by rule `api`: `al` has 0 left of 2/1h; retry in 1h."),
        (
            "user=al|tenant=acme",
            "Allowed: under rule `api`, `al` has 2 left of 4/1h on the plan `business`.",
        ),
        ("user=bo|cost=3", "Refused by rule `api`: a cost of 3 exceeds the capacity of 2/1h."),
        ("user=al|path=/free", "Allowed: no limit applies."),
        ("user=boss", "Allowed by the `exempt` entry {user: boss}."),
        ("user=mallory|path=/health", "Refused by the `deny` entry {user: mallory}."),
        (login, "Allowed: under rule `login`, `eve` has 1 left of 1/1h."),
    ] {
        let explanation = node.admin().explain(&check(attributes)).await.unwrap();
        assert_eq!(explanation.summary.split(" But ").next(), Some(summary));
        let predicted = explanation.decision;
        let actual = node.decide(attributes).await;
        assert_eq!(
            (predicted.reason(), predicted.retry_after()),
            (actual.reason(), actual.retry_after())
        );
        assert!(predicted.shadow().eq(actual.shadow()));
    }
    assert_eq!(node.outcomes(&[login]).await, "-");
    let explanation = node.admin().explain(&check(login)).await.unwrap();
    assert_eq!(
        explanation.summary,
        "Refused by rule `login`, which has banned the client; retry in 2h."
    );
    assert_eq!(explanation.rules[0].why, "`path` and `method` satisfy its `match`");
    assert_eq!(
        explanation.rules[0].behind_proxy.as_deref().unwrap(),
        "forward-auth and Envoy skip its `concurrent` limit, and charge every attempt, whatever its `charge_on`, and start no ban"
    );
    assert_eq!(node.read_entries(AuditQuery::of("eve")).await.len(), 2);
}

#[tokio::test]
async fn explain_reports_skipped_rules_and_the_source_of_each_plan() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    for (attributes, rule, why) in [
        ("user=a", "login", "its `match` needs `path`, which the check lacks"),
        ("user=a|path=/login|method=GET", "login", "`method` does not satisfy its `match`"),
        ("user=a|path=/login|method=POST", "api", "rule `login` comes first in its group"),
        ("user=a|path=/free", "api", "its `except` excludes the request"),
        ("user=a", "flood", "it counts by `ip`, which the check lacks"),
        ("user=a", "named", "it applies only to checks that name it"),
    ] {
        let skipped = admin.explain(&check(attributes)).await.unwrap().skipped;
        assert_eq!(skipped.iter().find(|other| other.name == rule).unwrap().why, why);
    }
    node.assign_subject("tenant", "acme", Subject::on_plan("business")).await;
    node.assign_subject("user", "lost", Subject::on_plan("gold")).await;
    let end = Some(Millis(EPOCH + 9));
    admin.set_override("user", "own", "api", &["7/1h".into()], end).await.unwrap();
    for (attributes, plan, overridden, limit) in [
        ("user=a|plan=business", Some(("business", "the attribute `plan`", true)), None, 4),
        ("user=a|tenant=acme", Some(("business", "tenant `acme`", true)), None, 4),
        ("user=lost|tenant=acme", Some(("gold", "user `lost`", false)), None, 2),
        ("user=own", None, Some(("7/1h", "user `own`", end)), 7),
    ] {
        let rule = &admin.explain(&check(attributes)).await.unwrap().rules[0];
        assert_eq!(
            rule.plan.as_ref().map(|plan| (&*plan.value, &*plan.from, plan.is_listed)),
            plan
        );
        assert_eq!(
            rule.overridden.as_ref().map(|limits| (&*limits.value, &*limits.from, limits.expires)),
            overridden
        );
        assert_eq!(rule.limits[0].decision.remaining(), limit);
    }
}

#[tokio::test]
async fn explain_names_the_rules_skipped_for_a_missing_attribute() {
    let rules = "rules:
      - { name: api, match: { path: /api }, by: user, limit: 0/1h }
      - { name: login, match: { path: /login }, by: ip, limit: 0/1h }
      - { name: team, by: [key, tenant], missing: skip, limit: 0/1h }";
    let database = TestDatabase::sqlite();
    let node = database.start_node(rules).await;
    let cause = "skipped because an attribute is missing: pass it";
    for (attributes, caveat) in [
        (
            "user=a",
            format!(" But rule `api` was {cause} (`-a path=…`), or name the rule (`-r api`)."),
        ),
        (
            "user=a|ip=::1",
            format!(
                " But rules `api`, `login` were {cause} (`-a path=…`), or name the rule (`-r api`)."
            ),
        ),
        ("key=k", format!(" But rule `team` was {cause} (`-a tenant=…`).")),
        ("user=a|path=/other", String::new()),
    ] {
        let summary = node.admin().explain(&check(attributes)).await.unwrap().summary;
        assert_eq!(summary, format!("Allowed: no limit applies.{caveat}"));
    }
    let rule = "rules: [{ name: api, match: { path: /api }, by: user, missing: ip, limit: 0/1h }]";
    let summary =
        database.start_node(rule).await.admin().explain(&check("ip=::1")).await.unwrap().summary;
    assert!(summary.ends_with("(`-a path=…`), or name the rule (`-r api`)."), "{summary}");
}

#[tokio::test]
async fn explaining_unbanning_and_resetting_need_no_cost() {
    let database = TestDatabase::sqlite();
    let rule = "{ name: llm, by: user, cost: tokens, limit: 90/1h, ban: { after: 1/1m, for: 1h } }";
    let node = database.start_node(&format!("rules: [{rule}]")).await;
    let admin = node.admin();
    let al_check = &check("user=al");
    assert_eq!(node.outcomes(&["user=al|tokens=60"; 2]).await, "+-");
    assert!(admin.explain(al_check).await.unwrap().rules[0].banned_for.is_some());
    admin.unban(al_check).await.unwrap().unwrap();
    let summary = async || admin.explain(al_check).await.unwrap().summary;
    assert_eq!(summary().await, "Allowed: under rule `llm`, `al` has 30 left of 90/1h.");
    admin.reset(al_check).await.unwrap().unwrap();
    assert_eq!(summary().await, "Allowed: under rule `llm`, `al` has 90 left of 90/1h.");
    assert!(admin.explain(&check("user=al|tokens=many")).await.is_err());
}

#[tokio::test]
async fn concurrent_calls_share_database_reads() {
    let server = SqlServer::start(SqlKind::Postgres);
    let proxy = Proxy::to(server.port);
    let [direct, proxied] = [server.port, proxy.port()].map(|port| format!(":{port}/"));
    let database = TestDatabase::from_url(server.new_database().replace(&direct, &proxied));
    let node = database.start_node("rules: [{ name: api, by: global, limit: 1/1h }]").await;
    let admin = node.admin();
    let alice_check = check("user=al");
    let before = proxy.commands();
    let explanations =
        futures_util::future::join_all((0..1_000).map(|_| admin.explain(&alice_check))).await;
    assert!(
        explanations.iter().all(|explanation| explanation.as_ref().unwrap().decision.is_allowed())
    );
    let commands = proxy.commands() - before;
    assert!((1..200).contains(&commands), "{commands}");
}

#[tokio::test]
async fn explain_reports_an_unknown_plan() {
    let mut server = SqlServer::start(SqlKind::Postgres);
    let database = TestDatabase::from_url(server.new_database());
    let node = database.start_node(RULES).await;
    node.assign_subject("user", "al", Subject::on_plan("business")).await;
    server.kill();
    let explanation = node.admin().explain(&check("user=bo")).await.unwrap();
    assert!(explanation.decision.is_degraded());
    assert!(
        explanation.summary.contains("The lookup of the client's plan failed"),
        "{}",
        explanation.summary
    );
}
