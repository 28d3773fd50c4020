//! Live changes: one suite, on SQLite, PostgreSQL and MariaDB.

mod bans;
mod digests;
mod explain;
mod incremental;
mod plan_order;
mod redaction;
mod rules;
mod sample;
mod secrets;
mod subjects;

use bans::*;
use digests::*;
use redaction::*;
use rules::*;
use subjects::*;
use tidegate::admin::{Admin, AdminError, Change, ErrorKind, Expect, Format};

use super::on_every_database;
use crate::fixture::Fixture;

on_every_database!(
    changes_reach_every_node_and_survive_reloads_and_restarts,
    invalid_changes_report_their_position_and_change_nothing,
    one_conflicting_edit_wins_and_no_other_edit_is_lost,
    undo_restores_only_items_that_have_not_changed_again,
    entries_apply_until_they_expire,
    changes_that_no_longer_fit_the_file_are_reported,
    an_import_replaces_everything_in_one_change,
    a_temporary_override_preserves_the_plan,
    subjects_have_versions_and_a_history,
    overrides_of_a_removed_rule_are_reported,
    bans_are_listed_lifted_and_restored,
    a_digest_identifies_its_customer_on_every_node,
    declaring_a_secret_redacts_stored_rows,
);

const RULES: &str = "
defaults: { algorithm: fixed-window, missing: skip }
deny: [{ user: mallory }]
rules:
  - { name: search, group: g, match: { path: /search }, by: user, limit: 1/1h }
  - { name: api, group: g, by: user, limit: 2/1h, plans: { business: 4/1h } }";

impl Fixture {
    fn admin(&self) -> Admin {
        self.gate.admin("ann")
    }

    async fn put_rule(&self, name: &str, text: &str) -> Change {
        self.admin().put_rule(Some(name), text, None, Expect::Any).await.unwrap().unwrap()
    }

    async fn export(&self) -> String {
        self.admin().export(Format::Yaml).await.unwrap().0
    }

    fn list_rule_names(&self) -> String {
        self.gate.policy().rules().iter().map(|rule| rule.name()).collect::<Vec<_>>().join(" ")
    }

    fn describe_conflicts(&self) -> String {
        self.gate
            .conflicts()
            .into_iter()
            .map(|conflict| conflict.message)
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Returns the summaries of the changes, newest first.
    async fn list_history(&self) -> Vec<String> {
        self.admin()
            .changes(None)
            .await
            .unwrap()
            .items
            .into_iter()
            .map(|change| change.summary)
            .collect()
    }
}

#[track_caller]
fn get_error_kind<T: std::fmt::Debug>(result: Result<T, AdminError>) -> ErrorKind {
    result.unwrap_err().kind()
}
