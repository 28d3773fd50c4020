//! How an entry point wants its decision made.

use std::time::Instant;

use crate::store::ClockMode;

/// How a hold is settled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HoldMode {
    /// By its id, on any node.
    ById,
    /// By a guard in this process.
    ByGuard,
    /// Like `ByGuard`, for an attempt of `Gate::wait`. Constant costs are refundable too, and a refusal
    /// does not count towards a ban.
    Waiting,
    /// No hold is opened, as a proxy never reports how a request ended.
    Disabled,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub hold_mode: HoldMode,
    pub clock: ClockMode,
    /// When the caller stops waiting for the store and the database.
    pub deadline: Option<Instant>,
}

impl Options {
    pub const DEFAULT: Self =
        Self { hold_mode: HoldMode::ById, clock: ClockMode::Precise, deadline: None };

    /// The options of middleware and `#[rate_limit]`.
    pub const MIDDLEWARE: Self =
        Self { hold_mode: HoldMode::ByGuard, clock: ClockMode::Coarse, deadline: None };
}
