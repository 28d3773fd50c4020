//! Nodes apply changes incrementally, and reach the same state as a node that reads everything.

use fastrand::Rng;
use tidegate::Millis;
use tidegate::admin::{AdminError, ErrorKind, Expect, List};
use tidegate::policy::{Match, Rule};
use tidegate_testkit::{SqlKind, SqlServer};

use super::RULES;
use crate::database::TestDatabase;
use crate::fixture::{EPOCH, Fixture};

const RULE_NAMES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];
/// With this many, a changed policy shares a segment with the previous one.
const UNCHANGED_RULE_COUNT: usize = 40;

fn generate_rule(rng: &mut Rng, name: &str) -> String {
    // A stored rule with this variable is unfit under a file that does not use it.
    let limit = ["1/1h", "1/1h", "2/1h", "3/1d", "'${UNSET_LIMIT:-4/1h}'"][rng.usize(..5)];
    format!("{{ name: {name}, by: user, limit: {limit} }}")
}

fn generate_entry(rng: &mut Rng) -> String {
    format!("{{ user: user-{} }}", rng.u8(..6))
}

fn generate_file(rng: &mut Rng) -> String {
    let mut names = RULE_NAMES;
    rng.shuffle(&mut names);
    let rules = names[..rng.usize(2..7)].iter().map(|name| generate_rule(rng, name));
    let unchanged_rules = (0..UNCHANGED_RULE_COUNT)
        .map(|index| format!("{{ name: unchanged-{index}, by: ip, limit: 1/1h }}"));
    let rules = Vec::from_iter(unchanged_rules.chain(rules)).join(", ");
    // A list may contain duplicates.
    let [exempt, deny] =
        [2, 4].map(|count| Vec::from_iter((0..count).map(|_| generate_entry(rng))).join(", "));
    let setting = ["", "", "enabled: false", "response: { message: Slow down }"][rng.usize(..4)];
    format!("{setting}\nexempt: [{exempt}]\ndeny: [{deny}]\nrules: [{rules}]")
}

async fn make_random_change(rng: &mut Rng, node: &Fixture) -> Result<bool, AdminError> {
    let admin = node.admin();
    let [name, target] = [(); 2].map(|()| RULE_NAMES[rng.usize(..RULE_NAMES.len())]);
    let list = if rng.bool() { List::Exempt } else { List::Deny };
    let change = match rng.u8(..14) {
        0..3 => admin.put_rule(None, &generate_rule(rng, name), None, Expect::Any).await?,
        3..5 => admin.put_rule(None, &generate_rule(rng, name), Some(target), Expect::Any).await?,
        5 => admin.delete_rule(name, Expect::Any).await?,
        6 => admin.revert_rule(name, Expect::Any).await?,
        7..10 => {
            let expires = rng.bool().then(|| node.gate.now() + rng.u64(1..30_000));
            admin.add_entry(list, &generate_entry(rng), expires, None).await?.1
        }
        10 => {
            let entry = rng.choice(admin.entries(list).await?);
            admin.remove_entry(list, &entry.map_or_default(|entry| entry.id)).await?
        }
        11 => admin.import(&generate_file(rng), Expect::Any).await?,
        _ => {
            let last_id = admin.changes(None).await?.items.first().map_or(0, |change| change.id);
            admin.undo(last_id.saturating_sub(rng.u64(..3))).await?
        }
    };
    Ok(change.is_some())
}

/// Describes what the admin API shows, the policy that decisions use, and the copy of the edits.
async fn describe_state(node: &Fixture) -> Vec<String> {
    let admin = node.admin();
    let rules = admin.rules().await.unwrap();
    let policy = node.gate.policy();
    let describe_rule = |rule: &Rule| format!("{} {}", rule.name(), rule.limit());
    let active_rules = rules.iter().filter(|rule| rule.origin.is_active());
    assert!(active_rules.map(|rule| &*rule.name).eq(policy.rules().iter().map(Rule::name)));
    let mut cache = Vec::new();
    node.database().save_cache(&mut cache).unwrap();
    let lists: [&[Match]; 2] = policy.lists();
    vec![
        format!("{rules:?}"),
        format!("{:?}", admin.entries(List::Exempt).await),
        format!("{:?}", admin.entries(List::Deny).await),
        node.describe_conflicts(),
        format!("{:?}", Vec::from_iter(policy.rules().iter().map(describe_rule))),
        format!("{lists:?} {} {:?}", policy.is_enabled(), policy.default_response()),
        String::from_utf8_lossy(&cache).into_owned(),
    ]
}

#[tokio::test]
async fn incremental_state_equals_rebuilt_state() {
    for seed in 0..4 {
        let rng = &mut Rng::with_seed(seed);
        let database = TestDatabase::sqlite();
        let mut file = generate_file(rng);
        let nodes = [database.start_node(&file).await, database.start_node(&file).await];
        let mut time_ms = 0;
        let mut change_count = 0;
        for step in 0..50 {
            for _ in 0..rng.u8(1..4) {
                time_ms += rng.u64(1..4_000);
                nodes.iter().for_each(|node| _ = node.at(time_ms));
                let writer = &nodes[rng.usize(..2)];
                match make_random_change(rng, writer).await {
                    Ok(is_changed) => change_count += u32::from(is_changed),
                    Err(error) => assert_ne!(error.kind(), ErrorKind::Unavailable, "{error}"),
                }
            }
            if rng.u8(..8) == 0 {
                file = generate_file(rng);
                nodes.iter().for_each(|node| node.load(&file));
            }
            let new_node = database.start_node("").await;
            new_node.at(time_ms).load(&file);
            let expected = describe_state(&new_node).await;
            for node in &nodes {
                for (actual, expected) in describe_state(node).await.iter().zip(&expected) {
                    assert_eq!(actual, expected, "seed {seed}, step {step}");
                }
            }
        }
        assert!(change_count > 40, "seed {seed} made only {change_count} changes");
    }
}

#[tokio::test]
async fn added_rules_of_equal_rank_are_ordered_by_name() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    node.put_rule("api", "{ by: user, limit: 9/1h }").await;
    // Reverting `api` between the two additions gives them the same rank.
    let added_rule = |name| format!("\n  - {{ name: {name}, by: user, limit: 1/1h }}");
    let file = RULES.replace("\n  - { name: api", &(added_rule("y") + "\n  - { name: api"));
    node.admin().import(&(file + &added_rule("x")), Expect::Any).await.unwrap();
    assert_eq!(node.list_rule_names(), "search y api x");
    let deletion = node.admin().delete_rule("x", Expect::Any).await.unwrap().unwrap();
    assert_eq!(node.list_rule_names(), "search y api");
    node.admin().undo(deletion.id).await.unwrap();
    assert_eq!(node.list_rule_names(), "search y api x");
    // Without its placement, `y` is at its default position.
    node.load("rules: []");
    assert_eq!(node.list_rule_names(), "x y");
}

#[tokio::test]
async fn changed_policy_can_be_the_base_of_another_gate() {
    let databases = [TestDatabase::sqlite(), TestDatabase::sqlite()];
    let first = databases[0].start_node(RULES).await;
    first.admin().delete_rule("search", Expect::Any).await.unwrap();
    first.put_rule("first", "{ by: user, limit: 1/1h }").await;
    let second = databases[1].start_node(RULES).await;
    second.put_rule("other", "{ by: user, limit: 1/1h }").await;
    second.put_rule("second", "{ by: user, limit: 1/1h }").await;
    second.gate.set_policy(first.gate.policy());
    assert_eq!(second.list_rule_names(), "api first other second");
}

#[tokio::test]
async fn node_reads_only_the_history_unless_that_is_discontinuous() {
    let server = SqlServer::start(SqlKind::Postgres);
    let database = TestDatabase::from_url(server.new_database());
    let node = database.start_node(RULES).await;
    node.put_rule("api", "{ by: user, limit: 10/1h }").await;
    // Each row follows an edit of the table that only a full read finds, and commits a change.
    let add_change = "INSERT INTO tidegate_changes VALUES (NEXT_ID, 1, 0, '{}')";
    let add_step = "INSERT INTO tidegate_steps VALUES (NEXT_ID, 'rule:absent', '', '')";
    let increment_id = "UPDATE tidegate_revisions SET amount = amount + 1 WHERE name = 'changes'";
    let replace_history = "UPDATE tidegate_changes SET at_ms = at_ms + 1";
    let restore_backup = "DELETE FROM tidegate_changes WHERE id > 1; \
                          UPDATE tidegate_revisions SET amount = 1 WHERE name = 'changes'";
    let cases = [
        (&[add_change, add_step, increment_id][..], false),
        (&[increment_id, add_change, add_step, increment_id], true),
        (&[replace_history, add_change, add_step, increment_id], true),
        (&[add_change, increment_id], true),
        (&[restore_backup], true),
    ];
    for ((statements, reads_table), limit) in cases.into_iter().zip(11..) {
        let next_id = "(SELECT amount + 1 FROM tidegate_revisions WHERE name = 'changes')";
        let sql = format!(
            "UPDATE tidegate_edits SET edit = replace(edit, '{}/1h', '{limit}/1h'); {}; \
             UPDATE tidegate_revisions SET amount = amount + 1 WHERE name = 'edits'",
            limit - 1,
            statements.join("; ").replace("NEXT_ID", next_id)
        );
        server.run(&database.url, &sql);
        let rule = node.admin().rule("api").await.unwrap();
        assert_eq!(rule.yaml.contains(&format!("{limit}/1h")), reads_table, "{statements:?}");
    }
}

#[tokio::test]
async fn node_with_a_slow_clock_drops_the_entries_that_another_node_purged() {
    let database = TestDatabase::sqlite();
    let writer = database.start_node(RULES).await;
    let reader = database.start_node(RULES).await;
    let expires = Some(Millis(EPOCH + 60_000));
    writer.admin().add_entry(List::Deny, "user: eve", expires, None).await.unwrap();
    assert_eq!(reader.admin().entries(List::Deny).await.unwrap().len(), 2);
    writer.at(60_000).put_rule("api", "{ by: user, limit: 9/1h }").await;
    assert_eq!(reader.admin().entries(List::Deny).await.unwrap().len(), 1);
}
