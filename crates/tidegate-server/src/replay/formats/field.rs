//! What a field of a log line means.

use super::request::Part;

#[derive(Clone, PartialEq)]
pub enum Field {
    Ignored,
    Time,
    Status,
    Cost,
    Part(Part),
    Cookie(String),
    /// Any other attribute, including `header.NAME`.
    Attribute(String),
}

impl Field {
    pub fn from_header(name: &str) -> Self {
        Self::Attribute(format!("header.{}", name.to_ascii_lowercase()))
    }

    /// An unknown variable is the attribute with its name.
    pub fn from_nginx_variable(name: &str) -> Self {
        match name {
            "_" | "remote_port" => Self::Ignored,
            "time_local" | "time_iso8601" | "msec" => Self::Time,
            "status" => Self::Status,
            "remote_addr" => Self::Part(Part::Address),
            "remote_user" => Self::Part(Part::User),
            "request" => Self::Part(Part::RequestLine),
            "request_method" => Self::Part(Part::Method),
            "request_uri" => Self::Part(Part::Target),
            "uri" | "document_uri" => Self::Part(Part::Path),
            "args" | "query_string" => Self::Part(Part::Query),
            "host" | "http_host" => Self::Part(Part::Host),
            "proxy_add_x_forwarded_for" => Self::from_header("x-forwarded-for"),
            _ => match name.split_once('_') {
                Some(("http", header)) => Self::from_header(&header.replace('_', "-")),
                Some(("cookie", cookie)) => Self::Cookie(cookie.into()),
                Some(("arg", parameter)) => Self::Attribute(format!("query.{parameter}")),
                _ => Self::Attribute(name.into()),
            },
        }
    }

    /// Converts a key of the JSON mapping that `--format` takes.
    pub fn from_mapping_key(key: &str) -> Self {
        match key.to_ascii_lowercase().as_str() {
            "time" => Self::Time,
            "status" => Self::Status,
            "cost" => Self::Cost,
            "ip" => Self::Part(Part::Address),
            "user" => Self::Part(Part::User),
            "request" => Self::Part(Part::RequestLine),
            "method" => Self::Part(Part::Method),
            "path" => Self::Part(Part::Path),
            "query" => Self::Part(Part::Query),
            "host" => Self::Part(Part::Host),
            _ => match key.split_once('.') {
                Some(("cookie", cookie)) => Self::Cookie(cookie.into()),
                _ => Self::Attribute(key.into()),
            },
        }
    }
}
