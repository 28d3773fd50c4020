//! Decisions while the store or the database fails, and what the store is charged afterwards.

mod allowances;
mod holds;
mod real_stores;
mod restarts;
mod simulated_store;
mod simulation;
mod unknown_plans;
