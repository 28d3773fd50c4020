//! Tests of token verification.

use std::time::Duration;

use jsonwebtoken::{EncodingKey, Header};
use plans_api::Settings;
use reqwest::Method;
use serde_json::json;

use crate::client::send;
use crate::deployment::Deployment;

test_on_both_deployments!(
    token_is_verified_before_limit,
    token_survives_restart_and_expires_after_one_day
);

const SECRET: &str = "a secret that is used only in tests";

fn sign_unknown_account_token(secret: &str) -> String {
    let claims = json!({ "sub": "unknown", "exp": u32::MAX });
    jsonwebtoken::encode(
        &Header::default(),
        &claims,
        &EncodingKey::from_secret(secret.as_bytes()).unwrap(),
    )
    .unwrap()
}

async fn token_is_verified_before_limit(deployment: &Deployment) {
    let api = deployment.start().await;
    let token = api.sign_up("a@example.org", "FREE").await;
    let upgrade = json!({ "PlanId": api.find_plan_id("BUSINESS").await });
    let unsigned = &token[..=token.rfind('.').unwrap()];

    for invalid_token in ["", "nonsense", unsigned, &sign_unknown_account_token(SECRET)] {
        let response = api.get_joke(invalid_token).await;
        response.assert_error("401 UNAUTHORIZED");
        assert_eq!(response.headers["www-authenticate"], "Bearer");
        api.put_plan(invalid_token, upgrade.clone()).await.assert_error("401 UNAUTHORIZED");
    }
    send(api.request(Method::PUT, "/api/v1/plan")).await.assert_error("401 UNAUTHORIZED");

    api.assert_remaining_jokes(&token, 20).await;
    api.get_joke(unsigned).await.assert_error("401 UNAUTHORIZED");
    api.get("/api/v1/joke").await.assert_error("401 UNAUTHORIZED");
}

async fn token_survives_restart_and_expires_after_one_day(deployment: &Deployment) {
    let token = deployment.start().await.sign_up("a@example.org", "FREE").await;
    let api = deployment.start().await;
    deployment.clock.advance(Duration::from_secs(24 * 3600 - 1));
    assert_eq!(api.get_joke(&token).await.status, 200);
    deployment.clock.advance(Duration::from_secs(1));
    api.get_joke(&token).await.assert_error("401 UNAUTHORIZED");
}

#[tokio::test]
async fn each_database_generates_its_own_key() {
    let (verifier, issuer) = (Deployment::sqlite_and_memory(), Deployment::sqlite_and_memory());
    let token = issuer.start().await.sign_up("a@example.org", "FREE").await;
    verifier.start().await.get_joke(&token).await.assert_error("401 UNAUTHORIZED");
}

#[tokio::test]
async fn configured_secret_replaces_stored_key() {
    let deployment = Deployment::sqlite_and_memory();
    let old_token = deployment.start().await.sign_up("a@example.org", "FREE").await;
    let settings = Settings { jwt_secret: Some(SECRET.into()), ..deployment.settings() };
    let api = deployment.start_with(settings).await;
    api.get_joke(&old_token).await.assert_error("401 UNAUTHORIZED");

    let unknown_account_token = sign_unknown_account_token(SECRET);
    assert_eq!(api.get_joke(&unknown_account_token).await.status, 200);
    let upgrade = json!({ "PlanId": api.find_plan_id("BUSINESS").await });
    api.put_plan(&unknown_account_token, upgrade).await.assert_error("401 UNAUTHORIZED");
}
