//! The variables that a live change may use.
//!
//! The values of some keys are displayed, as that of `by` is in an explanation. A change may
//! therefore use a variable only under a key where the file does, so that it cannot expose a
//! secret.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::item::{Key, Kind};
use crate::config::Reader;
use crate::config::node::{Node, Result, Value as Tree};
use crate::config::variables::expand;

/// The keys that lead to a value. For a pattern they are [`PATTERN_KEY`] and its attribute.
type KeyPath = Vec<String>;

const PATTERN_KEY: &str = "match";

#[derive(Default)]
pub struct Variables {
    values: HashMap<String, Option<String>>,
    uses: HashSet<(KeyPath, String)>,
    /// The patterns that contain a variable. In another pattern it could become the name of a
    /// `{param}`, which is displayed.
    patterns: HashSet<(KeyPath, String)>,
}

impl Variables {
    /// Records the variables that one of the file's items uses.
    pub fn record_uses(&mut self, key: &Key, mut item: Node, reader: &Reader) -> Result<()> {
        visit_scalars(&mut item, &get_root_path(key), &mut |path, text| {
            for name in list_variables(text)? {
                self.values.insert(name.clone(), text.with_position(reader.read_variable(&name))?);
                self.uses.insert((path.clone(), name));
                if is_pattern(path) {
                    self.patterns.insert((path.clone(), text.text()?.into()));
                }
            }
            Ok(())
        })
    }

    /// Expands the variables in an item of a live change.
    pub fn expand(&self, key: &Key, mut item: Node) -> Result<Node> {
        visit_scalars(&mut item, &get_root_path(key), &mut |path, text| {
            for name in list_variables(text)? {
                if let Some(problem) = self.find_violation(path, &name, text.text()?) {
                    let problem = format!("the variable {name} {problem}; use a literal value");
                    return Err(text.error(problem));
                }
            }
            text.expand(|name| Ok(self.values.get(name).cloned().flatten()))
        })?;
        Ok(item)
    }

    fn find_violation(&self, path: &KeyPath, name: &str, text: &str) -> Option<&'static str> {
        if !self.values.contains_key(name) {
            Some("is not used by the file's rules")
        } else if !self.uses.contains(&(path.clone(), name.into())) {
            Some("is allowed only under a key where the rules file already uses it")
        } else if is_pattern(path) && !self.patterns.contains(&(path.clone(), text.into())) {
            Some("is allowed only in a pattern that the rules file already contains")
        } else {
            None
        }
    }
}

fn is_pattern(path: &KeyPath) -> bool {
    path.first().is_some_and(|key| key == PATTERN_KEY)
}

fn get_root_path(key: &Key) -> KeyPath {
    match key.kind {
        Kind::Rule | Kind::Placement => Vec::new(),
        Kind::Exempt | Kind::Deny => vec![PATTERN_KEY.into()],
        Kind::Setting => vec![key.name.clone()],
    }
}

/// Appends `key` to `path`. An exception counts as a pattern, and a plan's limit as a limit.
fn append_key(path: &KeyPath, key: &str) -> KeyPath {
    match (path.first().map(String::as_str), key) {
        (None, "except") => vec![PATTERN_KEY.into()],
        (Some("plans"), _) => vec!["limit".into()],
        _ => [path.clone(), vec![key.to_ascii_lowercase()]].concat(),
    }
}

/// Calls `visit` for each scalar value, but not for keys.
fn visit_scalars(
    node: &mut Node,
    path: &KeyPath,
    visit: &mut impl FnMut(&KeyPath, &mut Node) -> Result<()>,
) -> Result<()> {
    match &mut node.value {
        Tree::Empty => Ok(()),
        Tree::Text(_) => visit(path, node),
        Tree::List(items) => items.iter_mut().try_for_each(|item| visit_scalars(item, path, visit)),
        Tree::Map(entries) => entries.iter_mut().try_for_each(|(key, value)| {
            visit_scalars(value, &append_key(path, key.text()?), visit)
        }),
    }
}

fn list_variables(text: &Node) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    text.with_position(expand(text.text()?.into(), |name| {
        names.insert(name.to_owned());
        Ok(Some(String::new()))
    }))?;
    Ok(names)
}
