//! Converts a rejection to a gRPC status.

use tonic::metadata::MetadataMap;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::{RateLimited, RejectionKind};

/// An exhausted limit is `RESOURCE_EXHAUSTED`. The retry time is sent as `RetryInfo`, and as the
/// pushback header that gRPC's built-in retries use.
impl From<RateLimited> for Status {
    fn from(rejection: RateLimited) -> Self {
        let code = match rejection.kind() {
            RejectionKind::LimitExceeded => Code::ResourceExhausted,
            RejectionKind::Denied => Code::PermissionDenied,
            RejectionKind::Unavailable => Code::Unavailable,
            RejectionKind::InvalidRequest => Code::InvalidArgument,
            RejectionKind::Unauthenticated => Code::Unauthenticated,
            RejectionKind::Misconfigured => Code::Internal,
        };
        let (mut details, mut metadata) =
            (ErrorDetails::new(), MetadataMap::from_headers(rejection.headers().clone()));
        if let Some(wait) = rejection.retry_after() {
            details.set_retry_info(Some(wait));
            metadata.insert("grpc-retry-pushback-ms", (wait.as_millis() as u64).into());
        }
        Self::with_error_details_and_metadata(code, rejection.to_string(), details, metadata)
    }
}
