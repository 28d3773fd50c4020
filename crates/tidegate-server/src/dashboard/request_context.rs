//! An authenticated request, and the results of handling it.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use maud::{Html, html};
use tidegate::admin::{Admin, AdminError, Change, ErrorKind};
use tidegate::{Millis, parse_period};

use super::Dashboard;
use super::access::Session;
use super::view::{self, Tone};

pub const CSRF_FIELD: &str = "csrf";
/// A parsed field takes about 30 times the memory of its shortest encoding.
pub const MAX_FIELD_COUNT: usize = 1_000;

/// The fields of the form, followed by those of the query.
pub struct Fields(Vec<(String, String)>);

impl Fields {
    /// Returns `None` if there are more than [`MAX_FIELD_COUNT`].
    pub fn parse(head: &Parts, body: &[u8]) -> Option<Self> {
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let mut pairs =
            [body, query].into_iter().flat_map(|text| form_urlencoded::parse(text).into_owned());
        let fields = pairs.by_ref().take(MAX_FIELD_COUNT).collect();
        pairs.next().is_none().then_some(Self(fields))
    }

    pub fn find(&self, name: &str) -> Option<&str> {
        self.all().find(|(field_name, _)| *field_name == name).map(|(_, value)| value)
    }

    /// Returns the first value of `name`, or an empty string if it is absent.
    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default()
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

pub struct RequestContext {
    pub dashboard: Arc<Dashboard>,
    pub headers: HeaderMap,
    pub client: IpAddr,
    pub session: Session,
    pub fields: Fields,
    /// The error of the submitted action, whose page is then rendered again.
    pub error: Option<PageError>,
}

/// The result of a successful action: a redirect, and a flash message for the target page.
pub struct ActionRedirect {
    pub location: String,
    pub message: Option<String>,
}

impl ActionRedirect {
    pub fn new(location: impl Into<String>, message: impl Into<String>) -> Self {
        Self { location: location.into(), message: Some(message.into()) }
    }

    /// Appends the warning of `change` to the message, if it has one.
    pub fn with_warning(self, change: Option<Change>) -> Self {
        let warning = change.and_then(|change| change.warning);
        let warning = warning.map_or_default(|warning| format!(" Warning: {warning}."));
        Self { message: self.message.map(|message| message + &warning), ..self }
    }
}

#[derive(Clone)]
pub struct PageError {
    pub status: StatusCode,
    pub message: String,
    /// The line and column of the error in the submitted text.
    pub position: Option<(u64, u64)>,
}

impl PageError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), position: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "There is no such page or action.")
    }

    pub fn render_banner(&self) -> Html {
        view::render_banner(Tone::Bad, view::render_prose(&self.message))
    }
}

impl From<AdminError> for PageError {
    fn from(error: AdminError) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Stale => {
                let message = format!("Nothing was changed: {}.", error.message());
                return Self::new(StatusCode::PRECONDITION_FAILED, message);
            }
            _ => StatusCode::CONFLICT,
        };
        Self { position: error.position(), ..Self::new(status, error.message()) }
    }
}

impl RequestContext {
    pub fn admin(&self) -> Admin {
        self.dashboard.gate.admin(format!("dashboard ({})", self.client))
    }

    pub fn now(&self) -> Millis {
        self.dashboard.gate.now()
    }

    /// Renders a POST form with the session's CSRF token. Every such form is rendered here.
    pub fn render_form(&self, action: &str, content: Html) -> Html {
        html! {
            form method="post" action=(action) {
                input type="hidden" name=(CSRF_FIELD) value=(self.session.csrf_token());
                (content)
            }
        }
    }

    /// Returns the name of the submitted action.
    pub fn action(&self) -> &str {
        self.fields.get("do")
    }

    /// Returns the action's error, if the submitted form has the values in `fields`.
    pub fn error_for_form(&self, fields: &[(&str, &str)]) -> Option<&PageError> {
        let is_submitted_form = fields.iter().all(|(name, value)| self.fields.get(name) == *value);
        self.error.as_ref().filter(|_| is_submitted_form)
    }

    /// Returns the expiry time selected in [`view::render_duration_select`].
    pub fn parse_expiry(&self) -> Result<Option<Millis>, PageError> {
        match self.fields.get("lasts") {
            "ever" => Ok(None),
            period => Ok(Some(self.now() + parse_period(period).map_err(PageError::invalid)?)),
        }
    }

    /// Renders the warnings for a page with forms, after checking that changes are possible.
    pub async fn render_warnings(&self) -> Html {
        self.render_errors(self.admin().check_writable().await)
    }

    /// Renders the error in `writable`, and the errors that `/health` would report.
    pub fn render_errors(&self, writable: Result<(), AdminError>) -> Html {
        let health = self.dashboard.health.build_report(&self.dashboard.gate);
        html! {
            @if let Err(error) = writable {
                (view::render_banner(Tone::Warn, html! { strong { "Nothing can be changed here: " } (view::render_prose(error.message())) }))
            }
            @for (title, message) in health.current_errors() {
                (view::render_banner(Tone::Warn, html! { strong { (title) ": " } (view::render_prose(message)) }))
            }
        }
    }
}
