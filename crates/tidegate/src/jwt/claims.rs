//! The payload of a token: reads its claims, and validates the registered ones.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::rejection::Rejection;
use crate::policy::{self, FallbackCause};

/// The tolerated clock skew between the issuer and this node.
const LEEWAY_SECONDS: u64 = 5;

#[derive(serde::Deserialize)]
pub struct Claims(pub Map<String, Value>);

/// Returns the member of `object` named exactly `path`, or else the nested value at that dotted path. A
/// name in the path may contain dots, as in `https://example.org/app.plan`.
fn find_value<'v>(object: &'v Map<String, Value>, path: &str) -> Option<&'v Value> {
    let find_nested =
        |(index, _)| find_value(object.get(&path[..index])?.as_object()?, &path[index + 1..]);
    object.get(path).or_else(|| path.match_indices('.').find_map(find_nested))
}

fn format_scalar(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        Value::String(text) => Some(text.into()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
        _ => None,
    }
}

/// Returns whether `claim`, or any member of it, is in `accepted`.
fn is_accepted(claim: &Value, accepted: &[String]) -> bool {
    let members = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
    members.iter().any(|member| accepted.iter().any(|text| member == text))
}

impl policy::Claims for Claims {
    fn get_claim(&self, name: &str) -> Option<Cow<'_, str>> {
        format_scalar(find_value(&self.0, name)?)
    }

    fn list_members(&self, name: &str) -> Option<Vec<Cow<'_, str>>> {
        Some(find_value(&self.0, name)?.as_array()?.iter().filter_map(format_scalar).collect())
    }
}

impl Claims {
    /// Returns the claim `name`, unless it is absent, null or an empty array.
    fn get_present(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|claim| {
            !claim.is_null() && claim.as_array().is_none_or(|members| !members.is_empty())
        })
    }

    /// Returns the claim `name` in seconds since the Unix epoch, if it is a number.
    pub fn get_time(&self, name: &str) -> Option<u64> {
        Some(self.0.get(name)?.as_f64()? as u64)
    }

    /// Checks `exp` and `nbf` against `now`, in seconds since the Unix epoch.
    pub fn validate_times(&self, now: u64) -> Result<(), Rejection> {
        let start = if self.get_present("nbf").is_some() { self.get_time("nbf") } else { Some(0) };
        let (Some(start), Some(end)) = (start, self.get_time("exp")) else {
            let reason = "it has no `exp`, or its `exp` or `nbf` is not a number";
            return Err(Rejection::new(FallbackCause::TokenMalformed, reason));
        };
        if end.saturating_add(LEEWAY_SECONDS) < now {
            let reason = format!("it expired {} s ago", now - end);
            return Err(Rejection::new(FallbackCause::TokenExpired, reason));
        }
        if start > now + LEEWAY_SECONDS {
            let reason = format!("its `nbf` is {} s ahead of this node's clock", start - now);
            return Err(Rejection::new(FallbackCause::TokenNotYetValid, reason));
        }
        Ok(())
    }

    pub fn validate_issuer(&self, issuers: &[String]) -> Result<(), Rejection> {
        let claim = self.get_present("iss").unwrap_or(&Value::Null);
        (issuers.is_empty() || is_accepted(claim, issuers)).ok_or_else(|| {
            let reason = format!("its `iss`, {claim}, is not in identity.jwt.issuer");
            Rejection::new(FallbackCause::TokenIssuer, reason)
        })
    }

    /// Checks `aud`. Without it, the client that the token was issued to stands in: Cognito's access
    /// tokens have only `client_id`, and Keycloak's may have only `azp`.
    pub fn validate_audience(&self, audiences: &[String]) -> Result<(), Rejection> {
        let names: &[&str] = match self.get_present("aud") {
            Some(_) => &["aud"],
            None if audiences.is_empty() => return Ok(()),
            None => &["client_id", "azp"],
        };
        let claims = names.iter().filter_map(|name| Some((name, self.get_present(name)?)));
        claims.clone().any(|(_, claim)| is_accepted(claim, audiences)).ok_or_else(|| {
            let reason = match claims.clone().next() {
                Some((name, claim)) => {
                    format!("its `{name}`, {claim}, is not in identity.jwt.audience")
                }
                None => "it has no `aud`, `client_id` or `azp` for identity.jwt.audience".into(),
            };
            Rejection::new(FallbackCause::TokenAudience, reason)
        })
    }
}
