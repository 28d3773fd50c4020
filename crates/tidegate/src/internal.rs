//! What only the Tidegate server uses. None of it is a stable API.

pub use tidegate_core::base::address::parse_address;
pub use tidegate_core::base::redact::Redactor;
pub use tidegate_core::policy::{AttributeSource, Glob};

#[cfg(feature = "config")]
pub use crate::config::node::{Fields, Node};
#[cfg(feature = "config")]
pub use crate::config::{find_decomposed_line, read_yaml_file};
pub use crate::gate::{ProxyCheck, ProxyOptions};
#[cfg(feature = "http")]
pub use crate::http::extract::AttributeExtractor;
#[cfg(feature = "jwt")]
pub use crate::loopback::is_loopback;
#[cfg(feature = "database")]
pub use crate::sql::is_disk_full;
