//! Tests of the axum, actix-web and tonic examples, and of the layer on plain hyper.

use std::convert::Infallible;
use std::net::SocketAddr;

use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tidegate::Gate;
use tidegate::http::RateLimit;
use tidegate_examples::{actix_app, axum_app, tonic_app};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_types::StatusExt;

use crate::fixture::{bind_listener, build_client};

async fn start_server(framework: &str, rules: Option<&str>) -> SocketAddr {
    let (listener, address) = bind_listener().await;
    let gate = match rules {
        Some(rules) => Some(Gate::from_yaml(rules).await.unwrap()),
        None => None,
    };
    match framework {
        "axum" => tokio::spawn(axum_app::serve(listener, gate)),
        "actix" => tokio::spawn(actix_app::serve(listener, gate)),
        _ => tokio::spawn(tonic_app::serve(listener, gate)),
    };
    address
}

/// Runs `steps` on axum and on actix-web. Each step is a request with an optional header, the
/// expected status and the expected `X-RateLimit-Remaining`.
async fn assert_responses(rules: Option<&str>, steps: &[(&str, u16, &str)]) {
    let client = build_client();
    for framework in ["axum", "actix"] {
        let address = start_server(framework, rules).await;
        for &(step, status, expected_remaining) in steps {
            let fields: Vec<_> = step.split(' ').collect();
            let mut request = client
                .request(fields[0].parse().unwrap(), format!("http://{address}{}", fields[1]));
            if let [name, value] = fields[2..] {
                request = request.header(name, value);
            }
            let response = request.send().await.unwrap();
            let remaining = response
                .headers()
                .get("x-ratelimit-remaining")
                .map_or("", |value| value.to_str().unwrap());
            assert_eq!(
                (response.status().as_u16(), remaining),
                (status, expected_remaining),
                "{framework}: {step}"
            );
            assert_eq!(
                response.headers().contains_key("retry-after"),
                status == 429,
                "{framework}: {step}"
            );
            if status == 429 {
                assert_eq!(response.text().await.unwrap(), r#"{"error":"Too many requests"}"#);
            }
        }
    }
}

#[tokio::test]
async fn without_rules_only_annotated_handlers_are_limited() {
    let login = [
        ("POST /login", 200, ""),
        ("POST /login", 200, ""),
        ("POST /login x-forwarded-for 192.0.2.1", 429, "0"),
    ];
    assert_responses(None, &[&login[..], &[("GET /api/export", 200, ""); 5]].concat()).await;
}

#[tokio::test]
async fn rule_limits_every_route_under_a_path() {
    let steps = [
        ("GET /api/orders/1 x-api-key a", 200, "2"),
        ("GET /api/orders/2 x-api-key a", 200, "1"),
        ("GET /api/orders/%33 x-api-key a", 200, "0"),
        ("GET /api/orders/4 x-api-key a", 429, "0"),
        ("GET /api/orders/4 x-api-key b", 200, "2"),
        ("GET /api/plan x-api-key a", 200, "2"),
        ("GET /api/plan", 400, ""),
        ("PUT /api/plan", 200, ""),
        ("GET /api/style.css", 200, ""),
        ("GET /", 200, ""),
    ];
    assert_responses(Some(include_str!("../../by-path.yaml")), &steps).await;
}

#[tokio::test]
async fn middleware_and_attribute_charge_each_route_once() {
    let steps = [
        ("POST /login", 200, "1"),
        ("GET /api/export", 200, "0"),
        ("GET /api/export", 429, "0"),
        ("GET /", 200, "2"),
        ("GET /api/plan", 200, "1"),
        ("GET /", 200, "0"),
        ("GET /", 429, "0"),
        ("GET / cookie theme=dark;session=abc", 200, "2"),
        ("POST /login", 200, "0"),
        ("POST /login", 429, "0"),
    ];
    assert_responses(Some(include_str!("../../both.yaml")), &steps).await;
}

#[tokio::test]
async fn grpc_refusal_is_resource_exhausted_with_retry_delay() {
    let rules = "rules: [{ name: r, match: { path: /grpc.health.v1.Health/Check }, by: [ip, header.x-api-key], limit: 1/1h }]";
    let address = start_server("tonic", Some(rules)).await;
    let allowed = tonic_app::check(address, "a").await.unwrap().unwrap();
    assert_eq!(allowed.metadata().get("x-ratelimit-remaining").unwrap(), "0");
    let by_layer = tonic_app::check(address, "a").await.unwrap().unwrap_err();
    assert_eq!(
        tonic_app::check(address, "").await.unwrap().unwrap_err().code(),
        Code::InvalidArgument
    );

    let endpoint = tonic::transport::Endpoint::try_from(format!("http://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let mut watch = async |service: &str| {
        client.watch(HealthCheckRequest { service: service.into() }).await.map(drop)
    };
    assert!(watch("a").await.is_ok() && watch("b").await.is_ok());
    for status in [by_layer, watch("a").await.unwrap_err()] {
        assert_eq!(status.code(), Code::ResourceExhausted);
        let wait = status.get_details_retry_info().unwrap().retry_delay.unwrap();
        assert!((3_500..=3_600).contains(&wait.as_secs()));
        assert_eq!(
            status.metadata().get("grpc-retry-pushback-ms").unwrap(),
            &wait.as_millis().to_string()
        );
    }
}

#[tokio::test]
async fn hyper_service_reads_peer_address_from_extension() {
    let (listener, address) = bind_listener().await;
    let url = format!("http://{address}");
    let server = async move {
        let (stream, peer) = listener.accept().await.unwrap();
        let service = tower::ServiceBuilder::new()
            .map_request(move |mut request: hyper::Request<_>| {
                request.extensions_mut().insert(peer);
                request
            })
            .layer(RateLimit::by("ip", "1/1h").unwrap())
            .service_fn(async |_| Ok::<_, Infallible>(hyper::Response::new(String::new())));
        http1::Builder::new()
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
            .await
    };
    let client = build_client();
    let calls = async {
        for status in [200, 429] {
            assert_eq!(client.get(&url).send().await.unwrap().status(), status);
        }
    };
    tokio::select! {
        () = calls => {}
        result = server => panic!("{result:?}"),
    }
}
