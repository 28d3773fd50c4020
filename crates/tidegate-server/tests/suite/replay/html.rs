//! `--html`.

use serde_json::json;

use super::against::create_changed_rules;
use super::format_json_line;
use crate::harness::TestDirectory;

fn read_report(directory: &TestDirectory) -> String {
    std::fs::read_to_string(directory.path("report.html")).unwrap()
}

#[test]
fn report_is_complete_and_self_contained_when_a_threshold_is_exceeded() {
    let directory = create_changed_rules();
    let command = "replay log --json --against old.yaml --max-newly-refused 0 --suggest";
    let output = directory.run(&format!("{command} --html report.html"));
    assert_eq!((output.code, output.stdout), (3, directory.run(command).stdout));
    let page = read_report(&directory);
    for fragment in [
        "5 requests newly refused (25.0%), and --max-newly-refused is 0",
        "<title>2027-01-15 08:00:00: Allowed 14, Refused 6</title>",
        "<title>2027-01-15 08:00:00: Newly refused 5, Newly allowed 2</title>",
        "<code>eve</code></td><td>(deny)</td>",
        "api, plan pro <code>7/1m</code>",
        "<title>Up to 8: Within the limit 1, Above the limit 0</title>",
    ] {
        assert!(page.contains(fragment), "{fragment}: {page}");
    }
    for external_reference in ["<script", "<link", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(external_reference), "{external_reference}");
    }
}

#[test]
fn report_escapes_text_and_redacts_secrets() {
    let markup = "\"><img>";
    let directory = TestDirectory::with_rules(&format!(
        "rules:
  - {{ name: '{markup}', by: [user, header.x-api-key], limit: 1/1m, plans: {{ '{markup}': 1/1m }} }}
  - {{ name: 'idle{markup}', by: ip, match: {{ cookie.session: hunter2 }}, limit: 1/1m }}"
    ));
    directory.write(markup, "rules: []");
    let attributes = json!({ "user": markup, "plan": markup, "header.x-api-key": "hunter2" });
    directory.write("log<img>", format_json_line(3, 0, attributes));
    let output =
        directory.run(&format!("replay --html report.html --suggest --against {markup} log<img>"));
    assert_eq!(output.code, 0, "{output:?}");
    let page = read_report(&directory);
    assert!(page.contains("<code>&quot;&gt;&lt;img&gt;, sha256:f52fbd32b2b3b86f</code>"), "{page}");
    assert!(!page.contains("<img") && !page.contains("hunter2"), "{page}");
}

#[test]
fn report_never_overwrites_a_log() {
    let directory = create_changed_rules();
    let log = std::fs::read(directory.path("log")).unwrap();
    directory.write("log.1", &log);
    assert!(
        directory.run_expecting_error("replay --html log log.1").contains("would overwrite log")
    );
    assert_eq!(std::fs::read(directory.path("log")).unwrap(), log);
    assert!(
        directory
            .run_expecting_error("replay --html absent/report.html log")
            .contains("cannot write")
    );
}
