//! The explanation on a customer's page, and the page's behaviour without a database.

use serde_json::json;
use tidegate_testkit::{SqlKind, SqlServer, wait_until};

use super::browser::Browser;
use super::{count_allowed, select_section, start_node};
use crate::harness::TIMING_MARGIN;

const RULES: &str = "
rules:
  - { name: api, match: { path: /api }, by: user, limit: 2/1d, plans: { business: 5/1d } }
  - { name: exports, match: { path: /export }, by: user, limit: 1/1d, plans: { business: 2/7d } }
  - { name: llm, match: { path: /v1 }, by: user, cost: tokens, limit: 900/1d }
  - { name: closed, match: { path: /closed }, by: user, limit: 0/1d }
  - { name: cap, match: { path: /cap }, by: global, limit: 1/30d }
  - { name: all, by: global, limit: 100/365d }
";

fn build_customer_url(user: &str) -> String {
    format!("/dashboard/customer?attribute=user&value={user}")
}

#[test]
fn explanation_and_plans_come_from_logged_refusals() {
    let (_directory, server) = start_node(RULES);
    let browser = Browser::start_signed_in(&server);
    assert_eq!(count_allowed(&server, &json!({ "user": "other", "path": "/cap" }), 2), 1);
    assert_eq!(
        count_allowed(&server, &json!({ "user": "al", "path": "/v1", "tokens": 400 }), 1),
        1
    );
    browser.open(&server, &build_customer_url("al"));
    assert_eq!(browser.get_text("#explanation"), "No rule is known to be refusing them.");
    browser.assert_text("#exhausted", "closed, cap");
    browser.assert_text(&select_section("llm"), "500 of 900 left");
    browser.click_and_wait(&format!("{} [value=reset]", select_section("llm")));
    browser.assert_text(&select_section("llm"), "900 of 900 left");

    // Only one of the customer's two services sends the plan.
    let api = &json!({ "user": "al", "path": "/api" });
    let export = &json!({ "user": "al", "path": "/export", "plan": "business" });
    assert_eq!(count_allowed(&server, api, 3), 2);
    browser.open(&server, &build_customer_url("al"));
    browser.assert_text(
        "#explanation",
        "Refused by the rule api. Their next request is allowed in 12 h.",
    );
    assert_eq!(count_allowed(&server, export, 3), 2);
    for last in [export, api] {
        assert_eq!(count_allowed(&server, last, 1), 0);
        browser.open(&server, &build_customer_url("al"));
        browser.assert_text(&select_section("api"), "0 of 2 left 2/1d");
        browser.assert_text(&select_section("exports"), "plan business Reset 0 of 2 left");
        browser.assert_text("#explanation", "Refused by the rule exports, on the plan business");
    }
    browser.click_and_wait("main > .heading [value=reset]");
    assert_eq!((count_allowed(&server, api, 3), count_allowed(&server, export, 3)), (2, 2));

    // The rule `all` matches every request.
    count_allowed(&server, &json!({ "user": "other" }), 100);
    browser.open(&server, &build_customer_url("newcomer"));
    browser.assert_text("#explanation", "Refused by the rule all.");
}

#[test]
fn page_responds_promptly_and_reports_unsaved_changes_without_the_database() {
    let mut postgres = SqlServer::start(SqlKind::Postgres);
    let (_directory, mut server) =
        start_node(&format!("database: '{}'{RULES}", postgres.new_database()));
    let browser = Browser::start_signed_in(&server);
    let api = &json!({ "user": "al", "path": "/api" });
    assert_eq!(count_allowed(&server, api, 2), 2);
    postgres.kill();
    server.wait_for_log("cannot read changes to the rules");

    let response_time_script = "performance.getEntriesByType('navigation').map(entry => entry.responseStart - entry.requestStart)[0]";
    // The page must not wait for a database connection.
    browser.open(&server, &build_customer_url("al"));
    let response_ms = browser.evaluate(response_time_script).as_f64().unwrap();
    assert!(response_ms < TIMING_MARGIN.as_millis() as f64, "the page took {response_ms} ms");
    browser.assert_text(&select_section("Recent refusals"), "the database is unavailable");
    browser.submit(&format!("{} [name=limit]", select_section("api")), "9/1d");
    browser.assert_text(&format!("{} [role=alert]", select_section("api")), "nothing was saved");
    browser.click_and_wait(&format!("{} [value=reset]", select_section("api")));
    assert_eq!(count_allowed(&server, api, 3), 2);

    postgres.restart();
    wait_until(|| {
        browser.open(&server, "/dashboard/changes");
        browser.get_text("main").contains("Reset al under rule api")
    });
    assert_eq!(browser.evaluate("document.querySelectorAll('article').length"), 1);
}
