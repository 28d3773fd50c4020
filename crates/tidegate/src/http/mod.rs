//! Middleware: a [`Gate`](crate::Gate) in front of axum, hyper, tonic or actix-web.
//!
//! Limits by IP address need the client's address. With axum, serve the router with
//! `into_make_service_with_connect_info::<SocketAddr>()`; with plain hyper, insert the peer's
//! `SocketAddr` as a request extension. Behind a proxy, add it to `identity.trusted_proxies`.
//!
//! ```
//! # #[cfg(feature = "axum")] fn app() -> Result<axum::Router, tidegate::Invalid> {
//! use axum::{Router, routing::get};
//! use tidegate::http::RateLimit;
//!
//! let app = Router::new().route("/", get("Hello")).layer(RateLimit::by("ip", "100/1m")?);
//! # Ok(app) }
//! ```

#[cfg(feature = "actix")]
mod actix;
#[cfg(feature = "axum")]
mod axum;
mod body;
#[doc(hidden)]
pub(crate) mod extract;
mod forward_auth;
pub(crate) mod headers;
pub(crate) mod middleware;
mod rate_limit;
mod rejection;
mod request;
mod request_info;
#[cfg(feature = "tonic")]
mod tonic;
#[cfg(feature = "tower")]
mod tower;

pub use body::HeldBody;
#[doc(hidden)]
pub use forward_auth::ForwardAuth;
pub use rate_limit::RateLimit;
pub use rejection::{RateLimited, RejectionKind};
pub use request::{HttpRequest, Identity};
#[doc(hidden)]
pub use request_info::Caller;

#[cfg(feature = "actix")]
pub use self::actix::ActixRateLimit;
#[cfg(feature = "tower")]
pub use self::tower::{RateLimitService, ResponseBody, ResponseFuture};
