//! The rules as limits of the `limitador` crate, with its in-memory storage.
//!
//! Limitador has no exemptions or address types, so the caller handles those. It also splits the
//! path, so that the conditions are equality tests: CEL's `matches` would be much slower.

use std::collections::HashMap;

use anyhow::Result;
use limitador::RateLimiter;
use limitador::limit::{Context, Expression, Limit, Namespace, Predicate};

use super::requests::{is_internal_address, parse_client_address};
use super::{HourlyLimits, PRO_PLAN_FACTOR, Request, Rules};

const NAMESPACE: &str = "api";
/// The capacity of the counter cache, which is large enough that no counter is evicted.
const CACHE_CAPACITY: u64 = 1_000_000;

pub struct LimitadorRules {
    limiter: RateLimiter,
    namespace: Namespace,
}

impl Rules for LimitadorRules {
    const NAME: &str = "Limitador";

    async fn new(limits: HourlyLimits) -> Result<Self> {
        let limiter = RateLimiter::new(CACHE_CAPACITY);
        for (hourly_limit, condition, variable) in [
            (limits.login, "route == 'login' && method == 'POST'", "ip"),
            (limits.export, "route == 'export' && method == 'POST'", "user"),
            (limits.address, "route != 'login'", "ip"),
            (limits.user, "route == 'metered' && plan != 'pro'", "user"),
            (limits.user * PRO_PLAN_FACTOR, "route == 'metered' && plan == 'pro'", "user"),
            (limits.tenant, "route != 'login'", "tenant"),
        ] {
            let conditions = [Predicate::parse(condition)?];
            let variables = [Expression::parse(variable)?];
            let limit = Limit::new(NAMESPACE, hourly_limit.into(), 3_600, conditions, variables);
            limiter.add_limit(limit);
        }
        Ok(Self { limiter, namespace: NAMESPACE.into() })
    }

    async fn check(&self, request: &Request) -> Result<Option<u64>> {
        let address = parse_client_address(&request.ip)?;
        let Some(route) = classify_path(&request.path) else { return Ok(Some(u64::MAX)) };
        if is_internal_address(address) {
            return Ok(Some(u64::MAX));
        }
        let context = Context::from(HashMap::from([
            ("ip".to_owned(), address.to_string()),
            ("method".to_owned(), request.method.clone()),
            ("route".to_owned(), route.to_owned()),
            ("user".to_owned(), request.user.clone()),
            ("tenant".to_owned(), request.tenant.clone()),
            ("plan".to_owned(), request.plan.clone()),
        ]));
        let result = self.limiter.check_rate_limited_and_update(&self.namespace, &context, 1)?;
        let remaining = result.counters.iter().filter_map(|counter| counter.remaining()).min();
        Ok((!result.limited).then(|| remaining.unwrap_or(u64::MAX)))
    }
}

/// Returns the value of the variable `route`, or `None` if no limit applies to `path`.
fn classify_path(path: &str) -> Option<&'static str> {
    match path.split_once('?').map_or(path, |(path, _)| path) {
        "/api/health" => None,
        "/login" => Some("login"),
        path => {
            let mut segments = path.strip_prefix("/api/")?.split('/').skip(1);
            Some(match (segments.next(), segments.count()) {
                (Some("exports"), _) => "export",
                (Some("orders"), _) | (Some("products"), 1) | (Some("search"), 0) => "metered",
                _ => "other",
            })
        }
    }
}
