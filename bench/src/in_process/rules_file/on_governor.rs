//! The rules written by hand on governor's keyed limiters.
//!
//! A governor limiter has one quota, so each rule and each plan has its own limiter. Unlike Tidegate,
//! this code does not normalize paths, record metrics or roll back a partially charged request.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;
use std::num::NonZeroU32;

use anyhow::{Context, Result};
use governor::clock::DefaultClock;
use governor::middleware::StateInformationMiddleware;
use governor::state::keyed::DashMapStateStore;
use governor::{Quota, RateLimiter};

use super::requests::{is_internal_address, parse_client_address};
use super::{HourlyLimits, PRO_PLAN_FACTOR, Request, Rules};

type KeyedLimiter<K, S> =
    RateLimiter<K, DashMapStateStore<K, S>, DefaultClock, StateInformationMiddleware>;

pub struct GovernorRules<S: BuildHasher + Clone> {
    login: KeyedLimiter<IpAddr, S>,
    export: KeyedLimiter<String, S>,
    address: KeyedLimiter<IpAddr, S>,
    free_user: KeyedLimiter<String, S>,
    pro_user: KeyedLimiter<String, S>,
    tenant: KeyedLimiter<String, S>,
}

fn build_limiter<K: Clone + Eq + Hash, S: BuildHasher + Clone + Default>(
    hourly_limit: u32,
) -> Result<KeyedLimiter<K, S>> {
    let quota = Quota::per_hour(NonZeroU32::new(hourly_limit).context("the limit is zero")?);
    Ok(RateLimiter::dashmap_with_hasher(quota, S::default()).with_middleware())
}

/// Returns the remaining quota of `key`, or `None` if the request is refused.
fn charge_key<K: Clone + Eq + Hash, S: BuildHasher + Clone>(
    limiter: &KeyedLimiter<K, S>,
    key: &K,
) -> Option<u64> {
    limiter.check_key(key).ok().map(|state| state.remaining_burst_capacity().into())
}

impl<S: BuildHasher + Clone> GovernorRules<S> {
    fn charge_request(&self, request: &Request, address: IpAddr) -> Option<u64> {
        let path = request.path.split_once('?').map_or(&*request.path, |(path, _)| path);
        if path == "/api/health" || is_internal_address(address) {
            return Some(u64::MAX);
        }
        if path == "/login" && request.method == "POST" {
            return charge_key(&self.login, &address);
        }
        let Some(api_path) = path.strip_prefix("/api/") else { return Some(u64::MAX) };

        let mut remaining = charge_key(&self.address, &address)?;
        // The first segment is the API version.
        let mut segments = api_path.split('/').skip(1);
        let user_limiter = if request.plan == "pro" { &self.pro_user } else { &self.free_user };
        let route_limiter = match segments.next() {
            Some("exports") if request.method == "POST" => Some(&self.export),
            Some("orders") => Some(user_limiter),
            Some("products") => (segments.count() == 1).then_some(user_limiter),
            Some("search") => segments.next().is_none().then_some(user_limiter),
            _ => None,
        };
        if let Some(limiter) = route_limiter {
            remaining = remaining.min(charge_key(limiter, &request.user)?);
        }
        Some(remaining.min(charge_key(&self.tenant, &request.tenant)?))
    }
}

impl<S: BuildHasher + Clone + Default + Send + Sync> Rules for GovernorRules<S> {
    const NAME: &str = "governor";

    async fn new(limits: HourlyLimits) -> Result<Self> {
        Ok(Self {
            login: build_limiter(limits.login)?,
            export: build_limiter(limits.export)?,
            address: build_limiter(limits.address)?,
            free_user: build_limiter(limits.user)?,
            pro_user: build_limiter(limits.user * PRO_PLAN_FACTOR)?,
            tenant: build_limiter(limits.tenant)?,
        })
    }

    async fn check(&self, request: &Request) -> Result<Option<u64>> {
        Ok(self.charge_request(request, parse_client_address(&request.ip)?))
    }
}
