//! Decides on one Envoy request: applies its refunds, and then its charges as one decision.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use smallvec::SmallVec;
use tidegate::internal::{ProxyCheck, ProxyOptions};
use tidegate::policy::Rule;
use tidegate::{CheckError, Decision, Gate, Reason};
use tidegate_rls::{Code, DescriptorStatus, QuotaMode, RateLimitRequest, RateLimitResponse};

use super::descriptor::{self, RequestError, ResolvedDescriptor, ResolvedDescriptors};
use super::quota_group::GroupId;
use super::{Envoy, metadata, status};

/// Indices into the request's list of descriptors.
type Indices = SmallVec<usize, 2>;

pub struct EnvoyDecision {
    pub response: RateLimitResponse,
    /// `None` if the request only refunds, or the store did not answer a `CONSUME`.
    pub decision: Option<Decision>,
    /// Whether the domain has one of Envoy's files.
    pub has_file: bool,
}

impl Envoy {
    /// Decides on `request`. A store that has not responded by `deadline` counts as unavailable.
    pub(super) async fn decide(
        &self,
        request: &RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<EnvoyDecision, RequestError> {
        let domains = self.domains.load();
        // With only Envoy's files configured, other domains are unlimited; the built-in rules do
        // not apply.
        let uses_rules =
            domains.is_empty() || self.has_own_rules.load(Relaxed) || self.state.gate.has_changes();
        let mode = descriptor::read_quota_mode(request)?;
        let native_gate = uses_rules.then_some(&self.state.gate);
        let descriptors = descriptor::resolve_descriptors(request, &domains, native_gate)?;
        let statuses = descriptors.iter().map(status::build_uncounted_status).collect();
        let mut request_state =
            RequestState { gate: &self.state.gate, mode, deadline, descriptors, statuses };

        if request_state.descriptors.iter().any(|descriptor| descriptor.is_refund) {
            Box::pin(request_state.apply_refunds()).await?;
        }
        let mut indices = request_state.find_counted(|descriptor| !descriptor.is_refund);
        let decision = if request_state.descriptors.iter().all(|descriptor| descriptor.is_refund) {
            None
        } else if mode == QuotaMode::Consume {
            Box::pin(request_state.consume(&mut indices)).await?
        } else {
            let mut decision = request_state.evaluate(&mut indices).await?;
            if mode == QuotaMode::Default
                && request_state.descriptors.iter().any(|descriptor| descriptor.may_be_late_charge)
                && self.charges_refused_costs.load(Relaxed)
                && let Some(first_decision) = &mut decision
            {
                Box::pin(request_state.charge_refused_costs(&indices, first_decision)).await?;
            }
            decision
        };

        let is_allowed = decision.as_ref().is_none_or(Decision::is_allowed);
        let response = RateLimitResponse {
            overall_code: if is_allowed { Code::Ok } else { Code::OverLimit }.into(),
            dynamic_metadata: request_state.build_metadata(&request.domain),
            statuses: request_state.statuses,
            quota_mode: request.quota_mode,
            ..Default::default()
        };
        Ok(EnvoyDecision { response, decision, has_file: domains.tree(&request.domain).is_some() })
    }
}

/// A request's descriptors and their current statuses.
struct RequestState<'a> {
    gate: &'a Gate,
    mode: QuotaMode,
    deadline: Option<Instant>,
    descriptors: ResolvedDescriptors<'a>,
    statuses: Vec<DescriptorStatus>,
}

impl<'a> RequestState<'a> {
    /// Returns the indices of the descriptors that have a limit and satisfy `predicate`.
    fn find_counted(&self, predicate: impl Fn(&ResolvedDescriptor<'_>) -> bool) -> Indices {
        let is_selected = |descriptor: &ResolvedDescriptor<'_>| {
            descriptor.item().is_some() && predicate(descriptor)
        };
        (0..self.descriptors.len()).filter(|&index| is_selected(&self.descriptors[index])).collect()
    }

    fn collect_items(&self, indices: &[usize]) -> SmallVec<ProxyCheck<'_>, 2> {
        indices.iter().filter_map(|&index| self.descriptors[index].item()).collect()
    }

    fn is_over_limit(&self, index: usize) -> bool {
        self.statuses[index].code() == Code::OverLimit
    }

    fn remaining_time(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Applies the refunds. A slow or failing store is not an error.
    async fn apply_refunds(&mut self) -> Result<(), RequestError> {
        let indices = self.find_counted(|descriptor| descriptor.is_refund);
        let refunding = async { self.gate.refund_for_proxy(&self.collect_items(&indices)).await };
        let refunded = match self.deadline {
            Some(deadline) => {
                tokio::time::timeout_at(deadline.into(), refunding).await.unwrap_or(Ok(()))
            }
            None => refunding.await,
        };
        if let Some(error) = refunded.err().filter(|error| !error.is_transient()) {
            return Err(to_rejection(&indices, &error));
        }
        indices.iter().for_each(|&index| self.descriptors[index].clear_cost());
        self.decide_once(&indices).await.map(drop)
    }

    /// Charges the descriptors at `indices` unconditionally, and reports their state afterwards.
    async fn consume(&mut self, indices: &mut Indices) -> Result<Option<Decision>, RequestError> {
        let charged =
            self.gate.charge_for_proxy(&self.collect_items(indices), self.remaining_time()).await;
        charged.map_err(|error| to_rejection(indices, &error))?;
        indices.iter().for_each(|&index| self.descriptors[index].clear_cost());
        self.evaluate(indices).await
    }

    /// Decides on the descriptors at `indices`. If only quota groups refuse and another has capacity,
    /// removes the exhausted groups from `indices` and decides again.
    async fn evaluate(&mut self, indices: &mut Indices) -> Result<Option<Decision>, RequestError> {
        if self.mode != QuotaMode::Consume
            && self.descriptors.iter().any(|descriptor| descriptor.overridden.is_some())
            && let Some(refusal) = Box::pin(self.check_overridden()).await
        {
            return Ok(Some(refusal));
        }
        loop {
            let decision = self.decide_once(indices).await?;
            let Some(reason) = decision.as_ref().and_then(Decision::reason) else {
                return Ok(decision);
            };
            if !indices.iter().any(|&index| self.is_over_limit(index)) {
                // The reasons `denied` and `unavailable` apply to every descriptor of the request.
                indices.iter().for_each(|&index| self.statuses[index].set_code(Code::OverLimit));
                return Ok(decision);
            }
            let exhausted_groups = self.find_exhausted_groups();
            let is_available = |&index: &usize| {
                self.descriptors[index]
                    .quota_group
                    .is_none_or(|group| !exhausted_groups.contains(&group))
            };
            let available: Indices = indices.iter().copied().filter(is_available).collect();
            let can_fail_over = matches!(reason, Reason::Limit | Reason::Never)
                && available.iter().all(|&index| !self.is_over_limit(index))
                && available.iter().any(|&index| self.descriptors[index].quota_group.is_some());
            if !can_fail_over {
                return Ok(decision);
            }
            *indices = available;
        }
    }

    fn find_exhausted_groups(&self) -> HashSet<GroupId<'a>> {
        let over_limit = (0..self.descriptors.len()).filter(|&index| self.is_over_limit(index));
        over_limit.filter_map(|index| self.descriptors[index].quota_group).collect()
    }

    /// Charges each cost that may report finished work and that `decision`, which was made on the
    /// descriptors at `decided`, did not charge. Updates the statuses and `decision` to include the debt.
    async fn charge_refused_costs(
        &mut self,
        decided: &[usize],
        decision: &mut Decision,
    ) -> Result<(), RequestError> {
        // A denied client must not be able to drain the limits that it shares with others.
        if decision.reason() == Some(Reason::Denied) {
            return Ok(());
        }
        let is_charged = |index: usize| decision.is_allowed() && decided.contains(&index);
        // An admission does not charge a shadow rule that it exceeds.
        let exceeded_shadows: HashSet<_> = (decision.limits().iter())
            .filter(|limit| limit.is_shadow && !limit.decision.is_allowed())
            .map(|limit| (decided[limit.check], limit.decision.rule()))
            .collect();
        let mut indices = self.find_counted(|descriptor| descriptor.may_be_late_charge);
        indices.retain(|index| !is_charged(*index) || !exceeded_shadows.is_empty());
        if indices.is_empty() {
            return Ok(());
        }
        let is_selected = |position: usize, rule: &Rule| {
            let index = indices[position];
            !is_charged(index) || exceeded_shadows.contains(&(index, Some(rule.name())))
        };
        let items = self.collect_items(&indices);
        let charged =
            self.gate.overdraw_for_proxy(&items, is_selected, self.remaining_time()).await;
        drop(items);
        charged.map_err(|error| to_rejection(&indices, &error))?;
        if matches!(decision.reason(), Some(Reason::Limit | Reason::Never | Reason::Banned)) {
            self.update_refusal(decided, decision).await?;
        }
        Ok(())
    }

    /// Recomputes a refusal after its costs were charged. With the earlier retry time, each retry
    /// would come too soon and be charged again.
    async fn update_refusal(
        &mut self,
        indices: &[usize],
        refusal: &mut Decision,
    ) -> Result<(), RequestError> {
        let preview =
            self.gate.preview_for_proxy(&self.collect_items(indices), self.remaining_time()).await;
        if let Some(preview) = preview.map_err(|error| to_rejection(indices, &error))?
            && !preview.is_allowed()
        {
            let codes: Vec<_> = self.statuses.iter().map(|status| status.code).collect();
            self.record_statuses(indices, &preview);
            self.statuses.iter_mut().zip(codes).for_each(|(status, code)| status.code = code);
            *refusal = preview;
        }
        Ok(())
    }

    /// Returns the refusal for an overridden descriptor that is denied or banned. An override
    /// replaces only limits.
    async fn check_overridden(&mut self) -> Option<Decision> {
        for (index, descriptor) in
            self.descriptors.iter().enumerate().filter(|(_, descriptor)| !descriptor.is_refund)
        {
            let Some(check) = &descriptor.overridden else { continue };
            // The replaced limits may lack attributes or be exhausted, so other outcomes are
            // ignored.
            if let Ok(decision) = self
                .gate
                .check_for_proxy(
                    &[ProxyCheck::Check(check)],
                    tidegate::internal::ProxyOptions::default().timeout(self.remaining_time()),
                )
                .await
                && matches!(decision.reason(), Some(Reason::Denied | Reason::Banned))
            {
                self.statuses[index].set_code(Code::OverLimit);
                return Some(decision);
            }
        }
        None
    }

    /// Makes one decision on the descriptors at `indices`, and records their statuses. Returns `None`
    /// if the store does not answer in `CONSUME` mode, where there is nothing to admit or refuse.
    async fn decide_once(&mut self, indices: &[usize]) -> Result<Option<Decision>, RequestError> {
        let items = self.collect_items(indices);
        let timeout = self.remaining_time();
        let result = if self.mode == QuotaMode::Consume {
            Box::pin(self.gate.preview_for_proxy(&items, timeout)).await
        } else {
            let options = ProxyOptions::default()
                .timeout(timeout)
                .dry_run(self.mode == QuotaMode::Check)
                .enforce_zero_limits(true);
            self.gate.check_for_proxy(&items, options).await.map(Some)
        };
        drop(items);
        let decision = result.map_err(|error| to_rejection(indices, &error))?;
        if let Some(decision) = &decision {
            self.record_statuses(indices, decision);
        }
        Ok(decision)
    }

    fn record_statuses(&mut self, indices: &[usize], decision: &Decision) {
        for limits in decision.limits().chunk_by(|a, b| a.check == b.check) {
            let index = indices[limits[0].check];
            if let Some(status) =
                status::build_limit_status(&self.descriptors[index], limits, decision)
            {
                self.statuses[index] = status;
            }
        }
    }

    /// Builds the dynamic metadata from the descriptors that passed and are in no exhausted group.
    fn build_metadata(&self, domain: &str) -> Option<prost_types::Struct> {
        let has_groups = self.descriptors.iter().any(|descriptor| descriptor.quota_group.is_some());
        let exhausted_groups = has_groups.then(|| self.find_exhausted_groups());
        let is_exhausted = |descriptor: &ResolvedDescriptor<'_>| {
            let groups = exhausted_groups.as_ref();
            groups.is_some_and(|groups| groups.contains(&GroupId::from_entries(descriptor.entries)))
        };
        let passed = (self.descriptors.iter().enumerate())
            .filter(|&(index, descriptor)| !self.is_over_limit(index) && !is_exhausted(descriptor))
            .map(|(_, descriptor)| descriptor);
        metadata::build_dynamic_metadata(domain, passed, has_groups)
    }
}

fn to_rejection(indices: &[usize], error: &CheckError) -> RequestError {
    RequestError::rejected(indices[error.index()], error)
}
