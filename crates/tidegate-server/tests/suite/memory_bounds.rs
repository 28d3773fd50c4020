//! Input within the size limits must not use disproportionate memory.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tidegate_testkit::wait_until;

use crate::admin::AdminClient;
use crate::harness::{Server, TestDirectory, serve_rules};

const MIB: usize = 1 << 20;

fn repeat_lines(count: usize, format_line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| format_line(index) + "\n").collect()
}

fn create_deny_list(entry_count: usize) -> String {
    "rules: []\ndeny:\n".to_owned()
        + &repeat_lines(entry_count, |index| format!("- user: u{index}"))
}

/// Returns a file of 300 KiB whose `defaults` expand to 400 MiB.
fn create_expanding_defaults() -> String {
    let body = "a".repeat(200 << 10);
    let rules = repeat_lines(2_000, |index| format!("- name: r{index}"));
    format!("defaults: {{ by: ip, limit: 1/1s, response: {{ body: {body} }} }}\nrules:\n{rules}")
}

#[test]
fn an_oversized_change_is_refused_in_bounded_memory() {
    let too_large = "the document is too large";
    let aliases = format!("user: [&long {}{}]", "a".repeat(500_000), ", *long".repeat(90));
    let long_entry = format!("rules: []\ndeny: {{ user: [{}] }}", "abcdefghi*,".repeat(200_000));
    for (route, body, cause) in [
        ("PUT /admin/config", create_deny_list(800_000), too_large),
        ("PUT /admin/config", create_deny_list(100_000), "at most 20,000 rules and entries"),
        ("PUT /admin/config", create_expanding_defaults(), too_large),
        ("PUT /admin/config", long_entry, "at most 1 MiB"),
        ("POST /admin/deny", aliases.clone(), too_large),
        (
            "PUT /admin/rules/a",
            format!("{{ by: ip, limit: 1/1s, match: {{ {aliases} }} }}"),
            too_large,
        ),
    ] {
        let (server, directory) = serve_rules("rules: []");
        let admin = AdminClient::new(&directory, &server);
        let initial_mib = server.read_peak_mib();
        let (status, response) = admin.call(route, body);
        assert_eq!(status, 400, "{route}: {response}");
        assert!(response["error"].as_str().unwrap().contains(cause), "{route}: {response}");
        let growth_mib = server.read_peak_mib() - initial_mib;
        assert!(growth_mib < 128, "{route}, {cause}: {growth_mib} MiB");
    }
}

#[test]
fn import_limit_excludes_entries_from_the_rules_file() {
    let (server, directory) = serve_rules(&create_deny_list(21_000));
    let admin = AdminClient::new(&directory, &server);
    assert_eq!(admin.call("PUT /admin/config", create_deny_list(21_001)).0, 200);
    assert_eq!(server.check(json!({ "attributes": { "user": "u21000" } }))["reason"], "denied");
}

#[test]
fn a_rules_file_may_not_expand_without_bound() {
    let variables = format!("rules: []\ndeny: {{ user: '{}' }}", "${LONG}".repeat(2_000));
    for rules in [create_expanding_defaults(), variables] {
        let directory = TestDirectory::with_rules(&rules);
        let output = directory.command("validate").env("LONG", "a".repeat(100_000)).output();
        let error = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(error.contains("64 MiB of text"), "{error}");
    }
}

#[test]
fn a_form_may_have_1000_fields() {
    let (server, _directory) = serve_rules("rules: []");
    let post_form = |field_count| {
        let request = server.request(Method::POST, "/dashboard/sign-in");
        request.body("a&".repeat(field_count)).send().unwrap().status()
    };
    assert_eq!([1_000, 1_001].map(post_form), [401, 413]);
}

/// Sends all of a body of `length` bytes but the last one.
fn send_incomplete_body(server: &Server, route: &str, length: usize) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.set_nodelay(true).unwrap();
    let padding = " ".repeat(length - 3);
    let request = format!("{route}\r\ncontent-length: {length}\r\n\r\n{{}}{padding}");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn read_reply(mut stream: &TcpStream) -> Option<String> {
    let mut response = [0; 1_024];
    let length = stream.read(&mut response).ok()?;
    Some(String::from_utf8_lossy(&response[..length]).into())
}

#[test]
fn slow_bodies_share_one_budget_that_reserves_capacity_for_small_checks() {
    let (mut server, directory) = serve_rules("rules: []");
    server.check("{}");
    let initial_mib = server.read_peak_mib();
    let token = directory.read_admin_token();
    let routes = [
        "POST /check HTTP/1.1".to_owned(),
        "POST /dashboard/sign-in HTTP/1.1".to_owned(),
        format!("POST /admin/deny HTTP/1.1\r\nauthorization: Bearer {token}"),
    ];
    let routes = routes.iter().cycle().take(400);
    let slow_senders =
        Vec::from_iter(routes.map(|route| send_incomplete_body(&server, route, MIB)));

    server.wait_for_log("memory for request bodies");
    assert_eq!(server.check("{}")["allowed"], true);
    let mut split_check = send_incomplete_body(&server, "POST /check HTTP/1.1", 16 << 10);
    split_check.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    assert_eq!(read_reply(&split_check), None);
    split_check.set_read_timeout(None).unwrap();
    split_check.write_all(b" ").unwrap();
    assert!(read_reply(&split_check).unwrap().starts_with("HTTP/1.1 200"));

    // A rejected sender is answered immediately, and every other one when its body times out.
    let responses = Vec::from_iter(slow_senders.iter().filter_map(read_reply));
    let refusal = responses.iter().find(|response| response.starts_with("HTTP/1.1 503")).unwrap();
    assert!(refusal.contains("128 MiB of memory for request bodies"), "{refusal}");
    let growth_mib = server.read_peak_mib() - initial_mib;
    assert!(growth_mib < 200, "{growth_mib} MiB");

    drop(slow_senders);
    wait_until(|| server.post("/check", "{}".to_owned() + &" ".repeat(MIB - 2)).0 == 200);
}
