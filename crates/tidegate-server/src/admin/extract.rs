//! The extractor and the response helpers that the admin routes share.

use axum::extract::FromRequestParts;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header::{ACCEPT, CONTENT_TYPE, ETAG, IF_MATCH, IF_NONE_MATCH};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::Value;
use tidegate::Gate;
use tidegate::admin::{Admin, AdminError, Change, ErrorKind, Expect, Format};
use utoipa::IntoParams;

use crate::web::{ApiError, Peer, read_query};

const ACTOR_HEADER: &str = "x-tidegate-actor";
const CHANGE_HEADER: &str = "x-tidegate-change";
const WARNING_HEADER: &str = "x-tidegate-warning";
const MAX_ACTOR_BYTES: usize = 100;

pub type PathSegment = Result<Path<String>, PathRejection>;

/// A request that is authenticated with the admin token.
pub struct AdminRequest {
    pub admin: Admin,
    headers: HeaderMap,
    query: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "describes what `AdminRequest::parse_precondition` reads")]
pub struct PreconditionHeaders {
    /// The `ETag` that was read, or `*` to overwrite whatever is there.
    #[param(rename = "If-Match")]
    if_match: Option<String>,
    /// `*` to proceed only if the resource does not exist.
    #[param(rename = "If-None-Match", pattern = "^\\*$")]
    if_none_match: Option<String>,
}

impl FromRequestParts<Gate> for AdminRequest {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, gate: &Gate) -> Result<Self, ApiError> {
        let name = request.headers.get(ACTOR_HEADER).map_or(Some("API"), |name| {
            let name = str::from_utf8(name.as_bytes()).ok()?;
            (name.len() <= MAX_ACTOR_BYTES && !name.contains(char::is_control)).then_some(name)
        });
        let message = "X-Tidegate-Actor must be at most 100 bytes of printable text";
        let name = name.ok_or_else(|| ApiError::bad_request(message))?;
        let peer = request.extensions.get().map(|Peer(address)| format!(" ({address})"));
        Ok(Self {
            admin: gate.admin(format!("{name}{}", peer.unwrap_or_default())),
            headers: request.headers.clone(),
            query: request.uri.query().unwrap_or_default().to_owned(),
        })
    }
}

impl AdminRequest {
    /// Returns the values of the query parameters `names`. Any other parameter is an error.
    pub fn parse_query<const N: usize>(
        &self,
        names: [&str; N],
    ) -> Result<[Option<String>; N], ApiError> {
        read_query(&self.query, names).map_err(ApiError::bad_request)
    }

    fn get_header(&self, name: HeaderName) -> Option<String> {
        self.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into())
    }

    pub fn parse_precondition(&self) -> Result<Expect, ApiError> {
        match (self.get_header(IF_MATCH).as_deref(), self.get_header(IF_NONE_MATCH).as_deref()) {
            (None, None) => Ok(Expect::Unseen),
            (None, Some("*")) => Ok(Expect::Absent),
            (Some("*"), None) => Ok(Expect::Any),
            // A proxy that compresses a response makes its ETag weak.
            (Some(tag), None) => Ok(Expect::Version(tag.trim_start_matches("W/").replace('"', ""))),
            (_, Some(_)) => {
                Err(ApiError::bad_request("send either If-Match or `If-None-Match: *`"))
            }
        }
    }

    /// Returns the requested format. The route must accept no other query parameter.
    pub fn parse_format(&self) -> Result<Format, ApiError> {
        let [format] = self.parse_query(["format"])?;
        match format.map(|format| format.to_ascii_lowercase()).as_deref() {
            Some("yaml") => Ok(Format::Yaml),
            None if self.get_header(ACCEPT).is_some_and(|accept| accept.contains("yaml")) => {
                Ok(Format::Yaml)
            }
            Some("json") | None => Ok(Format::Json),
            Some(_) => Err(ApiError::bad_request("`format` must be `json` or `yaml`")),
        }
    }
}

impl From<AdminError> for ApiError {
    fn from(error: AdminError) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Stale => {
                let hint = "GET the current version";
                return Self::new(StatusCode::PRECONDITION_FAILED, format!("{error}; {hint}"));
            }
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::NeedsVersion => {
                let hint = "GET it and send its ETag in If-Match, or send `If-Match: *`";
                return Self::new(StatusCode::PRECONDITION_REQUIRED, format!("{error}; {hint}"));
            }
        };
        Self::new(status, error)
    }
}

/// Borrows from `body`, which must stay alive to count against the budget for bodies.
pub fn decode_utf8(body: &[u8]) -> Result<&str, ApiError> {
    str::from_utf8(body).map_err(|_| ApiError::bad_request("the body is not UTF-8"))
}

/// Parses JSON that the library serialized, to embed it in a response.
pub fn parse_embedded_json(json: &str) -> Value {
    serde_json::from_str(json).expect("the library writes valid JSON")
}

pub fn build_etag_header(version: &str) -> [(HeaderName, String); 1] {
    [(ETAG, format!("\"{version}\""))]
}

pub fn build_document_response(format: Format, text: String, version: &str) -> Response {
    let content_type = if format == Format::Yaml { "application/yaml" } else { "application/json" };
    (build_etag_header(version), [(CONTENT_TYPE, content_type)], text).into_response()
}

/// Adds headers with the id and the warning of `change`, if the request made one.
pub fn with_change_headers(change: Option<Change>, response: impl IntoResponse) -> Response {
    let id = AppendHeaders(change.as_ref().map(|change| (CHANGE_HEADER, change.id)));
    let warning = change.and_then(|change| change.warning);
    let warning =
        warning.map(|text| (WARNING_HEADER, utf8_percent_encode(&text, CONTROLS).to_string()));
    (id, AppendHeaders(warning), response).into_response()
}
