//! Builds a descriptor tree for each domain, and rejects the files that envoyproxy/ratelimit
//! rejects.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use serde_saphyr::Location;
use tidegate::policy::{By, Rule};
use tidegate::{Invalid, Limit};

use super::directory::ConfigFile;
use super::yaml::{self, Diagnostic, Fields, Mapping};
use super::{Leaf, Node};
use crate::envoy::{metadata, unit};

const MAX_RULE_NAME_BYTES: usize = 256;
const OVERRIDE_RULE_NAME: &str = "envoy:override";

#[derive(Debug)]
pub struct Domains {
    trees: HashMap<String, Node>,
    /// One rule for each distinct name.
    pub rules: BTreeMap<&'static str, Rule>,
    /// Counts the descriptors that have their own `limit` and no rule in a file.
    pub override_rule: Rule,
    /// The number of limits in each domain.
    pub limit_counts: BTreeMap<String, u64>,
    /// Warnings about keys that have no effect at their level.
    pub warnings: Vec<String>,
}

impl Default for Domains {
    fn default() -> Self {
        let override_rule =
            create_rule(OVERRIDE_RULE_NAME, Limit::UNLIMITED).expect("the name is valid");
        let (trees, rules, limit_counts, warnings) = Default::default();
        Self { trees, rules, override_rule, limit_counts, warnings }
    }
}

impl Domains {
    pub fn load(files: &[ConfigFile], merges_domains: bool) -> Result<Self> {
        let mut domains = Self::default();
        for ConfigFile { path, text } in files {
            let mut loader = Loader { domains: &mut domains, path, limits: 0 };
            loader
                .load_file(text, merges_domains)
                .map_err(|error| anyhow!(format_diagnostic(path, error)))?;
        }
        Ok(domains)
    }

    pub fn tree(&self, domain: &str) -> Option<&Node> {
        self.trees.get(domain)
    }

    /// Returns the names of the rules in `previous` whose descriptors are now counted under another name
    /// or period, so that their usage restarts from zero.
    pub fn find_restarted_rules(&self, previous: &Self) -> BTreeSet<&'static str> {
        let mut names = BTreeSet::new();
        for (domain, tree) in &self.trees {
            if let Some(previous_tree) = previous.tree(domain) {
                tree.collect_restarted_rules(previous_tree, &mut names);
            }
        }
        names
    }

    pub fn is_empty(&self) -> bool {
        self.trees.is_empty()
    }
}

fn format_diagnostic(path: &Path, Diagnostic { location, text }: Diagnostic) -> String {
    let position =
        location.map_or_default(|location| format!(":{}:{}", location.line(), location.column()));
    format!("{}{position}: {text}", path.display())
}

/// Creates a rule that counts by a header, so that its keys, which may be API keys, are shown as
/// digests.
fn create_rule(name: &str, limit: Limit) -> Result<Rule, Invalid> {
    let name = name.replace(char::is_control, " ");
    let name = &name[..name.floor_char_boundary(MAX_RULE_NAME_BYTES)];
    Rule::new(name, By::new(["header.descriptor"])?, limit)
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

/// Loads one file.
struct Loader<'a> {
    domains: &'a mut Domains,
    path: &'a Path,
    limits: u64,
}

impl Loader<'_> {
    fn load_file(&mut self, text: &str, merges_domains: bool) -> Result<(), Diagnostic> {
        let Mapping { value: mut fields, referenced: location, .. } = yaml::parse(text)?;
        let domain = non_empty(fields.domain.take())
            .ok_or(Diagnostic::new(location, "the file needs a `domain`"))?;
        let mut tree = match self.domains.trees.remove(&domain) {
            Some(_) if !merges_domains => {
                let hint = "merge the files, or pass --envoy-merge-domains";
                let message = format!("another file has `{domain}` too; {hint}");
                return Err(Diagnostic::new(location, message));
            }
            tree => tree.unwrap_or_default(),
        };
        self.load_children(&mut tree, &domain, fields.descriptors.take())?;
        self.warn_of_unused_keys(&fields, location);
        *self.domains.limit_counts.entry(domain.clone()).or_default() += self.limits;
        self.domains.trees.insert(domain, tree);
        Ok(())
    }

    /// Loads `descriptors` under `parent`, whose domain and keys are in `key_path`.
    fn load_children(
        &mut self,
        parent: &mut Node,
        key_path: &str,
        descriptors: Option<Vec<Mapping>>,
    ) -> Result<(), Diagnostic> {
        for Mapping { value: mut fields, referenced: location, .. } in
            descriptors.unwrap_or_default()
        {
            let key = non_empty(fields.key.take())
                .ok_or(Diagnostic::new(location, "a descriptor needs a `key`"))?;
            let label = non_empty(fields.value.take())
                .map_or(key.clone(), |value| format!("{key}_{value}"));
            let mut node = Node::default();
            let key_path = format!("{key_path}.{key}");
            node.shares_threshold = fields.share_threshold.take().unwrap_or(false);
            if node.shares_threshold && !label.contains('*') {
                let message = "`share_threshold` needs a `value` with a `*`";
                return Err(Diagnostic::new(location, message));
            }
            if let Some(limit) = fields.rate_limit.take() {
                node.leaf = Some(self.load_leaf(&key_path, *limit, &mut fields)?.into());
            }
            self.load_children(&mut node, &key_path, fields.descriptors.take())?;
            self.warn_of_unused_keys(&fields, location);
            if !parent.insert_child(label, node) {
                let message = format!("`{key}` is listed twice with one value");
                return Err(Diagnostic::new(location, message));
            }
        }
        Ok(())
    }

    fn load_leaf(
        &mut self,
        key_path: &str,
        limit: Mapping,
        descriptor: &mut Fields,
    ) -> Result<Leaf, Diagnostic> {
        let Mapping { value: mut fields, referenced: location, .. } = limit;
        let name = fields.name.take().unwrap_or_default();
        let is_shadow = descriptor.shadow_mode.take().unwrap_or(false);
        // The name omits descriptor values, because it appears in metrics.
        let rule_name = [
            "envoy:",
            key_path,
            if name.is_empty() { "" } else { ":" },
            &name,
            if is_shadow { ":shadow" } else { "" },
        ];
        let rule = parse_limit(&mut fields)
            .and_then(|limit| {
                limit.map(|limit| create_rule(&rule_name.concat(), limit)).transpose()
            })
            .map_err(|cause| Diagnostic::new(location, cause))?
            .map(|rule| rule.shadow(is_shadow));
        self.domains.rules.extend(rule.iter().map(|rule| (rule.name(), rule.clone())));
        self.limits += 1;

        let replaces = fields.replaces.take().unwrap_or_default().into_iter();
        let replaces = replaces
            .map(|entry| self.load_replaced_name(entry, &name))
            .collect::<Result<_, _>>()?;
        self.warn_of_unused_keys(&fields, location);
        let is_quota = descriptor.quota_mode.take().unwrap_or(false);
        let metadata = descriptor.metadata.take().map(metadata::from_json);
        Ok(Leaf { rule, name, replaces, is_quota, metadata })
    }

    fn load_replaced_name(&mut self, entry: Mapping, own_name: &str) -> Result<String, Diagnostic> {
        let Mapping { value: mut fields, referenced: location, .. } = entry;
        let name = non_empty(fields.name.take());
        self.warn_of_unused_keys(&fields, location);
        match name {
            None => Err(Diagnostic::new(location, "each entry of `replaces` needs a `name`")),
            Some(name) if name == own_name => {
                Err(Diagnostic::new(location, "a limit cannot replace itself"))
            }
            Some(name) => Ok(name),
        }
    }

    fn warn_of_unused_keys(&mut self, fields: &Fields, location: Location) {
        let diagnostic = |key| Diagnostic::new(location, format!("`{key}` has no effect here"));
        self.domains
            .warnings
            .extend(fields.unused_keys().map(|key| format_diagnostic(self.path, diagnostic(key))));
    }
}

/// Parses a limit. Returns `None` if it is unlimited.
fn parse_limit(fields: &mut Fields) -> Result<Option<Limit>, Invalid> {
    let unit = fields.unit.take().as_deref().and_then(unit::parse_unit);
    let count = fields.requests_per_unit.take().unwrap_or(0);
    match (fields.unlimited.take().unwrap_or(false), unit) {
        (true, None) => Ok(None),
        (true, Some(_)) => Err(Invalid::new("an `unlimited` limit takes no `unit`")),
        (false, Some(unit)) => unit::create_window(count, unit, 1).map(Some),
        (false, None) => {
            Err(Invalid::new("`unit` must be second, minute, hour, day, week, month or year"))
        }
    }
}
