//! A store in this process whose connection to each node can fail in every way that a real one can.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidegate::config::Reader;
use tidegate::store::{
    Action, Applying, Counters, MemoryStore, Operation, OutageState, Store, StoreError, Telling,
    Transaction, Verdicts,
};
use tidegate::{Clock, Decision, Gate, ManualClock, Millis};
use tokio::sync::oneshot;

use crate::fixture::check;

/// 2027-07-01T00:00:00Z: the start of a day, and of a month of 31 days.
pub const START: Millis = Millis(1_814_400_000_000);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Up,
    /// Calls fail before they are written.
    Down,
    /// Calls time out. They run, and are answered late, when the state next changes.
    Stalled,
    /// Calls run, and are never answered.
    LosingReplies,
    /// Calls are written, and neither run nor are answered.
    LosingRequests,
    Overloaded,
}

#[derive(Clone)]
pub struct Backend {
    rows: Arc<Mutex<HashMap<u128, Vec<u8>>>>,
    pub clock: ManualClock,
}

impl Backend {
    pub fn new() -> Self {
        Self { rows: Arc::default(), clock: ManualClock::starting_at(START) }
    }

    pub fn clear(&self) {
        self.rows.lock().unwrap().clear();
    }

    fn apply(&self, transaction: &Transaction) -> Verdicts {
        let mut rows = self.rows.lock().unwrap();
        let mut counters = Counters::default();
        for id in transaction.counters() {
            if let Some(bytes) = rows.get(&id) {
                counters.load(id, bytes).unwrap();
            }
        }
        let verdicts = counters.apply(transaction, self.clock.now());
        rows.extend(counters.changes().map(|change| (change.id, change.bytes)));
        verdicts
    }

    /// Starts a node whose store reports `node_count` nodes.
    pub fn start_node(&self, rules: &str, node_count: u64) -> Node {
        let link = Link { backend: self.clone(), node_count, shared: Arc::default() };
        Node { gate: link.build_gate(rules, None), link, rules: rules.to_owned() }
    }
}

type LateReply = oneshot::Sender<Result<Verdicts, StoreError>>;

#[derive(Default)]
pub struct LinkShared {
    pub state: LinkState,
    stalled_calls: Vec<(Transaction, LateReply)>,
    /// When the node last got a timely reply on a rate limit, and what remained.
    pub last_reply: Option<(Millis, u64)>,
    pub reply_count: u64,
    /// Whether the last charge whose reply was lost had passed.
    pub has_lost_admission: bool,
}

#[derive(Clone)]
pub struct Link {
    backend: Backend,
    pub node_count: u64,
    pub shared: Arc<Mutex<LinkShared>>,
}

impl Link {
    fn build_gate(&self, rules: &str, saved: Option<&[u8]>) -> Gate {
        let memory = MemoryStore::with_max_keys(1_000).unwrap();
        let mut builder = Gate::builder()
            .policy(Reader::default().yaml(rules).unwrap().policy)
            .memory(memory.with_clock(self.backend.clock.clone()))
            .store(self.clone());
        if let Some(saved) = saved {
            builder = builder.outage_state(OutageState::read(saved).unwrap());
        }
        builder.build()
    }
}

impl Store for Link {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        let transaction = Transaction::new(operations);
        let mut shared = self.shared.lock().unwrap();
        let result = match shared.state {
            LinkState::Up => {
                let verdicts = self.backend.apply(&transaction);
                let mut replies = operations.iter().zip(&verdicts);
                if let Some((_, verdict)) =
                    replies.find(|(operation, _)| operation.meter.quota().count() > 1)
                {
                    shared.last_reply = Some((verdict.at, verdict.remaining));
                    shared.reply_count += 1;
                }
                Ok(verdicts)
            }
            LinkState::Down => Err(StoreError::not_run("connection refused")),
            LinkState::Stalled => {
                let (sender, receiver) = oneshot::channel();
                shared.stalled_calls.push((transaction, sender));
                let reply =
                    async { receiver.await.unwrap_or(Err(StoreError::unanswered("closed"))) };
                Err(StoreError::unanswered("timed out").with_late_reply(Box::pin(reply)))
            }
            LinkState::LosingReplies => {
                let verdicts = self.backend.apply(&transaction);
                if matches!(operations[0].action, Action::Charge(_)) {
                    shared.has_lost_admission =
                        verdicts.iter().all(|verdict| verdict.fit == tidegate::store::Fit::Now);
                }
                Err(StoreError::unanswered("connection reset"))
            }
            LinkState::LosingRequests => Err(StoreError::unanswered("connection reset")),
            LinkState::Overloaded => Err(StoreError::overloaded("the queue is full")),
        };
        Box::pin(std::future::ready(result))
    }

    fn secret(&self) -> Telling<'_> {
        Box::pin(async { Ok([7; 32]) })
    }

    fn nodes(&self) -> u64 {
        self.node_count
    }
}

pub struct Node {
    pub gate: Gate,
    pub link: Link,
    rules: String,
}

impl Node {
    pub fn set_link(&self, state: LinkState) {
        let mut shared = self.link.shared.lock().unwrap();
        shared.state = state;
        for (transaction, reply) in shared.stalled_calls.drain(..) {
            let _ = reply.send(Ok(self.link.backend.apply(&transaction)));
        }
    }

    pub async fn decide(&self, attributes: &str) -> Decision {
        self.gate.check(&check(attributes)).await.unwrap()
    }

    pub async fn count_admitted(&self, check_count: u64, attributes: &str) -> u64 {
        let mut admitted_count = 0;
        for _ in 0..check_count {
            admitted_count += u64::from(self.decide(attributes).await.is_allowed());
        }
        admitted_count
    }

    /// Returns the store's remaining quota for each limit.
    pub async fn get_remaining(&self, attributes: &str) -> Vec<u64> {
        let decision = self.gate.check(&check(attributes).cost(0).detail(true)).await.unwrap();
        assert!(!decision.is_degraded());
        decision.limits().iter().map(|limit| limit.decision.remaining()).collect()
    }

    pub fn save_state(&self) -> Vec<u8> {
        let mut saved = Vec::new();
        self.gate.save_outage_state(&mut saved).unwrap();
        saved
    }

    /// Replaces the gate as a crash would, with one that restores `saved`.
    pub fn crash_and_restore(&mut self, saved: Option<&[u8]>) {
        self.gate = self.link.build_gate(&self.rules, saved);
    }

    pub async fn restart_gracefully(&mut self) {
        self.gate.shutdown().await;
        self.crash_and_restore(Some(&self.save_state()));
    }
}

/// Lets the nodes' background tasks run for a round. The runtime's clock must be paused.
pub async fn run_background_tasks() {
    tokio::time::sleep(Duration::from_millis(1_100)).await;
}
