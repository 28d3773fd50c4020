//! The stylesheet, script and icon, which are served without a session.

use std::sync::LazyLock;

use axum::Router;
use axum::extract::RawQuery;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::routing::any;
use sha2::{Digest, Sha256};

use super::urls;

const STYLE: &str = concat!(
    include_str!("../base/styles/base.css"),
    include_str!("assets/layout.css"),
    include_str!("assets/components.css"),
    include_str!("../base/styles/charts.css"),
);

const ASSETS: [(&str, &str, &str); 3] = [
    ("style.css", "text/css; charset=utf-8", STYLE),
    ("dashboard.js", "text/javascript; charset=utf-8", include_str!("assets/dashboard.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// A digest of all assets. It is part of their URLs, so that browsers can cache them indefinitely.
static VERSION: LazyLock<String> = LazyLock::new(|| {
    let digest = ASSETS.iter().fold(Sha256::new(), |hasher, (.., text)| hasher.chain_update(text));
    hex::encode(&digest.finalize()[..6])
});

pub fn build_url(name: &str) -> String {
    format!("{}{name}?{}", urls::ASSETS, *VERSION)
}

pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.into_iter().fold(Router::new(), |router, (name, content_type, text)| {
        let serve_asset = async move |RawQuery(query): RawQuery| {
            // During an upgrade, a page from one node may request a version that another lacks.
            let is_current = query.as_ref() == Some(&*VERSION);
            let caching = if is_current { "max-age=31536000, immutable" } else { "no-store" };
            ([(CONTENT_TYPE, content_type), (CACHE_CONTROL, caching)], text)
        };
        router.route(&format!("{}{name}", urls::ASSETS), any(serve_asset))
    })
}
