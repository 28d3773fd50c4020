//! Reloading of the rules file.

use std::fs;
use std::time::Duration;

use tidegate::Gate;
use tidegate::config::{Reader, Watching};

use crate::fixture::check;
use crate::log::Log;
use crate::time_limit::wait_within;

const RELOAD_TIME: Duration = Duration::from_secs(1);

fn format_rules(count: u64) -> String {
    format!("rules: [{{ name: api, by: global, limit: {count}/1w }}]")
}

fn poll_change(watching: &mut Watching) -> Result<String, String> {
    assert!(watching.poll().is_none(), "the first read may see a partial write");
    let change = watching.poll().expect("the change is seen");
    assert!(watching.poll().is_none(), "a change is reported once");
    change
        .map(|config| config.policy.rules()[0].limit().to_string())
        .map_err(|error| error.to_string())
}

#[cfg(unix)]
#[test]
fn an_overwrite_a_rename_and_a_swapped_link_each_take_effect() {
    use std::os::unix::fs::symlink;
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let publish = |version: &str, count| {
        fs::create_dir(path(version)).unwrap();
        fs::write(path(version).join("rules.yaml"), format_rules(count)).unwrap();
        symlink(version, path("next")).unwrap();
        fs::rename(path("next"), path("data")).unwrap();
    };
    publish("one", 100);
    symlink("data/rules.yaml", path("rules.yaml")).unwrap();
    let (_, mut watching) = Reader::default().watch(path("rules.yaml")).unwrap();

    publish("two", 200);
    assert_eq!(poll_change(&mut watching).unwrap(), "200/1w");
    fs::write(path("rules.yaml"), format_rules(300)).unwrap();
    assert_eq!(poll_change(&mut watching).unwrap(), "300/1w");
    fs::write(path("temporary"), format_rules(400)).unwrap();
    fs::rename(path("temporary"), path("rules.yaml")).unwrap();
    assert_eq!(poll_change(&mut watching).unwrap(), "400/1w");
}

#[test]
fn an_invalid_empty_or_missing_file_is_an_error_until_fixed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rules.yaml");
    fs::write(&path, format_rules(1)).unwrap();
    let (_, mut watching) = Reader::default().watch(&path).unwrap();
    for (text, cause) in [
        (&b"rulez: []"[..], "rules.yaml:1:1"),
        (b"", "empty"),
        (b"enabled: true", "the `rules` key is missing"),
        (b"# a\n", "empty"),
        (b"\xff\xfe", "UTF-8"),
    ] {
        fs::write(&path, text).unwrap();
        assert!(poll_change(&mut watching).unwrap_err().contains(cause));
    }
    fs::remove_file(&path).unwrap();
    assert!(poll_change(&mut watching).unwrap_err().contains("rules.yaml"));
    fs::write(&path, format_rules(1)).unwrap();
    assert_eq!(poll_change(&mut watching).unwrap(), "1/1w");
}

#[tokio::test]
async fn a_gate_reloads_its_file_and_preserves_its_counters() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format_rules(100)).unwrap();
    let gate = Gate::from_file(&file).await.unwrap();
    assert_eq!(gate.check(&check("cost=30")).await.unwrap().remaining(), 70);
    fs::write(&file, format_rules(200)).unwrap();
    wait_within(RELOAD_TIME, async || {
        gate.check(&check("cost=0")).await.unwrap().remaining() == 170
    })
    .await;
    gate.shutdown().await;
}

#[tokio::test]
async fn rules_that_the_gate_cannot_run_are_not_logged_as_reloaded() {
    let log = Log::start();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format_rules(100)).unwrap();
    let gate = Gate::from_file(&file).await.unwrap();
    fs::write(&file, format_rules(200).replace(" }", ", audit: all }")).unwrap();
    let lines = || log.lines_with(file.path().to_str().unwrap());
    wait_within(RELOAD_TIME, async || lines().concat().contains("needs a `database`")).await;
    assert!(lines().iter().all(|line| line.contains("keeping the old rules")), "{:?}", lines());
    assert_eq!(gate.check(&check("")).await.unwrap().limit(), Some(100));
}
