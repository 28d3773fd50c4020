//! The library's behaviour, through its public interface.

mod bans;
mod calendar;
mod config;
mod conformance;
mod custom;
mod database;
mod full_table;
mod holds;
mod http;
mod leases;
mod limiter;
mod limits;
mod log;
mod matching;
mod memory;
mod model;
mod node;
mod outage;
mod plan_source;
mod redis;
mod reload;
mod rig;
mod rules;
mod sql;
mod timelines;
mod waiting;
