//! Redis Cluster and Sentinel deployments.

use std::collections::HashMap;

use crate::{Redis, find_free_port, wait_until};

fn format_hosts(servers: &[Redis]) -> String {
    servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect::<Vec<_>>().join(",")
}

/// A Redis Cluster of three primaries.
pub struct Cluster {
    /// The primaries, in the order of their hash slots.
    pub shards: [Redis; 3],
}

impl Cluster {
    /// Forms the cluster, and waits until it serves every slot.
    pub fn start() -> Self {
        let bus_ports = [(); 3].map(|()| find_free_port());
        let config = "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-port";
        let shards = bus_ports.map(|bus_port| Redis::with(&format!("{config} {bus_port}")));
        for (index, shard) in shards.iter().enumerate() {
            let [first, end] = [index, index + 1].map(|third| 16_384 * third / 3);
            shard.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            shard.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
        }
        for (shard, next) in shards.iter().zip([1, 2, 0]) {
            shard.run::<()>(&format!(
                "CLUSTER MEET 127.0.0.1 {} {}",
                shards[next].port, bus_ports[next]
            ));
        }
        let is_ready = |info: String| {
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        wait_until(|| shards.iter().all(|shard| is_ready(shard.run("CLUSTER INFO"))));
        Self { shards }
    }

    /// Returns the cluster's URL.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", format_hosts(&self.shards))
    }

    /// Moves the slot of `key` to the next shard, one key at a time, calling `after_step` after each step.
    pub fn move_slot_of(&self, key: &str, mut after_step: impl FnMut()) {
        let slot: u16 = self.shards[0].run(&format!("CLUSTER KEYSLOT {key}"));
        let list_slot_keys =
            |shard: &Redis| shard.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100"));
        let owner = self
            .shards
            .iter()
            .position(|shard| !list_slot_keys(shard).is_empty())
            .expect("the key exists");
        let [source, target, other] = [0, 1, 2].map(|step| &self.shards[(owner + step) % 3]);
        let id = |shard: &Redis| shard.run::<String>("CLUSTER MYID");
        target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(source)));
        source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(target)));
        while let Some(key) = list_slot_keys(source).first() {
            after_step();
            source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
        }
        after_step();
        for shard in [target, source, other] {
            shard.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(target)));
        }
    }
}

/// A primary and its replica, watched by three Sentinels.
pub struct Sentinels {
    /// The initial primary.
    pub primary: Redis,
    /// The initial replica.
    pub replica: Redis,
    /// The Sentinels.
    pub watchers: [Redis; 3],
}

impl Sentinels {
    /// Starts the servers, and waits until the Sentinels can perform a failover.
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = Redis::start();
        replica.follow(&primary);
        let timing =
            "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000";
        let watchers = [(); 3].map(|()| {
            Redis::with(&format!("sentinel monitor main 127.0.0.1 {} 2\n{timing}", primary.port))
        });
        let is_ready = |fields: HashMap<String, String>| {
            fields["num-slaves"] == "1" && fields["num-other-sentinels"] == "2"
        };
        wait_until(|| {
            watchers.iter().all(|sentinel| is_ready(sentinel.run("SENTINEL MASTER main")))
        });
        Self { primary, replica, watchers }
    }

    /// Returns the deployment's URL.
    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main", format_hosts(&self.watchers))
    }
}
