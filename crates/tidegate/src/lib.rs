//! An exact, fast rate limiter.
//!
//! A [`Limiter`] applies one limit to every key, in this process:
//!
//! ```
//! use tidegate::Limiter;
//!
//! let limiter = Limiter::new("2/1m".parse()?);
//! assert!(limiter.check("alice").is_allowed());
//! assert_eq!(limiter.check("alice").remaining(), 0);
//! assert!(limiter.check("alice").retry_after().is_some());
//! # Ok::<(), tidegate::Invalid>(())
//! ```
//!
//! A [`Gate`] applies a set of rules to requests, which it can read from a file.
//! The [guide] covers both.
//!
//! # Features
//!
//! With none, the library needs no runtime and opens no socket.
//!
//! | Feature | Adds |
//! |---|---|
//! | `config` | The rules file: `Gate::from_file`, `Gate::from_yaml` and the `config` module |
//! | `redis` | Counters shared through Redis or Valkey, on Tokio: `store.url`, or `store::RedisStore` |
//! | `sqlite`, `postgres`, `mysql` | The audit log and subjects, in the `database` module; live changes, in `admin`; and counters there: `store.url`, or `store::SqlStore`. Each brings `config` |
//! | `conformance` | The tests that a store of your own must pass, in `store::conformance` |
//! | `tokio` | Waiting, a `PlanSource`, leases, and the renewal of holds. Every feature above but `config`, and every one below, brings it |
//! | `macros` | The `#[rate_limit]` attribute |
//! | `tower`, `axum`, `tonic`, `actix` | Middleware, in the `http` module, and refusals as that framework's responses |
//! | `jwt` | Identity from verified bearer tokens |
//! | `otel` | Metrics and spans for OpenTelemetry: the `telemetry` key and module |

// Each feature uses only part of the shared code. A build with all of them finds what none uses.
#![cfg_attr(
    not(all(
        feature = "axum",
        feature = "database",
        feature = "jwt",
        feature = "macros",
        feature = "otel",
        feature = "redis"
    )),
    allow(dead_code, unused_imports)
)]

#[cfg(feature = "database")]
pub mod admin;
#[cfg(feature = "config")]
pub mod config;
#[cfg(feature = "database")]
pub mod database;
mod gate;
#[doc = include_str!("guide.md")]
pub mod guide {}
#[cfg(feature = "http")]
pub mod http;
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "jwt")]
pub mod jwt;
mod limiter;
#[cfg(feature = "jwt")]
mod loopback;
#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod macro_support;
pub mod policy;
mod runtime;
mod seal;
#[cfg(feature = "config")]
mod setup;
#[cfg(feature = "database")]
mod sql;
mod state_file;
pub mod store;
#[cfg(feature = "otel")]
pub mod telemetry;
mod usage_loss;

pub use algorithm::custom;
pub use check::Check;
pub use clock::{Clock, ManualClock, Millis};
pub use decision::{Decision, LimitOutcome, Reason};
pub use error::{CheckError, CheckErrorKind, Invalid};
pub use gate::subjects::Subject;
#[cfg(feature = "tokio")]
pub use gate::subjects::{PlanSource, SourceError};
pub use gate::{Gate, GateBuilder, Hold, Observation, Observer, RuleOutcome, Settlement};
pub use key::Key;
pub use limiter::Limiter;
use tidegate_core::algorithm;
use tidegate_core::base::{
    address, arena, attribute_slot, check, clock, decision, digest, error, generate_nonce, key,
    lock, random_u128, redact,
};
pub use tidegate_limit::{Algorithm, Calendar, Limit, Quota, parse_period};
#[cfg(feature = "macros")]
pub use tidegate_macros::rate_limit;
pub use usage_loss::{CounterLayout, UsageLoss, UsageLossKind};

#[cfg(feature = "http")]
pub use self::http::{Identity, RateLimited};
