//! The framework-independent middleware, and the context that it leaves for `#[rate_limit]` in handlers.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::body::settlement_from_head;
use super::extract::AttributeExtractor;
use super::headers::Headers;
use super::{HttpRequest, RateLimited};
use crate::attribute_slot::Slot;
use crate::check::Check;
use crate::decision::Decision;
use crate::gate::{Execution, Gate, Hold, HoldMode, Options};
use crate::policy::{DEFAULT_HOLD_MS, Evaluation, EvaluationArena, Networks, Policy, RuleName};

pub type ComputeAttribute = Arc<dyn Fn(&dyn HttpRequest) -> Option<String> + Send + Sync>;
pub type BuildRefusal = Arc<dyn Fn(&RateLimited) -> http::Response<Bytes> + Send + Sync>;

/// The settings and callbacks that the application gives in code.
#[derive(Clone, Default)]
pub struct MiddlewareOptions {
    /// Whether the peer is a proxy that describes a request, and never reports how it ended.
    pub is_for_proxy: bool,
    /// Whether every request opens a hold.
    pub always_holds: bool,
    pub trusted_proxies: Option<Networks>,
    pub attributes: Vec<(String, ComputeAttribute)>,
    pub build_refusal: Option<BuildRefusal>,
}

#[derive(Clone)]
pub struct Middleware {
    pub gate: Gate,
    /// Whether `#[rate_limit]` in inner handlers uses `gate`. It is false for `RateLimit::by`, whose gate
    /// is private.
    pub shares_gate: bool,
    pub options: MiddlewareOptions,
}

/// The state of an admitted request.
pub struct RequestContext {
    pub middleware: Arc<Middleware>,
    /// The cost that each rule has charged.
    pub charges: SmallVec<(RuleName, u64), 3>,
    /// The response headers of the tightest limit so far.
    pub headers: RefCell<Headers>,
    /// It is settled when the response ends, unless the handler takes it.
    pub hold: Cell<Hold>,
}

scoped_tls::scoped_thread_local! {
    /// It is set while the inner service's future is polled. Unlike a request extension, this allocates
    /// nothing and reaches functions that see no request.
    pub static REQUEST_CONTEXT: RequestContext
}

impl Middleware {
    /// Decides on `request` if there is nothing to wait for. Otherwise it returns `None`, and has charged
    /// nothing. A boxed future would cost as much as the decision.
    #[inline(always)]
    pub fn try_admit(
        self: &Arc<Self>,
        request: &impl HttpRequest,
    ) -> Option<Result<RequestContext, RateLimited>> {
        let gate = &self.gate;
        let active = gate.load_policy();
        let policy = &*active.policy;
        if self.always_waits(policy) {
            return None;
        }
        let extractor = AttributeExtractor::new(policy, Some(&self.options), request);
        let mut check = Check::new();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        if let Err(rejection) = self.evaluate(policy, &extractor, &mut check, &mut evaluation) {
            return Some(Err(rejection));
        }
        let mut execution = Execution::new(gate, &active, &mut evaluation, self.get_gate_options());
        if !execution.try_resolve_limits() || gate.may_wait(execution.evaluation) {
            return None;
        }
        let decision = execution.complete_now();
        Some(self.create_context(policy, &mut execution, decision))
    }

    /// Returns whether [`try_admit`](Self::try_admit) returns `None` before it reads the request.
    #[inline(always)]
    fn always_waits(&self, policy: &Policy) -> bool {
        self.gate.has_shared_store()
            || self.gate.extensions().tracer.is_some()
            || policy.identification().token_verifier().is_some()
    }

    /// Decides on `request`. Except for a proxy, it is called after [`try_admit`](Self::try_admit).
    pub async fn admit(
        self: &Arc<Self>,
        request: &impl HttpRequest,
    ) -> Result<RequestContext, RateLimited> {
        let gate = &self.gate;
        let active = gate.load_policy();
        let policy = &*active.policy;
        let mut extractor = AttributeExtractor::new(policy, Some(&self.options), request);
        extractor.is_repeated = !self.options.is_for_proxy && !self.always_waits(policy);
        extractor.verify_token().await;
        let mut check = Check::new();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        self.evaluate(policy, &extractor, &mut check, &mut evaluation)?;
        let mut execution = Execution::new(gate, &active, &mut evaluation, self.get_gate_options());
        let decision = match &gate.extensions().tracer {
            Some(tracer) => {
                let work = Box::pin(execution.run());
                let traced = tracer.join_trace(&|name| request.header_line(name, 0), work);
                traced.await
            }
            None => execution.run().await,
        };
        self.create_context(policy, &mut execution, decision)
    }

    #[inline(always)]
    fn get_gate_options(&self) -> &'static Options {
        const FOR_PROXY: Options = Options { hold_mode: HoldMode::Disabled, ..Options::MIDDLEWARE };
        if self.options.is_for_proxy { &FOR_PROXY } else { &Options::MIDDLEWARE }
    }

    #[inline(always)]
    fn evaluate<'a, 'c: 'a>(
        &self,
        policy: &'a Policy,
        extractor: &'c AttributeExtractor<'_, impl HttpRequest>,
        check: &'a mut Check<'c>,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), RateLimited> {
        if !policy.is_enabled() {
            return Ok(());
        }
        evaluation.has_detail = policy.sends_ietf_headers();
        evaluation.hold_for_ms = self.options.always_holds.then_some(DEFAULT_HOLD_MS);
        // A tenant's plan applies under every rule.
        let needs_tenant = self.gate.has_subjects_in(Slot::Tenant);
        let result = extractor
            .extract_attributes(check, needs_tenant.then_some("tenant"))
            .and_then(|()| Ok(policy.evaluate(check, 0, evaluation)?));
        result.map_err(|rejection| rejection.with_builder_of(Some(&self.options)))
    }

    #[inline(always)]
    fn create_context(
        self: &Arc<Self>,
        policy: &Policy,
        execution: &mut Execution<'_, '_>,
        decision: Decision,
    ) -> Result<RequestContext, RateLimited> {
        let headers = to_headers_or_rejection(policy, Some(&self.options), decision)?;
        let mut charges = SmallVec::new();
        for matched in &execution.evaluation.rules {
            charges.push((matched.rule.name, matched.cost));
        }
        let hold = std::mem::take(&mut execution.hold).into();
        Ok(RequestContext { middleware: self.clone(), charges, headers: headers.into(), hold })
    }
}

#[inline(always)]
pub fn to_headers_or_rejection(
    policy: &Policy,
    options: Option<&MiddlewareOptions>,
    decision: Decision,
) -> Result<Headers, RateLimited> {
    if decision.is_allowed() {
        Ok(Headers::new(policy, decision))
    } else {
        Err(RateLimited::from_refusal(policy, decision).with_builder_of(options))
    }
}

/// Takes the hold of the request that this task serves, for its handler.
pub fn take_hold() -> Result<Hold, RateLimited> {
    let take_from_context = |context: &RequestContext| {
        let hold = context.hold.take();
        let was_charged_without_hold = hold.is_empty()
            && !context.middleware.options.always_holds
            && !context.charges.is_empty();
        if was_charged_without_hold { Hold::unopened() } else { hold }
    };
    REQUEST_CONTEXT.is_set().then(|| REQUEST_CONTEXT.with(take_from_context)).ok_or_else(|| {
        RateLimited::misconfigured(
            "a handler that takes a `Hold` must be behind the rate limit's middleware",
        )
    })
}

impl RequestContext {
    /// Returns the hold, with the response's `status` and headers recorded in it.
    #[inline]
    pub fn take_hold(&self, status: u16, get_header: impl Fn(&str) -> Option<Vec<u8>>) -> Hold {
        let mut hold = self.hold.take();
        if hold.needs_status() {
            hold.record(settlement_from_head(status, get_header));
        }
        hold
    }

    #[inline]
    pub fn delay(&self) -> Duration {
        self.headers.borrow().decision.delay()
    }

    /// Sleeps for a leaky bucket's delay.
    pub async fn wait_for_delay(self) -> Self {
        let delay = self.delay();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        self
    }
}
