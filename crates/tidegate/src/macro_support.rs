//! What `#[rate_limit]` expands to. Only [`Gate::install`] is for direct use.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tidegate_limit::{Algorithm, Limit};

use crate::check::Check;
use crate::decision::Decision;
use crate::error::Invalid;
use crate::gate::{Execution, Gate, Hold, Options};
use crate::http::extract::AttributeExtractor;
use crate::http::middleware::{
    Middleware, MiddlewareOptions, REQUEST_CONTEXT, RequestContext, to_headers_or_rejection,
};
use crate::http::{Caller, RateLimited, RejectionKind};
use crate::key::{Key, KeyText};
use crate::policy::{
    By, Engine, Evaluation, EvaluationArena, Missing, Policy, Rule, strip_ipv6_prefix,
};

const MAX_FUNCTION_NAME_BYTES: usize = 240;

static INSTALLED_GATE: OnceLock<Gate> = OnceLock::new();

impl Gate {
    /// Makes this the gate of every `#[rate_limit]` that has no other.
    ///
    /// # Errors
    ///
    /// Fails if a gate is already installed, or if a `#[rate_limit]` function has already run without
    /// one and so counts in memory.
    pub fn install(&self) -> Result<(), Invalid> {
        INSTALLED_GATE.set(self.clone()).map_err(|_| {
            Invalid::new(
                "a gate is in use already; install one once, before any #[rate_limit] function runs",
            )
        })
    }
}

/// The options of one attribute, which the macro has validated.
pub struct AttributeConfig {
    pub limits: &'static [&'static str],
    pub algorithm: Algorithm,
    pub name: Option<&'static str>,
    /// A rule of the policy, instead of `limits`.
    pub rule: Option<&'static str>,
    pub by: &'static [&'static str],
    pub missing: Missing,
    pub engine: Engine,
    /// The rule of `limits`.
    pub built: OnceLock<Rule>,
}

/// An attribute's key and cost in one call of its function.
pub struct AttributeArgs {
    pub mark: &'static AttributeConfig,
    pub key: Option<KeyText>,
    /// `None` if it is negative or too large.
    pub cost: Option<u64>,
}

/// One call of an annotated function.
pub struct Invocation<'a> {
    /// The type name of an item inside the function.
    pub item: &'static str,
    pub gate: Option<&'a Gate>,
    pub caller: Option<&'a Caller>,
    pub uses: &'a [AttributeArgs],
}

/// The gate of an invocation, and the middleware that it runs behind.
struct Environment<'a> {
    gate: &'a Gate,
    middleware: Option<&'a Middleware>,
}

/// An admission's delay, and the hold that the function keeps while it runs.
type Admission = (Duration, Hold);

impl AttributeArgs {
    /// Writes the key in place, as moving text that was just written stalls the processor.
    #[inline(always)]
    pub fn set_key(&mut self, key: &(impl Key + ?Sized)) {
        key.write_text(self.key.insert(KeyText::default()));
    }
}

impl AttributeConfig {
    #[inline]
    fn get_own_rule(&self, item: &str, index: usize) -> &Rule {
        let build = || self.build_rule(item, index).expect("the macro has validated the attribute");
        self.built.get_or_init(build)
    }

    fn build_rule(&self, item: &str, index: usize) -> Result<Rule, Invalid> {
        let path =
            item.rsplit_once("::").map_or(item, |(path, _)| path).replace("::{{closure}}", "");
        let path =
            &path[path.ceil_char_boundary(path.len().saturating_sub(MAX_FUNCTION_NAME_BYTES))..];
        let default_name =
            if index == 0 { path.to_owned() } else { format!("{path}#{}", index + 1) };
        let limit = Limit::stack(self.limits, self.algorithm)?;
        let by = By::new(if self.by.is_empty() { &["key"] } else { self.by })?;
        let rule = Rule::new(self.name.unwrap_or(&default_name), by, limit)?;
        Ok(rule.missing(self.missing).engine(self.engine))
    }

    /// Returns whether the attribute's rule is evaluated against a check, and not given a finished key.
    #[inline(always)]
    fn needs_check(&self) -> bool {
        self.rule.is_some() || !self.by.is_empty()
    }
}

impl Invocation<'_> {
    /// Decides, and sleeps for any delay.
    #[inline]
    pub async fn enforce(self) -> Result<Hold, RateLimited> {
        let (delay, hold) = match self.try_decide(true)? {
            Some(admission) => admission,
            // It is boxed, so that the annotated function's future stays small.
            None => Box::pin(self.decide()).await?,
        };
        if !delay.is_zero() {
            Box::pin(tokio::time::sleep(delay)).await;
        }
        Ok(hold)
    }

    /// Like [`enforce`](Self::enforce), for a plain `fn`.
    #[inline]
    pub fn enforce_blocking(self) -> Result<Hold, RateLimited> {
        let (delay, hold) =
            self.try_decide(false)?.expect("the macro allows `by` only on an async fn");
        if !delay.is_zero() {
            std::thread::sleep(delay);
        }
        Ok(hold)
    }

    #[inline(always)]
    fn get_environment<'e>(&'e self, middleware: Option<&'e Middleware>) -> Environment<'e> {
        let shared_gate = middleware.filter(|middleware| middleware.shares_gate);
        let gate = self.gate.or(shared_gate.map(|middleware| &middleware.gate));
        let gate = gate.unwrap_or_else(|| INSTALLED_GATE.get_or_init(|| Gate::builder().build()));
        Environment { gate, middleware }
    }

    /// Decides if there is nothing to wait for. Otherwise it returns `None`, and has charged nothing.
    fn try_decide(&self, is_async: bool) -> Result<Option<Admission>, RateLimited> {
        if self.caller.is_some() {
            return Ok(None);
        }
        let middleware = get_current_middleware();
        let environment = self.get_environment(middleware.as_deref());
        let gate = environment.gate;
        let active = gate.load_policy();
        let policy = &*active.policy;
        let checks =
            self.build_checks(policy, None).map_err(|error| environment.decorate(error))?;
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        self.evaluate(policy, &environment, &checks, &mut evaluation)?;

        let options = &Options::MIDDLEWARE;
        let mut execution = Execution::new(gate, &active, &mut evaluation, options);
        if !execution.try_resolve_limits() {
            if is_async {
                return Ok(None);
            }
            let lookups = gate.start_subject_lookups(execution.evaluation);
            lookups.resolve_limits_now(gate, execution.evaluation, options);
        }
        if gate.may_wait(execution.evaluation) {
            return if is_async {
                Ok(None)
            } else {
                Err(create_blocking_error(execution.evaluation))
            };
        }
        let decision = execution.complete_now();
        environment.finish(policy, decision, std::mem::take(&mut execution.hold)).map(Some)
    }

    async fn decide(&self) -> Result<Admission, RateLimited> {
        let middleware = get_current_middleware();
        let environment = self.get_environment(middleware.as_deref());
        let active = environment.gate.load_policy();
        let policy = &*active.policy;
        let caller = self.caller.filter(|_| policy.is_enabled());
        let mut extractor =
            caller.map(|caller| AttributeExtractor::new(policy, environment.options(), caller));
        let mut request = None;
        if let Some(extractor) = &mut extractor {
            extractor.verify_token().await;
            (extractor
                .extract_attributes(request.insert(Check::new()), self.list_attribute_names()))
            .map_err(|error| environment.decorate(error))?;
        }
        let checks = self
            .build_checks(policy, request.as_ref())
            .map_err(|error| environment.decorate(error))?;
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        self.evaluate(policy, &environment, &checks, &mut evaluation)?;
        let mut execution =
            Execution::new(environment.gate, &active, &mut evaluation, &Options::MIDDLEWARE);
        let decision = execution.run().await;
        environment.finish(policy, decision, execution.hold)
    }

    /// Returns the attributes to extract besides those of the policy.
    fn list_attribute_names(&self) -> Vec<&'static str> {
        let mut names = vec!["method", "tenant"];
        for (index, AttributeArgs { mark: config, .. }) in self.uses.iter().enumerate() {
            if config.rule.is_none() && !config.by.is_empty() {
                names.extend(config.get_own_rule(self.item, index).attributes());
            }
        }
        names
    }

    /// Returns a check for each attribute that needs one.
    #[inline(always)]
    fn build_checks<'c>(
        &'c self,
        policy: &'c Policy,
        request: Option<&Check<'c>>,
    ) -> Result<Vec<Check<'c>>, RateLimited> {
        let mut checks = Vec::new();
        for args in self.uses.iter().filter(|args| args.mark.needs_check() && policy.is_enabled()) {
            checks.push(build_check(policy, args, request)?);
        }
        Ok(checks)
    }

    #[inline(always)]
    fn evaluate<'a>(
        &'a self,
        policy: &'a Policy,
        environment: &Environment<'_>,
        checks: &'a [Check<'a>],
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), RateLimited> {
        if !policy.is_enabled() {
            return Ok(());
        }
        evaluation.has_detail = policy.sends_ietf_headers();
        let mut checks = checks.iter();
        for (index, args) in self.uses.iter().enumerate() {
            let config = args.mark;
            let result = match config.needs_check().then(|| checks.next()).flatten() {
                Some(check) if config.rule.is_some() => policy.evaluate(check, 0, evaluation),
                Some(check) => {
                    let rule = config.get_own_rule(self.item, index);
                    policy.evaluate_external_rule(rule, check, evaluation)
                }
                None => {
                    let cost = get_cost(args).map_err(|error| environment.decorate(error))?;
                    let key = args.key.as_ref().map_or(&[][..], KeyText::as_bytes);
                    evaluation.push_rule(config.get_own_rule(self.item, index), key, cost);
                    Ok(())
                }
            };
            result.map_err(|error| environment.decorate(error.into()))?;
        }
        if environment
            .middleware
            .is_some_and(|middleware| middleware.gate.is_same_gate(environment.gate))
        {
            REQUEST_CONTEXT.with(|context| self.deduct_middleware_charges(context, evaluation));
        }
        Ok(())
    }

    /// Subtracts what the middleware has already charged under a rule of the policy. With a `key` of its
    /// own, the function charges another counter.
    fn deduct_middleware_charges(&self, context: &RequestContext, evaluation: &mut Evaluation<'_>) {
        evaluation.rules.retain_mut(|matched| {
            let rule = matched.rule;
            let mut uses =
                self.uses.iter().filter(|args| args.mark.rule == Some(rule.name())).peekable();
            let is_same_counter = uses.peek().is_some() && uses.all(|args| args.key.is_none());
            match context.charges.iter().find(|(name, _)| *name == rule.name) {
                Some(&(_, charged)) if is_same_counter => {
                    matched.cost = matched.cost.saturating_sub(charged);
                    matched.cost > 0
                }
                _ => true,
            }
        });
    }
}

impl Environment<'_> {
    #[inline(always)]
    fn options(&self) -> Option<&MiddlewareOptions> {
        self.middleware.map(|middleware| &middleware.options)
    }

    /// Makes `rejection` use the middleware's response callback.
    fn decorate(&self, rejection: RateLimited) -> RateLimited {
        rejection.with_builder_of(self.options())
    }

    /// Passes an admission's headers to the middleware, if they are the tightest so far.
    #[inline(always)]
    fn finish(
        &self,
        policy: &Policy,
        decision: Decision,
        mut hold: Hold,
    ) -> Result<Admission, RateLimited> {
        let delay = decision.delay();
        if self.middleware.is_none() && decision.is_allowed() {
            return Ok((delay, hold));
        }
        let headers = to_headers_or_rejection(policy, self.options(), decision)?;
        REQUEST_CONTEXT.with(|context| {
            // Only the middleware will see the response's status.
            if hold.needs_status() {
                hold.append(context.hold.take());
                context.hold.set(std::mem::take(&mut hold));
            }
            let mut tightest = context.headers.borrow_mut();
            if headers.decision.remaining() < tightest.decision.remaining() {
                *tightest = headers;
            }
        });
        Ok((delay, hold))
    }
}

#[inline(always)]
fn get_current_middleware() -> Option<Arc<Middleware>> {
    REQUEST_CONTEXT.is_set().then(|| REQUEST_CONTEXT.with(|context| context.middleware.clone()))
}

#[inline(always)]
fn get_cost(args: &AttributeArgs) -> Result<u64, RateLimited> {
    let message = "the cost must be a non-negative integer";
    args.cost.ok_or_else(|| RateLimited::new(RejectionKind::InvalidRequest, message))
}

/// For a rule of the policy, it assigns the key's parts to the attributes that the rule counts by.
fn build_check<'c>(
    policy: &'c Policy,
    args: &'c AttributeArgs,
    request: Option<&Check<'c>>,
) -> Result<Check<'c>, RateLimited> {
    let mut check = request.cloned().unwrap_or_default().cost(get_cost(args)?);
    let Some(name) = args.mark.rule else { return Ok(check) };
    let rule = (policy.require_rule(name))
        .map_err(|cause| RateLimited::misconfigured(format!("#[rate_limit]: {cause}")))?;
    if request.is_none() || args.key.is_some() {
        let iter_parts = || args.key.iter().flat_map(KeyText::parts);
        if iter_parts().count() != rule.counts_by().len() {
            let by = Vec::from_iter(rule.counts_by()).join(", ");
            return Err(RateLimited::misconfigured(format!(
                "#[rate_limit]: rule `{name}` counts by [{by}], so give `by`, or a `key` with a part for each"
            )));
        }
        for (attribute, part) in rule.counts_by().zip(iter_parts()) {
            check.set(attribute, if attribute == "ip" { strip_ipv6_prefix(part) } else { part });
        }
    }
    Ok(check.rule(name))
}

#[cold]
fn create_blocking_error(evaluation: &Evaluation<'_>) -> RateLimited {
    let mut rules = evaluation.iter_rules();
    let view =
        rules.find(|view| view.is_shared() || view.rule().audit == crate::policy::Audit::All);
    RateLimited::misconfigured(format!(
        "a plain fn cannot wait for the store or the audit log; give rule `{}` `engine: local`, and no `audit: all`",
        view.map_or("", |view| view.rule().name())
    ))
}

#[inline]
pub fn cost(cost: impl TryInto<u64>) -> Option<u64> {
    cost.try_into().ok()
}

/// `From<RateLimited>`, with a compile error that lists the alternatives.
#[diagnostic::on_unimplemented(
    message = "a refusal cannot become the error `{Self}`",
    note = "implement `From<RateLimited>` for it, or give the attribute `error = path` or `fallback = path`"
)]
pub trait FromRefusal {
    fn from_refusal(refusal: RateLimited) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<RateLimited>> FromRefusal for E {
    fn from_refusal(refusal: RateLimited) -> Self {
        refusal.into()
    }
}
