//! `/admin`, and the commands `explain` and `reset`.

use std::time::Duration;

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tidegate::{Check, Gate};
use tidegate_testkit::{Redis, SqlKind, SqlServer, wait_until};

use crate::harness::{Server, TestDirectory, assert_within, get_header, serve_rules};

const RULES: &str = "
defaults: { missing: skip }
rules:
  - { name: api, by: user, limit: 1/52w, plans: { business: 2/52w } }
  - { name: login, by: header.x-api-key, limit: 1/52w, ban: { after: 1/1m, for: 1h } }";

/// A client of the admin API. It validates each JSON response against the OpenAPI document.
pub struct AdminClient<'a> {
    server: &'a Server,
    token: String,
    document: Value,
}

impl<'a> AdminClient<'a> {
    pub fn new(directory: &TestDirectory, server: &'a Server) -> Self {
        let token = directory.read_admin_token();
        let document = serde_json::from_str(&server.get("/openapi.json").1).unwrap();
        Self { server, token, document }
    }

    fn request(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        self.server.request(method.parse().unwrap(), path).bearer_auth(&self.token)
    }

    pub fn call(&self, line: &str, body: impl ToString) -> (u16, Value) {
        let response = self.request(line).body(body.to_string()).send().unwrap();
        let status = response.status().as_u16();
        let response = response.json().unwrap_or_default();
        if status == 200 {
            let (method, path) = line.split('?').next().unwrap().split_once(' ').unwrap();
            let is_route = |route: &str| {
                let mut segments = route.split('/').zip(path.split('/'));
                route.split('/').count() == path.split('/').count()
                    && segments.all(|(a, b)| a == b || a.starts_with('{'))
            };
            let mut routes = self.document["paths"].as_object().unwrap().iter();
            let operation =
                &routes.find(|(route, _)| is_route(route)).unwrap().1[method.to_lowercase()];
            let mut schema =
                operation["responses"]["200"]["content"]["application/json"]["schema"].clone();
            schema["components"] = self.document["components"].clone();
            jsonschema::validate(&schema, &response)
                .unwrap_or_else(|error| panic!("{line}: {error}"));
        }
        (status, response)
    }

    #[track_caller]
    fn call_ok(&self, line: &str, body: impl ToString) -> Value {
        let (status, response) = self.call(line, body);
        assert!([200, 204].contains(&status), "{line}: {status} {response}");
        response
    }
}

fn get_limit(server: &Server, user: &str) -> Value {
    server.check(json!({ "attributes": { "user": user }, "cost": 0 }))["limit"].clone()
}

#[test]
fn every_admin_route_requires_the_token() {
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with("--client-tokens client");
    let admin = AdminClient::new(&directory, &server);
    let mut lines = Vec::new();
    for (path, operations) in admin.document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            assert_eq!(
                path.starts_with("/admin"),
                operation["security"] == json!([{ "admin": [] }])
            );
            let path = ["{id}", "{name}", "{attribute}", "{value}"]
                .iter()
                .fold(path.clone(), |path, placeholder| path.replace(placeholder, "1"));
            lines.extend(path.starts_with("/admin").then(|| (method.to_uppercase(), path)));
        }
    }
    assert_eq!(lines.len(), 23);
    let token = &admin.token;
    let invalid_credentials = [
        "Bearer".into(),
        "Bearer client".into(),
        format!("Bearer {}", &token[1..]),
        format!("Basic {token}"),
    ];
    for (method, path) in &lines {
        for credential in invalid_credentials.iter().map(Some).chain([None]) {
            let request =
                server.request(method.parse().unwrap(), path).header("x-tidegate-token", "client");
            let request = credential
                .into_iter()
                .fold(request, |request, line| request.header("authorization", line));
            assert_eq!(request.body("{}").send().unwrap().status(), 401, "{method} {path}");
        }
        // The route must exist, or the 401 would prove nothing.
        let (status, response) = admin.call(&format!("{method} {path}"), "");
        assert!(
            ![401, 405].contains(&status) && !response.to_string().contains("no such route"),
            "{path}"
        );
    }
}

#[test]
fn admin_changes_reach_every_node_within_two_seconds() {
    let redis = Redis::start();
    let postgres = SqlServer::start(SqlKind::Postgres);
    let store = redis.url();
    let database = postgres.new_database();
    let rules = format!("store: {{ url: '{store}', timeout: 10s }}\ndatabase: {database}{RULES}");
    let directories = [(); 2].map(|()| TestDirectory::with_rules(&rules));
    let servers = directories.each_ref().map(TestDirectory::serve);
    let [first, second] = [0, 1].map(|node| AdminClient::new(&directories[node], &servers[node]));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let embedded = runtime.block_on(Gate::from_yaml(&rules)).unwrap();

    first.call_ok("PUT /admin/subjects/user/alice", json!({ "plan": "business" }));
    let alice = json!({ "attributes": { "user": "alice" } });
    let outcomes = [(); 3].map(|()| servers[0].check(&alice)["allowed"].clone());
    assert_eq!(outcomes, [true, true, false]);
    let explanation = first.call_ok("POST /admin/explain", &alice);
    assert_eq!((&explanation["allowed"], &explanation["rule"]), (&json!(false), &json!("api")));
    assert_eq!(
        explanation["rules"][0]["plan"],
        json!({ "value": "business", "from": "user `alice`" })
    );
    assert_eq!(explanation["rules"][0]["limits"][0]["remaining"], 0);

    let raise = json!({ "overrides": { "api": "9/52w" }, "overridesExpire": { "api": "2090-01-01T00:00:00.000Z" } });
    assert_eq!(first.call_ok("PATCH /admin/subjects/user/alice", &raise)["plan"], "business");
    first.call_ok("PUT /admin/rules/api", "{ by: user, limit: 5/52w }");
    first.call_ok("POST /admin/deny", json!({ "match": { "path": "/wp-admin" }, "note": "scans" }));
    let bob = Check::new().with("user", "bob").cost(0);
    wait_until(|| get_limit(&servers[1], "alice") == 9 && get_limit(&servers[1], "bob") == 5);
    wait_until(|| runtime.block_on(embedded.check(&bob)).unwrap().limit() == Some(5));
    let forwarded =
        servers[1].request(reqwest::Method::GET, "/auth").header("x-forwarded-method", "GET");
    let forwarded =
        forwarded.header("x-forwarded-uri", "/wp-admin").header("x-forwarded-for", "192.0.2.1");
    wait_until(|| forwarded.try_clone().unwrap().send().unwrap().status() == 403);

    // A ban of a secret key is created on one node, and listed and lifted on the other.
    let keyed = json!({ "attributes": { "header.x-api-key": "sk-live-1" } });
    assert_eq!([(); 2].map(|()| servers[0].check(&keyed))[1]["reason"], "banned");
    wait_until(|| second.call_ok("GET /admin/bans", "")["bans"][0]["rule"] == "login");
    let ban = second.call_ok("GET /admin/bans", "")["bans"][0]["id"].clone();
    second.call_ok(&format!("DELETE /admin/bans/{}", ban.as_str().unwrap()), "");
    assert_eq!(second.call_ok("POST /admin/explain", &keyed)["reason"], "limit");
    assert_eq!(second.call_ok("POST /admin/reset", &keyed)["allowed"], true);

    let history = second.call_ok("GET /admin/changes", "")["changes"].clone();
    assert_eq!(
        (&history[3]["summary"], &history[3]["actor"]),
        (&json!("Changed rule `api`"), &json!("API (127.0.0.1)"))
    );
    second.call_ok(&format!("POST /admin/changes/{}/undo", history[3]["id"]), "");
    wait_until(|| get_limit(&servers[0], "bob") == 1);

    // Each change but the first is made just after a poll, which is the worst case.
    for tenant in 0..3 {
        let attributes = json!({ "tenant": tenant });
        first.call_ok("POST /admin/deny", json!({ "match": attributes }));
        let check = json!({ "attributes": attributes });
        assert_within(Duration::from_secs(2), || servers[1].check(&check)["reason"] == "denied");
    }

    let other_directory = TestDirectory::with_rules(&format!("store: {{ url: '{store}' }}{RULES}"));
    let _other_server = other_directory.serve();
    let (status, response) = first.call("DELETE /admin/rules/api", "");
    assert!(
        status == 409 && response["error"].as_str().unwrap().contains("the same `database`"),
        "{response}"
    );
}

#[test]
fn writes_check_etags_and_return_the_change_id() {
    let (server, directory) = serve_rules(RULES);
    let admin = AdminClient::new(&directory, &server);
    let rule = |limit| json!({ "name": "api", "by": "user", "limit": limit });
    for (path, [first, second]) in [
        ("/admin/rules/api", ["3/1h", "4/1h"].map(rule)),
        ("/admin/config", ["5/1h", "6/1h"].map(|limit| json!({ "rules": [rule(limit)] }))),
        (
            "/admin/subjects/user/a",
            ["7/1h", "8/1h"].map(|limit| json!({ "overrides": { "api": limit } })),
        ),
    ] {
        let put = |body: &Value, (name, value): (&str, &str)| {
            admin.request(&format!("PUT {path}")).header(name, value).json(body).send().unwrap()
        };
        put(&first, ("if-match", "*")).error_for_status().unwrap();
        let tag = get_header(&admin.request(&format!("GET {path}")).send().unwrap(), "etag");
        assert_eq!(admin.call(&format!("PUT {path}"), &second).0, 428);
        assert_eq!(put(&second, ("if-none-match", "*")).status(), 412);
        let change = get_header(&put(&second, ("if-match", &tag)), "x-tidegate-change");
        assert_eq!(put(&first, ("if-match", &tag)).status(), 412);
        assert_eq!(admin.call_ok(&format!("GET /admin/changes/{change}"), "")["canUndo"], true);
    }
    let cleared = json!({ "plan": "business", "overrides": { "api": null } });
    assert_eq!(admin.call_ok("PATCH /admin/subjects/user/a", cleared).get("overrides"), None);
    let (status, response) = admin.call("PUT /admin/rules/x", "by: user\nlimit: lots");
    assert!(
        status == 400 && response["error"].as_str().unwrap().starts_with("line 2, column 8"),
        "{response}"
    );
    assert_eq!(admin.call("DELETE /admin/rules/api?revrt=true", "").0, 400);
    admin.call_ok("DELETE /admin/rules/api", "");
    assert_eq!(admin.call("GET /admin/rules/api", "").0, 404);
    admin.call_ok("DELETE /admin/rules/api?revert=true", "");
    assert_eq!(admin.call_ok("GET /admin/rules", "")["rules"][0]["origin"], "file");

    let entry = admin
        .call_ok("POST /admin/exempt", "{ match: { user: a }, expires: '2090-01-01T00:00:00Z' }");
    assert_eq!(admin.call_ok("GET /admin/exempt", "")["entries"], json!([entry]));
    assert_eq!(get_limit(&server, "a"), Value::Null);
    admin.call_ok(&format!("DELETE /admin/exempt/{}", entry["id"].as_str().unwrap()), "");
    assert_eq!(get_limit(&server, "a"), 2);
}

#[test]
fn export_is_a_valid_rules_file_and_conflicts_are_reported() {
    let directory = TestDirectory::new();
    directory.write("tidegate.yaml", RULES);
    let mut server = directory.serve();
    let admin = AdminClient::new(&directory, &server);
    admin.call_ok("PUT /admin/rules/api", "{ by: user, limit: 5/52w }");
    let export = admin.request("GET /admin/config?format=yaml").send().unwrap().text().unwrap();
    directory.write("export.yaml", &export);
    assert!(directory.run("validate export.yaml").stdout.contains("api    5/52w"));

    directory.write("tidegate.yaml", RULES.replace("limit: 1/52w, plans", "limit: 3/52w, plans"));
    server.wait_for_log("rule `api` has changed in the rules file");
    wait_until(|| server.get_health()["status"] == "degraded");
    assert!(server.get_health()["changesError"].as_str().unwrap().contains("rule `api`"));
    assert_eq!(get_limit(&server, "a"), 5);
    directory.write("tidegate.yaml", &export);
    wait_until(|| server.get_health()["status"] == "ok");
}

#[test]
fn commands_escape_bidi_control_characters() {
    let (server, directory) = serve_rules(RULES);
    for control in ['\u{61c}', '\u{200f}', '\u{202e}', '\u{2067}'] {
        let run = |command| {
            directory.run(&format!("{command} --server {} -a user=a{control}b", server.address))
        };
        for command in ["explain", "reset"] {
            let output = run(command);
            assert!(
                output.stdout.contains("`a\u{fffd}b`") && !output.stdout.contains(control),
                "{output:?}"
            );
        }
        assert!(run("explain --json").stdout.contains(&format!("a{control}b")));

        let line = format!(r#"{{"time": 0, "count": 2, "attributes": {{"user": "a{control}b"}}}}"#);
        directory.write("log", line);
        let output = directory.run("replay log");
        assert!(output.stdout.contains(&format!("a{}b", control.escape_default())), "{output:?}");
    }
}

#[test]
fn explain_and_reset_commands_print_their_results() {
    let (server, directory) = serve_rules(RULES);
    let run = |command| format!("{command} --server {} -a user=al\u{1b}ice", server.address);
    assert_eq!(directory.run(&run("check")).code, 0);
    let explained = directory.run(&run("explain"));
    assert!(
        explained.code == 1 && explained.stdout.starts_with("Refused by rule `api`"),
        "{explained:?}"
    );
    assert!(
        explained.stdout.contains("  1/52w: 0 left, fully replenished in")
            && !explained.stdout.contains('\u{1b}')
    );
    let reset = directory.run(&run("reset")).stdout;
    assert!(
        reset.starts_with("Reset `al\u{fffd}ice` under rule `api`.\nAllowed: under"),
        "{reset}"
    );
    let explained = directory.run(&run("explain --json"));
    assert!(
        explained.code == 0 && explained.stdout.starts_with(r#"{"allowed":true"#),
        "{explained:?}"
    );

    assert!(
        directory
            .run_expecting_error(&run("reset --admin-token wrong"))
            .contains("rejected the admin token (401)")
    );
    assert!(
        directory
            .run_expecting_error(&run("reset --data-dir none"))
            .contains("set TIDEGATE_ADMIN_TOKEN")
    );
    assert!(
        directory
            .run_expecting_error(&format!("reset k --server {}", server.address))
            .contains("nothing was reset")
    );
}
