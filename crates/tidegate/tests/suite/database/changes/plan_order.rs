//! The order of a rule's plans, which decides among a list of plans, survives the admin API.

use crate::database::TestDatabase;
use crate::fixture::check;

#[tokio::test]
async fn a_live_change_preserves_or_replaces_the_order_of_plans() {
    let database = TestDatabase::sqlite();
    let rules = "defaults: { plans: { pro: 9/1h, basic: 5/1h } }\nrules: [{ name: api, by: user, limit: 1/1h }]";
    let node = database.start_node(rules).await;
    let member = check("user=a|cost=0").with_list("plan", ["basic", "pro"]);
    let get_remaining = async || node.gate.check(&member).await.unwrap().remaining();

    let rule = node.admin().rule("api").await.unwrap();
    for (text, limit) in [(&rule.yaml, "2/1h"), (&rule.json, "3/1h")] {
        node.put_rule("api", &text.replace("1/1h", limit)).await;
        assert_eq!(get_remaining().await, 9, "{text}");
    }
    node.put_rule("api", "{ by: user, limit: 1/1h, plans: { basic: 5/1h, pro: 9/1h } }").await;
    assert_eq!(get_remaining().await, 5);
}
