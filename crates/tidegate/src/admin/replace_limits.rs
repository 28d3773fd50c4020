//! Copies a policy with other limits, for simulation on recorded traffic.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::document::Document;
use super::item::{Item, Kind};
use super::overlay::Overlay;
use super::serialize::Format;

use crate::config::{ConfigError, SourceText};
use crate::policy::{Policy, fold};

/// Returns `original` with `limits` instead of those of each rule and plan named, and its export.
#[doc(hidden)]
pub fn replace_limits(
    original: &Policy,
    limits: &BTreeMap<(&str, Option<String>), Vec<String>>,
) -> Result<(Arc<Policy>, String), ConfigError> {
    let source = SourceText::from_policy(original)
        .ok_or(ConfigError::new("the rules were built in code"))?;
    let Document { items, node_settings, .. } = Document::from_policy(original);
    let mut file = Map::from_iter(node_settings);
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for Item { key, mut value, .. } in items {
        match key.kind {
            Kind::Setting => _ = file.insert(key.name, value),
            Kind::Rule => {
                set_limits(&mut value, |plan| limits.get(&(&*key.name, plan)).cloned());
                lists.entry("rules").or_default().push(value);
            }
            list => lists.entry(list.as_str()).or_default().push(value),
        }
    }
    file.extend(lists.into_iter().map(|(key, items)| (key.to_owned(), items.into())));
    let mut policy = source.reader.yaml(&Format::Json.serialize(&file.into()))?.policy;
    Arc::get_mut(&mut policy).expect("the policy is not yet shared").add_secrets_of(original);
    let export = Overlay::new(policy.clone()).export();
    Ok((policy, Format::Yaml.serialize(&export)))
}

fn set_limits(rule: &mut Value, get_limits: impl Fn(Option<String>) -> Option<Vec<String>>) {
    let set_limit = |plan, value: &mut Value| match get_limits(plan).as_deref() {
        Some([single]) => *value = single.as_str().into(),
        Some(stack) => *value = stack.into(),
        None => {}
    };
    set_limit(None, &mut rule["limit"]);
    for (plan, value) in rule.get_mut("plans").and_then(Value::as_object_mut).into_iter().flatten()
    {
        set_limit(Some(fold(plan.trim()).into_owned()), value);
    }
}
