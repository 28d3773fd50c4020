//! Request types that exist only to describe the API in the OpenAPI document.

use std::collections::BTreeMap;

use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{ObjectBuilder, Schema, SchemaType, Type};
use utoipa::{PartialSchema, ToSchema};

use super::request::{MAX_VALUE_BYTES, OneOrMore};

/// A request to decide on. Every field is optional.
#[derive(ToSchema)]
#[schema(as = Check, examples(json!({"key": "/search"})))]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "describes what `request` reads")]
pub struct CheckRequest {
    /// Short for the attribute `key`.
    #[schema(required = false)]
    key: AttributeValue,
    /// Up to 64 attributes, such as `ip`, `path`, `user` or `plan`, each at most 8 KiB. Only `plan` and
    /// `claim.*` may be lists.
    attributes: Option<BTreeMap<String, ValueOrList>>,
    /// The cost to charge. A cost of 0 only reads the counters.
    #[schema(default = 1, format = "uint64")]
    cost: Option<u64>,
    /// The only rule or rules to apply, regardless of their `match`.
    rule: Option<OneOrMore>,
    /// Opens a hold that lasts this long, such as `30s`, up to `24h`.
    #[serde(rename = "holdFor")]
    hold_for: Option<String>,
    /// Whether to list each limit's outcome.
    detail: Option<bool>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "describes what `request` reads")]
enum ValueOrList {
    Value(AttributeValue),
    List(Vec<AttributeValue>),
}

struct AttributeValue;

impl ToSchema for AttributeValue {}

impl PartialSchema for AttributeValue {
    fn schema() -> RefOr<Schema> {
        let types = [Type::String, Type::Integer, Type::Boolean, Type::Null];
        ObjectBuilder::new()
            .description(Some("A string. An integer or a boolean is converted to text."))
            .schema_type(SchemaType::from_iter(types))
            .max_length(Some(MAX_VALUE_BYTES))
            .into()
    }
}

/// Requests to decide on, one by one.
#[derive(ToSchema)]
#[schema(as = Checks)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "describes what `request` reads")]
pub struct BatchRequest {
    #[schema(max_items = 1000)]
    checks: Vec<CheckRequest>,
}
