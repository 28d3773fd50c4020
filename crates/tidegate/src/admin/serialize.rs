//! Converts parts of a rules file, with `${NAME}` unexpanded, between the parser's nodes, the JSON
//! values that are stored and compared, and text for display.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::clock::Millis;
use crate::config::node::{Node, Result, Value as Tree};

/// The position of a node that is not from the submitted text.
pub const NO_POSITION: (u64, u64) = (0, 0);

/// Keys are serialized in this order, and any others follow.
const KEY_ORDER: &[&str] = &[
    "enabled",
    "name",
    "group",
    "match",
    "except",
    "by",
    "missing",
    "limit",
    "algorithm",
    "refill",
    "plan",
    "plans",
    "after",
    "for",
    "response",
    "exempt",
    "deny",
    "rules",
];

/// In a `plans` map that is not in alphabetical order, the member that lists its keys in order. The order
/// decides which plan a list of plans selects.
pub const PLAN_ORDER_KEY: &str = "\0order";

/// The syntax in which rules are serialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The YAML syntax.
    Yaml,
    /// The JSON syntax.
    Json,
}

/// Converts `node` to its canonical value, in which every scalar is a string and keys are sorted.
pub fn to_value(node: &Node) -> Result<Value> {
    Ok(match &node.value {
        Tree::Empty => Value::Null,
        Tree::Text(text) => text.as_str().into(),
        Tree::List(items) => items.iter().map(to_value).collect::<Result<_>>()?,
        Tree::Map(entries) => {
            let to_entry = |(key, value): &(Node, Node)| {
                let convert = if key.text()? == "plans" { to_ordered_value } else { to_value };
                Ok((key.text()?.to_owned(), convert(value)?))
            };
            let mut entries = entries.iter().map(to_entry).collect::<Result<Vec<_>>>()?;
            entries.sort_by(|a, b| a.0.cmp(&b.0));
            Value::from_iter(entries)
        }
    })
}

/// Like [`to_value`], but records the order of the keys of `node`.
fn to_ordered_value(node: &Node) -> Result<Value> {
    let mut value = to_value(node)?;
    let keys = node.entries().unwrap_or_default().iter().map(|(key, _)| key.text());
    let keys = keys.collect::<Result<Vec<_>>>()?;
    if !keys.is_sorted() {
        value[PLAN_ORDER_KEY] = keys.into();
    }
    Ok(value)
}

/// Returns the entries of `map`, in their recorded order if it has one.
fn list_entries(map: &Map<String, Value>) -> Vec<(&String, &Value)> {
    match map.get(PLAN_ORDER_KEY).and_then(Value::as_array) {
        Some(keys) => keys.iter().filter_map(|key| map.get_key_value(key.as_str()?)).collect(),
        None => map.iter().collect(),
    }
}

pub fn to_node(value: &Value) -> Node {
    let value = match value {
        Value::Null => Tree::Empty,
        Value::String(text) => Tree::Text(text.clone()),
        Value::Array(items) => Tree::List(items.iter().map(to_node).collect()),
        Value::Object(entries) => Tree::Map(
            list_entries(entries)
                .into_iter()
                .map(|(key, value)| (to_text_node(key), to_node(value)))
                .collect(),
        ),
        Value::Bool(_) | Value::Number(_) => Tree::Text(value.to_string()),
    };
    Node::new(value, NO_POSITION)
}

pub fn to_text_node(text: &str) -> Node {
    Node::new(Tree::Text(text.to_owned()), NO_POSITION)
}

pub fn format_timestamp(at: Millis) -> String {
    let time =
        at.0.try_into()
            .ok()
            .and_then(|milliseconds| jiff::Timestamp::from_millisecond(milliseconds).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

impl Format {
    pub(super) fn serialize(self, value: &Value) -> String {
        match self {
            Self::Yaml => to_yaml(&PrettyValue(value)),
            Self::Json => serde_json::to_string_pretty(&PrettyValue(value))
                .expect("serializing to memory cannot fail"),
        }
    }
}

/// Serializes a map as one line of YAML.
pub fn to_yaml_line(value: &Value) -> String {
    to_yaml(&serde_saphyr::FlowMap(PrettyValue(value))).trim_end().to_owned()
}

fn to_yaml(value: &impl Serialize) -> String {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options).expect("serializing to memory cannot fail")
}

/// Serializes a value with its keys in conventional order, and numbers and booleans unquoted.
struct PrettyValue<'a>(&'a Value);

impl Serialize for PrettyValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            // A value is unquoted only if every parser would read it back as the same text.
            Value::String(text) => match (text.parse::<u32>(), text.parse::<bool>()) {
                (Ok(number), _) if number.to_string() == *text => serializer.serialize_u32(number),
                (_, Ok(flag)) => serializer.serialize_bool(flag),
                _ => serializer.serialize_str(text),
            },
            Value::Array(items) => serializer.collect_seq(items.iter().map(PrettyValue)),
            Value::Object(entries) => {
                let mut entries = Vec::from_iter(
                    list_entries(entries).into_iter().map(|(key, value)| (key, PrettyValue(value))),
                );
                entries.sort_by_key(|(key, _)| {
                    KEY_ORDER.iter().take_while(|known| known != key).count()
                });
                serializer.collect_map(entries)
            }
            other => other.serialize(serializer),
        }
    }
}
