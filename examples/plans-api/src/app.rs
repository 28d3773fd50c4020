//! Assembles the application and serves it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use tidegate::{Gate, ManualClock};
use tokio::net::TcpListener;

use crate::database::Database;
use crate::passwords::Passwords;
use crate::tokens::Tokens;
use crate::{Settings, limits, routes};

/// The state that all handlers share.
pub struct Services {
    pub database: Database,
    pub gate: Gate,
    pub passwords: Passwords,
    pub tokens: Tokens,
}

/// One instance of the API.
pub struct App {
    router: Router,
    gate: Gate,
}

impl App {
    /// Connects to the database and runs its migrations. Tests pass a `clock` to replace the system
    /// clock.
    pub async fn open(settings: &Settings, clock: Option<ManualClock>) -> anyhow::Result<Self> {
        let database = Database::open(&settings.database_url)
            .await
            .context("cannot open the database in DATABASE_URL")?;
        let tokens = match &settings.jwt_secret {
            Some(secret) => Tokens::new(secret.as_bytes()).context("cannot use JWT_SECRET")?,
            None => Tokens::new(&database.load_signing_key().await?)?,
        };
        let passwords = Passwords::new().await?;
        let gate = limits::build_gate(settings, database.clone(), clock).await?;
        let limit = limits::build_layer(settings, &gate)?;
        let services = Arc::new(Services { database, gate: gate.clone(), passwords, tokens });
        Ok(Self { router: routes::build_router(services, limit), gate })
    }

    /// Serves until `shutdown_signal` completes, and then finishes the requests in flight.
    pub async fn serve(
        self,
        listener: TcpListener,
        shutdown_signal: impl Future<Output = ()> + Send + 'static,
    ) -> std::io::Result<()> {
        // The per-address limits read the client's address from `ConnectInfo`.
        let service = self.router.into_make_service_with_connect_info::<SocketAddr>();
        axum::serve(listener, service).with_graceful_shutdown(shutdown_signal).await?;
        self.gate.shutdown().await;
        Ok(())
    }
}
