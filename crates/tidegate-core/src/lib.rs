//! The parts of Tidegate that need no runtime and have no optional features. Applications use them
//! through the `tidegate` crate, and only what that crate re-exports is a stable API.
//!
//! Each module imports only from those listed before it: [`base`], [`algorithm`], [`store`],
//! [`policy`].

pub mod algorithm;
pub mod base;
pub mod policy;
pub mod store;
