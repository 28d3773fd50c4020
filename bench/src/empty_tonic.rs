//! A rate-limit service that allows every request, to measure tonic's own overhead. Its argument is
//! the address to listen on.

use anyhow::{Context, Result};
use tidegate_rls::server::{RateLimitService, RateLimitServiceServer};
use tidegate_rls::{Code, RateLimitRequest, RateLimitResponse};
use tonic::{Request, Response, Status};

/// The server uses the same allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct AllowAllService;

#[tonic::async_trait]
impl RateLimitService for AllowAllService {
    async fn should_rate_limit(
        &self,
        _: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        Ok(Response::new(RateLimitResponse { overall_code: Code::Ok.into(), ..Default::default() }))
    }
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).context("usage: empty-tonic ADDRESS")?.parse()?;
    let router = tonic::transport::Server::builder()
        .add_service(RateLimitServiceServer::new(AllowAllService));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(router.serve(address))?)
}
