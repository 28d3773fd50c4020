//! Tests of the per-plan and per-address limits.

use std::time::Duration;

use plans_api::Settings;
use reqwest::Method;
use serde_json::json;

use crate::client::{Client, send};
use crate::deployment::Deployment;

test_on_both_deployments!(
    each_plan_admits_exactly_its_limit,
    upgrade_applies_immediately,
    switching_plans_does_not_reset_usage,
    invalid_change_leaves_plan_unchanged,
    registration_and_login_are_limited_by_address,
);

async fn each_plan_admits_exactly_its_limit(deployment: &Deployment) {
    let api = deployment.start().await;
    for (plan, limit) in [("FREE", 20), ("BUSINESS", 40), ("PROFESSIONAL", 100)] {
        let token = api.sign_up(&format!("{plan}@example.org"), plan).await;
        let refusal = api.assert_remaining_jokes(&token, limit).await;
        // Redis uses its own clock. With a continuous refill, the wait would be at most 180 s.
        let wait = refusal.parse_header("x-rate-limit-retry-after-seconds");
        assert!((3500..=3600).contains(&wait), "{wait}");
    }
}

async fn upgrade_applies_immediately(deployment: &Deployment) {
    let api = deployment.start().await;
    let token = api.sign_up("a@example.org", "FREE").await;
    api.assert_remaining_jokes(&token, 20).await;
    api.change_plan(&token, "BUSINESS").await;
    api.assert_remaining_jokes(&token, 20).await;
    api.change_plan(&token, "PROFESSIONAL").await;
    api.assert_remaining_jokes(&token, 60).await;
}

async fn switching_plans_does_not_reset_usage(deployment: &Deployment) {
    let api = deployment.start().await;
    let token = api.sign_up("a@example.org", "BUSINESS").await;
    api.assert_remaining_jokes(&token, 40).await;
    for plan in ["FREE", "BUSINESS", "BUSINESS", "FREE", "BUSINESS"] {
        api.change_plan(&token, plan).await;
        api.assert_remaining_jokes(&token, 0).await;
    }
}

async fn invalid_change_leaves_plan_unchanged(deployment: &Deployment) {
    let api = deployment.start().await;
    let token = api.sign_up("a@example.org", "BUSINESS").await;
    api.put_plan(&token, json!({ "PlanId": "gold" })).await.assert_error("404 NOT_FOUND");
    api.put_plan(&token, json!({})).await.assert_error("400 BAD_REQUEST");
    api.assert_remaining_jokes(&token, 40).await;
}

/// Posts an empty body with `client_ip` in `X-Forwarded-For`, and returns the status.
async fn post_forwarded(api: &Client, path: &str, client_ip: &str) -> u16 {
    send(api.request(Method::POST, path).header("x-forwarded-for", client_ip)).await.status
}

async fn registration_and_login_are_limited_by_address(deployment: &Deployment) {
    let direct = deployment.start().await;
    let settings = Settings { trusted_proxies: vec!["127.0.0.1".into()], ..deployment.settings() };
    let proxied = deployment.start_with(settings).await;

    for (path, limit, expected_text) in
        [("/api/v1/user", 20, "registrations"), ("/api/v1/auth/login", 10, "log in")]
    {
        for attempt in 0..limit {
            assert_eq!(post_forwarded(&direct, path, &format!("192.0.2.{attempt}")).await, 400);
            assert_eq!(post_forwarded(&proxied, path, "198.51.100.1").await, 400);
        }
        let description = direct.post(path, json!({})).await.assert_error("429 TOO_MANY_REQUESTS");
        assert!(description.contains(expected_text), "{description}");
        assert_eq!(post_forwarded(&proxied, path, "198.51.100.1").await, 429);
        assert_eq!(post_forwarded(&proxied, path, "198.51.100.2").await, 400);
    }
    assert_eq!(direct.get("/api/v1/plan").await.status, 200);
}

/// This runs only in memory, because `ManualClock` does not affect Redis.
#[tokio::test]
async fn quota_refills_fully_after_one_hour() {
    let deployment = Deployment::sqlite_and_memory();
    let api = deployment.start().await;
    let token = api.sign_up("a@example.org", "BUSINESS").await;
    // (elapsed seconds, expected admissions, expected retry time in seconds)
    for (elapsed_seconds, jokes, wait) in
        [(0, 40, 3600), (1800, 0, 1800), (1799, 0, 1), (1, 40, 3600)]
    {
        deployment.clock.advance(Duration::from_secs(elapsed_seconds));
        let refusal = api.assert_remaining_jokes(&token, jokes).await;
        assert_eq!(refusal.parse_header("x-rate-limit-retry-after-seconds"), wait);
        assert_eq!(refusal.parse_header("retry-after"), wait);
    }
}
