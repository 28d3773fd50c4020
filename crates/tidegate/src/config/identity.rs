//! Parses the sections `identity` and `response`.

use super::node::{Fields, Node, Result};
use crate::policy::{Identification, Networks, PolicyBuilder, Response};

const KEYS: &[&str] = &[
    "trusted_proxies",
    "ip_header",
    "ipv6_prefix",
    "user",
    "tenant",
    "plan",
    "device",
    "key",
    "jwt",
    "secrets",
];

pub fn read_identity(file: &Fields<'_>, policy: PolicyBuilder) -> Result<PolicyBuilder> {
    let identity = file.section("identity", KEYS)?;
    let mut identification = Identification::default()
        .trusted_proxies(identity.read("trusted_proxies", read_networks)?.unwrap_or_default());
    identification = identity.update("ip_header", identification, |identification, node| {
        node.with_position(identification.ip_header(node.text()?))
    })?;
    for attribute in Identification::CONFIGURABLE_ATTRIBUTES {
        identification = identity.fold(attribute, identification, |identification, node| {
            node.with_position(identification.source(attribute, node.text()?))
        })?;
    }
    identification = identity.update("jwt", identification, with_jwt)?;
    let policy =
        identity.fold("secrets", policy.identification(identification), |policy, node| {
            node.with_position(policy.secret(node.text()?))
        })?;
    identity.update("ipv6_prefix", policy, |policy, node| {
        node.with_position(policy.ipv6_prefix(node.integer()?))
    })
}

pub fn read_networks(node: &Node) -> Result<Networks> {
    node.items().iter().map(Node::parse::<Networks>).collect()
}

#[cfg(not(feature = "jwt"))]
fn with_jwt(_: Identification, node: &Node) -> Result<Identification> {
    Err(node.error("this key requires tidegate's `jwt` feature"))
}

#[cfg(feature = "jwt")]
fn with_jwt(identification: Identification, node: &Node) -> Result<Identification> {
    use crate::jwt::Jwt;
    let fields = node.fields(&[
        "secret",
        "public_key",
        "jwks_url",
        "issuer",
        "audience",
        "algorithm",
        "required",
    ])?;
    let read_texts = |key| {
        let texts = fields.read(key, |node| match node.items() {
            [] => Err(node.error("the list is empty, so no token would be valid")),
            items => items.iter().map(Node::text).collect::<Result<Vec<_>>>(),
        });
        texts.map(Option::unwrap_or_default)
    };
    let issuers = read_texts("issuer")?;
    let audiences = read_texts("audience")?;
    let mut jwt = match (
        ["secret", "public_key", "jwks_url"].map(|key| fields.get(key)),
        issuers.first().zip(audiences.first()),
    ) {
        ([Some(secret), None, None], _) => {
            secret.with_position_unredacted(Jwt::secret(secret.text()?))?
        }
        ([None, Some(key), None], _) => {
            key.with_position_unredacted(Jwt::public_key(key.text()?))?
        }
        ([None, None, Some(url)], Some((issuer, audience))) => url
            .with_position_unredacted(Jwt::jwks(url.text()?, issuer, audience))?
            .with_redactor(url.redactor()),
        ([None, None, Some(url)], None) => {
            return Err(url.error(
                "a provider signs for many applications, so give `issuer` and `audience` too",
            ));
        }
        _ => return Err(node.error("give one of `secret`, `public_key` and `jwks_url`")),
    };
    jwt = audiences.into_iter().fold(issuers.into_iter().fold(jwt, Jwt::issuer), Jwt::audience);
    jwt = fields.update("algorithm", jwt, |jwt, node| {
        node.with_position_unredacted(jwt.algorithm(node.text()?))
    })?;
    Ok(identification.jwt(jwt.required(fields.flag("required")?.unwrap_or(false))))
}

pub fn read_response(node: &Node) -> Result<Response> {
    let fields = node.fields(&["headers", "message", "body"])?;
    let parse_header_sets =
        |list: &Node| list.items().iter().map(Node::parse).collect::<Result<Vec<_>>>();
    let response = fields.update("headers", Response::default(), |response, node| {
        Ok(response.headers(parse_header_sets(node)?))
    })?;
    match (fields.read("message", Node::text)?, fields.get("body")) {
        (Some(_), Some(body)) => Err(body.error("give `message` or `body`, not both")),
        (Some(message), None) => Ok(response.message(message)),
        (None, Some(body)) => Ok(response
            .body(body.text().map_err(|_| body.error("write the body as text, in quotes"))?)),
        (None, None) => Ok(response),
    }
}
