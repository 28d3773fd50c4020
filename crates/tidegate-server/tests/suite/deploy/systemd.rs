//! The command of the systemd unit.

use serde_json::json;

use super::node::Node;
use super::read_repository_file;

#[test]
fn counters_persist_in_the_state_directory_across_a_restart() {
    let unit = read_repository_file("deploy/systemd/tidegate.service");
    let setting = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    let node = Node::new(setting("ExecStart=").split(' ').skip(1));
    node.write_file(
        "/etc/tidegate",
        "tidegate.yaml",
        &read_repository_file("deploy/rules/tidegate.yaml"),
    );

    let login = json!({ "attributes": { "path": "/login", "method": "POST", "ip": "192.0.2.7" } });
    for remaining in [4, 3] {
        let server = node.start();
        assert_eq!(server.check(&login)["remaining"], remaining);
        node.assert_saves_in(&format!("/var/lib/{}", setting("StateDirectory=")), server);
    }
}
