//! Discovers the primaries: the server in the URL, the one that Sentinel reports, or those of a
//! cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, RedisResult, Value};
use tokio::time::timeout;

use super::Shared;
use super::dispatcher::Dispatcher;
use super::key::SLOTS;
use super::server::Server;
use super::url::{Address, Deployment};
use crate::store::remote::CONNECT_TIMEOUT;

/// Sorted slot ranges, each with its first slot, last slot and owner.
type Layout = Vec<(u16, u16, Address)>;

#[derive(Clone, Default)]
pub struct Routes {
    ranges: Vec<(u16, u16, Dispatcher)>,
    dispatchers: BTreeMap<Address, Dispatcher>,
}

impl Routes {
    pub fn get_dispatcher(&self, slot: u16) -> Option<&Dispatcher> {
        let (first, _, dispatcher) =
            self.ranges.get(self.ranges.partition_point(|&(_, last, _)| last < slot))?;
        (*first <= slot).then_some(dispatcher)
    }

    pub fn dispatchers(&self) -> impl Iterator<Item = &Dispatcher> {
        self.dispatchers.values()
    }
}

/// Returns the server at the `address` of a redirect, which may not own a slot yet.
pub fn get_server(shared: &Arc<Shared>, address: Address) -> Arc<Server> {
    if let Some(dispatcher) = shared.routes.load().dispatchers.get(&address) {
        return dispatcher.server.clone();
    }
    let dispatcher = Dispatcher::open(shared, address.clone());
    shared.routes.rcu(|routes| {
        let mut routes = Routes::clone(routes);
        routes.dispatchers.entry(address.clone()).or_insert_with(|| dispatcher.clone());
        routes
    });
    dispatcher.server
}

/// Keeps the routes up to date.
#[derive(Default)]
pub struct TopologyRefresher {
    /// The seed that replied last, which is queried first.
    seed: Option<(Address, MultiplexedConnection)>,
}

impl TopologyRefresher {
    /// Refreshes the routes. On failure, the previous routes stay in use.
    pub async fn refresh(&mut self, shared: &Arc<Shared>) {
        match self.find_layout(shared).await {
            Ok(layout) => {
                shared.routes_error.store(None);
                install_routes(shared, layout);
            }
            Err(error) => {
                let error = Arc::new(error);
                if shared.routes_error.swap(Some(error.clone())).is_none() {
                    tracing::error!("cannot find the primary: {error}");
                }
            }
        }
    }

    async fn find_layout(&mut self, shared: &Shared) -> Result<Layout, String> {
        let url = &shared.url;
        if url.deployment == Deployment::Standalone {
            return Ok(vec![(0, SLOTS - 1, url.seeds[0].clone())]);
        }
        let mut candidates: Vec<_> =
            shared.routes.load().dispatchers.keys().filter(|_| url.is_cluster()).cloned().collect();
        candidates.extend(url.seeds.iter().cloned());
        // A seed that is partitioned from the others would continue to report a stale topology.
        let is_failing = shared
            .routes
            .load()
            .dispatchers()
            .any(|dispatcher| dispatcher.server.health.error().is_some());
        if let Some((address, mut connection)) = self.seed.take() {
            let others: Vec<_> =
                candidates.iter().filter(|&candidate| *candidate != address).cloned().collect();
            if is_failing && !others.is_empty() {
                candidates = others;
            } else if let Ok(Ok(layout)) = timeout(
                shared.remote.options.timeout,
                query_layout(&url.deployment, &address, &mut connection),
            )
            .await
            {
                self.seed = Some((address, connection));
                return Ok(layout);
            }
        }
        let attempt = async |address: Address| {
            let query = async {
                let mut connection = url.connect_to_seed(&address).await?;
                RedisResult::Ok((
                    query_layout(&url.deployment, &address, &mut connection).await?,
                    connection,
                ))
            };
            match timeout(CONNECT_TIMEOUT, query).await {
                Ok(Ok((layout, connection))) => Ok((layout, (address, connection))),
                Ok(Err(error))
                    if !url.is_cluster() && error.to_string().to_lowercase().contains("auth") =>
                {
                    Err(url.describe(
                        &address,
                        &format_args!(
                            "{error} (set a Sentinel's password with `?sentinel_password=`)"
                        ),
                    ))
                }
                Ok(Err(error)) => Err(url.describe(&address, &error)),
                Err(_) => Err(url.describe(&address, url.connect_timeout_message())),
            }
        };
        let ((layout, seed), _) =
            select_ok(candidates.into_iter().map(|address| Box::pin(attempt(address)))).await?;
        self.seed = Some(seed);
        Ok(layout)
    }
}

async fn query_layout(
    deployment: &Deployment,
    seed_address: &Address,
    connection: &mut MultiplexedConnection,
) -> RedisResult<Layout> {
    let build_error = |message: &str| redis::RedisError::from(std::io::Error::other(message));
    if let Deployment::Sentinel { primary } = deployment {
        let mut command = redis::cmd("SENTINEL");
        let found: Option<(String, u16)> =
            command.arg("GET-MASTER-ADDR-BY-NAME").arg(primary).query_async(connection).await?;
        let (host, port) = found.ok_or_else(|| {
            build_error("this Sentinel does not monitor the primary that the URL names")
        })?;
        return Ok(vec![(0, SLOTS - 1, Address { host, port })]);
    }
    let ranges: Vec<Vec<Value>> =
        redis::cmd("CLUSTER").arg("SLOTS").query_async(connection).await?;
    let parse_range = |range: &Vec<Value>| {
        let [first, last, Value::Array(owner), ..] = &range[..] else { return None };
        let parse_u16 = |value| u16::from_redis_value_ref(value).ok();
        // An empty host means the server that was queried.
        let host =
            String::from_redis_value_ref(owner.first()?).ok().filter(|host| !host.is_empty());
        let address = Address {
            host: host.unwrap_or_else(|| seed_address.host.clone()),
            port: parse_u16(owner.get(1)?)?,
        };
        Some((parse_u16(first)?, parse_u16(last)?, address))
    };
    let mut layout: Layout = ranges.iter().filter_map(parse_range).collect();
    layout.sort();
    if layout.is_empty() {
        Err(build_error("the cluster has no slots assigned"))
    } else {
        Ok(layout)
    }
}

fn install_routes(shared: &Arc<Shared>, layout: Layout) {
    let (old, mut routes) = (shared.routes.load(), Routes::default());
    for (first, last, address) in layout {
        let dispatcher = routes.dispatchers.entry(address).or_insert_with_key(|address| {
            old.dispatchers.get(address).cloned().unwrap_or_else(|| {
                tracing::info!("the store is {}", shared.url.name(address));
                Dispatcher::open(shared, address.clone())
            })
        });
        routes.ranges.push((first, last, dispatcher.clone()));
    }
    shared.routes.store(Arc::new(routes));
}
