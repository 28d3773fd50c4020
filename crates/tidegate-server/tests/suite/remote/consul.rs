//! The documented Consul set-up, against a real Consul that requires a token.

use serde_json::json;
use tidegate_testkit::{find_free_port, wait_until};

use super::{build_polling_arguments, build_rules, get_remaining, get_rules_error};
use crate::harness::{Server, TestDirectory};
use crate::services::{self, BackgroundProcess};

const TOKEN: &str = "3f0c5d2e-7b1a-4c8e-9d6f-0a2b4c6d8e1f";

#[test]
fn rules_reload_from_a_key_and_survive_a_consul_outage() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    let ports = json!({
        "http": port, "server": find_free_port(), "serf_lan": find_free_port(), "serf_wan": -1, "dns": -1, "grpc": -1,
    });
    let settings = json!({
        "bind_addr": "127.0.0.1", "client_addr": "127.0.0.1", "ports": ports,
        "disable_update_check": true, "connect": { "enabled": false }, "primary_datacenter": "dc1",
        "acl": { "enabled": true, "default_policy": "deny", "tokens": { "master": TOKEN } },
    });
    directory.write("consul.json", settings.to_string());
    let consul = |arguments: &str| {
        let mut command = services::command("consul", arguments, &directory);
        command
            .env("CONSUL_HTTP_ADDR", format!("127.0.0.1:{port}"))
            .env("CONSUL_HTTP_TOKEN", TOKEN);
        command
    };
    let agent = BackgroundProcess::start(&mut consul("agent -dev -config-file consul.json"));
    let publish = |count| {
        directory.write("rules.yaml", build_rules(count));
        wait_until(|| {
            consul("kv put tidegate/rules @rules.yaml").output().unwrap().status.success()
        });
    };
    publish(100);

    let url = format!("http://127.0.0.1:{port}/v1/kv/tidegate/rules?raw");
    assert!(
        directory
            .run_expecting_error(&format!("validate {url}"))
            .contains("the response status is 403")
    );
    let mut not_raw = directory.command(&format!("validate {}", url.replace("?raw", "")));
    let output =
        not_raw.env("TIDEGATE_CONFIG_HEADERS", format!("X-Consul-Token: {TOKEN}")).output();
    assert!(String::from_utf8(output.unwrap().stderr).unwrap().contains("add `?raw`"));
    let serve = || {
        let mut command = directory.command(&format!("serve {}", build_polling_arguments(&url)));
        Server::start(command.env("TIDEGATE_CONFIG_HEADERS", format!("X-Consul-Token: {TOKEN}")))
    };
    let server = serve();
    server.check(json!({ "cost": 30 }));
    publish(200);
    wait_until(|| get_remaining(&server) == 170);

    services::run(&mut consul("kv delete tidegate/rules"));
    wait_until(|| get_rules_error(&server).contains("the response status is 404"));
    drop(agent);
    wait_until(|| get_rules_error(&server).contains("cannot fetch"));
    assert_eq!(get_remaining(&server), 170);
    server.stop();
    assert_eq!(get_remaining(&serve()), 170);
}
