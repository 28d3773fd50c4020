//! Version 1 of the tables, as a server wrote them. Every release must open them.

use std::fs;

use tidegate::Reason;
use tidegate::admin::List;

use crate::database::TestDatabase;

const SAMPLE: &[u8] = include_bytes!("../../../fixtures/database-1");

/// The rules file of the server that wrote the sample.
const RULES: &str = "
deny: [{ user: mallory }]
rules:
  - { name: api, by: user, limit: 2/1h, plans: { business: 4/1h }, audit: all }
  - { name: login, match: by-name, by: user, limit: 1/1h, ban: { after: 1/1m, for: 520w } }";

#[tokio::test]
async fn the_first_format_is_read_written_and_undone() {
    let database = TestDatabase::sqlite();
    fs::create_dir(database.directory.path().join("new")).unwrap();
    fs::write(database.directory.path().join("new/tidegate.db"), SAMPLE).unwrap();
    let node = database.start_node(RULES).await;
    let admin = node.admin();

    assert_eq!((&*node.list_rule_names(), &*node.describe_conflicts()), ("export api login", ""));
    assert_eq!(
        [node.get_limit_for("user=alice").await, node.get_limit_for("user=bob").await],
        [Some(9), Some(3)]
    );
    assert_eq!(node.decide("header.x-api-key=sk-1").await.reason(), Some(Reason::Denied));
    assert_eq!(admin.entries(List::Deny).await.unwrap()[1].note.as_deref(), Some("leaked"));
    assert_eq!(node.outcomes(&["user=alice"]).await, "+");
    assert_eq!(node.read_totals("alice").await, Some((2, 0)));

    let changes = admin.changes(None).await.unwrap().items;
    assert_eq!(changes[0].summary, "Lifted the ban of `eve` under rule `login`");
    for change in changes {
        admin.undo(change.id).await.unwrap().unwrap();
    }
    assert_eq!(admin.bans(None).await.unwrap().items[0].client, "eve");
    assert_eq!((node.get_limit_for("user=alice").await, node.gate.has_changes()), (Some(2), false));
}
