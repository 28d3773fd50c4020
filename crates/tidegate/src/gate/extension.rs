//! The traits through which the database, the admin API and telemetry attach to a gate.

use std::any::Any;
use std::sync::Arc;

use super::{Gate, Observation, Observer, Timing};
use crate::decision::Decision;
use crate::policy::{Policy, RuleView};
use crate::runtime::BoxFuture;

/// Resolves to whether a decision's audit rows are durable.
pub type CommitAck = BoxFuture<'static, bool>;

/// The health of a gate's database.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatabaseStatus {
    /// The last error of the database or the spool, until that operation succeeds again.
    pub error: Option<String>,
    /// The size of the audit rows that wait in the spool.
    pub spooled_bytes: u64,
    /// The number of decisions that could not be logged. Those of `audit: all` rules were `unavailable`.
    pub unlogged: u64,
}

pub trait AuditSink: Send + Sync {
    /// Logs a refusal, or a decision of a rule with `audit: all`. If it returns a future, the decision
    /// must not be returned before that resolves.
    fn record_decision(&self, observation: &Observation<'_>) -> Option<CommitAck>;

    fn status(&self) -> DatabaseStatus;
}

pub trait BanListener: Send + Sync {
    /// Records that the key of `rule` has just been banned for `duration_ms`.
    fn record_ban(&self, gate: &Gate, policy: &Policy, rule: RuleView<'_, '_>, duration_ms: u64);
}

/// Applies live changes on top of the policy that the application sets.
pub trait PolicyOverlay: Send + Sync {
    fn set_base_policy(&self, gate: &Gate, policy: Arc<Policy>);
}

pub trait Tracer: Send + Sync {
    /// Makes the decision in `work` a part of the trace that a request's headers name, if there is one.
    fn join_trace<'a, 'h>(
        &self,
        get_header: &dyn Fn(&str) -> Option<&'h [u8]>,
        work: BoxFuture<'a, Decision>,
    ) -> BoxFuture<'a, Decision>;
}

/// State of a higher layer that starts and stops with the gate.
pub trait BackgroundTask: Any + Send + Sync {
    /// Called once, before the gate makes any decision.
    fn start(&self, _gate: &Gate) {}

    fn is_ready(&self) -> bool {
        true
    }

    /// Called at shutdown, while the store is still open.
    fn stop<'a>(&'a self, _gate: &'a Gate) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Called at shutdown, after the store has closed.
    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

#[derive(Default)]
pub struct Extensions {
    pub observers: Vec<Arc<dyn Observer>>,
    pub timing: Timing,
    pub tracer: Option<Arc<dyn Tracer>>,
    pub audit_sink: Option<Arc<dyn AuditSink>>,
    pub ban_listener: Option<Arc<dyn BanListener>>,
    pub policy_overlay: Option<Arc<dyn PolicyOverlay>>,
    pub(super) tasks: Vec<Arc<dyn BackgroundTask>>,
}

impl Extensions {
    pub fn get_task<T: BackgroundTask>(&self) -> Option<&T> {
        self.tasks.iter().find_map(|task| (&**task as &dyn Any).downcast_ref())
    }

    /// Adds `task`, and removes any other of its type.
    pub fn set_task<T: BackgroundTask>(&mut self, task: Arc<T>) {
        self.tasks.retain(|other| !(&**other as &dyn Any).is::<T>());
        self.tasks.push(task);
    }
}
