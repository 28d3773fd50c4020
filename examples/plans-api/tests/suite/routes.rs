//! Tests of the response bodies, including those of unknown routes.

use reqwest::Method;
use serde_json::json;

use crate::client::send;
use crate::deployment::Deployment;

test_on_both_deployments!(plan_and_joke_responses_have_expected_fields);

async fn plan_and_joke_responses_have_expected_fields(deployment: &Deployment) {
    let api = deployment.start().await;
    let plans = api.get("/api/v1/plan").await.json();
    let expected = json!([
        { "Id": api.find_plan_id("FREE").await, "Name": "FREE", "LimitPerHour": 20 },
        { "Id": api.find_plan_id("BUSINESS").await, "Name": "BUSINESS", "LimitPerHour": 40 },
        { "Id": api.find_plan_id("PROFESSIONAL").await, "Name": "PROFESSIONAL", "LimitPerHour": 100 },
    ]);
    assert_eq!(plans, expected);

    let joke = api.get_joke(&api.sign_up("a@example.org", "FREE").await).await.json();
    assert_eq!(joke.as_object().unwrap().len(), 1);
    assert!(joke["Joke"].as_str().unwrap().ends_with('.'));
}

#[tokio::test]
async fn framework_errors_use_api_error_format() {
    let deployment = Deployment::sqlite_and_memory();
    let api = deployment.start().await;
    for path in ["/", "/api/v1/jokes", "/api/v1/joke/", "/swagger-ui/missing.js"] {
        api.get(path).await.assert_error("404 NOT_FOUND");
    }
    api.get("/swagger-ui/%ff").await.assert_error("400 BAD_REQUEST");

    let response = send(api.request(Method::DELETE, "/api/v1/plan")).await;
    response.assert_error("405 METHOD_NOT_ALLOWED");
    assert_eq!(response.headers["allow"], "GET,HEAD,PUT");

    let response = api.log_in("a@example.org", &"x".repeat(17_000)).await;
    response.assert_error("413 PAYLOAD_TOO_LARGE");
}

#[tokio::test]
async fn swagger_ui_lists_every_route_and_loads_no_external_assets() {
    let deployment = Deployment::sqlite_and_memory();
    let api = deployment.start().await;
    let document = api.get("/openapi.json").await.json();
    let routes = [
        ("post", "/api/v1/user", false),
        ("post", "/api/v1/auth/login", false),
        ("get", "/api/v1/plan", false),
        ("put", "/api/v1/plan", true),
        ("get", "/api/v1/joke", true),
    ];
    for (method, path, needs_token) in routes {
        let operation = document["paths"][path][method].as_object().unwrap();
        assert_eq!(operation.contains_key("security"), needs_token, "{method} {path}");
    }
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let schema = rest.split('"').next().unwrap();
        assert!(document.pointer(schema).is_some(), "{schema} is missing");
    }
    assert!(document["components"]["schemas"]["ApiError"]["properties"]["Status"].is_object());

    let page = api.get("/swagger-ui/").await.text;
    let script = api.get("/swagger-ui/swagger-initializer.js").await.text;
    assert!(page.contains("swagger-ui-bundle.js") && !page.contains("://"), "{page}");
    assert!(script.contains(r#""validatorUrl": "none""#) && !script.contains("://"), "{script}");
    assert_eq!(api.get("/swagger-ui/swagger-ui-bundle.js").await.status, 200);
}
