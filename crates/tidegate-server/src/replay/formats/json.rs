//! Access logs in JSON: those of Caddy, Traefik, Envoy and nginx, and any other by a mapping.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::{Map, Value};

use super::field::Field;
use super::request::{FORWARDED_FOR, Part, RequestBuilder};
use super::{Cause, Entry};

type Object = Map<String, Value>;

const UNKNOWN_FORMAT: &str = r#"the JSON is not in a known format; map its fields, as in --format '{"time": "ts", "ip": "client.address", "path": "url"}'"#;

/// Each field, and the dotted path of its value in a line.
#[derive(Clone)]
pub struct Mapping(Vec<(Field, String)>);

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let paths: BTreeMap<String, String> = serde_json::from_str(text).map_err(|error| {
            format!("expected a JSON object from attribute names to field names: {error}")
        })?;
        let fields = paths.into_iter().map(|(key, path)| (Field::from_mapping_key(&key), path));
        let fields = Vec::from_iter(fields);
        if fields.iter().all(|(field, _)| *field != Field::Time) {
            return Err(r#"the mapping needs the key `time`, as in {"time": "timestamp"}"#.into());
        }
        Ok(Self(fields))
    }
}

impl Mapping {
    /// Returns `None` unless `text` is a JSON object.
    pub fn parse_line(
        &self,
        text: &str,
        builder: &mut RequestBuilder,
    ) -> Option<Result<Entry, Cause>> {
        let object = serde_json::from_str(text).ok()?;
        builder.reset();
        let result = self.0.iter().try_for_each(|(field, path)| match find_value(&object, path) {
            Some(value) => set_value(field, value, builder),
            None if *field == Field::Time => Err(format!("the line has no field `{path}`").into()),
            None => Ok(()),
        });
        Some(result.and_then(|()| builder.finish()))
    }
}

/// A dot in `path` either is part of a key or separates nested keys.
fn find_value<'a>(object: &'a Object, path: &str) -> Option<&'a Value> {
    object.get(path).or_else(|| {
        path.match_indices('.').find_map(|(index, _)| {
            find_value(object.get(&path[..index])?.as_object()?, &path[index + 1..])
        })
    })
}

fn set_value(field: &Field, value: &Value, builder: &mut RequestBuilder) -> Result<(), Cause> {
    match value {
        _ if *field == Field::Ignored => Ok(()),
        // Caddy and Traefik replace credentials with this, which would make all clients one.
        Value::String(text) if text == "REDACTED" => Ok(()),
        Value::String(text) => builder.set(field, text),
        Value::Number(_) | Value::Bool(_) => builder.set(field, &value.to_string()),
        Value::Null => builder.set(field, "-"),
        Value::Array(lines) if matches!(field, Field::Attribute(_)) => {
            lines.iter().try_for_each(|line| set_value(field, line, builder))
        }
        Value::Object(_) if matches!(field, Field::Attribute(_)) => Ok(()),
        Value::Array(_) | Value::Object(_) => {
            Err("a field is a list or an object instead of text".into())
        }
    }
}

/// Returns why `text` was not read. `check_error` is the cause only if it is meant as a `/check` body.
pub fn explain_line(text: &str, check_error: String) -> Cause {
    const CHECK_FIELDS: [&str; 6] = ["time", "status", "count", "key", "cost", "rule"];
    let is_other_format = serde_json::from_str(text).is_ok_and(|object: Object| {
        !object.contains_key("attributes")
            && object.keys().any(|key| !CHECK_FIELDS.contains(&key.as_str()))
    });
    if is_other_format { UNKNOWN_FORMAT.into() } else { check_error.into() }
}

/// Returns `None` unless `text` is in the format of a known server.
pub fn parse_known_format(
    text: &str,
    builder: &mut RequestBuilder,
) -> Option<Result<Entry, Cause>> {
    let object: Object = serde_json::from_str(text).ok()?;
    let has_key = |key: &&str| object.contains_key(*key);
    builder.reset();
    let result = if let Some(logger) = object.get("logger").filter(|_| has_key(&"ts")) {
        read_caddy(&object, logger, builder)
    } else if has_key(&"RequestPath") {
        read_object(&object, classify_traefik_key, builder)
    } else if has_key(&"start_time") && has_key(&"response_code") {
        read_object(&object, classify_envoy_key, builder)
    } else if has_key(&"remote_addr") {
        read_nginx(&object, builder)
    } else {
        return None;
    };
    Some(result.and_then(|()| builder.finish_with_request()))
}

fn read_object(
    object: &Object,
    classify_key: impl Fn(&str) -> Field,
    builder: &mut RequestBuilder,
) -> Result<(), Cause> {
    object.iter().try_for_each(|(key, value)| set_value(&classify_key(key), value, builder))
}

fn read_caddy(object: &Object, logger: &Value, builder: &mut RequestBuilder) -> Result<(), Cause> {
    // The error log repeats the request of a failed call.
    let is_access_log = logger.as_str().is_some_and(|name| name.starts_with("http.log.access"));
    let request = object.get("request").and_then(Value::as_object).filter(|_| is_access_log);
    let request = request.ok_or("the line is not from Caddy's access log")?;
    let classify_key = |key: &str| match key {
        "ts" => Field::Time,
        "status" => Field::Status,
        "user_id" => Field::Part(Part::User),
        _ => Field::Ignored,
    };
    read_object(object, classify_key, builder)?;
    let headers = request.get("headers").and_then(Value::as_object);
    // `client_ip` follows Caddy's own trusted proxies, so it is used only if the headers are missing.
    let has_only_client_ip = headers.is_none() && request.contains_key("client_ip");
    let classify_request_key = |key: &str| match key {
        "client_ip" if has_only_client_ip => Field::Part(Part::Address),
        "remote_ip" | "remote_addr" if !has_only_client_ip => Field::Part(Part::Address),
        "method" => Field::Part(Part::Method),
        "host" => Field::Part(Part::Host),
        "uri" => Field::Part(Part::Target),
        _ => Field::Ignored,
    };
    read_object(request, classify_request_key, builder)?;
    builder.request.has_all_headers = headers.is_some();
    headers.map_or(Ok(()), |headers| read_object(headers, Field::from_header, builder))
}

fn classify_traefik_key(key: &str) -> Field {
    match key {
        "StartUTC" => Field::Time,
        "DownstreamStatus" => Field::Status,
        "ClientAddr" => Field::Part(Part::Address),
        // This is X-Forwarded-For if the request had it, and otherwise the peer.
        "ClientHost" => Field::from_header(FORWARDED_FOR),
        "ClientUsername" => Field::Part(Part::User),
        "RequestMethod" => Field::Part(Part::Method),
        "RequestHost" => Field::Part(Part::Host),
        "RequestPath" => Field::Part(Part::Target),
        "request_X-Forwarded-For" => Field::Ignored,
        _ => key.strip_prefix("request_").map_or(Field::Ignored, Field::from_header),
    }
}

/// The keys are those of Istio and of Envoy Gateway.
fn classify_envoy_key(key: &str) -> Field {
    match key {
        "start_time" => Field::Time,
        "response_code" => Field::Status,
        "downstream_remote_address" => Field::Part(Part::Address),
        "method" => Field::Part(Part::Method),
        "authority" | ":authority" => Field::Part(Part::Host),
        "path" | "x-envoy-origin-path" => Field::Part(Part::Target),
        "x_forwarded_for" | "x-forwarded-for" | "user_agent" | "user-agent" => {
            Field::from_header(&key.replace('_', "-"))
        }
        _ => Field::Ignored,
    }
}

/// nginx has no default JSON format. By convention, each key is the name of its variable.
fn read_nginx(object: &Object, builder: &mut RequestBuilder) -> Result<(), Cause> {
    const TIME_KEYS: [&str; 6] =
        ["msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp"];
    let time_key = TIME_KEYS.into_iter().find(|key| object.contains_key(*key));
    let classify_key = |key: &str| match key {
        _ if Some(key) == time_key => Field::Time,
        _ if TIME_KEYS.contains(&key) => Field::Ignored,
        "method" | "path" => Field::from_mapping_key(key),
        _ => Field::from_nginx_variable(key),
    };
    read_object(object, classify_key, builder)
}
