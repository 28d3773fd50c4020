//! Claims are used only after their token is verified.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::get;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tidegate::config::Reader;
use tidegate_testkit::wait_until_async;

use super::{App, header, list_fallbacks};
use crate::fixture::Fixture;
use crate::log::Log;

const SECRET: &str = "0123456789abcdef0123456789abcdef";
const RULES: &str =
    "rules: [{ name: api, by: user, missing: ip, limit: 2/1m, plans: { pro: 100/1m } }]";

/// Returns the header for a token of user `u1` on plan `pro`, with `changes` to its claims.
fn build_bearer_header(
    key: &EncodingKey,
    algorithm: Algorithm,
    id: &str,
    changes: Value,
) -> String {
    let mut claims =
        json!({ "sub": "u1", "plan": "pro", "iss": "us", "aud": "api", "exp": 9_000_000_000u64 });
    let claims = claims.as_object_mut().unwrap();
    claims.extend(changes.as_object().cloned().unwrap_or_default());
    claims.retain(|_, value| !value.is_null());
    let header = Header { kid: Some(id.into()), ..Header::new(algorithm) };
    format!("authorization: Bearer {}", jsonwebtoken::encode(&header, claims, key).unwrap())
}

fn sign_with_secret(secret: &str, algorithm: Algorithm, changes: Value) -> String {
    build_bearer_header(
        &EncodingKey::from_secret(secret.as_bytes()).unwrap(),
        algorithm,
        "",
        changes,
    )
}

/// Generates a private key, and returns it with its public key in PEM format.
fn generate_key_pair(algorithm: Algorithm) -> (EncodingKey, String) {
    let (kind, read): (_, fn(&[u8]) -> _) = match algorithm {
        Algorithm::RS256 => ("RSA", EncodingKey::from_rsa_pem),
        Algorithm::ES256 => ("EC -pkeyopt ec_paramgen_curve:P-256", EncodingKey::from_ec_pem),
        Algorithm::ES384 => ("EC -pkeyopt ec_paramgen_curve:P-384", EncodingKey::from_ec_pem),
        _ => ("ED25519", EncodingKey::from_ed_pem),
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let openssl = |words: String| {
        Command::new("openssl").args(words.split(' ')).arg(file.path()).output().unwrap().stdout
    };
    openssl(format!("genpkey -algorithm {kind} -out"));
    (
        read(&std::fs::read(&file).unwrap()).unwrap(),
        String::from_utf8(openssl("pkey -pubout -in".into())).unwrap(),
    )
}

async fn create_app(jwt: Value) -> App {
    App::with_rules(&format!("identity: {{ jwt: {jwt} }}\nexempt: {{ path: /health }}\n{RULES}"))
        .await
        .1
}

/// Starts a provider that publishes `document` to a client that sends a User-Agent, and an app that uses it.
async fn create_jwks_app(document: Value) -> (Fixture, App) {
    let provider = Router::new().fallback(get(async move |headers: HeaderMap| {
        if headers.contains_key("user-agent") { document.to_string() } else { "blocked".into() }
    }));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, provider).into_future());
    let jwt = json!({ "jwks_url": url, "issuer": "us", "audience": "api" });
    App::with_rules(&format!("identity: {{ jwt: {jwt} }}\n{RULES}")).await
}

async fn is_accepted(app: &App, token: &str) -> bool {
    header(&app.fetch(token).await, "x-ratelimit-limit") == "100"
}

#[tokio::test]
async fn an_invalid_token_gets_no_plan_and_charges_no_user() {
    let valid = sign_with_secret(SECRET, Algorithm::HS256, json!({}));
    let unsigned =
        format!("authorization: Bearer eyJhbGciOiJub25lIn0.{}.", valid.split('.').nth(1).unwrap());
    let changed = [
        json!({ "exp": 1 }),
        json!({ "exp": null }),
        json!({ "nbf": 8_000_000_000u64 }),
        json!({ "iss": "them" }),
        json!({ "iss": null }),
        json!({ "aud": "other" }),
        json!({ "aud": null }),
    ];
    let forged = [
        unsigned,
        sign_with_secret(&SECRET.repeat(2), Algorithm::HS256, json!({})),
        sign_with_secret(SECRET, Algorithm::HS384, json!({})),
        "authorization: Bearer junk".into(),
    ];
    for invalid in changed
        .map(|changes| sign_with_secret(SECRET, Algorithm::HS256, changes))
        .iter()
        .chain(&forged)
    {
        let app = create_app(json!({ "secret": SECRET, "issuer": "us", "audience": "api" })).await;
        assert_eq!(app.fetch_statuses(&[&**invalid; 3]).await, [200, 200, 429], "{invalid}");
        assert_eq!(header(&app.fetch(&valid).await, "x-ratelimit-remaining"), "99");
    }
}

#[tokio::test]
async fn tokens_of_one_user_share_a_counter_and_a_token_can_be_required() {
    let app = create_app(json!({ "secret": SECRET, "audience": "api", "required": true })).await;
    let tokens = [1, 2, 3]
        .map(|id| sign_with_secret(SECRET, Algorithm::HS256, json!({ "jti": id, "plan": null })));
    assert_eq!(app.fetch_statuses(&tokens.each_ref().map(String::as_str)).await, [200, 200, 429]);
    assert_eq!(
        app.fetch_statuses(&["", "authorization: Bearer junk", "target: /health"]).await,
        [401, 401, 200]
    );
}

#[tokio::test]
async fn a_public_key_is_never_used_as_an_hmac_secret() {
    for algorithm in [Algorithm::RS256, Algorithm::ES256, Algorithm::ES384, Algorithm::EdDSA] {
        let (key, public) = generate_key_pair(algorithm);
        let app = create_app(json!({ "public_key": public, "audience": "api" })).await;
        assert!(
            is_accepted(&app, &build_bearer_header(&key, algorithm, "", json!({}))).await,
            "{algorithm:?}"
        );
        assert!(!is_accepted(&app, &sign_with_secret(&public, Algorithm::HS256, json!({}))).await);
    }
}

#[tokio::test]
async fn published_keys_are_cached_and_refreshed_at_a_limited_rate() {
    let [old, new] = [(); 2].map(|()| generate_key_pair(Algorithm::ES256).0);
    let (published, fetches) = (Arc::new(Mutex::new(String::new())), Arc::new(AtomicU32::new(0)));
    let publish = |key, id: &str| {
        let mut jwk = Jwk::from_encoding_key(key, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(id.into());
        *published.lock().unwrap() = json!({ "keys": [{ "kty": "unheard-of" }, jwk] }).to_string();
    };
    let (set, count) = (published.clone(), fetches.clone());
    let provider = Router::new().fallback(get(async move || {
        count.fetch_add(1, SeqCst);
        set.lock().unwrap().clone()
    }));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let app = create_app(json!({ "jwks_url": format!("http://{}", listener.local_addr().unwrap()), "issuer": "us", "audience": "api" })).await;
    tokio::spawn(axum::serve(listener, provider).into_future());
    let accepts = async |key, id| {
        is_accepted(&app, &build_bearer_header(key, Algorithm::ES256, id, json!({}))).await
    };
    let advance_time = async |seconds| {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(seconds)).await;
        tokio::time::resume();
    };

    publish(&old, "old");
    let same_token = build_bearer_header(&old, Algorithm::ES256, "old", json!({}));
    assert!(is_accepted(&app, &same_token).await && is_accepted(&app, &same_token).await);
    publish(&new, "new");
    assert!(
        !accepts(&new, "new").await
            && !accepts(&new, "old").await
            && !accepts(&old, "made-up").await
    );
    assert_eq!(fetches.load(SeqCst), 1);
    advance_time(10).await;
    assert!(accepts(&new, "new").await && !is_accepted(&app, &same_token).await);

    // If the provider fails, the cached keys stay in use. A key that it revokes is rejected.
    *published.lock().unwrap() = "down".into();
    advance_time(301).await;
    assert!(!accepts(&old, "old").await && accepts(&new, "new").await);
    assert_eq!(fetches.load(SeqCst), 3);
    publish(&old, "old");
    advance_time(10).await;
    wait_until_async(async || !accepts(&new, "new").await).await;
}

#[test]
fn unsafe_settings_are_errors() {
    for (jwt, cause) in [
        (json!({ "secret": "hunter2" }), "32 bytes or more"),
        (json!({ "secret": SECRET, "algorithm": "RS256" }), "supports only HS256"),
        (json!({ "public_key": "hunter2.pem" }), "BEGIN PUBLIC KEY"),
        (json!({ "jwks_url": "https://id.example/keys" }), "`issuer` and `audience`"),
        (
            json!({ "jwks_url": "http://id.example/keys", "issuer": "a", "audience": "b" }),
            "https://",
        ),
        (json!({ "issuer": "a" }), "give one of"),
        (json!({ "secret": SECRET, "audience": [] }), "the list is empty"),
    ] {
        let error =
            Reader::default().yaml(&format!("identity: {{ jwt: {jwt} }}")).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
    }
}

#[tokio::test]
async fn a_token_is_accepted_or_counted_by_cause() {
    let log = Log::start();
    let jwt = json!({ "secret": SECRET, "issuer": ["them", "us"], "audience": ["api", "app"] });
    let sign = |changes| sign_with_secret(SECRET, Algorithm::HS256, changes);
    for (token, expected) in [
        (sign(json!({ "iss": "them", "aud": ["other", "app"] })), ""),
        (sign(json!({ "aud": null, "client_id": "app" })), ""),
        (sign(json!({ "aud": null, "azp": "api" })), ""),
        (sign(json!({ "aud": "other", "client_id": "app" })), "token-audience=1"),
        (sign(json!({ "aud": null, "client_id": "unlisted-client" })), "token-audience=1"),
        (sign(json!({ "iss": "other" })), "token-issuer=1"),
        (sign(json!({ "exp": 1 })), "token-expired=1"),
        (sign(json!({ "nbf": 8_000_000_000u64 })), "token-not-yet-valid=1"),
        (sign(json!({ "nbf": "soon" })), "token-malformed=1"),
        ("authorization: Bearer opaque-hunter2".into(), "token-malformed=1"),
        (sign_with_secret(SECRET, Algorithm::HS384, json!({})), "token-algorithm=1"),
        (sign_with_secret(&SECRET.repeat(2), Algorithm::HS256, json!({})), "token-signature=1"),
    ] {
        let (node, app) = App::with_rules(&format!("identity: {{ jwt: {jwt} }}\n{RULES}")).await;
        assert_eq!(is_accepted(&app, &token).await, expected.is_empty(), "{token}");
        assert_eq!(list_fallbacks(&node.gate), expected, "{token}");
        assert_eq!(log.lines_with(token.rsplit([' ', '.']).next().unwrap()), [""; 0]);
    }
    assert!(log.lines_with("unlisted-client")[0].contains("identity.jwt.audience"));
}

#[tokio::test]
async fn array_and_namespaced_claims_match_and_select_plans() {
    // With this many entries, the list is indexed.
    for entry_count in [0, 20] {
        let other_entries = String::from_iter(
            (0..entry_count).map(|index| format!("{{ claim.groups: g{index} }},")),
        );
        let (_, app) = App::with_rules(&format!(
            "identity: {{ jwt: {{ secret: {SECRET}, audience: api }}, plan: claim.realm_access.roles }}
deny: [{other_entries} {{ claim.groups: suspended }}, {{ claim.groups: 'banned-*' }},
  {{ 'claim.https://example.org/app.state': closed }}]
rules: [{{ name: api, by: user, limit: 2/1m, plans: {{ pro: 100/1m, basic: 10/1m }} }}]"
        ))
        .await;
        for (claims, expected) in [
            (json!({ "groups": ["staff", "suspended"] }), (403, "")),
            (json!({ "groups": [7, "banned-today"] }), (403, "")),
            (json!({ "groups": "suspended" }), (403, "")),
            (json!({ "https://example.org/app": { "state": "closed" } }), (403, "")),
            (json!({ "groups": ["staff", { "suspended": true }] }), (200, "2")),
            (json!({ "realm_access": { "roles": ["offline_access", "basic"] } }), (200, "10")),
            (json!({ "realm_access": { "roles": ["basic", "PRO"] } }), (200, "100")),
            (json!({ "realm_access": { "roles": [] }, "sub": "u2" }), (200, "2")),
        ] {
            let response =
                app.fetch(&sign_with_secret(SECRET, Algorithm::HS256, claims.clone())).await;
            let actual = (response.status().as_u16(), header(&response, "x-ratelimit-limit"));
            assert_eq!(actual, expected, "{claims}");
        }
    }
}

#[tokio::test]
async fn keys_are_accepted_as_providers_publish_them() {
    let create_key = |algorithm| {
        let (key, public_pem) = generate_key_pair(algorithm);
        let jwk = if algorithm == Algorithm::EdDSA {
            let der = STANDARD.decode(public_pem.lines().nth(1).unwrap()).unwrap();
            json!({ "kty": "OKP", "crv": "Ed25519", "x": URL_SAFE_NO_PAD.encode(&der[der.len() - 32..]) })
        } else {
            json!(Jwk::from_encoding_key(&key, algorithm).unwrap())
        };
        (build_bearer_header(&key, algorithm, "k", json!({})), key, jwk)
    };
    let [rsa, p384, ed25519] =
        [Algorithm::RS256, Algorithm::ES384, Algorithm::EdDSA].map(create_key);
    let modulus = URL_SAFE_NO_PAD.decode(rsa.2["n"].as_str().unwrap()).unwrap();
    let signed_modulus = [&[0], &*modulus].concat();
    let header = URL_SAFE_NO_PAD.encode(r#"{"alg":"Ed25519"}"#);
    let message = format!("{header}.{}", ed25519.0.split('.').nth(1).unwrap());
    let signature = jsonwebtoken::crypto::sign(message.as_bytes(), &ed25519.1, Algorithm::EdDSA);
    let fully_specified_token = format!("authorization: Bearer {message}.{}", signature.unwrap());
    for (token, jwk, changes, expected) in [
        (&rsa.0, &rsa.2, json!({ "n": URL_SAFE_NO_PAD.encode(&signed_modulus) }), ""),
        (&rsa.0, &rsa.2, json!({ "n": STANDARD.encode(&modulus) }), ""),
        (&rsa.0, &rsa.2, json!({ "kid": null }), ""),
        (&p384.0, &p384.2, json!({ "alg": null }), ""),
        (&ed25519.0, &ed25519.2, json!({ "alg": "Ed25519" }), ""),
        (&fully_specified_token, &ed25519.2, json!({}), ""),
        (&rsa.0, &rsa.2, json!({ "kid": "other" }), "token-key-unknown=1"),
        (&rsa.0, &p384.2, json!({}), "token-algorithm=1"),
        (&rsa.0, &rsa.2, json!({ "use": "enc" }), "token-key-unknown=1 jwks-unavailable=1"),
        (
            &rsa.0,
            &rsa.2,
            json!({ "n": "!" }),
            "token-key-unknown=1 jwks-unavailable=1 jwk-invalid=1",
        ),
        (
            &rsa.0,
            &rsa.2,
            json!({ "alg": "HS256" }),
            "token-key-unknown=1 jwks-unavailable=1 jwk-unsupported=1",
        ),
        (
            &p384.0,
            &p384.2,
            json!({ "crv": "P-521" }),
            "token-key-unknown=1 jwks-unavailable=1 jwk-unsupported=1",
        ),
    ] {
        let mut jwk = jwk.clone();
        jwk["kid"] = "k".into();
        jwk.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let (node, app) = create_jwks_app(json!({ "keys": [jwk] })).await;
        assert_eq!(is_accepted(&app, token).await, expected.is_empty(), "{changes}");
        assert_eq!(list_fallbacks(&node.gate), expected, "{changes}");
    }
}

#[tokio::test]
async fn a_discovery_document_gets_a_hint() {
    let log = Log::start();
    let (_, app) = create_jwks_app(json!({ "jwks_uri": "https://id.example/keys" })).await;
    assert!(!is_accepted(&app, &sign_with_secret(SECRET, Algorithm::HS256, json!({}))).await);
    assert!(log.lines_with("discovery document")[0].contains("`jwks_uri`"));
}
