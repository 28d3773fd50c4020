//! Utilities that depend on no other module of the server.

pub mod chart;
pub mod data_directory;
pub mod format;
pub mod heavy_hitters;
pub mod mutex;
