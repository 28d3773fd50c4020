//! A response's dynamic metadata: the `metadata` and the backends of the descriptors that pass.

use foldhash::HashSet;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct, Value};
use serde_json::{Map, Value as Json};

use super::descriptor::ResolvedDescriptor;
use super::quota_group::{BACKEND_KEY, GroupId, MODEL_KEY};

pub fn from_json(map: Map<String, Json>) -> Struct {
    Struct { fields: map.into_iter().map(|(name, json)| (name, to_protobuf_value(json))).collect() }
}

fn to_protobuf_value(json: Json) -> Value {
    Value::from(match json {
        Json::Null => Kind::NullValue(0),
        Json::Bool(flag) => Kind::BoolValue(flag),
        Json::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Json::String(text) => Kind::StringValue(text),
        Json::Array(items) => Kind::ListValue(ListValue {
            values: items.into_iter().map(to_protobuf_value).collect(),
        }),
        Json::Object(map) => Kind::StructValue(from_json(map)),
    })
}

/// Builds a response's `dynamic_metadata` from the descriptors that `passed`. Returns `None` if they have
/// no metadata and the request has no quota groups.
pub fn build_dynamic_metadata<'a>(
    domain: &str,
    passed: impl Iterator<Item = &'a ResolvedDescriptor<'a>> + Clone,
    has_quota_groups: bool,
) -> Option<Struct> {
    let mut merged = Struct::default();
    for metadata in passed.clone().filter_map(|descriptor| descriptor.leaf?.metadata.as_ref()) {
        merge(&mut merged, metadata);
    }
    let mut response = Struct::default();
    if !merged.fields.is_empty() {
        response.fields.insert("metadata".to_owned(), Kind::StructValue(merged).into());
    }
    // To Envoy an empty list means that every backend is exhausted, and an absent one that none is.
    if has_quota_groups {
        response.fields.insert("passedBackends".to_owned(), list_backends(passed));
    }
    if response.fields.is_empty() {
        return None;
    }
    response.fields.insert("domain".to_owned(), domain.into());
    Some(response)
}

/// Lists each distinct backend and model that the descriptors name, in order.
fn list_backends<'a>(descriptors: impl Iterator<Item = &'a ResolvedDescriptor<'a>>) -> Value {
    let mut listed = HashSet::default();
    let mut values = Vec::new();
    for group in descriptors.map(|descriptor| GroupId::from_entries(descriptor.entries)) {
        if let GroupId::Backend { backend, model } = group
            && listed.insert(group)
        {
            let fields = [(BACKEND_KEY, backend), (MODEL_KEY, model)]
                .map(|(key, value)| (key.to_owned(), (&*String::from_utf8_lossy(value)).into()));
            values.push(Kind::StructValue(Struct { fields: fields.into() }).into());
        }
    }
    Kind::ListValue(ListValue { values }).into()
}

/// Merges maps recursively. For any other value, the first one wins.
fn merge(merged: &mut Struct, other: &Struct) {
    for (name, value) in &other.fields {
        match (merged.fields.get_mut(name).and_then(|existing| existing.kind.as_mut()), &value.kind)
        {
            (Some(Kind::StructValue(first)), Some(Kind::StructValue(next))) => merge(first, next),
            (Some(_), _) => {}
            (None, _) => _ = merged.fields.insert(name.clone(), value.clone()),
        }
    }
}
