//! An actix-web application.

use actix_web::middleware::Condition;
use actix_web::{App, HttpServer, Responder, get, post, web};
use tidegate::{Gate, rate_limit};
use tokio::net::TcpListener;

#[post("/login")]
#[rate_limit("2/1h", by = ip, algorithm = sliding_window_log)]
async fn log_in(form: String) -> impl Responder {
    format!("Welcome, {form}")
}

#[get("/orders/{id}")]
async fn get_order(id: web::Path<u64>) -> String {
    format!("Order {id}")
}

/// Serves the application. If `gate` is given, its rules apply as middleware.
pub async fn serve(listener: TcpListener, gate: Option<Gate>) -> Result<(), crate::Error> {
    // The middleware is built outside the factory closure, so that the workers share its counters.
    let is_limited = gate.is_some();
    let limit = gate.unwrap_or_else(|| Gate::builder().build()).layer();
    let app = move || {
        let api = web::scope("/api")
            .service(get_order)
            .route("/export", web::get().to(async || "All orders"))
            .service(web::resource("/plan").get(async || "Free").put(async || "Changed"))
            .route("/style.css", web::get().to(async || "body {}"));
        let app =
            App::new().route("/", web::get().to(async || "Home")).service(log_in).service(api);
        app.wrap(Condition::new(is_limited, limit.clone()))
    };
    let server =
        HttpServer::new(app).workers(2).disable_signals().listen(listener.into_std()?)?.run();
    Ok(server.await?)
}
