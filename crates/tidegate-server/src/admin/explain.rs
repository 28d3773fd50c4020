//! `POST /admin/explain`.

use axum::Json;
use axum::body::Body;
use serde::Serialize;
use tidegate::Reason;
use tidegate::admin::{Assigned, Explanation, RuleReport, Skipped};
use utoipa::ToSchema;

use super::extract::AdminRequest;
use super::lists::ListedEntry;
use crate::base::format::format_timestamp;
use crate::web::request::read_check;
use crate::web::response::LimitResponse;
use crate::web::schema::CheckRequest;
use crate::web::{ApiError, read_body};

/// The decision that a check would get now, and the reasons for it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Explanation)]
pub struct ExplanationResponse {
    allowed: bool,
    /// The reason, as in the response of `/check`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    /// The rule with the longest retry time, or else the most restrictive one.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    /// A plan could not be looked up, or memory is full.
    #[serde(skip_serializing_if = "Option::is_none")]
    degraded: Option<bool>,
    /// The decision and its cause, in one sentence.
    summary: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    denied_by: Option<ListedEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exempt_by: Option<ListedEntry>,
    /// The rules that apply.
    rules: Vec<AppliedRule>,
    /// The rules that do not.
    skipped: Vec<SkippedRule>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct AppliedRule {
    name: String,
    /// Why it applies.
    why: String,
    /// The key that it counts, with each secret replaced by its digest.
    client: String,
    /// Whether it is a shadow rule.
    shadow: bool,
    /// The cost that it would charge, or the check's cost if the cost attribute is absent.
    cost: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Assignment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#override: Option<Assignment>,
    /// Each limit, with its remaining quota before this check.
    limits: Vec<LimitResponse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    banned_for_ms: Option<u64>,
    /// What forward-auth and Envoy do differently.
    #[serde(skip_serializing_if = "Option::is_none")]
    behind_proxy: Option<String>,
}

/// A plan or an override.
#[derive(Serialize, ToSchema)]
struct Assignment {
    /// The plan's name, or the limits.
    value: String,
    /// The subject or the attribute that assigns it.
    from: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires: Option<String>,
    /// The rule does not list this plan, so its base limit applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    unlisted: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct SkippedRule {
    name: String,
    why: String,
}

impl From<Assigned> for Assignment {
    fn from(Assigned { value, from, expires, is_listed, .. }: Assigned) -> Self {
        let expires = expires.map(format_timestamp);
        Self { value, from, expires, unlisted: (!is_listed).then_some(true) }
    }
}

impl From<RuleReport> for AppliedRule {
    fn from(rule: RuleReport) -> Self {
        Self {
            name: rule.name,
            why: rule.why,
            client: rule.client,
            shadow: rule.is_shadow,
            cost: rule.cost,
            plan: rule.plan.map(Assignment::from),
            r#override: rule.overridden.map(Assignment::from),
            limits: rule.limits.iter().map(LimitResponse::from).collect(),
            banned_for_ms: rule.banned_for.map(|duration| duration.as_millis() as u64),
            behind_proxy: rule.behind_proxy,
        }
    }
}

impl From<Explanation> for ExplanationResponse {
    fn from(explanation: Explanation) -> Self {
        let Explanation { decision, summary, denied_by, exempt_by, rules, skipped, .. } =
            explanation;
        let skip = |Skipped { name, why, .. }| SkippedRule { name, why };
        Self {
            allowed: decision.is_allowed(),
            reason: decision.reason().map(Reason::as_str),
            rule: decision.rule(),
            retry_after_ms: decision.retry_after().map(|wait| wait.as_millis() as u64),
            degraded: decision.is_degraded().then_some(true),
            summary,
            denied_by: denied_by.map(ListedEntry::from),
            exempt_by: exempt_by.map(ListedEntry::from),
            rules: rules.into_iter().map(AppliedRule::from).collect(),
            skipped: skipped.into_iter().map(skip).collect(),
        }
    }
}

/// Explain a check
///
/// It charges, logs and counts nothing.
#[utoipa::path(post, path = "/admin/explain", tag = "Admin", operation_id = "explain", security(("admin" = [])), request_body = CheckRequest, responses(
    (status = 200, description = "The explanation", body = ExplanationResponse),
    (status = "4XX", description = "400 an invalid check, 401 no admin token", body = ApiError),
    (status = 503, description = "The store is unavailable", body = ApiError),
))]
pub async fn explain_check(
    request: AdminRequest,
    body: Body,
) -> Result<Json<ExplanationResponse>, ApiError> {
    let body = read_body(body).await?;
    let check = read_check(&body).map_err(ApiError::bad_request)?;
    Ok(Json(request.admin.explain(&check).await?.into()))
}
