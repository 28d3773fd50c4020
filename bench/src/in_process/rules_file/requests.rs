//! The requests that every implementation receives.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use fastrand::Rng;
use tidegate_bench::format_key;

const USER_COUNT: usize = 10_000;
const TIMED_REQUEST_COUNT: usize = 100_000;
const USERS_PER_TENANT: usize = 50;
/// The prefix length by which Tidegate groups IPv6 clients by default.
const IPV6_PREFIX_LENGTH: u32 = 56;

/// A request's attributes. Each request owns its strings, as it would in a server.
#[derive(Debug)]
pub struct Request {
    pub ip: String,
    pub method: String,
    pub path: String,
    pub user: String,
    pub tenant: String,
    pub plan: String,
}

impl Request {
    /// Generates a request that matches the rules `address`, `user` and `tenant`. Each user has its
    /// own address, one in ten of them IPv6, and one user in four is on the plan `pro`.
    pub fn generate(user_index: usize, random: &mut Rng) -> Self {
        let id = random.u32(..1_000_000);
        let (method, path) = match random.u8(..6) {
            0 => ("GET", format!("/api/v1/orders/{id}")),
            1 => ("POST", "/api/v1/orders".to_owned()),
            2 => ("PUT", format!("/api/v2/orders/{id}/items/{}", random.u8(..20))),
            3 => ("GET", format!("/api/v1/products/{id}")),
            4 => ("GET", format!("/api/v2/products/sku-{id:x}")),
            _ => ("GET", format!("/api/v1/search?q=item{id}")),
        };
        let ip = match user_index % 10 {
            9 => format!("2001:db8:{user_index:x}:100::{:x}", random.u16(1..)),
            _ => format!("198.18.{}.{}", user_index / 256, user_index % 256),
        };
        Self {
            ip,
            method: method.to_owned(),
            path,
            user: format_key(user_index),
            tenant: format!("tenant-{}", user_index / USERS_PER_TENANT),
            plan: if user_index.is_multiple_of(4) { "pro" } else { "free" }.to_owned(),
        }
    }
}

pub struct Workload {
    /// One request from each user.
    pub warm_up: Vec<Request>,
    /// Requests from users in random order.
    pub timed: Vec<Request>,
}

impl Workload {
    pub fn generate() -> Self {
        let mut random = Rng::with_seed(1);
        let warm_up = (0..USER_COUNT).map(|index| Request::generate(index, &mut random)).collect();
        let timed = (0..TIMED_REQUEST_COUNT)
            .map(|_| Request::generate(random.usize(..USER_COUNT), &mut random))
            .collect();
        Self { warm_up, timed }
    }
}

/// Parses `ip` into the key of a per-address limit: an IPv4 address, or an IPv6 network.
pub fn parse_client_address(ip: &str) -> Result<IpAddr> {
    Ok(match ip.parse::<IpAddr>()?.to_canonical() {
        IpAddr::V6(address) => {
            Ipv6Addr::from_bits(address.to_bits() & !(u128::MAX >> IPV6_PREFIX_LENGTH)).into()
        }
        address => address,
    })
}

/// Returns whether `address` is in the exempt network, 10.0.0.0/8.
pub fn is_internal_address(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.octets()[0] == 10)
}
