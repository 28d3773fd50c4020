//! The route that the plans limit.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ApiError;

const JOKES: &[&str] = &[
    "The token bucket left the party early. It promised to be back, a little at a time.",
    "I asked the fixed window for a second chance. It said to come back on the hour.",
    "The sliding log holds a grudge for exactly one minute.",
    "Our leaky bucket went to a plumber, who closed the ticket as working as designed.",
    "The retry loop was told to back off. It took that twice as badly each time.",
    "Two nodes shared one counter. Each still says the other had the last token.",
    "The cache has a wonderful memory for how things used to be.",
    "The circuit breaker is seeing someone again, but only one call at a time.",
];

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Joke {
    joke: &'static str,
}

/// Get a joke
#[utoipa::path(get, path = "/api/v1/joke", tag = "Jokes", security(("token" = [])), responses(
    (status = 200, description = "A joke", body = Joke, headers(
        ("X-Rate-Limit-Remaining" = u64, description = "The remaining jokes in this hour"),
    )),
    (status = 401, description = "The token is missing, invalid or expired", body = ApiError),
    (status = 429, description = "The plan's limit is exhausted", body = ApiError, headers(
        ("X-Rate-Limit-Retry-After-Seconds" = u64, description = "The seconds until the limit refills"),
    )),
))]
pub async fn get_joke() -> Json<Joke> {
    // If the random source fails, return the first joke instead of an error.
    let random = getrandom::u32().unwrap_or_default() as usize;
    Json(Joke { joke: JOKES[random % JOKES.len()] })
}
