//! Integration tests of the examples, over real connections.

mod actix_holds;
mod backoff;
mod crawler;
mod file_store;
mod fixture;
mod frameworks;
mod graphql;
mod llm_gateway;
mod login_form;
mod quota_alerts;
mod tonic_holds;
mod websocket;
