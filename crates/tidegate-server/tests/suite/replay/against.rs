//! `--against`, and its thresholds.

use std::process::Stdio;

use serde_json::json;

use super::{format_access_line, format_json_line, run_summary};
use crate::harness::TestDirectory;

/// Of 20 requests, the new rules refuse 5 that the old allowed, and allow 2 that they refused.
pub fn create_changed_rules() -> TestDirectory {
    let directory = TestDirectory::with_rules(
        "deny: [{ user: eve }]
rules:
  - { name: trial, by: global, limit: 1/1m, shadow: true }
  - { name: api, by: user, limit: 2/1m, plans: { pro: 10/1m } }",
    );
    directory.write("old.yaml", "rules: [{ name: everyone, by: user, limit: 5/1m }]");
    let log = [(6, "ann", ""), (3, "bob", ""), (7, "cy", "pro"), (1, "eve", ""), (3, "dee", "pro")]
        .map(|(count, user, plan)| {
            format_json_line(count, 0, json!({ "user": user, "plan": plan }))
        });
    directory.write("log", log.concat());
    directory
}

#[test]
fn comparison_lists_changed_keys_and_their_rules() {
    let directory = create_changed_rules();
    let expected = "
Against old.yaml:

Newly refused: 5 requests (25.0%), from 3 keys
          3  api     ann
          1  (deny)  eve
          1  api     bob

Newly allowed: 2 requests (10.0%), from 1 key
          2  everyone  cy
";
    let (plain, output) =
        (directory.run("replay log"), directory.run("replay --against old.yaml log"));
    assert_eq!((output.code, output.stdout, &*output.stderr), (0, plain.stdout + expected, ""));
    assert!(
        directory.run("replay --against old.yaml --top 1 log").stdout.contains("ann\n  and 2 more")
    );
    assert_eq!(
        run_summary(&directory, "--against old.yaml log")["against"]["newlyAllowed"],
        json!({
            "requests": 2, "keys": 1, "approximate": false,
            "most": [{ "rule": "everyone", "key": "cy", "requests": 2 }],
        })
    );
    let same = directory.run("replay --against tidegate.yaml --max-newly-refused 0 log");
    assert!(
        same.code == 0 && same.stdout.ends_with("refused: none\n\nNewly allowed: none\n"),
        "{same:?}"
    );
}

#[test]
fn exit_code_is_3_only_above_the_threshold() {
    let directory = create_changed_rules();
    let command = |options| format!("replay log --against old.yaml --max-newly-{options}");
    for (options, code) in [
        ("refused 5", 0),
        ("refused 4", 3),
        ("refused 25%", 0),
        ("refused 24.9% --json", 3),
        ("allowed 2", 0),
        ("allowed 0 --max-newly-refused 5", 3),
        ("refused 0.5", 2),
        ("refused 101%", 2),
        ("refused NaN%", 2),
    ] {
        assert_eq!(directory.run(&command(options)).code, code, "{options}");
    }
    let failed = directory.run(&command("refused 4"));
    assert_eq!(
        failed.stderr,
        "failed: 5 requests newly refused (25.0%), and --max-newly-refused is 4\n"
    );

    // The output pipe is closed, as with `| head`.
    let (reader, closed) = std::io::pipe().unwrap();
    drop(reader);
    let status =
        directory.command(&command("refused 4")).stdout(closed).stderr(Stdio::null()).status();
    assert_eq!(status.unwrap().code(), Some(3));

    assert!(
        directory.run_expecting_error("replay log --max-newly-refused 0").contains("--against")
    );
    assert!(
        directory.run_expecting_error("replay log --against absent.yaml").contains("absent.yaml")
    );
    directory.write("empty.yaml", "");
    assert!(directory.run("replay log --against empty.yaml").stderr.contains("built-in"));
}

#[test]
fn each_file_gets_the_attributes_that_it_reads_and_an_invalid_request_counts_as_refused() {
    let directory = TestDirectory::with_rules(
        "rules:
  - { name: all, by: global, limit: 9/1m }
  - { name: account, match: { path: /account }, by: user, limit: 9/1m }",
    );
    directory.write("old.yaml", "rules: [{ name: reads, by: method, limit: 2/1m }]");
    let home = format_access_line("192.0.2.1", "10:00:00");
    directory.write("log", home.replace("GET /", "GET /account") + &home.repeat(2));
    let report = run_summary(&directory, "--against old.yaml log");
    assert_eq!([&report["requests"], &report["skipped"]], [2, 1]);
    assert_eq!([&report["against"]["requests"], &report["against"]["invalid"]], [3, 1]);
    assert_eq!(
        ["newlyRefused", "newlyAllowed"]
            .map(|direction| report["against"][direction]["most"].clone()),
        [
            json!([{ "rule": "(invalid)", "key": "192.0.2.1", "requests": 1 }]),
            json!([{ "rule": "reads", "key": "GET", "requests": 1 }]),
        ]
    );
}

#[test]
fn too_many_untested_requests_fail_the_comparison() {
    let directory = TestDirectory::new();
    let rules = "rules: [{ name: a, by: user, limit: 99/1m }]";
    let good = format_json_line(5, 0, json!({ "user": "a" }));
    directory.write("old.yaml", rules);
    directory.write("log", &good);
    let job = "replay --against old.yaml --max-newly-refused 0 log";
    assert!(directory.run_expecting_error(job).contains("specify the new rules with --config"));
    directory.write("tidegate.yaml", "");
    assert!(directory.run_expecting_error(job).contains("tidegate.yaml has no `rules`"));
    directory.write("tidegate.yaml", rules);
    assert_eq!(directory.run(job).code, 0);

    for untestable in ["junk\n".repeat(500), format_json_line(500, 0, json!({}))] {
        directory.write("log", untestable + &good);
        let output = directory.run(job);
        let violation =
            "failed: 500 requests could not be tested (99.0%), and --max-untested is 5%\n";
        assert!(output.code == 3 && output.stderr.ends_with(violation), "{output:?}");
        let code = |threshold| directory.run(&format!("{job} --max-untested {threshold}")).code;
        assert_eq!([code(499), code(500)], [3, 0]);
        assert_eq!(directory.run("replay --against old.yaml log").code, 0);
    }
}

#[test]
fn requests_invalid_under_the_new_rules_count_as_newly_refused() {
    let directory = TestDirectory::with_rules("rules: [{ name: a, by: user, limit: 9/1m }]");
    directory.write("old.yaml", "rules: []");
    directory.write("log", format_access_line("192.0.2.1", "10:00:00").repeat(3));
    let output = directory.run("replay --against old.yaml --max-newly-refused 0 --html a.html log");
    let expected =
        "Percentages are of 3 requests, including 3 that only the old rules can evaluate.

Newly refused: 3 requests (100.0%), from 1 key
          3  (invalid)  192.0.2.1
";
    assert!(output.code == 3 && output.stdout.contains(expected), "{output:?}");
    let page = std::fs::read_to_string(directory.path("a.html")).unwrap();
    assert!(page.contains("(invalid)") && !page.contains("NaN"), "{page}");
    assert!(
        directory.run_expecting_error("replay --against tidegate.yaml log").contains("any line")
    );
}

#[test]
fn secrets_of_either_file_are_shown_as_digests() {
    let directory = TestDirectory::new();
    directory.write("strict", "deny: [{ key: abcd }]\nrules: [{ name: a, by: key, limit: 1/1m }]");
    directory.write("discreet", "identity: { secrets: [key] }\nrules: []");
    directory.write(
        "log",
        ["abc", "abcd"].map(|key| format_json_line(2, 0, json!({ "key": key }))).concat(),
    );
    for files in ["-c strict --against discreet", "-c discreet --against strict"] {
        let output = directory.run(&format!("replay {files} log"));
        assert!(
            output.stdout.contains("sha256:ba7816bf8f01cfea") && !output.stdout.contains("abc"),
            "{output:?}"
        );
    }
}
