//! `/admin`: the API that requires the admin token.

mod bans;
mod changes;
mod config;
mod explain;
mod extract;
mod lists;
mod rules;
mod subject_body;
mod subjects;

use axum::Router;
use axum::routing::{delete, get, post};
use tidegate::Gate;
use utoipa::OpenApi;

#[derive(OpenApi)]
#[openapi(paths(
    rules::list_rules,
    rules::get_rule,
    rules::put_rule,
    rules::delete_rule,
    subjects::get_subject,
    subjects::put_subject,
    subjects::patch_subject,
    subjects::delete_subject,
    lists::exempt::list_entries,
    lists::exempt::add_entry,
    lists::exempt::remove_entry,
    lists::deny::list_entries,
    lists::deny::add_entry,
    lists::deny::remove_entry,
    bans::list_bans,
    bans::lift_ban,
    bans::reset_usage,
    explain::explain_check,
    config::export_rules,
    config::import_rules,
    changes::list_changes,
    changes::get_change,
    changes::undo_change,
))]
pub struct Document;

pub fn build_router(gate: Gate) -> Router {
    let subject =
        get(subjects::get_subject).put(subjects::put_subject).patch(subjects::patch_subject);
    Router::new()
        .route("/admin/rules", get(rules::list_rules))
        .route(
            "/admin/rules/{*name}",
            get(rules::get_rule).put(rules::put_rule).delete(rules::delete_rule),
        )
        .route("/admin/subjects/{attribute}/{*value}", subject.delete(subjects::delete_subject))
        .route("/admin/exempt", get(lists::exempt::list_entries).post(lists::exempt::add_entry))
        .route("/admin/exempt/{id}", delete(lists::exempt::remove_entry))
        .route("/admin/deny", get(lists::deny::list_entries).post(lists::deny::add_entry))
        .route("/admin/deny/{id}", delete(lists::deny::remove_entry))
        .route("/admin/bans", get(bans::list_bans))
        .route("/admin/bans/{id}", delete(bans::lift_ban))
        .route("/admin/explain", post(explain::explain_check))
        .route("/admin/reset", post(bans::reset_usage))
        .route("/admin/config", get(config::export_rules).put(config::import_rules))
        .route("/admin/changes", get(changes::list_changes))
        .route("/admin/changes/{id}", get(changes::get_change))
        .route("/admin/changes/{id}/undo", post(changes::undo_change))
        .with_state(gate)
}
