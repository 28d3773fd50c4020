//! An async-graphql API, configured by `graphql.yaml`. All queries use one route, so the limits
//! apply to a query's cost and to individual fields.

mod limits;

use std::net::SocketAddr;

use async_graphql::{EmptyMutation, EmptySubscription, Object, Request, Schema, SimpleObject};
use axum::extract::ConnectInfo;
use axum::routing::post;
use axum::{Json, Router};
use tidegate::Gate;
use tokio::net::TcpListener;

use limits::Limits;

#[derive(Clone, Copy, SimpleObject)]
struct Port {
    name: &'static str,
    country: &'static str,
}

const PORTS: [Port; 3] = [
    Port { name: "Brest", country: "France" },
    Port { name: "Bristol", country: "United Kingdom" },
    Port { name: "Halifax", country: "Canada" },
];

struct Query;

#[Object]
impl Query {
    #[graphql(complexity = "1 + usize::from(first) * child_complexity")]
    async fn ports(&self, first: u8) -> Vec<Port> {
        PORTS.into_iter().take(first.into()).collect()
    }

    async fn search(&self, prefix: String) -> Option<Port> {
        PORTS.into_iter().find(|port| port.name.starts_with(&prefix))
    }
}

/// Serves `POST /graphql`.
pub async fn serve(listener: TcpListener, gate: Gate) -> Result<(), crate::Error> {
    let schema = Schema::build(Query, EmptyMutation, EmptySubscription);
    let schema = schema.extension(Limits(gate)).limit_depth(16).finish();
    let execute = async move |ConnectInfo(peer): ConnectInfo<SocketAddr>,
                              Json(request): Json<Request>| {
        Json(schema.execute(request.data(peer.ip())).await)
    };
    let app = Router::new().route("/graphql", post(execute));
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
