//! Queries of the audit log, and their results.

use std::fmt;
use std::str::FromStr;

use crate::clock::Millis;
use crate::error::Invalid;

/// A filter on the audit log. The default selects the first page of all rows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AuditQuery {
    /// Selects the rows of this client. For a secret attribute, either the value or its digest
    /// matches.
    pub client: Option<String>,
    /// Selects the rows of this rule.
    pub rule: Option<String>,
    /// Selects only admissions, or only refusals.
    pub is_allowed: Option<bool>,
    /// Selects the rows at or after this time.
    pub from: Option<Millis>,
    /// Selects the rows before this time.
    pub to: Option<Millis>,
    /// The cursor at which the previous page ended.
    pub after: Option<Cursor>,
}

impl AuditQuery {
    /// The maximum number of rows in a page.
    pub const PAGE: usize = 1_000;

    /// Creates a query for the first page of the rows of `client`.
    pub fn of(client: impl Into<String>) -> Self {
        Self { client: Some(client.into()), ..Self::default() }
    }
}

/// A position in the audit log. It can be formatted as text and parsed back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub(super) at_ms: i64,
    pub(super) id: i64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.at_ms, self.id)
    }
}

impl FromStr for Cursor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = |(at_ms, id): (&str, &str)| {
            Some(Self { at_ms: at_ms.parse().ok()?, id: id.parse().ok()? })
        };
        let create_error =
            || Invalid::new("invalid cursor: expected the `next` value of the previous page");
        text.split_once('-').and_then(parse).ok_or_else(create_error)
    }
}

/// A page of the audit log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditPage {
    /// The rows, oldest first.
    pub entries: Vec<AuditEntry>,
    /// The next page's [`after`](AuditQuery::after), if there is one.
    pub next: Option<Cursor>,
}

/// One decision, or one key's refusals within a second.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditEntry {
    /// The row's id, which is unique in the database.
    pub id: u64,
    /// The time of the decision, by its node's clock.
    pub at: Millis,
    /// The key that the rule counted, with a digest instead of each secret.
    pub client: String,
    /// The rule's name.
    pub rule: String,
    /// The reason for a refusal, as [`Reason::as_str`](crate::Reason::as_str) returns it.
    pub reason: Option<String>,
    /// How many decisions the row represents.
    pub count: u64,
    /// A JSON body for the HTTP API's `/check` that charges the same counters.
    pub request: String,
}

/// One client's totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditStats {
    /// The number of decisions.
    pub requests: u64,
    /// The number of refusals among them.
    pub refused: u64,
}
