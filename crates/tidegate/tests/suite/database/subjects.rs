//! Plans, overrides and expiry.

use tidegate::{Millis, Subject};

use super::{TestDatabase, on_every_database};
use crate::fixture::{EPOCH, Fixture, check};
use crate::time_limit::{PROPAGATION_TIME, wait_within};

on_every_database!(
    a_change_of_plan_preserves_usage,
    the_most_specific_subject_applies,
    a_change_reaches_a_node_that_cached_the_subject,
    a_calendar_quota_resets_when_its_subject_renews,
    invalid_subjects_are_rejected_and_change_nothing,
);

pub const RULES: &str = "
defaults: { algorithm: fixed-window, missing: skip }
rules:
  - { name: api, by: [user, method], limit: 2/1h, plans: { business: 4/1h, internal: unlimited } }
  - { name: flood, by: ip, limit: unlimited }";

impl Fixture {
    pub(super) async fn get_limit_for(&self, attributes: &str) -> Option<u64> {
        self.decide(&format!("{attributes}|method=GET|cost=0")).await.limit()
    }

    pub(super) async fn assign_subject(&self, attribute: &str, value: &str, subject: Subject) {
        self.gate.set_subject(attribute, value, subject).await.unwrap();
    }
}

async fn a_change_of_plan_preserves_usage(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let alice = ["user=alice|method=GET"; 3];
    for (plan, outcomes) in [
        ("free", "++-"),
        ("Business", "++-"),
        ("free", "---"),
        ("business", "---"),
        ("internal", "+++"),
    ] {
        node.assign_subject("user", "alice", Subject::on_plan(plan)).await;
        assert_eq!(node.outcomes(&alice).await, outcomes, "{plan}");
    }
    assert_eq!(
        node.gate.subject("USER", "alice").await.unwrap(),
        Some(Subject::on_plan("internal"))
    );
    node.gate.remove_subject("user", "alice").await.unwrap();
    assert_eq!(node.gate.subject("user", "alice").await.unwrap(), None);
    assert_eq!(node.outcomes(&alice).await, "---");
}

async fn the_most_specific_subject_applies(database: TestDatabase) {
    let writer = database.start_node(RULES).await;
    let with_override = |limit: &str| Subject::on_plan("business").with_override("api", [limit]);
    writer.assign_subject("user", "own", with_override("7/1h")).await;
    writer
        .assign_subject("user", "trial", with_override("9/1h").expiring(Millis(EPOCH + 10)))
        .await;
    writer.assign_subject("user", "lost", Subject::on_plan("no such plan")).await;
    writer.assign_subject("user", "Own\0", Subject::on_plan("internal")).await;
    writer.assign_subject("tenant", "acme", Subject::on_plan("business")).await;
    writer.assign_subject("tenant", "big", with_override("50/1h")).await;
    writer
        .assign_subject(
            "ip",
            "2001:db8:1:2::9",
            Subject::default().with_override("flood", ["1/1h"]),
        )
        .await;

    // This node has to look each one up.
    let node = database.start_node(RULES).await;
    for (time, attributes, limit) in [
        (0, "user=unlisted", Some(2)),
        (0, "user=unlisted|plan=business", Some(4)),
        (0, "user=unlisted|tenant=acme|plan=internal", Some(4)),
        (0, "user=unlisted|tenant=big", Some(50)),
        (0, "user=own|tenant=big", Some(7)),
        (0, "user=Own\0", None),
        (0, "user=lost|tenant=acme|plan=business", Some(2)),
        (0, "user=acme", Some(2)),
        (0, "ip=2001:db8:1:3::1", Some(1)),
        (0, "ip=2001:db8:2::1", None),
        (9, "user=trial", Some(9)),
        (10, "user=trial", Some(2)),
        (10, "user=trial|tenant=acme", Some(4)),
    ] {
        assert_eq!(node.at(time).get_limit_for(attributes).await, limit, "{attributes}");
    }
    let batch =
        ["user=own|method=PUT", "user=unknown|method=PUT", "user=new|tenant=acme|method=PUT"];
    let decisions =
        database.start_node(RULES).await.gate.check_each(&batch.map(check)).await.unwrap();
    assert_eq!(
        decisions.iter().map(|decision| decision.remaining()).collect::<Vec<_>>(),
        [6, 1, 3]
    );

    node.assign_subject("user", "daily", with_override("1/1d")).await;
    assert_eq!(node.outcomes(&["user=daily|method=GET"; 2]).await, "+-");
    node.gate.reset(&check("user=daily|method=GET")).await.unwrap();
    assert_eq!(node.outcomes(&["user=daily|method=GET"]).await, "+");
}

async fn a_change_reaches_a_node_that_cached_the_subject(database: TestDatabase) {
    let writer = database.start_node(RULES).await;
    let node = database.start_node(RULES).await;
    assert_eq!(node.get_limit_for("user=alice").await, Some(2));
    for (user, subject, limit) in [
        ("alice", Subject::on_plan("business"), 4),
        ("bob", Subject::on_plan("business"), 4),
        ("alice", Subject::default(), 2),
    ] {
        let attributes = &format!("user={user}");
        assert_ne!(node.get_limit_for(attributes).await, Some(limit));
        writer.assign_subject("user", user, subject).await;
        wait_within(PROPAGATION_TIME, async || node.get_limit_for(attributes).await == Some(limit))
            .await;
    }
    // More than a page of changes, with the one that matters last.
    let subjects = (0..2_500).map(|index| (index.to_string(), Subject::on_plan("internal")));
    writer.gate.set_subjects("user", subjects).await.unwrap();
    writer.assign_subject("user", "bob", Subject::on_plan("internal")).await;
    wait_within(PROPAGATION_TIME, async || node.get_limit_for("user=bob").await.is_none()).await;
}

async fn a_calendar_quota_resets_when_its_subject_renews(database: TestDatabase) {
    let rules = "rules: [{ name: api, by: user, limit: 9/month }]";
    let writer = database.start_node(rules).await;
    let parse_time = |text: &str| text.parse().unwrap();
    let renewing = |text| Subject::default().renewing(parse_time(text));
    writer.assign_subject("user", "own", renewing("2020-01-10T09:30Z")).await;
    writer.assign_subject("tenant", "acme", renewing("2020-01-20T00:00Z")).await;

    // It is 1 July 2027.
    let node = database.start_node(rules).await;
    for (attributes, reset_time) in [
        ("user=plain", "2027-08-01T00:00Z"),
        ("user=member|tenant=acme", "2027-07-20T00:00Z"),
        ("user=own|tenant=acme|renews=2020-01-05T00:00Z", "2027-07-10T09:30Z"),
    ] {
        assert_eq!(
            node.decide(attributes).await.reset_at(),
            Some(parse_time(reset_time)),
            "{attributes}"
        );
    }
}

async fn invalid_subjects_are_rejected_and_change_nothing(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let with_override =
        |rule: &str, limit: &str| Subject::on_plan("business").with_override(rule, [limit]);
    for (attribute, value, subject, cause) in [
        ("user", "alice", with_override("apl", "5/1h"), "did you mean `api`"),
        ("user", "alice", with_override("api", "5/1h burst 9"), "has no burst"),
        ("user", "alice", with_override("flood", "5/1h"), "does not count by `user`"),
        ("user", "alice", Subject::on_plan(" "), "`plan`"),
        ("user", " ", Subject::on_plan("business"), "blank"),
        ("ip", "alice", Subject::on_plan("business"), "IP address"),
        ("a b", "alice", Subject::on_plan("business"), "not an attribute"),
    ] {
        let error = node.gate.set_subject(attribute, value, subject).await.unwrap_err();
        assert!(error.to_string().contains(cause) && !error.is_transient(), "{error}");
    }
    assert_eq!(node.gate.subject("user", "alice").await.unwrap(), None);
}
