//! `init`, `validate`, `check` and `completions`.

use crate::harness::{TestDirectory, serve_rules};

#[test]
fn init_writes_valid_rules_and_overwrites_nothing() {
    let directory = TestDirectory::new();
    assert_eq!(directory.run("init").code, 0);
    let validated = directory.run("validate tidegate.yaml");
    assert!(
        validated.stdout.starts_with("tidegate.yaml is valid: 5 rules\n")
            && validated.stderr.is_empty(),
        "{validated:?}"
    );

    directory.write("tidegate.yaml", "mine");
    assert!(directory.run_expecting_error("init").contains("already exists"));
    assert_eq!(std::fs::read(directory.path("tidegate.yaml")).unwrap(), b"mine");
}

#[test]
fn validate_shows_an_engine_unless_it_is_the_default() {
    let directory = TestDirectory::with_rules(
        "defaults: { by: ip, limit: 5/1m }
rules: [{ name: a }, { name: b, engine: leased }, { name: c, engine: local, shadow: true }]",
    );
    let expected = "tidegate.yaml is valid: 3 rules
  a  5/1m token-bucket
  b  5/1m token-bucket (engine: leased)
  c  5/1m token-bucket (engine: local) (shadow)
";
    assert_eq!(directory.run("validate").stdout, expected);
}

#[test]
fn validate_reports_error_positions_and_likely_typos() {
    let directory = TestDirectory::with_rules(
        "rules:\n  - name: api\n    by: ip\n    limit: 5/1m\n    algoritm: x\n",
    );
    let error =
        "error: tidegate.yaml:5:5: rule `api`: unknown key `algoritm`; did you mean `algorithm`?\n";
    assert_eq!(directory.run_expecting_error("validate"), error);

    directory.write("tidegate.yaml", "deny: [{ pth: /admin }]");
    let validated = directory.run("validate");
    assert!(
        validated.code == 0 && validated.stderr.contains("`pth`; did you mean `path`?"),
        "{validated:?}"
    );
}

#[test]
fn validate_rejects_an_empty_file_and_a_config_map() {
    for (text, cause) in [
        ("", "the file is empty"),
        ("\u{feff}# rules\n---\n", "the file is empty"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: { tidegate.yaml: 'rules: []' }", "a ConfigMap"),
    ] {
        let error = TestDirectory::with_rules(text).run_expecting_error("validate");
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn validate_warns_of_a_time_zone_that_a_fixed_period_ignores() {
    for (limit, expects_warning) in
        [("100/1 day", true), ("100/30d", true), ("100/day", false), ("100/1m", false)]
    {
        let rules = format!("rules: [{{ name: a, by: ip, limit: {limit}, timezone: Asia/Tokyo }}]");
        let output = TestDirectory::with_rules(&rules).run("validate");
        let has_warning = output.stderr.contains("rule `a`: `timezone` has no effect");
        assert_eq!((output.code, has_warning), (0, expects_warning), "{output:?}");
    }
}

#[test]
fn validate_warns_of_text_that_looks_like_other_text() {
    for (entry, expected) in [
        ("user: mu\u{308}ller", Some("line 2 has a decomposed letter")),
        ("\u{ff49}\u{ff50}: a", Some("has full-width letters")),
        ("user: m\u{fc}ller", None),
        ("lower(user): mu\u{308}ller", None),
    ] {
        let output = TestDirectory::with_rules(&format!("deny:\n- {entry}")).run("validate");
        let is_expected =
            expected.map_or(output.stderr.is_empty(), |text| output.stderr.contains(text));
        assert!(output.code == 0 && is_expected, "{output:?}");
    }
}

#[test]
fn check_exit_code_reflects_the_decision() {
    let (server, directory) = serve_rules("rules: [{ name: api, by: [key, user], limit: 3/1w }]");
    let check = format!("check k --server {} --cost 2", server.address);
    for (code, response) in [(0, r#"{"allowed":true,"remaining":1"#), (1, r#"{"allowed":false"#)] {
        let output = directory.run(&format!("{check} -a user=alice"));
        assert!(output.code == code && output.stdout.starts_with(response), "{output:?}");
    }
    assert!(directory.run_expecting_error(&check).contains("the attribute `user`"));
    server.stop();
    assert!(directory.run_expecting_error(&check).contains("is `tidegate serve` running there?"));
}

#[test]
fn completion_scripts_list_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            TestDirectory::new().run(&format!("completions {shell}")).stdout.contains("data-dir")
        );
    }
}
