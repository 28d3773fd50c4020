//! Losses of usage that nodes detect through their database.

use std::time::Duration;

use tidegate::UsageLossKind;
use tidegate::admin::Expect;

use super::{TestDatabase, on_every_database};
use crate::fixture::Fixture;
use crate::time_limit::{PROPAGATION_TIME, wait_within};

on_every_database!(
    memory_nodes_detect_each_other_unless_their_rules_are_local,
    a_live_change_is_reported_by_running_nodes_and_not_by_new_ones,
);

/// A node must lose its claim twice, and polls every two seconds.
const DETECTION_TIME: Duration = Duration::from_secs(10);
const RULES: &str = "rules: [{ name: api, by: user, limit: 5/1h }]";

fn has_loss(node: &Fixture, kind: UsageLossKind) -> bool {
    node.gate.usage_losses().iter().any(|loss| loss.kind == kind)
}

async fn memory_nodes_detect_each_other_unless_their_rules_are_local(database: TestDatabase) {
    let other_database = TestDatabase::sqlite();
    let _local_node =
        other_database.start_node(&format!("defaults: {{ engine: local }}\n{RULES}")).await;
    let single_node = other_database.start_node(RULES).await;
    let nodes = [database.start_node(RULES).await, database.start_node(RULES).await];
    let is_reported = |node: &Fixture| has_loss(node, UsageLossKind::CountersNotShared);
    wait_within(DETECTION_TIME, async || nodes.iter().all(is_reported)).await;
    assert!(!is_reported(&single_node));
}

async fn a_live_change_is_reported_by_running_nodes_and_not_by_new_ones(database: TestDatabase) {
    let nodes = [database.start_node(RULES).await, database.start_node(RULES).await];
    let admin = nodes[0].gate.admin("ann");
    let put_rule = async |name, text| {
        admin.put_rule(Some(name), text, None, Expect::Any).await.unwrap().unwrap().warning
    };
    assert_eq!(put_rule("api", "{ by: user, limit: 9/1h }").await, None);
    assert!(put_rule("api", "{ by: user, limit: 9/1d }").await.unwrap().contains("rule `api`"));
    wait_within(PROPAGATION_TIME, async || has_loss(&nodes[1], UsageLossKind::RuleChanged)).await;
    assert!(!has_loss(&database.start_node(RULES).await, UsageLossKind::RuleChanged));

    assert_eq!(put_rule("renamed", "{ by: user, limit: 9/1d }").await, None);
    let deletion = admin.delete_rule("api", Expect::Any).await.unwrap().unwrap();
    assert!(deletion.warning.unwrap().ends_with("rule `renamed`, as it appears to replace `api`"));
}
