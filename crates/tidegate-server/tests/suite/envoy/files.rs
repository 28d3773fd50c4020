//! Discovery, validation and reloading of Envoy's configuration files.

use std::fs;
use std::os::unix::fs::symlink;

use super::{SHOP, assert_steps, serve_shop};
use crate::harness::{RELOAD_TIME, TestDirectory, assert_within};

fn build_config(count: u32) -> String {
    format!(
        "domain: shop\ndescriptors: [{{ key: user, rate_limit: {{ unit: year, requests_per_unit: {count} }} }}]"
    )
}

#[test]
fn errors_have_a_position_and_quote_no_value() {
    let directory = TestDirectory::with_rules("server: { envoy: { configs: bad.yaml } }");
    let under_key = |rest: &str| format!("domain: d\ndescriptors:\n  - key: k\n    {rest}");
    for (file, position, cause) in [
        ("# nothing yet".into(), "", "the file is empty"),
        ("domain: 'd".into(), ":1:9", "unclosed quote"),
        ("domain: a\n---\ndomain: b".into(), "", "several YAML documents"),
        ("descriptors: []".into(), ":1:1", "needs a `domain`"),
        ("domain: d\ndescriptors: [s3cret]".into(), ":2:15", "keys and values"),
        ("domain: d\ndescriptors: [{ value: s3cret }]".into(), ":2:15", "needs a `key`"),
        (under_key("ratelimit: {}"), ":4:5", "did you mean `rate_limit`"),
        (under_key("value: s3cret\n  - { key: k, value: s3cret }"), ":5:5", "listed twice"),
        (under_key("share_threshold: true"), ":3:5", "with a `*`"),
        (under_key("rate_limit: { unit: fortnight }"), ":4:17", "`unit` must be"),
        (under_key("rate_limit: { requests_per_unit: 1 }"), ":4:17", "`unit` must be"),
        (under_key("rate_limit: { unit: day, requests_per_unit: -1 }"), ":4:49", "0 to 4294967295"),
        (under_key("rate_limit: { unit: day, unlimited: true }"), ":4:17", "takes no `unit`"),
        (under_key("rate_limit: { unit: day, replaces: [{}] }"), ":4:41", "needs a `name`"),
        (
            under_key("rate_limit: { unit: day, name: n, replaces: [{ name: n }] }"),
            ":4:50",
            "itself",
        ),
        (" ".repeat((16 << 20) + 1), "", "at most 16 MiB"),
    ] {
        directory.write("bad.yaml", &file);
        for command in ["validate", "serve --listen 127.0.0.1:0"] {
            let error = directory.run_expecting_error(command);
            assert!(error.contains(&format!("bad.yaml{position}: ")), "{error}");
            assert!(error.contains(cause) && !error.contains("s3cret"), "{error}");
        }
    }
}

#[test]
fn validate_accepts_a_rules_file_an_envoy_file_or_a_directory() {
    let directory = TestDirectory::new();
    fs::create_dir_all(directory.path("etc/limits/more")).unwrap();
    directory.write("etc/rules.yaml", "server: { envoy: { configs: limits } }");
    assert!(
        directory.run_expecting_error("validate etc/rules.yaml").contains("contains no YAML file")
    );
    assert!(
        directory
            .run_expecting_error("validate etc/rules.yaml --envoy-configs gone")
            .contains("gone")
    );

    directory.write("etc/limits/shop.yaml", format!("\u{feff}{}", SHOP.replace('\n', "\r\n")));
    directory.write("etc/limits/more/blog.YML", "domain: blog\nshadow_mode: yes\n---\n");
    directory.write("etc/limits/shop.yaml.bak", SHOP);
    directory.write("etc/limits/README.md", "# Limits");
    symlink("nowhere", directory.path("etc/limits/.#shop.yaml")).unwrap();
    for path in ["etc/rules.yaml", "etc/limits"] {
        let output = directory.run(&format!("validate {path}"));
        assert!(
            output.stdout.ends_with("2 Envoy domains\n  blog  0 limits\n  shop  25 limits\n"),
            "{output:?}"
        );
        assert!(
            output.stderr.contains("blog.YML:1:1: `shadow_mode` has no effect here"),
            "{output:?}"
        );
    }
    assert!(directory.run("validate etc/limits/shop.yaml.bak").stdout.contains("1 Envoy domain\n"));
}

#[test]
fn duplicate_domain_requires_the_merge_flag() {
    let directory = TestDirectory::new();
    fs::create_dir(directory.path("limits")).unwrap();
    directory.write("limits/a.yaml", build_config(1));
    directory.write("limits/b.yaml", build_config(2).replace("user", "team"));
    assert!(
        directory
            .run_expecting_error("validate limits")
            .contains("b.yaml:1:1: another file has `shop` too")
    );
    let flags = "--envoy-configs limits --envoy-merge-domains --envoy-listen 127.0.0.1:0";
    assert_steps(&directory.serve_with(flags), "shop", &[("user=a team=a", "200 0/1 1/2")]);
}

#[test]
fn reload_preserves_usage_and_an_invalid_edit_is_ignored() {
    let (mut server, directory) = serve_shop("");
    assert_steps(&server, "shop", &[("user=vip", "200 4/5")]);
    directory.write("ratelimit/shop.yaml", build_config(10));
    assert_within(RELOAD_TIME, || server.wait_for_log("loaded").contains("1 Envoy domain"));
    assert_steps(&server, "shop", &[("user=vip", "200 8/10")]);

    for (text, expected) in [(Some("domain: shop\nunits: 1"), "7"), (Some(""), "6"), (None, "5")] {
        match text {
            Some(text) => directory.write("ratelimit/shop.yaml", text),
            None => fs::remove_file(directory.path("ratelimit/shop.yaml")).unwrap(),
        }
        server.wait_for_log("keeping the previous Envoy configuration");
        assert_steps(&server, "shop", &[("user=vip", &format!("200 {expected}/10"))]);
        let health = server.get_health();
        assert_eq!(health["status"], "degraded");
        assert!(health["envoyError"].as_str().unwrap().contains("ratelimit"));
    }
    assert!(server.get("/metrics").1.contains("tidegate_rules_error 1"));

    directory.write("ratelimit/new.yaml", build_config(6));
    server.wait_for_log("loaded 1 Envoy domain");
    assert_steps(&server, "shop", &[("user=vip", "200 0/6")]);
    assert_eq!(server.get_health()["status"], "ok");
}

#[test]
fn config_map_is_read_once_and_reloaded() {
    let directory = TestDirectory::new();
    let publish = |count| {
        fs::create_dir_all(directory.path(&format!("map/..{count}"))).unwrap();
        directory.write(&format!("map/..{count}/shop.yaml"), build_config(count));
        symlink(format!("..{count}"), directory.path("map/..data_tmp")).unwrap();
        fs::rename(directory.path("map/..data_tmp"), directory.path("map/..data")).unwrap();
    };
    publish(1);
    symlink("..data/shop.yaml", directory.path("map/shop.yaml")).unwrap();
    let mut server = directory.serve_with("--envoy-configs map --envoy-listen 127.0.0.1:0");
    assert_steps(&server, "shop", &[("user=ann", "200 0/1")]);
    publish(3);
    server.wait_for_log("loaded 1 Envoy domain");
    assert_steps(&server, "shop", &[("user=ann", "200 1/3")]);
}

#[test]
fn non_loopback_listener_requires_authorized_clients() {
    let error = TestDirectory::new()
        .run_expecting_error("serve --listen 127.0.0.1:0 --envoy-listen 0.0.0.0:0");
    assert!(error.contains("0.0.0.0:0 needs --client-networks"), "{error}");
}

#[test]
fn an_edit_that_restarts_counters_is_reported() {
    let (mut server, directory) = serve_shop("");
    directory.write("ratelimit/shop.yaml", SHOP.replace("per_unit: 1000", "per_unit: 2000"));
    server.wait_for_log("loaded 1 Envoy domain");
    assert_eq!(server.get_health().get("usageLost"), None);

    directory.write("ratelimit/shop.yaml", SHOP.replace("{ name: general, ", "{ name: other, "));
    assert!(server.wait_for_log("usage lost").contains("`envoy:shop.user:general` restarted"));
    assert_eq!(server.get_health()["usageLost"][0]["kind"], "rule-changed");
}
