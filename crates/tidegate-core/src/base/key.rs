//! Counter keys, and the types that a `Limiter` or `#[rate_limit]` accepts as one.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::address::{DEFAULT_IPV6_PREFIX, client_network, write_address};

/// Separates the values of a key. The byte never occurs in UTF-8, so no value can pass for two.
pub const SEPARATOR: u8 = 0xff;

/// The bytes of a key.
pub type KeyBytes = SmallVec<u8, 64>;

/// Text, bytes, an integer, an address, or a tuple of keys.
///
/// Integers of any width are one key when equal. An address drops its port, and IPv6 is counted by
/// its /56 network, since one customer holds every address in it.
///
/// ```
/// struct UserId(u64);
///
/// impl tidegate::Key for UserId {
///     fn key_bytes(&self) -> impl AsRef<[u8]> {
///         self.0.key_bytes()
///     }
/// }
/// ```
pub trait Key {
    /// Returns the key's bytes. Two keys share a counter if their bytes are equal.
    fn key_bytes(&self) -> impl AsRef<[u8]>;

    /// Writes the key as a check's attribute would have it, so that `#[rate_limit]` can share a
    /// counter with the other entry points.
    #[doc(hidden)]
    #[inline]
    fn write_text(&self, text: &mut KeyText) {
        text.0.extend(self.key_bytes().as_ref().escape_ascii());
    }
}

/// A key as text, with [`SEPARATOR`] between a tuple's parts.
#[derive(Default)]
pub struct KeyText(KeyBytes);

/// Omits the text, which may be a secret.
impl std::fmt::Debug for KeyText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeyText").finish_non_exhaustive()
    }
}

impl KeyText {
    /// Returns the whole key.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns each part of a tuple, or else the whole key.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split(|&byte| byte == SEPARATOR).filter_map(|part| str::from_utf8(part).ok())
    }
}

macro_rules! keys {
    (|$key:ident| $bytes:expr, |$text:ident| $write:expr, for $($type:ty),+) => {$(
        impl Key for $type {
            #[inline]
            fn key_bytes(&self) -> impl AsRef<[u8]> {
                let $key = self;
                $bytes
            }

            #[inline]
            fn write_text(&self, KeyText($text): &mut KeyText) {
                let $key = self;
                $write
            }
        }
    )+};
}

keys!(|key| key.as_bytes(), |text| text.extend_from_slice_copy(key.as_bytes()), for str, String, Cow<'_, str>);
keys!(|key| key, |text| text.extend(key.escape_ascii()), for [u8], Vec<u8>);
keys!(|key| (*key as i128).to_le_bytes(), |text| write_integer(*key, text), for u8, u16, u32, u64, u128, usize);
keys!(|key| (*key as i128).to_le_bytes(), |text| write_integer(*key, text), for i8, i16, i32, i64, isize);
keys!(|key| key.to_le_bytes(), |text| write_integer(*key, text), for i128);
keys!(|key| [u8::from(*key)], |text| text.extend(key.to_string().bytes()), for bool);
keys!(|key| address_bytes((*key).into()), |text| write_client((*key).into(), text), for Ipv4Addr, Ipv6Addr);
keys!(|key| address_bytes(*key), |text| write_client(*key, text), for IpAddr);
keys!(|key| address_bytes(key.ip()), |text| write_client(key.ip(), text), for SocketAddr);
keys!(|_key| [], |_text| (), for ());

#[inline]
fn write_integer(integer: impl itoa::Integer, text: &mut KeyBytes) {
    text.extend_from_slice_copy(itoa::Buffer::new().format(integer).as_bytes());
}

#[inline]
fn write_client(address: IpAddr, text: &mut KeyBytes) {
    write_address(address.to_canonical(), DEFAULT_IPV6_PREFIX, text);
}

#[inline]
fn address_bytes(address: IpAddr) -> [u8; 16] {
    match client_network(address, DEFAULT_IPV6_PREFIX).addr() {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(network) => network.octets(),
    }
}

impl<const N: usize> Key for [u8; N] {
    #[inline]
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self
    }
}

macro_rules! pointer_keys {
    ($($pointer:ty),+) => {$(
        impl<K: Key + ?Sized> Key for $pointer {
            #[inline]
            fn key_bytes(&self) -> impl AsRef<[u8]> {
                K::key_bytes(self)
            }

            #[inline]
            fn write_text(&self, text: &mut KeyText) {
                K::write_text(self, text);
            }
        }
    )+};
}

pointer_keys!(&K, Box<K>, Arc<K>, Rc<K>);

macro_rules! tuple_key {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Key),+> Key for ($($part,)+) {
            #[inline]
            fn key_bytes(&self) -> impl AsRef<[u8]> {
                let mut joined = SmallVec::new();
                $(append(&mut joined, self.$index.key_bytes().as_ref());)+
                joined
            }

            #[inline]
            fn write_text(&self, text: &mut KeyText) {
                $(self.$index.write_text(text); text.0.push(SEPARATOR);)+
                text.0.pop();
            }
        }
    };
}

tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);

/// The length prefix distinguishes ("ab", "c") from ("a", "bc").
#[inline]
fn append(joined: &mut SmallVec<u8, 128>, part: &[u8]) {
    joined.extend_from_slice_copy(&(part.len() as u32).to_le_bytes());
    joined.extend_from_slice_copy(part);
}
