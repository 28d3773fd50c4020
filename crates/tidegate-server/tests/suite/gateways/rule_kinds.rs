//! Bans, subjects, calendar quotas and holds, behind each real proxy.

use reqwest::Method;
use serde_json::json;

use super::deployment::Deployment;
use super::get_header;
use super::proxy::ProxyKind;

pub fn bans_and_subjects_plans_apply(kind: ProxyKind) {
    let rules = "
rules:
  - { name: login, match: { path: /login }, by: ip, limit: 1/1h, ban: { after: 1/1h, for: 10h } }
  - { name: quota, match: { path: /api }, by: ip, limit: 1/year, plans: { pro: 3/year } }";
    let deployment = Deployment::start(kind, rules);
    let get_retry_after = |admitted, path| {
        (0..admitted).for_each(|_| assert_eq!(deployment.get_status(path, &[]), 200, "{path}"));
        let refused = deployment.get(path, &[]);
        assert_eq!(refused.status(), 429, "{path}");
        get_header(&refused, "retry-after").unwrap().parse::<i64>().unwrap()
    };
    assert!((35_900..=36_000).contains(&get_retry_after(1, "/login")));
    assert_eq!(deployment.request(3, Method::GET, "/login").send().unwrap().status(), 200);

    let renews = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(5);
    let token = deployment.directory.read_admin_token();
    let put = deployment.tidegate.request(Method::PUT, "/admin/subjects/ip/127.0.0.2");
    let subject = json!({ "plan": "pro", "renews": renews.to_string() });
    assert_eq!(put.bearer_auth(token).json(&subject).send().unwrap().status(), 200);
    assert!((17_900..=18_000).contains(&get_retry_after(3, "/api")));
}

pub fn no_hold_is_opened(kind: ProxyKind) {
    let rules = "
rules:
  - { name: streams, match: { path: /stream }, by: ip, limit: [1 concurrent, 3/52w] }
  - { name: failures, match: { path: /login }, by: ip, limit: 2/52w, charge_on: [401] }";
    let mut deployment = Deployment::start(kind, rules);
    assert_eq!([(); 4].map(|()| deployment.get_status("/stream", &[])), [200, 200, 200, 429]);
    assert_eq!([(); 3].map(|()| deployment.get_status("/login", &[])), [200, 200, 429]);
    // No concurrency slot was acquired.
    let peek = json!({ "rule": "streams", "attributes": { "ip": "127.0.0.2" }, "cost": 0, "detail": true });
    let limits = &deployment.tidegate.check(peek)["limits"];
    let slots = limits.as_array().unwrap().iter().find(|limit| limit["limit"] == 1);
    assert_eq!(slots.unwrap()["remaining"], 1, "{limits}");

    deployment.tidegate.terminate();
    deployment.tidegate.wait_for_log("stopped");
    for rule in ["streams", "failures"] {
        let warning = format!("rule `{rule}` charges every attempt");
        assert_eq!(
            deployment.tidegate.log.matches(&warning).count(),
            1,
            "{}",
            deployment.tidegate.log
        );
    }
}
