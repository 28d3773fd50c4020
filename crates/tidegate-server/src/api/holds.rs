//! `POST /settle` and `POST /renew`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use axum::response::Response;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidegate::{Gate, Settlement};
use utoipa::ToSchema;

use crate::web::request::{Cost, MAX_ATTRIBUTES, Status, parse_hold_for, read_fields};
use crate::web::{ApiError, build_json_response, read_body};

/// The outcome of the work. An omitted field leaves its charge unchanged.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Settlement)]
struct SettleRequest<'a> {
    /// The hold id from the decision.
    #[serde(borrow)]
    hold: Cow<'a, str>,
    /// The actual cost, for the rules that charged the check's cost.
    #[schema(value_type = Option<u64>, format = "uint64")]
    cost: Option<Cost>,
    /// The actual values of the attributes that rules use as their cost.
    #[schema(value_type = Option<BTreeMap<String, u64>>)]
    attributes: Option<BTreeMap<String, Value>>,
    /// The HTTP status, for rules with `charge_on`.
    #[schema(value_type = Option<u16>, minimum = 100, maximum = 599)]
    status: Option<Status>,
}

#[derive(Serialize, ToSchema)]
struct Settled {
    /// False if it was settled before, or expired over an hour ago.
    settled: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = Renewal)]
struct RenewRequest {
    /// The hold id from the decision.
    hold: String,
    /// The new duration of the hold, from now, up to `24h`.
    #[schema(default = "30s")]
    hold_for: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Renewed {
    /// False if it has been settled or has expired.
    renewed: bool,
}

impl TryFrom<&SettleRequest<'_>> for Settlement {
    type Error = ApiError;

    fn try_from(request: &SettleRequest<'_>) -> Result<Self, ApiError> {
        let mut settlement = Self::new();
        if let Some(Cost(cost)) = request.cost {
            settlement = settlement.cost(cost);
        }
        if let Some(Status(status)) = request.status {
            settlement = settlement.status(status);
        }
        for (index, (name, value)) in request.attributes.iter().flatten().enumerate() {
            settlement = match (value, Cost::deserialize(value)) {
                _ if index == MAX_ATTRIBUTES => {
                    return Err(ApiError::bad_request("there may be at most 64 `attributes`"));
                }
                (Value::Null, _) => settlement,
                (Value::String(text), _) => settlement.with(name, text),
                (_, Ok(Cost(cost))) => settlement.with(name, cost),
                (other, Err(_)) => settlement.with(name, other),
            };
        }
        Ok(settlement)
    }
}

/// Settle a hold
///
/// Frees the hold's slots and corrects its costs, from any node. Settling twice changes nothing.
#[utoipa::path(post, path = "/settle", tag = "Decisions", operation_id = "settle", request_body = SettleRequest, responses(
    (status = 200, description = "Whether this call settled it", body = Settled),
    (status = "4XX", description = "400 bad input or no such hold, 403 not a client", body = ApiError),
    (status = 503, description = "The store is unavailable; it is safe to retry", body = ApiError),
))]
pub async fn settle_hold(gate: &Gate, body: Incoming) -> Result<Response, ApiError> {
    let body = read_body(body).await?;
    let request: SettleRequest<'_> = read_fields(&body).map_err(ApiError::bad_request)?;
    let settled = gate.settle(&request.hold, &Settlement::try_from(&request)?).await?;
    Ok(build_json_response(&Settled { settled }, 32))
}

/// Extend a hold
#[utoipa::path(post, path = "/renew", tag = "Decisions", operation_id = "renew", request_body = RenewRequest, responses(
    (status = 200, description = "Whether it was still open", body = Renewed),
    (status = "4XX", description = "400 bad input or no such hold, 403 not a client", body = ApiError),
    (status = 503, description = "The store is unavailable; it is safe to retry", body = ApiError),
))]
pub async fn renew_hold(gate: &Gate, body: Incoming) -> Result<Response, ApiError> {
    let RenewRequest { hold, hold_for } =
        read_fields(&read_body(body).await?).map_err(ApiError::bad_request)?;
    let duration =
        hold_for.as_deref().map(parse_hold_for).transpose().map_err(ApiError::bad_request)?;
    Ok(build_json_response(&Renewed { renewed: gate.renew(&hold, duration).await? }, 32))
}
