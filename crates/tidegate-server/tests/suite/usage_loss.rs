//! Changes of rules that restart usage, and nodes that do not share their counters, are reported.

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::redirect::Policy;
use serde_json::Value;
use tidegate_testkit::wait_until;

use crate::admin::AdminClient;
use crate::harness::{Server, TestDirectory, get_header, serve_rules};

const RULES: &str = "rules: [{ name: api, by: user, limit: 100/month }]";
const PERIOD_CHANGED: &str =
    "usage restarts from zero for rule `api`, as its period or algorithm changed";

fn get_loss(server: &Server, kind: &str) -> Option<String> {
    let health = server.get_health();
    let loss = health["usageLost"].as_array()?.iter().find(|loss| loss["kind"] == kind)?;
    loss["message"].as_str().map(String::from)
}

#[test]
fn a_reload_is_reported_in_the_log_and_health() {
    let (mut server, directory) = serve_rules(RULES);
    directory.write("tidegate.yaml", RULES.replace("month", "week"));
    server.wait_for_log(PERIOD_CHANGED);
    assert_eq!(get_loss(&server, "rule-changed").unwrap(), PERIOD_CHANGED);
    assert_eq!(server.get_health()["status"], "ok");
}

#[test]
fn a_restart_with_other_rules_is_reported_once_and_shows_no_variable() {
    let directory = TestDirectory::with_rules(&RULES.replace("api", "'${NAME}'"));
    let layout_path = directory.path("tidegate-data/counter-layout-1.json");
    let server = Server::start(directory.command("serve").env("NAME", "SEKname"));
    wait_until(|| layout_path.exists());
    server.stop();
    let first_layout = std::fs::read_to_string(&layout_path).unwrap();
    assert!(!first_layout.contains("SEK"), "{first_layout}");

    directory.write("tidegate.yaml", RULES);
    let server = directory.serve();
    let expected = "usage restarts from zero for rule `api`, as it appears to replace `${NAME}`";
    assert!(server.log.contains(expected), "{}", server.log);
    assert_eq!(get_loss(&server, "rule-changed").unwrap(), expected);
    wait_until(|| std::fs::read_to_string(&layout_path).unwrap() != first_layout);
    server.stop();

    assert_eq!(get_loss(&directory.serve(), "rule-changed"), None);
}

#[test]
fn a_saved_layout_of_format_1_is_read() {
    let directory = TestDirectory::with_rules(&RULES.replace("month", "week"));
    std::fs::create_dir(directory.path("tidegate-data")).unwrap();
    let layout = include_str!("../fixtures/counter-layout-1.json");
    directory.write("tidegate-data/counter-layout-1.json", layout);
    assert_eq!(get_loss(&directory.serve(), "rule-changed").unwrap(), PERIOD_CHANGED);
}

#[test]
fn each_admin_response_has_the_warning() {
    let (mut server, directory) = serve_rules(RULES);
    let admin = AdminClient::new(&directory, &server);
    let (_, rule) = admin.call("PUT /admin/rules/api", "{ by: user, limit: 100/week }");
    assert_eq!(rule["warning"], PERIOD_CHANGED);
    assert_eq!(get_loss(&server, "rule-changed").unwrap(), PERIOD_CHANGED);
    let (status, unchanged_rule) = admin.call("PUT /admin/rules/api", &rule);
    assert_eq!((status, &unchanged_rule["warning"]), (200, &Value::Null));

    let request = server.request(Method::DELETE, "/admin/rules/api?revert=true");
    let reverted = request.bearer_auth(directory.read_admin_token()).send().unwrap();
    assert_eq!(reverted.status(), 204);
    assert_eq!(get_header(&reverted, "x-tidegate-warning"), PERIOD_CHANGED);

    let (_, import) = admin.call("PUT /admin/config", RULES.replace("month", "day"));
    assert_eq!(import["warning"], PERIOD_CHANGED);
    let (_, undo) = admin.call(&format!("POST /admin/changes/{}/undo", import["id"]), "");
    assert_eq!(undo["warning"], PERIOD_CHANGED);
    server.wait_for_log(PERIOD_CHANGED);
}

#[test]
fn the_dashboard_shows_the_warning_after_a_save() {
    let (server, directory) = serve_rules(RULES);
    let client = Client::builder().no_proxy().redirect(Policy::none()).build().unwrap();
    let send =
        |request: RequestBuilder| request.bearer_auth(directory.read_admin_token()).send().unwrap();
    let url = format!("http://{}/dashboard/rule?name=api", server.address);
    let editor = send(client.get(&url)).text().unwrap();
    let [csrf, version] = ["csrf", "version"].map(|name| {
        let rest = editor.split_once(&format!(r#"name="{name}" value=""#)).unwrap().1;
        rest.split('"').next().unwrap()
    });
    let form = format!("csrf={csrf}&version={version}&do=save&text={{ by: user, limit: 9/week }}");
    let cookie = get_header(&send(client.post(&url).body(form)), "set-cookie");
    let page = send(client.get(&url).header("cookie", cookie)).text().unwrap();
    assert!(page.contains(&format!("The rule is saved. Warning: {PERIOD_CHANGED}.")), "{page}");
}

#[test]
fn two_memory_nodes_on_one_database_are_reported_by_both() {
    let directories = [(); 2].map(|()| TestDirectory::with_rules(RULES));
    let database = format!("--database sqlite://{}", directories[0].path("shared.db").display());
    let mut servers = directories.each_ref().map(|directory| directory.serve_with(&database));
    for server in &mut servers {
        server.wait_for_log("each admits the whole limit");
        assert!(get_loss(server, "counters-not-shared").unwrap().contains("shared `store`"));
        assert_eq!(server.get_health()["status"], "degraded");
    }
}
