//! One Redis server: its connection, its health, and the classification of its errors.

use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, InfoDict, RedisError, RedisResult, Value};
use tokio::time::timeout;

use super::script::{SCRIPT, SCRIPT_HASH};
use super::url::{Address, RedisUrl};
use crate::lock;
use crate::store::remote::{CONNECT_TIMEOUT, CallTimer, Health};
use crate::store::{StoreError, StoreOptions};

/// Connection generations start at 1.
const NO_GENERATION: u64 = 0;

type Connecting = Shared<BoxFuture<'static, Result<Connected, StoreError>>>;

#[derive(Clone)]
struct Connected {
    connection: MultiplexedConnection,
    warning: Option<Arc<str>>,
}

pub struct Server {
    pub address: Address,
    pub health: Arc<Health>,
    url: Arc<RedisUrl>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Connecting>,
    /// Increases with each connection, so that a late failure on an old one does not drop its
    /// successor.
    generation: u64,
}

/// The reply to a script call that has been written.
pub type PendingReply = BoxFuture<'static, RedisResult<Vec<u8>>>;

pub enum Failure {
    /// The call was written, and its reply may still arrive.
    TimedOut(StoreError, PendingReply),
    /// The connection had been closed, so nothing was written.
    Disconnected(StoreError),
    /// The call must not be retried.
    Final(StoreError),
    /// The server is now a replica. Its host name may resolve to the new primary.
    Demoted(StoreError),
    /// The slot is being migrated.
    TryAgain(StoreError),
    /// The server replied `MOVED`, which is permanent, or `ASK`.
    Redirect { address: Address, is_permanent: bool },
}

impl Server {
    pub fn new(url: Arc<RedisUrl>, address: Address, options: &StoreOptions) -> Self {
        let health = Arc::new(Health::new(url.name(&address), options));
        Self { address, health, url, state: Mutex::default() }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn warning(&self) -> Option<String> {
        Some(
            self.lock_state()
                .connection
                .as_ref()?
                .peek()?
                .as_ref()
                .ok()?
                .warning
                .as_deref()?
                .to_owned(),
        )
    }

    /// Returns the connection and its generation, and connects first if necessary.
    pub async fn connection(&self) -> Result<(MultiplexedConnection, u64), StoreError> {
        let (connecting, generation) = {
            let mut state = self.lock_state();
            match state.connection.as_ref().map(Shared::peek) {
                Some(Some(Ok(ready))) => return Ok((ready.connection.clone(), state.generation)),
                Some(None) => {}
                Some(Some(Err(_))) | None => {
                    let connecting =
                        connect(self.url.clone(), self.address.clone()).boxed().shared();
                    tokio::spawn(connecting.clone().map(drop));
                    (state.connection, state.generation) = (Some(connecting), state.generation + 1);
                }
            }
            (state.connection.clone().expect("the connection was set above"), state.generation)
        };
        Ok((connecting.await?.connection, generation))
    }

    fn disconnect(&self, generation: u64) {
        let mut state = self.lock_state();
        if state.generation == generation {
            state.connection = None;
        }
    }

    /// Runs the script with the arguments that `write_arguments` adds. `is_asking` is true after an
    /// `ASK` redirect.
    pub async fn transact(
        &self,
        write_arguments: &(impl Fn(&mut Cmd) + Sync),
        is_asking: bool,
        timer: &mut CallTimer,
    ) -> Result<Vec<u8>, Failure> {
        let describe = |cause: &str| format!("{}: {cause}", self.health.server);
        let connected = timer.run(self.connection()).await;
        let connected = connected.unwrap_or_else(|| {
            Err(StoreError::not_run(describe(self.url.connect_timeout_message())))
        });
        let (connection, generation) = connected.map_err(Failure::Final)?;
        let mut script = ["EVALSHA", &SCRIPT_HASH];
        loop {
            let mut command = redis::cmd(script[0]);
            write_arguments(command.arg(script[1]));
            let mut reply = evaluate(connection.clone(), command, is_asking).boxed();
            // The first poll hands the command to the connection's task, and fails if that has ended.
            let result = match (&mut reply).now_or_never() {
                Some(Err(error)) if error.is_connection_dropped() => {
                    self.disconnect(generation);
                    let message = self.url.describe(&self.address, &error);
                    return Err(Failure::Disconnected(StoreError::not_run(message)));
                }
                Some(result) => Some(result),
                None => timer.run(&mut reply).await,
            };
            match result {
                Some(Err(error)) if error.code() == Some("NOSCRIPT") && script[0] == "EVALSHA" => {
                    script = ["EVAL", &SCRIPT];
                }
                Some(result) => {
                    return result.map_err(|error| self.classify_error(&error, generation));
                }
                None => {
                    self.disconnect(generation);
                    let error = StoreError::unanswered(describe("timed out waiting for a reply"));
                    return Err(Failure::TimedOut(error, reply));
                }
            }
        }
    }

    /// Converts the error of a call whose reply came after its timeout.
    pub fn interpret_late_error(&self, error: &RedisError) -> StoreError {
        match self.classify_error(error, NO_GENERATION) {
            Failure::Final(final_error) if error.code() != Some("NOSCRIPT") => final_error,
            _ => StoreError::not_run(self.url.describe(&self.address, error)),
        }
    }

    fn classify_error(&self, error: &RedisError, generation: u64) -> Failure {
        let message = self.url.describe(&self.address, error);
        let redirect =
            error.redirect_node().and_then(|(address, _)| self.address.parse_redirect(address));
        match (error.code(), redirect) {
            (Some(code @ ("MOVED" | "ASK")), Some(address)) if self.url.is_cluster() => {
                Failure::Redirect { address, is_permanent: code == "MOVED" }
            }
            (Some("TRYAGAIN"), _) => Failure::TryAgain(StoreError::not_run(message)),
            (Some("READONLY"), _) => {
                // A demoted primary keeps its connections open.
                self.disconnect(generation);
                Failure::Demoted(StoreError::not_run(message))
            }
            (Some("OOM" | "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" | "NOREPLICAS"), _) => {
                Failure::Final(StoreError::not_run(message))
            }
            _ => {
                self.disconnect(generation);
                Failure::Final(StoreError::unanswered(message))
            }
        }
    }
}

/// Sends a script `command`, preceded by `ASKING` if `is_asking` is true.
async fn evaluate(
    mut connection: MultiplexedConnection,
    command: Cmd,
    is_asking: bool,
) -> RedisResult<Vec<u8>> {
    let reply = if is_asking {
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").add_command(command).ignore_errors();
        pipeline.query_async::<(Value, Value)>(&mut connection).await?.1
    } else {
        connection.send_packed_command(&command).await?
    };
    Ok(redis::from_redis_value(reply.extract_error()?)?)
}

async fn connect(url: Arc<RedisUrl>, address: Address) -> Result<Connected, StoreError> {
    let name = url.name(&address);
    let fail = |cause: &str| StoreError::not_run(format_args!("{name}: {cause}"));
    let handshake = async {
        let mut connection = url.connect(&address).await?;
        // An ACL may forbid `INFO`, which is used only for diagnostics.
        let info = redis::cmd("INFO").query_async::<InfoDict>(&mut connection).await.ok();
        RedisResult::Ok((connection, info))
    };
    let result = timeout(CONNECT_TIMEOUT, handshake)
        .await
        .map_err(|_| fail(url.connect_timeout_message()))?;
    let (connection, info) =
        result.map_err(|error| StoreError::not_run(url.describe(&address, &error)))?;
    let get_field = |name| info.as_ref().and_then(|info| info.get::<String>(name));

    if get_field("redis_version")
        .and_then(|version| version.split('.').next()?.parse::<u32>().ok())
        .is_some_and(|major| major < 7)
    {
        return Err(fail("the server is older than the required version 7"));
    }
    if ["redis_mode", "server_mode"]
        .into_iter()
        .any(|name| get_field(name).as_deref() == Some("sentinel"))
    {
        return Err(fail("the server is a Sentinel; use redis+sentinel://host:port/primary"));
    }
    if get_field("cluster_enabled").as_deref() == Some("1") && !url.is_cluster() {
        return Err(fail("the server is part of a cluster; begin the URL with redis+cluster://"));
    }
    let warning = get_field("maxmemory_policy").filter(|policy| policy != "noeviction").map(|policy| {
        let warning = format!("{name} has maxmemory-policy {policy}, and may evict live counters; set it to noeviction");
        tracing::warn!("{warning}");
        warning.into()
    });
    Ok(Connected { connection, warning })
}
