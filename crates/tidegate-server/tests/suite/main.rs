//! The `tidegate` command, run as users run it.

mod admin;
mod api;
mod audit;
mod bounds;
mod callers;
mod commands;
mod dashboard;
mod deploy;
mod doors;
mod durability;
mod envoy;
mod full_disk;
mod gateways;
mod holds;
mod lifecycle;
mod manual;
mod outages;
mod redis;
mod remote;
mod replay;
mod schema;
mod services;
mod sql_store;
mod telemetry;
mod variables;
mod workspace;
