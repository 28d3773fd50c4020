//! Assembles the features into a server: the router, start-up, reloads and shutdown.

mod counter_layout;
mod openapi;
mod reload;
mod router;
mod signal;
mod startup;
mod startup_check;
mod state_files;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub use startup::ServerOptions;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);
