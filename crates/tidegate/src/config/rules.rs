//! Parses the keys `rules`, `defaults`, `exempt` and `deny`.

use super::Redactor;
use super::hints::reject_invisible_padding;
use super::identity::read_response;
use super::node::{Fields, Node, Result};
use crate::policy::{Attribute, Ban, By, Cost, Match, PolicyBuilder, Rule, Statuses, parse_digest};
use tidegate_limit::{Algorithm, Limit};

/// `name` is first, as `defaults` accepts all the others.
pub const KEYS: &[&str] = &[
    "name",
    "match",
    "except",
    "by",
    "missing",
    "limit",
    "algorithm",
    "refill",
    "plans",
    "cost",
    "group",
    "engine",
    "on_failure",
    "response",
    "shadow",
    "audit",
    "charge_on",
    "ban",
    "timezone",
];

/// The prefix of the token that replaces a secret pattern in an export.
pub const HIDDEN_PREFIX: &str = "hidden";

const MATCH_HINT: &str =
    "write `by-name`, or attributes and their patterns, as in `{ path: [/a, /b] }`";

pub fn read_lists(file: &Fields<'_>, policy: PolicyBuilder) -> Result<PolicyBuilder> {
    let policy =
        file.fold("exempt", policy, |policy, entry| Ok(policy.exempt(read_entry(entry)?)))?;
    file.fold("deny", policy, |policy, entry| Ok(policy.deny(read_entry(entry)?)))
}

pub fn read_defaults(defaults: Option<&Node>) -> Result<Fields<'_>> {
    let fields = defaults.map(|defaults| defaults.fields(&KEYS[1..])).transpose();
    Ok(fields.map_err(|error| error.with_context("defaults"))?.unwrap_or_default())
}

pub fn read_rules(
    rules: &Node,
    defaults: Option<&Node>,
    mut policy: PolicyBuilder,
) -> Result<PolicyBuilder> {
    let defaults = read_defaults(defaults)?;
    if rules.is_empty() {
        return Err(rules.error("rules: the list is missing; write `rules: []` to limit nothing"));
    }
    for (index, node) in
        rules.list().map_err(|error| error.with_context("rules"))?.iter().enumerate()
    {
        let name = find_name(node);
        let rule = read_rule(node, defaults).map_err(|error| {
            let format_name = |name: &Node| {
                name.redactor().variables().or(Some(name.text().ok()?.escape_debug().to_string()))
            };
            match name.filter(|name| name.text().is_ok()).and_then(format_name) {
                Some(name) => error.with_context(format_args!("rule `{name}`")),
                None => error.with_context(format_args!("rule {}", index + 1)),
            }
        })?;
        policy = policy.rule(rule).map_err(|cause| {
            let inherited = defaults.entries.iter().map(|(_, value)| value.redactor());
            let redactor: Redactor = inherited.chain([node.redactor()]).collect();
            name.unwrap_or(node).error(redactor.redact(cause))
        })?;
    }
    Ok(policy)
}

fn find_name(rule: &Node) -> Option<&Node> {
    rule.entries().ok()?.iter().find(|(key, _)| key.text() == Ok("name")).map(|(_, name)| name)
}

/// Returns a redactor for the parts of rule names that came from the environment.
pub fn create_name_redactor(file: &Fields<'_>) -> Redactor {
    file.get("rules")
        .into_iter()
        .flat_map(Node::items)
        .filter_map(find_name)
        .map(Node::redactor)
        .collect()
}

pub fn read_rule(node: &Node, defaults: Fields<'_>) -> Result<Rule> {
    if let Some((burst, _)) = node.entries()?.iter().find(|(key, _)| key.text() == Ok("burst")) {
        return Err(burst.error("a burst is part of the limit, as in `limit: 5/1s burst 10`"));
    }
    let own_fields = node.fields(KEYS)?;
    let fields = own_fields.or(defaults);
    let create_missing_error =
        |key, example| node.error(format_args!("`{key}` is required, as in `{key}: {example}`"));
    let name = fields.get("name").ok_or_else(|| create_missing_error("name", "api"))?;
    let by = fields
        .read("by", |by| by.with_position(By::new(read_texts(by)?)))?
        .ok_or_else(|| create_missing_error("by", "ip"))?;
    let algorithm = read_algorithm(&own_fields, &fields)?;
    let limit = fields
        .read("limit", |node| read_limit(node, algorithm))?
        .ok_or_else(|| create_missing_error("limit", "100/1m"))?;

    let mut rule = name
        .with_position(Rule::new(name.text()?, by, limit))?
        .algorithm(algorithm)
        .audit(fields.read("audit", Node::parse)?.unwrap_or_default())
        .missing(fields.read("missing", Node::parse)?.unwrap_or_default())
        .engine(fields.read("engine", Node::parse)?.unwrap_or_default())
        .shadow(fields.flag("shadow")?.unwrap_or(false));
    rule = fields.update("response", rule, |rule, node| Ok(rule.response(read_response(node)?)))?;
    rule = fields
        .update("timezone", rule, |rule, node| node.with_position(rule.timezone(node.text()?)))?;
    rule = fields.update("ban", rule, |rule, node| Ok(rule.ban(read_ban(node)?)))?;
    rule =
        fields.update("charge_on", rule, |rule, node| Ok(rule.charge_on(read_statuses(node)?)))?;
    if let Some(on_failure) = fields.read("on_failure", Node::parse)? {
        rule = rule.on_failure(on_failure);
    }
    if let Some(matching) = fields.get_even_if_empty("match") {
        rule = match matching.text() {
            Ok(_) => matching
                .choice(&[("by-name", ())])
                .map(|()| rule.by_name())
                .map_err(|_| matching.error(MATCH_HINT)),
            Err(_) if matching.entries().is_err() => Err(matching.error(MATCH_HINT)),
            Err(_) => read_match(matching).map(|matching| rule.matching(matching)),
        }
        .map_err(|error| error.with_context("match"))?;
    }
    if let Some(cost) = fields.read("cost", Node::parse::<Cost>)? {
        rule = rule.cost(cost);
    }
    if let Some(group) = fields.get("group") {
        rule = group.with_position(rule.group(group.text()?))?;
    }
    for (plan, limit) in fields.read("plans", Node::entries)?.unwrap_or_default() {
        let name = plan.text()?;
        let limit = read_limit(limit, algorithm)
            .map_err(|error| error.with_context(format_args!("plan `{name}`")))?;
        rule = plan.with_position(rule.plan(name, limit))?;
    }
    fields.fold("except", rule, |rule, entry| Ok(rule.except(read_entry(entry)?)))
}

fn read_algorithm(own_fields: &Fields<'_>, fields: &Fields<'_>) -> Result<Algorithm> {
    let algorithm = fields.read("algorithm", Node::parse)?.unwrap_or_default();
    let refills = [("greedy", Algorithm::TokenBucket), ("interval", Algorithm::IntervalBucket)];
    let refill = fields.read("refill", |refill| refill.choice(&refills))?;
    match (algorithm, own_fields.get("refill")) {
        (Algorithm::TokenBucket, _) => Ok(refill.unwrap_or(algorithm)),
        (_, Some(refill)) => Err(refill.error("only a token-bucket has a `refill`; remove it")),
        // A default `refill` applies only to token buckets.
        (_, None) => Ok(algorithm),
    }
}

fn read_limit(node: &Node, algorithm: Algorithm) -> Result<Limit> {
    let texts = read_texts(node)?;
    node.with_position(Limit::stack(&texts, algorithm)).map_err(|error| {
        // The error points at the first item that makes the stack invalid.
        let is_invalid = |&index: &usize| Limit::stack(&texts[..=index], algorithm).is_err();
        error.at((0..texts.len())
            .find(is_invalid)
            .map_or(node, |index| &node.items()[index])
            .position)
    })
}

fn read_ban(node: &Node) -> Result<Ban> {
    let fields = node.fields(&["after", "for", "forget"])?;
    let (Some(after), Some(durations)) = (fields.get("after"), fields.get("for")) else {
        return Err(node.error("write `{ after: 3/10m, for: [1m, 10m, 1h] }`"));
    };
    let durations = durations.items().iter().map(Node::duration).collect::<Result<Vec<_>>>()?;
    let ban = node.with_position(Ban::new(after.text()?, durations))?;
    fields.update("forget", ban, |ban, pattern| {
        pattern.with_position(ban.forget(pattern.duration()?))
    })
}

fn read_statuses(node: &Node) -> Result<Vec<Statuses>> {
    match node.items() {
        [] => Err(node.error("the list is empty, so nothing would ever be charged")),
        items => items.iter().map(Node::parse).collect(),
    }
}

/// Parses an entry of `exempt`, `deny` or `except`. An empty entry would match everything, so it is
/// an error.
pub fn read_entry(node: &Node) -> Result<Match> {
    if node.entries().is_ok_and(|entries| !entries.is_empty()) {
        read_match(node)
    } else {
        Err(node.error("an entry names attributes and their patterns, as in `{ path: /health }`"))
    }
}

fn read_match(node: &Node) -> Result<Match> {
    node.entries()?.iter().try_fold(Match::default(), |matching, (key, patterns)| {
        let attribute = key.text()?;
        key.with_position(attribute.parse::<Attribute>())?;
        if attribute == "match" && patterns.entries().is_ok() {
            return Err(key.error(
                "write attributes and their patterns alone; an entry that expires goes through the \
                 admin API",
            ));
        }
        let is_hidden = |pattern: &&Node| {
            pattern.text().is_ok_and(|text| parse_digest(text, HIDDEN_PREFIX).is_some())
        };
        if let Some(hidden) = patterns.items().iter().find(is_hidden) {
            return Err(hidden.error(
                "this token replaces a secret pattern of other rules; write the pattern itself",
            ));
        }
        reject_invisible_padding(key)?;
        patterns.items().iter().try_for_each(reject_invisible_padding)?;
        patterns.with_position(matching.and(attribute, read_texts(patterns)?)).map_err(|error| {
            let is_invalid = |pattern: &&Node| Match::new(attribute, pattern.text()).is_err();
            error.at(patterns.items().iter().find(is_invalid).unwrap_or(patterns).position)
        })
    })
}

fn read_texts(node: &Node) -> Result<Vec<&str>> {
    node.items().iter().map(Node::text).collect()
}
