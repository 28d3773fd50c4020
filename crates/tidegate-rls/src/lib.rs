//! The messages and stubs of Envoy's Rate Limit Service v3, shared by the server, its tests and the
//! benchmarks.
//!
//! The generated code is checked in, so that a build compiles no protobuf compiler.
//! `tests/generated.rs` verifies and regenerates it.
#![forbid(unsafe_code)]

#[allow(missing_docs, clippy::all, reason = "generated")]
mod packages {
    include!("generated/packages.rs");
}

pub use packages::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
pub use packages::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride;
pub use packages::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
pub use packages::envoy::service::ratelimit::v3::rate_limit_response::{
    Code, DescriptorStatus, RateLimit,
};
pub use packages::envoy::service::ratelimit::v3::{
    QuotaMode, RateLimitRequest, RateLimitResponse, rate_limit_service_client as client,
    rate_limit_service_server as server,
};
use prost::bytes::Bytes;

/// An encoded `FileDescriptorSet` of the service and all of its imports.
pub const FILE_DESCRIPTORS: &[u8] = include_bytes!("generated/descriptors.bin");

/// An entry of a descriptor, or a header.
///
/// Envoy declares both fields as strings, but copies arbitrary client bytes into them. A decoder
/// that required UTF-8 would fail the call, and by default Envoy then admits the request.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Entry {
    /// The descriptor key or header name.
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    /// The descriptor value or header value.
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}
