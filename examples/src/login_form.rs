//! A login form, configured by `login.yaml`. Only failed logins are charged, although their
//! response has status 200.

use std::net::SocketAddr;
use std::sync::Arc;

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use axum::extract::State;
use axum::response::Html;
use axum::routing::get;
use axum::{Form, Router};
use serde::Deserialize;
use tidegate::{Gate, Hold, Settlement};
use tokio::net::TcpListener;

/// The name of the only account.
pub const USER: &str = "demo";
/// The password of that account.
pub const PASSWORD: &str = "low-tide";

const FORM: &str = r#"<form method="post">
  <label>User <input name="user"></label>
  <label>Password <input name="password" type="password"></label>
  <button>Log in</button>
</form>"#;

#[derive(Deserialize)]
struct Login {
    user: String,
    password: String,
}

/// Serves the form at `/login`.
pub async fn serve(listener: TcpListener, gate: Gate) -> Result<(), crate::Error> {
    let hash = Arc::new(Argon2::default().hash_password(PASSWORD.as_bytes())?);
    let app = Router::new().route("/login", get(Html(FORM)).post(log_in));
    let app = app.layer(gate.layer()).with_state(hash);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

/// The middleware would treat this page's 200 as a success, so the handler extracts the hold and
/// settles it. A malformed form drops the hold with no status, which counts as a failure.
async fn log_in(
    State(hash): State<Arc<PasswordHash>>,
    mut hold: Hold,
    Form(login): Form<Login>,
) -> Html<String> {
    // Hashing continues if the client disconnects, so the closure owns and settles the hold.
    let verify = move || {
        // Verify the password first, so that the response time does not reveal which users exist.
        let is_valid = Argon2::default().verify_password(login.password.as_bytes(), &*hash).is_ok()
            && login.user == USER;
        hold.record(Settlement::new().status(if is_valid { 200 } else { 401 }));
        is_valid
    };
    Html(match tokio::task::spawn_blocking(verify).await {
        Ok(true) => "<p>Welcome.</p>".to_owned(),
        _ => format!("<p>Wrong user or password.</p>\n{FORM}"),
    })
}
