//! A WebSocket echo server, configured by `websocket.yaml`. It limits the connections and the
//! messages of each address.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use axum::extract::{ConnectInfo, State, WebSocketUpgrade};
use axum::response::Response;
use axum::routing::get;
use tidegate::{Check, Gate, Hold};
use tokio::net::TcpListener;

use crate::Error;

/// A limit on the message rate bounds bandwidth only if the message size is bounded too.
const MAX_MESSAGE_BYTES: usize = 64 * 1024;

/// Serves the WebSocket endpoint at `/echo`.
pub async fn serve(listener: TcpListener, gate: Gate) -> Result<(), Error> {
    let app =
        Router::new().route("/echo", get(upgrade_connection)).layer(gate.layer()).with_state(gate);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

async fn upgrade_connection(
    State(gate): State<Gate>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    hold: Hold,
    upgrade: WebSocketUpgrade,
) -> Response {
    upgrade.max_message_size(MAX_MESSAGE_BYTES).on_upgrade(async move |socket| {
        // Own the hold for the connection's lifetime. The middleware would release it after the
        // handshake.
        let _hold = hold;
        if let Err(error) = echo_messages(socket, &gate, peer).await {
            eprintln!("{peer}: {error}");
        }
    })
}

async fn echo_messages(mut socket: WebSocket, gate: &Gate, peer: SocketAddr) -> Result<(), Error> {
    let check = Check::new().rule("messages").with("ip", peer.ip().to_string());
    while let Some(message) = socket.recv().await.transpose()? {
        // Pings are charged too, because each one causes a pong.
        if !matches!(message, Message::Close(_)) && !gate.check(&check).await?.is_allowed() {
            let frame = CloseFrame { code: close_code::POLICY, reason: "Too many messages".into() };
            return Ok(socket.send(Message::Close(Some(frame))).await?);
        }
        if matches!(message, Message::Text(_) | Message::Binary(_)) {
            socket.send(message).await?;
        }
    }
    Ok(())
}
