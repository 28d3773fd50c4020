//! Untrusted text is escaped on every page, and does not overflow a mobile screen.

use serde_json::json;
use tidegate_testkit::wait_until;

use super::browser::Browser;
use super::{count_allowed, start_node};

/// Returns markup that would break out of an attribute, a title, a text area or an SVG if
/// unescaped.
fn build_injection(label: &str) -> String {
    format!(
        "'\"></title></textarea></svg><img id=planted src=x onerror=alert(1)>&amp;/../?#{label}"
    )
}

fn build_url(page: &str, query: &[(&str, &str)]) -> String {
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
    format!("/dashboard/{page}?{query}")
}

#[test]
fn untrusted_text_is_escaped_on_every_page() {
    let [rule, shadow, user, plan, note] =
        ["rule", "shadow", "user", "plan", "note"].map(build_injection);
    let rules = json!({ "rules": [
        { "name": rule, "by": "user", "limit": "9/1d", "plans": { &plan: "1/1d" }, "ban": { "after": "1/1h", "for": "1d" } },
        { "name": shadow, "by": "user", "limit": "0/1d", "shadow": true },
    ] });
    let (_directory, server) = start_node(&rules.to_string());
    assert_eq!(count_allowed(&server, &json!({ "user": user, "plan": plan }), 3), 1);
    let browser = Browser::start_signed_in(&server);
    browser.emulate_phone();
    let shows = |expected: &[&String]| {
        let page = browser.evaluate("location.href");
        assert_eq!(browser.evaluate("document.querySelector('#planted')"), json!(null), "{page}");
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 360, "{page}");
        let text = browser.evaluate("document.querySelector('main').textContent");
        expected.iter().all(|&fragment| text.as_str().unwrap().contains(fragment))
    };

    // The page is not reloaded, so this checks the fragment that the script fetches.
    wait_until(|| shows(&[&rule, &shadow, &user]));
    browser.submit("#find", &user);
    assert!(shows(&[&rule, &shadow, &user, &plan]));
    browser.submit("details[open] [name=limit]", &note);
    assert!(shows(&[&rule, &user]));
    browser.submit("details[open] [name=limit]", "2/1d");
    browser.open(&server, "/dashboard/lists");
    browser.fill("[name=note]", &note);
    browser.submit("[name=entry]", &json!({ "tenant": user }).to_string());
    assert!(shows(&[&note]));
    browser.open(&server, &build_url("rule", &[("name", &rule)]));
    browser.fill("textarea", &note);
    browser.click_and_wait("[value=save]");
    assert!(shows(&[&rule, &note]));

    for (path, expected) in [
        (build_url("", &[("range", &note)]), vec![&rule, &shadow, &user]),
        (build_url("customers", &[]), vec![&rule, &user]),
        (build_url("customers", &[("client", &user)]), vec![&rule, &user, &plan]),
        (
            build_url("customer", &[("attribute", "user"), ("value", &user), ("with.plan", &plan)]),
            vec![&plan],
        ),
        (build_url("customer", &[("attribute", &note), ("value", &user)]), vec![]),
        (build_url("rules", &[]), vec![&rule, &shadow, &user, &plan]),
        (build_url("rules", &[("filter", &note)]), vec![]),
        (build_url("rule", &[("name", &shadow)]), vec![&shadow, &user]),
        (build_url("rule", &[("name", &note)]), vec![]),
        (build_url("bans", &[]), vec![&rule, &user]),
        (build_url("changes", &[]), vec![&user]),
    ] {
        wait_until(|| {
            browser.open(&server, &path);
            shows(&expected)
        });
    }
    assert_eq!(browser.read_console_errors(), [""; 0]);
}
