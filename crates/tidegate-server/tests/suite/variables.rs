//! Errors never contain the value of `${NAME}`.

use tidegate_testkit::{SqlKind, SqlServer, find_free_port, wait_until};

use crate::harness::{Server, TestDirectory};

fn serve(directory: &TestDirectory, value: &str) -> Server {
    Server::start(directory.command("serve").env("PW", value))
}

#[test]
fn reload_error_names_the_variable_instead_of_its_value() {
    let directory = TestDirectory::with_rules("rules: []");
    let mut server = serve(&directory, "SEKenv");
    directory.write("tidegate.yaml", "rules: [{ name: a, by: ip, limit: '${PW}' }]");
    let expected = "tidegate.yaml:1:35: rule `a`: limit: invalid value in `${PW}`; the details \
                    are redacted, so use a literal value to see them";
    server.wait_for_log(expected);
    wait_until(|| server.get_health()["rulesError"] == expected);
    assert!(!server.log.contains("SEK"), "{}", server.log);
}

#[test]
fn store_and_database_errors_redact_variables() {
    let postgres = SqlServer::start(SqlKind::Postgres);
    let port = find_free_port();
    let absent = postgres.new_database().replace("test0", "${PW}");
    for (settings, value, section, expected) in [
        (
            "store: { url: '${PW}' }".to_owned(),
            format!("redis://:SEK@127.0.0.1:{port}"),
            "store",
            "Redis at ${PW}: Connection refused",
        ),
        (
            format!("store: {{ url: 'redis://:${{PW}}@127.0.0.1:{port}' }}"),
            "SEK".to_owned(),
            "store",
            &*format!("Redis at 127.0.0.1:{port}: Connection refused"),
        ),
        (
            format!("store: {{ url: '{absent}', timeout: 10s }}"),
            "SEK-env".to_owned(),
            "store",
            r#"database "${PW}" does not exist"#,
        ),
        // PostgreSQL truncates a name to 63 bytes.
        (
            format!("database: '{absent}'"),
            "SEK".repeat(30),
            "database",
            r#""${PW}" does not exist"#,
        ),
    ] {
        let directory = TestDirectory::with_rules(&format!(
            "{settings}\nrules: [{{ name: a, by: global, limit: 9/1s }}]"
        ));
        let mut server = serve(&directory, &value);
        server.check("{}");
        wait_until(|| {
            server.get_health()[section]["error"]
                .as_str()
                .is_some_and(|error| error.contains(expected))
        });
        let health = server.get_health();
        server.terminate();
        server.wait_for_log("stopped");
        assert!(!format!("{health}{}", server.log).contains("SEK"), "{health}{}", server.log);
    }
}

#[test]
fn start_up_errors_redact_variables() {
    for (settings, value, expected) in [
        ("server: { envoy: { configs: 'a/${PW}' } }", "SEK/x", "files: a/${PW}: "),
        ("server: { listen: '${PW}' }", "0.0.0.0:4711", "listening on ${PW} needs"),
        ("database: 'sqlite://tidegate.yaml/${PW}'", "SEK.db", "in tidegate.yaml/${PW}: "),
        (
            "store: { url: 'rediss://localhost?ca=${PW}' }",
            "SEK",
            "`${PW}`: the store's URL has a `ca` file",
        ),
    ] {
        let directory = TestDirectory::with_rules(settings);
        let arguments =
            if settings.contains("listen") { "serve" } else { "serve --listen 127.0.0.1:0" };
        let output = directory.command(arguments).env("PW", value).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains(expected) && !error.contains("SEK"), "{error}");
    }
}
