//! Creates the files that a documented command assumes to exist.

use std::fs;

use super::commands::Shell;
use super::page;
use crate::replay::{ONE_A_MINUTE, against, format_access_line};
use crate::services;

/// Sets up the preconditions, if any, of `command` on the page at `page_path`.
pub fn prepare_command(shell: &mut Shell, page_path: &str, markdown: &str, command: &str) {
    match page_path {
        "README.md" if command.contains("tidegate replay") => {
            shell.directory.write("access.log", format_access_line("192.0.2.1", "10:00:00"));
        }
        "docs/audit.md" if command.contains("/api/rate-limit/check") => shell.remove_rules_file(),
        "docs/gateways.md" if command.contains("deploy/tidegate.yaml") => {
            fs::create_dir(shell.directory.path("deploy")).unwrap();
            shell.directory.write(
                "deploy/tidegate.yaml",
                services::read_repository_file("deploy/tidegate.yaml"),
            );
        }
        "docs/envoy.md" if command.contains("/json") => {
            let mut blocks = page::parse_code_blocks(markdown);
            let (_, envoy_config) = blocks.find(|(language, _)| *language == "yml").unwrap();
            shell.directory.write("shop.yaml", envoy_config);
            shell.set_rules("server: { envoy: { configs: shop.yaml } }");
        }
        "docs/replay.md" | "docs/log-formats.md" => prepare_replay_command(shell, command),
        "docs/rule-tests.md" => {
            let mut blocks = page::parse_code_blocks(markdown);
            let (_, tests) = blocks.find(|(language, _)| *language == "yml").unwrap();
            shell.directory.write("tests.yaml", tests);
            shell.run("sed 's#5/3m#4/3m#' tidegate.yaml > stricter.yaml", "");
        }
        _ => {}
    }
}

fn prepare_replay_command(shell: &mut Shell, command: &str) {
    if command.contains("access.log.1.gz") {
        shell.set_rules(ONE_A_MINUTE);
        shell.directory.write("access.log", format_access_line("192.0.2.1", "10:00:00").repeat(2));
        shell
            .directory
            .write("access.log.1", format_access_line("192.0.2.2", "10:00:00").repeat(4));
        shell.run("gzip access.log.1", "");
    } else if command.contains("requests.jsonl") {
        shell.directory = against::create_changed_rules();
        shell.run("mv log requests.jsonl", "");
    } else if command.contains("yesterday.log.gz") {
        shell.run("cp tidegate.yaml old.yaml && gzip < requests.jsonl > yesterday.log.gz", "");
    } else if command.contains("custom.log") {
        shell.set_rules(ONE_A_MINUTE);
        shell
            .directory
            .write("custom.log", r#"2030-01-31T12:00:00Z 192.0.2.1 "GET / HTTP/1.1" 200 "k1""#);
    } else if command.contains("app.jsonl") {
        shell.directory.write("app.jsonl", r#"{"ts":1896091200,"client":{"address":"192.0.2.1"}}"#);
    } else if command.contains("--suggest") {
        shell.set_rules("rules: [{ name: each, by: ip, limit: 100/1m }]");
        shell.directory.write("access.log", build_log_with_outlier());
    }
}

/// Returns 50 seconds of traffic from 20 clients, of which the last sends far more than the others.
fn build_log_with_outlier() -> String {
    let request_counts = [2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 7, 7, 7, 11, 11, 11, 90];
    let mut log = String::new();
    for (host, request_count) in (1..).zip(request_counts) {
        for index in 0..request_count {
            let second = index * 50 / request_count;
            log += &format_access_line(&format!("192.0.2.{host}"), &format!("10:00:{second:02}"));
        }
    }
    log
}
