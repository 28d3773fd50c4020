//! Redaction in exports, the history and the database, and the round trip of an export.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;
use tidegate::admin::{Expect, Format, List};
use tidegate::config::Reader;

use crate::database::TestDatabase;
use crate::fixture::check;

const RULES: &str = r#"
identity: { secrets: [key], jwt: { secret: hunter2-hunter2-hunter2-hunter2-hunter2 } }
store: { url: "redis://:hunter2@127.0.0.1:1" }
server: { clients: { tokens: [hunter2-client] } }
exempt: [{ key: [hunter2-a, "${PARTNER}", "${UNSET:-hunter2-b}"] }, { user: "${PARTNER}" }]
deny: [{ header.authorization: "*hunter2-c" }, { header.user-agent: "*scrapy*" }]
rules:
  - { name: api, by: key, missing: skip, limit: 1/1h, except: { lower(query.t): HUNTER2-d }, ban: { after: 1/1m, for: 1h } }"#;

const CHECKS: [&str; 8] = [
    "key=hunter2-a|cost=2",
    "key=hunter2-b|cost=2",
    "key=hunter2-env|cost=2",
    "key=x|query.t=Hunter2-D|cost=2",
    "key=hunter2-z|cost=2",
    "header.authorization=Bearer hunter2-c",
    "header.user-agent=Scrapy/2",
    "cookie.s=hunter2-e",
];

#[tokio::test]
async fn no_error_or_conflict_shows_a_variable() {
    const FILE: &str = "rules: [{ name: '${NAME}', by: user, limit: '${LIMIT}' }]";
    let read_variable = |name: &str| Some(if name == "NAME" { "hunter2" } else { "5/1h" }.into());
    let database = TestDatabase::sqlite();
    let node = database.start_node("").await;
    node.gate.set_policy(Reader::default().variables(read_variable).yaml(FILE).unwrap().policy);
    let admin = node.admin();
    let text = "{ name: a, by: user, limit: '${LIMIT}x' }";
    let error = admin.put_rule(None, text, None, Expect::Any).await.unwrap_err().to_string();
    assert!(error.contains("${LIMIT}") && !error.contains("1h"), "{error}");

    let text = "{ name: '${NAME}', by: ip, limit: '${LIMIT}' }";
    admin.put_rule(None, text, None, Expect::Any).await.unwrap();
    for file in [&*FILE.replace("user", "key"), &FILE.replace("${LIMIT}", "1/1h"), "rules: []"] {
        node.gate.set_policy(Reader::default().variables(read_variable).yaml(file).unwrap().policy);
        let conflicts = node.describe_conflicts();
        assert!(
            conflicts.contains("rule `${NAME}` ") && !conflicts.contains("hunter"),
            "{conflicts}"
        );
    }
}

#[tokio::test]
async fn no_secret_is_shown_or_stored_and_an_export_has_the_same_effect() {
    let database = TestDatabase::sqlite();
    let reader = Reader::default();
    let node = database.start_node("").await;
    let reader = reader.variables(|name| (name == "PARTNER").then(|| "hunter2-env".into()));
    node.gate.set_policy(reader.yaml(RULES).unwrap().policy);
    let admin = node.admin();
    admin.add_entry(List::Deny, "cookie.s: hunter2-e", None, None).await.unwrap();
    admin.set_override("key", "hunter2-f", "api", &["5/1h".into()], None).await.unwrap();
    assert_eq!(node.outcomes(&CHECKS).await, "++++----");

    let mut output = format!("{:?}", admin.bans(None).await.unwrap());
    assert!(output.contains("client: \"sha256:"), "{output}");
    for format in [Format::Yaml, Format::Json] {
        let (text, _) = admin.export(format).await.unwrap();
        assert!(text.contains("*scrapy*") && text.contains("${PARTNER}"), "{text}");
        assert!(admin.import(&text, Expect::Unseen).await.unwrap().is_none());
        output += &text;
    }
    let rule = admin.rule("api").await.unwrap();
    node.put_rule("api", &rule.yaml.replace("1/1h", "1/2h")).await;
    admin.reset(&check("key=hunter2-z")).await.unwrap();
    for attributes in CHECKS {
        output += &format!("{:?}", admin.explain(&check(attributes)).await.unwrap());
    }
    output += &format!("{rule:?} {:?}", admin.changes(None).await.unwrap());
    for file in std::fs::read_dir(database.directory.path().join("new")).unwrap() {
        output += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    // The second is the first in Base64.
    assert!(!output.to_lowercase().contains("hunter2") && !output.contains("aHVudGVyMi"));

    // An export that is edited and imported has the same effect.
    let text = node.export().await;
    admin.import(&text.replace("name: api", "name: other"), Expect::Any).await.unwrap();
    assert_eq!((&*node.list_rule_names(), &*node.outcomes(&CHECKS).await), ("other", "++++----"));
    let error = reader.yaml(&text).unwrap_err().to_string();
    assert!(error.contains("replaces a secret pattern"), "{error}");
}

#[tokio::test]
async fn a_digest_matches_its_value_and_not_itself() {
    let database = TestDatabase::sqlite();
    let entries = (0..9).map(|number| format!("{{ header.k: k{number} }}")).collect::<Vec<_>>();
    let rules = "rules: [{ name: none, by: global, limit: 0/1h }]";
    let text = database
        .start_node(&format!("exempt: [{}]\n{rules}", entries.join(",")))
        .await
        .export()
        .await;
    let digest = text.split_whitespace().find(|word| word.contains("sha256:")).unwrap();
    let digest_check = format!("header.k={}", digest.trim_matches('"'));
    let checks = ["header.k=k0", "header.k=k8", "header.k=k9", &digest_check];
    assert_eq!(database.start_node(&text).await.outcomes(&checks).await, "++--");
}

#[tokio::test]
async fn any_text_round_trips_through_an_export() {
    let special_text = prop::sample::select(vec![
        "007",
        "1.10",
        "1e3",
        "true",
        "no",
        "~",
        "null",
        "0x1f",
        "*",
        "a: b",
        "#",
        " a ",
        "<<",
        "a\nb",
        "$${X}",
        "'",
        "- a",
        "---",
        "18446744073709551616",
        "\u{feff}a",
        "a\u{85}",
        "a\u{2028}b",
    ]);
    let text = prop_oneof![special_text.prop_map(String::from), "[ -#%-~]{1,9}", "\\PC{1,200}"];
    let texts = prop::collection::vec(text, 400).new_tree(&mut TestRunner::deterministic());
    let mut texts = texts.unwrap().current();
    texts.retain(|text| !text.trim().is_empty() && !text.replace("$${", "").contains("${"));
    let rule = json!({ "name": "a", "by": "ip", "limit": "1/1h", "match": { "user": texts } });
    let database = TestDatabase::sqlite();
    let file = json!({ "rules": [rule] }).to_string();
    let node = database.start_node(&file).await;
    for format in [Format::Yaml, Format::Json] {
        let (text, _) = node.admin().export(format).await.unwrap();
        let change = node.admin().import(&text, Expect::Any).await.unwrap();
        assert!(change.is_none(), "{change:?}");
    }
}

#[tokio::test]
async fn a_change_cannot_expose_a_variable() {
    let rules = r#"
      exempt: [{ header.x-internal: "${SECRET}" }, { name: "${SECRET}" }, { path: "/${SECRET}" }]
      rules: [{ name: api, by: user, limit: "${COUNT}/1h", timezone: "Etc/${ZONE}" }]"#;
    let reader = Reader::default().variables(|name| {
        Some(
            match name {
                "COUNT" => "7",
                "ZONE" => "UTC",
                _ => "hunter2",
            }
            .into(),
        )
    });
    let database = TestDatabase::sqlite();
    let node = database.start_node("").await;
    node.gate.set_policy(reader.yaml(rules).unwrap().policy);
    let admin = node.admin();
    for fields in [
        json!({ "name": "${SECRET}" }),
        json!({ "by": "${SECRET}" }),
        json!({ "limit": "${SECRET}" }),
        json!({ "cost": "${SECRET}" }),
        json!({ "group": "${SECRET}" }),
        json!({ "plans": { "name": "${SECRET}" } }),
        json!({ "response": { "body": "${SECRET}" } }),
        json!({ "match": { "ip": "${SECRET}" } }),
        json!({ "match": { "path": "/{${SECRET}}" }, "by": "route" }),
    ] {
        let mut rule = json!({ "name": "env", "by": "user", "limit": "1/1h" });
        rule.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let file = json!({ "rules": [rule] }).to_string();
        let put = admin.put_rule(None, &rule.to_string(), None, Expect::Any).await;
        for error in [put, admin.import(&file, Expect::Any).await].map(Result::unwrap_err) {
            let error = error.to_string();
            assert!(
                error.contains("the variable SECRET is allowed only") && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
    assert!(admin.add_entry(List::Deny, "ip: ${SECRET}", None, None).await.is_err());
    let invalid_rule = "{ by: user, limit: 1/1h, timezone: 'No/${ZONE}' }";
    let error = admin.put_rule(Some("env"), invalid_rule, None, Expect::Any).await.unwrap_err();
    assert!(error.message().contains("${ZONE}") && !error.message().contains("UTC"), "{error}");

    let rule = r#"{ by: user, limit: 1/1h, plans: { paid: "${COUNT}/1d" },
                    except: { header.X-Internal: "${SECRET}" } }"#;
    node.put_rule("api", rule).await;
    assert_eq!(node.get_limit_for("user=a|plan=paid").await, Some(7));
    admin.add_entry(List::Deny, "header.x-internal: ${SECRET}", None, None).await.unwrap();
    assert_eq!(node.outcomes(&["user=a|header.x-internal=hunter2"]).await, "-");
}
