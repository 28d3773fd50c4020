//! The JSON representation of a subject.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use tidegate::{Millis, Subject};
use utoipa::ToSchema;

use crate::base::format::{format_timestamp, parse_timestamp};
use crate::web::request::OneOrMore;

/// The plan and overrides of one user, tenant or key.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schema(as = Subject, examples(json!({"plan": "business"})))]
pub struct SubjectBody {
    /// The plan. A rule that does not list it applies its base limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<String>,
    /// Maps a rule name to the limit or limits that replace the plan's.
    #[serde(skip_serializing_if = "Option::is_none")]
    overrides: Option<BTreeMap<String, OneOrMore>>,
    /// Maps a rule name to the expiry time of its override.
    #[serde(skip_serializing_if = "Option::is_none")]
    overrides_expire: Option<BTreeMap<String, String>>,
    /// When the subject expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires: Option<String>,
    /// A time at which its calendar quotas renew.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    renews: Option<String>,
    /// In the response to a PUT or PATCH, why the subject has no effect under the active rules.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(read_only)]
    warning: Option<String>,
}

impl SubjectBody {
    pub fn with_warning(self, warning: Option<String>) -> Self {
        Self { warning, ..self }
    }
}

impl From<Subject> for SubjectBody {
    fn from(Subject { plan, overrides, overrides_expire, expires, renews, .. }: Subject) -> Self {
        let expiry_times = BTreeMap::from_iter(
            overrides_expire.into_iter().map(|(rule, time)| (rule, format_timestamp(time))),
        );
        let to_entry = |(rule, limits): (String, Vec<String>)| (rule, limits.into());
        let overrides =
            (!overrides.is_empty()).then(|| overrides.into_iter().map(to_entry).collect());
        Self {
            plan,
            overrides,
            overrides_expire: (!expiry_times.is_empty()).then_some(expiry_times),
            expires: expires.map(format_timestamp),
            renews: renews.map(format_timestamp),
            warning: None,
        }
    }
}

impl TryFrom<SubjectBody> for Subject {
    type Error = String;

    fn try_from(body: SubjectBody) -> Result<Self, String> {
        let SubjectBody { plan, overrides, overrides_expire, expires, renews, .. } = body;
        let mut subject = Self::default();
        subject.plan = plan;
        subject
            .overrides
            .extend(overrides.into_iter().flatten().map(|(rule, limits)| (rule, limits.into())));
        subject.renews = renews.map(|text| parse_timestamp("renews", &text)).transpose()?;
        if subject == Self::default() {
            return Err(
                "expected `plan`, `overrides` or `renews`; use DELETE to remove a subject".into()
            );
        }
        subject.expires = expires.map(|text| parse_timestamp("expires", &text)).transpose()?;
        for (rule, text) in overrides_expire.into_iter().flatten() {
            subject.overrides_expire.insert(rule, parse_timestamp("overridesExpire", &text)?);
        }
        Ok(subject)
    }
}

/// A partial update of a subject. An omitted field is unchanged, and `null` clears a field.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schema(as = SubjectPatch, examples(json!({"overrides": {"default": "500/1h"}, "overridesExpire": {"default": "2030-01-31T12:00:00Z"}})))]
pub struct SubjectPatch {
    #[serde(default, deserialize_with = "deserialize_present")]
    plan: Option<Option<String>>,
    /// An override that is set here never expires, unless `overridesExpire` also names its rule.
    #[serde(default)]
    #[schema(value_type = Object)]
    overrides: BTreeMap<String, Option<OneOrMore>>,
    #[serde(default)]
    overrides_expire: BTreeMap<String, Option<String>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    expires: Option<Option<String>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    renews: Option<Option<String>>,
}

/// Distinguishes `null` from an omitted field.
fn deserialize_present<'a, D: Deserializer<'a>>(
    json: D,
) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(json).map(Some)
}

impl SubjectPatch {
    pub fn into_update(self) -> Result<impl FnOnce(&mut Subject), String> {
        let parse_time = |field, text: Option<String>| -> Result<Option<Millis>, String> {
            text.map(|text| parse_timestamp(field, &text)).transpose()
        };
        let expires = self.expires.map(|text| parse_time("expires", text)).transpose()?;
        let renews = self.renews.map(|text| parse_time("renews", text)).transpose()?;
        let mut expiry_times =
            BTreeMap::from_iter(self.overrides.keys().map(|rule| (rule.clone(), None)));
        for (rule, text) in self.overrides_expire {
            expiry_times.insert(rule, parse_time("overridesExpire", text)?);
        }
        Ok(move |subject: &mut Subject| {
            subject.plan = self.plan.unwrap_or(subject.plan.take());
            subject.expires = expires.unwrap_or(subject.expires);
            subject.renews = renews.unwrap_or(subject.renews);
            for (rule, limits) in self.overrides {
                subject.overrides.remove(&rule);
                subject.overrides.extend(limits.map(|limits| (rule, limits.into())));
            }
            for (rule, expiry) in expiry_times {
                subject.overrides_expire.remove(&rule);
                subject.overrides_expire.extend(expiry.map(|expiry| (rule, expiry)));
            }
        })
    }
}
