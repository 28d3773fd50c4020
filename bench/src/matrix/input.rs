//! The inputs of the matrix. Each is a rules file and a sequence of requests that it allows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;

use anyhow::Result;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tidegate_bench::format_key;

/// A limit that is never reached, and refills so slowly that no key expires.
pub const LIMIT: &str = "1/1h burst 1000000000";
const REQUEST_COUNT: usize = 50_000;
const USER_COUNT: usize = 10_000;

pub struct Input {
    pub name: &'static str,
    pub yaml: String,
    pub requests: Vec<Request>,
    pub connection_count: usize,
    /// The number of keys to charge before timing starts.
    pub idle_key_count: usize,
    /// Whether the input is one limit by `user`, which `Limiter` and `#[rate_limit]` can express.
    pub is_single_limit: bool,
}

pub struct Request {
    pub user: String,
    pub ip: IpAddr,
    pub path: String,
    pub token: Option<String>,
}

impl Request {
    fn from_index(index: usize) -> Self {
        let ip = Ipv4Addr::from_bits(0xc612_0000 + index as u32).into();
        Self { user: format_key(index), ip, path: format!("/api/v1/orders/{index}"), token: None }
    }

    pub fn attributes(&self) -> [(&'static str, String); 4] {
        let (user, path) = (self.user.clone(), self.path.clone());
        [("user", user), ("ip", self.ip.to_string()), ("path", path), ("method", "GET".into())]
    }

    /// Returns the JSON body of `POST /check`.
    pub fn body(&self) -> Value {
        json!({ "attributes": self.attributes().into_iter().collect::<Value>() })
    }

    /// Returns the name and value of the header that identifies the user.
    pub fn credential(&self) -> (&'static str, String) {
        let bearer = |token| ("authorization", format!("Bearer {token}"));
        self.token.as_ref().map_or(("x-user", self.user.clone()), bearer)
    }
}

impl Input {
    fn new(name: &'static str, rules: &str) -> Self {
        let yaml = format!(
            "identity: {{ user: header.x-user }}\ndefaults: {{ limit: {LIMIT} }}\nrules: {rules}"
        );
        Self {
            name,
            yaml,
            requests: Vec::new(),
            connection_count: 64,
            idle_key_count: 0,
            is_single_limit: false,
        }
        .with_requests(USER_COUNT, Request::from_index)
    }

    fn by_user(name: &'static str) -> Self {
        Self { is_single_limit: true, ..Self::new(name, "[{ name: api, by: user }]") }
    }

    fn with_requests(self, user_count: usize, request: impl Fn(usize) -> Request) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        // Enough requests that a large table's entries do not all fit in the CPU cache.
        let count = REQUEST_COUNT.max(user_count / 40);
        Self { requests: (0..count).map(|_| request(random.usize(..user_count))).collect(), ..self }
    }

    /// Creates an input in which each of 1,000 users reuses one token.
    fn with_tokens(name: &'static str, algorithm: Algorithm, key_options: &str) -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        let openssl = |arguments: &str| {
            Command::new("openssl").args(arguments.split(' ')).arg(file.path()).output()
        };
        openssl(&format!("genpkey -algorithm {key_options} -out"))?;
        let public_key = String::from_utf8(openssl("pkey -pubout -in")?.stdout)?;
        let private_key = match algorithm {
            Algorithm::RS256 => EncodingKey::from_rsa_pem(&std::fs::read(&file)?),
            _ => EncodingKey::from_ec_pem(&std::fs::read(&file)?),
        }?;
        let sign = |index| {
            let claims =
                json!({ "sub": format_key(index), "exp": 8_000_000_000u64, "scope": "orders" });
            jsonwebtoken::encode(&Header::new(algorithm), &claims, &private_key)
        };
        let tokens: Vec<_> = (0..1_000).map(sign).collect::<Result<_, _>>()?;
        let input =
            Self::new(name, "[{ name: api, by: user }]").with_requests(tokens.len(), |index| {
                Request { token: Some(tokens[index].clone()), ..Request::from_index(index) }
            });
        let jwt = format!("jwt: {}", json!({ "public_key": public_key }));
        Ok(Self { yaml: input.yaml.replace("user: header.x-user", &jwt), ..input })
    }
}

/// Formats a list of `count` rules, of which only the last matches the generated requests.
pub fn format_many_rules(count: usize) -> String {
    let format_unmatched_rule =
        |index| format!("{{ name: r{index}, by: user, match: {{ path: /api/v1/r{index}/** }} }}, ");
    let unmatched_rules: String = (1..count).map(format_unmatched_rule).collect();
    format!(
        "[{unmatched_rules}{{ name: api, by: user, match: {{ path: '/api/v1/orders/{{id}}' }} }}]"
    )
}

pub fn generate_all() -> Result<Vec<Input>> {
    let with_long_key =
        |index| Request { user: format!("{index:01000}"), ..Request::from_index(index) };
    let ipv6 = |index: usize| {
        let ip =
            Ipv6Addr::from_bits(0x2001_0db8 << 96 | (index as u128) << 72 | 0x1234_5678_9abc_def1);
        Request { ip: ip.into(), ..Request::from_index(index) }
    };
    // One user sends a tenth of the requests.
    let skewed = |index| {
        Request::from_index(
            ((index as f64 / USER_COUNT as f64).powi(4) * USER_COUNT as f64) as usize,
        )
    };
    let stacked = "[{ name: address, by: ip }, { name: user, by: user },
        { name: route, by: [user, route], match: { path: '/api/v1/orders/{id}' } },
        { name: hourly, by: user, algorithm: fixed-window, limit: 1000000000/1h },
        { name: all, by: global, algorithm: sliding-window-counter, limit: 1000000000/1h }]";
    Ok(vec![
        Input::by_user("10,000 keys"),
        Input::by_user("1,000 keys").with_requests(1_000, Request::from_index),
        Input { idle_key_count: 10_000_000, ..Input::by_user("10 million keys") }
            .with_requests(10_000_000, Request::from_index),
        Input::by_user("Keys of 1,000 bytes").with_requests(USER_COUNT, with_long_key),
        Input::by_user("Skewed").with_requests(USER_COUNT, skewed),
        Input::new("By IPv4 address", "[{ name: api, by: ip }]"),
        Input::new("By IPv6 address", "[{ name: api, by: ip }]").with_requests(USER_COUNT, ipv6),
        Input::with_tokens("RS256 tokens", Algorithm::RS256, "RSA")?,
        Input::with_tokens(
            "ES256 tokens",
            Algorithm::ES256,
            "EC -pkeyopt ec_paramgen_curve:P-256",
        )?,
        Input::new("5 stacked rules", stacked),
        Input::new("1 rule of 10", &format_many_rules(10)),
        Input::new("1 rule of 10,000", &format_many_rules(10_000)),
        Input { connection_count: 2_000, ..Input::by_user("2,000 connections") },
    ])
}
