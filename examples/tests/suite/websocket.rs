//! Tests of the WebSocket server.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tidegate::{Gate, ManualClock};
use tidegate_examples::websocket;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use crate::fixture::{bind_listener, build_gate, wait_until_remaining};

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

async fn start_server() -> (String, Gate, ManualClock) {
    let (listener, address) = bind_listener().await;
    let (gate, clock) = build_gate(include_str!("../../websocket.yaml")).await;
    tokio::spawn(websocket::serve(listener, gate.clone()));
    (format!("ws://{address}/echo"), gate, clock)
}

async fn connect(url: &str) -> Socket {
    connect_async(url).await.unwrap().0
}

/// Sends a message, and returns false if the server closes the connection with a policy violation.
async fn is_echoed(socket: &mut Socket) -> bool {
    socket.send(Message::text("hello")).await.unwrap();
    match socket.next().await.unwrap().unwrap() {
        Message::Text(text) if text == "hello" => true,
        Message::Close(Some(frame)) if frame.code == CloseCode::Policy => false,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn connection_holds_slot_until_closed_or_dropped() {
    let (url, gate, _) = start_server().await;
    let (mut closing, mut dropped) = (connect(&url).await, connect(&url).await);
    assert!(is_echoed(&mut closing).await && is_echoed(&mut dropped).await);
    let third = connect_async(&url).await;
    assert!(matches!(third, Err(Error::Http(response)) if response.status() == 429));

    closing.close(None).await.unwrap();
    wait_until_remaining(&gate, "connections", 1).await;
    drop(dropped);
    wait_until_remaining(&gate, "connections", 2).await;
    assert!(is_echoed(&mut connect(&url).await).await);
}

#[tokio::test]
async fn message_limit_closes_connection_and_survives_reconnect() {
    let (url, gate, clock) = start_server().await;
    // (elapsed milliseconds, messages echoed on a new connection)
    for (elapsed_ms, echo_count) in [(0, 5), (0, 0), (400, 2)] {
        clock.advance(Duration::from_millis(elapsed_ms));
        let mut socket = connect(&url).await;
        for _ in 0..echo_count {
            assert!(is_echoed(&mut socket).await);
        }
        assert!(!is_echoed(&mut socket).await);
        wait_until_remaining(&gate, "connections", 2).await;
    }
}
