//! Random schedules of checks, faults and restarts on several nodes, against a model of the bounds
//! that the documentation gives.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Clock, Decision, Millis, Reason, UsageLossKind};

use super::simulated_store::{Backend, LinkState, Node, START, run_background_tasks};

const SCHEDULE_COUNT: u64 = 3_000;
const STEP_COUNT: usize = 50;
const LIMIT: u64 = 1_000;
const MAX_COST: u64 = 120;
const DAY_MS: u64 = 86_400_000;

/// Each limit's period, and its allowance for an unknown key.
const PERIODS: [(&str, u64); 4] = [
    ("month", 9),
    ("day", 250),
    ("30d, algorithm: sliding-window-log", 9),
    ("30d, algorithm: fixed-window", 9),
];

/// The inclusive range of units that the store must hold once every node has recovered.
#[derive(Clone, Copy, Debug, Default)]
struct Expected {
    min: u64,
    max: u64,
}

/// Units that only a node's in-memory state can correct in the store.
#[derive(Clone, Copy, Default)]
struct Unconfirmed {
    charges: u64,
    refunds: u64,
}

struct SimulatedNode {
    node: Node,
    last_saved: Option<Vec<u8>>,
    /// Since the node last ran its background task with its link up.
    unconfirmed: Unconfirmed,
    /// The part of that whose calls are stalled or whose late replies have not been handled.
    unresolved: Unconfirmed,
    /// What the node may still admit locally, and the reply count at which that was derived.
    budget: Option<(u64, u64)>,
    /// Whether the node has lost its record of the last reply, and at which reply count.
    forgotten_reply: Option<u64>,
    has_dropped_charges: bool,
}

struct Simulation {
    random: Rng,
    backend: Backend,
    period: &'static str,
    unknown_key_allowance: u64,
    nodes: Vec<SimulatedNode>,
    expected: Expected,
    admitted_by_store: u64,
    has_store_refused: bool,
}

fn build_rules(count: u64, period: &str) -> String {
    format!(
        "rules: [{{ name: api, by: global, limit: {count}/{period}, ban: {{ after: 1/1m, for: 90s }} }}]"
    )
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let backend = Backend::new();
        let (period, unknown_key_allowance) = PERIODS[random.usize(..PERIODS.len())];
        let node_count = random.u64(1..=4);
        let start_node = |_| SimulatedNode {
            node: backend.start_node(&build_rules(LIMIT, period), node_count),
            last_saved: None,
            unconfirmed: Unconfirmed::default(),
            unresolved: Unconfirmed::default(),
            budget: None,
            forgotten_reply: None,
            has_dropped_charges: false,
        };
        Self {
            nodes: (0..node_count).map(start_node).collect(),
            random,
            backend,
            period,
            unknown_key_allowance,
            expected: Expected::default(),
            admitted_by_store: 0,
            has_store_refused: false,
        }
    }

    async fn take_step(&mut self, allows_crashes: bool) {
        use LinkState::*;
        let index = self.random.usize(..self.nodes.len());
        match self.random.u32(..100) {
            0..60 => self.check(index).await,
            60..76 => {
                let states =
                    [Up, Up, Up, Down, Down, Stalled, LosingReplies, LosingRequests, Overloaded];
                self.nodes[index].node.set_link(states[self.random.usize(..states.len())]);
            }
            76..84 => self.run_background_tasks().await,
            84..92 => {
                let max_ms = [1_000, 1_000, 90_000, 10 * 3_600_000][self.random.usize(..4)];
                let step_ms = self.random.u64(..max_ms);
                self.advance_clock(step_ms);
            }
            92..95 => self.nodes[index].last_saved = Some(self.nodes[index].node.save_state()),
            95..98 => self.restart(index, true).await,
            _ => self.restart(index, !allows_crashes).await,
        }
    }

    async fn check(&mut self, index: usize) {
        let cost = if self.random.bool() { 1 } else { self.random.u64(1..=MAX_COST) };
        let decision = self.nodes[index].node.decide(&format!("cost={cost}")).await;
        let node = &mut self.nodes[index];
        let link = node.node.link.shared.lock().unwrap();
        let (state, has_lost_admission) = (link.state, link.has_lost_admission);
        drop(link);

        assert_eq!(decision.is_degraded(), state != LinkState::Up);
        self.has_store_refused |= !decision.is_allowed() && !decision.is_degraded();
        assert!(self.has_store_refused || decision.reason() != Some(Reason::Banned));
        let admitted = if decision.is_allowed() { cost } else { 0 };
        let charged = match state {
            LinkState::Up => {
                self.admitted_by_store += admitted;
                admitted
            }
            LinkState::Overloaded => {
                assert_eq!(decision.reason(), Some(Reason::Unavailable));
                0
            }
            LinkState::Down => {
                node.unconfirmed.charges += admitted;
                admitted
            }
            LinkState::Stalled => {
                for record in [&mut node.unconfirmed, &mut node.unresolved] {
                    record.charges += admitted;
                    record.refunds += cost - admitted;
                }
                admitted
            }
            LinkState::LosingReplies if has_lost_admission => cost,
            LinkState::LosingReplies | LinkState::LosingRequests => 0,
        };
        self.expected.min += charged;
        self.expected.max += charged;
        assert!(self.admitted_by_store <= LIMIT);
        if decision.is_degraded() {
            self.check_allowance(index, &decision, cost);
        }
    }

    fn check_allowance(&mut self, index: usize, decision: &Decision, cost: u64) {
        if !decision.is_allowed() {
            let is_short = decision.retry_after() <= Some(Duration::from_secs(5));
            return assert!(is_short || decision.reason() != Some(Reason::Unavailable));
        }
        let now = self.backend.clock.now();
        let window_start = self.get_window_start();
        let node_count = self.nodes.len() as u64;
        let node = &mut self.nodes[index];
        let link = node.node.link.shared.lock().unwrap();
        let last_reply = link.last_reply.filter(|_| node.forgotten_reply != Some(link.reply_count));
        let remaining = last_reply
            .filter(|&(at, _)| at >= window_start)
            .map_or(LIMIT, |(_, remaining)| remaining);
        let allowance = match last_reply {
            Some((at, _)) if now.since(at) < 60_000 => remaining.div_ceil(node_count),
            // One request passes if it fits what remained.
            _ => remaining
                .min(self.unknown_key_allowance)
                .div_ceil(node_count)
                .max(cost.min(remaining)),
        };
        let budget = match node.budget {
            Some((budget, reply_count)) if reply_count == link.reply_count => budget,
            _ => allowance,
        };
        assert!(cost <= budget, "node {index} admitted {cost} with an allowance of {budget}");
        node.budget = Some((budget - cost, link.reply_count));
    }

    fn get_window_start(&self) -> Millis {
        let now = self.backend.clock.now();
        if self.period == "day" { Millis(now.0 / DAY_MS * DAY_MS) } else { START }
    }

    fn advance_clock(&mut self, step_ms: u64) {
        let window_start = self.get_window_start();
        self.backend.clock.advance(Duration::from_millis(step_ms));
        if self.get_window_start() != window_start {
            // A stalled call that runs now lands in the new window.
            let stalled =
                self.nodes.iter().map(|node| node.unresolved.charges + node.unresolved.refunds);
            self.expected = Expected { min: 0, max: stalled.sum() };
            self.admitted_by_store = 0;
            self.nodes.iter_mut().for_each(|node| node.budget = None);
        }
    }

    async fn run_background_tasks(&mut self) {
        run_background_tasks().await;
        for node in &mut self.nodes {
            node.record_losses();
            let state = node.node.link.shared.lock().unwrap().state;
            if state != LinkState::Stalled {
                node.unresolved = Unconfirmed::default();
            }
            if state == LinkState::Up {
                node.unconfirmed = Unconfirmed::default();
            }
        }
    }

    async fn restart(&mut self, index: usize, is_graceful: bool) {
        let node = &mut self.nodes[index];
        let lost = if is_graceful { node.unresolved } else { node.unconfirmed };
        self.expected.min = self.expected.min.saturating_sub(lost.charges);
        self.expected.max += lost.refunds;
        if is_graceful {
            node.node.gate.shutdown().await;
            node.record_losses();
            node.last_saved = None;
            node.node.crash_and_restore(Some(&node.node.save_state()));
        } else {
            node.record_losses();
            node.node.crash_and_restore(node.last_saved.take().as_deref());
        }
        // After a crash the node has its saved allowance, which is at most a share, or that of an
        // unknown key.
        let reply_count = node.node.link.shared.lock().unwrap().reply_count;
        if !is_graceful {
            node.forgotten_reply = Some(reply_count);
        }
        let kept_budget = node.budget.filter(|&(_, count)| count == reply_count);
        node.budget = match kept_budget {
            Some(budget) if is_graceful => Some(budget),
            _ if is_graceful => None,
            _ => Some((LIMIT.div_ceil(node.node.link.node_count), reply_count)),
        };
    }

    /// Ends every fault, verifies the store's usage, and returns whether exactly one value was
    /// valid.
    async fn recover_and_verify(mut self) -> bool {
        self.nodes.iter().for_each(|node| node.node.set_link(LinkState::Up));
        self.run_background_tasks().await;
        let observer = self.backend.start_node(&build_rules(100_000, self.period), 1);
        let decision = observer.decide("cost=0|rule=api").await;
        assert!(self.has_store_refused || decision.is_allowed(), "a degraded refusal led to a ban");
        let used = 100_000 - observer.get_remaining("").await[0];
        let Expected { mut min, mut max } = self.expected;
        if self.nodes.iter().any(|node| node.has_dropped_charges) {
            (min, max) = (0, max + STEP_COUNT as u64 * MAX_COST);
        }
        assert!((min..=max).contains(&used), "the store holds {used}, expected {min} to {max}");
        min == max
    }
}

impl SimulatedNode {
    fn record_losses(&mut self) {
        for loss in self.node.gate.usage_losses() {
            assert_eq!(loss.kind, UsageLossKind::ChargesDropped);
            self.has_dropped_charges = true;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_faults_stay_within_the_documented_bounds() {
    let mut exact_count = 0;
    for seed in 0..SCHEDULE_COUNT {
        let schedule = tokio::spawn(async move {
            let mut simulation = Simulation::new(seed);
            for _ in 0..STEP_COUNT {
                simulation.take_step(seed % 2 == 0).await;
                simulation.nodes.iter_mut().for_each(SimulatedNode::record_losses);
            }
            simulation.recover_and_verify().await
        });
        exact_count += u64::from(schedule.await.unwrap_or_else(|_| panic!("seed {seed} failed")));
    }
    assert!(
        exact_count > SCHEDULE_COUNT * 2 / 3,
        "only {exact_count} schedules had an exact total"
    );
}
