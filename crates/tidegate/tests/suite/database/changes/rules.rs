//! Rules and lists.

use std::time::Duration;

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tidegate::admin::{ErrorKind, Expect, Format, List, Origin};
use tidegate::config::Reader;
use tidegate::policy::{By, Policy, Rule};
use tidegate::store::RedisStore;
use tidegate::{Gate, Millis, Reason};
use tidegate_testkit::{Redis, SqlKind, SqlServer};

use super::{RULES, get_error_kind};
use crate::database::{RECONNECT_TIME, TestDatabase};
use crate::fixture::{EPOCH, create_isolated_options};
use crate::time_limit::{PROPAGATION_TIME, wait_within};

const EXPIRY_TIME: Duration = Duration::from_millis(250);

pub async fn changes_reach_every_node_and_survive_reloads_and_restarts(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let other = database.start_node(RULES).await;
    let own = Rule::new("own", By::GLOBAL, "9/1h".parse().unwrap()).unwrap();
    let in_code = Gate::builder().policy(Policy::builder().rule(own).unwrap().build());
    let in_code = in_code.database(other.database().clone()).build();

    assert_eq!(node.outcomes(&["user=a"; 3]).await, "++-");
    node.put_rule("api", "group: g\r\nby: user\r\nlimit: 3/1h\r\n").await;
    assert_eq!(node.outcomes(&["user=a"; 2]).await, "+-", "usage and defaults are kept");
    let export = "\u{feff}{\"group\": \"g\", \"match\": {\"path\": \"/export\"}, \"by\": \"user\", \"limit\": \"7/1h\"}";
    node.admin().put_rule(Some("export"), export, Some("api"), Expect::Absent).await.unwrap();
    node.admin().delete_rule("search", Expect::Unseen).await.unwrap();
    wait_within(PROPAGATION_TIME, async || other.list_rule_names() == "export api").await;
    wait_within(PROPAGATION_TIME, async || in_code.policy().rules().len() == 3).await;

    other.load(&format!("{RULES}\n  - {{ name: new, by: ip, limit: 5/1h }}"));
    let restarted = database.start_node(RULES).await;
    assert_eq!(
        [other.list_rule_names(), restarted.list_rule_names()],
        ["export api new", "export api"]
    );
    for node in [&other, &restarted] {
        assert_eq!(node.get_limit_for("user=b|path=/export").await, Some(7));
        assert_eq!(node.get_limit_for("user=b|path=/search").await, Some(3));
        assert_eq!(node.describe_conflicts(), "");
    }
    let origins = node.admin().rules().await.unwrap().into_iter().map(|rule| rule.origin);
    assert!(origins.eq([Origin::Added, Origin::Replaced, Origin::Deleted]));

    for name in ["api", "search", "export"] {
        node.admin().revert_rule(name, Expect::Unseen).await.unwrap();
    }
    assert!(node.list_rule_names() == "search api" && !node.gate.has_changes());
}

pub async fn invalid_changes_report_their_position_and_change_nothing(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    for (text, position, cause) in [
        ("by: user\nlimt: 5/1m", Some((2, 1)), "did you mean `limit`"),
        ("by: user\nlimit: [5/1m, 6/1m]", Some((2, 15)), "period"),
        ("by: user\nlimit: 5/1m burst 9", Some((2, 8)), "has no burst"),
        ("name: other\nby: user\nlimit: 5/1m", Some((1, 7)), "rename"),
        ("by: ip\nlimit: 1/1s\nengine: leased\ncharge_on: 401", Some((1, 1)), "cannot be leased"),
        ("by: user\nlimit: ${PATH}", Some((2, 8)), "not used by the file's rules"),
        ("- by: user", Some((1, 1)), "found a list"),
        ("", Some((1, 1)), "found nothing"),
    ] {
        let error = node.admin().put_rule(Some("api"), text, None, Expect::Any).await.unwrap_err();
        assert!(error.position() == position && error.message().contains(cause), "{text}: {error}");
    }
    let admin = node.admin();
    let valid_rule = "{ by: user, limit: 5/1m }";
    assert_eq!(
        get_error_kind(admin.put_rule(Some("x"), valid_rule, Some("y"), Expect::Any).await),
        ErrorKind::Invalid
    );
    assert_eq!(
        get_error_kind(admin.put_rule(Some("a\0"), valid_rule, None, Expect::Any).await),
        ErrorKind::Invalid
    );
    assert_eq!(get_error_kind(admin.delete_rule("x", Expect::Any).await), ErrorKind::NotFound);
    for entry in ["{}", "ip: nowhere", "{ ip: 10.0.0.1, expires: '2090-01-01T00:00:00Z' }"] {
        assert_eq!(
            get_error_kind(admin.add_entry(List::Deny, entry, None, None).await),
            ErrorKind::Invalid
        );
    }
    assert!(node.list_history().await.is_empty() && !node.gate.has_changes());
}

pub async fn one_conflicting_edit_wins_and_no_other_edit_is_lost(database: TestDatabase) {
    let nodes = [database.start_node(RULES).await, database.start_node(RULES).await];
    let version = &nodes[0].admin().rule("api").await.unwrap().version;
    let edit = async |number: usize| {
        let admin = nodes[number % 2].admin();
        let text = format!("{{ by: user, limit: {number}/1h }}");
        admin.add_entry(List::Deny, &format!("user: u{number}"), None, None).await.unwrap();
        admin.put_rule(Some("api"), &text, None, Expect::Version(version.clone())).await
    };
    let outcomes = join_all((10..18).map(edit)).await;
    let winner = 10 + outcomes.iter().position(Result::is_ok).unwrap() as u64;
    let errors = outcomes.into_iter().filter_map(Result::err);
    assert_eq!(errors.map(|error| error.kind()).collect::<Vec<_>>(), [ErrorKind::Stale; 7]);
    for node in &nodes {
        assert_eq!(node.admin().entries(List::Deny).await.unwrap().len(), 9);
        assert_eq!(node.get_limit_for("user=a").await, Some(winner));
    }
    let admin = nodes[0].admin();
    let text = "{ by: user, limit: 99/1h }";
    let put = async |name, expect| admin.put_rule(Some(name), text, None, expect).await;
    assert_eq!(get_error_kind(put("api", Expect::Unseen).await), ErrorKind::NeedsVersion);
    assert_eq!(get_error_kind(put("search", Expect::Absent).await), ErrorKind::Stale);
    assert!(put("search", Expect::Unseen).await.unwrap().is_some());
    assert!(put("search", Expect::Unseen).await.unwrap().is_none());
}

pub async fn undo_restores_only_items_that_have_not_changed_again(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    let original = node.export().await;
    let first = node.put_rule("api", "{ by: user, limit: 5/1h }").await;
    let second = node.put_rule("api", "{ by: user, limit: 6/1h }").await;
    let step = &second.steps[0];
    assert!(
        step.before.as_ref().unwrap().contains("5/1h")
            && step.after.as_ref().unwrap().contains("6/1h")
    );
    assert_eq!((&*second.actor, second.at), ("ann", Millis(EPOCH)));

    assert_eq!(get_error_kind(admin.undo(first.id).await), ErrorKind::Conflict);
    let undo_change = admin.undo(second.id).await.unwrap().unwrap();
    assert_eq!(node.get_limit_for("user=a").await, Some(5));
    assert_eq!(admin.change(second.id).await.unwrap().undone_by, Some(undo_change.id));
    assert_eq!(get_error_kind(admin.undo(second.id).await), ErrorKind::Conflict);
    let redo_change = admin.undo(undo_change.id).await.unwrap().unwrap();
    assert_eq!(node.get_limit_for("user=a").await, Some(6));
    for change in [redo_change, first] {
        admin.undo(change.id).await.unwrap();
    }
    assert_eq!(node.export().await, original);
    assert_eq!(node.list_history().await[0], "Undid change 1: Changed rule `api`");
    assert_eq!(get_error_kind(admin.undo(99).await), ErrorKind::NotFound);
}

pub async fn entries_apply_until_they_expire(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let other = database.start_node(RULES).await;
    let admin = node.admin();
    let expiry = Some(Millis(EPOCH + 1_000));
    admin.add_entry(List::Deny, "ip: 10.0.0.0/8", expiry, Some("a scan")).await.unwrap();
    admin.add_entry(List::Exempt, "user: boss", expiry, None).await.unwrap();
    assert_eq!(
        get_error_kind(admin.add_entry(List::Exempt, "user: boss", None, None).await),
        ErrorKind::Conflict
    );
    let entries = admin.entries(List::Deny).await.unwrap();
    assert_eq!((entries[1].note.as_deref(), entries[1].expires), (Some("a scan"), expiry));
    let removal = admin.remove_entry(List::Deny, &entries[0].id).await.unwrap().unwrap();

    other.at(999);
    wait_within(PROPAGATION_TIME, async || other.get_limit_for("user=mallory").await == Some(2))
        .await;
    assert_eq!(other.decide("ip=10.1.2.3").await.reason(), Some(Reason::Denied));
    assert_eq!(other.get_limit_for("user=boss").await, None);
    other.at(1_000);
    wait_within(EXPIRY_TIME, async || other.get_limit_for("user=boss").await == Some(2)).await;
    assert!(other.decide("ip=10.1.2.3").await.is_allowed());

    other.admin().undo(removal.id).await.unwrap();
    assert_eq!(other.outcomes(&["user=mallory"]).await, "-");
    assert!(!other.gate.has_changes(), "expired entries are deleted");
}

pub async fn changes_that_no_longer_fit_the_file_are_reported(database: TestDatabase) {
    let file = |rules: &str| format!("rules: [{rules}]");
    let api = "{ name: api, by: user, limit: '${NO_SUCH_LIMIT:-2/1h}' }";
    let node = database.start_node(&file(api)).await;
    node.put_rule("api", "{ by: user, limit: 5/1h }").await;
    let text = "{ by: ip, missing: skip, limit: '${NO_SUCH_LIMIT:-3/1h}' }";
    node.admin().put_rule(Some("flood"), text, Some("api"), Expect::Absent).await.unwrap();
    assert_eq!((&*node.list_rule_names(), &*node.describe_conflicts()), ("flood api", ""));

    node.load(&file("{ name: api, by: user, limit: 9/1h }"));
    let conflicts = node.describe_conflicts();
    assert!(conflicts.contains("rule `api` has changed in the rules file"), "{conflicts}");
    assert!(
        conflicts.contains("rule `flood` is inactive: the variable NO_SUCH_LIMIT"),
        "{conflicts}"
    );
    assert_eq!((node.get_limit_for("user=a").await, &*node.list_rule_names()), (Some(5), "api"));
    assert_eq!(node.admin().rule("flood").await.unwrap().origin, Origin::Unfit);

    node.put_rule("api", &node.admin().rule("api").await.unwrap().yaml).await;
    assert!(!node.describe_conflicts().contains("`api`"));
    // No change was lost, and a file that has adopted a change does not conflict with it.
    node.load(&file(&format!(
        "{{ name: api, by: user, limit: 5/1h }}, {}",
        api.replace("api", "b")
    )));
    assert_eq!((&*node.list_rule_names(), &*node.describe_conflicts()), ("flood api b", ""));
}

pub async fn an_import_replaces_everything_in_one_change(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    assert!(admin.import(RULES, Expect::Unseen).await.unwrap().is_none());
    node.put_rule("extra", "{ by: ip, limit: 5/1h }").await;
    let (before, version) = admin.export(Format::Json).await.unwrap();

    let new = "defaults: { by: user, refill: interval }
response: { message: Slow down }
exempt: { user: boss }
rules: [{ name: b, limit: 3/1h }, { name: api, limit: 8/1h, algorithm: sliding-window-log }]";
    assert_eq!(get_error_kind(admin.import(new, Expect::Unseen).await), ErrorKind::NeedsVersion);
    for invalid in [
        "",
        "deny: []",
        "{ rules: [], store: { prefix: x } }",
        &new.replace("name: b", "name: api"),
    ] {
        assert_eq!(
            get_error_kind(admin.import(invalid, Expect::Any).await),
            ErrorKind::Invalid,
            "{invalid}"
        );
    }
    let change = admin.import(new, Expect::Version(version.clone())).await.unwrap().unwrap();
    assert_eq!(
        get_error_kind(admin.import(RULES, Expect::Version(version)).await),
        ErrorKind::Stale
    );
    assert_eq!(node.list_rule_names(), "b api");
    assert_eq!(
        [node.get_limit_for("user=mallory").await, node.get_limit_for("user=boss").await],
        [Some(3), None]
    );
    let exported = node.export().await;
    assert_eq!(exported, TestDatabase::sqlite().start_node(new).await.export().await);
    // A rule that is read and submitted again does not inherit this node's defaults.
    let text = admin.rule("b").await.unwrap().yaml;
    assert!(admin.put_rule(None, &text, None, Expect::Unseen).await.unwrap().is_none());

    admin.undo(change.id).await.unwrap();
    assert_eq!(admin.export(Format::Json).await.unwrap().0, before);
    admin.import(&format!("enabled: false\n{RULES}"), Expect::Any).await.unwrap();
    assert_eq!(node.outcomes(&["user=mallory"]).await, "+");
}

#[tokio::test]
async fn rules_follow_the_requested_order() {
    let file = |names: &[&str]| {
        let rules = names.iter().map(|name| format!("{{ name: {name}, by: ip, limit: 1/1h }}"));
        format!("rules: [{}]", rules.collect::<Vec<_>>().join(", "))
    };
    let database = TestDatabase::sqlite();
    let names = ["a", "b", "c", "d", "e", "f"];
    let node = database.start_node(&file(&names[..3])).await;
    let mut model = names[..3].to_vec();
    let step = (0..4, Just(names).prop_shuffle(), 0..7usize);
    let steps = prop::collection::vec(step, 120).new_tree(&mut TestRunner::deterministic());
    let admin = node.admin();
    let text = "{ by: ip, limit: 2/1h }";
    for (action, shuffled @ [name, next, ..], count) in steps.unwrap().current() {
        let find_index = |model: &[&str], name| model.iter().position(|other| *other == name);
        match (action, find_index(&model, name), find_index(&model, next)) {
            (0, ..) => {
                model = shuffled[..count].to_vec();
                admin.import(&file(&model), Expect::Any).await.unwrap();
            }
            (1, Some(index), _) => {
                model.remove(index);
                admin.delete_rule(name, Expect::Any).await.unwrap();
            }
            (2, Some(_), _) => {
                _ = admin.put_rule(Some(name), text, None, Expect::Any).await.unwrap()
            }
            (_, _, Some(_)) => {
                model.retain(|other| *other != name);
                model.insert(find_index(&model, next).unwrap(), name);
                admin.put_rule(Some(name), text, Some(next), Expect::Any).await.unwrap();
            }
            _ => {}
        }
        assert_eq!(
            (node.list_rule_names(), node.describe_conflicts()),
            (model.join(" "), String::new())
        );
    }
    let mut page = admin.changes(None).await.unwrap();
    while page.next.is_none() {
        node.put_rule("z", &format!("{{ by: ip, limit: {}/1h }}", page.items.len())).await;
        page = admin.changes(None).await.unwrap();
    }
    let rest = admin.changes(page.next.as_deref()).await.unwrap();
    let ids = Vec::from_iter(page.items.iter().chain(&rest.items).map(|change| change.id));
    assert_eq!(ids, Vec::from_iter((1..=ids[0]).rev()));
}

#[tokio::test]
async fn nodes_that_share_a_store_but_not_a_database_refuse_changes() {
    let redis = Redis::start();
    let options = create_isolated_options();
    let databases = [TestDatabase::sqlite(), TestDatabase::sqlite()];
    let node = async |database: Option<&TestDatabase>| {
        let yaml = format!("database: {}\n{RULES}", database.map_or("", |database| &database.url));
        let store = RedisStore::connect(redis.url().parse().unwrap(), options.clone()).await;
        Reader::default().yaml(&yaml).unwrap().builder().await.unwrap().store(store).build()
    };
    let first = node(Some(&databases[0])).await;
    let _second = node(Some(&databases[0])).await;
    let admin = first.admin("ann");
    admin.delete_rule("search", Expect::Any).await.unwrap();
    for database in [Some(&databases[1]), None] {
        let mismatched_node = node(database).await;
        let error = admin.delete_rule("api", Expect::Any).await.unwrap_err();
        assert!(
            error.to_string().contains("with 1 node that has another database or none"),
            "{error}"
        );
        assert_eq!(
            get_error_kind(mismatched_node.admin("bob").check_writable().await),
            match database {
                Some(_) => ErrorKind::Conflict,
                None => ErrorKind::Invalid,
            }
        );
        mismatched_node.shutdown().await;
    }
    admin.delete_rule("api", Expect::Any).await.unwrap().unwrap();
}

#[tokio::test]
async fn changes_stay_active_while_the_database_is_unavailable() {
    let mut server = SqlServer::start(SqlKind::Postgres);
    let database = TestDatabase::from_url(server.new_database());
    let node = database.start_node(RULES).await;
    node.put_rule("api", "{ by: user, limit: 5/1h }").await;
    node.admin().add_entry(List::Deny, "user: eve", Some(Millis(EPOCH + 5)), None).await.unwrap();
    server.kill();
    let (refusal, late_node) = tokio::join!(
        async { node.admin().delete_rule("api", Expect::Any).await },
        database.start_node(RULES)
    );
    assert_eq!(get_error_kind(refusal), ErrorKind::Unavailable);
    let limit = |node: &crate::fixture::Fixture| {
        node.gate.policy().rule("api").unwrap().limit().to_string()
    };
    node.load(RULES);
    assert_eq!([limit(&node), limit(&late_node)], ["5/1h", "2/1h"]);
    let alice = crate::fixture::check("user=alice|cost=5");
    assert_eq!(node.gate.check(&alice).await.unwrap().remaining(), 0);
    assert!(node.admin().reset(&alice).await.unwrap().is_none());
    assert_eq!(node.admin().explain(&alice).await.unwrap().decision.remaining(), 5);
    node.at(5);
    let eve = crate::fixture::check("user=eve|cost=0");
    wait_within(EXPIRY_TIME, async || node.gate.check(&eve).await.unwrap().is_allowed()).await;
    server.restart();
    wait_within(RECONNECT_TIME + PROPAGATION_TIME, async || limit(&late_node) == "5/1h").await;
}
