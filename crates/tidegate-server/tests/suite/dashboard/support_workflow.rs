//! The support workflow: finding why a customer gets 429, and raising the limit.

use serde_json::json;
use tidegate_testkit::{Redis, SqlKind, SqlServer, wait_until};

use super::browser::{Browser, ENTER, TAB};
use super::{count_allowed, select_section, start_node};

const RULES: &str = "
identity: { secrets: [key] }
rules:
  - { name: api, by: lower(user), missing: skip, limit: 2/1d, plans: { business: 5/1d, gold: 9/1d } }
  - { name: search, by: user, match: { path: /search }, limit: 100/1d }
  - { name: exports, by: [user, tenant], match: { path: /export }, limit: 7/1d }
  - { name: partners, by: key, missing: skip, limit: 1/1d, plans: { paid: 1/7d } }
";

#[test]
fn operator_diagnoses_a_refusal_and_raises_the_limit_on_every_node() {
    let mut redis = Redis::start();
    let postgres = SqlServer::start(SqlKind::Postgres);
    let shared = format!(
        "store: {{ url: '{}', timeout: 5s }}\ndatabase: '{}'",
        redis.url(),
        postgres.new_database()
    );
    let [(_a, one), (_b, other)] = [(); 2].map(|()| start_node(&format!("{shared}{RULES}")));
    let browser = Browser::start_signed_in(&one);
    browser.assert_text(&select_section("Most refused"), "No refusals");

    // The other node refuses the customer, and the open page updates to show it.
    let alice = &json!({ "user": "alice", "plan": "business" });
    assert_eq!((count_allowed(&one, alice, 4), count_allowed(&other, alice, 4)), (4, 1));
    browser
        .wait_for_text(&select_section("Most refused"), "All nodes Key Rule Refused alice api 3");
    browser.wait_for_text(&select_section("Decisions"), "4 allowed, 0 refused This node");
    browser.wait_for_text(&select_section("Shared store"), "Healthy Breaker closed, 2 nodes");
    browser.assert_text(&select_section("By rule"), "api 4 0");

    browser.click_and_wait(&format!("{} a", select_section("Most refused")));
    browser.assert_text("#explanation", "Refused by the rule api, on the plan business");
    browser.assert_text(&select_section("api"), "0 of 5 left");
    browser.assert_text(&select_section("search"), "100 of 100 left");
    browser.assert_text(&select_section("Recent refusals"), "api business limit");

    let limit = &format!("{} [name=limit]", select_section("api"));
    browser.submit(limit, "plenty");
    browser.assert_text(&format!("{} [role=alert]", select_section("api")), "plenty");
    browser.submit(limit, "20/1d");
    browser.assert_text("#explanation", "No limit is exhausted");
    browser.assert_text(&select_section("api"), "override, ends in 24 h");
    wait_until(|| other.check(json!({ "attributes": alice, "cost": 0 }))["limit"] == 20);
    assert_eq!((count_allowed(&other, alice, 10), count_allowed(&one, alice, 10)), (10, 5));

    // The session is valid on the other node, which lists the change and can undo it.
    browser.open(&other, "/dashboard/changes");
    browser.assert_text("article", "alice");
    browser.click_and_wait("[name=undo]");
    wait_until(|| one.check(json!({ "attributes": alice, "cost": 0 }))["limit"] == 5);

    // Assign a plan and reset usage, using the keyboard.
    browser.wait_for_navigation(|| browser.press(&format!("/alice{ENTER}")));
    browser.click("option[value=gold]");
    browser.click_and_wait("[value=plan]");
    browser.evaluate("document.querySelector('main').focus()");
    browser.wait_for_navigation(|| browser.press(&format!("{TAB}{ENTER}")));
    browser.assert_text("[role=status]", "Their usage is reset");
    browser.assert_text(&select_section("api"), "9 of 9 left");
    wait_until(|| one.check(json!({ "attributes": alice, "cost": 0 }))["limit"] == 9);
    assert_eq!(count_allowed(&one, alice, 10), 9);

    browser.open(&one, "/dashboard");
    redis.kill();
    count_allowed(&one, alice, 10);
    browser.wait_for_text("#live", "The store is failing");
    browser.wait_for_text(&select_section("Store calls"), "Breaker open");
    assert_eq!(browser.read_console_errors(), [""; 0]);
}

#[test]
fn search_finds_customers_by_secret_case_folded_and_compound_keys() {
    let (_directory, server) = start_node(RULES);
    let browser = Browser::start_signed_in(&server);
    let partner = &json!({ "key": "sk-live-4242", "plan": "paid" });
    assert_eq!(count_allowed(&server, partner, 2), 1);
    browser.wait_for_text(&select_section("Most refused"), "sha256:");
    browser.click_and_wait(&format!("{} a", select_section("Most refused")));
    browser.assert_text("#explanation", "Refused by the rule partners, on the plan paid");
    browser.assert_text(&select_section("Recent refusals"), "partners");

    browser.evaluate("document.querySelector('[name=attribute]').value = 'key'");
    browser.submit("#find", "sk-live-4242");
    browser.assert_text("#explanation", "Refused by the rule partners, on the plan paid");
    browser.click_and_wait(&format!("{} [value=reset]", select_section("partners")));
    assert_eq!(count_allowed(&server, partner, 2), 1);
    browser.submit(&format!("{} [name=limit]", select_section("partners")), "3/7d");
    assert_eq!(count_allowed(&server, partner, 3), 2);
    let has_secret = "(location.href + document.documentElement.outerHTML).includes('sk-live')";
    assert_eq!(browser.evaluate(has_secret), false);
    browser.open(&server, "/dashboard/changes");
    assert_eq!(browser.evaluate(has_secret), false);

    let bob = &json!({ "user": "Bob", "tenant": "acme", "path": "/export" });
    assert_eq!(count_allowed(&server, bob, 3), 2);
    browser.submit("#find", "Bob");
    browser.submit(&format!("{} [name=limit]", select_section("api")), "4/1d");
    assert_eq!(count_allowed(&server, bob, 3), 2);
    browser.submit("[name='with.tenant']", "acme");
    browser.assert_text(&select_section("exports"), "3 of 7 left");
    browser.click_and_wait(&format!("{} [value=restore]", select_section("api")));
    browser.assert_text(&select_section("api"), "0 of 2 left");
    browser.click_and_wait("#plans a");
    browser.assert_text(&select_section("api"), "1 of 5 left");
}

#[test]
fn database_mismatch_is_reported_on_the_overview_and_in_the_log() {
    let redis = Redis::start();
    let rules = format!("store: {{ url: '{}', timeout: 5s }}{RULES}", redis.url());
    let [(_a, mut one), (_b, other)] = [(); 2].map(|()| start_node(&rules));
    let browser = Browser::start_signed_in(&one);
    let warning = "1 node that has another database or none";
    browser.wait_for_text("#live", warning);
    assert!(one.wait_for_log(warning).contains("WARN"));
    other.stop();
    one.wait_for_log("every node of the store has this database again");
    wait_until(|| !browser.get_text("#live").contains(warning));
}
