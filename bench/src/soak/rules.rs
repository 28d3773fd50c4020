//! The rules that the nodes run, and the load on each.

use serde_json::{Value, json};

/// The length of a window, and the interval at which a bucket's load moves to a new key.
pub const PERIOD_MS: u64 = 10_000;
pub const HOLD_MS: u64 = 3_000;
pub const QUOTA_KEY_MS: u64 = 30_000;
/// The `planned` rule's users, each of which has the plan `pro`.
pub const PLANNED_USER_COUNT: u64 = 600;
/// How long a hold stays open before it is settled.
pub const WORK_MS: u64 = 400;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Window,
    /// A token bucket whose capacity and refill per period are both `limit`.
    Bucket,
    Concurrent,
    /// Every check has a unique key, which identifies its row in the audit log.
    Audited,
    /// Every check has a unique key, whose counter is in the node's memory.
    Flood,
    /// A monthly quota. The load moves to a new key every [`QUOTA_KEY_MS`].
    Monthly,
    /// A monthly quota on one key that is never exhausted.
    Ledger,
    /// Each request is for a user whose plan allows it, and whose base limit would cause a ban.
    Planned,
}

pub struct Rule {
    pub name: &'static str,
    pub kind: Kind,
    pub limit: u64,
    pub is_leased: bool,
    /// Whether the rule has `on_failure: refuse`.
    pub fails_closed: bool,
    pub requests_per_second: u64,
    pub checks_per_request: u64,
}

pub static WINDOW: Rule = Rule::new("window", Kind::Window, 200).with_load(20, 4);
pub static STRICT: Rule =
    Rule { fails_closed: true, ..Rule::new("strict", Kind::Window, 100).with_load(40, 1) };
pub static BUCKET: Rule = Rule::new("bucket", Kind::Bucket, 100).with_load(20, 4);
pub static LEASED_WINDOW: Rule =
    Rule { is_leased: true, ..Rule::new("leased-window", Kind::Window, 2_000).with_load(40, 10) };
pub static LEASED_BUCKET: Rule =
    Rule { is_leased: true, ..Rule::new("leased-bucket", Kind::Bucket, 1_000).with_load(40, 10) };
pub static CONCURRENT: Rule = Rule::new("slots", Kind::Concurrent, 12).with_load(60, 1);
pub static AUDITED: Rule = Rule::new("audited", Kind::Audited, 1).with_load(50, 4);
pub static FLOOD: Rule = Rule::new("flood", Kind::Flood, 1).with_load(20, 40);

pub static MONTHLY: Rule = Rule::new("monthly", Kind::Monthly, 900).with_load(50, 1);
pub static LEDGER: Rule = Rule::new("ledger", Kind::Ledger, 1_000_000_000).with_load(50, 1);
pub static PLANNED: Rule = Rule::new("planned", Kind::Planned, 2).with_load(5, 5);
/// The rule that only bursts use.
pub static BURST: Rule = Rule::new("burst", Kind::Monthly, 150);
/// The rules whose admissions are checked against a bound.
pub static BOUNDED_RULES: [&Rule; 6] =
    [&WINDOW, &STRICT, &BUCKET, &LEASED_WINDOW, &LEASED_BUCKET, &CONCURRENT];

pub fn list_loaded_rules() -> impl Iterator<Item = &'static Rule> {
    BOUNDED_RULES.into_iter().chain([&AUDITED, &FLOOD, &MONTHLY, &LEDGER, &PLANNED])
}

impl Rule {
    const fn new(name: &'static str, kind: Kind, limit: u64) -> Self {
        Self {
            name,
            kind,
            limit,
            is_leased: false,
            fails_closed: false,
            requests_per_second: 0,
            checks_per_request: 0,
        }
    }

    const fn with_load(self, requests_per_second: u64, checks_per_request: u64) -> Self {
        Self { requests_per_second, checks_per_request, ..self }
    }

    pub fn reduced_limit(&self) -> u64 {
        self.limit / 2
    }

    pub fn to_json_with_limit(&self, limit: u64) -> Value {
        let limit = match self.kind {
            Kind::Concurrent => format!("{limit} concurrent"),
            Kind::Monthly | Kind::Ledger => format!("{limit}/month"),
            Kind::Planned => format!("{limit}/1h"),
            _ => format!("{limit}/{PERIOD_MS}ms"),
        };
        let mut rule = json!({ "name": self.name, "by": "key", "limit": limit });
        if self.kind == Kind::Planned {
            rule["by"] = "user".into();
            rule["plans"] = json!({ "pro": "5000/1h" });
            rule["ban"] = json!({ "after": "1/10m", "for": "1h" });
        }
        for (applies, key, value) in [
            (self.kind == Kind::Window, "algorithm", "fixed-window"),
            (self.kind == Kind::Audited, "audit", "all"),
            (self.kind == Kind::Flood, "engine", "local"),
            (self.is_leased, "engine", "leased"),
            (self.fails_closed, "on_failure", "refuse"),
        ] {
            if applies {
                rule[key] = value.into();
            }
        }
        rule
    }

    /// Returns the key of this rule's check with the index `index`, which is sent at the time
    /// `time_ms`.
    pub fn select_key(&self, index: u64, time_ms: u64) -> u64 {
        match self.kind {
            Kind::Window | Kind::Concurrent | Kind::Ledger => 0,
            Kind::Monthly => time_ms / QUOTA_KEY_MS,
            Kind::Planned => index / self.checks_per_request % PLANNED_USER_COUNT,
            Kind::Bucket => time_ms / PERIOD_MS,
            Kind::Audited | Kind::Flood => index,
        }
    }

    pub fn build_check(&self, key: u64) -> Value {
        let mut check = json!({ "rule": self.name, "key": key.to_string() });
        match self.kind {
            Kind::Concurrent => check["holdFor"] = format!("{HOLD_MS}ms").into(),
            Kind::Planned => check["attributes"] = json!({ "user": key.to_string() }),
            Kind::Audited => check["rule"] = json!([self.name, "half"]),
            _ => {}
        }
        check
    }
}

/// Formats the rules file. The store's timeout, the breaker and the audit log use their defaults.
pub fn format_rules_file(window_limit: u64) -> String {
    let limit_of = |rule: &Rule| if rule.name == WINDOW.name { window_limit } else { rule.limit };
    let mut rules: Vec<_> =
        list_loaded_rules().map(|rule| rule.to_json_with_limit(limit_of(rule))).collect();
    // This rule refuses half of the audited checks, so that the log has both outcomes.
    let half = format!("{}/1s", AUDITED.requests_per_second * AUDITED.checks_per_request / 2);
    rules.push(json!({ "name": "half", "by": "global", "limit": half, "audit": "off" }));
    rules.push(BURST.to_json_with_limit(BURST.limit));
    rules.push(crate::negative_controls::build_leak_rule());
    json!({ "rules": rules }).to_string()
}
