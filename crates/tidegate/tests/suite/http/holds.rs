//! Holds in middleware and the attribute.

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use futures_util::FutureExt;
use tidegate::{Gate, Hold, RateLimited, Settlement, rate_limit};
use tower_service::Service;

use super::{App, header, request};
use crate::fixture::{Fixture, StoreKind};

const CLIENT: &str = "ip=203.0.113.9";

fn build_routes() -> Router {
    let status = |Path(status)| async move { StatusCode::from_u16(status).unwrap() };
    let grpc = |Path(code): Path<String>| async {
        [("content-type", "application/grpc".into()), ("grpc-status", code)]
    };
    let settle = |hold: Hold, Path(cost): Path<u64>| async move {
        hold.settle(Settlement::new().status(401).cost(cost))
            .await
            .map_err(|error| error.to_string())
    };
    Router::new()
        .route("/", get("Hello"))
        .route("/stuck", get(std::future::pending::<()>))
        .route("/status/{status}", get(status))
        .route("/grpc/{code}", get(grpc))
        .route("/settle/{cost}", get(settle))
        .route("/marked/{status}", get(annotated))
}

#[rate_limit(rule = "named", by = ip)]
async fn annotated(Path(status): Path<u16>) -> StatusCode {
    StatusCode::from_u16(status).unwrap()
}

async fn create_app(rules: &str) -> (Fixture, App) {
    let fixture = Fixture::new(StoreKind::Memory, rules).await;
    let app = App(build_routes().layer(fixture.gate.layer()));
    (fixture, app)
}

#[tokio::test]
async fn a_slot_is_held_until_the_body_ends_or_the_request_is_dropped() {
    let (fixture, app) = create_app(
        "response: { headers: ietf }\nrules: [{ name: r, by: ip, limit: [1 concurrent, 9/day] }]",
    )
    .await;
    let unread: Body = app.0.clone().call(request("")).await.unwrap().into_body();
    let refusal = app.fetch("").await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (429, "30"));
    assert_eq!(
        header(&refusal, "ratelimit-policy"),
        r#""r-concurrent";q=1;qu="concurrent-requests", "r-day";q=9"#
    );
    drop(unread);
    assert_eq!(app.fetch_statuses(&["", ""]).await, [200, 200]);

    let mut pending = Box::pin(app.0.clone().call(request("target: /stuck")));
    assert!((&mut pending).now_or_never().is_none());
    assert_eq!(fixture.get_remaining(CLIENT).await[0], 0);
    drop(pending);
    assert_eq!(fixture.get_remaining(CLIENT).await[0], 1);
}

#[tokio::test]
async fn the_response_status_or_the_handler_determines_the_charge() {
    let (fixture, app) = create_app(
        "defaults: { by: ip, limit: 9/1h, charge_on: 401 }
rules: [{ name: r, except: { path: /marked/* } }, { name: named, match: by-name }]",
    )
    .await;
    for (target, remaining) in [
        ("/status/200", [9, 9]),
        ("/status/401", [8, 9]),
        ("/grpc/0", [8, 9]),
        ("/grpc/16", [7, 9]),
        ("/settle/3", [4, 9]),
        ("/marked/200", [4, 9]),
        ("/marked/401", [4, 8]),
    ] {
        app.fetch(&format!("target: {target}")).await;
        assert_eq!(
            fixture.get_remaining(&format!("{CLIENT}|rule=r|rule=named")).await,
            remaining,
            "{target}"
        );
    }
}

#[tokio::test]
async fn a_handler_corrects_a_cost_only_under_a_layer_that_holds() {
    let (fixture, plain) = create_app("rules: [{ name: r, by: ip, limit: 9/1h }]").await;
    assert!(plain.fetch("target: /settle/5").await.body().contains("`holding`"));
    assert_eq!(
        App(build_routes().layer(fixture.gate.layer().holding()))
            .fetch("target: /settle/5")
            .await
            .body(),
        ""
    );
    assert_eq!(fixture.get_remaining(CLIENT).await, [3]);
    assert_eq!(App(build_routes()).fetch_statuses(&["target: /settle/5"]).await, [500]);
}

#[rate_limit("1 concurrent", gate = *gate)]
async fn exclusive(gate: &Gate, work: impl Future<Output = ()>) -> Result<(), RateLimited> {
    work.await;
    Ok(())
}

#[tokio::test]
async fn an_annotated_function_holds_its_slot_until_it_returns() {
    let gate = &Gate::builder().build();
    let mut pending = Box::pin(exclusive(gate, std::future::pending()));
    assert!((&mut pending).now_or_never().is_none());
    assert!(exclusive(gate, async {}).await.is_err());
    drop(pending);
    assert!(exclusive(gate, async {}).await.is_ok() && exclusive(gate, async {}).await.is_ok());
}
