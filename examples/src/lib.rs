//! Example applications. `README.md` lists them, with their commands and rules files.

pub mod actix_app;
pub mod axum_app;
pub mod backoff;
pub mod crawler;
pub mod file_store;
pub mod graphql;
pub mod llm_gateway;
pub mod login_form;
pub mod quota_alerts;
pub mod tonic_app;
pub mod websocket;

/// The error type of every example.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
