//! Tests that are specific to Redis. The scenarios for every store are in `timelines` and `rules`.

mod connecting;
mod failure;
mod format_1_node;
mod keys;
mod load;
mod long_log;
mod lua_parity;
mod multi_node;

use crate::node::{FIVE_PER_YEAR, LONG_TIMEOUT, Node, SHORT_TIMEOUT, TEN_PER_YEAR_BY_ALGORITHM};
