//! The client is the last hop that is not a trusted proxy, regardless of what it sent in the header.
#![cfg_attr(fuzzing, no_main)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use arbitrary::{Result, Unstructured};
use http::{HeaderMap, HeaderValue};
use tidegate::policy::{Identification, Networks, Policy};
use tidegate_fuzz::{generate_text, target};

const DICTIONARY: &str = "for=|\"|,|;|[|]|:|::1|10.0.0.1|%eth0|unknown|é";

target!(fuzz_forwarded_header);

fn fuzz_forwarded_header(input: &mut Unstructured<'_>) -> Result<()> {
    let name = *input.choose(&["x-forwarded-for", "forwarded"])?;
    let ranges = (0..input.int_in_range(0..=4)?).map(|_| Range::new(input));
    let ranges = ranges.collect::<Result<Vec<_>>>()?;
    let networks = ranges
        .iter()
        .map(|range| format!("{}/{}", range.start, range.prefix_length).parse().unwrap());
    let identity = Identification::default().trusted_proxies(networks.collect::<Networks>());
    let policy = Policy::builder().identification(identity.ip_header(name).unwrap()).build();

    let mut header_values = vec![generate_text(input, DICTIONARY)?];
    let mut hops = Vec::new();
    for _ in 0..input.int_in_range(0..=4)? {
        let hop = generate_address(input)?;
        let entry = format_hop(input, name, hop)?;
        match *input.choose(&[",", ", ", " ,\t", "\n"])? {
            "\n" => header_values.push(entry),
            separator => header_values.last_mut().unwrap().extend([separator, &entry]),
        }
        hops.push(hop);
    }
    let mut headers = HeaderMap::new();
    for header_value in &header_values {
        let Ok(header_value) = HeaderValue::from_bytes(header_value.as_bytes()) else {
            return Ok(());
        };
        headers.append(name, header_value);
    }

    let peer = generate_address(input)?;
    let actual = policy.client_address(peer, &headers);
    let is_untrusted = |hop: &IpAddr| !ranges.iter().any(|range| range.contains(*hop));
    if let Some(client) = hops.into_iter().chain([peer]).rfind(is_untrusted) {
        assert_eq!(actual, client, "{header_values:?} from {peer}, trusting {ranges:?}");
    }
    Ok(())
}

/// Generates an address from a small set, so that ranges often overlap and contain it.
fn generate_address(input: &mut Unstructured<'_>) -> Result<IpAddr> {
    let [first, last]: [u8; 2] = input.arbitrary()?;
    Ok(match first % 2 {
        0 => Ipv4Addr::new(first, 0, 0, last).into(),
        _ => Ipv6Addr::new(u16::from(first) << 8, 0, 0, 0, 0, 0, 0, last.into()).into(),
    })
}

/// Formats `hop` in one of the forms that proxies write in `header`.
fn format_hop(input: &mut Unstructured<'_>, header: &str, hop: IpAddr) -> Result<String> {
    let forms = match hop {
        IpAddr::V4(_) => ["@", "@:443", "::ffff:@", "[::FFFF:@]:80", "[::ffff:@]"],
        IpAddr::V6(_) => ["@", "[@]", "[@]:443", "@%eth0", "[@%eth0]:443"],
    };
    let hop = input.choose(&forms)?.replace('@', &hop.to_string());
    let pairs = ["for=@", "For=\"@\"", "by=10.0.0.1;for=\"@\";proto=https", "host=a; for=@"];
    Ok(if header == "forwarded" { input.choose(&pairs)?.replace('@', &hop) } else { hop })
}

#[derive(Debug)]
struct Range {
    start: IpAddr,
    prefix_length: u32,
}

impl Range {
    fn new(input: &mut Unstructured<'_>) -> Result<Self> {
        let start = generate_address(input)?;
        Ok(Self {
            start,
            prefix_length: input.int_in_range(0..=if start.is_ipv4() { 32 } else { 128 })?,
        })
    }

    fn contains(&self, address: IpAddr) -> bool {
        match (self.start, address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => {
                (a.to_bits() ^ b.to_bits()).leading_zeros() >= self.prefix_length
            }
            (IpAddr::V6(a), IpAddr::V6(b)) => {
                (a.to_bits() ^ b.to_bits()).leading_zeros() >= self.prefix_length
            }
            _ => false,
        }
    }
}
