//! Subjects in the admin API.

use tidegate::admin::{ErrorKind, Expect};
use tidegate::{Millis, Subject};

use super::{RULES, get_error_kind};
use crate::database::TestDatabase;
use crate::fixture::EPOCH;
use crate::time_limit::{PROPAGATION_TIME, wait_within};

const DAY: u64 = 86_400_000;

pub async fn a_temporary_override_preserves_the_plan(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let other = database.start_node(RULES).await;
    node.assign_subject("user", "alice", Subject::on_plan("business")).await;
    let admin = node.admin();
    let expiry = Some(Millis(EPOCH + DAY));
    let api_limits = ["50/1h".into()];
    let search_limits = ["60/1h".into()];
    let other_admin = other.admin();
    let results = tokio::join!(
        admin.set_override("user", "alice", "api", &api_limits, expiry),
        other_admin.set_override("user", "alice", "search", &search_limits, None),
    );
    assert!(results.0.is_ok() && results.1.is_ok(), "{results:?}");
    wait_within(PROPAGATION_TIME, async || {
        other.at(DAY - 1).get_limit_for("user=alice").await == Some(50)
    })
    .await;
    assert_eq!(other.at(DAY).get_limit_for("user=alice").await, Some(4));
    assert_eq!(other.get_limit_for("user=alice|path=/search").await, Some(60));

    // A subject can be submitted as it was read, but no new expiry may be in the past.
    let (mut expired, _) = other_admin.subject("user", "alice").await.unwrap().unwrap();
    let put = async |subject| other_admin.put_subject("user", "alice", subject, Expect::Any).await;
    assert!(put(expired.clone()).await.unwrap().is_none());
    expired.overrides_expire.insert("search".into(), Millis(EPOCH));
    let patch = |subject: &mut Subject| *subject = expired.clone();
    let patched = other_admin.update_subject("user", "alice", Expect::Any, patch).await;
    assert_eq!(patched.unwrap_err().message(), "`overridesExpire` of `api` is in the past");
    assert_eq!(
        put(expired).await.unwrap_err().message(),
        "`overridesExpire` of `search` is in the past"
    );

    // Removing an expired override needs no version.
    let plain = Subject::on_plan("business").with_override("search", ["60/1h"]);
    let result = admin.put_subject("user", "alice", plain.clone(), Expect::Unseen).await;
    assert_eq!(get_error_kind(result), ErrorKind::NeedsVersion);
    other_admin.put_subject("user", "alice", plain, Expect::Unseen).await.unwrap();
    assert_eq!(
        get_error_kind(admin.set_override("user", "alice", "apl", &api_limits, expiry).await),
        ErrorKind::Invalid
    );
}

pub async fn subjects_have_versions_and_a_history(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    let put =
        async |plan, expect| admin.put_subject("user", "al", Subject::on_plan(plan), expect).await;
    let first = put("free", Expect::Absent).await.unwrap().unwrap();
    let (_, version) = admin.subject("user", "al").await.unwrap().unwrap();
    put("business", Expect::Version(version.clone())).await.unwrap();
    assert_eq!(get_error_kind(put("other", Expect::Version(version)).await), ErrorKind::Stale);
    assert_eq!(get_error_kind(admin.undo(first.id).await), ErrorKind::Conflict);

    let removal = admin.delete_subject("user", "al", Expect::Unseen).await.unwrap().unwrap();
    assert_eq!(removal.steps[0].before.as_deref(), Some("plan: business\n"));
    assert_eq!(node.get_limit_for("user=al").await, Some(2));
    admin.undo(removal.id).await.unwrap();
    assert_eq!(node.get_limit_for("user=al").await, Some(4));
    assert_eq!(node.list_history().await.len(), 4);
}

pub async fn overrides_of_a_removed_rule_are_reported(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    node.assign_subject("user", "alice", Subject::default().with_override("search", ["9/1h"]))
        .await;
    node.load(&RULES.replace("name: search", "name: find"));
    wait_within(PROPAGATION_TIME, async || {
        node.describe_conflicts().contains("overrides of rule `search`")
    })
    .await;
    assert_eq!(node.gate.conflicts()[0].subjects, ["user/alice"]);
    node.admin().set_override("user", "alice", "search", &[], None).await.unwrap();
    wait_within(PROPAGATION_TIME, async || node.describe_conflicts().is_empty()).await;
}
