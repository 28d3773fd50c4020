//! `/dashboard`, in a real browser and over plain HTTP.

mod access;
mod browser;
mod customer;
mod editing;
mod escaping;
mod layout;
mod support_workflow;

use serde_json::{Value, json};

use crate::harness::{Server, TestDirectory};

const TOKEN: &str = "open-sesame";

/// Starts a server in a new directory, which must outlive it.
fn start_node(rules: &str) -> (TestDirectory, Server) {
    let directory = TestDirectory::with_rules(rules);
    let server = Server::start(directory.command("serve").env("TIDEGATE_ADMIN_TOKEN", TOKEN));
    (directory, server)
}

/// Sends `check_count` checks, and returns how many were allowed.
fn count_allowed(server: &Server, attributes: &Value, check_count: usize) -> usize {
    let check = json!({ "attributes": attributes });
    (0..check_count).filter(|_| server.check(&check)["allowed"] == true).count()
}

/// Returns the selector of a card, or of one rule on a customer's page.
fn select_section(name: &str) -> String {
    format!("section[aria-label={}]", json!(name))
}
