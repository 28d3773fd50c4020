//! Resolves the collector from the settings and the standard `OTEL_*` variables.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use tidegate_limit::choose;

use crate::error::Invalid;
use crate::redact::Redactor;

const GRPC_PORT: u16 = 4317;
const HTTP_PORT: u16 = 4318;

/// The transport of OTLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// OTLP over gRPC, written `grpc`.
    Grpc,
    /// OTLP over HTTP, written `http/protobuf`.
    HttpProtobuf,
}

impl FromStr for Protocol {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        choose("protocol", text, &[("grpc", Self::Grpc), ("http/protobuf", Self::HttpProtobuf)])
    }
}

/// The rules file's `telemetry` section. Each `OTEL_*` variable overrides its setting.
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct TelemetrySettings {
    endpoint: Option<Url>,
    endpoint_redactor: Redactor,
    protocol: Option<Protocol>,
    pub(super) service_name: Option<String>,
}

/// The destination of one signal.
#[derive(Debug)]
pub struct Destination {
    pub url: Url,
    pub protocol: Protocol,
    pub redactor: Redactor,
}

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn read_environment(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Validates a list of headers. The exporters parse it themselves, and silently drop invalid ones.
fn check_headers(list: &str) -> Result<(), Invalid> {
    let is_header = |(name, value): (&str, &str)| {
        let value = Vec::from_iter(percent_decode_str(value.trim()));
        name.trim().parse::<HeaderName>().is_ok()
            && HeaderValue::from_bytes(&value).is_ok_and(|value| !value.is_empty())
    };
    let mut headers = list.split(',').filter(|header| !header.trim().is_empty());
    match headers.position(|header| !header.split_once('=').is_some_and(is_header)) {
        None => Ok(()),
        Some(index) => Err(Invalid::new(format!(
            "header {} cannot be sent; write each as `name=value`, with commas between them",
            index + 1
        ))),
    }
}

/// Parses a URL. The error does not quote `text`, which may contain a secret.
fn parse_endpoint(text: &str) -> Result<Url, Invalid> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    match url {
        None => Err(Invalid::new("write a URL such as `http://localhost:4317`")),
        Some(url) if !url.username().is_empty() || url.password().is_some() => {
            Err(Invalid::new("give credentials in OTEL_EXPORTER_OTLP_HEADERS, not in the URL"))
        }
        Some(url) => Ok(url),
    }
}

impl TelemetrySettings {
    /// Sets the collector's URL. For HTTP, `/v1/traces` and `/v1/metrics` are appended to it.
    ///
    /// # Errors
    ///
    /// Fails unless `url` is an HTTP or HTTPS URL without credentials.
    pub fn otlp_endpoint(self, url: &str) -> Result<Self, Invalid> {
        Ok(Self { endpoint: Some(parse_endpoint(url)?), ..self })
    }

    /// Sets the protocol. The default is gRPC, unless the endpoint has a path or the port 4318.
    pub fn otlp_protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Sets the service's name. The default is `tidegate`.
    pub fn service_name(self, name: impl Into<String>) -> Self {
        Self { service_name: Some(name.into()), ..self }
    }

    pub(crate) fn with_redactor(self, endpoint_redactor: Redactor) -> Self {
        Self { endpoint_redactor, ..self }
    }

    /// Validates the variables that these settings use.
    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        self.resolve_destination("traces", &read_environment)
            .and(self.resolve_destination("metrics", &read_environment))
            .map(drop)
    }

    /// Returns the header variables that would be sent to a collector which only these settings
    /// name.
    pub(crate) fn list_ambient_headers(
        &self,
        is_set: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = String> {
        let find_variable = move |signal: &str, setting: &str| {
            let names = [format!("{signal}_{setting}"), setting.to_owned()];
            names
                .map(|name| format!("OTEL_EXPORTER_OTLP_{name}"))
                .into_iter()
                .find(|name| is_set(name))
        };
        ["TRACES", "METRICS"].into_iter().filter_map(move |signal| {
            let is_from_settings =
                self.endpoint.is_some() && find_variable(signal, "ENDPOINT").is_none();
            find_variable(signal, "HEADERS").filter(|_| is_from_settings)
        })
    }

    /// Returns the destination of `signal`, which is `traces` or `metrics`, if it is exported.
    pub(super) fn resolve_destination(
        &self,
        signal: &str,
        variables: Variables<'_>,
    ) -> Result<Option<Destination>, Invalid> {
        let to_variable_name = |pattern: &str| pattern.replace('*', &signal.to_ascii_uppercase());
        let is_disabled = |text: String| text.trim().eq_ignore_ascii_case("true");
        if variables("OTEL_SDK_DISABLED").is_some_and(is_disabled) {
            return Ok(None);
        }
        // Another exporter is not an error, as other parts of the program may use it.
        let is_selected = variables(&to_variable_name("OTEL_*_EXPORTER")).map(|list| {
            list.split(',').any(|exporter| exporter.trim().eq_ignore_ascii_case("otlp"))
        });
        let specific = parse_variable(
            variables,
            &to_variable_name("OTEL_EXPORTER_OTLP_*_ENDPOINT"),
            parse_endpoint,
        )?;
        let common = parse_variable(variables, "OTEL_EXPORTER_OTLP_ENDPOINT", parse_endpoint)?;
        let is_in_variable = specific.is_some() || common.is_some();
        let endpoint = specific.clone().or(common).or_else(|| self.endpoint.clone());
        if !is_selected.unwrap_or(endpoint.is_some()) {
            return Ok(None);
        }
        if parse_variable(
            variables,
            &to_variable_name("OTEL_EXPORTER_OTLP_*_HEADERS"),
            check_headers,
        )?
        .is_none()
        {
            parse_variable(variables, "OTEL_EXPORTER_OTLP_HEADERS", check_headers)?;
        }
        let protocol = match parse_variable(
            variables,
            &to_variable_name("OTEL_EXPORTER_OTLP_*_PROTOCOL"),
            str::parse,
        )? {
            None => parse_variable(variables, "OTEL_EXPORTER_OTLP_PROTOCOL", str::parse)?
                .or(self.protocol),
            specific => specific,
        };
        let port = if protocol == Some(Protocol::Grpc) { GRPC_PORT } else { HTTP_PORT };
        let mut url =
            endpoint.map_or_else(|| parse_endpoint(&format!("http://localhost:{port}")), Ok)?;
        let is_http = match url.port() {
            Some(GRPC_PORT) => false,
            Some(HTTP_PORT) => true,
            // HTTP is the standard's default for the variables, and gRPC has no path.
            _ => is_in_variable || url.path() != "/",
        };
        let protocol =
            protocol.unwrap_or(if is_http { Protocol::HttpProtobuf } else { Protocol::Grpc });
        if protocol == Protocol::HttpProtobuf && specific.is_none() {
            url.set_path(&format!("{}/v1/{signal}", url.path().trim_end_matches('/')));
        }
        Ok(Some(Destination { url, protocol, redactor: self.endpoint_redactor.clone() }))
    }
}

fn parse_variable<T>(
    variables: Variables<'_>,
    name: &str,
    parse: fn(&str) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    let parsed = variables(name).map(|text| parse(&text)).transpose();
    parsed.map_err(|cause| Invalid::new(format!("{name}: {cause}")))
}

/// Omits the path and query, which may contain a secret.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = if self.protocol == Protocol::Grpc { "gRPC" } else { "HTTP" };
        write!(
            f,
            "{} over {protocol}",
            self.redactor.redact(self.url.origin().ascii_serialization())
        )
    }
}

impl fmt::Debug for TelemetrySettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TelemetrySettings")
            .field("endpoint", &self.endpoint.as_ref().map(Url::origin))
            .field("protocol", &self.protocol)
            .field("service_name", &self.service_name)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_override_settings_and_export_is_off_by_default() {
        // The setting | the variables, without `OTEL_` and `EXPORTER_OTLP_` | where traces go
        let rows = "
            | | off
            | OTEL_SERVICE_NAME=shop PROTOCOL=http/json | off
            http://a:4317 | | Grpc http://a:4317/
            http://a:4318 | | HttpProtobuf http://a:4318/v1/traces
            https://a/otlp/ | | HttpProtobuf https://a/otlp/v1/traces
            https://a | PROTOCOL=HTTP/protobuf | HttpProtobuf https://a/v1/traces
            https://a | PROTOCOL=http/json TRACES_PROTOCOL=grpc | Grpc https://a/
            http://a:4317 | ENDPOINT=http://b:4318 | HttpProtobuf http://b:4318/v1/traces
            https://a | | Grpc https://a/
            | ENDPOINT=https://b | HttpProtobuf https://b/v1/traces
            | ENDPOINT=http://b:4317 | Grpc http://b:4317/
            | ENDPOINT=http://b TRACES_ENDPOINT=http://c/spans | HttpProtobuf http://c/spans
            | METRICS_ENDPOINT=http://b:4317 | off
            | OTEL_TRACES_EXPORTER=console,otlp | HttpProtobuf http://localhost:4318/v1/traces
            | OTEL_TRACES_EXPORTER=otlp PROTOCOL=grpc | Grpc http://localhost:4317/
            http://a:4317 | OTEL_TRACES_EXPORTER=none | off
            http://a:4317 | OTEL_SDK_DISABLED=TRUE | off
            | ENDPOINT=b:4317 | OTEL_EXPORTER_OTLP_ENDPOINT: write a URL
            | ENDPOINT=https://me:secret@b | OTEL_EXPORTER_OTLP_ENDPOINT: give credentials
            http://a | HEADERS=a=1,b=x%20y==, | Grpc http://a/
            http://a | HEADERS=a=1,b:2 | OTEL_EXPORTER_OTLP_HEADERS: header 2 cannot
            http://a | HEADERS=a:x== | OTEL_EXPORTER_OTLP_HEADERS: header 1 cannot
            http://a | HEADERS=a=%0Ab | OTEL_EXPORTER_OTLP_HEADERS: header 1 cannot
            http://a | TRACES_HEADERS=a= | OTEL_EXPORTER_OTLP_TRACES_HEADERS: header 1 cannot
            http://a | PROTOCOL=http/json | OTEL_EXPORTER_OTLP_PROTOCOL: ";
        for row in rows.lines().skip(1) {
            let [setting, assignments, expected] =
                *row.split('|').map(str::trim).collect::<Vec<_>>()
            else {
                panic!("{row}")
            };
            let variables = |name: &str| {
                let name = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
                assignments.split(' ').find_map(|assignment| {
                    Some(assignment.strip_prefix(name)?.strip_prefix('=')?.into())
                })
            };
            let settings = TelemetrySettings::default().otlp_endpoint(setting).unwrap_or_default();
            let actual = match settings.resolve_destination("traces", &variables) {
                Ok(Some(destination)) => format!("{:?} {}", destination.protocol, destination.url),
                Ok(None) => "off".to_owned(),
                Err(error) => error.to_string(),
            };
            assert!(
                actual == expected || expected.starts_with("OTEL_") && actual.starts_with(expected),
                "{row}: {actual}"
            );
        }
    }
}
