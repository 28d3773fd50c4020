//! Tests of the binary and its environment variables.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::client::Client;
use crate::deployment::Deployment;

fn build_command(directory: &TempDir, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plans-api"));
    command.current_dir(directory).env_clear().env("LISTEN", "127.0.0.1:0");
    command.envs(variables.iter().copied());
    command
}

/// A process that is killed when dropped.
struct ProcessGuard(Child);

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn start_process(directory: &TempDir, variables: &[(&str, &str)]) -> (ProcessGuard, Client) {
    let mut process =
        ProcessGuard(build_command(directory, variables).stderr(Stdio::piped()).spawn().unwrap());
    let address = BufReader::new(process.0.stderr.as_mut().unwrap())
        .lines()
        .map(Result::unwrap)
        .find_map(|line| line.split_once("http://")?.1.strip_suffix("/swagger-ui/")?.parse().ok())
        .expect("the log contains the listen address");
    (process, Client::new(address))
}

#[tokio::test]
async fn starts_with_defaults_and_creates_owner_only_database() {
    let directory = TempDir::new().unwrap();
    let (_process, api) = start_process(&directory, &[]);
    api.assert_remaining_jokes(&api.sign_up("a@example.org", "FREE").await, 20).await;
    let file = directory.path().join("plans-api.db").metadata().unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn variables_select_mariadb_and_redis() {
    let deployment = Deployment::mariadb_and_redis();
    let directory = TempDir::new().unwrap();
    let settings = deployment.settings();
    let redis_url = settings.redis_url.unwrap();
    let variables = [("DATABASE_URL", settings.database_url.as_str()), ("REDIS_URL", &redis_url)];
    let (_first_process, first) = start_process(&directory, &variables);
    let (_second_process, second) = start_process(&directory, &variables);

    let token = first.sign_up("a@example.org", "FREE").await;
    first.assert_remaining_jokes(&token, 20).await;
    second.assert_remaining_jokes(&token, 0).await;
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn invalid_variable_is_named_without_its_secret() {
    let directory = TempDir::new().unwrap();
    for (name, value) in [
        ("DATABASE_URL", "postgres://user:hush@127.0.0.1/plans"),
        ("REDIS_URL", "http://user:hush@127.0.0.1"),
        ("JWT_SECRET", "hush"),
        ("TRUSTED_PROXIES", "the proxy"),
    ] {
        let output = build_command(&directory, &[(name, value)]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success());
        assert!(message.contains(name) && !message.contains("hush"), "{message}");
    }
}
