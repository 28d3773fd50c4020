//! Client addresses and ranges of them.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use super::error::Invalid;
use super::key::KeyBytes;

/// How many leading bits of an IPv6 address identify one client, unless configured.
pub const DEFAULT_IPV6_PREFIX: u8 = 56;

/// Parses an address as proxies write it, ignoring any port, brackets and zone.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let parse_with_port = |_| text.parse().map(|socket: SocketAddr| socket.ip());
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let parse_with_zone = |_| {
        let bare = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((inside, "")) => inside,
            Some((inside, port)) if port.strip_prefix(':').is_some_and(is_port) => inside,
            _ => text,
        };
        bare.split_once('%').map_or(bare, |(address, _zone)| address).parse().map(IpAddr::V6)
    };
    let address: IpAddr = text.parse().or_else(parse_with_port).or_else(parse_with_zone).ok()?;
    Some(address.to_canonical())
}

/// Returns the network that counts as the same client as `address`.
#[inline]
pub fn client_network(address: IpAddr, ipv6_prefix: u8) -> IpNet {
    match address.to_canonical() {
        // NAT64 carries a whole IPv4 client in the last bits of 64:ff9b::/32.
        IpAddr::V6(v6) if v6.segments()[..2] != [0x64, 0xff9b] => {
            IpNet::new_assert(address, ipv6_prefix).trunc()
        }
        single => single.into(),
    }
}

/// A set of addresses and ranges, such as `192.0.2.7` and `10.0.0.0/8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks {
    ranges: Vec<IpNet>,
    /// The first and last address of each range, sorted.
    bounds: Vec<(AddressNumber, AddressNumber)>,
}

/// Whether an address is IPv6, and its bits. It compares faster than an `IpAddr`.
type AddressNumber = (bool, u128);

#[inline(always)]
fn to_number(address: IpAddr) -> AddressNumber {
    match address {
        IpAddr::V4(address) => (false, address.to_bits().into()),
        IpAddr::V6(address) => (true, address.to_bits()),
    }
}

impl Networks {
    /// Returns whether `address` is in the set. An IPv4-mapped address counts as its IPv4 address.
    // If it is inlined, the matcher converts the address before its loop, even for other conditions.
    #[inline(never)]
    pub fn contains(&self, address: IpAddr) -> bool {
        let number = to_number(address.to_canonical());
        let index = self.bounds.partition_point(|&(_, last)| last < number);
        self.bounds.get(index).is_some_and(|&(first, _)| first <= number)
    }

    /// Returns whether the set has no address.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// `ranges` must not overlap.
    fn from_ranges(mut ranges: Vec<IpNet>) -> Self {
        ranges.sort_unstable_by_key(IpNet::addr);
        let get_bounds = |range: &IpNet| (to_number(range.network()), to_number(range.broadcast()));
        Self { bounds: ranges.iter().map(get_bounds).collect(), ranges }
    }

    pub(crate) fn ranges(&self) -> &[IpNet] {
        &self.ranges
    }
}

/// Parses one address or range.
impl FromStr for Networks {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let range = text.parse().or_else(|_| text.parse().map(|single: IpAddr| single.into()));
        let range: IpNet = range.map_err(|_| {
            let text = text.escape_debug();
            Invalid::new(format!("`{text}` is not an address, or a range such as `10.0.0.0/8`"))
        })?;
        let unmapped = match (range.addr().to_canonical(), range.prefix_len().checked_sub(96)) {
            (IpAddr::V4(address), Some(bits)) => Ipv4Net::new_assert(address, bits).into(),
            _ => range,
        };
        Ok(Self::from_ranges(vec![unmapped.trunc()]))
    }
}

/// Collects the union of the sets.
impl FromIterator<Self> for Networks {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        Self::from_ranges(IpNet::aggregate(&sets.into_iter().flat_map(|set| set.ranges).collect()))
    }
}

/// For each octet, its decimal digits followed by a dot, and the length of that text.
static OCTETS: [([u8; 4], u8); 256] = {
    let (mut table, mut octet) = ([([0; 4], 0); 256], 0);
    while octet < 256 {
        let digits = [(octet / 100) as u8, (octet / 10 % 10) as u8, (octet % 10) as u8];
        let text = u32::from_le_bytes([b'0' + digits[0], b'0' + digits[1], b'0' + digits[2], b'.']);
        let zeros = (octet < 100) as u8 + (octet < 10) as u8;
        table[octet] = ((text >> (8 * zeros)).to_le_bytes(), 4 - zeros);
        octet += 1;
    }
    table
};

/// Appends the text that identifies the client at `address` in a key.
#[inline]
pub fn write_address(address: IpAddr, ipv6_prefix: u8, out: &mut KeyBytes) {
    match client_network(address, ipv6_prefix) {
        IpNet::V4(network) => {
            let (text, length) = format_ipv4(network.addr());
            out.extend_from_slice_copy(&text[..length]);
        }
        network => write!(out, "{network}").expect("writing to memory cannot fail"),
    }
}

/// Returns a buffer that begins with the text of `address`, and the length of that text. `std::fmt` would
/// take longer than the rest of the check.
#[inline(always)]
pub fn format_ipv4(address: Ipv4Addr) -> ([u8; 16], usize) {
    // It is assembled in a register, as the hash would stall on reading what several stores wrote.
    let (mut text, mut length) = (0u128, 0);
    for octet in address.octets().into_iter().rev() {
        let (digits, width) = OCTETS[usize::from(octet)];
        text = text << ((8 * width) & 63) | u128::from(u32::from_le_bytes(digits));
        length += usize::from(width);
    }
    (text.to_le_bytes(), length - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_text_matches_the_standard_library() {
        let octets = (0..=255).flat_map(|octet| [[octet; 4], [0, octet, 255, 10]]);
        for address in octets.map(IpAddr::from) {
            let mut key = KeyBytes::new();
            write_address(address, 56, &mut key);
            assert_eq!(str::from_utf8(&key), Ok(&*address.to_string()));
        }
    }
}
