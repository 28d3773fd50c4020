//! The JSON Schema agrees with the reader, and both accept every rules file in the docs.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tidegate::config::Reader;

use crate::harness::TestDirectory;

fn load_schema() -> Value {
    serde_json::from_str(&TestDirectory::new().run("schema").stdout).unwrap()
}

#[test]
fn schema_has_exactly_the_keys_that_the_reader_accepts() {
    let schema = load_schema();
    let unknown = json!({ "0": 0 });
    let validator = jsonschema::validator_for(&schema).unwrap();
    for (pointer, file) in [
        ("", unknown.clone()),
        ("/properties/store", json!({ "store": unknown })),
        ("/properties/store/properties/breaker", json!({ "store": { "breaker": unknown } })),
        ("/properties/audit", json!({ "audit": unknown })),
        ("/properties/telemetry", json!({ "telemetry": unknown })),
        ("/properties/identity", json!({ "identity": unknown })),
        ("/properties/identity/properties/jwt", json!({ "identity": { "jwt": unknown } })),
        ("/definitions/response", json!({ "response": unknown })),
        ("/properties/server", json!({ "server": unknown })),
        ("/properties/server/properties/clients", json!({ "server": { "clients": unknown } })),
        (
            "/definitions/rule/properties/ban",
            json!({ "rules": [{ "name": "a", "by": "ip", "limit": "1/s", "ban": unknown }] }),
        ),
        ("/properties/server/properties/envoy", json!({ "server": { "envoy": unknown } })),
        ("/definitions/rule", json!({ "rules": [unknown] })),
    ] {
        let error = Reader::default().yaml(&file.to_string()).unwrap_err().to_string();
        let read: BTreeSet<_> = error
            .split_once("expected one of")
            .expect(&error)
            .1
            .split('`')
            .skip(1)
            .step_by(2)
            .collect();
        let listed = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap();
        assert_eq!(read, listed.keys().map(String::as_str).collect(), "{pointer}");
        assert!(!validator.is_valid(&file));
    }
}

#[test]
fn schema_accepts_each_spelling_of_a_limit() {
    let validator = jsonschema::validator_for(&load_schema()).unwrap();
    let limits = ["100 per minute", "10r/s", "1,000/h", "1k/m", ".5/s", "10rps", "Unlimited"];
    for (limit, is_valid) in limits.map(|limit| (limit, true)).into_iter().chain([("100", false)]) {
        let file = json!({ "rules": [{ "name": "a", "by": "ip", "limit": limit }] });
        assert_eq!(validator.is_valid(&file), is_valid, "{limit}");
        assert_eq!(Reader::default().yaml(&file.to_string()).is_ok(), is_valid, "{limit}");
    }
}

#[test]
fn every_example_is_valid() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path: &Path| fs::read_to_string(package.join(path)).unwrap();
    let mut files = [
        "src/built_in.yaml",
        "tests/fixtures/cases/rules.yaml",
        "../../examples/by-path.yaml",
        "../../examples/both.yaml",
    ]
    .map(Path::new)
    .map(read)
    .to_vec();
    let pages =
        fs::read_dir(package.join("../../docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages
        .chain(["../../README.md".into()])
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
    {
        files.extend(
            read(&page)
                .split("```yaml\n")
                .skip(1)
                .map(|block| block.split("```").next().unwrap().into()),
        );
    }
    assert!(files.len() > 6);

    let validator = jsonschema::validator_for(&load_schema()).unwrap();
    let reader =
        Reader::default().variables(|name| name.ends_with("TOKEN").then(|| "token".into()));
    for text in files {
        reader.yaml(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        let document: Value = serde_saphyr::from_str(&text).unwrap();
        validator.validate(&document).unwrap_or_else(|error| panic!("{error}\n{text}"));
    }
}
