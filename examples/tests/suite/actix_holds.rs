//! Tests of holds in the actix-web middleware.

use std::convert::Infallible;
use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::{App, HttpResponse, HttpServer, web};
use futures_util::stream;
use tidegate::{Gate, Hold, Settlement};
use tokio::sync::Notify;

use crate::fixture::{
    bind_listener, build_client, build_gate, read_remaining, wait_until_remaining,
};

const RULES: &str = "rules:
  - { name: slots, by: ip, limit: 1 concurrent }
  - { name: failures, by: ip, limit: 5/1h, charge_on: 401 }";

async fn stream_until_notified(end_signal: web::Data<Notify>) -> HttpResponse {
    HttpResponse::Ok().streaming(stream::once(async move {
        end_signal.notified().await;
        Ok::<_, Infallible>(web::Bytes::from("end"))
    }))
}

async fn respond_with(status: web::Path<u16>) -> HttpResponse {
    HttpResponse::new(StatusCode::from_u16(*status).unwrap())
}

async fn settle_with(status: web::Path<u16>, hold: Hold) -> HttpResponse {
    hold.settle(Settlement::new().status(*status)).await.unwrap();
    HttpResponse::Ok().finish()
}

/// Starts a server, and returns its URL, its gate and the signal that ends a streamed body.
async fn start_server() -> (String, Gate, Arc<Notify>) {
    let (listener, address) = bind_listener().await;
    let (gate, _) = build_gate(RULES).await;
    let limit = gate.layer();
    let end_signal = web::Data::new(Notify::new());
    let shared_end_signal = end_signal.clone();
    let app = move || {
        App::new()
            .app_data(shared_end_signal.clone())
            .route("/stream", web::get().to(stream_until_notified))
            .route("/respond/{status}", web::get().to(respond_with))
            .route("/settle/{status}", web::get().to(settle_with))
            .wrap(limit.clone())
    };
    let server = HttpServer::new(app).workers(1).disable_signals();
    tokio::spawn(server.listen(listener.into_std().unwrap()).unwrap().run());
    (format!("http://{address}"), gate, end_signal.into_inner())
}

#[tokio::test]
async fn concurrency_slot_is_held_until_body_ends() {
    let (url, gate, end_signal) = start_server().await;
    let get = async || build_client().get(format!("{url}/stream")).send().await.unwrap();
    let streaming = get().await;
    assert_eq!(get().await.status(), 429);

    end_signal.notify_one();
    assert_eq!(streaming.text().await.unwrap(), "end");
    wait_until_remaining(&gate, "slots", 1).await;
}

#[tokio::test]
async fn charge_on_uses_response_status_unless_handler_extracts_hold() {
    let (url, gate, _) = start_server().await;
    // (path, status, remaining failures)
    let steps = [
        ("respond/200", 200, 5),
        ("respond/401", 401, 4),
        ("respond/500", 500, 4),
        ("settle/401", 200, 3),
        ("settle/200", 200, 3),
    ];
    for (path, status, failures) in steps {
        assert_eq!(
            build_client().get(format!("{url}/{path}")).send().await.unwrap().status(),
            status
        );
        wait_until_remaining(&gate, "slots", 1).await;
        assert_eq!(read_remaining(&gate, "failures").await, failures, "{path}");
    }
}
