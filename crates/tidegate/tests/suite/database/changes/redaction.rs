//! Redaction of the rows that were stored before a value became a secret.

use tidegate::Subject;
use tidegate::admin::{Expect, List};
use tidegate::database::AuditQuery;
use tidegate_testkit::wait_until_async;

use crate::database::TestDatabase;
use crate::fixture::{Fixture, check};

const RULES: &str = "
defaults: { algorithm: fixed-window, missing: skip, limit: 1/1h }
rules:
  - { name: api, by: key, audit: all, plans: { pro: 5/1h }, ban: { after: 1/1m, for: 1h } }
  - { name: pairs, match: by-name, by: [user, key] }
  - { name: addresses, by: ip }";

impl Fixture {
    /// Returns everything that the audit log, the history and the list of bans show.
    async fn dump_stored_rows(&self) -> String {
        let entries = self.read_entries(AuditQuery::default()).await;
        let admin = self.admin();
        format!(
            "{entries:?} {:?} {:?}",
            admin.changes(None).await.unwrap(),
            admin.bans(None).await.unwrap()
        )
    }
}

pub async fn declaring_a_secret_redacts_stored_rows(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    let long_key = format!("hunter2-{}", "x".repeat(300));
    for attributes in [
        "key=hunter2-a",
        "key=hunter2-b",
        "user=ann|key=hunter2-c|rule=pairs",
        &format!("key={long_key}"),
        &format!("user=ann|key={long_key}|rule=pairs"),
        "ip=2001:db8::1",
    ] {
        assert_eq!(node.outcomes(&[attributes; 2]).await, "+-");
    }
    let lifted = admin.unban(&check("key=hunter2-b")).await.unwrap().unwrap();
    admin.reset(&check("user=ann|key=hunter2-c|rule=pairs")).await.unwrap();
    let upgrade = admin.put_subject("key", "hunter2-d", Subject::on_plan("pro"), Expect::Any).await;
    let (_, denial) =
        admin.add_entry(List::Deny, "key: [hunter2-e, hunter2-f]", None, None).await.unwrap();
    node.put_rule("extra", "{ by: user, limit: 1/1h, match: { key: hunter2-g } }").await;
    admin.set_override("key", "hunter2-h", "pairs", &["2/1h".into()], None).await.unwrap();
    assert!(node.dump_stored_rows().await.contains("ann, hunter2-c"));

    node.load(&format!("identity: {{ secrets: [key, ip] }}{RULES}"));
    wait_until_async(async || {
        let rows = node.dump_stored_rows().await;
        !rows.contains("hunter2") && !rows.contains("2001:db8")
    })
    .await;
    assert!(node.dump_stored_rows().await.contains("Reset `ann, sha256:"));

    // Rows, totals, counters, subjects and entries still belong to their values.
    assert_eq!(node.outcomes(&["key=hunter2-a", "key=hunter2-e"]).await, "--");
    for (client, request_count) in [("hunter2-a", 3), (&long_key, 2)] {
        assert_eq!(node.read_totals(client).await, Some((request_count, request_count - 1)));
        assert_eq!(node.read_entries(AuditQuery::of(client)).await.len() as u64, request_count);
    }
    assert_eq!(node.get_limit_for("key=hunter2-d").await, Some(5));
    let digest = node.read_entries(AuditQuery::of("hunter2-b")).await.remove(0).client;
    assert!(!admin.explain(&check("").with("key", digest)).await.unwrap().decision.is_allowed());
    for change in [lifted, upgrade.unwrap().unwrap(), denial.unwrap()] {
        admin.undo(change.id).await.unwrap().unwrap();
    }
    assert_eq!(node.outcomes(&["key=hunter2-e"]).await, "+");
    assert!(!node.dump_stored_rows().await.contains("hunter2"));

    // A conflict lists its subjects as their rows show them.
    node.load(&format!("identity: {{ secrets: [key, ip] }}{}", RULES.replace("pairs", "renamed")));
    wait_until_async(async || !node.gate.conflicts().is_empty()).await;
    assert!(node.gate.conflicts()[0].subjects[0].starts_with("key/sha256:"));
}
