//! Registration and login.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use crate::client::{PASSWORD, send};
use crate::deployment::Deployment;

test_on_both_deployments!(
    email_address_is_case_insensitive,
    only_one_concurrent_registration_succeeds,
    invalid_registration_creates_no_account,
    failed_login_does_not_reveal_which_field_is_wrong,
);

async fn email_address_is_case_insensitive(deployment: &Deployment) {
    let api = deployment.start().await;
    assert_eq!(api.register("Zoé@Example.org", "FREE").await.status, 201);
    api.register("ZOÉ@example.ORG", "BUSINESS").await.assert_error("409 CONFLICT");
    assert_eq!(api.log_in("zoé@EXAMPLE.org", PASSWORD).await.status, 200);
    assert_eq!(
        api.register("zoe@example.org", "FREE").await.status,
        201,
        "accents are significant"
    );
}

async fn only_one_concurrent_registration_succeeds(deployment: &Deployment) {
    let api = deployment.start().await;
    let responses = join_all((0..4).map(|_| api.register("a@example.org", "FREE"))).await;
    let mut statuses: Vec<_> = responses.iter().map(|response| response.status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 409, 409, 409]);
}

async fn invalid_registration_creates_no_account(deployment: &Deployment) {
    let api = deployment.start().await;
    let free = api.find_plan_id("FREE").await;
    let valid_body = json!({ "EmailId": "a@example.org", "Password": PASSWORD, "PlanId": free });
    let invalid_fields = [
        ("EmailId", json!("example.org"), "400 BAD_REQUEST"),
        ("EmailId", json!("@example.org"), "400 BAD_REQUEST"),
        ("EmailId", json!("a@"), "400 BAD_REQUEST"),
        ("EmailId", json!("a@b@example.org"), "400 BAD_REQUEST"),
        ("EmailId", json!("a@example.org "), "400 BAD_REQUEST"),
        ("EmailId", json!("a\0@example.org"), "400 BAD_REQUEST"),
        ("EmailId", json!("a".repeat(243) + "@example.org"), "400 BAD_REQUEST"),
        ("Password", json!(" "), "400 BAD_REQUEST"),
        ("Password", json!(null), "400 BAD_REQUEST"),
        ("PlanId", json!(1), "400 BAD_REQUEST"),
        ("PlanId", json!("gold"), "404 NOT_FOUND"),
        ("PlanId", json!(format!("{free} ")), "404 NOT_FOUND"),
    ];
    for (field, value, status) in invalid_fields {
        let mut body = valid_body.clone();
        body[field] = value;
        let description = api.post("/api/v1/user", body).await.assert_error(status);
        assert!(description.contains(field), "{description}");
    }
    for body in ["", "{", "{}"] {
        let request = api.request(Method::POST, "/api/v1/user").body(body);
        send(request).await.assert_error("400 BAD_REQUEST");
    }

    let with_no_content_type =
        api.request(Method::POST, "/api/v1/user").body(valid_body.to_string());
    assert_eq!(send(with_no_content_type).await.status, 201);
    assert_eq!(api.register(&("a".repeat(242) + "@example.org"), "FREE").await.status, 201);
}

async fn failed_login_does_not_reveal_which_field_is_wrong(deployment: &Deployment) {
    let api = deployment.start().await;
    api.sign_up("a@example.org", "FREE").await;
    let wrong_password = api.log_in("a@example.org", "high").await.assert_error("401 UNAUTHORIZED");
    // The empty password is the input of the decoy hash.
    for (email, password) in [("b@example.org", PASSWORD), ("b@example.org", ""), ("b", PASSWORD)] {
        let response = api.log_in(email, password).await;
        assert_eq!(response.assert_error("401 UNAUTHORIZED"), wrong_password);
    }
    let incomplete = api.post("/api/v1/auth/login", json!({ "EmailId": "a@example.org" })).await;
    assert!(incomplete.assert_error("400 BAD_REQUEST").contains("Password"));
}
