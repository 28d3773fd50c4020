//! A mock language model. It streams the prompt's words in reverse order, one token per line.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

/// A request to the model.
#[derive(Deserialize, Serialize)]
pub struct Completion {
    /// The input text.
    pub prompt: String,
    /// The maximum number of tokens in the response.
    pub max_tokens: NonZeroU32,
}

impl Completion {
    /// Returns the prompt's token count. This model has one token per word.
    pub fn prompt_tokens(&self) -> u64 {
        self.prompt.split_whitespace().count() as u64
    }
}

/// Serves `POST /complete`, and waits `token_interval` between tokens.
pub async fn serve(listener: TcpListener, token_interval: Duration) -> Result<(), crate::Error> {
    let app = Router::new().route("/complete", post(complete)).with_state(token_interval);
    Ok(axum::serve(listener, app).await?)
}

async fn complete(
    State(token_interval): State<Duration>,
    Json(completion): Json<Completion>,
) -> Body {
    let words = completion.prompt.split_whitespace().rev();
    let lines: Vec<_> =
        words.take(completion.max_tokens.get() as usize).map(|word| format!("{word}\n")).collect();
    Body::from_stream(stream::iter(lines).enumerate().then(move |(index, line)| async move {
        if index > 0 {
            tokio::time::sleep(token_interval).await;
        }
        Ok::<_, Infallible>(line)
    }))
}
