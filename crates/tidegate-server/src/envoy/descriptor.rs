//! Resolves a request's descriptors to checks or charges.

use std::fmt::Display;

use smallvec::SmallVec;
use tidegate::internal::ProxyCheck;
use tidegate::policy::Rule;
use tidegate::{Check, Gate, Quota};
use tidegate_rls::{
    Entry, QuotaMode, RateLimitDescriptor, RateLimitOverride, RateLimitRequest, Unit,
};

use super::config::{Domains, Leaf, build_counter_key};
use super::quota_group::GroupId;
use super::unit;
use crate::web::request::{MAX_ATTRIBUTES, MAX_BATCH, MAX_VALUE_BYTES};

/// The reason why a request has no decision.
#[derive(Debug)]
pub enum RequestError {
    /// The proxy is misconfigured.
    Malformed(String),
    /// The proxy's client can cause this error, so it must result in a refusal.
    Rejected(String),
}

impl RequestError {
    pub fn rejected(descriptor: usize, cause: impl Display) -> Self {
        Self::Rejected(format!("descriptors[{descriptor}]: {cause}"))
    }

    fn malformed(descriptor: usize, cause: impl Display) -> Self {
        Self::Malformed(format!("descriptors[{descriptor}]: {cause}"))
    }
}

pub type ResolvedDescriptors<'a> = SmallVec<ResolvedDescriptor<'a>, 2>;

/// A descriptor with its limit resolved.
pub struct ResolvedDescriptor<'a> {
    target: Target<'a>,
    /// Its limit in Envoy's files.
    pub leaf: Option<&'a Leaf>,
    /// A check of cost 0 against Tidegate's own rules, if the descriptor's `limit` replaces them.
    pub overridden: Option<Box<Check<'a>>>,
    pub is_refund: bool,
    pub entries: &'a [Entry],
    pub limit_override: Option<&'a RateLimitOverride>,
    /// Its group, if it is counted and has `quota_mode` in Envoy's files.
    pub quota_group: Option<GroupId<'a>>,
    /// Whether it has its own cost above 1, as a charge sent after the response does.
    pub may_be_late_charge: bool,
}

enum Target<'a> {
    Uncounted,
    Check(Box<Check<'a>>),
    Charge { rule: &'a Rule, quota: Option<Quota>, key: String, cost: u64 },
}

/// Returns the request's `quota_mode`, or an error if it is unknown or invalid for a descriptor.
pub fn read_quota_mode(request: &RateLimitRequest) -> Result<QuotaMode, RequestError> {
    let mode = QuotaMode::try_from(request.quota_mode).map_err(|_| {
        RequestError::Malformed(format!(
            "`quota_mode` must be from 0 to 3, not {}",
            request.quota_mode
        ))
    })?;
    if mode == QuotaMode::Check
        && let Some(index) =
            request.descriptors.iter().position(|descriptor| descriptor.is_negative_hits)
    {
        let cause = "`is_negative_hits` is invalid with `quota_mode` CHECK";
        return Err(RequestError::malformed(index, cause));
    }
    Ok(mode)
}

/// Resolves each descriptor. A domain without a file uses the rules of `gate`, or is unlimited if
/// `gate` is `None`.
pub fn resolve_descriptors<'a>(
    request: &'a RateLimitRequest,
    domains: &'a Domains,
    gate: Option<&Gate>,
) -> Result<ResolvedDescriptors<'a>, RequestError> {
    let RateLimitRequest { domain, descriptors, hits_addend, .. } = request;
    if domain.is_empty() {
        return Err(RequestError::Malformed("`domain` is empty".into()));
    }
    // The domain is part of every descriptor's key.
    if domain.len() > MAX_VALUE_BYTES {
        return Err(RequestError::Malformed("`domain` may be at most 8 KiB".into()));
    }
    if !(1..=MAX_BATCH).contains(&descriptors.len()) {
        return Err(RequestError::Malformed(format!(
            "`descriptors` must have 1 to {MAX_BATCH} items"
        )));
    }
    let tree = domains.tree(domain);
    let mut resolved = ResolvedDescriptors::new();
    for (index, descriptor) in descriptors.iter().enumerate() {
        let entries = &descriptor.entries;
        // `entries` may be empty, because Envoy omits the entry for a header that its client did
        // not send.
        if entries.len() > MAX_ATTRIBUTES {
            let cause = format_args!("`entries` may have at most {MAX_ATTRIBUTES} items");
            return Err(RequestError::malformed(index, cause));
        }
        let cost = descriptor.hits_addend.unwrap_or((*hits_addend).max(1).into());
        let create_check = |gate, cost| match build_check(gate, domain, descriptor) {
            Ok(check) => Ok(Box::new(check.cost(cost).skip_fallback_rules(!domains.is_empty()))),
            Err(cause) => Err(RequestError::rejected(index, cause)),
        };
        let found = tree.and_then(|tree| tree.find(domain, entries));
        let file_leaf = found.as_ref().map(|&(leaf, _)| leaf);
        let native_gate = gate.filter(|_| tree.is_none());
        let target = match (&descriptor.limit, found, native_gate) {
            (Some(limit), ..) if tree.is_some() || native_gate.is_some() => {
                let quota =
                    parse_override(limit).map_err(|cause| RequestError::malformed(index, cause))?;
                // An override shares the counter of the file's rule, unless that is a shadow rule.
                let file_rule = file_leaf.and_then(|leaf| leaf.rule.as_ref());
                let rule =
                    file_rule.filter(|rule| !rule.is_shadow()).unwrap_or(&domains.override_rule);
                let key = build_counter_key(domain, entries);
                Target::Charge { rule, quota: Some(quota), key, cost }
            }
            (None, Some((Leaf { rule: Some(rule), .. }, key)), _) => {
                Target::Charge { rule, quota: None, key, cost }
            }
            (None, _, Some(gate)) => Target::Check(create_check(gate, cost)?),
            _ => Target::Uncounted,
        };
        let overridden_rules = native_gate.filter(|_| descriptor.limit.is_some());
        let overridden = overridden_rules.map(|gate| create_check(gate, 0)).transpose()?;
        let is_refund = descriptor.is_negative_hits;
        let is_counted = !matches!(target, Target::Uncounted);
        let is_quota = is_counted && !is_refund && file_leaf.is_some_and(|leaf| leaf.is_quota);
        resolved.push(ResolvedDescriptor {
            target,
            leaf: file_leaf.filter(|_| descriptor.limit.is_none()),
            overridden,
            is_refund,
            entries,
            limit_override: descriptor.limit.as_ref(),
            quota_group: is_quota.then(|| GroupId::from_entries(entries)),
            may_be_late_charge: !is_refund && descriptor.hits_addend > Some(1),
        });
    }
    drop_replaced(&mut resolved);
    Ok(resolved)
}

fn parse_override(limit: &RateLimitOverride) -> Result<Quota, String> {
    let unit = Unit::try_from(limit.unit).ok().filter(|&unit| unit != Unit::Unknown);
    let unit = unit.ok_or("`limit` needs a `unit`")?;
    let multiplier = limit.unit_multiplier.unwrap_or(1);
    let window = unit::create_window(limit.requests_per_unit, unit, multiplier)
        .map_err(|cause| format!("invalid `limit` with `unit_multiplier` {multiplier}: {cause}"))?;
    Ok(window.quotas()[0])
}

fn build_check<'a>(
    gate: &Gate,
    domain: &'a str,
    descriptor: &'a RateLimitDescriptor,
) -> Result<Check<'a>, String> {
    let mut check = Check::new();
    for entry in &descriptor.entries {
        let [key, value] = [&entry.key, &entry.value].map(|text| String::from_utf8_lossy(text));
        if entry.value.len() > MAX_VALUE_BYTES {
            return Err(format!("the value of `{key}` may be at most 8 KiB"));
        }
        // Envoy's action for the client's address has a fixed key.
        if key == "remote_address" && check.get("ip").is_none() {
            check.set("ip", value.clone());
        }
        check.set(key, value);
    }
    add_query_attributes(gate, &mut check);
    Ok(check.with("domain", domain))
}

/// Sets each `query.*` attribute that the rules read and `check` lacks, from its `path`.
fn add_query_attributes(gate: &Gate, check: &mut Check<'_>) {
    let Some((_, query)) = check.get("path").and_then(|path| path.split_once('?')) else { return };
    let mut found = Vec::new();
    let policy = gate.policy();
    let read_names = policy.attributes().iter().map(String::as_str);
    for attribute in read_names.chain(policy.list_source_names()) {
        if let Some(parameter) = attribute.strip_prefix("query.")
            && check.get(attribute).is_none()
            && let Some((_, value)) =
                form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == parameter)
        {
            found.push((attribute.to_owned(), value.into_owned()));
        }
    }
    for (attribute, value) in found {
        check.set(attribute, value);
    }
}

fn drop_replaced(resolved: &mut ResolvedDescriptors<'_>) {
    let leaves = resolved.iter().filter_map(|descriptor| descriptor.leaf);
    let replaced: Vec<_> = leaves.flat_map(|leaf| &leaf.replaces).collect();
    for descriptor in resolved {
        if descriptor.leaf.is_some_and(|leaf| leaf.rule.is_some() && replaced.contains(&&leaf.name))
        {
            descriptor.target = Target::Uncounted;
            descriptor.leaf = None;
            descriptor.quota_group = None;
        }
    }
}

impl ResolvedDescriptor<'_> {
    pub fn item(&self) -> Option<ProxyCheck<'_>> {
        match self.target {
            Target::Uncounted => None,
            Target::Check(ref check) => Some(ProxyCheck::Check(check)),
            Target::Charge { rule, quota, ref key, cost } => {
                Some(ProxyCheck::Charge { rule, quota, key, cost })
            }
        }
    }

    /// Sets the cost to 0, so that later evaluations charge nothing.
    pub fn clear_cost(&mut self) {
        match &mut self.target {
            Target::Uncounted => {}
            Target::Check(check) => **check = std::mem::take(&mut **check).cost(0),
            Target::Charge { cost, .. } => *cost = 0,
        }
    }

    pub fn is_unlimited(&self) -> bool {
        self.leaf.is_some_and(|leaf| leaf.rule.is_none())
    }

    /// Returns true if Tidegate's native rules decide on this descriptor.
    pub fn is_check(&self) -> bool {
        matches!(self.target, Target::Check(_))
    }
}
