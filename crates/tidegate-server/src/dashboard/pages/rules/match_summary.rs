//! Summarizes a rule's `match` and `except` in one line.

use serde_json::Value;
use tidegate::admin::RuleText;

/// Builds the summary from the rule's text, which has no secrets.
pub fn summarize_match(text: &RuleText) -> String {
    let rule: Value = serde_json::from_str(&text.json).unwrap_or_default();
    let matching = match &rule["match"] {
        Value::String(_) => "checks that name it".to_owned(),
        Value::Object(patterns) if !patterns.is_empty() => format_value(&rule["match"]),
        _ => "every request".to_owned(),
    };
    match format_value(&rule["except"]) {
        exceptions if exceptions.is_empty() => matching,
        exceptions => format!("{matching}, except {exceptions}"),
    }
}

fn format_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(format_value)).join(" or "),
        Value::Object(entries) => {
            let entries =
                entries.iter().map(|(key, value)| format!("{key}: {}", format_value(value)));
            Vec::from_iter(entries).join(", ")
        }
        other => other.to_string(),
    }
}
