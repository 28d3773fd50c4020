//! Rules, lists and bans, changed in a browser.

use reqwest::Method;
use serde_json::json;
use tidegate_testkit::wait_until;

use super::browser::Browser;
use super::{TOKEN, count_allowed, select_section, start_node};

const EDITOR: &str = "textarea";

#[test]
fn rule_is_corrected_shadowed_enforced_and_reverted() {
    let (directory, server) = start_node("rules: [{ name: api, by: user, limit: 50/1d }]");
    let browser = Browser::start_signed_in(&server);
    let alice = &json!({ "user": "alice" });
    browser.assert_text(
        &select_section("Decisions"),
        &format!(r#"{{"user":"alice"}}}}' {}/check"#, server.address),
    );
    for number in 1..=2 {
        browser.open(&server, "/dashboard/rule");
        browser.click_and_wait("[value=save]");
        browser.assert_text(
            &select_section("In order"),
            &format!("rule-{number} shadow added path: /search/**"),
        );
    }
    browser.click_and_wait("a.primary");
    browser.fill(EDITOR, "name: strict\nby: user\nlimt: 2/1d\nshadow: true");
    browser.click_and_wait("[value=save]");
    browser.assert_text("#error", "Line 3, column 1");
    browser.assert_text("#error", "limit");
    let selected = "(editor => editor.value.slice(editor.selectionStart, editor.selectionEnd))(document.activeElement)";
    assert_eq!(browser.evaluate(selected), "limt: 2/1d");
    browser.press("limit: 2/1d");
    browser.click_and_wait("[value=save]");
    browser.assert_text(&select_section("In order"), "strict shadow added every request user 2/1d");

    assert_eq!(count_allowed(&server, alice, 5), 5);
    wait_until(|| {
        browser.open(&server, "/dashboard/rule?name=strict");
        browser.get_text(&select_section("Would be refused")).ends_with("alice 3")
    });
    browser.assert_text(&select_section("The last hour"), "3 of 5 would have been refused");
    browser.click_and_wait("[value=enforce]");
    assert_eq!(count_allowed(&server, alice, 1), 0);
    browser.open(&server, "/dashboard");
    browser.wait_for_text(&select_section("By rule"), "strict 2 1 would 3");
    browser.open(&server, "/dashboard/rule?name=strict");
    browser.assert_text(
        &select_section("The last hour"),
        "1 of 6 were refused, and 3 would have been",
    );
    browser.click_and_wait("[value=delete]");
    assert_eq!(count_allowed(&server, alice, 1), 1);

    // Another operator saves the rule first.
    browser.open(&server, "/dashboard/rule?name=api");
    let concurrent_edit = server.request(Method::PUT, "/admin/rules/api").bearer_auth(TOKEN);
    let concurrent_edit =
        concurrent_edit.header("if-match", "*").json(&json!({ "by": "user", "limit": "60/1d" }));
    assert!(concurrent_edit.send().unwrap().status().is_success());
    let limit = || server.check(json!({ "attributes": alice, "cost": 0 }))["limit"].take();
    browser.fill(EDITOR, "name: api\nby: user\nlimit: 70/1d");
    browser.click_and_wait("[value=save]");
    browser.assert_text(".diff", "60/1d");
    assert_eq!(browser.evaluate("document.querySelectorAll('.banner').length"), 1);
    assert_eq!(limit(), 60);
    browser.click_and_wait("[value=save]");
    assert_eq!(limit(), 70);
    browser.click_and_wait("[value=revert]");
    assert_eq!(limit(), 50);

    browser.open(&server, "/dashboard");
    directory.write("tidegate.yaml", "rules: [{ name: api }]");
    browser.wait_for_text("#live", "The last reload of the rules failed");
    assert_eq!(browser.read_console_errors(), [""; 0]);
}

#[test]
fn entries_are_added_and_removed_and_bans_lifted() {
    let (_directory, server) =
        start_node("rules: [{ name: login, by: ip, limit: 1/1d, ban: { after: 1/1h, for: 3d } }]");
    let browser = Browser::start_signed_in(&server);
    let caller = &json!({ "ip": "203.0.113.9" });
    let reason = || server.check(json!({ "attributes": caller }))["reason"].take();
    let [deny, exempt] =
        ["Deny", "Exempt"].map(|title| format!("{} [name=entry]", select_section(title)));
    browser.open(&server, "/dashboard/lists");
    browser.submit(&deny, "203.0.113.9");
    browser.assert_text(
        &format!("{} [role=alert]", select_section("Deny")),
        r#"write {ip: "203.0.113.9"}"#,
    );
    browser.submit(&deny, "ip: 203.0.113.0/99");
    browser.assert_text(&format!("{} [role=alert]", select_section("Deny")), "203.0.113.0/99");
    browser.submit(&deny, "ip: 203.0.113.0/24");
    browser.assert_text(&select_section("Deny"), "ends in 24 h");
    assert_eq!(reason(), "denied");
    browser.submit("#find", "203.0.113.9");
    browser.assert_text("#explanation", "Denied by the entry");
    browser.click_and_wait("#explanation a");
    browser.click_and_wait("[value=remove]");
    browser.submit(&exempt, "ip: 203.0.113.9");
    assert_eq!(count_allowed(&server, caller, 3), 3);
    browser.click_and_wait("[value=remove]");

    assert_eq!(count_allowed(&server, caller, 2), 1);
    wait_until(|| {
        browser.open(&server, "/dashboard/bans");
        browser.get_text("main").contains("203.0.113.9 By the rule login")
    });
    browser.click_and_wait("[name=lift]");
    browser.assert_text("main", "No active bans");
    browser.submit("#find", "203.0.113.9");
    browser.assert_text("#explanation", "Refused by the rule login");

    wait_until(|| reason() == "banned");
    browser.submit("#find", "203.0.113.9");
    browser.assert_text("#explanation", "Banned by the rule login");
    browser.click_and_wait("[value=unban]");
    browser.assert_text("#explanation", "Refused by the rule login");
    browser.submit("#find", "no address");
    browser.assert_text("[role=alert]", "ip");

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.click("#theme");
    browser.open(&server, "/dashboard");
    assert_ne!(background(), light);
}
