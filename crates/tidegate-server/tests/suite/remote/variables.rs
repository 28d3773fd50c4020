//! Rules from a URL read only the variables that the operator names.

use std::process::Command;

use tidegate_testkit::wait_until;

use super::mock_server::MockServer;
use super::{build_polling_arguments, build_rules, get_remaining, get_rules_error};
use crate::harness::{Server, TestDirectory};

const RULES_WITH_VARIABLE: &str = "rules: [{ name: api, by: global, limit: '${COUNT}/52w' }]";

fn command(directory: &TestDirectory, arguments: &str) -> Command {
    let mut command = directory.command(arguments);
    command.envs([("COUNT", "7"), ("PW", "hunter2"), ("TIDEGATE_LISTEN", "127.0.0.1:0")]);
    command
}

#[track_caller]
fn assert_is_withheld(name: &str, error: &str) {
    let cause =
        format!("may not read the variable {name}; to allow that, name it in --config-variables");
    assert!(error.contains(&cause) && !error.contains("hunter"), "{error}");
}

#[track_caller]
fn assert_fails_for(name: &str, mut command: Command) {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert_is_withheld(name, str::from_utf8(&output.stderr).unwrap());
}

#[test]
fn no_command_reads_an_unlisted_variable() {
    let mock = MockServer::start("");
    let directory = TestDirectory::with_rules(RULES_WITH_VARIABLE);
    directory.write("log", "{\"time\":1}\n");
    let run = |start| command(&directory, &format!("{start} http://{}", mock.address));
    let prefixes = ["validate", "replay log --config", "replay log --against", "serve --config"];
    for (name, written) in [("PW", "${PW}"), ("PW", "a ${PW:-b}"), ("UNSET", "${UNSET:-b}")] {
        mock.set_body(format!("response: {{ message: '{written}' }}\n{}", build_rules(1)));
        prefixes.into_iter().for_each(|start| assert_fails_for(name, run(start)));
    }
    mock.set_body(format!(
        "response: {{ message: '$${{PW}} ${{UNSET:-b}}' }}\n{RULES_WITH_VARIABLE}"
    ));
    for start in &prefixes[..3] {
        let output = run(start).env("TIDEGATE_CONFIG_VARIABLES", "UNSET, COUNT").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn reloaded_and_cached_rules_cannot_read_an_unlisted_variable() {
    let mock = MockServer::start(RULES_WITH_VARIABLE);
    let directory = TestDirectory::new();
    let source = build_polling_arguments(&format!("http://{}", mock.address));
    let serve = |flag| command(&directory, &format!("serve {source} {flag}"));
    let server = Server::start(&mut serve("--config-variables COUNT"));
    mock.set_body(format!("response: {{ message: '${{PW}}' }}\n{}", build_rules(0)));
    wait_until(|| !get_rules_error(&server).is_empty());
    assert_is_withheld("PW", &get_rules_error(&server));
    assert_eq!(get_remaining(&server), 7);
    server.stop();

    mock.set_response(Vec::new());
    assert_fails_for("COUNT", serve(""));
    assert_eq!(get_remaining(&Server::start(&mut serve("--config-variables COUNT"))), 7);
}

#[test]
fn rules_cannot_name_a_server_that_would_receive_ambient_credentials() {
    let mock = MockServer::start("");
    let directory = TestDirectory::new();
    let (password, headers) = ("PGPASSWORD", "OTEL_EXPORTER_OTLP_HEADERS");
    let collector = "telemetry: { otlp_endpoint: 'http://127.0.0.1:1' }";
    let run = |start: &str, name: &str, setting: &str| {
        mock.set_body(format!("{setting}\n{}", build_rules(1)));
        let mut command = command(&directory, &format!("{start} http://{}", mock.address));
        command.env(name, "key=hunter2");
        command
    };
    let assert_succeeds = |command: &mut Command| {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    for (name, setting) in [
        (password, "database: postgres://me@127.0.0.1:1/db"),
        (password, "database: 'postgres://me:@127.0.0.1:1/db'"),
        (password, "store: { url: 'PostgreSQL://127.0.0.1:1/db?user=password' }"),
        (headers, collector),
        ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", collector),
    ] {
        assert_fails_for(name, run("validate", name, setting));
        assert_fails_for(name, run("serve --config", name, setting));
        assert_succeeds(run("validate", name, setting).env("TIDEGATE_CONFIG_VARIABLES", name));
    }

    assert_succeeds(&mut run("validate", password, "database: postgres://me:own@127.0.0.1:1/db"));
    assert_succeeds(&mut run(
        "validate",
        password,
        "database: postgres://127.0.0.1:1/db?password=own",
    ));
    assert_succeeds(&mut run("validate", password, collector));
    let elsewhere = |endpoint: &str| {
        let mut command = run("validate", headers, collector);
        command.env(format!("OTEL_EXPORTER_OTLP_{endpoint}"), "http://127.0.0.1:2");
        command
    };
    assert_succeeds(&mut elsewhere("ENDPOINT"));
    assert_fails_for(headers, elsewhere("TRACES_ENDPOINT"));
}
