//! `compose.yaml`, as parsed by Compose itself.

use std::process::{Command, Output};

use serde_json::{Value, json};
use tidegate::policy::Networks;
use tidegate_testkit::{postgres_program, wait_until};

use super::node::Node;
use super::{ADMIN_TOKEN, DB_NAME, DB_PASSWORD, DB_USER, Stores, assert_shared, image};
use crate::harness::TestDirectory;
use crate::services::{self, ROOT};

fn run_compose_config(dot_env: &str) -> Output {
    let directory = TestDirectory::new();
    directory.write(".env", dot_env);
    let mut compose = services::command("docker-compose", "--env-file .env --file", &directory);
    compose.arg(format!("{ROOT}/compose.yaml")).args(["config", "--format", "json"]);
    compose.output().expect("run scripts/install-services")
}

fn load_services(dot_env: &str) -> Value {
    let output = run_compose_config(dot_env);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // The output is a Compose file, in which `$` is escaped as `$$`.
    let text = String::from_utf8(output.stdout).unwrap().replace("$$", "$");
    serde_json::from_str::<Value>(&text).unwrap()["services"].take()
}

fn get_volume_field<'a>(service: &'a Value, kind: &str, field: &str) -> &'a str {
    let volume =
        service["volumes"].as_array().unwrap().iter().find(|volume| volume["type"] == kind);
    volume.unwrap()[field].as_str().unwrap()
}

fn create_node(service: &Value) -> Node {
    let mut node = image::create_container();
    for (name, value) in service["environment"].as_object().unwrap() {
        node.set_variable(name, value.as_str().unwrap());
    }
    let rules = std::fs::read_to_string(format!(
        "{}/tidegate.yaml",
        get_volume_field(service, "bind", "source")
    ));
    node.write_file(get_volume_field(service, "bind", "target"), "tidegate.yaml", &rules.unwrap());
    node
}

#[test]
fn database_password_has_no_default() {
    for dot_env in ["", "DB_PASSWORD="] {
        let output = run_compose_config(dot_env);
        assert!(!output.status.success());
        assert!(String::from_utf8(output.stderr).unwrap().contains("DB_PASSWORD"));
    }
}

#[test]
fn nodes_reach_the_stores_and_publish_ports_only_on_loopback() {
    let services = load_services("DB_PASSWORD=mine");
    for name in ["node-1", "node-2"] {
        let (node, ports) = (create_node(&services[name]), &services[name]["ports"]);
        assert_eq!(node.variables["TIDEGATE_STORE"], "redis://redis:6379");
        assert_eq!(node.variables["PGHOST"], "postgres");
        assert_eq!(ports[0]["host_ip"], "127.0.0.1");
        assert_eq!(ports[0]["target"], image::get_port(&node, "TIDEGATE_LISTEN"));

        let ranges = node.variables["TIDEGATE_CLIENT_NETWORKS"].split(',');
        let clients: Networks = ranges.map(|range| range.parse::<Networks>().unwrap()).collect();
        let callers = ["172.18.0.1", "192.168.65.1", "10.89.0.1", "192.0.2.7"];
        assert_eq!(
            callers.map(|caller| clients.contains(caller.parse().unwrap())),
            [true, true, true, false]
        );
    }
    assert!(services["redis"]["ports"].is_null() && services["postgres"]["ports"].is_null());
}

#[test]
fn two_nodes_share_redis_and_postgres_with_special_characters_in_the_password() {
    let stores = Stores::start();
    let (redis_port, db_port) = (stores.redis.port.to_string(), stores.postgres.port.to_string());
    let services = load_services(&format!(
        "REDIS_HOST=127.0.0.1\nREDIS_PORT={redis_port}\nDB_HOST=127.0.0.1\nDB_PORT={db_port}
DB_NAME={DB_NAME}\nDB_USER={DB_USER}\nDB_PASSWORD='{DB_PASSWORD}'\nTIDEGATE_ADMIN_TOKEN={ADMIN_TOKEN}"
    ));
    assert_eq!(services["redis"]["command"][2], redis_port);
    assert_eq!(
        services["postgres"]["environment"],
        json!({ "PGPORT": db_port, "POSTGRES_DB": DB_NAME, "POSTGRES_USER": DB_USER, "POSTGRES_PASSWORD": DB_PASSWORD })
    );

    for store in ["redis", "postgres"].map(|name| &services[name]) {
        let words: Vec<String> =
            serde_json::from_value(store["healthcheck"]["test"].clone()).unwrap();
        let mut health_check = Command::new(postgres_program(&words[1]));
        services::run(health_check.args(&words[2..]).env("PGPORT", &db_port));
    }

    let [first, mut second] = ["node-1", "node-2"].map(|name| create_node(&services[name]));
    let servers = [first.start(), second.start()];
    assert_shared(servers.each_ref());
    for ((name, node), server) in [("node-1", &first), ("node-2", &second)].into_iter().zip(servers)
    {
        node.assert_saves_in(get_volume_field(&services[name], "volume", "target"), server);
    }

    second.set_variable("PGPASSWORD", "another");
    let refused = second.start();
    wait_until(|| {
        refused.get_health()["database"].to_string().contains("password authentication failed")
    });
}
