//! `tidegate test`.

use std::process::Stdio;

use crate::harness::{CommandOutput, TestDirectory};

const RULES: &str = "deny: [{ user: eve }]
exempt: [{ user: monitor }]
defaults: { by: user }
rules:
  - { name: api, match: { path: /api }, limit: 2/1m, plans: { pro: 9/1m } }
  - { name: trial, match: { path: /api }, limit: 1/1m, shadow: true }
  - { name: monthly, match: by-name, by: key, limit: 10/month, timezone: Asia/Tokyo }
  - { name: export, match: { path: /export }, limit: 1 concurrent }
  - { name: paced, match: { path: /paced }, limit: 2/1s, algorithm: leaky-bucket }
  - name: login
    match: { path: /login }
    limit: 1/1h
    charge_on: 401
    ban: { after: 2/1m, for: 1d }";

fn run_tests(tests: &str) -> CommandOutput {
    let directory = TestDirectory::with_rules(RULES);
    directory.write("tests.yaml", tests);
    directory.run("test tests.yaml")
}

#[test]
fn passing_tests_cover_time_plans_bans_and_holds() {
    let output = run_tests(
        "- name: refill
  steps:
    - { attributes: &ann { user: ann, path: /api }, repeat: 2, expect: { decision: allowed, remaining: 0 } }
    - { attributes: *ann, after: 10s, expect: { decision: limit, rule: api, retry_after: 20s } }
    - { attributes: *ann, at: 29.9s, expect: refused }
    - { attributes: *ann, at: 30s, repeat: 3, every: 30s, expect: allowed }
- name: new counters
  steps:
    - { attributes: *ann, at: 0s, expect: { decision: allowed, shadow: [] } }
    - { attributes: *ann, expect: { decision: allowed, shadow: trial } }
    - { attributes: { user: bob, path: /api, plan: pro }, repeat: 9, expect: allowed }
    - { attributes: { user: monitor, path: /api }, repeat: 1_000, expect: allowed }
    - { attributes: { user: eve }, expect: denied }
    - { attributes: { path: /api }, expect: invalid }
- name: calendar
  steps:
    - { key: 007, rule: monthly, cost: 10, at: 2031-03-31T23:00:00+09:00, expect: allowed }
    - { key: 007, rule: monthly, cost: 11, expect: never }
    - { key: 007, rule: monthly, at: 59m, expect: { decision: limit, retry_after: 1m } }
    - { key: 7, rule: monthly, expect: allowed }
    - { key: 007, rule: monthly, at: 2031-03-31T15:00:00Z, expect: allowed }
- name: holds
  steps:
    - { attributes: &export { user: ann, path: /export }, duration: 2h, expect: allowed }
    - { attributes: *export, after: 1h59m, expect: limit }
    - { attributes: *export, after: 1m, repeat: 2, expect: allowed }
    - { attributes: { user: ann, path: /paced }, repeat: 2, expect: { decision: allowed, delay: 500ms } }
- name: bans
  steps:
    - { attributes: &login { user: ann, path: /login }, status: 200, repeat: 5, expect: allowed }
    - { attributes: *login, status: 401, expect: allowed }
    - { attributes: *login, after: 1s, expect: limit }
    - { attributes: *login, after: 1s, expect: { decision: banned, retry_after: 1d } }
    - { attributes: *login, after: 1d, expect: allowed }
",
    );
    let expected = "ok    refill
ok    new counters
ok    calendar
ok    holds
ok    bans

5 tests: 5 passed, 0 failed
";
    assert_eq!((output.code, &*output.stdout, &*output.stderr), (0, expected, ""));
}

#[test]
fn a_failure_shows_its_line_time_and_both_decisions() {
    let output = run_tests(
        "- name: too many
  steps:
    - { attributes: { user: ann, path: /api }, at: 1m, repeat: 5, every: 1s, expect: allowed }
    - { attributes: { user: ann, path: /api }, expect: denied }
- name: passes
  steps: [{ attributes: { user: eve }, expect: refused }]
- name: no rule
  steps: [{ attributes: { user: ann }, expect: { decision: refused, rule: api } }]
",
    );
    let expected = "FAIL  too many
      tests.yaml:3: request 3 of 5, at 1m 2s (2030-01-01T00:01:02.000Z)
      expected: allowed
      actual:   refused (limit), rule: api, shadow: [trial], remaining: 0, retry_after: 28s
ok    passes
FAIL  no rule
      tests.yaml:8: at 0s (2030-01-01T00:00:00.000Z)
      expected: refused, rule: api
      actual:   allowed, counted by no rule

3 tests: 1 passed, 2 failed
";
    assert_eq!((output.code, &*output.stdout), (1, expected));
}

#[test]
fn each_expected_detail_is_compared() {
    for expectation in [
        "refused",
        "invalid",
        "{ decision: allowed, rule: login }",
        "{ decision: allowed, remaining: 2 }",
        "{ decision: allowed, retry_after: 1s }",
        "{ decision: allowed, delay: 1s }",
        "{ decision: allowed, shadow: trial }",
    ] {
        let step =
            format!("- {{ attributes: {{ user: ann, path: /api }}, expect: {expectation} }}");
        assert_eq!(run_tests(&step).code, 1, "{expectation}");
    }
    assert_eq!(run_tests("- { attributes: { user: eve }, expect: limit }").code, 1);
    let output = run_tests("- { attributes: { path: /api }, expect: refused }");
    assert!(output.code == 1 && output.stdout.contains("the attribute `user`"), "{output:?}");
}

#[test]
fn an_invalid_test_file_is_an_error_with_its_position() {
    for (tests, cause) in [
        ("", "1:1: expected a list of steps"),
        ("[]", "expected a list of steps"),
        ("rules: []", "expected a list of steps"),
        ("- { name: a, steps: [] }", "expected a list of steps"),
        ("- { steps: [{ expect: allowed }] }", "a test needs a `name`"),
        ("- { key: a }", "`expect` is required"),
        ("- { expects: allowed }", "1:5: unknown key `expects`; did you mean `expect`?"),
        ("- { user: a, expect: allowed }", "put attributes under `attributes`"),
        ("- { expect: alowed }", "did you mean `allowed`?"),
        ("- { expect: { rule: api } }", "`decision` is required"),
        ("- { expect: { decision: allowed, rule: } }", "`rule` has no value"),
        ("- { expect: { decision: invalid, rule: a } }", "no other details"),
        ("- { at: 10, expect: allowed }", "needs a unit"),
        ("- { at: 2030-01-31 12:00:00, expect: allowed }", "RFC 3339"),
        (
            "- { at: 9s, expect: allowed }\n- { at: 8s, expect: allowed }",
            "2:9: at: the time is before",
        ),
        ("- { at: 1s, after: 1s, expect: allowed }", "not both"),
        ("- { after: 999999d, expect: allowed }", "after the year 2527"),
        ("- { every: 1s, expect: allowed }", "needs `repeat`"),
        ("- { repeat: 0, expect: allowed }", "from 1 to 10,000,000"),
        ("- &a { repeat: 9_000_000, expect: allowed }\n- *a", "at most 10,000,000 requests"),
        ("- { duration: 2d, expect: allowed }", "at most 23h"),
        ("- { status: 42, expect: allowed }", "an HTTP status"),
        ("- { key: a, attributes: { key: b }, expect: allowed }", "given twice"),
        ("- expect:\u{a0}allowed", "line 1 has a no-break space"),
    ] {
        let output = run_tests(tests);
        let has_cause = output.stderr.contains("tests.yaml:") && output.stderr.contains(cause);
        assert!(output.code == 2 && has_cause, "{tests}\n{output:?}");
    }
}

#[test]
fn an_attribute_that_no_rule_reads_causes_a_warning() {
    let output = run_tests("- { attributes: { user: ann, pth: /api }, expect: allowed }");
    assert_eq!((output.code, &*output.stderr), (0, "warning: tests.yaml: no rule reads `pth`\n"));
}

#[test]
fn missing_rules_or_a_closed_pipe_do_not_make_tests_pass() {
    let directory = TestDirectory::new();
    directory.write("tests.yaml", "- { key: a, expect: refused }");
    assert!(directory.run_expecting_error("test tests.yaml").contains("no rules to test"));

    directory.write("tidegate.yaml", RULES);
    let (reader, closed) = std::io::pipe().unwrap();
    drop(reader);
    let status = directory.command("test tests.yaml").stdout(closed).stderr(Stdio::null()).status();
    assert_eq!(status.unwrap().code(), Some(1));
}
