//! The last stage of the Dockerfile.

use serde_json::json;

use super::node::Node;
use super::read_repository_file;

/// Returns the arguments of each occurrence of `instruction`.
fn find_instructions(instruction: &str) -> Vec<String> {
    let dockerfile = read_repository_file("Dockerfile");
    let lines = dockerfile.rsplit_once("\nFROM ").unwrap().1.lines();
    lines
        .filter_map(|line| Some(line.strip_prefix(instruction)?.strip_prefix(' ')?.into()))
        .collect()
}

fn find_instruction(instruction: &str) -> String {
    let [text] = find_instructions(instruction).try_into().unwrap();
    text
}

fn parse_exec_form(instruction: &str) -> Vec<String> {
    let text = find_instruction(instruction);
    serde_json::from_str(&text[text.find('[').unwrap()..]).unwrap()
}

pub fn create_container() -> Node {
    assert_eq!(parse_exec_form("ENTRYPOINT"), ["tidegate"]);
    let mut node = Node::new(parse_exec_form("CMD").iter().map(String::as_str));
    node.working_directory = find_instruction("WORKDIR");
    for variable in find_instructions("ENV") {
        let (name, value) = variable.split_once('=').unwrap();
        node.set_variable(name, value);
    }
    node
}

/// Returns the port in `variable`, whose address must be `0.0.0.0`.
pub fn get_port(container: &Node, variable: &str) -> u16 {
    container.variables[variable].strip_prefix("0.0.0.0:").unwrap().parse().unwrap()
}

#[test]
fn container_does_not_start_without_authorized_clients() {
    let container = create_container();
    let output = container.command(&container.arguments).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("needs --client-networks"));
    assert_eq!(output.status.code(), Some(2));
}

#[test]
fn health_check_passes_while_the_server_responds() {
    let mut container = create_container();
    let no_redis = format!("redis://127.0.0.1:{}", tidegate_testkit::find_free_port());
    container.set_variable("TIDEGATE_STORE", &no_redis);
    let server = container.start();
    assert_eq!(server.check(json!({ "key": "/search" }))["rule"], "search");

    let (address, health_check) = (server.address.clone(), parse_exec_form("HEALTHCHECK"));
    assert_eq!(health_check[0], "tidegate");
    let probe = |server: &str| {
        let output = container.command(&health_check[1..]).env("TIDEGATE_SERVER", server).output();
        let output = output.unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (code, printed) = probe(&address);
    assert!(code == 0 && printed.starts_with(r#"{"status":"degraded""#), "{printed}");
    let (code, printed) = probe(&format!("{address}/elsewhere"));
    assert!(code == 1 && printed.contains("404"), "{printed}");
    container.assert_saves_in(&find_instruction("VOLUME"), server);
    let (code, printed) = probe(&address);
    assert!(code == 1 && printed.contains("cannot reach"), "{printed}");
}
