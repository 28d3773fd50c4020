//! A parsed YAML tree, with accessors whose errors have a line and column.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use super::{ConfigError, Redactor, variables};
use tidegate_limit::{Invalid, choose, parse_integer, parse_period};

pub type Result<T, E = ConfigError> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Node {
    pub value: Value,
    /// The line and column.
    pub position: (u64, u64),
    /// Redacts the parts of its text that came from the environment.
    redactor: Redactor,
}

#[derive(Clone)]
pub enum Value {
    Empty,
    /// Any scalar, as it was written, because `007` and `1.10` are not numbers in a pattern.
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn new(value: Value, position: (u64, u64)) -> Self {
        Self { value, position, redactor: Redactor::default() }
    }

    /// Expands each `${NAME}` in a scalar, and records the variables so that no error shows a
    /// value.
    pub fn expand(&mut self, variable: impl Fn(&str) -> variables::Lookup) -> Result<()> {
        let Some(unexpanded) = self.text().ok().filter(|text| text.contains("${")) else {
            return Ok(());
        };
        let (text, redactor) =
            self.with_position(variables::expand_with_redactor(unexpanded, variable))?;
        (self.value, self.redactor) = (Value::Text(text), redactor);
        Ok(())
    }

    /// Returns the redactor of this node and its descendants.
    pub fn redactor(&self) -> Redactor {
        match &self.value {
            Value::List(items) => items.iter().map(Self::redactor).collect(),
            Value::Map(entries) => entries.iter().map(|(_, value)| value.redactor()).collect(),
            Value::Empty | Value::Text(_) => self.redactor.clone(),
        }
    }

    /// Creates an error at this node. `cause` must quote no value; otherwise use
    /// [`with_position`](Self::with_position).
    pub fn error(&self, cause: impl Display) -> ConfigError {
        ConfigError::new(cause).at(self.position)
    }

    /// Attaches this node's position to the error of `result`. That error may quote the value in
    /// any form, so it is omitted if the value came from the environment.
    pub fn with_position<T>(&self, result: Result<T, impl Display>) -> Result<T> {
        result.map_err(|cause| match self.redactor().variables() {
            Some(variables) => self.error(format_args!(
                "invalid value in `{variables}`; the details are redacted, so use a literal value \
                 to see them"
            )),
            None => self.error(cause),
        })
    }

    /// Like [`with_position`](Self::with_position), for parsers of secrets, whose errors quote
    /// nothing.
    pub fn with_position_unredacted<T>(&self, result: Result<T, impl Display>) -> Result<T> {
        result.map_err(|cause| match self.redactor.variables() {
            Some(variables) => self.error(format_args!("`{variables}`: {cause}")),
            None => self.error(cause),
        })
    }

    fn create_type_error(&self, expected: &str) -> ConfigError {
        let found = match self.value {
            Value::Empty => "nothing",
            Value::Text(_) => "a single value",
            Value::List(_) => "a list",
            Value::Map(_) => "keys and values",
        };
        self.error(format_args!("expected {expected}, found {found}"))
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.value, Value::Empty)
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.create_type_error("a single value")),
        }
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Result<T> {
        self.with_position(self.text()?.parse())
    }

    pub fn integer(&self) -> Result<u64> {
        self.with_position(parse_integer("value", self.text()?))
    }

    pub fn duration(&self) -> Result<Duration> {
        self.with_position(parse_period(self.text()?)).map(Duration::from_millis)
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        self.with_position(choose("choice", self.text()?, choices))
    }

    pub fn flag(&self) -> Result<bool> {
        self.choice(&[
            ("true", true),
            ("false", false),
            ("yes", true),
            ("no", false),
            ("on", true),
            ("off", false),
        ])
    }

    pub fn list(&self) -> Result<&[Node]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.create_type_error("a list")),
        }
    }

    /// Returns the items of a list, or any other value as a list of one.
    pub fn items(&self) -> &[Node] {
        self.list().unwrap_or(std::slice::from_ref(self))
    }

    #[cfg(feature = "database")]
    pub fn items_mut(&mut self) -> &mut [Node] {
        match self {
            Self { value: Value::List(items), .. } => items,
            single => std::slice::from_mut(single),
        }
    }

    pub fn entries(&self) -> Result<&[(Node, Node)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => Err(self.create_type_error("keys and values")),
        }
    }

    /// Returns the fields of a map, which may have only the `known` keys.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>> {
        let entries = if self.is_empty() { &[] } else { self.entries()? };
        for (key, value) in entries {
            let name = key.text()?;
            if known.contains(&name) {
                continue;
            }
            // In braces, `limit: 1,000/h` is `limit: 1` and the key `000/h`.
            if value.is_empty() && name.bytes().take_while(u8::is_ascii_digit).count() == 3 {
                return Err(key.error(
                    "in braces, a comma separates keys; quote the value, or write `1000` for `1,000`",
                ));
            }
            return Err(key.error(Invalid::unknown("key", name, known.iter().copied())));
        }
        Ok(Fields { entries, defaults: &[] })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Fields<'a> {
    pub entries: &'a [(Node, Node)],
    defaults: &'a [(Node, Node)],
}

impl<'a> Fields<'a> {
    /// Reads absent keys from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self { defaults: defaults.entries, ..self }
    }

    /// Returns the value of `key`, even if it is empty.
    pub fn get_even_if_empty(&self, key: &str) -> Option<&'a Node> {
        let mut entries = self.entries.iter().chain(self.defaults);
        entries.find(|(name, _)| name.text() == Ok(key)).map(|(_, value)| value)
    }

    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.get_even_if_empty(key).filter(|node| !node.is_empty())
    }

    /// Applies `read` to the value of `key` if there is one, and names `key` in any error.
    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose().map_err(|error| error.with_context(key))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, Node::flag)
    }

    /// Passes `value` through `apply` if `key` has a value.
    pub fn update<T>(
        &self,
        key: &str,
        value: T,
        apply: impl FnOnce(T, &'a Node) -> Result<T>,
    ) -> Result<T> {
        match self.get(key) {
            Some(node) => apply(value, node).map_err(|error| error.with_context(key)),
            None => Ok(value),
        }
    }

    /// Passes `value` through `apply` once for each item of `key`.
    pub fn fold<T>(
        &self,
        key: &str,
        value: T,
        apply: impl FnMut(T, &'a Node) -> Result<T>,
    ) -> Result<T> {
        let mut items = self.get(key).into_iter().flat_map(Node::items);
        items.try_fold(value, apply).map_err(|error| error.with_context(key))
    }

    pub fn section(&self, key: &str, known: &[&str]) -> Result<Self> {
        Ok(self.read(key, |node| node.fields(known))?.unwrap_or_default())
    }
}
