//! Changes that `--against` could not test.

use serde_json::json;

use super::{format_json_line, run_summary};
use crate::harness::TestDirectory;

const OLD_RULES: &str = "exempt: [{ user: monitor }, { user: admin }]
rules:
  - { name: api, by: user, limit: 9/1m, plans: { pro: 90/1m, team: [900/1m, 5 concurrent] } }
  - { name: export, match: { path: /export }, by: user, limit: 9/1m }";

fn create_directory(old_text: &str, new_text: &str) -> TestDirectory {
    assert!(OLD_RULES.contains(old_text), "{old_text}");
    let directory = TestDirectory::with_rules(&OLD_RULES.replacen(old_text, new_text, 1));
    directory.write("old.yaml", OLD_RULES);
    let log = ["ann", "monitor"].map(|user| {
        format_json_line(1, 0, json!({ "user": user, "plan": "team", "path": "/search" }))
    });
    directory.write("log", log.concat());
    directory
}

#[test]
fn each_change_that_no_request_reaches_is_listed() {
    let many_entries = Vec::from_iter((0..40).map(|index| format!("{{ user: u{index} }}")));
    let long_list = format!("deny: [{}]\nrules:", many_entries.join(", "));
    let cases: &[(&str, &str, &[&str])] = &[
        ("pro: 90/1m", "pro: 1/1m", &["plan `pro` of rule `api`"]),
        ("pro: 90/1m,", "", &["plan `pro` of rule `api`"]),
        ("pro:", "gold: 1/1m, pro:", &["plan `gold` of rule `api`"]),
        ("limit: 9/1m, plans", "limit: 1/1m, plans", &["the base limit of rule `api`"]),
        ("5 concurrent", "1 concurrent", &["`concurrent` in plan `team` of rule `api`"]),
        ("limit: 9/1m }", "limit: 1/1m }", &["rule `export`"]),
        ("path: /export", "path: /exports", &["rule `export`"]),
        ("name: export", "name: dump", &["rule `dump`", "rule `export`"]),
        (", { user: admin }", "", &["`exempt` entry 2 of the old rules"]),
        (
            "rules:",
            "deny: [{ user: ann }, { user: eve }]\nrules:",
            &["`deny` entry 2 of the new rules"],
        ),
        ("rules:", &long_list, &["40 changed `deny` entries of the new rules"]),
        ("900/1m", "1/1m", &[]),
        ("path: /export", "path: /search", &[]),
        ("{ user: monitor }, ", "", &[]),
        ("limit: 9/1m }", "limit: 9 per minute, audit: off }", &[]),
    ];
    for &(old_text, new_text, expected) in cases {
        let report = run_summary(&create_directory(old_text, new_text), "--against old.yaml log");
        assert_eq!(report["against"]["untestedChanges"], json!(expected), "{new_text}");
    }
}

#[test]
fn an_untested_change_fails_a_run_that_has_a_threshold() {
    let directory = create_directory("pro: 90/1m", "pro: 1/1m");
    for (options, expected_code) in [
        ("", 0),
        ("--max-newly-refused 0", 3),
        ("--max-newly-refused 0 --allow-untested-changes", 0),
    ] {
        let output =
            directory.run(&format!("replay --against old.yaml --html a.html {options} log"));
        let section = "\nChanged, but tested by no request:\n  plan `pro` of rule `api`\n";
        assert!(output.code == expected_code && output.stdout.ends_with(section), "{output:?}");
    }
    let page = std::fs::read_to_string(directory.path("a.html")).unwrap();
    assert!(page.contains("plan `pro` of rule `api`"), "{page}");
}
