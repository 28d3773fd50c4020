//! An API with accounts and three plans. Tidegate is configured in `rules.yaml` and `limits.rs`.
#![forbid(unsafe_code)]

mod app;
mod authentication;
mod database;
mod email;
mod error;
mod json_body;
mod limits;
mod openapi;
mod passwords;
mod routes;
mod settings;
mod tokens;

pub use app::App;
pub use settings::Settings;
