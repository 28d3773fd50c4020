//! Rules from a URL.

mod consul;
mod mock_server;
mod variables;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use mock_server::{MockServer, build_response};
use serde_json::json;
use tidegate_testkit::{find_free_port, make_certificates, wait_until};

use crate::harness::{Server, TestDirectory};
use crate::lifecycle::{build_rules, get_remaining};
use crate::services::{self, BackgroundProcess};

const CACHE_FILE: &str = "tidegate-data/last-good-rules.yaml";

fn get_rules_error(server: &Server) -> String {
    server.get_health()["rulesError"].as_str().unwrap_or_default().to_owned()
}

fn build_polling_arguments(url: &str) -> String {
    format!("--config {url} --config-interval 20ms")
}

/// Returns arguments with a secret in every part that can contain one.
fn build_secret_arguments(mock: &MockServer) -> String {
    let url = format!("http://me:hunter1@{}/hunter2?token=hunter3", mock.address);
    format!("{} --config-header X-Token:hunter4", build_polling_arguments(&url))
}

#[test]
fn reload_preserves_counters_and_an_invalid_response_is_ignored() {
    let mock = MockServer::start(build_rules(100));
    let directory = TestDirectory::new();
    let mut server = directory.serve_with(&build_secret_arguments(&mock));
    server.check(json!({ "cost": 30 }));
    let sent = &mock.requests()[0];
    for part in ["GET /hunter2?token=hunter3 ", "x-token: hunter4", "Basic bWU6aHVudGVyMQ=="] {
        assert!(sent.contains(part), "no {part} in\n{sent}");
    }

    let complete = build_response("200 OK", build_rules(1) + "\n# and more");
    let huge = "#".repeat((16 << 20) + 1);
    for (invalid, cause) in [
        (build_response("200 OK", build_rules(1).replace("limit", "limt")), "/…:1:34: "),
        (build_response("200 OK", ""), "is empty"),
        (build_response("200 OK", "{}"), "the `rules` key is missing"),
        (build_response("200 OK", "<html>Sign in</html>"), "expected keys and values"),
        (build_response("200 OK", b"\xff\xfe"), "not UTF-8"),
        (build_response("500 Oops", build_rules(1) + " # hunter3"), "the response status is 500"),
        (build_response("206 Partial Content", build_rules(1)), "the response status is 206"),
        (complete[..complete.len() - 3].to_vec(), "cannot fetch the rules: end of file"),
        (build_response("200 OK", &huge), "at most 16 MiB"),
        (Vec::new(), "cannot fetch the rules: connection"),
        (format!("HTTP/1.0 200 OK\r\n\r\n{huge}").into(), "at most 16 MiB"),
    ] {
        mock.set_response(invalid);
        let line = server.wait_for_log("keeping the old rules");
        assert!(line.contains(cause) && line.contains(&mock.address), "no {cause} in {line}");
        wait_until(|| get_rules_error(&server).contains(cause));
        assert!(!get_rules_error(&server).contains("hunter"));
        assert_eq!(get_remaining(&server), 70);
        assert!(
            fs::read_to_string(directory.path(CACHE_FILE)).unwrap().ends_with(&build_rules(100))
        );
    }

    mock.set_body(format!("\u{feff}{}\r\n", build_rules(200)));
    server.wait_for_log("reloaded");
    wait_until(|| server.get_health()["status"] == "ok");
    assert_eq!(get_remaining(&server), 170);
    assert!(!server.log.contains("hunter"), "{}", server.log);
}

#[test]
fn cached_rules_are_used_only_for_their_own_source() {
    let mock = MockServer::start(build_rules(100));
    let directory = TestDirectory::new();
    let arguments = build_secret_arguments(&mock);
    let server = directory.serve_with(&arguments);
    mock.set_body(build_rules(200));
    wait_until(|| get_remaining(&server) == 200);
    server.stop();
    assert_eq!(
        fs::metadata(directory.path(CACHE_FILE)).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(!fs::read_to_string(directory.path(CACHE_FILE)).unwrap().contains("hunter"));

    for invalid in
        [build_response("200 OK", "{}"), build_response("200 OK", "rules: 7"), Vec::new()]
    {
        mock.set_response(invalid);
        let server = directory.serve_with(&arguments);
        assert!(server.log.contains("starting with the last good copy"), "{}", server.log);
        assert_eq!(
            (get_remaining(&server), &server.get_health()["status"]),
            (200, &json!("degraded"))
        );
    }
    for other in [
        arguments.replace("hunter2", "staging"),
        arguments.replace("hunter3", "staging"),
        arguments.replace("hunter4", "staging"),
        format!("{arguments} --config-pointer /staging"),
    ] {
        let error = directory.run_expecting_error(&format!("serve --listen 127.0.0.1:0 {other}"));
        assert!(error.contains("cannot fetch the rules") && !error.contains("hunter"), "{error}");
    }

    let server = directory.serve_with(&arguments);
    mock.set_body(build_rules(200));
    wait_until(|| server.get_health()["status"] == "ok");
}

#[test]
fn rules_are_rejected_while_they_would_fail_start_up() {
    let mock = MockServer::start(build_rules(100));
    let directory = TestDirectory::new();
    let arguments = build_secret_arguments(&mock);
    let server = directory.serve_with(&arguments);
    let occupied = TcpListener::bind("127.0.0.1:0").unwrap();
    let in_use = format!("server: {{ envoy: {{ listen: '{}' }} }}", occupied.local_addr().unwrap());
    let envoy = "server: { envoy: { configs: nope, listen: '127.0.0.1:0' } }";
    directory.write("private", "hunter: 2");
    for (settings, cause) in [
        (&*in_use, "Address already in use"),
        ("server: { envoy: { listen: '0.0.0.0:0' } }", "to authorize remote clients"),
        (&envoy.replace("nope", "private"), "run `tidegate validate private` for details"),
        ("database: sqlite://private/a.db", "SQLite in private/a.db"),
        ("store: { url: 'sqlite://private' }", "not a database"),
        (envoy, "No such file or directory"),
    ] {
        mock.set_body(format!("{settings}\n{}", build_rules(200)));
        wait_until(|| get_rules_error(&server).contains(cause));
        assert!(!get_rules_error(&server).contains("hunter"));
        assert_eq!(
            (get_remaining(&server), &server.get_health()["status"]),
            (100, &json!("degraded"))
        );
        assert!(
            fs::read_to_string(directory.path(CACHE_FILE)).unwrap().ends_with(&build_rules(100))
        );
    }
    server.stop();

    let server = directory.serve_with(&arguments);
    assert_eq!((get_remaining(&server), &server.get_health()["status"]), (100, &json!("degraded")));
    directory.write("nope", "domain: shop");
    wait_until(|| get_remaining(&server) == 200 && server.get_health()["status"] == "ok");
    server.stop();
    mock.set_response(Vec::new());
    assert_eq!(get_remaining(&directory.serve_with(&arguments)), 200);
}

#[test]
fn response_without_rules_is_rejected_and_not_cached() {
    let mock = MockServer::start("{}");
    let directory = TestDirectory::new();
    for command in ["validate", "serve --listen 127.0.0.1:0 --config"] {
        let error = directory.run_expecting_error(&format!("{command} http://{}", mock.address));
        assert!(error.contains("the `rules` key is missing"), "{error}");
    }
    assert!(!directory.path(CACHE_FILE).exists());
}

#[test]
fn url_options_require_a_url_and_apply_to_the_baseline_rules() {
    let (mock, other) =
        (MockServer::start(json!({ "a": build_rules(2) }).to_string()), MockServer::start(""));
    let directory = TestDirectory::with_rules(&build_rules(1));
    directory.write("log", "{\"time\":1}\n{\"time\":2}\n");
    for option in ["pointer /a", "header A:1", "interval 1s", "variables A"] {
        for command in ["validate", "serve --listen 127.0.0.1:0", "replay log"] {
            let error = directory.run_expecting_error(&format!("{command} --config-{option}"));
            assert!(error.contains("only for rules from a URL"), "{error}");
        }
    }
    let url = format!("http://{}/hunter", mock.address);
    let replay = format!("replay log --against {url} --config-pointer /a --config-header A:1");
    let output = directory.run(&replay);
    assert!(
        output.stdout.contains("Newly refused: 1 request") && !output.stdout.contains("hunter"),
        "{output:?}"
    );
    assert!(mock.requests()[0].contains("a: 1"));
    let error =
        directory.run_expecting_error(&format!("{replay} --config http://{}", other.address));
    assert!(error.contains("two different servers") && other.requests().is_empty(), "{error}");
}

#[test]
fn failed_cache_write_is_retried() {
    let mock = MockServer::start(build_rules(100));
    let directory = TestDirectory::new();
    let blocking_directory = directory.path(&format!("{CACHE_FILE}.partial"));
    fs::create_dir_all(&blocking_directory).unwrap();
    let server = directory.serve_with(&build_secret_arguments(&mock));
    assert!(server.log.contains("cannot cache the rules"), "{}", server.log);
    fs::remove_dir(blocking_directory).unwrap();
    wait_until(|| directory.path(CACHE_FILE).exists());
}

#[test]
fn redirects_stay_within_the_origin() {
    let (mock, other) = (MockServer::start(build_rules(100)), MockServer::start(build_rules(1)));
    let directory = TestDirectory::new();
    let validate =
        format!("validate http://{}/moved?hunter1 --config-header X-Token:a", mock.address);
    assert!(directory.run(&validate).stdout.contains("100/52w"));
    let redirected = &mock.requests()[1];
    assert!(redirected.contains("x-token: a") && !redirected.contains("hunter"), "{redirected}");

    let by_name = mock.address.replace("127.0.0.1", "localhost");
    for target in [&other.address, &by_name, &mock.address] {
        mock.set_response(build_response(
            &format!("307 Go\r\nlocation: http://{target}/hunter2"),
            "",
        ));
        let error = directory.run_expecting_error(&validate);
        assert!(error.contains("none to another") && !error.contains("hunter"), "{error}");
    }
    assert!(other.requests().is_empty() && !mock.requests().concat().contains("localhost"));
}

#[test]
fn json_pointer_extracts_the_rules_from_each_configuration_service() {
    let mock = MockServer::start("");
    let directory = TestDirectory::new();
    let text = build_rules(7);
    let object = json!({ "rules": [{ "name": "api", "by": "global", "limit": "7/52w" }] });
    let nacos_3 = json!({ "code": 0, "data": { "content": text, "md5": "…" } });
    let apollo = json!({ "configurations": { "content": text }, "releaseKey": "1" });
    for (body, pointer, expected) in [
        (nacos_3.to_string(), "/data/content", "7/52w"),
        (format!("\u{feff}{}", json!({ "code": 0, "data": text })), "/data", "7/52w"),
        (apollo.to_string(), "/configurations/content", "7/52w"),
        (json!([{ "a/b": object }]).to_string(), "/0/a~1b", "7/52w"),
        // This is the response of Nacos 3 for a missing file.
        (
            r#"{"code":20004,"data":null}"#.into(),
            "/data/content",
            "no text or object at `/data/content`",
        ),
        (r#"{"data":""}"#.into(), "/data", "is empty"),
        (text.clone(), "/data", "needs a JSON response"),
        (text.clone(), "data", "begins with `/`"),
    ] {
        mock.set_body(body);
        let output =
            directory.run(&format!("validate http://{} --config-pointer {pointer}", mock.address));
        assert!(
            format!("{}{}", output.stdout, output.stderr).contains(expected),
            "{pointer}: {output:?}"
        );
        assert_eq!(output.code == 0, expected == "7/52w");
    }
}

#[test]
fn replay_reads_the_url_and_headers_from_the_environment_and_caches_nothing() {
    let mock = MockServer::start(build_rules(1));
    let directory = TestDirectory::new();
    directory.write("log", "{\"time\":1}\n{\"time\":2}\n");
    let mut command = directory.command("replay --json log");
    command.env("TIDEGATE_CONFIG", format!("HTTP://{}", mock.address));
    let output = command.env("TIDEGATE_CONFIG_HEADERS", "A: 1, 2\r\n\nB: 3\n").output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["refused"], 1);
    assert!(mock.requests()[0].contains("a: 1, 2\nb: 3"), "{:?}", mock.requests());
    assert!(!directory.path("tidegate-data").exists());
}

#[test]
fn errors_and_help_contain_no_secret() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    for (arguments, cause) in [
        ("htps://me:hunter@127.0.0.1/".to_owned(), "must begin with https://"),
        ("https://me:hunter@/".to_owned(), "not valid"),
        (format!("http://127.0.0.1:{port}/hunter"), "Connection refused"),
        (format!("http://127.0.0.1:{port} --config-header hunter"), "`Name: value`"),
    ] {
        for command in ["validate", "serve --config"] {
            let error = directory.run_expecting_error(&format!("{command} {arguments}"));
            assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
        }
    }
    for name in ["serve", "validate", "replay"] {
        let mut command = directory.command(&format!("{name} --help"));
        command.env("TIDEGATE_CONFIG", "http://hunter").env("TIDEGATE_CONFIG_HEADERS", "A: hunter");
        let help = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(help.contains("--config-header") && !help.contains("hunter"), "{help}");
    }
}

#[test]
fn https_requires_a_trusted_certificate() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    make_certificates(&directory.path(""));
    directory.write("rules.yaml", build_rules(9));
    let arguments = format!("s_server -WWW -accept 127.0.0.1:{port} -cert leaf.pem -key leaf.key");
    let _tls_server = BackgroundProcess::start(
        services::command("openssl", &arguments, &directory).stderr(Stdio::null()),
    );
    wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
    for (authority, expected) in [("ca.pem", "9/52w"), ("stranger.pem", "certificate")] {
        let mut command =
            directory.command(&format!("validate https://127.0.0.1:{port}/rules.yaml"));
        let output = command.env("SSL_CERT_FILE", authority).output().unwrap();
        assert_eq!(output.status.success(), authority == "ca.pem", "{output:?}");
        assert!(
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains(expected)
        );
    }
}
