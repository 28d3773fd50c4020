//! Long names and many rules leave the rest of a page readable.

use serde_json::json;

use super::browser::Browser;
use super::{count_allowed, select_section, start_node};

#[test]
fn long_name_does_not_wrap_other_cells() {
    let (long, user) = ("W".repeat(250), "M".repeat(250));
    let build_rule = |name: &str| json!({ "name": name, "by": "user", "limit": "0/1d" });
    let mut rules = Vec::from_iter((0..9).map(|index| build_rule(&format!("spare-{index}"))));
    rules.insert(0, json!({
        "name": "exports", "by": "tenant", "limit": "0/1d", "plans": { "professional": "9/1d" },
        "match": { "path": ["/a", "/b"], "header.x-key": "hunter2" }, "except": { "user": "boss" },
    }));
    rules.extend([build_rule(&long), build_rule("live\u{202e}gpj")]);
    let (_directory, server) = start_node(&json!({ "rules": rules }).to_string());
    let browser = Browser::start_signed_in(&server);
    assert_eq!(count_allowed(&server, &json!({ "user": user }), 1), 0);

    let count_lines = |text: &str| {
        browser.evaluate(&format!(
            "(cells => Math.max(...cells.map(cell => {{
                const range = new Range();
                range.selectNodeContents(cell);
                return range.getClientRects().length;
            }})))([...document.querySelectorAll('h2, td bdi')].filter(cell => cell.textContent == '{text}'))"
        ))
    };
    for is_phone in [false, true] {
        if is_phone {
            browser.emulate_phone();
        }
        browser.open(&server, "/dashboard");
        browser.wait_for_text(&select_section("Most refused"), "spare-0");
        assert_eq!(count_lines("spare-0"), 1);
        browser.open(&server, "/dashboard/rules");
        assert_eq!(["In order", "exports", "professional"].map(count_lines), [1, 1, 1]);
        let overflow_script = "[...document.querySelectorAll('.card')].some(card => card.scrollWidth > card.clientWidth)";
        assert_eq!(browser.evaluate(overflow_script), false);
    }
    let table = browser.evaluate("document.querySelector('table').textContent");
    let table = table.as_str().unwrap();
    for expected in
        ["path: /a or /b", "header.x-key: sha256:", "except user: boss", "live[U+202E]gpj"]
    {
        assert!(table.contains(expected), "{table}");
    }
}
