//! Runs one example: `cargo run -p tidegate-examples -- NAME`.

use std::process::ExitCode;
use std::time::Duration;

use tidegate::Gate;
use tidegate_examples::{
    Error, actix_app, axum_app, backoff, crawler, file_store, graphql, llm_gateway, login_form,
    quota_alerts, tonic_app, websocket,
};
use tokio::net::TcpListener;

const USAGE: &str = "\
usage: example axum|actix|tonic|llm-gateway|login|websocket|graphql [RULES]
       example crawler URL [RULES]
       example file-store FILE KEY
       example backoff [RULES]
       example quota-alerts RULES";

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: &[&str]) -> Result<(), Error> {
    match arguments {
        ["axum", rules @ ..] => {
            axum_app::serve(bind_listener().await?, load_gate(rules).await?).await
        }
        ["actix", rules @ ..] => {
            actix_app::serve(bind_listener().await?, load_gate(rules).await?).await
        }
        ["tonic", rules @ ..] => {
            tonic_app::serve(bind_listener().await?, load_gate(rules).await?).await
        }
        ["llm-gateway", rules @ ..] => {
            let gate = load_gate_or(rules, include_str!("../llm-gateway.yaml")).await?;
            let model = TcpListener::bind("127.0.0.1:0").await?;
            let gateway = llm_gateway::serve(bind_listener().await?, gate, model.local_addr()?);
            let model = llm_gateway::model::serve(model, Duration::from_millis(300));
            tokio::try_join!(gateway, model).map(drop)
        }
        ["login", rules @ ..] => {
            let gate = load_gate_or(rules, include_str!("../login.yaml")).await?;
            login_form::serve(bind_listener().await?, gate).await
        }
        ["websocket", rules @ ..] => {
            let gate = load_gate_or(rules, include_str!("../websocket.yaml")).await?;
            websocket::serve(bind_listener().await?, gate).await
        }
        ["graphql", rules @ ..] => {
            let gate = load_gate_or(rules, include_str!("../graphql.yaml")).await?;
            graphql::serve(bind_listener().await?, gate).await
        }
        ["crawler", url, rules @ ..] => {
            crawler::crawl(&load_gate_or(rules, include_str!("../crawler.yaml")).await?, url).await
        }
        ["file-store", path, key] => file_store::check_key(path, key).await,
        ["backoff", rules @ ..] => {
            backoff::register()?;
            backoff::run_demo(&load_gate_or(rules, include_str!("../backoff.yaml")).await?).await
        }
        ["quota-alerts", rules] => quota_alerts::run_demo(rules.as_ref()).await,
        _ => Err(USAGE.into()),
    }
}

async fn bind_listener() -> std::io::Result<TcpListener> {
    TcpListener::bind("127.0.0.1:3000").await
}

/// Loads a gate from the rules file that `rules` names, or returns `None` if `rules` is empty.
async fn load_gate(rules: &[&str]) -> Result<Option<Gate>, Error> {
    match rules {
        [] => Ok(None),
        [path] => Ok(Some(Gate::from_file(path).await?)),
        _ => Err(USAGE.into()),
    }
}

async fn load_gate_or(rules: &[&str], default_yaml: &str) -> Result<Gate, Error> {
    match load_gate(rules).await? {
        Some(gate) => Ok(gate),
        None => Ok(Gate::from_yaml(default_yaml).await?),
    }
}
