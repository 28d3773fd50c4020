//! Sessions, CSRF protection and the limit on sign-in attempts.

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::redirect::Policy;
use serde_json::json;
use tidegate_testkit::Redis;

use super::{TOKEN, count_allowed, start_node};
use crate::harness::{Server, get_header};

const RULES: &str = "rules: [{ name: private-rule, by: user, limit: 1/1d }]";
const CUSTOMER: &str = "/customer?attribute=user&value=alice";
const PAGES: [&str; 11] = [
    "",
    "/",
    "/live",
    "/customers",
    CUSTOMER,
    "/rules",
    "/rule",
    "/rule?name=private-rule",
    "/lists",
    "/bans",
    "/changes",
];
/// The path, a valid form and the expected status of each action.
const ACTIONS: [(&str, &str, u16); 7] = [
    ("/customers", "attribute=user&value=alice", 303),
    (CUSTOMER, "do=reset", 303),
    ("/rule", r#"do=save&text={"name":"new","by":"global","limit":"0/1d"}"#, 303),
    ("/lists", "do=add&list=exempt&entry=user: alice&lasts=1d", 303),
    ("/bans", "lift=none", 404),
    ("/changes", "undo=2", 303),
    ("/sign-out", "", 303),
];

struct DashboardClient(Client);

impl DashboardClient {
    fn new() -> Self {
        Self(Client::builder().no_proxy().redirect(Policy::none()).build().unwrap())
    }

    fn get(&self, server: &Server, path: &str) -> RequestBuilder {
        self.0.get(format!("http://{}/dashboard{path}", server.address))
    }

    fn post(&self, server: &Server, path: &str, form: &str) -> RequestBuilder {
        self.0.post(format!("http://{}/dashboard{path}", server.address)).body(form.to_owned())
    }

    fn sign_in(&self, server: &Server, token: &str) -> RequestBuilder {
        self.post(server, "/sign-in", &format!("token={token}"))
    }

    /// Signs in, and returns the session cookie and the CSRF token.
    fn create_session(&self, server: &Server) -> (String, String) {
        let set = get_header(&self.sign_in(server, TOKEN).send().unwrap(), "set-cookie");
        let cookie = set.split(';').next().unwrap().to_owned();
        let page = self.get(server, "").header("cookie", &cookie).send().unwrap().text().unwrap();
        (cookie, extract_value(&page, r#"name="csrf" value=""#))
    }
}

fn extract_value(page: &str, start: &str) -> String {
    page.split_once(start).unwrap().1.split('"').next().unwrap().to_owned()
}

fn get_status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

#[test]
fn pages_require_a_session_and_actions_require_its_csrf_token() {
    let (_directory, server) = start_node(RULES);
    let client = DashboardClient::new();
    let alice = &json!({ "user": "alice" });
    assert_eq!(count_allowed(&server, alice, 2), 1);
    let [(cookie, csrf_token), (_, others_token)] =
        [(); 2].map(|()| client.create_session(&server));
    let mut altered = cookie.clone();
    altered.replace_range(30..31, if &cookie[30..31] == "A" { "B" } else { "A" });
    let invalid_credentials = [
        ("accept", "*/*"),
        ("cookie", &altered),
        ("cookie", &format!("tidegate_session={TOKEN}")),
        ("authorization", "Bearer guess"),
    ];

    for path in PAGES {
        for (name, value) in invalid_credentials {
            let response = client.get(&server, path).header(name, value).send().unwrap();
            assert_eq!(response.status(), 401, "{path} {value}");
            assert!(response.text().unwrap().contains("<h1>Sign in</h1>"));
        }
        assert_eq!(get_status(client.get(&server, path).bearer_auth(TOKEN)), 200, "{path}");
        let response = client.get(&server, path).header("cookie", &cookie).send().unwrap();
        assert_eq!(response.status(), 200, "{path}");
        assert!(get_header(&response, "content-security-policy").starts_with("default-src 'none'"));
        assert_eq!(get_header(&response, "cache-control"), "no-store");
    }
    for (path, form, _) in ACTIONS {
        let with = |token: &str| client.post(&server, path, &format!("{form}&csrf={token}"));
        for (name, value) in invalid_credentials {
            assert_eq!(get_status(with(&csrf_token).header(name, value)), 401, "{path} {value}");
        }
        for forged in
            [with(""), with(&others_token), with(&csrf_token).header("sec-fetch-site", "same-site")]
        {
            assert_eq!(get_status(forged.header("cookie", &cookie)), 403, "{path}");
        }
        assert_eq!(get_status(with("").bearer_auth(TOKEN)), 403, "{path}");
        let separator = if path.contains('?') { '&' } else { '?' };
        let as_link = client.get(&server, &format!("{path}{separator}{form}&csrf={csrf_token}"));
        assert!(get_status(as_link.header("cookie", &cookie)) < 400, "{path}");
    }
    assert_eq!((count_allowed(&server, alice, 1), &server.get_health()["rules"]), (0, &json!(1)));

    for (path, form, expected) in ACTIONS {
        let request = client.post(&server, path, &format!("{form}&csrf={csrf_token}"));
        assert_eq!(get_status(request.header("cookie", &cookie)), expected, "{path}");
    }
    assert_eq!(count_allowed(&server, alice, 2), 2);
    assert_eq!(get_status(client.get(&server, "").header("cookie", &cookie)), 401);
}

#[test]
fn sign_in_is_limited_per_address_and_redirects_only_to_the_dashboard() {
    let client = DashboardClient::new();
    let from =
        |server, address, token| client.sign_in(server, token).header("x-forwarded-for", address);
    let (_a, proxied) = start_node("identity: { trusted_proxies: [127.0.0.1] }");
    let (_b, direct) = start_node(RULES);
    for (server, other_address_status) in [(&proxied, 303), (&direct, 429)] {
        assert_eq!(
            get_status(from(server, "192.0.2.1", TOKEN).header("sec-fetch-site", "cross-site")),
            403
        );
        assert_eq!(
            [(); 6].map(|()| get_status(from(server, "192.0.2.1", "guess"))),
            [401, 401, 401, 401, 401, 429]
        );
        let response = from(server, "192.0.2.1", TOKEN).send().unwrap();
        assert_eq!(response.status(), 429);
        assert!((1..=60).contains(&get_header(&response, "retry-after").parse::<u64>().unwrap()));
        assert_eq!(get_status(from(server, "192.0.2.2", TOKEN)), other_address_status);
    }

    for (next, expected) in [
        ("/dashboard/rule?name=api", "/dashboard/rule?name=api"),
        ("//example.com/dashboard", "/dashboard"),
        ("https://example.com/dashboard", "/dashboard"),
        ("/dashboard%0d%0aset-cookie:a=b", "/dashboard"),
    ] {
        let response = client.sign_in(&proxied, &format!("{TOKEN}&next={next}")).send().unwrap();
        assert_eq!(get_header(&response, "location"), expected);
    }
    for (name, value, end) in [
        ("origin", "http://localhost", "Max-Age=43200; HttpOnly; SameSite=Lax"),
        ("origin", "https://limits.example.com", "HttpOnly; SameSite=Lax; Secure"),
        ("x-forwarded-proto", "https", "HttpOnly; SameSite=Lax; Secure"),
    ] {
        let response = client.sign_in(&proxied, TOKEN).header(name, value).send().unwrap();
        assert!(get_header(&response, "set-cookie").ends_with(end), "{value}");
    }
}

#[test]
fn session_is_valid_and_revoked_on_every_node_of_a_store() {
    let redis = Redis::start();
    let client = DashboardClient::new();
    let rules = format!("store: {{ url: '{}', timeout: 5s }}\n{RULES}", redis.url());
    let [(_a, one), (_b, other)] = [(); 2].map(|()| start_node(&rules));
    let (cookie, csrf_token) = client.create_session(&one);
    let get = |server, path: &str| client.get(server, path).header("cookie", &cookie);
    let text = |server, path| get(server, path).send().unwrap().text().unwrap();

    let live = format!("/live?node={}", extract_value(&text(&one, ""), r#"data-node=""#));
    assert_eq!([&one, &other].map(|node| get_status(get(node, &live))), [200, 204]);
    // Each node has its own database.
    assert!(text(&other, "/rules").contains("Nothing can be changed here"));
    assert!(text(&other, "/customers").contains("This database"));

    let sign_out = client.post(&other, "/sign-out", &format!("csrf={csrf_token}"));
    let response = sign_out.header("cookie", &cookie).send().unwrap();
    assert!(
        get_header(&response, "set-cookie")
            .starts_with("tidegate_session=; Path=/dashboard; Max-Age=0")
    );
    assert_eq!([&one, &other].map(|node| get_status(get(node, ""))), [401, 401]);
}
