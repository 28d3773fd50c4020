//! Injects faults in rounds, and records each one for the checks.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Method;
use tidegate_testkit::{Proxy, Redis, Sentinels, SqlServer, wait_until};

use crate::history::{Failover, History, Kill, LimitReduction, Span, read_unix_ms};
use crate::negative_controls;
use crate::nodes::{NODE_COUNT, Nodes};
use crate::rules::{LEASED_WINDOW, Rule, WINDOW};

/// The documented maximum times for a change to reach every node: docs/rules.md, docs/admin.md.
const FILE_PROPAGATION_MS: u64 = 1_000;
const ADMIN_PROPAGATION_MS: u64 = 2_000;
/// No fault begins this close to the end, so that the run ends with every server running.
const COOLDOWN_MS: u64 = 10_000;

pub struct Faults<'a> {
    pub nodes: &'a mut Nodes,
    pub history: &'a mut History,
    redis: Sentinels,
    postgres: SqlServer,
    /// The proxy between the nodes and `postgres`.
    proxy: Proxy,
    has_negative_controls: bool,
    round: usize,
}

fn sleep_seconds(seconds: u64) {
    sleep(Duration::from_secs(seconds));
}

impl<'a> Faults<'a> {
    pub fn new(
        nodes: &'a mut Nodes,
        redis: Sentinels,
        (postgres, proxy): (SqlServer, Proxy),
        history: &'a mut History,
        has_negative_controls: bool,
    ) -> Self {
        Self { nodes, history, redis, postgres, proxy, has_negative_controls, round: 0 }
    }

    /// Runs until the load ends. A round is not a multiple of the period, so faults occur at
    /// varying offsets in a window.
    pub fn run(&mut self) -> Result<()> {
        type Step<'a> = fn(&mut Faults<'a>) -> Result<()>;
        let steps: [(u64, Step<'a>); 8] = [
            (2, Self::edit_file),
            (2, Self::change_by_admin),
            (9, Self::fail_over),
            (6, Self::send_burst),
            (2, Self::restart_node),
            (3, Self::stall_database),
            (7, Self::restart_database),
            (5, Self::run_negative_controls),
        ];
        loop {
            for (delay_seconds, step) in steps {
                sleep_seconds(delay_seconds);
                if read_unix_ms() + COOLDOWN_MS > self.history.span.end {
                    return Ok(());
                }
                step(self)?;
            }
            self.round += 1;
        }
    }

    fn log_event(&self, event: &str) {
        eprintln!("{:>8}  {event}", self.history.format_elapsed(read_unix_ms()));
    }

    /// Lowers a rule's limit in one round, and restores it in the next.
    fn toggle_limit(
        &mut self,
        rule: &'static Rule,
        propagation_ms: u64,
        apply: impl Fn(&Nodes, u64) -> Result<()>,
    ) -> Result<()> {
        self.history.rule_change_count += 1;
        if self.round.is_multiple_of(2) {
            apply(self.nodes, rule.reduced_limit())?;
            let span = Span { start: read_unix_ms() + propagation_ms, end: u64::MAX };
            self.history.limit_reductions.push(LimitReduction { rule, span });
            return Ok(());
        }
        let last = self
            .history
            .limit_reductions
            .iter_mut()
            .rfind(|reduction| reduction.rule.name == rule.name);
        last.expect("the previous round lowered the limit").span.end = read_unix_ms();
        apply(self.nodes, rule.limit)
    }

    fn edit_file(&mut self) -> Result<()> {
        self.log_event("the rules file changes");
        self.toggle_limit(&WINDOW, FILE_PROPAGATION_MS, Nodes::write_rules)
    }

    fn change_by_admin(&mut self) -> Result<()> {
        self.log_event("a rule changes through the admin API");
        let rule = &LEASED_WINDOW;
        let node = self.round % NODE_COUNT;
        self.toggle_limit(rule, ADMIN_PROPAGATION_MS, |nodes, limit| {
            let request = nodes.request(node, Method::PUT, &format!("/admin/rules/{}", rule.name));
            let body = rule.to_json_with_limit(limit).to_string();
            let response = request.header("If-Match", "*").body(body).send()?;
            ensure!(response.status().is_success(), "the change failed: {}", response.text()?);
            Ok(())
        })
    }

    /// Kills a node other than the survivor, and starts it again.
    fn kill_and_restart(
        &mut self,
        node: usize,
        while_down: impl FnOnce(&Nodes) -> Result<()>,
    ) -> Result<()> {
        self.log_event(&format!("node {node} is killed"));
        let start = read_unix_ms();
        let instance = self.nodes.kill(node);
        while_down(self.nodes)?;
        self.nodes.launch(node)?;
        self.history.kills.push(Kill { instance, span: Span::since(start) });
        Ok(())
    }

    fn restart_node(&mut self) -> Result<()> {
        self.kill_and_restart(1, |_| {
            sleep_seconds(2);
            Ok(())
        })
    }

    fn send_burst(&mut self) -> Result<()> {
        self.log_event("node 1 gets a burst of batches");
        self.history.bursts.push(crate::burst::send_burst(self.nodes, 1, self.round)?);
        Ok(())
    }

    fn stall_database(&mut self) -> Result<()> {
        self.log_event("PostgreSQL stalls");
        let start = read_unix_ms();
        self.proxy.set_stalled(true);
        sleep_seconds(6);
        self.proxy.set_stalled(false);
        self.history.database_outages.push(Span::since(start));
        Ok(())
    }

    /// A node is killed with rows in its spool, and starts while the database is still unavailable.
    fn restart_database(&mut self) -> Result<()> {
        self.log_event("PostgreSQL crashes");
        let start = read_unix_ms();
        let has_negative_controls = self.has_negative_controls;
        self.postgres.kill();
        sleep_seconds(2);
        self.kill_and_restart(2, |nodes| {
            if has_negative_controls { negative_controls::delete_spool(nodes, 2) } else { Ok(()) }
        })?;
        sleep_seconds(2);
        self.postgres.restart();
        self.history.database_outages.push(Span::since(start));
        Ok(())
    }

    /// Kills or hangs the primary, in alternate rounds. Every third round also kills a node during
    /// the failover.
    fn fail_over(&mut self) -> Result<()> {
        let should_hang = !self.round.is_multiple_of(2);
        self.log_event(if should_hang { "Redis hangs" } else { "Redis is killed" });
        ensure!(
            self.is_primary(&self.redis.primary),
            "Redis failed over without an injected fault"
        );
        let start = read_unix_ms();
        self.redis.replica.catch_up_with(&self.redis.primary);
        if should_hang {
            self.redis.primary.hang()
        } else {
            self.redis.primary.kill()
        }
        let unreplicated = Span::since(start);
        if self.round % 3 == 2 {
            self.kill_and_restart(1, |_| Ok(()))?;
        }
        wait_until(|| self.is_primary(&self.redis.replica));
        self.history.failovers.push(Failover { unreplicated, outage: Span::since(start) });

        // Wait for the nodes to switch, because writes to the old primary would be lost too.
        sleep_seconds(2);
        let Sentinels { primary, replica, .. } = &mut self.redis;
        if should_hang {
            primary.resume()
        } else {
            primary.restart()
        }
        primary.follow(replica);
        std::mem::swap(primary, replica);
        Ok(())
    }

    fn is_primary(&self, redis: &Redis) -> bool {
        self.redis.watchers.iter().all(|sentinel| {
            sentinel.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1 == redis.port
        })
    }

    fn run_negative_controls(&mut self) -> Result<()> {
        if self.has_negative_controls {
            self.log_event("the negative controls run");
            negative_controls::leak_memory(self.nodes)?;
            negative_controls::delete_counters(&self.redis.primary);
            negative_controls::freeze_node(self.nodes)?;
        }
        Ok(())
    }
}
