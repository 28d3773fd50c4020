//! What the features share: errors, bodies, access control, connections and server state.

mod access;
pub mod admin_token;
mod body;
pub mod connection;
mod cross_site;
mod error;
mod health;
mod metrics;
mod query;
pub mod request;
pub mod response;
pub mod schema;
mod state;
pub mod write_batching;

pub use access::{Clients, Peer, TOKEN_HEADER};
pub use admin_token::AdminToken;
pub use body::{BODY_TIMEOUT, BodyReservation, build_json_response, read_body, read_large_body};
pub use error::ApiError;
pub use health::{Health, HealthReport};
pub use metrics::Metrics;
pub use query::read_query;
pub use state::ServerState;
