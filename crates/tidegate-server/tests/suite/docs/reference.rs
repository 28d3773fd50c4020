//! The rules file reference agrees with the JSON Schema.

use std::collections::BTreeMap;

use serde_json::Value;

use super::page;
use crate::services;

const REFERENCE_PATH: &str = "docs/rules.md";

/// Returns the schema of every key by its path, such as `store.breaker.failures`.
///
/// A definition's keys appear once, even if several keys refer to that definition.
fn list_schema_keys(schema: &Value) -> BTreeMap<String, &Value> {
    let mut keys = BTreeMap::new();
    collect_keys(schema, "", &mut keys);
    for (name, definition) in schema["definitions"].as_object().unwrap() {
        let prefix = match name.as_str() {
            "rule" => "rules[].".to_owned(),
            "match" => "rules[].match.".to_owned(),
            _ => format!("{name}."),
        };
        collect_keys(definition, &prefix, &mut keys);
    }
    keys
}

/// Adds the properties of `schema` and of its subschemas to `keys`, with `prefix` before each name.
fn collect_keys<'a>(schema: &'a Value, prefix: &str, keys: &mut BTreeMap<String, &'a Value>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        keys.insert(format!("{prefix}{name}"), property);
        collect_keys(property, &format!("{prefix}{name}."), keys);
    }
    for keyword in ["allOf", "anyOf", "oneOf"] {
        for subschema in schema[keyword].as_array().into_iter().flatten() {
            collect_keys(subschema, prefix, keys);
        }
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(subschema) = schema.get(keyword) {
            collect_keys(subschema, &format!("{}[].", prefix.trim_end_matches('.')), keys);
        }
    }
}

/// Returns the second cell of each row, by key, from the tables whose first column is "Key".
fn parse_key_rows(markdown: &str) -> BTreeMap<&str, &str> {
    let mut rows = BTreeMap::new();
    let mut is_in_key_table = false;
    for line in page::parse_prose_lines(markdown) {
        is_in_key_table = line.starts_with("| Key |") || (is_in_key_table && line.starts_with('|'));
        if is_in_key_table && let Some(row) = line.strip_prefix("| `") {
            let (key, other_cells) = row.split_once("` |").unwrap();
            let second_cell = other_cells.split('|').next().unwrap().trim();
            assert!(rows.insert(key, second_cell).is_none(), "`{key}` has more than one row");
        }
    }
    rows
}

#[test]
fn reference_lists_exactly_the_schema_keys() {
    let schema = serde_json::from_str(tidegate::config::SCHEMA).unwrap();
    let schema_keys = list_schema_keys(&schema);
    let markdown = services::read_repository_file(REFERENCE_PATH);
    let rows = parse_key_rows(&markdown);

    let missing = Vec::from_iter(schema_keys.keys().filter(|key| !rows.contains_key(key.as_str())));
    assert!(missing.is_empty(), "{REFERENCE_PATH} has no row for {missing:?}");
    let unknown = Vec::from_iter(rows.keys().filter(|&&key| !schema_keys.contains_key(key)));
    assert!(unknown.is_empty(), "{REFERENCE_PATH} lists keys that the schema lacks: {unknown:?}");
}

#[test]
fn reference_gives_the_schema_defaults() {
    let schema = serde_json::from_str(tidegate::config::SCHEMA).unwrap();
    let markdown = services::read_repository_file(REFERENCE_PATH);
    let rows = parse_key_rows(&markdown);

    let mut default_count = 0;
    for (key, property) in list_schema_keys(&schema) {
        let Some(default) = property.get("default") else { continue };
        // The reference writes strings without quotes, and a list of one value as that value.
        let expected = format!("`{}`", default.to_string().trim_matches(['"', '[', ']']));
        assert_eq!(rows.get(key.as_str()), Some(&expected.as_str()), "the default of `{key}`");
        default_count += 1;
    }
    assert!(default_count >= 20, "only {default_count} defaults were found in the schema");
}
