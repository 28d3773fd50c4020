//! `/dashboard`: server-rendered pages for operators. Like `/admin`, they make every change through
//! the library's `Admin`.

mod access;
mod assets;
mod pages;
mod request_context;
mod router;
mod stats;
mod urls;
mod view;

use std::net::SocketAddr;
use std::sync::Arc;

use access::{Sessions, SignIn};
use request_context::{ActionRedirect, Fields, PageError, RequestContext};
pub use stats::ShadowObserver;
use stats::{NodeStats, TopKeysCache};
use tidegate::Gate;
use tidegate::database::Database;

use crate::web::{AdminToken, Health, ServerState};

pub struct Dashboard {
    gate: Gate,
    database: Database,
    health: Arc<Health>,
    node_name: String,
    address: SocketAddr,
    sessions: Sessions,
    sign_in: SignIn,
    stats: NodeStats,
    top_keys: TopKeysCache,
}

impl Dashboard {
    /// Starts sampling statistics. `shadow_observer` must be one of the gate's observers.
    pub fn start(
        state: &Arc<ServerState>,
        token: AdminToken,
        shadow_observer: Arc<ShadowObserver>,
        address: SocketAddr,
    ) -> Self {
        let host =
            hostname::get().map_or(address.ip().to_string(), |name| name.display().to_string());
        Self {
            gate: state.gate.clone(),
            database: state.gate.database().expect("the server always has a database").clone(),
            health: state.health.clone(),
            node_name: format!("{host}:{}", address.port()),
            address,
            sessions: Sessions::new(state.gate.clone(), token),
            sign_in: SignIn::new(),
            stats: NodeStats::start(state.clone(), shadow_observer),
            top_keys: TopKeysCache::default(),
        }
    }
}
