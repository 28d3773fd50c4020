//! The one path of every decision: local limits, then shared ones, then shadow rules.
//!
//! Local limits go first, so that what they refuse is never sent to the store. Each step is synchronous
//! unless it has something to wait for. Sending and awaiting are separate steps, so that a batch can
//! queue all its transactions before it waits for any.

use smallvec::SmallVec;

use super::charges::{Operations, build_charges, build_dry_runs};
use super::hold::PendingHold;
use super::latency::LatencySample;
use super::{ActivePolicy, CommitAck, Gate, Hold, HoldMode, Observation, Options};
use crate::decision::{DEGRADED_RETRY_MS, Decision, Reason};
use crate::policy::{Engine, Evaluation, Features, LimitEntry, OnFailure, Policy, Scope};
use crate::runtime::{await_or_detach, poll_once, with_deadline};
use crate::store::leased::ChargeMode;
use crate::store::{Action, ClockMode, Fit, Reply, Store, StoreError, Verdict, Verdicts, all_fit};

/// Why a decision was not made from the store's counters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The store failed, and this node decided by `on_failure`.
    DecidedLocally,
    /// The store failed, and a rule refuses without it.
    Unavailable,
    /// The store is overloaded, or the request exceeds what may be admitted during a fault.
    TemporarilyUnavailable,
}

/// The state of one decision.
pub struct Execution<'e, 'a> {
    pub(super) gate: &'e Gate,
    pub(super) active: &'a ActivePolicy,
    pub(crate) evaluation: &'e mut Evaluation<'a>,
    pub(super) options: &'e Options,
    /// The clock of `options`, or the time if resolving the limits has already read it.
    pub(super) clock: ClockMode,
    latency_sample: Option<LatencySample>,
    /// Whether every enforced limit so far had capacity.
    pub(super) is_admitted: bool,
    pub(super) fault: Option<Fault>,
    pub(super) pending_hold: Option<Box<PendingHold>>,
    /// Until the decision is final, it releases any slots if the caller is cancelled.
    pub(crate) hold: Hold,
    shared_reply: Option<crate::store::Applying>,
    /// With the index of each one's rule.
    shadow_replies: Vec<(u32, Reply)>,
    commit_ack: Option<CommitAck>,
}

#[inline(always)]
fn is_local(entry: &LimitEntry) -> bool {
    entry.scope == Scope::Enforced && !entry.is_shared
}

#[inline(always)]
fn is_shared(entry: &LimitEntry) -> bool {
    entry.scope == Scope::Enforced && entry.is_shared
}

impl Gate {
    /// Returns whether the resolved limits need the shared store or a commit of the audit log.
    #[inline(always)]
    pub(crate) fn may_wait(&self, evaluation: &Evaluation<'_>) -> bool {
        let features = evaluation.features;
        features.intersects(Features::SHARED)
            || (features.intersects(Features::AUDIT_ALL) && self.0.extensions.audit_sink.is_some())
    }
}

impl<'e, 'a> Execution<'e, 'a> {
    #[inline(always)]
    pub(crate) fn new(
        gate: &'e Gate,
        active: &'a ActivePolicy,
        evaluation: &'e mut Evaluation<'a>,
        options: &'e Options,
    ) -> Self {
        Self {
            gate,
            active,
            evaluation,
            options,
            clock: options.clock,
            latency_sample: gate.0.extensions.timing.start_sample(),
            is_admitted: true,
            fault: None,
            pending_hold: None,
            hold: Hold::default(),
            shared_reply: None,
            shadow_replies: Vec::new(),
            commit_ack: None,
        }
    }

    #[inline(always)]
    pub(super) fn policy(&self) -> &'a Policy {
        &self.active.policy
    }

    /// Makes the decision.
    #[inline(always)]
    pub async fn run(&mut self) -> Decision {
        if !self.try_resolve_limits() {
            Box::pin(self.resolve_limits()).await;
        }
        match self.try_complete() {
            Some(decision) => decision,
            None => self.resume().await,
        }
    }

    /// Resolves the limits if that needs no subject lookup, and returns whether it did.
    #[inline(always)]
    pub fn try_resolve_limits(&mut self) -> bool {
        self.gate.try_resolve_limits(self.active, self.evaluation, self.options, &mut self.clock)
    }

    pub(super) async fn resolve_limits(&mut self) {
        self.clock = self.options.clock;
        let lookups = self.gate.start_subject_lookups(self.evaluation);
        lookups.resolve_limits(self.gate, self.evaluation, self.options).await;
    }

    /// Makes a decision whose limits are resolved and that cannot [wait](Gate::may_wait).
    #[inline(always)]
    pub fn complete_now(&mut self) -> Decision {
        self.try_complete().unwrap_or_else(|| self.resume_now())
    }

    #[inline(never)]
    fn resume_now(&mut self) -> Decision {
        poll_once(self.resume()).expect("a decision in memory has nothing to wait for")
    }

    /// Charges the resolved limits, and returns the decision unless it needs [`resume`](Self::resume).
    pub(super) fn try_complete(&mut self) -> Option<Decision> {
        self.start_charges();
        let features = self.evaluation.features;
        let has_more_steps = self.shared_reply.is_some()
            || self.pending_hold.is_some()
            || features.intersects(Features::SHADOW | Features::UNKNOWN_PLAN | Features::AUDIT_ALL)
            || (features.intersects(Features::BAN) && !self.is_admitted);
        if has_more_steps {
            return None;
        }
        let decision = self.log_decision();
        self.notify_observers(&decision);
        Some(decision)
    }

    pub(super) async fn resume(&mut self) -> Decision {
        self.await_charges().await;
        let mut decision = self.decide().await;
        self.finish(&mut decision).await;
        decision
    }

    /// Charges the local limits, and sends the shared ones to the store.
    #[inline(always)]
    pub(super) fn start_charges(&mut self) {
        let features = self.evaluation.features;
        if self.evaluation.is_denied || self.evaluation.limits.is_empty() {
            return;
        }
        let may_hold = features.intersects(Features::HOLD) || self.evaluation.hold_for_ms.is_some();
        if !may_hold && !features.intersects(Features::SHARED | Features::SHADOW) {
            // Every limit is in the transaction, so it needs no copy of them.
            self.is_admitted = self.gate.0.memory.transact(&mut self.evaluation.limits, self.clock);
            self.evaluation.is_fully_charged = self.is_admitted;
            return;
        }
        if may_hold {
            self.prepare_hold();
        }
        if features.intersects(Features::LOCAL) {
            self.is_admitted = self.charge_in_memory(is_local);
        }
        if features.intersects(Features::SHARED) {
            self.start_shared_charges();
        }
    }

    /// Returns whether its local charges are refunded if the store refuses its shared ones.
    pub(super) fn has_tentative_charges(&self) -> bool {
        self.shared_reply.is_some() && self.evaluation.features.intersects(Features::LOCAL)
    }

    /// Returns whether its local limits have capacity now. It charges nothing.
    pub(super) fn has_local_capacity(&self) -> bool {
        all_fit(&self.gate.0.memory.apply_now(&build_dry_runs(self.evaluation, is_local)))
    }

    /// Charges the selected limits in memory, and returns whether they all fit.
    #[inline(never)]
    fn charge_in_memory(&mut self, is_selected: impl Fn(&LimitEntry) -> bool + Copy) -> bool {
        let hold = self.pending_hold.as_deref();
        let charges = build_charges(self.evaluation, is_selected, hold);
        let verdicts = self.gate.0.memory.apply_operations(&charges, self.clock);
        drop(charges);
        self.evaluation.set_verdicts(is_selected, &verdicts);
        all_fit(&verdicts)
    }

    #[inline(never)]
    fn start_shared_charges(&mut self) {
        if !self.is_admitted {
            return self.add_known_refusals();
        }
        match self.send_charges(is_shared, true) {
            Reply::Ready(verdicts) => self.handle_shared_reply(Ok(&verdicts)),
            Reply::Pending(reply) => self.shared_reply = Some(reply),
        }
    }

    /// Sends the selected limits to the shared store, as charges or else as a dry run.
    #[inline(always)]
    fn send_charges(
        &self,
        is_selected: impl Fn(&LimitEntry) -> bool + Copy,
        is_charge: bool,
    ) -> Reply {
        let operations = if is_charge {
            build_charges(self.evaluation, is_selected, self.pending_hold.as_deref())
        } else {
            build_dry_runs(self.evaluation, is_selected)
        };
        let mut modes = SmallVec::<_, 8>::new();
        for entry in self.evaluation.select_limits(is_selected) {
            let rule = entry.rule;
            modes.push(ChargeMode {
                // An override can give a leased rule a limit that cannot be leased.
                is_leased: rule.engine == Engine::Leased && entry.algorithm().can_be_leased(),
                on_failure: match entry.scope {
                    Scope::Shadow => OnFailure::Refuse,
                    _ => self.policy().on_failure(rule),
                },
            });
        }
        // A hold's markers belong to no rule, and refuse nothing.
        modes.resize(
            operations.len(),
            ChargeMode { is_leased: false, on_failure: OnFailure::Allow },
        );
        match &self.gate.0.shared {
            Some(store) if !operations.is_empty() => {
                store.decide(&operations, &modes, self.options.deadline)
            }
            _ => Reply::Ready(Verdicts::new()),
        }
    }

    /// After a local refusal, fills in the shared limits that are known to refuse too, as they may have
    /// the longer retry time.
    fn add_known_refusals(&mut self) {
        let Some(store) = self.gate.fallback_store() else { return };
        for entry in self.evaluation.limits.iter_mut().filter(|entry| is_shared(entry)) {
            entry.verdict = store.known_refusal(&entry.operation);
        }
    }

    fn handle_shared_reply(&mut self, reply: Result<&[Verdict], &StoreError>) {
        self.is_admitted = reply.is_ok_and(all_fit);
        self.fault = match reply {
            Ok(verdicts) => {
                self.evaluation.set_verdicts(is_shared, verdicts);
                verdicts.iter().any(|verdict| verdict.degraded).then_some(Fault::DecidedLocally)
            }
            Err(error) if error.is_overloaded() => Some(Fault::TemporarilyUnavailable),
            Err(_) => Some(Fault::Unavailable),
        };
        if !self.is_admitted && self.evaluation.features.intersects(Features::LOCAL) {
            let verdicts = self.gate.0.memory.apply_now(&self.build_refunds(is_local));
            self.evaluation.set_verdicts(is_local, &verdicts);
        }
    }

    /// Returns the operations that undo the selected limits' charges, and remove their markers.
    fn build_refunds(&self, is_selected: impl Fn(&LimitEntry) -> bool + Copy) -> Operations<'_> {
        let mut operations =
            build_charges(self.evaluation, is_selected, self.pending_hold.as_deref());
        let mut limits = self.evaluation.select_limits(is_selected);
        for operation in &mut operations {
            operation.action = match limits.next().map(|entry| entry.verdict) {
                Some(Some(verdict)) if verdict.fit == Fit::Now => operation.action.undo(&verdict),
                Some(_) => Action::Look(0),
                None => Action::Reset,
            };
        }
        operations
    }

    /// Awaits the shared store's reply, and starts the shadow rules.
    #[inline]
    pub(super) async fn await_charges(&mut self) {
        // Time may have passed since the limits were resolved.
        self.clock = self.options.clock;
        if let Some(reply) = self.shared_reply.take() {
            self.handle_shared_reply(reply.await.as_deref());
        }
        if self.evaluation.features.intersects(Features::UNKNOWN_PLAN) {
            Box::pin(self.limit_unknown_plans()).await;
        }
        if self.evaluation.features.intersects(Features::SHADOW) && !self.evaluation.is_denied {
            self.start_shadow_rules();
        }
    }

    /// Each shadow rule is a transaction of its own, as it must not stop the other rules. It is charged
    /// only if they were.
    fn start_shadow_rules(&mut self) {
        for rule_index in 0..self.evaluation.rules.len() as u32 {
            let view = self.evaluation.get_rule(rule_index as usize);
            let is_selected = |entry: &LimitEntry| entry.rule_index == rule_index;
            match (view.rule().is_shadow(), view.is_shared()) {
                (true, false) if self.is_admitted => _ = self.charge_in_memory(is_selected),
                (true, false) => {
                    let verdicts =
                        self.gate.0.memory.apply_now(&build_dry_runs(self.evaluation, is_selected));
                    self.evaluation.set_verdicts(is_selected, &verdicts);
                }
                (true, true) if self.fault.is_none() => {
                    let reply = self.send_charges(is_selected, self.is_admitted);
                    self.shadow_replies.push((rule_index, reply));
                }
                _ => {}
            }
        }
    }

    /// Awaits the shadow rules, counts any violations, makes the decision and sends it to the audit log.
    #[inline]
    pub(super) async fn decide(&mut self) -> Decision {
        while let Some((rule_index, reply)) = self.shadow_replies.pop() {
            let verdicts = reply.into_result().await.unwrap_or_default();
            self.evaluation.set_verdicts(|entry| entry.rule_index == rule_index, &verdicts);
        }
        let is_violation = !self.is_admitted
            && self.fault.is_none()
            && self.options.hold_mode != HoldMode::Waiting;
        if is_violation && self.evaluation.features.intersects(Features::BAN) {
            Box::pin(self.record_violations()).await;
        }
        self.log_decision()
    }

    #[inline(always)]
    fn log_decision(&mut self) -> Decision {
        let mut decision = match self.fault {
            _ if self.evaluation.is_denied => Decision::refused(Reason::Denied, 0),
            None | Some(Fault::DecidedLocally) => self.evaluation.to_decision(),
            Some(Fault::Unavailable) => Decision::refused(Reason::Unavailable, 0),
            Some(Fault::TemporarilyUnavailable) => {
                Decision::refused(Reason::Unavailable, DEGRADED_RETRY_MS)
            }
        };
        if self.fault.is_some() {
            decision.mark_degraded();
        }
        if let Some(sink) = &self.gate.0.extensions.audit_sink
            && (!decision.is_allowed() || self.evaluation.features.intersects(Features::AUDIT_ALL))
        {
            self.commit_ack = sink.record_decision(&self.to_observation(&decision));
        }
        decision
    }

    /// Awaits the audit log if necessary, opens any hold, and notifies the observers.
    #[inline]
    pub(super) async fn finish(&mut self, decision: &mut Decision) {
        if let Some(commit_ack) = self.commit_ack.take() {
            // A proxy that times out may let the request through, so a refusal must arrive in time.
            let deadline = self.options.deadline.filter(|_| !decision.is_allowed());
            if with_deadline(deadline, commit_ack).await == Some(false) {
                if decision.is_allowed() {
                    Box::pin(self.roll_back_charges()).await;
                }
                *decision = Decision::refused(Reason::Unavailable, 0);
            }
        }
        if self.pending_hold.is_some() {
            Box::pin(self.open_hold(decision)).await;
        }
        self.notify_observers(decision);
    }

    #[inline(always)]
    fn notify_observers(&self, decision: &Decision) {
        for observer in &self.gate.0.extensions.observers {
            observer.observe(&self.to_observation(decision));
        }
    }

    #[inline(always)]
    pub(super) fn to_observation<'o>(&'o self, decision: &'o Decision) -> Observation<'o> {
        Observation {
            gate: self.gate,
            policy: self.policy(),
            evaluation: self.evaluation,
            decision,
            latency_sample: self.latency_sample.as_ref(),
        }
    }

    /// Refunds an admission that has to be refused after all.
    pub(super) async fn roll_back_charges(&mut self) {
        for is_shared in [false, true] {
            let is_selected = |entry: &LimitEntry| {
                entry.is_shared == is_shared && self.evaluation.was_charged(entry)
            };
            let reply = self.gate.apply_or_defer(is_shared, &self.build_refunds(is_selected));
            await_or_detach(self.options.deadline, reply).await;
        }
    }
}
