//! Parses YAML or JSON text into [`Node`]s.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::{BudgetBreach, EnforcingPolicy, check_yaml_budget};
use serde_saphyr::{Location, Spanned, UserMessageFormatter};

use super::hints::note_invisible_character;
use super::node::{Node, Result, Value};
use super::size::DocumentSize;
use super::{ConfigError, MAX_FILE_BYTES, Reader};

pub fn check_size(bytes: usize) -> Result<()> {
    let too_large = || ConfigError::new("a rules file may be at most 16 MiB");
    (bytes as u64 <= MAX_FILE_BYTES).ok_or_else(too_large)
}

/// Parses a rules file. Without a `reader`, variables are not expanded.
pub fn parse(text: &str, reader: Option<&Reader>) -> Result<Node> {
    parse_with_limit(text, reader, DocumentSize::MAX_FILE)
}

/// Parses `text`, and stops as soon as it exceeds `limit`.
pub fn parse_with_limit(text: &str, reader: Option<&Reader>, limit: DocumentSize) -> Result<Node> {
    check_size(text.len())?;
    let text = text.trim_start_matches('\u{feff}');
    let budget = serde_saphyr::budget! {
        max_events: 2 * limit.node_count,
        max_nodes: limit.node_count,
        max_total_scalar_bytes: limit.text_bytes,
        max_depth: 16,
    };
    // A text that is long enough to have too many nodes is first scanned, which builds no tree.
    if text.len() > 2 * limit.node_count
        && let Some(budget) = budget.clone()
        && let Ok(report) = check_yaml_budget(text, budget, EnforcingPolicy::AllContent)
        && report.breached.as_ref().is_some_and(is_size_breach)
    {
        return Err(limit.create_error());
    }
    let options = serde_saphyr::options! {
        // A snippet could hold a secret.
        with_snippet: false,
        strict_booleans: true,
        budget: budget,
    };
    let expanded_bytes = Cell::new(0);
    let read_variable = |reader: &Reader, name: &str| {
        let value = reader.read_variable(name)?;
        // `Node::expand` reads each variable twice.
        expanded_bytes.update(|total| total + value.as_ref().map_or(0, String::len));
        let fits = expanded_bytes.get() <= 2 * limit.text_bytes;
        fits.then_some(value).ok_or_else(|| limit.create_error().to_string())
    };
    let expand_node = |node: &mut Node| {
        reader.map_or(Ok(()), |reader| node.expand(|name| read_variable(reader, name)))
    };
    match serde_saphyr::from_str_with_options::<Option<RawNode>>(text, options) {
        Ok(Some(root)) => to_node(root, text, &expand_node),
        Ok(None) => Ok(Node::new(Value::Empty, (1, 1))),
        Err(error) if error.budget_breach().is_some_and(is_size_breach) => {
            Err(limit.create_error())
        }
        Err(error) => Err(note_invisible_character(convert_error(&error, text), text)),
    }
}

fn is_size_breach(breach: &BudgetBreach) -> bool {
    use BudgetBreach::{Events, Nodes, ScalarBytes};
    matches!(breach, Events { .. } | Nodes { .. } | ScalarBytes { .. })
}

fn to_position(location: Location) -> (u64, u64) {
    (location.line(), location.column())
}

fn convert_error(error: &serde_saphyr::Error, text: &str) -> ConfigError {
    use serde_saphyr::MessageFormatter;
    let cause = UserMessageFormatter.format_message(error);
    let Some((line, column)) = error.location().map(to_position) else {
        return ConfigError::new(cause);
    };
    let source = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
    let is_in_brackets = source.find(['[', '{']) < source.rfind('{');
    let hint = if source.starts_with('\t') {
        "; indent with spaces, not tabs"
    } else if cause.contains("duplicate") || cause.contains("recursion") {
        ""
    } else if is_in_brackets || [" *", "[*"].iter().any(|start| source.contains(start)) {
        "; quote a value that starts with `*`, or that has `{` and is inside brackets"
    } else {
        ""
    };
    ConfigError::new(format_args!("{cause}{hint}")).at((line, column))
}

/// `expand_node` is applied to each node but keys.
fn to_node(
    raw: RawNode,
    source: &str,
    expand_node: &dyn Fn(&mut Node) -> Result<()>,
) -> Result<Node> {
    let value = match raw.value {
        Raw::Null => Value::Empty,
        Raw::Text(text) => Value::Text(text),
        Raw::Typed(range) => Value::Text(source.get(range).unwrap_or_default().to_owned()),
        Raw::List(items) => {
            Value::List(convert_items(items, |item| to_node(item, source, expand_node))?)
        }
        Raw::Map(entries) => Value::Map(convert_items(entries, |(key, value)| {
            Ok((to_node(key, source, &|_| Ok(()))?, to_node(value, source, expand_node)?))
        })?),
    };
    let mut node = Node::new(value, raw.position);
    expand_node(&mut node)?;
    Ok(node)
}

/// Allocates exactly. Most maps have one entry, for which `collect` would allocate four.
fn convert_items<T, U>(items: Box<[T]>, convert: impl Fn(T) -> Result<U>) -> Result<Vec<U>> {
    let mut converted = Vec::with_capacity(items.len());
    for item in items {
        converted.push(convert(item)?);
    }
    Ok(converted)
}

/// Keeps only what is needed of a [`Spanned`], which is much larger.
struct RawNode {
    value: Raw,
    position: (u64, u64),
}

enum Raw {
    Null,
    Text(String),
    /// A number or boolean, whose text is this range of the source.
    Typed(Range<usize>),
    List(Box<[RawNode]>),
    Map(Box<[(RawNode, RawNode)]>),
}

impl<'de> Deserialize<'de> for RawNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut spanned = Spanned::<Raw>::deserialize(deserializer)?;
        let span = spanned.defined.span();
        if let (Raw::Typed(range), Some(start), Some(len)) =
            (&mut spanned.value, span.byte_offset(), span.byte_len())
        {
            *range = start as usize..(start + len) as usize;
        }
        Ok(Self { value: spanned.value, position: to_position(spanned.referenced) })
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_typed {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<E>(self, _: $type) -> Result<Raw, E> {
            Ok(Raw::Typed(0..0))
        }
    )+};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list, or keys and values")
    }

    visit_typed!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::Map)
    }
}

/// Returns whether `text` has only comments and document markers.
pub fn is_blank(text: &str) -> bool {
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.all(|line| line.starts_with('#') || ["", "---", "..."].contains(&line))
}
